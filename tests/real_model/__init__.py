"""Tests on real weights. They run in one process, so that they share one server."""
