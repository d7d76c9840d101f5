"""A model's config and tokenizer as transformers reads them, without importing transformers."""
