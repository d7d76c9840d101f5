"""Models of no family of ours: transformers' own layers, on our paged attention.

Importing this package's modules imports torch and transformers, which takes seconds.
"""
