"""Feeding sequences to one recurrent operation, with states that are scattered over a cache."""

import numpy as np

from tokenmill_worker.ops.batch import NO_STATE, PREVIOUS_ROW, Batch, LayerState


class States:
    """Room for `count` numbered states with pieces of these sizes. They start as NaN."""

    def __init__(self, ops, pieces, count=8):
        width, entries = -(-max(pieces) // 64) * 64 + 64, -(-len(pieces) // 2)
        pages = count * entries
        memory = ops.page_memory(1, 1, 2 * pages * width)
        memory.write(np.zeros(1, np.int32), np.full((1, 1, 2 * pages * width), 0xFF, np.uint8))
        places = [(i // 2, i % 2 * pages * width + 64) for i in range(len(pieces))]
        flat = memory.view(0, 0, 2 * pages * width)[0]
        self.layer = LayerState(flat, width, np.array(places, np.int64), table=1)
        self._ops, self._entries = ops, entries
        self._blocks = np.random.default_rng(0).permutation(pages).astype(np.int32)

    def batch(self, *chunks):
        """A chunk is (start, end, state to read or None, {position: up to two to write})."""
        positions, tables = [], []
        for start, end, source, targets in chunks:
            for position in range(start, end):
                read = self._named(source) if position == start else PREVIOUS_ROW
                written = [*targets.get(position, ()), None, None][:2]
                tables.append([0, read, *map(self._named, written)])
                positions.append(position)
        positions = np.array(positions, np.int32)
        batch = positions, positions, np.array(tables, np.int32).T.copy(), self._blocks
        return Batch(*map(self._ops.upload, batch))

    def _named(self, state):
        return NO_STATE if state is None else state * self._entries
