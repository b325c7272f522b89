"""Per-request steering inside vLLM."""
