"""The page at `/`, on Gradio."""
