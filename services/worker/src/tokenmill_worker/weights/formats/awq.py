"""AWQ checkpoints in the GEMM layout, as AutoAWQ, GPTQModel and AutoRound write them."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tokenmill_worker.weights.formats.stored import (
    FLOATS,
    Bytes,
    Levels,
    Module,
    Reader,
    StoredMatrix,
    forbid,
    require,
    runs_of,
)

# A word holds eight outputs: the even ones, then the odd.
_SHIFTS = (0, 16, 4, 20, 8, 24, 12, 28)


def awq(config: Mapping[str, Any]) -> Reader:
    forbid(config, rotation="rotated weights", adapter="an adapter that corrects the weights")
    for key in ("bits", "w_bit"):
        require(config, key, 4)
    for key in ("version", "format", "checkpoint_format"):
        require(config, key, "gemm")
    if config.get("backend") == "llm-awq":
        require(config, "backend", "autoawq")
    return partial(_find, int(config.get("group_size") or config.get("q_group_size") or 128))


def _find(group_size: int, module: Module) -> StoredMatrix | None:
    if not module.has("qweight"):
        return None
    outputs, inputs = module.outputs, module.inputs
    groups = runs_of(group_size if group_size > 0 else inputs, inputs)
    count = int(groups[-1]) + 1
    words = module.tensor("qweight", ["int32"], (inputs, -(-outputs // 8)))
    zeros = module.tensor("qzeros", ["int32"], (count, -(-outputs // 8)))
    scales = module.tensor("scales", FLOATS, (count, outputs))

    def read(rows: slice, columns: slice) -> Levels:
        own_scales = scales.T[rows].astype(np.float32)
        return Levels(_outputs(words[columns], rows), own_scales, _outputs(zeros, rows))

    return StoredMatrix(4, groups, read)


def _outputs(words: NDArray[np.int32], rows: slice) -> Bytes:
    first = rows.start // 8
    by_output = np.ascontiguousarray(words[:, first : -(-rows.stop // 8)].T)
    levels = np.empty((len(by_output), 8, len(words)), np.uint8)
    for output, shift in enumerate(_SHIFTS):
        levels[:, output] = by_output >> shift
    levels &= 15
    return levels.reshape(-1, len(words))[rows.start - 8 * first : rows.stop - 8 * first]
