"""The error that a translation raises."""


class SchemaError(Exception):
    """A schema is malformed, or cannot be enforced. The message is for the client."""
