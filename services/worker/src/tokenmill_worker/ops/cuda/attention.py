"""The CUDA backend's attention, which plans each step once for all layers that attend alike."""

from collections.abc import Callable
from functools import partial

from torch import Tensor

from tokenmill_kernels.cuda.attention import PagedAttention
from tokenmill_kernels.cuda.gpu import Gpu
from tokenmill_worker.ops.interface import Batch, Heads, LayerCache


class CudaAttention:
    def __init__(self, gpu: Gpu, heads: Heads, rotary: Tensor) -> None:
        self._dtype, self._heads, self._layers = gpu.dtype, heads, 0
        sizes = heads.queries, heads.keys, heads.dim
        self._paged = PagedAttention(gpu, *sizes, heads.scale, rotary, heads.soft_cap, heads.window)

    def layer(self, cache: LayerCache[Tensor]) -> Callable[[Tensor, Batch[Tensor]], Tensor]:
        shape = 2, self._heads.keys, cache.block_size, self._heads.dim
        blocks = cache.pages.view(self._dtype).view(len(cache.pages), *shape)
        self._layers += 1
        return partial(self._attend, self._layers == 1, blocks, cache.table)

    def _attend(
        self, first: bool, cache: Tensor, table: int, qkv: Tensor, batch: Batch[Tensor]
    ) -> Tensor:
        tables = batch.tables[table]
        if first:
            self._paged.plan(batch.positions, tables)
        queries = self._paged.store(cache, qkv, batch.positions, tables, batch.blocks)
        return self._paged.attend(cache, queries, tables, batch.blocks)
