"""DeepSeek's sparse attention: latent attention over the keys that an indexer picks.

The indexer has a small key of its own for each token, which a block of the cache holds behind its
latents. Every rank has the whole indexer, so all pick the same keys with nothing to exchange.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Generic

from tokenmill_config import ConfigError
from tokenmill_worker.cache.layout import CacheSpec
from tokenmill_worker.models.config_fields import CHECK_CONFIG
from tokenmill_worker.models.mixers.latent_attention import LatentAttentionSpec, LatentMixer
from tokenmill_worker.models.mixers.mixer import Binding, CacheView, LayerLoader, Mix, Mixer
from tokenmill_worker.models.projections import Projections
from tokenmill_worker.ops.arrays import Tensor
from tokenmill_worker.ops.batch import Batch, LayerCache
from tokenmill_worker.ops.interface import Ops
from tokenmill_worker.ops.latent import IndexerHeads, IndexerRows
from tokenmill_worker.weights.slices import WeightSlice

INDEXER = "self_attn.indexer"
_NORM_EPSILON = 1e-6


@dataclass(frozen=True, kw_only=True)
class SparseAttentionSpec(LatentAttentionSpec):
    indexer: IndexerHeads
    reuses_picks: bool = False
    """Whether the layer has no indexer, and attends to the same keys as the layer before it."""

    @property
    def needs_previous_layer(self) -> bool:
        return self.reuses_picks

    @property
    def inner_activations(self) -> int:
        return super().inner_activations + self.indexer.top + self.indexer.count * self.indexer.dim

    def cache(self, ops: Ops[Any]) -> CacheSpec:
        keys = 0 if self.reuses_picks else ops.indexer_bytes(self.indexer)
        return CacheSpec(ops.latent_bytes(self.heads) + keys)

    def inner_matmuls(self, projections: Projections) -> list[list[WeightSlice]]:
        return [*super().inner_matmuls(projections), *self.indexer_matmuls(projections)]

    def indexer_matmuls(self, projections: Projections) -> list[list[WeightSlice]]:
        """Those of queries, keys and weights. Checkpoints quantise only some, so none is fused."""
        if self.reuses_picks:
            return []
        count, dim = self.indexer.count, self.indexer.dim
        narrow = projections._replace(width=self.query_rank or 0)
        return [
            source.row_ranges(f"{INDEXER}.{name}", outputs, [range(outputs)])
            for source, name, outputs in (
                (narrow, "wq_b", count * dim),
                (projections, "wk", dim),
                (projections, "weights_proj", count),
            )
        ]

    def load(self, loader: LayerLoader[Tensor]) -> Mixer[Tensor]:
        return _SparseAttention(self, loader)

    def check(self) -> None:
        super().check()
        if min(self.query_rank or 0, self.indexer.count, self.indexer.top) < 1:
            raise ConfigError(
                f"q_lora_rank, index_n_heads and index_topk must be positive. {CHECK_CONFIG}"
            )
        if self.indexer.dim < self.heads.rotary_dim:
            raise ConfigError(
                f"index_head_dim is {self.indexer.dim}, which is less than the qk_rope_head_dim of "
                f"{self.heads.rotary_dim}. {CHECK_CONFIG}"
            )


class _Indexer(Generic[Tensor]):
    """One layer's indexer, with its weights loaded."""

    def __init__(self, spec: SparseAttentionSpec, loader: LayerLoader[Tensor]) -> None:
        self._spec, self._ops = spec, loader.ops
        matmuls = map(loader.linear, spec.indexer_matmuls(loader.projections))
        self._queries, self._keys, self._weights = matmuls
        gains, shifts = (
            loader.tensor(f"{INDEXER}.k_norm.{kind}", spec.indexer.dim)
            for kind in ("weight", "bias")
        )
        self._norm = loader.ops.layer_norm(gains, shifts, _NORM_EPSILON)

    def bind(
        self, cache: LayerCache[Tensor], binding: Binding
    ) -> Callable[[Tensor, Tensor, Batch[Tensor]], Tensor]:
        """Return a call from the layer's input and the queries' latent to the picks."""
        rotary, length = self._spec.rotary, binding.max_len
        heads = replace(self._spec.indexer, top=min(self._spec.indexer.top, length))
        pick = binding.shared(
            (heads, rotary), lambda: self._ops.indexer(heads, binding.rotary_table(rotary))
        ).layer(cache)

        def picks(x: Tensor, query_latent: Tensor, batch: Batch[Tensor]) -> Tensor:
            keys = self._norm(self._keys(x))
            return pick(IndexerRows(self._queries(query_latent), keys, self._weights(x)), batch)

        return picks


class _LatestPicks(Generic[Tensor]):
    """Passes an indexer's picks on to the layers after it, within one forward pass."""

    picks: Tensor


class _SparseAttention(Mixer[Tensor]):
    """`project` passes its input on, because the indexer reads it too."""

    def __init__(self, spec: SparseAttentionSpec, loader: LayerLoader[Tensor]) -> None:
        self._latent = LatentMixer(spec, loader)
        self._latent_bytes = loader.ops.latent_bytes(spec.heads)
        self._indexer = None if spec.reuses_picks else _Indexer(spec, loader)
        self.project, self.output = lambda x: x, self._latent.output

    def bind(self, cache: CacheView[Tensor], binding: Binding) -> Mix[Tensor]:
        assert isinstance(cache, LayerCache), "Sparse attention keeps every token's latent."
        latents, keys = cache.split(self._latent_bytes)
        attend = self._latent.bind_attention(latents, binding)
        pick = self._indexer and self._indexer.bind(keys, binding)
        latest: _LatestPicks[Tensor] = binding.shared(_LatestPicks, _LatestPicks)

        def mix(x: Tensor, batch: Batch[Tensor]) -> Tensor:
            fused = self._latent.project(x)
            query_latent = self._latent.query_latent(fused)
            if pick:
                latest.picks = pick(x, query_latent, batch)
            return attend(fused, query_latent, batch, latest.picks)

        return mix
