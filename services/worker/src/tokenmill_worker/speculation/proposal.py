"""How long a guess should be: as long as each token is likely enough to repay its row."""

from collections import defaultdict
from collections.abc import Hashable
from typing import NamedTuple

# A prior counts as this many trials, and a trial loses this share of its weight with each token.
_PRIOR_TRIALS = 2
_FADING = 0.015


class Clue(NamedTuple):
    """What is known of a guessed token beforehand, and how often such guesses tend to be right."""

    kind: Hashable
    prior: float


class Odds:
    """How one sequence's guesses have fared. Old trials fade, so a losing kind is tried again."""

    def __init__(self) -> None:
        self._hits: defaultdict[Clue, float] = defaultdict(float)
        self._trials: defaultdict[Clue, float] = defaultdict(float)

    def chance(self, clue: Clue) -> float:
        hits = self._hits.get(clue, 0) + _PRIOR_TRIALS * clue.prior
        return hits / (self._trials.get(clue, 0) + _PRIOR_TRIALS)

    def note(self, clue: Clue, hit: bool) -> None:
        self._hits[clue] += hit
        self._trials[clue] += 1

    def fade(self, tokens: int) -> None:
        kept = (1 - _FADING) ** tokens
        for clue in self._trials:
            self._hits[clue] *= kept
            self._trials[clue] *= kept


class Bet:
    """One guess in the making. Prices are shares of what a token costs with no guessing."""

    def __init__(self, odds: Odds, position: int, limit: int) -> None:
        self.odds = odds
        self.position = position
        self.limit = limit
        self.tokens: list[int] = []
        self.chances: list[float] = []
        """For each token, that it and all before it are right."""
        self._offers: list[tuple[int, tuple[Clue, ...]]] = []
        self._all_right = self._expected_tokens = self._cost = 1.0

    def would_pay(self, clue: Clue, price: float) -> bool:
        """Whether one more token would raise the tokens expected for the time spent."""
        gain = self._all_right * self.odds.chance(clue)
        return len(self.tokens) < self.limit and gain * self._cost > price * self._expected_tokens

    def pay(self, price: float) -> None:
        self._cost += price

    def offer(self, token: int, price: float, *clues: Clue) -> bool:
        """Take the token if the first clue says that it pays. Its fate is learned from anyway."""
        self._offers.append((token, clues))
        if not self.would_pay(clues[0], price):
            return False
        self.tokens.append(token)
        self._all_right *= self.odds.chance(clues[0])
        self.chances.append(self._all_right)
        self._expected_tokens += self._all_right
        self.pay(price)
        return True

    def settle(self, tokens: list[int]) -> None:
        """Learn from what the sequence went on to draw."""
        self.odds.fade(len(tokens) - self.position)
        for (guessed, clues), drawn in zip(self._offers, tokens[self.position :], strict=False):
            for clue in clues:
                self.odds.note(clue, guessed == drawn)
            if guessed != drawn:
                break
