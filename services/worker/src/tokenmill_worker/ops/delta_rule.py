"""The sizes and weights of a gated delta rule, which every backend is given."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

MAX_HEAD_DIM = 128
"""The CUDA kernel holds a head's matrix in registers."""


class DeltaHeads(NamedTuple):
    """Each key head, with its query, serves `values // keys` consecutive value heads."""

    keys: int
    values: int
    key_dim: int
    value_dim: int
    interleaved: bool = False
    """Whether the inputs lie key head by key head, rather than each kind's heads together."""

    @property
    def widths(self) -> tuple[int, int, int, int]:
        """Those of a row's queries, keys, values and output gates."""
        keys, values = self.keys * self.key_dim, self.values * self.value_dim
        return keys, keys, values, values

    @property
    def state_pieces(self) -> tuple[int, ...]:
        """A float32 matrix for each value head, with room for the kernels' padding."""
        rows, columns = self.key_dim + -self.key_dim % 16, self.value_dim + -self.value_dim % 32
        return (4 * rows * columns,) * self.values

    def input_columns(self) -> list[NDArray[np.int32]]:
        """Return the columns of the queries, keys, values and output gates, head after head."""
        return self._split(self.widths)

    def first_columns(self) -> NDArray[np.int32]:
        """Return where each value head finds its query, key, value, output gate, b and a."""
        queries, keys, values, gates = self.input_columns()
        group = self.values // self.keys
        firsts = [own[:: self.key_dim].repeat(group) for own in (queries, keys)]
        firsts += [own[:: self.value_dim] for own in (values, gates)]
        return np.stack([*firsts, *self._split((self.values, self.values))], axis=1)

    def _split(self, widths: tuple[int, ...]) -> list[NDArray[np.int32]]:
        runs = self.keys if self.interleaved else 1
        columns = np.arange(sum(widths), dtype=np.int32).reshape(runs, -1)
        return [part.ravel() for part in np.split(columns, np.cumsum(widths[:-1]) // runs, axis=1)]


class DeltaRule(NamedTuple):
    """A value head's state S is [key_dim, value_dim]. With q and k scaled to unit length, a row is:

        S *= exp(-rate * softplus(a + time_bias))
        S += outer(k, sigmoid(b) * (v - k @ S))
        out = rms_norm(q @ S / sqrt(key_dim), gains, epsilon) * output_gate

    The arrays are float32.
    """

    heads: DeltaHeads
    rates: NDArray[np.float32]
    """[value head]"""
    time_biases: NDArray[np.float32]
    """[value head]"""
    gains: NDArray[np.float32]
    """[value_dim]"""
    epsilon: float
