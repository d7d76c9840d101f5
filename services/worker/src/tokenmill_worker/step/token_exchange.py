"""How the rank that samples tells the other ranks its tokens.

Whether a chunk samples a token depends on timing, because its grammar may not be ready. So one
rank, the leader, decides for all. It is the first rank of the last pipeline stage.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch

from tokenmill_worker.distributed.gloo import GlooCommunicator
from tokenmill_worker.models.collectives import Collectives
from tokenmill_worker.ops.arrays import Ints

_NO_TOKEN = -1


class IncomingTokens(NamedTuple):
    """One step's tokens, which the leader may not have sent yet."""

    ids: list[int]
    table: Ints
    wait: Callable[[], object]

    def receive(self) -> Iterator[tuple[int, list[int], list[int]]]:
        """Wait for them. Yields each sequence's id, new tokens and next draft tokens."""
        self.wait()
        for id, lists in zip(self.ids, self.table.tolist(), strict=True):
            tokens, draft = ([token for token in own if token != _NO_TOKEN] for own in lists)
            yield id, tokens, draft


@dataclass(frozen=True)
class TokenExchange:
    everyone: GlooCommunicator
    collectives: Collectives[Any]
    leader: int
    longest_draft: int

    def send(self, sampled: Sequence[tuple[list[int], list[int]]]) -> None:
        """On the leader: send the new tokens and next draft tokens of each chunk that samples."""
        self.collectives.check()
        if not sampled:
            return
        table = self._blank_table(len(sampled))
        for row, lists in enumerate(sampled):
            for column, tokens in enumerate(lists):
                table[row, column, : len(tokens)] = tokens
        for peer in range(self.everyone.size):
            if peer != self.leader:
                self.everyone.send(torch.from_numpy(table), peer)

    def start_receive(self, ids: list[int]) -> IncomingTokens:
        """On another rank: let the leader's `send` for these sequences go ahead."""
        table = self._blank_table(len(ids))
        wait = self.everyone.start_receive(torch.from_numpy(table), self.leader)
        return IncomingTokens(ids, table, wait)

    def _blank_table(self, sequences: int) -> Ints:
        return np.full((sequences, 2, 1 + self.longest_draft), _NO_TOKEN, np.int32)
