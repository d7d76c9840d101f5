"""The process that sanitizers.py watches, with its build in place of the installed kernels."""

import ctypes
import importlib.util
import math
import sys
import weakref
from collections.abc import Callable
from types import ModuleType
from typing import Any

import numpy as np
import pytest
from numpy.typing import NDArray

TESTS = "services/worker/tests/ops"


def load(path: str) -> ModuleType:
    spec = importlib.util.spec_from_file_location("tokenmill_kernels.cpu", path)
    assert spec and spec.loader
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def expose_overruns(kernels: ModuleType) -> None:
    """AddressSanitizer sees only the ends of allocations, and two kinds of memory hide theirs.

    An arena's arrays lie side by side in one mapping, and a pool's scratch keeps its largest size.
    """
    from tokenmill_worker.ops.cpu.arena import Arena

    libc, real = ctypes.CDLL(None), kernels.Cpu

    def zeros(_: Arena, shape: tuple[int, ...], dtype: type) -> NDArray[Any]:
        size, start = math.prod(shape) * np.dtype(dtype).itemsize, ctypes.c_void_p()
        if libc.posix_memalign(ctypes.byref(start), ctypes.c_size_t(64), ctypes.c_size_t(size)):
            raise MemoryError
        memory = (ctypes.c_char * size).from_address(start.value or 0)
        weakref.finalize(memory, libc.free, start)
        ctypes.memset(start, 0, size)
        return np.frombuffer(memory, dtype).reshape(shape)

    class NewPoolForEachCall:
        def __init__(self, *arguments: object) -> None:
            real(*arguments)  # It refuses wrong ones.
            self._arguments, self._recording = arguments, None

        def record(self, calls: Callable[[], None]) -> Any:
            recording = self._recording = real(*self._arguments)
            try:
                return recording.record(calls)
            finally:
                self._recording = None

        def __getattr__(self, name: str) -> Callable[..., Any]:
            return lambda *given: getattr(self._recording or real(*self._arguments), name)(*given)

    Arena.zeros, kernels.Cpu = zeros, NewPoolForEachCall


def overrun(kernels: ModuleType) -> None:
    """An array that claims one row more than it has."""
    from tokenmill_worker.ops.cpu.arena import Arena

    rows = np.lib.stride_tricks.as_strided(Arena().zeros((2, 64), np.float32), (3, 64))
    kernels.Cpu(kernels.instruction_sets()[0], 1).pointwise(rows, rows, 2.0, 0.0, None)


def race(kernels: ModuleType) -> None:
    """Each task writes the rows that a task in the other thread's share reads."""
    cpu, rows = kernels.Cpu(kernels.instruction_sets()[0], 2), np.zeros((1536, 64), np.float32)
    for _ in range(1000):
        cpu.pointwise(rows[512:], rows[:1024], 2.0, 0.0, None)


def main(sanitizer: str, path: str, job: str) -> int:
    kernels = load(path)
    selected = "not cuda"
    if sanitizer == "address":
        expose_overruns(kernels)
        # Arrays are now zeroed by writing, so all their pages are resident from the start.
        selected += " and not only_the_blocks_that_steps_write"
    if job == "fault":
        (overrun if sanitizer == "address" else race)(kernels)
        return 0
    # A sanitizer ends the process, and would take captured output with it.
    return pytest.main([TESTS, "-q", "-n0", "--capture=sys", "--timeout=3000", "-k", selected])


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
