"""The CPU backend's LoRA slots, in the layout of `Lora` in kernels/cpu/matmul/args.h."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from tokenmill_kernels.cpu import PANEL, STRIP, Cpu
from tokenmill_protocol.messages import NO_SLOT
from tokenmill_worker.ops.arrays import Floats, Ints
from tokenmill_worker.ops.cpu.arena import Arena
from tokenmill_worker.ops.interface import Activation, Linear, LoraLinear, LoraUpdate, Projection
from tokenmill_worker.ops.lora_factors import split_factors


class _Factors(NamedTuple):
    """One projection's packed factors and rank, for every slot."""

    down: NDArray[np.uint32]
    up: NDArray[np.uint32]
    ranks: Ints
    first_panel: int


class CpuOverlay:
    def __init__(self, submit: Callable[[Callable[[Floats], None], Floats], None]) -> None:
        self._submit = submit
        self._covers: list[tuple[Ints, Floats]] = []

    def __call__(self, x: Floats) -> Floats:
        self._submit(self._apply, x)
        return x

    def cover(self, rows: Ints, values: Floats) -> None:
        self._covers.append((rows, values))

    def clear(self) -> None:
        self._covers.clear()

    def _apply(self, x: Floats) -> None:
        for rows, values in self._covers:
            x[rows] = values


class CpuLoraSlots:
    def __init__(
        self,
        cpu: Cpu,
        fuse: Callable[[Activation | None, Sequence[Projection], object], Linear[Any]],
        count: int,
        max_rank: int,
        max_rows: int,
        terms: int,
    ) -> None:
        """The kernels take factors in bf16. With several `terms`, also their rounding errors."""
        self._cpu, self._fuse, self._count = cpu, fuse, count
        self._precise, max_rank = terms > 1, max_rank * terms
        self._max_rank = max_rank + -max_rank % STRIP
        self._arena = Arena()  # Its own, so that the model's weights stay contiguous.
        self._row_slots = np.full(max_rows, NO_SLOT, np.int32)

    def select(self, slots: Ints) -> None:
        self._row_slots[: len(slots)] = slots

    def linear(self, activation: Activation | None, *projections: Projection) -> LoraLinear[Any]:
        gated = bool(activation) and len(projections) > 1
        width, first = PANEL // 2 if gated else PANEL, 0
        parts, extents = [], []
        for projection in projections:
            outputs, inputs = projection.weight.shape
            first_panel, skipped = divmod(first, width)
            columns = skipped + outputs + -(skipped + outputs) % width
            down = self._arena.zeros((self._count, self._max_rank * -(-inputs // 2)), np.uint32)
            up = self._arena.zeros((self._count, columns * self._max_rank // 2), np.uint32)
            parts.append(_Factors(down, up, np.zeros(self._count, np.int32), first_panel))
            extents.append((skipped, columns))
            first += 0 if gated else outputs
        linear = self._fuse(activation, projections, (self._row_slots, self._max_rank, parts))
        return LoraLinear(linear, partial(self._store, parts, extents))

    def _store(
        self,
        parts: Sequence[_Factors],
        extents: Sequence[tuple[int, int]],
        slot: int,
        updates: Sequence[LoraUpdate | None],
    ) -> None:
        for part, extent, update in zip(parts, extents, updates, strict=True):
            part.ranks[slot] = 0
            if update:
                down, up = split_factors(update, "bfloat16") if self._precise else update
                rank = part.ranks[slot] = len(down)
                self._pack(part.down[slot], down, 0, rank + -rank % STRIP)
                self._pack(part.up[slot], up, *extent)

    def _pack(self, room: NDArray[np.uint32], matrix: Floats, skipped: int, columns: int) -> None:
        pairs = -(-matrix.shape[1] // 2)
        words = room[: columns * pairs].reshape(-1, pairs, STRIP)
        words.fill(0)
        source = np.ascontiguousarray(matrix, ml_dtypes.bfloat16).view(np.uint16)
        self._cpu.pack(words, source, np.arange(skipped, skipped + len(matrix), dtype=np.int32))
