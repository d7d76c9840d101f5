"""The files of a model: found or downloaded, identified by content, and read by transformers."""
