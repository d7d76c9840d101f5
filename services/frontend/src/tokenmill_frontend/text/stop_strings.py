"""Finds stop strings in text that arrives in pieces."""

from collections.abc import Sequence


class StopStrings:
    """Holds back exactly the text that may yet turn out to begin a stop string."""

    def __init__(self, stops: Sequence[str], *, include_match: bool) -> None:
        self._stops = stops
        self._first_letters = frozenset(stop[0] for stop in stops)
        self._include_match = include_match
        self._held = ""

    def feed(self, piece: str, *, may_stop: bool = True) -> tuple[str, str | None]:
        """Return the text that is safe to send, and the stop string that ends it, if any.

        Unless `may_stop` is set, a stop string that this piece completes is ordinary text.
        """
        if not self._stops:
            return piece, None
        text, seen = self._held + piece, len(self._held)
        if self._first_letters.isdisjoint(text):
            return text, None
        if may_stop and (match := self._first_match(text, seen)):
            start, end = match
            self._held = ""
            return text[: end if self._include_match else start], text[start:end]
        cut = next((i for i in range(len(text)) if self._may_begin(text, i)), len(text))
        self._held = text[cut:]
        return text[:cut], None

    def flush(self) -> str:
        """Return the text that was held back, once no more can come."""
        held, self._held = self._held, ""
        return held

    def _first_match(self, text: str, seen: int) -> tuple[int, int] | None:
        spans = (
            (start, start + len(stop))
            for stop in self._stops
            if (start := text.find(stop, max(0, seen - len(stop) + 1))) >= 0
        )
        return min(spans, default=None)

    def _may_begin(self, text: str, start: int) -> bool:
        if text[start] not in self._first_letters:
            return False
        tail = text[start:]
        return any(stop.startswith(tail) for stop in self._stops)
