"""Launches the kernel in csrc/conv.cu."""

from torch import Tensor

from tokenmill_kernels.cuda.gpu import Gpu
from tokenmill_kernels.cuda.states import States

_MAX_TAPS = 8
_MAX_PIECE_CHANNELS = 256


def causal_conv(
    gpu: Gpu,
    weights: Tensor,
    bias: Tensor,
    piece_channels: int,
    silu: bool,
    gated: bool,
    x: Tensor,
    states: States,
) -> Tensor:
    """`weights` is [taps, channels]. It and `bias` are float32."""
    (rows, width), (taps, channels) = x.shape, weights.shape
    pieces = -(-channels // piece_channels)
    if not 2 <= taps <= _MAX_TAPS:
        raise ValueError(f"a convolution needs from 2 to {_MAX_TAPS} taps")
    if width != 3 * channels if gated else width < channels:
        raise ValueError("the rows do not fit the convolution's channels")
    if len(states.pieces) != pieces or piece_channels > _MAX_PIECE_CHANNELS:
        raise ValueError("the state has the wrong number of pieces")
    out = gpu.empty(rows, channels if gated else width)
    gpu.launch(
        "causal_conv",
        rows * pieces,
        min(channels, piece_channels),
        *(out, x, weights, bias, width, channels, taps, piece_channels, int(silu), int(gated)),
        *states.arguments,
    )
    return out
