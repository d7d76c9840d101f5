"""Reading text files as people save them: UTF-8 or UTF-16, any BOM, any line ends."""

import codecs
import io
from pathlib import Path
from typing import TextIO

from tokenmill_config.errors import ConfigError
from tokenmill_config.folders import user_path

# UTF-32's little-endian mark begins with UTF-16's, so it comes first.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


def open_text(path: str | Path, *, errors: str = "strict") -> TextIO:
    """Open a file or pipe to be streamed. Lines end in `\\n`, except perhaps the last.

    `errors` is as for `open`: with "surrogateescape", a caller can refuse one undecodable line
    and go on to the next.
    """
    try:
        raw = user_path(path).open("rb")
    except OSError as error:
        raise ConfigError(f"Cannot read {path}: {error.strerror}.") from None
    return io.TextIOWrapper(raw, encoding=_encoding(raw.peek()[:1024]), errors=errors)


def read_text(path: str | Path) -> str:
    """A whole file, with `\\n` for its line ends."""
    with open_text(path) as file:
        try:
            return file.read()
        except UnicodeDecodeError as error:
            line = error.object.count(b"\n", 0, error.start) + 1
            raise ConfigError(
                f"{path}, line {line}: this is not {error.encoding.upper()} text. "
                "Save the file as UTF-8."
            ) from None


def _encoding(start: bytes) -> str:
    for mark, encoding in _MARKS.items():
        if start.startswith(mark):
            return encoding
    # With no mark, UTF-16 shows in the zero byte beside each ASCII character.
    even, odd = start[::2].count(0), start[1::2].count(0)
    if abs(even - odd) > len(start) // 16:
        return "utf-16-be" if even > odd else "utf-16-le"
    return "utf-8-sig"
