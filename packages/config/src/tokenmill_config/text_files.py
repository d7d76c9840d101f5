"""Reading text files as people save them: UTF-8 or UTF-16, any BOM, any line ends."""

import io
import json
from pathlib import Path
from typing import TextIO

from tokenmill_config.errors import ConfigError
from tokenmill_config.folders import user_path


def open_text(path: str | Path, *, errors: str = "strict") -> TextIO:
    """Open a file or pipe to be streamed. Lines end in `\\n`, except perhaps the last.

    `errors` is as for `open`: with "surrogateescape", a caller can refuse one undecodable line
    and go on to the next.
    """
    try:
        raw = user_path(path).open("rb")
    except OSError as error:
        raise ConfigError(f"Cannot read {path}: {error.strerror}.") from None
    return io.TextIOWrapper(raw, encoding=json.detect_encoding(raw.peek()), errors=errors)


def read_text(path: str | Path) -> str:
    """A whole file, with `\\n` for its line ends."""
    with open_text(path) as file:
        try:
            text = file.read()
        except UnicodeDecodeError as error:
            raise _not_text(path, error.object.count(b"\n", 0, error.start), file) from None
    if (null := text.find("\0")) >= 0:
        raise _not_text(path, text.count("\n", 0, null), file)
    return text


def _not_text(path: str | Path, lines_before: int, file: TextIO) -> ConfigError:
    encoding = file.encoding.upper().removesuffix("-SIG")
    return ConfigError(
        f"{path}, line {lines_before + 1}: this is not {encoding} text. Save the file as UTF-8."
    )
