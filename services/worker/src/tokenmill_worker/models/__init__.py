"""The decoder that all model families share, the families, and the transformers backend."""
