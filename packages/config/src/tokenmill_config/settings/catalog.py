"""The settings as one flat table, from which flags, variables and the docs are made."""

import dataclasses
import functools
import itertools
import json
import sys
from collections.abc import Iterator
from typing import Any, Literal, get_args, get_origin

from tokenmill_config.settings.declare import fields_of
from tokenmill_config.settings.sections import Config


@dataclasses.dataclass(frozen=True)
class Setting:
    """One field of one section of `Config`."""

    section: dataclasses.Field[Any]
    field: dataclasses.Field[Any]

    @property
    def default(self) -> object:
        factory = self.field.default_factory
        return self.field.default if factory is dataclasses.MISSING else factory()

    @property
    def shown_default(self) -> str:
        """The default as a user would write it. A default of None or no items gives no text."""
        default = self.default
        if default in (None, (), {}):
            return ""
        return default if isinstance(default, str) else json.dumps(default)

    @property
    def choices(self) -> list[str]:
        return list(_literals(self.field.type))

    @property
    def description(self) -> str:
        return _docstrings()[self.field.name]


SETTINGS = {
    name: Setting(section, field)
    for section in fields_of(Config).values()
    for name, field in fields_of(section.type).items()
}


def sections() -> Iterator[tuple[str, list[Setting]]]:
    """Each section's title, with its settings."""
    for section, settings in itertools.groupby(SETTINGS.values(), lambda s: s.section):
        yield str(section.type.__doc__).rstrip("."), list(settings)


def _literals(annotation: object) -> Iterator[str]:
    if get_origin(annotation) is Literal:
        yield from get_args(annotation)
    else:
        for part in get_args(annotation):
            yield from _literals(part)


@functools.cache
def _docstrings() -> dict[str, str]:
    """Python keeps no docstring of a field, so they are read from the source."""
    import ast
    import inspect

    found = {}
    for node in ast.walk(ast.parse(inspect.getsource(sys.modules[Config.__module__]))):
        for pair in itertools.pairwise(node.body if isinstance(node, ast.ClassDef) else ()):
            match pair:
                case ast.AnnAssign(target=ast.Name(name)), ast.Expr(ast.Constant(str(text))):
                    found[name] = " ".join(text.split())
    return found
