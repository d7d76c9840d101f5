"""The sizes and weights of Mamba-2's operations, which every backend is given."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

MAX_STATE_SIZE = 256
"""The CUDA kernel holds a head's state in registers."""


class ScanHeads(NamedTuple):
    """Each group has one B and one C, which serve `heads // groups` consecutive heads."""

    heads: int
    groups: int
    dim: int
    state_size: int

    @property
    def widths(self) -> tuple[int, int, int, int, int]:
        """Those of a row's x, B, C, time steps and gates, which lie in this order."""
        inner, shared = self.heads * self.dim, self.groups * self.state_size
        return inner, shared, shared, self.heads, inner

    @property
    def state_pieces(self) -> tuple[int, ...]:
        """A float32 matrix for each head, with room for the CPU kernels' padding."""
        return (4 * (self.dim + -self.dim % 16) * self.state_size,) * self.heads


class SelectiveScan(NamedTuple):
    """A head's state S is [dim, state_size], and a row does this to it:

    step = clip(softplus(time_step + time_bias), *time_steps)
    S = exp(-rate * step) * S + outer(step * x, B)
    out = (S @ C + skip * x) * silu(gate)
    """

    heads: ScanHeads
    weights: NDArray[np.float32]
    """[3, head]: the rates, the time biases and the skips."""
    time_steps: tuple[float, float]


class SplitNorm(NamedTuple):
    """An RMS norm of each of several groups, where a rank's rows are a part of one of them."""

    gains: NDArray[np.float32]
    """Those of this rank's part."""
    group: int
    groups: int
    group_width: int
    epsilon: float
