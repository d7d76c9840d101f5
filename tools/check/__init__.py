"""Checks that are too slow for CI, or need what it lacks."""
