"""FP8 checkpoints, whose bytes and scales go to the backend as they are stored."""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tokenmill_worker.weights.formats.stored import (
    Bytes,
    Levels,
    Module,
    Reader,
    StoredMatrix,
    require,
    runs_of,
)
from tokenmill_worker.weights.formats.tiles import (
    CHANNEL,
    TENSOR,
    Tile,
    declared_tile,
    tiled_scales,
)

FP8 = ("float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz")


def fp8(config: Mapping[str, Any]) -> Reader:
    require(config, "expert_dtype", "fp8")
    # Despite its name, weight_scale_inv multiplies. Only GPTQModel's divides, and says so here.
    divide = require(config, "weight_scale_semantics", None, "inverse") == "inverse"
    block = config.get("weight_block_size")
    tiles = [declared_tile(*block)] if block else [TENSOR, CHANNEL]

    def find(module: Module) -> StoredMatrix | None:
        for part in ("weight_scale_inv", "weight_scale"):
            if module.has(part):
                return read_floats(module, part, tiles, divide)
        return None

    return find


def read_floats(
    module: Module, part: str, tiles: Collection[Tile], divide: bool = False
) -> StoredMatrix:
    weight = module.tensor("weight", FP8, (module.outputs, module.inputs))
    tiling, scales = tiled_scales(module, part, tiles)
    kind = weight.dtype.name

    def read(rows: slice, columns: slice) -> Levels:
        levels = weight[rows, columns].view(np.uint8)
        own = tiling.by_row(scales, rows).astype(np.float32)
        if divide:
            own = np.reciprocal(own)
        if kind == "float8_e4m3fnuz":  # Its exponent's bias is one more.
            own /= 2
        own[_has_nan(levels, kind)] = np.nan
        return Levels(levels, own, np.zeros(own.shape, np.uint8))

    return StoredMatrix(
        8, runs_of(tiling.inputs, module.inputs), read, 5 if kind == "float8_e5m2" else 4
    )


def _has_nan(levels: Bytes, kind: str) -> NDArray[np.bool_]:
    """Say which rows have a NaN. The kernels read E4M3's as numbers, so scales must carry them."""
    signed = levels.view(np.int8)
    if kind == "float8_e4m3fnuz":
        return np.asarray(signed.min(axis=1) == -128)
    return np.asarray((signed.max(axis=1) == 0x7F) | (levels.max(axis=1) == 0xFF))
