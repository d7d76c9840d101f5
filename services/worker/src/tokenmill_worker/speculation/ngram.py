"""Guessing that a sequence goes on as it did when its last tokens came before."""

from collections.abc import Sequence

from tokenmill_worker.speculation.proposal import Bet, Clue
from tokenmill_worker.speculation.speculator import Prices, Stream

# By the length of the match: 1, 2 to 3, 4 to 7, 8 to 15, and more.
_CLUES = [Clue(kind, prior) for kind, prior in enumerate((0.15, 0.35, 0.6, 0.8, 0.92))]


class Lookup:
    def __init__(self, shortest: int, longest: int) -> None:
        self._shortest = shortest
        self._longest = longest
        # A character for each token, so that the search runs in C.
        self._texts: dict[int, str] = {}

    def draft(self, bets: Sequence[tuple[Stream, Bet]], prices: Prices) -> None:
        for stream, bet in bets:
            tokens, text = stream.held.tokens, self._texts.get(stream.id, "")
            text = self._texts[stream.id] = text + "".join(map(chr, tokens[len(text) :]))
            source, length = self._longest_match(text)
            while length:
                # A match that reaches the end goes on into the guess itself.
                token = tokens[source] if source < len(tokens) else bet.tokens[source - len(tokens)]
                clue = _CLUES[min(length.bit_length(), len(_CLUES)) - 1]
                if not bet.offer(token, prices.row(len(bet.tokens)), clue):
                    break
                source, length = source + 1, length + 1

    def release(self, id: int) -> None:
        self._texts.pop(id, None)

    def _longest_match(self, text: str) -> tuple[int, int]:
        """Where the latest of the longest earlier copies of the text's end ends, and its length."""
        end, found = len(text) - 1, 0
        for length in range(self._shortest, min(self._longest, len(text) - 1) + 1):
            if (start := text.rfind(text[-length:], 0, end)) < 0:
                break
            end, found = start + length, length
        return end, found
