"""Putting the tokens of several sequences into one `Batch`."""

import numpy as np

from tokenmill_worker.ops.interface import Batch, Ints


class BatchBuilder:
    def __init__(self) -> None:
        self._columns: Batch[list[int]] = Batch([], [], [], [])

    def __len__(self) -> int:
        """The number of rows so far."""
        return len(self._columns.tokens)

    def add(self, tokens: list[int], start: int, block_table: list[int]) -> None:
        """Add a row for each of one sequence's tokens. The first is at position `start`."""
        columns = self._columns
        columns.tokens.extend(tokens)
        columns.positions.extend(range(start, start + len(tokens)))
        columns.tables.extend([len(columns.blocks)] * len(tokens))
        columns.blocks.extend(block_table)

    def build(self) -> Batch[Ints]:
        return Batch(*(np.array(column, np.int32) for column in self._columns))
