"""Data → tokens → batches → captured activations → running sums → vector."""
