"""A package's CHANGELOG.md: entries gather under "Unreleased" until a release dates them."""

import datetime
import re
from pathlib import Path

_HEADING = "## Unreleased\n"
_UNRELEASED = re.compile(rf"^{_HEADING}(.*?)(?=^## |\Z)", re.MULTILINE | re.DOTALL)


class Changelog:
    def __init__(self, folder: Path) -> None:
        self.path = folder / "CHANGELOG.md"

    def unreleased(self) -> str:
        found = _UNRELEASED.search(self.path.read_text())
        return found[1].strip() if found else ""

    def add(self, entry: str) -> None:
        self._put_first(f"{_HEADING}\n" + f"{self.unreleased()}\n- {entry}".lstrip())

    def release(self, version: str) -> None:
        self._put_first(f"## {version} ({datetime.date.today()})\n\n{self.unreleased()}")

    def _put_first(self, section: str) -> None:
        """In place of the unreleased section."""
        title, *released = re.split("(?m)^(?=## )", _UNRELEASED.sub("", self.path.read_text()))
        parts = (part.strip() for part in (title, section, *released))
        self.path.write_text("\n\n".join(parts) + "\n")
