"""The causal convolution, in plain torch."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from tokenmill_worker.ops.batch import Recurrence
from tokenmill_worker.ops.convolution import CONV_PIECE_CHANNELS, Convolution
from tokenmill_worker.ops.reference.states import recurrence


def causal_conv(conv: Convolution, device: torch.device | str) -> Recurrence[Tensor]:
    weights, bias = (torch.from_numpy(array).to(device) for array in conv.by_tap())
    channels = len(bias)

    def step(row: Tensor, pieces: list[Tensor]) -> tuple[Tensor, Sequence[Tensor]]:
        values, rest = row[:channels], row[channels:]
        if conv.gated:
            values = values * rest[:channels]
        window = torch.cat([torch.cat(pieces, dim=1), values[None]])
        out = (window * weights).sum(0) + bias
        if conv.silu:
            out = functional.silu(out)
        out = out * rest[channels:] if conv.gated else torch.cat([out, rest])
        return out, _cut(window[1:])

    return recurrence([piece.shape for piece in _cut(weights[1:])], step)


def _cut(inputs: Tensor) -> Sequence[Tensor]:
    return torch.split(inputs, CONV_PIECE_CHANNELS, dim=1)
