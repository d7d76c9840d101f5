"""compressed-tensors checkpoints, as llm-compressor writes them.

A matrix's own tensors say which of the config's schemes it follows. That needs no rules for
matching targets and ignore lists, which name classes and modules of transformers' models.
"""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from tokenmill_worker.weights.formats.fp4 import MXFP4_GROUP, NVFP4_GROUP, read_mxfp4, read_nvfp4
from tokenmill_worker.weights.formats.fp8 import FP8, read_floats
from tokenmill_worker.weights.formats.stored import (
    Levels,
    Module,
    Reader,
    StoredMatrix,
    forbid,
    group_index,
    require,
    runs_of,
    split_words,
    unsupported,
)
from tokenmill_worker.weights.formats.tiles import (
    CHANNEL,
    TENSOR,
    Tile,
    declared_tile,
    fit,
    tiled_scales,
)

_FORMATS = (
    "pack-quantized",
    "int-quantized",
    "float-quantized",
    "naive-quantized",
    "nvfp4-pack-quantized",
    "mxfp4-pack-quantized",
)


class _Scheme(NamedTuple):
    floats: bool
    bits: int
    tile: Tile
    symmetric: bool
    reordered: bool


def compressed_tensors(config: Mapping[str, Any]) -> Reader:
    forbid(config, transform_config="rotated weights", moe_sparsity_config="pruned experts")
    # Weights that are sparse but stored whole are like any others.
    if (config.get("sparsity_config") or {}).get("format", "dense") != "dense":
        unsupported("weights in a sparse layout (sparsity_config)")
    groups = [group for group in (config.get("config_groups") or {}).values() if group["weights"]]
    if groups:
        require(config, "format", *_FORMATS, "mixed-precision")
        require(config, "quantization_status", "compressed", "frozen")
    return partial(_find, [_scheme(group) for group in groups])


def _scheme(group: Mapping[str, Any]) -> _Scheme:
    require(group, "format", *_FORMATS)
    weights = group["weights"]
    floats = require(weights, "type", "int", "float") == "float"
    bits = require(weights, "num_bits", 8, 4)
    symmetric = require(weights, "symmetric", True) if floats else weights.get("symmetric", True)
    fp4 = floats and bits == 4
    strategies = ("tensor_group", "group") if fp4 else ("tensor", "channel", "group", "block")
    match require(weights, "strategy", *strategies):
        case "tensor_group":
            tile = Tile(1, require(weights, "group_size", NVFP4_GROUP))
        case "group" if fp4:
            tile = Tile(1, require(weights, "group_size", MXFP4_GROUP))
        case "group":
            tile = declared_tile(1, weights["group_size"])
        case "block":
            tile = declared_tile(*weights["block_structure"])
        case strategy:
            tile = TENSOR if strategy == "tensor" else CHANNEL
    reordered = weights.get("actorder") in (True, "group", "dynamic")
    return _Scheme(floats, bits, tile, symmetric, reordered)


def _find(schemes: Sequence[_Scheme], module: Module) -> StoredMatrix | None:
    if not module.has("weight_scale"):
        return None
    outputs, inputs, packed = module.outputs, module.inputs, module.has("weight_packed")
    fp4 = {scheme.tile.inputs for scheme in schemes if scheme.floats and scheme.bits == 4}
    if packed and fp4 and module.tensor("weight_packed", ["uint8", "int32"]).dtype == np.uint8:
        if MXFP4_GROUP not in fp4 or (NVFP4_GROUP in fp4 and module.has("weight_global_scale")):
            return read_nvfp4(module, "weight_packed", "weight_global_scale", divide=True)
        pairs = module.tensor("weight_packed", ["uint8"], (outputs, inputs // 2))
        return read_mxfp4(module, pairs, "weight_scale")
    if packed:
        widths = {(outputs, -(-inputs * bits // 32)): bits for bits in (4, 8)}
        weight = module.tensor("weight_packed", ["int32"], *widths)
        bits = widths[weight.shape]
        schemes = [scheme for scheme in schemes if scheme.bits == bits and not scheme.floats]
        if module.has("weight_shape"):
            shape = tuple(module.tensor("weight_shape", ["int64", "int32"]).tolist())
            if shape != (outputs, inputs):
                module.refuse(f"it has the shape {shape}, not {(outputs, inputs)}")
    else:
        weight = module.tensor("weight", ["int8", *FP8], (outputs, inputs))
        schemes = [scheme for scheme in schemes if scheme.floats == (weight.dtype != np.int8)]
        if weight.dtype != np.int8:
            tiles = [scheme.tile for scheme in schemes if scheme.bits == 8]
            return read_floats(module, "weight_scale", tiles)
        bits = max((scheme.bits for scheme in schemes), default=8)

    tiling, scales = tiled_scales(module, "weight_scale", [scheme.tile for scheme in schemes])
    schemes = [scheme for scheme in schemes if fit(scheme.tile, module) == tiling]
    if module.has("weight_g_idx") or all(scheme.reordered for scheme in schemes):
        groups = group_index(module, "weight_g_idx", tiling.shape[1])
    else:
        groups = runs_of(tiling.inputs, inputs)

    # Levels and zeros are signed. Packed ones are stored with this offset, and int8 ones without.
    middle = np.uint8(1 << bits - 1)
    zeros = np.broadcast_to(middle, tiling.shape)
    if module.has("weight_zero_point") or not any(scheme.symmetric for scheme in schemes):
        if module.tensor("weight_zero_point", ["int8", "int32"]).dtype == np.int8:
            zeros = module.tensor("weight_zero_point", ["int8"], scales.shape).view("u1") + middle
        else:
            shape = (-(-tiling.shape[0] * bits // 32), tiling.shape[1])
            words = module.tensor("weight_zero_point", ["int32"], shape)
            zeros = split_words(words.T, bits).T[: tiling.shape[0]]

    def read(rows: slice, columns: slice) -> Levels:
        if packed:
            levels = split_words(weight[rows], bits)[:, columns]
        else:
            levels = weight[rows, columns].view(np.uint8) + middle
        own_scales = tiling.by_row(scales, rows).astype(np.float32)
        return Levels(levels, own_scales, tiling.by_row(zeros, rows))

    return StoredMatrix(bits, groups, read)
