"""An adapter's changes as arrays, and what they mean where the tables are tied."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from tokenmill_protocol.adapter_fit import EMBEDDING, OUTPUT, TABLES, Change
from tokenmill_protocol.messages import Factors, SavedTensor
from tokenmill_worker.ops.interface import Ints, LoraUpdate, Weight
from tokenmill_worker.weights.checkpoint import DTYPES


class TableChange(NamedTuple):
    """In the order in which they apply."""

    weight: SavedTensor | None
    rows: SavedTensor | None
    factors: Factors | None


def values_of(tensor: SavedTensor) -> Weight:
    return np.frombuffer(tensor.data, DTYPES[tensor.dtype]).reshape(tensor.shape)


def in_model_type(matrix: Weight, dtype: str) -> Weight:
    """peft too rounds a saved module to the model's type. Rounding 16 bits would save nothing."""
    return matrix.astype(dtype, copy=False) if matrix.itemsize > 2 else matrix


def update_of(
    factors: Factors, outputs: slice = slice(None), inputs: slice = slice(None)
) -> LoraUpdate:
    down = np.frombuffer(factors.down, DTYPES[factors.dtype]).reshape(factors.rank, -1)
    up = np.frombuffer(factors.up, DTYPES[factors.dtype]).reshape(-1, factors.rank)
    scaled = up[outputs].astype(np.float32) * factors.scale
    return LoraUpdate(down[:, inputs].astype(np.float32), scaled)


def trained_rows(rows: SavedTensor, among: range) -> tuple[Ints, Weight]:
    """The tokens in rising order, counted from the range's start, and their rows."""
    # Of a token that is listed twice, the last row counts.
    places = {token: place for place, token in enumerate(rows.tokens) if token in among}
    tokens = sorted(places)
    values = values_of(rows)[[places[token] for token in tokens]]
    return np.array(tokens, np.int32) - among.start, values


def table_changes(changes: Mapping[str, Change], tied: bool) -> dict[str, TableChange]:
    """For the tables that change, as peft would load them."""
    own = {key: changes.get(key) or Change(key) for key in TABLES}
    weights = {key: change.weight for key, change in own.items()}
    rows = {key: change.saved.get("rows") for key, change in own.items()}
    if tied:
        # A base table goes into the one parameter that both modules have, the output's last.
        shared = own[OUTPUT].saved.get("base") or own[EMBEDDING].saved.get("base")
        weights |= {key: own[key].saved.get("weight") or shared for key in (EMBEDDING, OUTPUT)}
        rows[OUTPUT] = rows[OUTPUT] or rows[EMBEDDING]
    one, other = weights[EMBEDDING], weights[OUTPUT]
    if one and other and (one.dtype, one.data) == (other.dtype, other.data):
        weights[OUTPUT] = one  # So that it is held once.
    found = {key: TableChange(weights[key], rows[key], own[key].factors) for key in TABLES}
    return {key: change for key, change in found.items() if any(change)}
