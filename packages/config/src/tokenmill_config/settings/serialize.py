"""A whole config as JSON, which is how child processes get theirs."""

import dataclasses
import json
from typing import Any, TypeVar

from tokenmill_config.settings.declare import fields_of, nested_config
from tokenmill_config.settings.sections import Config

T = TypeVar("T")


def to_json(config: Config, *, secrets: bool = True) -> str:
    """With `secrets`, the text must not be logged or put on a command line."""
    sections = dataclasses.asdict(config)
    for section, values in sections.items():
        for name, field in fields_of(getattr(config, section)).items():
            if not (secrets or field.repr):
                values[name] = field.default
    return json.dumps(sections)


def from_json(text: str) -> Config:
    """Read back what `to_json` wrote. Those values were validated already, so these are not."""
    return _restore(Config, json.loads(text))


def _restore(cls: type[T], values: dict[str, Any]) -> T:
    restored = object.__new__(cls)
    for name, field in fields_of(cls).items():
        value = values[name]
        if value is not None and (nested := nested_config(field)):
            value = _restore(nested, value)
        vars(restored)[name] = tuple(value) if isinstance(value, list) else value
    return restored
