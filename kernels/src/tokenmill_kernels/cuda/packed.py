"""Weights of 4 or 8 bits, which stay packed in memory and are dequantised in registers.

A weight is stored as a small code, called its level. Its value is (level - zero) * scale, or in FP8
and FP4 level * scale, rounded once to the activations' type. From there on, a matmul does the same
arithmetic as with plain weights, and is equally batch-invariant.
"""

from typing import NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl
from numpy.typing import NDArray
from torch import Tensor

from tokenmill_kernels.cuda.gpu import Gpu
from tokenmill_kernels.cuda.ordering import await_previous_kernel


class Packed(NamedTuple):
    levels: Tensor
    """[columns, bytes of whole groups]. Of two levels in a byte, the first is in the low half."""
    grids: Tensor
    """[groups, columns] of float32 scales. With integer levels, the low byte is the zero point."""
    bits: int
    group: int
    inputs: int
    order: Tensor | None
    """The input that each level of a column multiplies, where they are not in order."""
    exponent_bits: int = 0
    """2 if the levels are FP4 numbers, 4 or 5 if FP8. With 4 there is no NaN: all ones is 480."""

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.levels), self.inputs if self.order is None else len(self.order)

    @property
    def nbytes(self) -> int:
        return self.levels.nbytes + self.grids.nbytes

    def widened(self, dtype: torch.dtype) -> Tensor:
        """Dequantise the weights in plain torch, to check the kernels against."""
        levels = self.levels
        if self.bits == 4:
            levels = torch.stack([levels & 15, levels >> 4], 2)
        grids = self.grids.T[:, :, None]
        levels = levels.view(len(levels), -1, self.group)
        if self.exponent_bits == 2:
            sizes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], device=levels.device)
            weights = torch.cat([sizes, -sizes])[levels.int()].mul_(grids.view(torch.float32))
        elif self.exponent_bits:
            kind = torch.float8_e4m3fn if self.exponent_bits == 4 else torch.float8_e5m2
            weights = levels.view(kind).float()
            if self.exponent_bits == 4:
                weights.masked_fill_(levels == 0x7F, 480).masked_fill_(levels == 0xFF, -480)
            weights.mul_(grids.view(torch.float32))
        else:
            weights = levels.float().sub_(grids & 255).mul_((grids & ~255).view(torch.float32))
        return weights.flatten(1)[:, : self.shape[1]].to(dtype)


def allocate(
    gpu: Gpu,
    columns: int,
    inputs: int,
    bits: int,
    group: int,
    order: NDArray[np.int32] | None,
    exponent_bits: int = 0,
) -> Packed:
    groups = triton.cdiv(inputs if order is None else len(order), group)
    levels = gpu.empty(columns, groups * group * bits // 8, dtype=torch.uint8)
    grids = gpu.empty(groups, columns, dtype=torch.int32)
    uploaded = None if order is None else gpu.upload(order)
    return Packed(levels, grids, bits, group, inputs, uploaded, exponent_bits)


def fill(
    gpu: Gpu,
    into: Packed,
    columns: slice,
    levels: NDArray[np.uint8],
    scales: NDArray[np.float32],
    zeros: NDArray[np.uint8],
) -> None:
    octets = np.pad(levels, ((0, 0), (0, -levels.shape[1] % into.group)))
    if into.bits == 4:
        octets = octets[:, ::2] | octets[:, 1::2] << np.uint8(4)
    grids = scales.view(np.int32)
    if not into.exponent_bits:
        grids = ((grids + 127) & ~255) | zeros
    into.levels[columns].copy_(gpu.upload(octets))
    into.grids[:, columns].copy_(gpu.upload(grids.T))


def in_order(gpu: Gpu, weight: Packed, x: Tensor) -> Tensor:
    """Return the inputs, permuted into the order of the weight's levels."""
    if x.shape[1] != weight.inputs:
        raise ValueError("The rows have another number of inputs than the weight.")
    if weight.order is None:
        return x
    return torch.index_select(x, 1, weight.order, out=gpu.empty(len(x), len(weight.order)))


def look_up(gpu: Gpu, table: Packed, indices: Tensor, sampled: Tensor) -> Tensor:
    """Gather rows of a quantised table, as `rows.gather` does for a plain one."""
    if table.order is not None:
        raise ValueError("A table's inputs must be in order.")
    out = gpu.empty(len(indices), table.inputs)
    gpu.launch_triton(
        _look_up,
        (len(out), triton.cdiv(table.inputs, 1024)),
        *(out, table.levels, table.grids, indices, sampled, *table.shape),
        BITS=table.bits,
        EXPONENT=table.exponent_bits,
        GROUP=table.group,
        DEPTH=1024,
    )
    return out


@triton.jit
def _look_up(
    out: tl.tensor,
    levels: tl.tensor,
    grids: tl.tensor,
    indices: tl.tensor,
    sampled: tl.tensor,
    columns: tl.tensor,
    depth: tl.tensor,
    BITS: tl.constexpr,
    EXPONENT: tl.constexpr,
    GROUP: tl.constexpr,
    DEPTH: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    await_previous_kernel(OVERLAP)
    row, at = tl.program_id(0), tl.program_id(1) * DEPTH
    index = tl.load(indices + row + tl.arange(0, 1))
    index = tl.where(index < 0, tl.maximum(tl.load(sampled - 1 - index, index < 0, 0), 0), index)
    weights = widen(levels, grids, index, columns, at, depth, BITS, EXPONENT, GROUP, DEPTH, False)
    inner = at + tl.arange(0, DEPTH)[None, :]
    tl.store(
        out + row.to(tl.int64) * depth + inner, weights.to(out.dtype.element_ty), inner < depth
    )


@triton.jit
def widen(
    levels: tl.tensor,
    grids: tl.tensor,
    column: tl.tensor,
    columns: tl.tensor,
    at: tl.tensor,
    depth: tl.tensor,
    BITS: tl.constexpr,
    EXPONENT: tl.constexpr,
    GROUP: tl.constexpr,
    DEPTH: tl.constexpr,
    EVEN: tl.constexpr,
) -> tl.tensor:
    """Dequantise DEPTH weights of some columns to float32, starting at `at`.

    `at` is a multiple of DEPTH. EVEN says that `depth` is one too.
    """
    BYTES: tl.constexpr = DEPTH * BITS // 8
    SPAN: tl.constexpr = min(GROUP, DEPTH)
    groups = tl.cdiv(depth, GROUP)
    stride = groups * (GROUP * BITS // 8)
    byte = at // DEPTH * BYTES + tl.arange(0, BYTES)[None, :]
    group = at // GROUP + tl.arange(0, DEPTH // SPAN)[None, :]
    levels += column.to(tl.int64)[:, None] * stride + byte
    grids += group * columns + column[:, None]
    if EVEN:
        level, grid = tl.load(levels), tl.load(grids)
    else:
        level, grid = tl.load(levels, byte < stride, 0), tl.load(grids, group < groups, 0)
    if BITS == 4:
        level = tl.interleave(level & 15, level >> 4)

    level = tl.reshape(level, (column.shape[0], DEPTH // SPAN, SPAN))

    if EXPONENT == 0:
        # Putting an integer in the low bits of 2 ** 23 makes it a float, without a slow conversion.
        number = (level.to(tl.int32) | 0x4B000000).to(tl.float32, bitcast=True)
        zero = ((grid & 255) | 0x4B000000).to(tl.float32, bitcast=True)
        weights = (number - zero[:, :, None]) * (grid & -256).to(tl.float32, bitcast=True)[
            :, :, None
        ]
    else:
        # E5M2 is the top of a float16. E4M3 becomes one, 256 times too small, with a zero before
        # its exponent. Ampere has no conversion of its own.
        top = level.to(tl.int32) << 8
        scale = grid.to(tl.float32, bitcast=True)
        if EXPONENT == 4:
            top, scale = (top & 0x8000) | ((top & 0x7F00) >> 1), scale * 256
        if EXPONENT == 2:  # With three zeros before its exponent, E2M1 is 2 ** 14 times too small.
            top, scale = ((top & 0x800) << 4) | ((top & 0x700) << 1), scale * 16384
        weights = top.to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32) * scale[:, :, None]
    return tl.reshape(weights, (column.shape[0], DEPTH))
