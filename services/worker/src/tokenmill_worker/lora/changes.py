"""Turning an adapter's bytes into arrays, and resolving its changes to tied embeddings."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from tokenmill_protocol.adapter_fit import EMBEDDING, OUTPUT, TABLES, Change
from tokenmill_protocol.messages import Factors, SavedTensor
from tokenmill_worker.ops.arrays import Ints, Weight
from tokenmill_worker.ops.interface import LoraUpdate
from tokenmill_worker.weights.checkpoint import DTYPES


class TableChange(NamedTuple):
    """An adapter's changes to an embedding or the output layer, in the order that they apply."""

    weight: SavedTensor | None
    """A whole new matrix (peft's `modules_to_save`)."""
    rows: SavedTensor | None
    """New rows for some tokens (peft's `trainable_token_indices`)."""
    factors: Factors | None


def values_of(tensor: SavedTensor) -> Weight:
    return np.frombuffer(tensor.data, DTYPES[tensor.dtype]).reshape(tensor.shape)


def in_model_type(matrix: Weight, dtype: str) -> Weight:
    """Round a float32 matrix to the model's type, as peft does. A 16-bit one is left as it is."""
    return matrix.astype(dtype, copy=False) if matrix.itemsize > 2 else matrix


def update_of(
    factors: Factors, outputs: slice = slice(None), inputs: slice = slice(None)
) -> LoraUpdate:
    down = np.frombuffer(factors.down, DTYPES[factors.dtype]).reshape(factors.rank, -1)
    up = np.frombuffer(factors.up, DTYPES[factors.dtype]).reshape(-1, factors.rank)
    scaled = up[outputs].astype(np.float32) * factors.scale
    return LoraUpdate(down[:, inputs].astype(np.float32), scaled)


def trained_rows(rows: SavedTensor, among: range) -> tuple[Ints, Weight]:
    """Return the trained tokens in `among`, sorted and relative to its start, and their rows."""
    # If a token is listed twice, its last row counts.
    row_of = {token: row for row, token in enumerate(rows.tokens) if token in among}
    tokens = sorted(row_of)
    values = values_of(rows)[[row_of[token] for token in tokens]]
    return np.array(tokens, np.int32) - among.start, values


def table_changes(changes: Mapping[str, Change], tied: bool) -> dict[str, TableChange]:
    """Return the change to each table that has one, resolving tied tables as peft does."""
    own = {key: changes.get(key) or Change(key) for key in TABLES}
    weights = {key: change.weight for key, change in own.items()}
    rows = {key: change.saved.get("rows") for key, change in own.items()}
    if tied:
        # peft loads both modules' base tables into one parameter, so the output layer's wins.
        shared = own[OUTPUT].saved.get("base") or own[EMBEDDING].saved.get("base")
        weights |= {key: own[key].saved.get("weight") or shared for key in (EMBEDDING, OUTPUT)}
        rows[OUTPUT] = rows[OUTPUT] or rows[EMBEDDING]
    one, other = weights[EMBEDDING], weights[OUTPUT]
    if one and other and (one.dtype, one.data) == (other.dtype, other.data):
        weights[OUTPUT] = one  # So that it is held once.
    found = {key: TableChange(weights[key], rows[key], own[key].factors) for key in TABLES}
    return {key: change for key, change in found.items() if any(change)}


def padded(table: Weight, rows: int) -> Weight:
    """Pad a table with zeros for the tokens that an adapter's shorter vocabulary lacks."""
    return table if len(table) == rows else np.pad(table, ((0, rows - len(table)), (0, 0)))
