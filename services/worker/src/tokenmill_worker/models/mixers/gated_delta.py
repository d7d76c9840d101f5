"""Gated DeltaNet: a short convolution, then the gated delta rule on a matrix for each head."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from tokenmill_config import ConfigError
from tokenmill_worker.cache.layout import StateSpec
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
from tokenmill_worker.ops.arrays import Floats, Tensor
from tokenmill_worker.ops.batch import LayerState
from tokenmill_worker.ops.convolution import MAX_TAPS, Convolution, conv_pieces
from tokenmill_worker.ops.delta_rule import MAX_HEAD_DIM, DeltaHeads, DeltaRule
from tokenmill_worker.ops.interface import Ops
from tokenmill_worker.weights.slices import WeightSlice

_AT = "linear_attn."


@dataclass(frozen=True)
class GatedDeltaSpec(MixerSpec):
    heads: DeltaHeads
    """Those of all ranks together. Qwen3-Next's are interleaved, and stored under other names."""
    taps: int
    """How many tokens the convolution spans."""

    @property
    def key_heads(self) -> range:
        return split_evenly(range(self.heads.keys), self.rank.size)[self.rank.number]

    @property
    def own_heads(self) -> DeltaHeads:
        return self.heads._replace(
            keys=len(self.key_heads), values=len(self.share(self.heads.values))
        )

    @property
    def max_ranks(self) -> int:
        return self.heads.keys

    def share(self, size: int) -> range:
        """Return this rank's part of something that has as much for each key head."""
        return scaled(self.key_heads, size // self.heads.keys)

    def cache(self, ops: Ops[Any]) -> StateSpec:
        own = self.own_heads
        return StateSpec((*own.state_pieces, *conv_pieces(sum(own.widths), self.taps)))

    def sublayer(self, projections: Projections) -> Sublayer:
        widths = self.heads.widths
        inputs = (
            [("in_proj_qkvz", sum(widths))]
            if self.heads.interleaved
            else list(zip([*["in_proj_qkv"] * 3, "in_proj_z"], widths, strict=True))
        )
        output = projections.row_parallel(_AT + "out_proj", widths[2], self.share(widths[2]))
        return Sublayer(self._split_outputs(projections, inputs), output)

    def inner_matmuls(self, projections: Projections) -> list[list[WeightSlice]]:
        """b and a are a matmul of their own, since quantised checkpoints leave them in bf16."""
        count = self.heads.values
        inputs = (
            [("in_proj_ba", 2 * count)]
            if self.heads.interleaved
            else [("in_proj_b", count), ("in_proj_a", count)]
        )
        return [self._split_outputs(projections, inputs)]

    def load(self, loader: LayerLoader[Tensor]) -> Mixer[Tensor]:
        return _GatedDelta(self, loader)

    def check(self) -> None:
        keys, values, key_dim, value_dim, _ = self.heads
        if min(keys, values, key_dim, value_dim) < 1 or values % keys:
            raise ConfigError(
                "The sizes in config.json must be positive, and linear_num_value_heads a multiple "
                f"of linear_num_key_heads. {CHECK_CONFIG}"
            )
        if not 2 <= self.taps <= MAX_TAPS:
            raise MissingOption(
                f"linear_conv_kernel_dim {self.taps} is not supported; from 2 to {MAX_TAPS} are."
            )
        if max(key_dim, value_dim) > MAX_HEAD_DIM:
            raise MissingOption(
                f"linear_key_head_dim is {key_dim} and linear_value_head_dim is {value_dim}. "
                f"More than {MAX_HEAD_DIM} is not supported."
            )

    def _split_outputs(
        self, projections: Projections, inputs: list[tuple[str, int]]
    ) -> list[WeightSlice]:
        return projections.column_parallel(
            [(_AT + n, size, self.share(size)) for n, size in inputs]
        )


class _GatedDelta(Mixer[Tensor]):
    def __init__(self, spec: GatedDeltaSpec, loader: LayerLoader[Tensor]) -> None:
        inputs, output = spec.sublayer(loader.projections)
        self.project = lambda x: x  # Two matmuls read it, so the mixing runs both.
        self._qkvz = loader.linear(inputs)
        (self._ba,) = map(loader.linear, spec.inner_matmuls(loader.projections))
        self.output = loader.linear([output])
        self._matrices = spec.own_heads.values
        self._convolution = loader.ops.causal_conv(
            Convolution(_read_filters(spec, loader), silu=True)
        )
        self._rule = loader.ops.delta_rule(_read_rule(spec, loader))

    def bind(self, cache: CacheView[Tensor], binding: Binding) -> Mix[Tensor]:
        assert isinstance(cache, LayerState), "The delta rule keeps a state."
        rule = self._rule(cache.some(0, self._matrices))
        convolve = self._convolution(cache.some(self._matrices, len(cache.pieces) - self._matrices))
        return lambda x, batch: rule(convolve(self._qkvz(x), batch), self._ba(x), batch)


def _read_filters(spec: GatedDeltaSpec, loader: LayerLoader[Any]) -> Floats:
    """Return [channel, tap] for all of the projection's outputs, in their order.

    The output gates get a filter that changes nothing, and so only the SiLU that they need too.
    """
    widths = spec.heads.widths[:3]
    stored = loader.tensor(_AT + "conv1d.weight", sum(widths), 1, spec.taps)[:, 0]
    *convolved, gates = spec.own_heads.input_columns()
    filters = np.zeros((sum(spec.own_heads.widths), spec.taps), np.float32)
    for columns, whole in zip(convolved, np.split(stored, np.cumsum(widths[:2])), strict=True):
        filters[columns] = whole[spec.share(len(whole))]
    filters[gates, -1] = 1
    return filters


def _read_rule(spec: GatedDeltaSpec, loader: LayerLoader[Any]) -> DeltaRule:
    def read(name: str, size: int) -> Floats:
        return np.array(loader.tensor(_AT + name, size), np.float32)

    count = spec.heads.values
    return DeltaRule(
        spec.own_heads,
        rates=np.exp(read("A_log", count)[spec.share(count)]),
        time_biases=read("dt_bias", count)[spec.share(count)],
        gains=read("norm.weight", spec.heads.value_dim),
        epsilon=loader.norm_epsilon,
    )
