"""Talking to a running server: an HTTP client, and the terminal commands that use it."""
