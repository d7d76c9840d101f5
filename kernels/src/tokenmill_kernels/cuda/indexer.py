"""The indexer of sparse attention: it scores a row's earlier tokens, and picks the best of them.

Keys are scored in tiles at fixed positions, so a score has the same bits in any batch.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tokenmill_kernels.cuda.gpu import Gpu
from tokenmill_kernels.cuda.ordering import await_previous_kernel

# Only the GPU knows a row's context, so each gets room for the longest. Rows go in rounds that fit.
SCORE_BYTES = 128 << 20
_KEYS = 64


def store_keys(
    gpu: Gpu,
    rotary: Tensor,
    interleaved: bool,
    cache: Tensor,
    queries: Tensor,
    keys: Tensor,
    positions: Tensor,
    tables: Tensor,
    blocks: Tensor,
) -> Tensor:
    """Write rotated keys to `cache`, which is [block, token, dim]. Return the rotated queries."""
    (rows, width), dim, pairs = queries.shape, cache.shape[2], rotary.shape[1] // 2
    if keys.shape != (rows, dim) or width % dim or 2 * pairs > dim:
        raise ValueError("The rows do not hold these heads' queries and keys.")
    rotated = gpu.empty(rows, width)
    gpu.launch(
        "store_index_key",
        *(rows, width // 8, rotated, cache[0], queries, keys, rotary, positions, tables, blocks),
        *(width // dim, dim, pairs, int(interleaved), cache.shape[1], cache.stride(0)),
    )
    return rotated


def pick_keys(
    gpu: Gpu,
    top: int,
    longest: int,
    cache: Tensor,
    rotated: Tensor,
    weights: Tensor,
    positions: Tensor,
    tables: Tensor,
    blocks: Tensor,
) -> Tensor:
    """Return each row's `top` positions. No row's context may be longer than `longest`."""
    (rows, heads), dim = weights.shape, cache.shape[2]
    if rotated.shape != (rows, heads * dim):
        raise ValueError("The rows do not hold a weight for each of the heads.")
    picks, stride = gpu.empty(rows, top, dtype=torch.int32), longest + -longest % _KEYS
    scores = gpu.empty(min(rows, max(1, SCORE_BYTES // (4 * stride))), stride, dtype=torch.float32)
    for first in range(0, rows, len(scores)):
        count = min(len(scores), rows - first)
        gpu.launch_triton(
            _score_keys,
            (count, min(triton.cdiv(4 * gpu.chip.processors, count), stride // _KEYS)),
            *(scores, rotated, weights, cache[0], positions, tables, blocks, first, stride, top),
            HEADS=heads,
            LANES=max(16, triton.next_power_of_2(heads)),
            DIM=dim,
            WIDTH=max(16, triton.next_power_of_2(dim)),
            BLOCK=cache.shape[1],
            BLOCK_STRIDE=cache.stride(0),
            KEYS=_KEYS,
            num_warps=4,
            num_stages=3,
        )
        gpu.launch("pick_keys", count, longest // 8, picks, scores, positions, first, stride, top)
    return picks


@triton.jit(
    do_not_specialize=["first_row", "top"],
    do_not_specialize_on_alignment=["positions", "tables", "blocks"],
)
def _score_keys(
    scores: tl.tensor,
    rotated: tl.tensor,
    weights: tl.tensor,
    cache: tl.tensor,
    positions: tl.tensor,
    tables: tl.tensor,
    blocks: tl.tensor,
    first_row: tl.tensor,
    stride: tl.tensor,
    top: tl.tensor,
    HEADS: tl.constexpr,
    LANES: tl.constexpr,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    BLOCK_STRIDE: tl.constexpr,
    KEYS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    await_previous_kernel(OVERLAP)
    own = tl.program_id(0).to(tl.int64)
    row = first_row + own
    context = tl.load(positions + row) + 1
    if context > top:
        table, lane, dim = tl.load(tables + row), tl.arange(0, LANES), tl.arange(0, WIDTH)
        head, live, in_dim = row * HEADS + lane, lane < HEADS, dim[None, :] < DIM
        queries = tl.load(rotated + head[:, None] * DIM + dim[None, :], live[:, None] & in_dim, 0.0)
        factors = tl.load(weights + head, live, 0.0).to(tl.float32)
        for first in range(tl.program_id(1) * KEYS, context, tl.num_programs(1) * KEYS):
            key = first + tl.arange(0, KEYS)
            seen = key < context
            block = tl.load(blocks + table + key // BLOCK, seen, 0).to(tl.int64)
            token = cache + (block * BLOCK_STRIDE + key % BLOCK * DIM)[:, None]
            keys = tl.load(token + dim[None, :], seen[:, None] & in_dim, 0.0)
            products = tl.dot(keys, tl.trans(queries))
            sums = tl.sum(tl.where(products < 0, 0.0, products) * factors[None, :], 1)
            # NaN counts as infinity.
            sums = tl.where(sums < float("inf"), sums, float("inf"))
            tl.store(scores + own * stride + key, sums, seen)
