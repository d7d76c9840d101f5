"""FP4 (E2M1) levels, two to a byte, and the two ways of scaling them: NVFP4 and MXFP4."""

from collections.abc import Callable

import ml_dtypes
import numpy as np

from tokenmill_worker.ops.arrays import Floats
from tokenmill_worker.weights.formats.stored import (
    Bytes,
    Levels,
    Module,
    StoredMatrix,
    runs_of,
    split_words,
)

NVFP4_GROUP, MXFP4_GROUP = 16, 32


def count_groups(module: Module, size: int) -> int:
    if module.inputs % size:
        module.refuse(f"its {module.inputs} inputs are not in whole groups of {size}")
    return module.inputs // size


def read_nvfp4(module: Module, part: str, global_part: str, divide: bool = False) -> StoredMatrix:
    """Each group has an E4M3 scale, which the matrix's global scale multiplies or divides.

    The two are combined in float32, as the libraries that write them do. So matrices with different
    global scales can be fused, and no weight changes.
    """
    shape = module.outputs, count_groups(module, NVFP4_GROUP)
    pairs = module.tensor(part, ["uint8"], (module.outputs, module.inputs // 2))
    by_group = module.tensor("weight_scale", ["float8_e4m3fn"], shape)
    global_scale = np.float32(module.tensor(global_part, ["float32"], (), (1,)).item())
    if not np.isfinite(global_scale) or (divide and global_scale == 0):
        module.refuse(f"its {global_part} is {global_scale}")

    def scales(rows: slice) -> Floats:
        own = np.array(by_group[rows], np.float32)
        return own / global_scale if divide else own * global_scale

    return _matrix(module, pairs, NVFP4_GROUP, scales)


def read_mxfp4(module: Module, pairs: Bytes, scale_part: str) -> StoredMatrix:
    """Each group's scale is a power of two, of which only the exponent is stored."""
    shape = module.outputs, count_groups(module, MXFP4_GROUP)
    exponents = module.tensor(scale_part, ["uint8", "float8_e8m0fnu"], shape)

    def scales(rows: slice) -> Floats:
        return np.array(exponents[rows].view(ml_dtypes.float8_e8m0fnu), np.float32)

    return _matrix(module, pairs, MXFP4_GROUP, scales)


def _matrix(
    module: Module, pairs: Bytes, group: int, scales: Callable[[slice], Floats]
) -> StoredMatrix:
    def read(rows: slice, columns: slice) -> Levels:
        words = np.ascontiguousarray(pairs[rows]).view(np.int32).reshape(-1, module.inputs // 8)
        own = scales(rows)
        return Levels(split_words(words, 4)[:, columns], own, np.zeros(own.shape, np.uint8))

    return StoredMatrix(4, runs_of(group, module.inputs), read, exponent_bits=2)
