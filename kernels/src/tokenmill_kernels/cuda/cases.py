"""Each kernel on random inputs, with its equivalent in plain torch, for checks and timings."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from tokenmill_kernels.cuda import packed, sampling
from tokenmill_kernels.cuda import rows as row_kernels
from tokenmill_kernels.cuda.attention import PagedAttention
from tokenmill_kernels.cuda.gpu import Gpu
from tokenmill_kernels.cuda.matmul import Matmul, activate_in_torch


class Matrix(NamedTuple):
    name: str
    columns: int
    depth: int
    biased: bool = False
    gated: bool = False
    residual: bool = False
    activation: str | None = None
    bits: int = 16
    group: int = 0
    reordered: int = 0
    """How many levels a column has, if they are not in the order of the inputs."""
    exponent_bits: int = 0


class Shapes(NamedTuple):
    """The sizes of a model, or of the shard that one GPU holds."""

    width: int
    vocab: int
    query_heads: int
    kv_heads: int
    dim: int
    matrices: tuple[Matrix, ...]
    block_size: int = 16
    table: Matrix | None = None
    """The embedding, if it is packed."""


def decoder_shapes(
    width: int,
    mlp_width: int,
    vocab: int,
    heads: tuple[int, int, int],
    biased: tuple[bool, bool, bool] = (False, False, False),
) -> Shapes:
    """`heads` is the query heads, the KV heads and their size."""
    qkv_bias, output_bias, mlp_bias = biased
    queries, keys, dim = heads
    matrices = (
        Matrix("qkv", (queries + 2 * keys) * dim, width, qkv_bias),
        Matrix("attention output", width, queries * dim, output_bias, residual=True),
        Matrix("gate and up", 2 * mlp_width, width, mlp_bias, gated=True),
        Matrix("down", width, mlp_width, mlp_bias, residual=True),
        Matrix("logits", vocab, width),
    )
    return Shapes(width, vocab, queries, keys, dim, matrices)


class Case(NamedTuple):
    name: str
    ours: Callable[[], Tensor]
    plain: Callable[[torch.dtype], Tensor]
    """The same result from plain torch, computed in the given type."""
    traffic: int
    """The fewest bytes that it must read and write."""
    flops: int = 0


class Cases:
    def __init__(self, gpu: Gpu, shapes: Shapes) -> None:
        self._gpu = gpu
        self._shapes = shapes
        self._random = torch.Generator(gpu.device).manual_seed(0)

    def gather(self, rows: int) -> Case:
        table = self._normal(rows + 7, self._shapes.width)
        indices = self._gpu.upload(np.arange(rows + 6, 6, -1, dtype=np.int32))
        ours = partial(row_kernels.gather, self._gpu, table, indices, indices)
        traffic = 2 * table[:rows].nbytes
        return Case(f"gather, {rows} rows", ours, lambda _: table.index_select(0, indices), traffic)

    def look_up(self, matrix: Matrix) -> Case:
        table = self._packed(matrix)
        indices = self._gpu.upload(np.array([matrix.columns - 1, 0], np.int32))
        ours = partial(packed.look_up, self._gpu, table, indices, indices)
        traffic = 2 * (table.nbytes // matrix.columns + 2 * matrix.depth)
        return Case("look_up, 2 rows", ours, lambda dtype: table.widened(dtype)[indices], traffic)

    def rms_norm(self, rows: int) -> Case:
        x, weight = self._normal(rows, self._shapes.width), self._norm_weights()
        return Case(
            f"rms_norm, {rows} rows",
            partial(row_kernels.rms_norm, self._gpu, weight, 1e-5, x),
            lambda dtype: functional.rms_norm(x.to(dtype), weight.shape, weight.to(dtype), 1e-5),
            2 * x.nbytes + weight.nbytes,
        )

    def matmul(
        self, matrix: Matrix, most_rows: int, kind: type[Matmul] = Matmul
    ) -> tuple[Matmul, Callable[[int], Case]]:
        """Return the matmul, and a function that makes its case for a number of rows."""
        weight: Tensor | packed.Packed
        if matrix.bits < 16:
            weight = self._packed(matrix)
        else:
            weight = self._normal(matrix.columns, matrix.depth, deviation=matrix.depth**-0.5)
        bias = self._normal(matrix.columns) if matrix.biased else None
        inputs = self._normal(most_rows, matrix.depth)
        outputs = matrix.columns // 2 if matrix.gated else matrix.columns
        residuals = self._normal(most_rows, outputs) if matrix.residual else None
        matmul = kind(self._gpu, weight, bias, matrix.gated, matrix.activation)

        def case(rows: int) -> Case:
            x, residual = inputs[:rows], None if residuals is None else residuals[:rows]

            def plain(dtype: torch.dtype) -> Tensor:
                added = None if bias is None else bias.to(dtype)
                if isinstance(weight, Tensor):
                    left, right = x, weight
                else:
                    left = x if weight.order is None else x[:, weight.order]
                    right = weight.widened(x.dtype)
                out = functional.linear(left.to(dtype), right.to(dtype), added)
                out = activate_in_torch(out, matrix.gated, matmul.activation)
                return out if residual is None else out + residual

            traffic = weight.nbytes + x.nbytes + 2 * rows * outputs * (1 + matrix.residual)
            width = f" in {matrix.bits} bits" if matrix.bits < 16 else ""
            name = f"matmul {matrix.name}{width}, {rows} rows"
            flops = 2 * rows * matrix.columns * matrix.depth
            return Case(name, partial(matmul, x, residual), plain, traffic, flops)

        return matmul, case

    def attention(self, sequences: int, context: int) -> tuple[Case, Callable[[int], Case]]:
        """Return a case that stores whole contexts, and a function that makes attention cases.

        The function takes how many tokens at the end of each context attend.
        """
        gpu, (_, _, query_heads, kv_heads, dim, _, block_size, _) = self._gpu, self._shapes
        each = -(-context // block_size)
        blocks = gpu.upload(np.random.default_rng(0).permutation(sequences * each).astype(np.int32))
        pages = gpu.empty(sequences * each, 2, kv_heads, block_size, dim)
        cache = pages[:, 0], pages[:, 1]
        angles = np.random.default_rng(0).uniform(0, 7, (context, dim // 2)).astype(np.float32)
        rotary = gpu.upload(np.concatenate([np.cos(angles), np.sin(angles)], axis=1))
        paged = PagedAttention(gpu, query_heads, kv_heads, dim, dim**-0.5, rotary)
        qkv = self._normal(sequences, context, query_heads + 2 * kv_heads, dim)

        def last(tokens: int) -> tuple[Tensor, Tensor]:
            positions = np.tile(np.arange(context - tokens, context, dtype=np.int32), sequences)
            tables = np.repeat(np.arange(sequences, dtype=np.int32) * each, tokens)
            return gpu.upload(positions), gpu.upload(tables)

        def rotated(dtype: torch.dtype) -> Tensor:
            cos, sin = rotary[:, None].to(dtype).chunk(2, -1)
            a, b = qkv[:, :, : query_heads + kv_heads].to(dtype).chunk(2, -1)
            return torch.cat([a * cos - b * sin, b * cos + a * sin], -1)

        rows = qkv.view(sequences * context, -1)
        store = partial(paged.store, cache, rows, *last(context), blocks)
        stored = Case(
            f"rotate_and_store, {len(rows)} rows",
            store,
            lambda dtype: rotated(dtype)[:, :, :query_heads].reshape(len(rows), -1),
            2 * rows.nbytes,
        )
        all_queries = store().view(sequences, context, -1)
        q, k = rotated(torch.float32).to(gpu.dtype).split_with_sizes([query_heads, kv_heads], 2)
        q, k, v = (x.transpose(1, 2).contiguous() for x in (q, k, qkv[:, :, -kv_heads:]))

        def case(tokens: int) -> Case:
            queries = gpu.empty(sequences, tokens, query_heads * dim)
            queries = queries.copy_(all_queries[:, -tokens:]).flatten(0, 1)
            positions, tables = last(tokens)
            seen = torch.arange(context, device=gpu.device) <= positions[:tokens, None]

            def ours() -> Tensor:
                paged.plan(positions, tables)
                return paged.attend(cache, queries, tables, blocks)

            def plain(dtype: torch.dtype) -> Tensor:
                return functional.scaled_dot_product_attention(
                    *(q[:, :, -tokens:].to(dtype), k.to(dtype), v.to(dtype)),
                    attn_mask=seen if 1 < tokens < context else None,  # A mask rules out flash.
                    is_causal=tokens == context,
                    enable_gqa=True,
                ).transpose(1, 2)

            name = f"attention, {sequences} x {tokens} rows on {context} keys"
            flops = 2 * queries.numel() * (2 * context - tokens + 1)
            return Case(name, ours, plain, k.nbytes + v.nbytes + 2 * queries.nbytes, flops)

        return stored, case

    def greedy(self, rows: int) -> Case:
        gpu, logits = self._gpu, self._normal(rows, self._shapes.vocab)
        given = sampling.upload_params(gpu, [(0, 0, 0.0, 0, 1.0, 0.0, None, None, None)] * rows)
        tokens = gpu.empty(rows, dtype=torch.int32)
        ours = partial(sampling.sample, gpu, tokens, logits, given)
        return Case(f"sample, {rows} rows", ours, lambda _: logits.argmax(1), logits.nbytes)

    def graph(self) -> Case:
        """Return a case that replays a chain of dependent kernels as a CUDA graph."""
        gpu, width = self._gpu, self._shapes.width
        first, scale = self._normal(1, width), self._norm_weights()
        weight = self._normal(width, width, deviation=width**-0.5)
        matmul = Matmul(gpu, weight, None, gated=False)

        def ours() -> Tensor:
            x = first
            for _ in range(2):
                x = matmul(row_kernels.rms_norm(gpu, scale, 1e-5, x), x)
            return x

        def plain(dtype: torch.dtype) -> Tensor:
            x = first.to(dtype)
            for _ in range(2):
                normed = functional.rms_norm(x, (width,), scale.to(dtype), 1e-5)
                x = x + functional.linear(normed, weight.to(dtype))
            return x

        replay = gpu.capture(ours, gpu.graph_pool())
        first.neg_()  # So that the result left by the capture is wrong.
        return Case("a CUDA graph", replay, plain, 2 * weight.nbytes)

    def _packed(self, matrix: Matrix) -> packed.Packed:
        order = np.random.default_rng(0).integers(0, matrix.depth, matrix.reordered, np.int32)
        sizes = matrix.columns, matrix.depth, matrix.bits, matrix.group
        weight = packed.allocate(
            self._gpu, *sizes, order if matrix.reordered else None, matrix.exponent_bits
        )
        weight.levels.random_(0, 256, generator=self._random)
        step = 2 * matrix.depth**-0.5 / 2**matrix.bits
        if matrix.exponent_bits == 5:  # Without the exponent's top bit, levels are under 2.
            weight.levels.bitwise_and_(0xBF)
            step *= 128
        weight.grids.view(torch.float32).uniform_(step / 2, 2 * step, generator=self._random)
        weight.grids.bitwise_and_(~255 | 2**matrix.bits - 1)  # The low byte is the zero point.
        return weight

    def _norm_weights(self) -> Tensor:
        width = self._shapes.width
        return self._gpu.empty(width, dtype=torch.float32).copy_(self._normal(width))

    def _normal(self, *shape: int, deviation: float = 1.0) -> Tensor:
        return self._gpu.empty(*shape).normal_(0, deviation, generator=self._random)
