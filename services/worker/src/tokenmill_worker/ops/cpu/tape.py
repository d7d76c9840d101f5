"""Recording a step of the CPU backend, so that it can be replayed without the model's Python."""

import itertools
import weakref
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tokenmill_kernels.cpu import Cpu
from tokenmill_worker.ops.arrays import Floats
from tokenmill_worker.ops.cpu.arena import Arena

_Call = tuple[Callable[..., None], list[Any]]


@dataclass(frozen=True)
class HostCall:
    """A call of Python code, which a replay makes between its runs of native kernels."""

    call: Callable[..., None]

    def __call__(self, *arrays: NDArray[Any]) -> None:
        self.call(*arrays)


@dataclass(frozen=True)
class TorchCall(HostCall):
    whole: Sequence[NDArray[Any]]
    """Further arguments, which a replay does not cut to its rows."""

    def __call__(self, *arrays: NDArray[Any]) -> None:
        import torch  # Takes seconds, which only a worker with peers should pay.

        self.call(*map(torch.from_numpy, (*arrays, *self.whole)))


class Tape:
    """The calls that a forward pass makes, noted down without being run."""

    def __init__(self) -> None:
        self._calls: list[_Call] = []

    def append(self, call: Callable[..., None], *arguments: object) -> None:
        # Views keep the memory alive, yet let `RecycledRows` see the model drop its handle.
        self._calls.append(
            (call, [x.view() if isinstance(x, np.ndarray) else x for x in arguments])
        )

    def segments(self, cpu: Cpu) -> list[Callable[[int], None]]:
        """Return functions that replay the tape in order, given a number of rows.

        The kernels between one `HostCall` and the next replay in a single native call.
        """
        segments: list[Callable[[int], None]] = []
        for on_host, calls in itertools.groupby(self._calls, lambda c: isinstance(c[0], HostCall)):
            if on_host:
                segments += [partial(_on_first_rows, call) for call in calls]
            else:
                segments.append(cpu.record(partial(_run_all, list(calls))).replay)
        return segments


class RecycledRows:
    """Activations for a recording. When the model drops one, a later kernel gets its memory."""

    def __init__(self, arena: Arena) -> None:
        self._arena = arena
        self._free: defaultdict[tuple[int, int], list[Floats]] = defaultdict(list)

    def __call__(self, rows: int, width: int) -> Floats:
        free = self._free[rows, width]
        memory = free.pop() if free else self._arena.zeros((rows, width), np.float32)
        handle = memory.view()
        weakref.finalize(handle, free.append, memory)
        return handle


def _run_all(calls: list[_Call]) -> None:
    for call, arguments in calls:
        call(*arguments)


def _on_first_rows(call: _Call, rows: int) -> None:
    function, arrays = call
    function(*(array[:rows] for array in arrays))
