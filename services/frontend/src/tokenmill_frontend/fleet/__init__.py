"""The engines behind a frontend: finding them, routing requests to them, and failing over.

`membership.open_pool` is the entry point. It returns a `Pool`, and keeps it up to date.
"""
