"""Readers for the formats in which quantised checkpoints are stored."""
