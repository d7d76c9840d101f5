"""Converts text to tokens and back. It knows nothing of engines or running requests."""
