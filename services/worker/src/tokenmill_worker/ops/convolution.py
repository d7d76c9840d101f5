"""The description of a causal convolution, and of the state that it keeps."""

from typing import NamedTuple

import numpy as np

from tokenmill_worker.ops.arrays import Floats, Weight

MAX_TAPS = 8
CONV_PIECE_CHANNELS = 256


class Convolution(NamedTuple):
    """A depthwise causal convolution of a row's first columns. The others pass through."""

    weight: Weight
    """[channels, taps], with from 2 to `MAX_TAPS` taps. The last is for the row itself."""
    bias: Weight | None = None
    silu: bool = False
    gated: bool = False
    """Whether a row is [x, b, c], each as wide as the channels, and the result c * conv(b * x)."""

    def by_tap(self) -> tuple[Floats, Floats]:
        """Return the weight as [taps, channels], and the bias or zeros."""
        bias = np.zeros(len(self.weight)) if self.bias is None else self.bias
        return np.array(self.weight.T, np.float32, order="C"), np.array(bias, np.float32)


def conv_pieces(channels: int, taps: int) -> tuple[int, ...]:
    """Return the bytes of each piece of a convolution's state: its last inputs, in float32."""
    starts = range(0, channels, CONV_PIECE_CHANNELS)
    return tuple(4 * (taps - 1) * min(CONV_PIECE_CHANNELS, channels - at) for at in starts)
