"""The types in which a model's unquantised matrices are held, from its tensors and --dtype."""

import logging
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import ml_dtypes  # noqa: F401 (teaches numpy the name bfloat16)
import numpy as np

from tokenmill_config import ConfigError
from tokenmill_worker.ops.arrays import Weight

_log = logging.getLogger(__name__)

# How the names of architectures and of their config classes start.
_OVERFLOW_FLOAT16 = ("Gemma2", "Gemma3")
_UNSTABLE_IN_FLOAT16 = (*_OVERFLOW_FLOAT16, "Glm4For", "Glm4Config")
_ROWS_AT_ONCE = 64


class Precision(NamedTuple):
    """Which of a checkpoint's types are rounded, and to what. The default rounds nothing."""

    dtype: str = "bfloat16"
    """What --dtype asks for, or else the 16-bit type of most of the weights."""
    asked: bool = False
    """Whether --dtype was given."""
    stored: frozenset[str] = frozenset()
    """The types of the checkpoint's unquantised matrices."""
    rounded: frozenset[str] = frozenset()
    """The types that are rounded to `dtype` as they are read."""
    quantized: bool = False

    def apply(self, matrix: Weight) -> Weight:
        if matrix.dtype.name in self.rounded:
            return np.ascontiguousarray(matrix, self.dtype)
        return matrix

    @property
    def cpu_cache_dtype(self) -> str:
        """The CPU's KV cache type. In a quantised model float16 gains little, and rules out AMX."""
        return "bfloat16" if self.quantized and not self.asked else self.dtype

    def single_dtype(self, architecture: str) -> str:
        """Return the type for torch and the CUDA kernels, which use one type for everything."""
        if self.dtype != "float16" or not architecture.startswith(_UNSTABLE_IN_FLOAT16):
            return self.dtype
        if not self.asked:
            return "bfloat16"
        if architecture.startswith(_OVERFLOW_FLOAT16):
            raise ConfigError(
                "Gemma's activations overflow float16. Use --dtype bfloat16 or float32."
            )
        return self.dtype

    def warn_of_rounding_to(self, dtype: str) -> None:
        if not self.asked and (others := self.stored - self.rounded - {dtype}):
            _log.warning(
                "The checkpoint's %s matrices are rounded to %s, in which this backend computes. "
                "--dtype float32 keeps their values, on the slower reference backend.",
                *(" and ".join(sorted(others)), dtype),
            )


def choose_precision(asked: str, weights_by_dtype: Counter[str], quantized: bool) -> Precision:
    """Go by the tensors' own types, because the dtype in config.json is often stale."""
    stored = frozenset(weights_by_dtype)
    if asked != "auto":
        others = {"bfloat16", "float16", "float32"} - {asked} if asked != "float32" else ()
        return Precision(asked, True, stored, frozenset(others), quantized)
    usual = max(sorted(stored), key=weights_by_dtype.__getitem__, default="bfloat16")
    if usual != "float32":
        return Precision(usual, False, stored, frozenset(), quantized)
    # A whole model in float32 would take twice the memory, and over twice the time for a token.
    return Precision("bfloat16", False, stored, frozenset(() if quantized else [usual]), quantized)


def exact_dtype(matrices: Sequence[Weight]) -> str:
    """Return the narrowest type that holds all of the matrices' values exactly."""
    own = {matrix.dtype.name for matrix in matrices}
    if own in ({"bfloat16"}, {"float16"}):
        return own.pop()
    for dtype in ("bfloat16", "float16"):
        if all(_holds(dtype, matrix) for matrix in matrices):
            return dtype
    return "float32"


def _holds(dtype: str, matrix: Weight) -> bool:
    """Check a few rows at a time, because the first rows nearly always settle it."""
    blocks = (matrix[row : row + _ROWS_AT_ONCE] for row in range(0, len(matrix), _ROWS_AT_ONCE))
    with np.errstate(over="ignore"):
        return all(
            np.array_equal(block.astype(dtype).astype("f4"), block.astype("f4"), equal_nan=True)
            for block in blocks
        )
