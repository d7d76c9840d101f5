"""Long-lived host memory, on huge pages where the system has them."""

import contextlib
import math
import mmap
import sys
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

_Scalar = TypeVar("_Scalar", bound=np.generic)

_SLAB_BYTES = 256 << 20
_ALIGNMENT = 4096


class Arena:
    """Hands out zeroed arrays. Their pages cost nothing until they are touched."""

    def __init__(self) -> None:
        self._rest = np.empty(0, np.uint8)

    def zeros(self, shape: tuple[int, ...], dtype: type[_Scalar]) -> NDArray[_Scalar]:
        size = math.prod(shape) * np.dtype(dtype).itemsize
        padded = size + -size % _ALIGNMENT
        if padded > len(self._rest):
            self._rest = _map(max(padded, _SLAB_BYTES))
        memory, self._rest = self._rest[:size], self._rest[padded:]
        return memory.view(dtype).reshape(shape)


def _map(size: int) -> NDArray[np.uint8]:
    memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    if sys.platform == "linux":
        with contextlib.suppress(OSError):  # A kernel built without huge pages.
            memory.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(memory, np.uint8)
