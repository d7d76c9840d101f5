"""Commands for developers. Run each from the repository's root, as `python -m tools.check.gpu`."""
