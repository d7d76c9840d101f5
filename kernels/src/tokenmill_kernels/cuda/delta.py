"""Launches the kernel in csrc/delta.cu."""

from typing import NamedTuple

from torch import Tensor

from tokenmill_kernels.cuda.gpu import Gpu
from tokenmill_kernels.cuda.states import States

_MAX_DIM = 128
_THREADS_PER_COLUMN = 4


class DeltaWeights(NamedTuple):
    columns: Tensor
    """[value head, 6] of int32: where its query, key, value, output gate, b and a start."""
    rates: Tensor
    time_biases: Tensor
    gains: Tensor
    width: int
    key_dim: int
    epsilon: float


def delta_rule(gpu: Gpu, weights: DeltaWeights, x: Tensor, ba: Tensor, states: States) -> Tensor:
    columns, rates, time_biases, gains, width, key_dim, epsilon = weights
    rows, heads, value_dim = len(x), len(columns), len(gains)
    if max(key_dim, value_dim) > _MAX_DIM:
        raise ValueError(f"a head has more than {_MAX_DIM} dimensions")
    if x.shape[1] != width or ba.shape != (rows, 2 * heads):
        raise ValueError("the widths do not fit the heads")
    if len(states.pieces) != heads:
        raise ValueError("the state has the wrong number of pieces")
    out = gpu.empty(rows, heads * value_dim)
    gpu.launch(
        "delta_rule",
        rows * heads,
        _THREADS_PER_COLUMN * value_dim,
        *(
            out,
            x,
            ba,
            columns,
            rates,
            time_biases,
            gains,
            width,
            key_dim,
            value_dim,
            float(epsilon),
        ),
        *states.arguments,
    )
    return out
