"""The entries of `--lora-modules`."""

import json
from typing import NamedTuple

from tokenmill_config.errors import ConfigError


class LoraModule(NamedTuple):
    name: str
    path: str
    base_model_name: str | None = None


def read_lora_module(entry: str) -> LoraModule:
    try:
        if entry.lstrip().startswith("{"):
            module = LoraModule(**json.loads(entry))
        else:
            module = LoraModule(*entry.split("=", 1))
        texts = (module.name, module.path, module.base_model_name or module.name)
        if all(text and isinstance(text, str) for text in texts):
            return module
    except (TypeError, ValueError):
        pass
    raise ConfigError(
        f"--lora-modules cannot have {entry!r}. Write NAME=PATH, or "
        '{"name": NAME, "path": PATH} with an optional "base_model_name".'
    )
