"""NVFP4 and FP8 checkpoints, as NVIDIA's Model Optimizer (ModelOpt) exports them.

A matrix's own tensors say whether and how it is quantised, so the exclude lists are not read.
"""

from collections.abc import Collection, Mapping
from functools import partial
from typing import Any

from tokenmill_worker.weights.formats.fp4 import NVFP4_GROUP, read_nvfp4
from tokenmill_worker.weights.formats.fp8 import read_floats
from tokenmill_worker.weights.formats.stored import Module, Reader, StoredMatrix, require
from tokenmill_worker.weights.formats.tiles import CHANNEL, TENSOR, Tile, declared_tile

_NVFP4 = ("nvfp4", "w4a16_nvfp4")
_FP8 = ("fp8", "fp8_per_channel_per_token", "fp8_pb_wo")


def is_modelopt(config: Mapping[str, Any]) -> bool:
    """hf_quant_config.json names no quant_method, and neither does an older config.json."""
    if method := config.get("quant_method"):
        return str(method).lower() in ("modelopt", "modelopt_fp4", "modelopt_mixed")
    return "quant_algo" in _settings(config)


def modelopt(config: Mapping[str, Any]) -> Reader:
    settings = _settings(config)
    mixed = require(settings, "quant_algo", *_NVFP4, *_FP8, "mixed_precision") == "mixed_precision"
    nvfp4, tiles = False, set()
    for scheme in settings["quantized_layers"].values() if mixed else [settings]:
        if scheme.get("quant_algo") is None:  # Only the KV cache was calibrated.
            continue
        match require(scheme, "quant_algo", *_NVFP4, *_FP8):
            case "fp8":
                tiles.add(TENSOR)
            case "fp8_per_channel_per_token":
                tiles.add(CHANNEL)
            case "fp8_pb_wo":
                side = scheme.get("group_size") or 128
                tiles.add(declared_tile(side, side))
            case _:
                require(scheme, "group_size", NVFP4_GROUP)
                nvfp4 = True
    return partial(_find, nvfp4, tiles)


def _settings(config: Mapping[str, Any]) -> Mapping[str, Any]:
    return config.get("quantization") or config


def _find(nvfp4: bool, fp8_tiles: Collection[Tile], module: Module) -> StoredMatrix | None:
    if not module.has("weight_scale"):
        return None
    if nvfp4 and (module.has("weight_scale_2") or not fp8_tiles):
        return read_nvfp4(module, "weight", "weight_scale_2")
    return read_floats(module, "weight_scale", fp8_tiles)
