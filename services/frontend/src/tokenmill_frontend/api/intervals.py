"""A stream's `stream_interval`: fewer chunks, each of several tokens."""

from tokenmill_frontend.generation.output_processor import Delta


class Intervals:
    """Holds a choice's deltas back until there are enough tokens, except its first and last."""

    def __init__(self, tokens: int) -> None:
        self._tokens = tokens
        self._held: dict[int, Delta] = {}

    def due(self, deltas: list[Delta]) -> list[Delta]:
        due = []
        for delta in deltas:
            if earlier := self._held.pop(delta.index, None):
                delta = earlier.followed_by(delta)
            if delta.first or delta.finish_reason or len(delta.tokens) >= self._tokens:
                due.append(delta)
            else:
                self._held[delta.index] = delta
        return due
