"""Which pages of the KV cache hold one sequence's blocks."""

import numpy as np

from tokenmill_protocol.messages import CacheGroup, NewBlocks
from tokenmill_worker.ops.arrays import Ints


class BlockTable:
    """A sequence's blocks in each cache group, as the engine has announced them.

    An entry before a group's window is stale: its pages may be another sequence's by now.
    """

    def __init__(self, groups: tuple[CacheGroup, ...]) -> None:
        self.pages: list[Ints] = [np.zeros((group.pages, 0), np.int32) for group in groups]
        """For each group, as [page of the block, block]. The arrays are longer than the tables."""
        self.lengths = [0] * len(groups)

    def add(self, new: NewBlocks) -> None:
        table = self.pages[new.group]
        added = np.array(new.pages, np.int32).reshape(-1, len(table)).T
        end = self.lengths[new.group] = new.first + added.shape[1]
        if end > table.shape[1]:
            longer = self.pages[new.group] = np.zeros((len(table), 2 * end), np.int32)
            longer[:, : table.shape[1]] = table
        self.pages[new.group][:, new.first : end] = added
