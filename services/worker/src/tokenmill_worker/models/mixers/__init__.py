"""Mixers: the part of a layer through which a token sees earlier ones. Start at `mixer`."""
