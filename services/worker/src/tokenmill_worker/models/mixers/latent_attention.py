"""DeepSeek's multi-head latent attention, which caches one latent and one rotated key per token.

A head's keys and values are projections of the latent, and they are never computed. Instead the
key projection is applied backwards to the query, and the value projection to the weighted sum of
latents. Prefills take this absorbed form too, so that a token has the same bits in both.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tokenmill_config import ConfigError
from tokenmill_worker.cache.layout import CacheSpec
from tokenmill_worker.lora.head_matrices import HeadMatrices
from tokenmill_worker.models.config_fields import CHECK_CONFIG
from tokenmill_worker.models.missing_option import MissingOption
from tokenmill_worker.models.mixers.mixer import (
    Binding,
    CacheView,
    LayerLoader,
    Mix,
    Mixer,
    MixerSpec,
)
from tokenmill_worker.models.projections import Projections, Sublayer, scaled, split_evenly
from tokenmill_worker.models.rotary import Rotary
from tokenmill_worker.ops.arrays import Floats, Tensor
from tokenmill_worker.ops.batch import Batch, LayerCache
from tokenmill_worker.ops.interface import Ops
from tokenmill_worker.ops.latent import LatentHeads, LatentRows
from tokenmill_worker.weights.slices import WeightSlice

_QUERY_NORM, _LATENT_NORM = "self_attn.q_a_layernorm", "self_attn.kv_a_layernorm"
_NORM_EPSILON = 1e-6  # transformers does not give these two norms the config's rms_norm_eps.


@dataclass(frozen=True)
class LatentAttentionSpec(MixerSpec):
    heads: LatentHeads
    """Those of all ranks together. Ranks divide the heads, and each caches the whole latent."""
    value_dim: int
    query_rank: int | None
    """The width through which the queries are projected, or None for a single matrix."""
    rotary: Rotary
    scale: float
    bias: bool = False
    """Whether the projections to the latents and the output projection have biases."""
    scale_growth: float = 0.0
    scale_period: int = 1
    """Scores are multiplied by 1 + scale_growth * log(1 + position // scale_period)."""

    @property
    def plain_dim(self) -> int:
        """How many of a query head's dimensions are not rotated."""
        return self.heads.query_dim - self.heads.rotary_dim

    @property
    def own_heads(self) -> LatentHeads:
        return replace(self.heads, count=len(self._own))

    @property
    def norms(self) -> Mapping[str, int]:
        queries = {_QUERY_NORM: self.query_rank} if self.query_rank else {}
        return {**queries, _LATENT_NORM: self.heads.rank}

    @property
    def rotaries(self) -> tuple[Rotary, ...]:
        return (self.rotary,)

    @property
    def max_ranks(self) -> int:
        return self.heads.count

    @property
    def plain_parameters(self) -> int:
        return len(self._own) * (self.plain_dim + self.value_dim) * self.heads.rank

    @property
    def inner_activations(self) -> int:
        return 2 * len(self._own) * self.heads.rank

    def cache(self, ops: Ops[Any]) -> CacheSpec:
        return CacheSpec(ops.latent_bytes(self.heads))

    def sublayer(self, projections: Projections) -> Sublayer:
        if rank := self.query_rank:
            queries = projections.row_ranges("self_attn.q_a_proj", rank, [range(rank)], self.bias)
        else:
            queries = self._by_head(projections, "self_attn.q_proj", self.heads.query_dim)
        cached, values = self.heads.cached, self.value_dim
        latents = projections.row_ranges(
            "self_attn.kv_a_proj_with_mqa", cached, [range(cached)], self.bias
        )
        output = projections.row_parallel(
            "self_attn.o_proj", self.heads.count * values, scaled(self._own, values), self.bias
        )
        return Sublayer([*queries, *latents], output)

    def inner_matmuls(self, projections: Projections) -> list[list[WeightSlice]]:
        if not self.query_rank:
            return []
        narrow = projections._replace(width=self.query_rank)
        return [self._by_head(narrow, "self_attn.q_b_proj", self.heads.query_dim)]

    def head_projections(self, projections: Projections) -> list[WeightSlice]:
        narrow = projections._replace(width=self.heads.rank)
        return self._by_head(narrow, "self_attn.kv_b_proj", self.plain_dim + self.value_dim)

    def load(self, loader: LayerLoader[Tensor]) -> Mixer[Tensor]:
        return LatentMixer(self, loader)

    def check(self) -> None:
        heads = self.heads
        sizes = [heads.count, heads.rank, heads.rotary_dim, self.plain_dim, self.value_dim]
        if min(*sizes, self.scale_period, 1 if self.query_rank is None else self.query_rank) < 1:
            raise ConfigError(f"The sizes of latent attention must be positive. {CHECK_CONFIG}")
        if (rotated := 2 * len(self.rotary.frequencies)) != heads.rotary_dim:
            raise ConfigError(
                f"The rope parameters turn {rotated} dimensions, but qk_rope_head_dim is "
                f"{heads.rotary_dim}. {CHECK_CONFIG}"
            )
        if self.rotary.short:
            raise MissingOption("The rope type 'longrope' is not supported with latent attention.")

    def scales(self, positions: int) -> Floats:
        """Return the factor on the scores of a query at each position."""
        periods = np.arange(positions) // self.scale_period
        return np.asarray(self.scale * (1 + self.scale_growth * np.log1p(periods)), np.float32)

    @property
    def _own(self) -> range:
        return split_evenly(range(self.heads.count), self.rank.size)[self.rank.number]

    def _by_head(self, projections: Projections, name: str, dim: int) -> list[WeightSlice]:
        return projections.row_ranges(name, self.heads.count * dim, [scaled(self._own, dim)])


class LatentMixer(Mixer[Tensor]):
    """`project` gives the queries or their latent, the token's latent and its key, side by side."""

    def __init__(self, spec: LatentAttentionSpec, loader: LayerLoader[Tensor]) -> None:
        self._spec, self._ops = spec, loader.ops
        heads, plain = spec.own_heads, spec.plain_dim
        inputs, output = spec.sublayer(loader.projections)
        self.project, self.output = loader.linear(inputs), loader.linear([output])

        def norm(name: str, start: int) -> Callable[[Tensor], Tensor]:
            return loader.inner_norm(
                {name: spec.norms[name]},
                lambda ops, gains: ops.slice_norm(gains[0], _NORM_EPSILON, start),
            )

        self._latents = norm(_LATENT_NORM, len(inputs[0].rows))
        self.query_latent: Callable[[Tensor], Tensor] = lambda fused: fused
        self._queries: Callable[[Tensor], Tensor] = lambda fused: fused
        if spec.query_rank:
            self.query_latent = norm(_QUERY_NORM, 0)
            self._queries = loader.linear(spec.inner_matmuls(loader.projections)[0])
        (part,) = spec.head_projections(loader.projections)
        self._absorb, self._values = loader.head_linears(
            HeadMatrices(part, heads.count, slice(plain), True, heads.query_dim),
            HeadMatrices(part, heads.count, slice(plain, None), False, heads.rank),
        )

    def bind(self, cache: CacheView[Tensor], binding: Binding) -> Mix[Tensor]:
        assert isinstance(cache, LayerCache), "Latent attention keeps every token's latent."
        attend = self.bind_attention(cache, binding)
        return lambda fused, batch: attend(fused, self.query_latent(fused), batch, None)

    def bind_attention(
        self, cache: LayerCache[Tensor], binding: Binding
    ) -> Callable[[Tensor, Tensor, Batch[Tensor], Tensor | None], Tensor]:
        """Return a call on the results of `project` and `query_latent`, a batch, and any picks."""
        spec, length = self._spec, binding.max_len
        layer = binding.shared(
            (spec.own_heads, spec.rotary, spec.scale, spec.scale_growth, spec.scale_period),
            lambda: self._ops.latent_attention(
                spec.own_heads, binding.rotary_table(spec.rotary), spec.scales(length)
            ),
        ).layer(cache)

        def attend(
            fused: Tensor, query_latent: Tensor, batch: Batch[Tensor], picks: Tensor | None
        ) -> Tensor:
            queries = self._queries(query_latent)
            rows = LatentRows(self._absorb(queries), queries, self._latents(fused), fused)
            return self._values(layer(rows, batch, picks))

        return attend
