"""Turns a kernel that keeps states into a `Recurrence`."""

from collections.abc import Callable

from torch import Tensor

from tokenmill_kernels.cuda.gpu import Gpu
from tokenmill_kernels.cuda.states import States
from tokenmill_worker.ops.batch import Batch, LayerState, Recurrence


def recurrence(gpu: Gpu, launch: Callable[[Tensor, States], Tensor]) -> Recurrence[Tensor]:
    def bind(state: LayerState[Tensor]) -> Callable[[Tensor, Batch[Tensor]], Tensor]:
        cache = state.memory, state.page_bytes, gpu.upload(state.pieces)
        own = slice(state.table, state.table + 3)
        return lambda x, batch: launch(
            x, States(*cache, batch.tables[own], batch.blocks, batch.positions)
        )

    return bind
