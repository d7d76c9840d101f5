"""An embedding that gives each row its own adapter's values."""

from collections.abc import Callable
from typing import Generic, NamedTuple

import numpy as np

from tokenmill_worker.lora.changes import (
    TableChange,
    padded,
    trained_rows,
    update_of,
)
from tokenmill_worker.lora.selection import Selection
from tokenmill_worker.ops.arrays import Ints, Tensor, Weight
from tokenmill_worker.ops.interface import Embedding, Linear, Ops, Projection
from tokenmill_worker.ops.lora_factors import split_factors


class _SlotEmbedding(NamedTuple, Generic[Tensor]):
    """What one slot's adapter does to an embedding."""

    table: Callable[[Tensor], Tensor]
    trained: tuple[Ints, Weight] | None
    factors: tuple[Weight, Linear[Tensor]] | None
    """A low-rank row for each token, and the matmul that expands it."""


class AdaptedEmbedding(Generic[Tensor]):
    """An adapter's rows are computed before the step, and laid over the model's own within it."""

    def __init__(
        self,
        ops: Ops[Tensor],
        selection: Selection,
        lookup: Callable[[Tensor], Tensor],
        rows: range,
        max_rows: int,
        width: int,
    ) -> None:
        self.lookup, self.rows = lookup, rows
        self.by_slot: dict[int, _SlotEmbedding[Tensor]] = {}
        self._ops, self._selection = ops, selection
        self._overlay, self._covered = ops.overlay(max_rows, width), False

    def __call__(self, indices: Tensor) -> Tensor:
        return self._overlay(self.lookup(indices))

    def store(
        self, slot: int, change: TableChange, whole: Embedding[Tensor] | None, ops: Ops[Tensor]
    ) -> None:
        factors = None
        if change.factors:
            own = update_of(change.factors, inputs=slice(self.rows.start, self.rows.stop))
            down, up = split_factors(own, ops.dtype)
            factors = padded(down.T, len(self.rows)), ops.linear(Projection(up))
        trained = trained_rows(change.rows, self.rows) if change.rows else None
        if whole or trained or factors:
            self.by_slot[slot] = _SlotEmbedding(
                whole.lookup if whole else self.lookup, trained, factors
            )

    def stage(self, indices: Ints) -> None:
        if self._covered:
            self._overlay.clear()
            self._covered = False
        for rows, own in self._selection.groups(self.by_slot):
            local = indices[rows] - self.rows.start
            here = (local >= 0) & (local < len(self.rows))
            if here.any():
                self._overlay.cover(rows[here], self._look_up(own, local[here]))
                self._covered = True

    def _look_up(self, own: _SlotEmbedding[Tensor], indices: Ints) -> Tensor:
        ops = self._ops
        x = own.table(ops.upload(indices))
        if own.trained:
            tokens, values = own.trained
            if len(hits := np.flatnonzero(np.isin(indices, tokens)).astype(np.int32)):
                found = values[np.searchsorted(tokens, indices[hits])]
                ops.put(x, hits, ops.upload(found.astype(np.float32)))
        if own.factors:
            low_rank, expand = own.factors
            x = expand(ops.upload(np.ascontiguousarray(low_rank[indices], np.float32)), x)
        return x
