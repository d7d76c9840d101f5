"""Putting the tokens and block tables of several sequences into one `Batch`."""

import math

import numpy as np

from tokenmill_protocol.messages import CacheGroup
from tokenmill_worker.cache.block_table import BlockTable
from tokenmill_worker.cache.states import ChunkStates
from tokenmill_worker.ops.interface import NO_STATE, PREVIOUS_ROW, Batch, Ints


class BatchBuilder:
    """Of each block table, a batch gets only the entries that the sequence's rows can see."""

    def __init__(self, groups: tuple[CacheGroup, ...], block_size: int) -> None:
        """`groups` are the cache's, or the first of them if the model uses no others."""
        self._block_size = block_size
        self._tokens: list[int] = []
        self._positions: list[int] = []
        self._groups = [_GroupTables(group) for group in groups]
        self._states = _StateTables()

    def __len__(self) -> int:
        """The number of rows so far."""
        return len(self._tokens)

    def add(
        self, tokens: list[int], start: int, table: BlockTable, states: ChunkStates | None = None
    ) -> None:
        """Add a row for each of one sequence's tokens. The first is at position `start`."""
        end, size = start + len(tokens), self._block_size
        self._tokens += tokens
        self._positions += range(start, end)
        for own, pages in zip(self._groups, table.pages, strict=False):
            first = own.group.first_block(start, size)
            own.add(pages[:, first : -(-end // size)], first, len(tokens))
        if states:
            self._states.add(states, start, end)

    def build(self) -> Batch[Ints]:
        # A table that leaves out its first entries starts before its own part of the array.
        used = max(0, *(-min(own.taken_starts) for own in self._groups))
        tables, blocks = [], [np.zeros(used, np.int32)]
        for own in self._groups:
            pages = np.concatenate(own.entries, axis=1)
            each = np.arange(used, used + pages.size, pages.shape[1], dtype=np.int32)
            tables.append(each[:, None] + np.array(own.starts, np.int32))
            blocks.append(pages.ravel())
            used += pages.size
        if self._states.pages:
            named = np.array(self._states.columns, np.int32)
            tables.append(np.where(named < 0, named, named + used))
            blocks += self._states.pages
        tokens, positions = np.array(self._tokens, np.int32), np.array(self._positions, np.int32)
        return Batch(tokens, positions, np.concatenate(tables), np.concatenate(blocks))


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
            own = min(own, seen) + sequences * sequences // 2  # The most that `add` repeats.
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


class _GroupTables:
    """The sequences' entries for one cache group, side by side."""

    def __init__(self, group: CacheGroup) -> None:
        self.group = group
        self.entries: list[Ints] = []
        self.starts: list[int] = []
        """For each row, where its sequence's entry for block 0 is, or would be."""
        self.taken_starts: set[int] = set()
        self._length = 0

    def add(self, entries: Ints, first: int, rows: int) -> None:
        # Kernels tell sequences apart by where their tables start.
        while self._length - first in self.taken_starts:
            self.entries.append(entries[:, :1])
            self._length += 1
        start = self._length - first
        self.taken_starts.add(start)
        self.starts += [start] * rows
        self.entries.append(entries)
        self._length += entries.shape[1]
