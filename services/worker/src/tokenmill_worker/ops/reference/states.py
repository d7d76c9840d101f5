"""Runs a recurrent layer row by row, reading and writing its states as `LayerState` describes."""

import math
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from tokenmill_worker.ops.batch import NO_STATE, PREVIOUS_ROW, Batch, LayerState, Recurrence

Step = Callable[[Tensor, list[Tensor]], tuple[Tensor, Sequence[Tensor]]]
"""From a float32 row and the state's pieces to the row's result and the new pieces."""


def recurrence(shapes: Sequence[tuple[int, ...]], step: Step) -> Recurrence[Tensor]:
    """`shapes` are those of the state's pieces, which are float32."""
    return lambda state: partial(_run, shapes, step, state)


def _run(
    shapes: Sequence[tuple[int, ...]],
    step: Step,
    state: LayerState[Tensor],
    x: Tensor,
    batch: Batch[Tensor],
) -> Tensor:
    blocks = batch.blocks.tolist()

    def stored(name: int) -> list[Tensor]:
        views = []
        for (entry, offset), shape in zip(state.pieces.tolist(), shapes, strict=True):
            start = offset + blocks[name + entry] * state.page_bytes
            memory = state.memory[start : start + 4 * math.prod(shape)]
            views.append(memory.view(torch.float32).view(shape))
        return views

    results = []
    pieces: Sequence[Tensor] = ()
    names = batch.tables[state.table : state.table + 3].T.tolist()
    for row, (source, *targets) in zip(x.float(), names, strict=True):
        if source == NO_STATE:
            pieces = [row.new_zeros(shape) for shape in shapes]
        elif source != PREVIOUS_ROW:
            pieces = [piece.clone() for piece in stored(source)]
        result, pieces = step(row, list(pieces))
        results.append(result)
        for target in set(targets) - {NO_STATE}:
            for view, piece in zip(stored(target), pieces, strict=True):
                view.copy_(piece)
    return torch.stack(results).to(x)
