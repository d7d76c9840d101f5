"""The error that sends a model of a native family to the transformers backend."""

from tokenmill_config import ConfigError


class MissingOption(ConfigError):
    """config.json asks for something that transformers implements and the native decoder lacks.

    Under `--model-impl auto`, the model then runs on the transformers backend. So a key that
    transformers ignores must raise a plain `ConfigError`, and must do so first.
    """
