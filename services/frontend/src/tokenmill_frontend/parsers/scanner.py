"""Reads text that is still arriving.

A parser is a generator that reads as if it had the whole reply: a read that cannot be decided yet
yields, and goes on when there is more. So where the text was cut cannot change a result.

Text that was read is held until the parser takes it or drops it as syntax. A parser that gives up
on a call leaves the text held, and it leaves with the next content. It is not read again, which
keeps the time linear.
"""

import functools
import re
from collections.abc import Callable, Generator
from typing import TypeAlias, TypeVar

_T = TypeVar("_T")

Parse: TypeAlias = Generator[None, None, _T]
Sink: TypeAlias = Callable[[str], None]

_SPACE = re.compile(r"\s*")
_ANYTHING = re.compile(r".*", re.DOTALL)


class Scanner:
    def __init__(self) -> None:
        self.cut_by_length = False
        """Whether the text has ended because the reply ran out of tokens."""
        self._text = ""
        self._at = 0
        self._ended = False
        self._held: list[str] = []

    def append(self, text: str) -> None:
        self._text = self._text[self._at :] + text
        self._at = 0

    def end(self, cut_by_length: bool) -> None:
        self._ended = True
        self.cut_by_length = cut_by_length

    def take(self) -> str:
        """Hand over the held text."""
        held = "".join(self._held)
        self.drop()
        return held

    def hold(self, text: str) -> None:
        """Give back text that was taken."""
        self._held.append(text)

    def unread(self, text: str) -> None:
        self._text = text + self._text[self._at :]
        self._at = 0

    def drop(self) -> None:
        self._held.clear()

    def peek(self) -> Parse[str]:
        """Return the next character without reading it, or "" at the end."""
        while self._at == len(self._text) and not self._ended:
            yield
        return self._text[self._at : self._at + 1]

    def read(self) -> Parse[str]:
        """Read one character, or "" at the end."""
        character = yield from self.peek()
        return self._advance(self._at + len(character))

    def sees(self, literal: str) -> Parse[bool]:
        """Say whether the literal comes next, without reading it."""
        while not self._text.startswith(literal, self._at):
            ahead = self._text[self._at : self._at + len(literal)]
            if self._ended or not literal.startswith(ahead):
                return False
            yield
        return True

    def accept(self, literal: str) -> Parse[bool]:
        """Read the literal if it comes next."""
        if found := (yield from self.sees(literal)):
            self._advance(self._at + len(literal))
        return found

    def expect(self, literal: str) -> Parse[bool]:
        """Read whitespace, and then the literal if it comes next."""
        yield from self.space()
        return (yield from self.accept(literal))

    def discard(self, literal: str) -> Parse[bool]:
        """Like `expect`, but finding the literal makes all the held text syntax."""
        if found := (yield from self.expect(literal)):
            self.drop()
        return found

    def space(self) -> Parse[str]:
        return self.run(_SPACE)

    def rest(self, sink: Sink) -> Parse[str]:
        return self.run(_ANYTHING, sink)

    def run(self, characters: re.Pattern[str], sink: Sink | None = None) -> Parse[str]:
        """Read a run of one class of characters. Return it, or stream the held text to a sink."""
        pieces = []
        while True:
            match = characters.match(self._text, self._at)
            piece = self._advance(match.end() if match else self._at)
            if sink is None:
                pieces.append(piece)
            else:
                sink(self.take())
            if self._at < len(self._text) or self._ended:
                return "".join(pieces)
            yield

    def until(self, markers: tuple[str, ...], sink: Sink) -> Parse[str]:
        """Stream the held text and all before a marker. Return that marker, unread, or ""."""
        whole, begun = _searches(markers)
        while True:
            match = whole.search(self._text, self._at)
            stop = match.start() if match else len(self._text)
            if not match and not self._ended:
                tail = max(self._at, stop - max(map(len, markers)))
                if partial := begun.search(self._text, tail):
                    stop = partial.start()
            self._advance(stop)
            sink(self.take())
            if match or self._ended:
                return match.group() if match else ""
            yield

    def _advance(self, stop: int) -> str:
        piece = self._text[self._at : stop]
        self._at = stop
        self._held.append(piece)
        return piece


@functools.cache
def _searches(markers: tuple[str, ...]) -> tuple[re.Pattern[str], re.Pattern[str]]:
    """Patterns for a marker, and for the start of one at the end of the text.

    A marker may be part of another only as its ending, or the first match could depend on a cut.
    """
    starts = {marker[:length] for marker in markers for length in range(1, len(marker) + 1)}
    return (
        re.compile("|".join(map(re.escape, markers))),
        re.compile(rf"(?:{'|'.join(map(re.escape, sorted(starts)))})\Z"),
    )
