"""The transformers backend: a model with no native family runs its own layers on paged attention.

Importing this package's modules imports torch and transformers, which takes seconds.
"""
