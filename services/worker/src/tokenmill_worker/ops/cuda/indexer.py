"""The CUDA backend's indexer."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from torch import Tensor

from tokenmill_kernels.cuda import indexer
from tokenmill_kernels.cuda.gpu import Gpu
from tokenmill_worker.ops.batch import Batch, LayerCache
from tokenmill_worker.ops.latent import IndexerHeads, IndexerRows


class CudaIndexer(NamedTuple):
    gpu: Gpu
    heads: IndexerHeads
    rotary: Tensor

    def layer(
        self, cache: LayerCache[Tensor]
    ) -> Callable[[IndexerRows[Tensor], Batch[Tensor]], Tensor]:
        shape = len(cache.pages), cache.block_size, self.heads.dim
        return partial(self._pick, cache.pages.view(self.gpu.dtype).view(shape), cache.table)

    def _pick(
        self, cache: Tensor, table: int, given: IndexerRows[Tensor], batch: Batch[Tensor]
    ) -> Tensor:
        gpu, heads, rotary = self
        queries, keys, weights = given
        paging = batch.positions, batch.tables[table], batch.blocks
        rotated = indexer.store_keys(gpu, rotary, heads.interleaved, cache, queries, keys, *paging)
        return indexer.pick_keys(gpu, heads.top, len(rotary), cache, rotated, weights, *paging)
