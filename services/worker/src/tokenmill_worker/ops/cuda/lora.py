"""The CUDA backend's LoRA slots."""

from collections.abc import Callable, Sequence

import numpy as np
from torch import Tensor

from tokenmill_kernels.cuda.gpu import Gpu
from tokenmill_kernels.cuda.lora import TILE, LowRank, RowTiles
from tokenmill_protocol.messages import NO_SLOT
from tokenmill_worker.ops.arrays import Ints
from tokenmill_worker.ops.cuda.bounds import require_within
from tokenmill_worker.ops.cuda.fused_rows import ALTERNATING, side_by_side
from tokenmill_worker.ops.interface import Activation, Linear, LoraLinear, LoraUpdate, Projection


class CudaLoraSlots:
    def __init__(
        self,
        gpu: Gpu,
        fuse: Callable[[Sequence[Projection], Sequence[slice], bool], Linear[Tensor]],
        count: int,
        max_rank: int,
        max_rows: int,
    ) -> None:
        self._gpu, self._fuse, self._max_rank = gpu, fuse, max_rank
        self._tiles = RowTiles(gpu, count, max_rows)
        self._selected = b""

    def select(self, slots: Ints) -> None:
        if (selected := slots.tobytes()) != self._selected:
            require_within(slots, NO_SLOT, self._tiles.slots, "a slot is out of range")
            self._selected = selected
            self._tiles.select(slots)

    def linear(self, activation: Activation | None, *parts: Projection) -> LoraLinear[Tensor]:
        gated = bool(activation) and len(parts) > 1
        gpu, row_slices = self._gpu, ALTERNATING if gated else side_by_side(parts)
        matmul = self._fuse(parts, row_slices, False)
        shape = sum(len(part.weight) for part in parts), parts[0].weight.shape[1]
        low_rank = LowRank(gpu, self._tiles, shape, row_slices, self._max_rank)

        def store(slot: int, updates: Sequence[LoraUpdate | None]) -> None:
            ranks = np.zeros(len(parts), np.int32)
            for part, (update, rows) in enumerate(zip(updates, row_slices, strict=True)):
                if update:
                    padding = (0, -len(update.down) % TILE)
                    down = np.pad(update.down, (padding, (0, 0)))
                    up = np.pad(update.up, ((0, 0), padding))
                    ranks[part] = rank = len(down)
                    low_rank.down[slot, part, :rank].copy_(gpu.upload(down))
                    low_rank.up[slot, rows, :rank].copy_(gpu.upload(up))
            low_rank.ranks[slot].copy_(gpu.upload(ranks))

        def linear(x: Tensor, residual: Tensor | None = None) -> Tensor:
            return low_rank(x, matmul(x), residual, gated, activation)

        return LoraLinear(linear, store)
