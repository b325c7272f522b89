"""From tokens to hidden states: one stream of activations, and the reducers that summarise it."""
