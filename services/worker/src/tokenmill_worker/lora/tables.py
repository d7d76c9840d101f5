"""Adapters' changes to the embeddings and the output layer: a table, some rows, or two factors.

None of it takes memory until an adapter that has it is placed in a slot.
"""

from collections.abc import Callable, Mapping
from typing import Generic, NamedTuple

import numpy as np

from tokenmill_protocol.adapter_fit import EMBEDDING, OUTPUT, POSITIONS, Change, vocabulary_of
from tokenmill_protocol.messages import SavedTensor
from tokenmill_worker.lora.changes import (
    TableChange,
    in_model_type,
    table_changes,
    trained_rows,
    update_of,
    values_of,
)
from tokenmill_worker.lora.selection import Selection
from tokenmill_worker.ops.interface import (
    Batch,
    Embedding,
    Ints,
    Linear,
    Ops,
    Projection,
    Tensor,
    Weight,
)
from tokenmill_worker.ops.lora_factors import split_factors

_COMPARED_VALUES = 1 << 20


class Tables(Generic[Tensor]):
    """Those that this rank has. Each is made for `rows`, the rank's share of the vocabulary."""

    def __init__(self, ops: Ops[Tensor], selection: Selection, max_rows: int) -> None:
        self.tied = False
        self._ops, self._selection, self._max_rows = ops, selection, max_rows
        self._lookups: dict[str, _Lookup[Tensor]] = {}
        self._output: Output[Tensor] | None = None

    def lookup(
        self, key: str, base: Callable[[Tensor], Tensor], rows: range, width: int
    ) -> Callable[[Tensor], Tensor]:
        self._lookups[key] = _Lookup(self._ops, self._selection, base, rows, self._max_rows, width)
        return self._lookups[key]

    def output(
        self, base: Linear[Tensor], lookup: Callable[[Tensor], Tensor] | None, rows: range
    ) -> "Output[Tensor]":
        """`lookup` reads the base's rows, if the backend can."""
        self._output = Output(self._ops, self._selection, base, lookup, rows)
        return self._output

    def stage(self, batch: Batch[Ints]) -> None:
        """Before the forward pass, which may be a recording."""
        for key, lookup in self._lookups.items():
            lookup.stage(batch.positions if key == POSITIONS else batch.tokens)

    def looks_up_tokens(self, slot: int) -> bool:
        return EMBEDDING in self._lookups and slot in self._lookups[EMBEDDING].own

    def clear(self, slot: int) -> None:
        for table in (*self._lookups.values(), self._output):
            if table:
                table.own.pop(slot, None)

    def store(self, slot: int, changes: Mapping[str, Change], ops: Ops[Tensor]) -> None:
        by_key = table_changes(changes, self.tied)
        held: dict[int, Embedding[Tensor] | None] = {}

        def whole(key: str, table: "_Lookup[Tensor] | Output[Tensor]") -> Embedding[Tensor] | None:
            if not (saved := by_key[key].weight):
                return None
            # Tied tables are one, and so are their copies.
            identity = id(saved) if self.tied else len(held)
            if identity not in held:
                held[identity] = _hold(ops, saved, table.rows, table.lookup)
            return held[identity]

        for key, lookup in self._lookups.items():
            if key in by_key:
                lookup.store(slot, by_key[key], whole(key, lookup), ops)
        if self._output and (by_key.keys() & {EMBEDDING, OUTPUT}):
            by_key.setdefault(OUTPUT, TableChange(None, None, None))
            size = max(vocabulary_of(changes), default=self._output.rows.stop)
            self._output.store(slot, by_key[OUTPUT], whole(OUTPUT, self._output), size, ops)


class _OwnLookup(NamedTuple, Generic[Tensor]):
    table: Callable[[Tensor], Tensor]
    trained: tuple[Ints, Weight] | None
    factors: tuple[Weight, Linear[Tensor]] | None
    """A short row for each token, and the product that widens it."""


class _Lookup(Generic[Tensor]):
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
        self.own: dict[int, _OwnLookup[Tensor]] = {}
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
            factors = _padded(down.T, len(self.rows)), ops.linear(Projection(up))
        trained = trained_rows(change.rows, self.rows) if change.rows else None
        if whole or trained or factors:
            self.own[slot] = _OwnLookup(whole.lookup if whole else self.lookup, trained, factors)

    def stage(self, indices: Ints) -> None:
        if self._covered:
            self._overlay.clear()
            self._covered = False
        for rows, own in self._selection.groups(self.own):
            local = indices[rows] - self.rows.start
            here = (local >= 0) & (local < len(self.rows))
            if here.any():
                self._overlay.cover(rows[here], self._look_up(own, local[here]))
                self._covered = True

    def _look_up(self, own: _OwnLookup[Tensor], indices: Ints) -> Tensor:
        ops = self._ops
        x = own.table(ops.upload(indices))
        if own.trained:
            tokens, values = own.trained
            if len(hits := np.flatnonzero(np.isin(indices, tokens)).astype(np.int32)):
                found = values[np.searchsorted(tokens, indices[hits])]
                ops.put(x, hits, ops.upload(found.astype(np.float32)))
        if own.factors:
            short, widen = own.factors
            x = widen(ops.upload(np.ascontiguousarray(short[indices], np.float32)), x)
        return x


class _OwnOutput(NamedTuple, Generic[Tensor]):
    table: Linear[Tensor] | None
    trained: tuple[Ints, Linear[Tensor]] | None
    factors: tuple[Linear[Tensor], Linear[Tensor]] | None
    lacking: Ints
    """The tokens that a shortened vocabulary does not have."""


class Output(Generic[Tensor]):
    def __init__(
        self,
        ops: Ops[Tensor],
        selection: Selection,
        base: Linear[Tensor],
        lookup: Callable[[Tensor], Tensor] | None,
        rows: range,
    ) -> None:
        self.lookup, self.rows = lookup, rows
        self.own: dict[int, _OwnOutput[Tensor]] = {}
        self._ops, self._selection, self._base = ops, selection, base

    def __call__(self, x: Tensor, cap: float) -> Tensor:
        """The logits, soft-capped unless `cap` is 0."""
        ops, groups = self._ops, self._selection.groups(self.own)
        replaced = sum(len(rows) for rows, own in groups if own.table)
        needs_base = not groups or replaced < len(self._selection.slots)
        out = self._base(x) if needs_base else ops.empty(x, len(self.rows))
        for rows, own in groups:
            self._change(out, rows, ops.take(x, rows.tolist()), own)
        out = ops.soft_cap(out, cap) if cap else out
        for rows, own in groups:
            if len(own.lacking):
                never = np.full((len(rows), len(own.lacking)), -np.inf, np.float32)
                ops.put(out, rows, ops.upload(never), own.lacking)
        return out

    def store(
        self,
        slot: int,
        change: TableChange,
        whole: Embedding[Tensor] | None,
        vocab_size: int,
        ops: Ops[Tensor],
    ) -> None:
        trained, factors, rows = None, None, self.rows
        if change.rows:
            tokens, values = trained_rows(change.rows, rows)
            if len(tokens):
                trained = tokens, ops.linear(Projection(in_model_type(values, ops.dtype)))
        if change.factors:
            own = update_of(change.factors, outputs=slice(rows.start, rows.stop))
            down, up = split_factors(own, ops.dtype)
            factors = ops.linear(Projection(down)), ops.linear(Projection(_padded(up, len(rows))))
        lacking = np.arange(max(vocab_size - rows.start, 0), len(rows), dtype=np.int32)
        self.own[slot] = _OwnOutput(whole.tied_output if whole else None, trained, factors, lacking)

    def _change(self, out: Tensor, rows: Ints, x: Tensor, own: _OwnOutput[Tensor]) -> None:
        ops = self._ops
        if own.table:
            ops.put(out, rows, own.table(x))
        if own.trained:
            tokens, multiply = own.trained
            ops.put(out, rows, multiply(x), tokens)
        if own.factors:
            shrink, expand = own.factors
            ops.put(out, rows, expand(shrink(x), ops.take(out, rows.tolist())))


def _hold(
    ops: Ops[Tensor], saved: SavedTensor, rows: range, base: Callable[[Tensor], Tensor] | None
) -> Embedding[Tensor] | None:
    """None for a copy of the model's own table, which peft saves whenever it adapts one."""
    table = values_of(saved)[rows.start : rows.stop]
    if base and _is_copy(ops, table, base):
        return None
    return ops.embedding(_padded(in_model_type(table, ops.dtype), len(rows)))


def _is_copy(ops: Ops[Tensor], table: Weight, base: Callable[[Tensor], Tensor]) -> bool:
    step = max(1, _COMPARED_VALUES // table.shape[1])
    for first in range(0, len(table), step):
        own = table[first : first + step]
        held = ops.download(base(ops.upload(np.arange(first, first + len(own), dtype=np.int32))))
        if not any(np.array_equal(held, each) for each in (own, own.astype(ops.dtype))):
            return False
    return True


def _padded(table: Weight, rows: int) -> Weight:
    """With zeros for the tokens that a shortened vocabulary lacks."""
    return table if len(table) == rows else np.pad(table, ((0, rows - len(table)), (0, 0)))
