"""Keeps each sequence's bets, and has a drafter make the next ones."""

from collections import Counter
from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import NamedTuple, Protocol

from tokenmill_protocol.messages import Sampling
from tokenmill_worker.speculation.cost_model import StepTimes
from tokenmill_worker.speculation.proposal import Bet, Odds
from tokenmill_worker.step.sequences import Held


class Stream(NamedTuple):
    id: int
    held: Held
    sampling: Sampling
    limit: int
    """The most tokens to guess."""


class Prices(NamedTuple):
    """In shares of a step with no guesses."""

    step_seconds: float
    row: Callable[[int], float]
    """Of one more row for each stream, when each has guessed this many tokens already."""


class Drafter(Protocol):
    def draft(self, bets: Sequence[tuple[Stream, Bet]], prices: Prices) -> None:
        """Offer tokens to each bet for as long as it takes them."""

    def release(self, id: int) -> None: ...


class Speculator:
    def __init__(self, drafter: Drafter, times: StepTimes) -> None:
        self._drafter = drafter
        self._times = times
        self._bets: dict[int, Bet] = {}

    def guess(self, streams: Sequence[Stream]) -> None:
        """Set the draft of each of a step's streams. The next step is taken to be as busy."""
        times, count = self._times, len(streams)
        step = times(count)
        prices = Prices(step, lambda n: (times(count * (n + 2)) - times(count * (n + 1))) / step)
        if prices.row(0) >= 1:
            return
        bets = [(stream, self._next_bet(stream)) for stream in streams if stream.limit]
        self._drafter.draft(bets, prices)
        for stream, bet in bets:
            stream.held.draft = bet.tokens
        if times.row_block > 1:
            self._fit_blocks(bets, count)

    def release(self, id: int) -> None:
        self._bets.pop(id, None)
        self._drafter.release(id)

    def _fit_blocks(self, bets: Sequence[tuple[Stream, Bet]], streams: int) -> None:
        """Cut the drafts to what pays, where part of a block costs as much as all of it."""
        guesses = sorted(
            ((c, stream.id) for stream, bet in bets for c in bet.chances), reverse=True
        )
        expected = list(accumulate((chance for chance, _ in guesses), initial=float(streams)))
        block = self._times.row_block

        def pace(kept: int) -> float:
            return expected[kept] / self._times(-(-(streams + kept) // block) * block)

        best = max([*range(-streams % block, len(guesses), block), len(guesses)], key=pace)
        lengths = Counter(id for _, id in guesses[:best])
        for stream, bet in bets:
            stream.held.draft = bet.tokens[: lengths[stream.id]]

    def _next_bet(self, stream: Stream) -> Bet:
        tokens = stream.held.tokens
        if last := self._bets.get(stream.id):
            last.settle(tokens)
        bet = self._bets[stream.id] = Bet(last.odds if last else Odds(), len(tokens), stream.limit)
        return bet
