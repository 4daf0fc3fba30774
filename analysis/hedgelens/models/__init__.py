"""Model downloads, conversion to GGUF, tokenizers and chat templates."""
