"""Compares every kernel that a model will launch with plain torch in float32."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from tokenmill_kernels.cuda.attention import SPLIT_KEYS
from tokenmill_kernels.cuda.cases import Case, Cases, Shapes
from tokenmill_kernels.cuda.gpu import Gpu
from tokenmill_kernels.cuda.matmul import Matmul

# In units of the type's epsilon. Just rounding the result costs about a quarter of one.
_ALLOWED_ERROR = 2
# From this many rows on, even the narrowest matrix has a tile for each processor.
_MOST_CHECKED_ROWS = 1 << 14


class Finding(NamedTuple):
    name: str
    error: float
    """The error of the worst row, relative to that row's norm."""
    correct: bool
    repeatable: bool
    """Whether a row came out with the same bits as it did in a smaller batch."""


def check_kernels(
    gpu: Gpu, shapes: Shapes, most_rows: int, kind: type[Matmul] = Matmul
) -> Iterator[Finding]:
    """Check each kernel, waiting for the GPU.

    This also compiles all that steps of up to `most_rows` rows need.
    """
    cases = Cases(gpu, shapes)
    for case in (cases.gather(3), cases.rms_norm(3), cases.greedy(2)):
        yield _judge(gpu, case, case.ours())
    if shapes.table:
        case = cases.look_up(shapes.table)
        yield _judge(gpu, case, case.ours())

    for matrix in shapes.matrices:
        matmul, with_rows = cases.matmul(matrix, min(most_rows, _MOST_CHECKED_ROWS), kind)
        smaller = None
        for rows in matmul.turning_points(min(most_rows, _MOST_CHECKED_ROWS)):
            case = with_rows(rows)
            got = case.ours()
            yield _judge(gpu, case, got, smaller is None or _same(got[: len(smaller)], smaller))
            smaller = got

    # One token gets a program for each split of the keys. Many tokens get one for all the splits.
    stored, with_tokens = cases.attention(sequences=1, context=SPLIT_KEYS + 30)
    yield _judge(gpu, stored, stored.ours())
    one, many = with_tokens(1), with_tokens(40)
    alone, together = one.ours(), many.ours()
    yield _judge(gpu, one, alone)
    yield _judge(gpu, many, together, _same(together[-1:], alone))
    graph = cases.graph()
    yield _judge(gpu, graph, graph.ours())


def _judge(gpu: Gpu, case: Case, got: Tensor, repeatable: bool = True) -> Finding:
    expected = case.plain(torch.float32).reshape(len(got), -1).float()
    wrong = (got.view(expected.shape).float() - expected).square().sum(1)
    error = float((wrong / expected.square().sum(1).clamp(min=1e-30)).max().sqrt())
    allowed = _ALLOWED_ERROR * torch.finfo(gpu.dtype).eps if got.is_floating_point() else 0
    return Finding(case.name, error, error <= allowed, repeatable)


def _same(first: Tensor, second: Tensor) -> bool:
    return torch.equal(first.view(torch.int16), second.view(torch.int16))
