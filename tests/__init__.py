"""Tests that cross packages and processes."""
