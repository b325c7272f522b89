"""One machine's server: an OpenAI-compatible API and a playground, on transformers' own generation."""
