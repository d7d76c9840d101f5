"""A worker that times its CPU kernels and counts their work, in a file that others can read."""

import os
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from tokenmill_engine import Executor, Launch, Worker
from tokenmill_protocol.process import Child

VARIABLE = "KERNEL_CLOCK_FILE"
_KERNELS = {
    "matmul": ("linear", "experts", "head_linear"),
    "attention": ("attention", "latent_attention", "pick_keys"),
    "recurrences": ("causal_conv", "delta_rule", "selective_scan"),
    "sampling": ("sample", "score"),
}
KINDS = (*_KERNELS, "other kernels")
COUNTS = ("bytes", "flops", "seconds spent counting")
_KIND_OF = {name: kind for kind, names in enumerate(_KERNELS.values()) for name in names}
_OTHER = len(_KERNELS)
# The bytes that a matmul reads of each matrix that is packed to 12 bits, by its address.
_PACKED_BYTES: dict[int, int] = {}


class ClockedExecutor(Executor):
    def start_worker(self, launch: Launch) -> Worker:
        return Child("clocked worker", __name__, launch)


def open_totals(path: Path | str) -> Any:
    """Seconds for each of `KINDS`, then `COUNTS`."""
    return np.memmap(path, np.float64, "r+", shape=len(KINDS) + len(COUNTS)).view(np.ndarray)


def _work(name: str, arguments: tuple[Any, ...], rows: int) -> tuple[int, int]:
    """Return the weight bytes that a call reads, and its FLOPs.

    Only linear layers and standard attention are counted, and reads of the KV cache are not.
    """
    if name == "linear":
        _, x, matrix, *_ = arguments
        strips, _, strip = matrix.words.shape
        read = _PACKED_BYTES.get(matrix.words.ctypes.data, matrix.words.nbytes)
        return read, 2 * rows * x.shape[1] * strips * strip
    if name == "attention":
        out, _, _, _, positions, *_ = arguments
        return 0, 4 * out.shape[1] * (int(positions[:rows].sum()) + rows)
    return 0, 0


class _ClockedCpu:
    """Records each kernel by itself, so that a replay can read the clock between them."""

    def __init__(self, cpu: Any, totals: Any) -> None:
        self._cpu, self._totals = cpu, totals
        self._noted: list[tuple[str, tuple[Any, ...]]] | None = None

    def __getattr__(self, name: str) -> Callable[..., Any]:
        def call(*arguments: Any) -> Any:
            if self._noted is not None:
                return self._noted.append((name, arguments))
            start = time.perf_counter()
            result = getattr(self._cpu, name)(*arguments)
            end = time.perf_counter()
            self._totals[_KIND_OF.get(name, _OTHER)] += end - start
            self._totals[len(KINDS) : -1] += _work(name, arguments, len(arguments[0]))
            self._totals[-1] += time.perf_counter() - end
            return result

        return call

    def pack_to_12_bits(self, words: Any) -> None:
        _PACKED_BYTES[words.ctypes.data] = self._cpu.pack_to_12_bits(words)

    def record(self, calls: Callable[[], object]) -> Any:
        noted = self._noted = []
        calls()
        self._noted = None
        kernels = [
            (
                _KIND_OF.get(name, _OTHER),
                self._cpu.record(partial(getattr(self._cpu, name), *given)),
            )
            for name, given in noted
        ]
        per_row = np.sum([_work(*call, 1) for call in noted if call[0] == "linear"], axis=0)
        attending = [call for call in noted if call[0] == "attention"]

        class Recording:
            @staticmethod
            def replay(rows: int) -> None:
                seconds, last = [0.0] * len(KINDS), time.perf_counter()
                for kind, kernel in kernels:
                    kernel.replay(rows)
                    seconds[kind] += (now := time.perf_counter()) - last
                    last = now
                flops = per_row[1] * rows
                if attending:
                    flops += len(attending) * _work(*attending[0], rows)[1]
                self._totals[:-1] += (*seconds, per_row[0], flops)
                self._totals[-1] += time.perf_counter() - last

        return Recording


if __name__ == "__main__":
    import runpy

    from tokenmill_worker.ops.cpu import backend as cpu

    native, totals = cpu.Cpu, open_totals(os.environ[VARIABLE])
    cpu.Cpu = lambda *arguments: _ClockedCpu(native(*arguments), totals)
    runpy.run_module("tokenmill_worker", run_name="__main__")
