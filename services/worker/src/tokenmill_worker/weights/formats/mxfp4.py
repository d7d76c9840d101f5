"""gpt-oss's MXFP4 experts: E2M1 levels, with a power of two as the scale of every 32."""

from collections.abc import Mapping
from typing import Any

import ml_dtypes
import numpy as np

from tokenmill_worker.weights.formats.stored import (
    Levels,
    Module,
    Reader,
    StoredMatrix,
    runs_of,
    split_words,
)

_GROUP = 32


def mxfp4(config: Mapping[str, Any]) -> Reader:
    """No key of the config changes the format, and the tensors' names show what is quantised."""
    return _find


def _find(module: Module) -> StoredMatrix | None:
    if not module.has("weight_blocks"):
        return None
    if module.inputs % _GROUP:
        module.refuse(f"its {module.inputs} inputs are not in whole groups of {_GROUP}")
    shape = module.outputs, module.inputs // _GROUP
    blocks = module.tensor("weight_blocks", ["uint8"], (*shape, _GROUP // 2))
    exponents = module.tensor("weight_scales", ["uint8"], shape)

    def read(rows: slice, columns: slice) -> Levels:
        words = np.ascontiguousarray(blocks[rows]).view(np.int32).reshape(-1, module.inputs // 8)
        scales = np.array(exponents[rows].view(ml_dtypes.float8_e8m0fnu), np.float32)
        return Levels(split_words(words, 4)[:, columns], scales, np.zeros(scales.shape, np.uint8))

    return StoredMatrix(4, runs_of(_GROUP, module.inputs), read, exponent_bits=2)
