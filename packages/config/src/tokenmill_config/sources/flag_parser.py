"""The argument parser that every command uses."""

import argparse
import re
from collections.abc import Sequence
from typing import NoReturn

from tokenmill_config.errors import ConfigError, flag, suggestion

_FLAG = re.compile(r"--.+|-[a-zA-Z]{1,4}")


class FlagParser(argparse.ArgumentParser):
    """Accepts `_` for `-` in a flag. For a typo, raises `ConfigError` with the nearest name."""

    def __init__(self, prog: str, description: str, usage: str | None = None) -> None:
        super().__init__(prog, usage=usage, description=description, allow_abbrev=False)

    def parse(self, argv: Sequence[str]) -> argparse.Namespace:
        # No error quotes a value, because after a mistyped --api-key that value is the key.
        words = [_with_dashes(word) for word in argv]
        for word in words:
            name, space, _ = word.partition(" ")
            if space and name in self._option_string_actions:
                self.error(f"{name} and its value are one argument; write {name}=VALUE")
        arguments, strays = self.parse_known_args(words)
        for stray in strays:
            if _FLAG.fullmatch(name := re.split(r"[=\s]", stray)[0]):
                nearest = suggestion(name, self._option_string_actions)
                raise ConfigError(f"{name} is not a flag of {self.prog}.{nearest}")
        if strays:
            self.error("a value belongs to no flag; put quotes around one that holds spaces")
        return arguments

    def error(self, message: str) -> NoReturn:
        raise ConfigError(f"{message[:1].upper()}{message[1:]}. See {self.prog} --help.")


def _with_dashes(word: str) -> str:
    name, equals, value = word.partition("=")
    return flag(name[2:]) + equals + value if name.startswith("--") else word
