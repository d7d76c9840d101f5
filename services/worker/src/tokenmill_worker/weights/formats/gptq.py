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
    Stored,
    forbid,
    group_index,
    require,
    runs_of,
    split_words,
)


def gptq(written: Mapping[str, Any]) -> Reader:
    forbid(
        written,
        rotation="rotated weights",
        adapter="an adapter that corrects the weights",
        activation="calibrated activations",
        is_marlin_format="weights in Marlin's layout",
    )
    require(written, "pack_dtype", "int32")
    # GPTQModel lets some layers differ, so each layer's own width is taken from its shape.
    for rule in (written, *filter(None, (written.get("dynamic") or {}).values())):
        require(rule, "bits", 4, 8)
    version = require(written, "format", "gptq", "gptq_v2")
    if written.get("checkpoint_format"):
        agreeing = [version] if written.get("format") else ["gptq", "gptq_v2"]
        version = require(written, "checkpoint_format", *agreeing)
    # Without an index, only the config can say which inputs share a scale.
    plain = not written.get("desc_act") and not written.get("dynamic")
    return partial(_find, version == "gptq", int(written.get("group_size", 128)) if plain else None)


def _find(zeros_less_one: bool, group_size: int | None, module: Module) -> Stored | None:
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
        # The ones were taken from whole words, so a zero of 0 has borrowed from its neighbour.
        ones = (0x11111111 if bits == 4 else 0x01010101) if zeros_less_one else 0
        zeros = split_words(zero_words + np.int32(ones), bits)
        levels = split_words(words[:, rows].T, bits)
        return Levels(levels[:, columns], scales.T[rows].astype(np.float32), zeros.T[rows])

    return Stored(bits, groups, read)
