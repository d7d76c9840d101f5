"""Estimating how often one sequence's draft tokens are accepted."""

from collections import defaultdict
from collections.abc import Hashable
from typing import NamedTuple

# A prior weighs as much as this many observations.
_PRIOR_WEIGHT = 2
# An observation loses this share of its weight with each token that the sequence generates.
_DECAY = 0.015


class DraftKind(NamedTuple):
    """Draft tokens that have one acceptance rate, such as those that follow a long n-gram match."""

    key: Hashable
    prior: float
    """The acceptance rate to assume before any has been observed."""


class AcceptanceRates:
    """One sequence's rate for each kind. Observations decay, so a poor kind is tried again."""

    def __init__(self) -> None:
        self._accepted: defaultdict[DraftKind, float] = defaultdict(float)
        self._observed: defaultdict[DraftKind, float] = defaultdict(float)

    def estimate(self, kind: DraftKind) -> float:
        accepted = self._accepted.get(kind, 0) + _PRIOR_WEIGHT * kind.prior
        return accepted / (self._observed.get(kind, 0) + _PRIOR_WEIGHT)

    def observe(self, kind: DraftKind, accepted: bool) -> None:
        self._accepted[kind] += accepted
        self._observed[kind] += 1

    def decay(self, tokens: int) -> None:
        kept = (1 - _DECAY) ** tokens
        for kind in self._observed:
            self._accepted[kind] *= kept
            self._observed[kind] *= kept
