"""The indexer of sparse attention, in plain torch."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from tokenmill_worker.ops.batch import Batch, LayerCache
from tokenmill_worker.ops.latent import IndexerHeads, IndexerRows
from tokenmill_worker.ops.reference.latent_attention import rotate, split_columns


class ReferenceIndexer(NamedTuple):
    heads: IndexerHeads
    rotary: Tensor
    dtype: torch.dtype

    def layer(
        self, cache: LayerCache[Tensor]
    ) -> Callable[[IndexerRows[Tensor], Batch[Tensor]], Tensor]:
        shape = len(cache.pages), cache.block_size, self.heads.dim
        return partial(self._pick, cache.pages.view(self.dtype).view(shape), cache.table)

    def _pick(
        self, cache: Tensor, table: int, given: IndexerRows[Tensor], batch: Batch[Tensor]
    ) -> Tensor:
        heads, positions, starts = self.heads, batch.positions, batch.tables[table]
        block_size = cache.shape[1]

        def locate(tables: Tensor | int, positions: Tensor) -> tuple[Tensor, Tensor]:
            return batch.blocks[tables + positions // block_size], positions % block_size

        cache[locate(starts, positions)] = self._rotate(given.keys[:, None], positions)[:, 0]
        queries = self._rotate(split_columns(given.queries, heads.count, heads.dim), positions)

        picks = torch.full((len(positions), heads.top), -1, device=cache.device)
        for start in set(starts.tolist()):
            rows = starts == start
            last = positions[rows, None]
            context = torch.arange(int(last.max()) + 1, device=cache.device)
            products = queries[rows].float() @ cache[locate(start, context)].float().T
            scores = torch.einsum("rhk,rh->rk", products.relu_(), given.weights[rows].float())
            scores = scores.masked_fill(scores.isnan(), torch.inf)
            scores = scores.masked_fill(context > last, -torch.inf)
            best = scores.argsort(descending=True, stable=True)[:, : heads.top].sort().values
            picks[rows, : best.shape[1]] = best.masked_fill(best > last, -1)
        return picks

    def _rotate(self, x: Tensor, positions: Tensor) -> Tensor:
        """Rotate the start of each of [row, head, dimension]."""
        turned = self.rotary.shape[1]
        start = rotate(x[..., :turned], self.rotary[positions], self.heads.interleaved)
        return torch.cat([start, x[..., turned:]], -1)
