"""`Ops.put` and `Overlay`, which LoRA needs, for the backends that use torch's tensors."""

from collections.abc import Callable

import torch
from torch import Tensor

from tokenmill_worker.ops.arrays import Ints


def put(
    upload: Callable[[Ints], Tensor], x: Tensor, rows: Ints, values: Tensor, columns: Ints | None
) -> None:
    if columns is None:
        x[upload(rows)] = values
    else:
        x[upload(rows)[:, None], upload(columns)] = values


class TorchOverlay:
    def __init__(self, upload: Callable[[Ints], Tensor], staged: Tensor) -> None:
        self._upload, self._staged = upload, staged
        self._covered = torch.zeros(len(staged), 1, dtype=torch.bool, device=staged.device)

    def __call__(self, x: Tensor) -> Tensor:
        return torch.where(self._covered[: len(x)], self._staged[: len(x)], x, out=x)

    def cover(self, rows: Ints, values: Tensor) -> None:
        indices = self._upload(rows).long()
        self._staged.index_copy_(0, indices, values)
        self._covered.index_fill_(0, indices, True)

    def clear(self) -> None:
        self._covered.zero_()
