"""The operations before and after latent attention: its norms, and a matmul for each head."""

import triton
import triton.language as tl
from torch import Tensor

from tokenmill_kernels.cuda.gpu import Gpu
from tokenmill_kernels.cuda.ordering import await_previous_kernel

# One tile for every batch, so that a row's bits do not depend on the others.
_TILE = 64


def slice_norm(gpu: Gpu, weight: Tensor, epsilon: float, start: int, x: Tensor) -> Tensor:
    """An RMS norm of as many columns as there are float32 weights, from `start` on."""
    (rows, stride), width = x.shape, len(weight)
    if not 0 <= start <= stride - width:
        raise ValueError("The slice is outside the rows.")
    out = gpu.empty(rows, width)
    gpu.launch("slice_norm", rows, width // 2, out, x, weight, stride, start, width, float(epsilon))
    return out


def head_linear(gpu: Gpu, weights: Tensor, head_stride: int, x: Tensor) -> Tensor:
    """`weights` is [head, outputs, inputs]. A head's inputs start at `head * head_stride`."""
    (heads, outputs, inputs), (rows, stride) = weights.shape, x.shape
    if (heads - 1) * head_stride + inputs > stride:
        raise ValueError("The rows do not hold these heads' inputs.")
    out = gpu.empty(rows, heads * outputs)
    gpu.launch_triton(
        _head_linear,
        (triton.cdiv(rows, _TILE), triton.cdiv(outputs, _TILE), heads),
        *(out, x, weights, rows),
        STRIDE=stride,
        HEAD_STRIDE=head_stride,
        INPUTS=inputs,
        OUTPUTS=outputs,
        TILE=_TILE,
        num_warps=4,
        num_stages=3,
    )
    return out


@triton.jit(do_not_specialize=["rows"])
def _head_linear(
    out: tl.tensor,
    x: tl.tensor,
    weights: tl.tensor,
    rows: tl.tensor,
    STRIDE: tl.constexpr,
    HEAD_STRIDE: tl.constexpr,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    TILE: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    await_previous_kernel(OVERLAP)
    head, heads = tl.program_id(2), tl.num_programs(2)
    row = (tl.program_id(0).to(tl.int64) * TILE + tl.arange(0, TILE))[:, None]
    column = tl.program_id(1) * TILE + tl.arange(0, TILE)
    sums = tl.zeros((TILE, TILE), tl.float32)
    for first in range(0, INPUTS, TILE):
        at = (first + tl.arange(0, TILE))[None, :]
        left = tl.load(
            x + row * STRIDE + head * HEAD_STRIDE + at, (row < rows) & (at < INPUTS), 0.0
        )
        own = weights + (head * OUTPUTS + column[:, None]) * INPUTS + at
        right = tl.load(own, (column[:, None] < OUTPUTS) & (at < INPUTS), 0.0)
        sums = tl.dot(left, tl.trans(right), sums)
    out += (row * heads + head) * OUTPUTS + column[None, :]
    tl.store(out, sums.to(out.dtype.element_ty), (row < rows) & (column[None, :] < OUTPUTS))
