"""LFM2's gated short convolution."""

from dataclasses import dataclass
from typing import Any

from tokenmill_worker.cache.layout import StateSpec
from tokenmill_worker.models.missing_option import MissingOption
from tokenmill_worker.models.mixers.mixer import (
    Binding,
    CacheView,
    LayerLoader,
    Mix,
    Mixer,
    MixerSpec,
)
from tokenmill_worker.models.projections import Projections, Sublayer, split_evenly
from tokenmill_worker.ops.arrays import Tensor
from tokenmill_worker.ops.batch import LayerState
from tokenmill_worker.ops.convolution import MAX_TAPS, Convolution, conv_pieces
from tokenmill_worker.ops.interface import Ops


@dataclass(frozen=True)
class ShortConvSpec(MixerSpec):
    """One matrix gives B, C and x, and the result is C * conv(B * x). Ranks split the channels."""

    channels: int
    taps: int
    bias: bool = False
    """Whether the convolution and both projections have biases."""

    @property
    def own_channels(self) -> range:
        return split_evenly(range(self.channels), self.rank.size)[self.rank.number]

    @property
    def max_ranks(self) -> int:
        return self.channels

    def cache(self, ops: Ops[Any]) -> StateSpec:
        return StateSpec(conv_pieces(len(self.own_channels), self.taps))

    def sublayer(self, projections: Projections) -> Sublayer:
        own = self.own_channels
        b, c, x = projections.column_parallel([("conv.in_proj", self.channels, own)] * 3, self.bias)
        output = projections.row_parallel("conv.out_proj", self.channels, own, self.bias)
        return Sublayer([x, b, c], output)

    def load(self, loader: LayerLoader[Tensor]) -> Mixer[Tensor]:
        return _ShortConv(self, loader)

    def check(self) -> None:
        if not 2 <= self.taps <= MAX_TAPS:
            raise MissingOption(
                f"conv_L_cache is {self.taps}. Convolutions of 2 to {MAX_TAPS} taps are supported."
            )


class _ShortConv(Mixer[Tensor]):
    def __init__(self, spec: ShortConvSpec, loader: LayerLoader[Tensor]) -> None:
        inputs, output = spec.sublayer(loader.projections)
        self.project, self.output = loader.linear(inputs), loader.linear([output])
        own = spec.own_channels
        weight = loader.tensor("conv.conv.weight", spec.channels, 1, spec.taps)[own, 0]
        bias = loader.tensor("conv.conv.bias", spec.channels)[own] if spec.bias else None
        self._conv = loader.ops.causal_conv(Convolution(weight, bias, gated=True))

    def bind(self, cache: CacheView[Tensor], binding: Binding) -> Mix[Tensor]:
        assert isinstance(cache, LayerState), "A convolution keeps its last inputs."
        return self._conv(cache)
