"""Runs a recurrent operation for the start-up check, on states of its own."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tokenmill_worker.ops.arrays import Floats
from tokenmill_worker.ops.batch import NO_STATE, PREVIOUS_ROW, Batch, LayerState, Recurrence
from tokenmill_worker.ops.interface import Ops


def on_last_rows(
    ops: Ops[Any], recurrence: Recurrence[Any], pieces: Sequence[int], x: Floats
) -> Callable[[int], Floats]:
    """Return a function that runs all of `x`, or else its last row from the state before it."""
    *offsets, size = itertools.accumulate((piece + -piece % 64 for piece in pieces), initial=0)
    memory = ops.page_memory(1, 1, size).view(0, 0, size)[0]
    places = np.array([(0, offset) for offset in offsets], np.int64)
    layer = recurrence(LayerState(memory, size, places, table=0))

    def run(rows: int) -> Floats:
        tables = np.full((3, len(x)), NO_STATE, np.int32)
        tables[0, 1:], tables[1, -2] = PREVIOUS_ROW, 0
        if rows == 1:
            tables[0, -1] = 0
        positions = np.arange(len(x), dtype=np.int32)[-rows:]
        batch = positions, positions, tables[:, -rows:].copy(), np.zeros(1, np.int32)
        return ops.download(layer(ops.upload(x[-rows:]), Batch(*map(ops.upload, batch))))

    return run
