"""Putting the tokens and block tables of several sequences into one `Batch`."""

import math

import numpy as np

from tokenmill_protocol.messages import CacheGroup
from tokenmill_worker.cache.block_table import BlockTable
from tokenmill_worker.cache.states import ChunkStates
from tokenmill_worker.ops.arrays import Ints
from tokenmill_worker.ops.batch import NO_STATE, PREVIOUS_ROW, Batch


class BatchBuilder:
    """Of each block table, a batch gets only the entries that the sequence's rows can see."""

    def __init__(self, groups: tuple[CacheGroup, ...], block_size: int) -> None:
        """`groups` are the cache's, or the first of them if the model uses no others."""
        self._block_size = block_size
        self._tokens: list[int] = []
        self._positions: list[int] = []
        self._groups = groups
        self._sequences: list[tuple[BlockTable, int, int]] = []
        self._states = _StateTables()

    def __len__(self) -> int:
        """The number of rows so far."""
        return len(self._tokens)

    def add(
        self, tokens: list[int], start: int, table: BlockTable, states: ChunkStates | None = None
    ) -> None:
        """Add a row for each of one sequence's tokens. The first is at position `start`."""
        end = start + len(tokens)
        self._tokens += tokens
        self._positions += range(start, end)
        self._sequences.append((table, start, end))
        if states:
            self._states.add(states, start, end)

    def build(self) -> Batch[Ints]:
        joined = [self._join_tables(number) for number in range(len(self._groups))]
        # A table that leaves out its first entries starts before its own part of the array.
        used = max(0, *(-min(starts) for _, starts in joined))
        tables, blocks = [], [np.zeros(used, np.int32)]
        for pages, starts in joined:
            each = np.arange(used, used + pages.size, pages.shape[1], dtype=np.int32)
            tables.append(each[:, None] + np.array(starts, np.int32))
            blocks.append(pages.ravel())
            used += pages.size
        if self._states.pages:
            named = np.array(self._states.columns, np.int32)
            tables.append(np.where(named < 0, named, named + used))
            blocks += self._states.pages
        tokens, positions = np.array(self._tokens, np.int32), np.array(self._positions, np.int32)
        return Batch(tokens, positions, np.concatenate(tables), np.concatenate(blocks))

    def _join_tables(self, number: int) -> tuple[Ints, list[int]]:
        """Put the sequences' entries for one group side by side.

        Also returns, for each row, where its sequence's entry for block 0 is, or would be.
        """
        group, size, length = self._groups[number], self._block_size, 0
        entries: list[Ints] = []
        starts: list[int] = []
        taken: set[int] = set()
        for table, start, end in self._sequences:
            first, stop = group.window and group.first_block(start, size), -(-end // size)
            own = table.pages[number][:, first:stop]
            # Kernels tell sequences apart by where their tables start.
            while length - first in taken:
                entries.append(own[:, :1])
                length += 1
            taken.add(length - first)
            starts += [length - first] * (end - start)
            entries.append(own)
            length += own.shape[1]
        return np.concatenate(entries, axis=1), starts


def most_entries(
    groups: tuple[CacheGroup, ...], block_size: int, sequences: int, rows: int, max_len: int
) -> int:
    """Return a bound on the length of `Batch.blocks`."""
    whole = math.ceil(max_len / block_size)
    entries = whole if any(group.window for group in groups) else 0
    for group in groups:
        own = sequences * whole
        if group.window:
            seen = sequences * (group.most_blocks(1, block_size) + 1) + rows // block_size
            own = min(own, seen) + sequences * sequences // 2  # Padding between the tables.
        entries += group.pages * own
    return entries


def most_state_entries(state_pages: int, block_size: int, sequences: int, rows: int) -> int:
    """Return a bound on what recurrent states add to the length of `Batch.blocks`."""
    return state_pages * (2 * sequences + rows + rows // block_size)


class _StateTables:
    """The three tables that `LayerState` describes, and the pages of the states that they name."""

    def __init__(self) -> None:
        self.columns: tuple[list[int], ...] = [], [], []
        self.pages: list[Ints] = []

    def add(self, states: ChunkStates, start: int, end: int) -> None:
        sources, *targets = self.columns
        sources += [self._name(states.source), *[PREVIOUS_ROW] * (end - start - 1)]
        for column, written in zip(targets, (states.working, states.snapshots), strict=True):
            column += [NO_STATE] * (end - start)
            for tokens, pages in written.items():
                column[tokens - end - 1] = self._name(pages)

    def _name(self, pages: Ints | None) -> int:
        if pages is None:
            return NO_STATE
        # In place, a sequence's first target is its source, and must have the same name.
        if not self.pages or self.pages[-1] is not pages:
            self.pages.append(pages)
        return (len(self.pages) - 1) * len(pages)
