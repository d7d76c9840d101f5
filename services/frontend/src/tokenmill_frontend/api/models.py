"""Looks up the model that a request names."""

from tokenmill_frontend.api.errors import Refusal
from tokenmill_frontend.generation.generator import Generator
from tokenmill_protocol.adapters import Adapter


def find_adapter(generator: Generator, name: str | None) -> Adapter | None:
    """Return the adapter of this name, or None for the base model. Refuse any other name."""
    if entry := generator.adapters.entries.get(name or ""):
        return entry.adapter
    if name and name not in generator.model_names:
        raise no_such_model(generator, name)
    return None


def no_such_model(generator: Generator, name: str) -> Refusal:
    served = generator.model_names[0]
    message = f"The model `{name[:200]}` does not exist. This server has `{served}`."
    return Refusal(404, message, "model")
