"""Deciding how many draft tokens a sequence gets: as many as are likely to repay their cost."""

from typing import NamedTuple

from tokenmill_protocol.messages import Sampling
from tokenmill_worker.cache.block_table import BlockTable
from tokenmill_worker.speculation.acceptance import AcceptanceRates, DraftKind


class DraftRequest(NamedTuple):
    """A sequence that is decoding. Its tokens and blocks are not copies: do not change them."""

    id: int
    tokens: list[int]
    blocks: BlockTable
    sampling: Sampling
    limit: int
    """The most draft tokens that the engine has made room for."""


class Proposal:
    """One sequence's draft tokens for the next step, which a drafter offers one at a time.

    Costs are fractions of what one token costs without speculation.
    """

    def __init__(self, request: DraftRequest, rates: AcceptanceRates) -> None:
        self.request = request
        self.rates = rates
        self.position = len(request.tokens)
        """The position of the first draft token."""
        self.tokens: list[int] = []
        self.probabilities: list[float] = []
        """For each draft token, the probability that it and all before it are accepted."""
        self._offers: list[tuple[int, tuple[DraftKind, ...]]] = []
        self._all_accepted = self._expected_tokens = self._cost = 1.0

    def worth_extending(self, kind: DraftKind, cost: float) -> bool:
        """Whether one more draft token of this kind would raise the expected tokens per second."""
        gain = self._all_accepted * self.rates.estimate(kind)
        has_room = len(self.tokens) < self.request.limit
        return has_room and gain * self._cost > cost * self._expected_tokens

    def add_cost(self, cost: float) -> None:
        self._cost += cost

    def offer(self, token: int, cost: float, *kinds: DraftKind) -> bool:
        """Take the token if it is worth its cost as the first of `kinds`, and say if it was taken.

        Taken or not, it later counts towards the acceptance rate of each of `kinds`.
        """
        self._offers.append((token, kinds))
        if not self.worth_extending(kinds[0], cost):
            return False
        self.tokens.append(token)
        self._all_accepted *= self.rates.estimate(kinds[0])
        self.probabilities.append(self._all_accepted)
        self._expected_tokens += self._all_accepted
        self.add_cost(cost)
        return True

    def update_rates(self, tokens: list[int]) -> None:
        """Compare the offers with the tokens that the sequence went on to sample."""
        self.rates.decay(len(tokens) - self.position)
        for (offered, kinds), sampled in zip(self._offers, tokens[self.position :], strict=False):
            for kind in kinds:
                self.rates.observe(kind, offered == sampled)
            if offered != sampled:
                break
