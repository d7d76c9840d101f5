"""Matmuls that give a row the same bits in any batch.

The inner dimension is cut into segments, in a way that depends only on the weight's shape. Each
segment is summed from zero in ascending order, and then the segments are added in order. With few
rows each segment has its own program (split-K), to fill the GPU. With many, one program computes
them all.

The weight is the tensor cores' left operand. Its tile always has at least the 64 rows that Hopper's
instruction takes, so one row and a thousand go through the same instruction.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional

from tokenmill_kernels.cuda.gpu import Gpu
from tokenmill_kernels.cuda.ordering import arrives_last, await_previous_kernel
from tokenmill_kernels.cuda.packed import Packed, in_order, widen
from tokenmill_kernels.cuda.rows import silu_gate


class _Tile(NamedTuple):
    rows: int
    columns: int
    depth: int
    warps: int
    stages: int


# Two programs with the first tile fit on a Hopper SM, each with several 16 KiB loads in flight.
_TILES = (_Tile(16, 64, 128, 4, 5), _Tile(64, 64, 64, 4, 6), _Tile(128, 128, 64, 8, 5))
# This tile's sums fill the registers, so it is only for weights of one segment.
_WIDE_TILE = _Tile(256, 128, 64, 8, 4)
_PROGRAMS_FOR_ONE_ROW = 128
_SHORTEST_SEGMENT = 512


class Matmul:
    """activation(x @ weight.T + bias), plus a residual.

    If gated, each pair of columns gives activation(a) * b, by default with silu.
    """

    def __init__(
        self,
        gpu: Gpu,
        weight: Tensor | Packed,
        bias: Tensor | None,
        gated: bool,
        activation: str | None = None,
    ) -> None:
        self.activation = activation or ("silu" if gated else None)
        self._gpu = gpu
        self._weight = weight
        self._bias = bias
        self._gated = gated
        columns, depth = weight.shape
        wanted = triton.next_power_of_2(_ceil(_PROGRAMS_FOR_ONE_ROW, _ceil(columns, 64)))
        segments = max(1, min(wanted, depth // _SHORTEST_SEGMENT))
        self._segment = 128 * _ceil(depth, 128 * segments)
        self._segments = _ceil(depth, self._segment)
        self._tickets = gpu.empty(gpu.chip.processors, dtype=torch.int32).zero_()

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        gpu, rows, (columns, depth) = self._gpu, len(x), self._weight.shape
        weight, grids, bits, exponent_bits, group = self._weight, None, 16, 0, 0
        if isinstance(weight, Packed):
            x = in_order(gpu, weight, x)
            bits, exponent_bits, group = weight.bits, weight.exponent_bits, weight.group
            grids, weight = weight.grids, weight.levels
        out = gpu.empty(rows, columns // 2 if self._gated else columns)
        if x.shape[1] != depth or not x.is_contiguous():
            raise ValueError("The rows have gaps, or another number of inputs than the weight.")
        if residual is not None and (residual.shape != out.shape or not residual.is_contiguous()):
            raise ValueError("The residual is not laid out as the result is.")

        tile, tiles, spread = self._layout(rows)
        partials = None
        if spread:
            shape = (tiles, self._segments, tile.columns, tile.rows)
            partials = gpu.empty(*shape, dtype=torch.float32)
        stage_bytes = 2 * tile.depth * (tile.rows + tile.columns)
        gpu.launch_triton(
            _matmul,
            (tiles, self._segments if spread else 1),
            *(out, x, weight, grids, self._bias, residual, partials, self._tickets),
            *(rows, columns, depth, self._segment),
            GATED=self._gated,
            ACTIVATION=self.activation,
            WALK=self._segments > 1 and not spread,
            BITS=bits,
            EXPONENT=exponent_bits,
            GROUP=group,
            ROWS=tile.rows,
            COLUMNS=tile.columns,
            DEPTH=tile.depth,
            EVEN=depth % tile.depth == 0,
            num_warps=tile.warps,
            num_stages=min(tile.stages, gpu.chip.shared_bytes // stage_bytes),
        )
        return out

    def turning_points(self, most_rows: int) -> list[int]:
        """Return the smallest number of rows that uses each compiled variant of the kernel."""
        firsts: dict[tuple[_Tile, bool], int] = {}
        for rows in range(1, most_rows + 1, _TILES[0].rows):
            tile, _, spread = self._layout(rows)
            firsts.setdefault((tile, spread), rows)
        return list(firsts.values())

    def _layout(self, rows: int) -> tuple[_Tile, int, bool]:
        """Return the tile, the number of tiles, and whether each segment has its own program."""
        tile = next((tile for tile in _TILES if rows <= tile.rows), _TILES[-1])
        # Before Hopper both operands pass through registers, which leaves none for dequantising.
        room = not isinstance(self._weight, Packed) or self._gpu.chip.architecture >= 90
        if rows > tile.rows and self._segments == 1 and room:
            tile = _WIDE_TILE
        tiles = _ceil(rows, tile.rows) * _ceil(self._weight.shape[0], tile.columns)
        return tile, tiles, self._segments > 1 and 4 * tiles <= 3 * self._gpu.chip.processors


class VendorMatmul(Matmul):
    """A matmul by cuBLAS, whose order of summation changes with the number of rows."""

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        if isinstance(self._weight, Packed):  # cuBLAS cannot read packed weights.
            return super().__call__(x, residual)
        out = functional.linear(x, self._weight, self._bias)
        if self._gated and self.activation == "silu":
            out = silu_gate(self._gpu, out)
        else:
            out = activate_in_torch(out, self._gated, self.activation)
        return out if residual is None else out.add_(residual)


def activate_in_torch(x: Tensor, gated: bool, activation: str | None) -> Tensor:
    if activation == "swiglu_oai":
        gate, up = x[:, ::2].clamp(max=7), x[:, 1::2].clamp(-7, 7)
        return gate * torch.sigmoid(1.702 * gate) * (up + 1)
    if gated:
        return activate_in_torch(x[:, ::2], False, activation) * x[:, 1::2]
    if activation == "gelu_tanh":
        return functional.gelu(x, approximate="tanh")
    if activation == "relu2":
        return functional.relu(x).square()
    return functional.silu(x) if activation else x


def _ceil(count: int, size: int) -> int:
    return -(-count // size)


@triton.jit(do_not_specialize=["rows"])
def _matmul(
    out: tl.tensor,
    x: tl.tensor,
    weight: tl.tensor,
    grids: tl.tensor,
    bias: tl.tensor,
    residual: tl.tensor,
    partials: tl.tensor,
    tickets: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    depth: tl.tensor,
    segment: tl.tensor,
    GATED: tl.constexpr,
    ACTIVATION: tl.constexpr,
    WALK: tl.constexpr,
    BITS: tl.constexpr,
    EXPONENT: tl.constexpr,
    GROUP: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    EVEN: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    # Tiles are ordered in groups of eight row tiles, so that those that run at the same time share
    # operands in the L2 cache.
    tile = tl.program_id(0)
    group_tiles = 8 * tl.cdiv(columns, COLUMNS)
    tile_group, within = tile // group_tiles, tile % group_tiles
    height = tl.minimum(tl.cdiv(rows, ROWS) - 8 * tile_group, 8)
    row = (8 * tile_group + within % height) * ROWS + tl.arange(0, ROWS)
    first_column = within // height * COLUMNS
    column = tl.minimum(first_column + tl.arange(0, COLUMNS), columns - 1)
    start = tl.program_id(1) * segment
    end = depth if WALK else tl.minimum(start + segment, depth)

    levels = weight
    weight += column.to(tl.int64) * depth
    if OVERLAP and EVEN and ROWS <= 64 and BITS == 16:
        # Weights never change, so they can stream in while the kernel before this one runs.
        _prefetch(weight + start, 2 * tl.minimum(end - start, 512))
    await_previous_kernel(OVERLAP)

    inner = tl.arange(0, DEPTH)
    weights = weight[:, None] + (start + inner)[None, :]
    inputs = x + row.to(tl.int64)[None, :] * depth + (start + inner)[:, None]
    live = row[None, :] < rows
    total = tl.zeros((COLUMNS, ROWS), tl.float32)
    sums = tl.zeros((COLUMNS, ROWS), tl.float32)
    for at in range(start, end, DEPTH):
        if BITS < 16:
            left = widen(
                levels, grids, column, columns, at, depth, BITS, EXPONENT, GROUP, DEPTH, EVEN
            )
            left = left.to(x.dtype.element_ty)
        elif EVEN:
            left = tl.load(weights)
        else:
            left = tl.load(weights, inner[None, :] < depth - at, 0.0)
        right = tl.load(inputs, live if EVEN else live & (inner[:, None] < depth - at), 0.0)
        sums = tl.dot(left, right, sums)
        weights += DEPTH
        inputs += DEPTH
        if WALK:  # noqa: SIM102 (the first is decided when compiling)
            if (at + DEPTH) % segment == 0:
                total += sums
                sums = tl.zeros((COLUMNS, ROWS), tl.float32)

    if partials is None:
        if WALK:
            sums += total
        epilogue(out, sums, bias, residual, row, rows, first_column, columns, GATED, ACTIVATION)
    else:
        segments = tl.num_programs(1)
        partials += tile * segments * COLUMNS * ROWS
        partials += tl.arange(0, COLUMNS)[:, None] * ROWS + tl.arange(0, ROWS)[None, :]
        tl.store(partials + tl.program_id(1) * COLUMNS * ROWS, sums)
        if arrives_last(tickets + tile, segments):
            for index in tl.range(segments, loop_unroll_factor=4 if ROWS <= 16 else 1):
                total += tl.load(partials + index * COLUMNS * ROWS, cache_modifier=".cg")
            epilogue(
                out, total, bias, residual, row, rows, first_column, columns, GATED, ACTIVATION
            )


@triton.jit
def _prefetch(addresses: tl.tensor, size: tl.tensor) -> None:
    tl.inline_asm_elementwise(
        "cp.async.bulk.prefetch.L2.global [$1], $2; mov.u32 $0, 0;",
        "=r,l,r",
        [addresses.to(tl.int64), size],
        dtype=tl.int32,
        is_pure=False,
        pack=1,
    )


@triton.jit
def _activate(x: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    """Apply an activation, by default silu. All but relu2 are x times a logistic function."""
    argument = x
    if ACTIVATION == "swiglu_oai":
        x = tl.where(x > 7.0, 7.0, x)  # Unlike a minimum, this lets NaN through.
        argument = 1.702 * x
    if ACTIVATION == "gelu_tanh":
        # (1 + tanh(u)) / 2 is the logistic function of 2u, and the factor is 2 * sqrt(2 / pi).
        argument = 1.5957691 * (x + 0.044715 * x * x * x)
    return tl.where(x < 0.0, 0.0, x * x) if ACTIVATION == "relu2" else x / (1.0 + tl.exp(-argument))


@triton.jit
def epilogue(
    out: tl.tensor,
    sums: tl.tensor,
    bias: tl.tensor,
    residual: tl.tensor,
    row: tl.tensor,
    rows: tl.tensor,
    first_column: tl.tensor,
    columns: tl.tensor,
    GATED: tl.constexpr,
    ACTIVATION: tl.constexpr = None,
) -> None:
    COLUMNS: tl.constexpr = sums.shape[0]
    if bias is not None:
        biased = first_column + tl.arange(0, COLUMNS)
        sums += tl.load(bias + biased, biased < columns, 0.0).to(tl.float32)[:, None]
    rounded = tl.trans(sums.to(out.dtype.element_ty))
    if GATED:
        gate, up = tl.split(tl.reshape(rounded, (sums.shape[1], COLUMNS // 2, 2)))
        factor = up.to(tl.float32)
        if ACTIVATION == "swiglu_oai":
            factor = tl.where(factor > 7.0, 7.0, tl.where(factor < -7.0, -7.0, factor)) + 1.0
        result = _activate(gate.to(tl.float32), ACTIVATION) * factor
        column, width = first_column // 2 + tl.arange(0, COLUMNS // 2), columns // 2
    else:
        result = rounded.to(tl.float32)
        if ACTIVATION is not None:
            result = _activate(result, ACTIVATION)
        column, width = first_column + tl.arange(0, COLUMNS), columns
    at = row.to(tl.int64)[:, None] * width + column[None, :]
    inside = (row[:, None] < rows) & (column[None, :] < width)
    if residual is not None:
        result += tl.load(residual + at, inside, 0.0).to(tl.float32)
    tl.store(out + at, result.to(out.dtype.element_ty), inside)
