"""GPTQ checkpoints, as AutoGPTQ, GPTQModel and AutoRound write them."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np

from tokenmill_worker.weights.formats.stored import (
    FLOATS,
    Levels,
    Module,
    Reader,
    StoredMatrix,
    forbid,
    group_index,
    require,
    runs_of,
    split_words,
)


def gptq(config: Mapping[str, Any]) -> Reader:
    forbid(
        config,
        rotation="rotated weights",
        adapter="an adapter that corrects the weights",
        activation="calibrated activations",
        is_marlin_format="weights in Marlin's layout",
    )
    require(config, "pack_dtype", "int32")
    # GPTQModel lets some layers differ, so each layer's own width is taken from its shape.
    for rule in (config, *filter(None, (config.get("dynamic") or {}).values())):
        require(rule, "bits", 4, 8)
    version = require(config, "format", "gptq", "gptq_v2")
    if config.get("checkpoint_format"):
        agreeing = [version] if config.get("format") else ["gptq", "gptq_v2"]
        version = require(config, "checkpoint_format", *agreeing)
    # Without an index, only the config can say which inputs share a scale.
    plain = not config.get("desc_act") and not config.get("dynamic")
    return partial(_find, version == "gptq", int(config.get("group_size", 128)) if plain else None)


def _find(zeros_less_one: bool, group_size: int | None, module: Module) -> StoredMatrix | None:
    if not module.has("qweight"):
        return None
    outputs, inputs = module.outputs, module.inputs
    widths = {(-(-inputs * bits // 32), outputs): bits for bits in (4, 8)}
    words = module.tensor("qweight", ["int32"], *widths)
    bits = widths[words.shape]
    if group_size is None or module.has("g_idx"):
        count = module.tensor("scales", FLOATS).size // outputs
        groups = group_index(module, "g_idx", count)
    else:
        groups = runs_of(group_size if group_size > 0 else inputs, inputs)
        count = int(groups[-1]) + 1
    scales = module.tensor("scales", FLOATS, (count, outputs))
    zero_words = module.tensor("qzeros", ["int32"], (count, -(-outputs * bits // 32)))

    def read(rows: slice, columns: slice) -> Levels:
        # GPTQ v1 stores each zero less one. It subtracts from whole words, so a zero of 0 borrows
        # from the next field, and the ones must be added back to whole words too.
        ones = (0x11111111 if bits == 4 else 0x01010101) if zeros_less_one else 0
        zeros = split_words(zero_words + np.int32(ones), bits)
        levels = split_words(words[:, rows].T, bits)
        return Levels(levels[:, columns], scales.T[rows].astype(np.float32), zeros.T[rows])

    return StoredMatrix(bits, groups, read)
