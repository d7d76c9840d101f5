"""The CPU backend's indexer. Its picks are floats, like all of this backend's activations."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from numpy.typing import NDArray

from tokenmill_kernels.cpu import Cpu
from tokenmill_worker.ops.arrays import Floats
from tokenmill_worker.ops.batch import Batch, LayerCache
from tokenmill_worker.ops.latent import IndexerHeads, IndexerRows

_Array = NDArray[Any]


class CpuIndexer(NamedTuple):
    cpu: Cpu
    with_width: Callable[..., _Array]
    """Runs or records a kernel whose output has a given width."""
    heads: IndexerHeads
    rotary: Floats
    dtype: str

    def layer(
        self, cache: LayerCache[_Array]
    ) -> Callable[[IndexerRows[_Array], Batch[_Array]], _Array]:
        return partial(self._pick, cache)

    def _pick(
        self, cache: LayerCache[_Array], given: IndexerRows[_Array], batch: Batch[_Array]
    ) -> _Array:
        return self.with_width(
            self.cpu.pick_keys,
            *(self.heads.top, *given, cache.pages, self.rotary),
            *(batch.positions, batch.tables[cache.table], batch.blocks, cache.block_size),
            *(self.heads.interleaved, self.dtype),
        )
