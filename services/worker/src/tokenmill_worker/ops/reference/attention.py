"""Paged attention, in plain torch."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from tokenmill_worker.ops.interface import Batch, Heads, LayerCache


class ReferenceAttention(NamedTuple):
    heads: Heads
    rotary: Tensor
    dtype: torch.dtype

    def layer(self, cache: LayerCache[Tensor]) -> Callable[[Tensor, Batch[Tensor]], Tensor]:
        shape = 2, cache.block_size, self.heads.keys, self.heads.dim
        blocks = cache.pages.view(self.dtype).view(len(cache.pages), *shape)
        return partial(_attend, self.heads, self.rotary, blocks.swapaxes(0, 1), cache.table)


def split_heads(heads: Heads, qkv: Tensor) -> Sequence[Tensor]:
    sizes = [heads.queries, heads.keys, heads.keys]
    return qkv.view(len(qkv), -1, heads.dim).split_with_sizes(sizes, dim=1)


def _attend(
    heads: Heads, rotary: Tensor, cache: Tensor, table: int, qkv: Tensor, batch: Batch[Tensor]
) -> Tensor:
    half = rotary.shape[1] // 2
    cos, sin = rotary[batch.positions, None].tensor_split([half], dim=-1)

    def rotate(x: Tensor) -> Tensor:
        first, second, rest = x.tensor_split([half, 2 * half], dim=-1)
        return torch.cat([first * cos - second * sin, second * cos + first * sin, rest], -1).to(x)

    block_size, starts = cache.shape[2], batch.tables[table]

    def locate(tables: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        return batch.blocks[tables + positions // block_size], positions % block_size

    queries, keys, values = split_heads(heads, qkv)
    queries = rotate(queries)
    cache[0][locate(starts, batch.positions)] = rotate(keys)
    cache[1][locate(starts, batch.positions)] = values

    out = torch.empty_like(queries)
    for start in set(starts.tolist()):
        rows = starts == start
        first, last = map(int, batch.positions[rows].aminmax())
        oldest = max(first + 1 - heads.window, 0) if heads.window else 0
        context = torch.arange(oldest, last + 1, device=qkv.device)
        where = locate(context.new_tensor(start), context)
        q, k, v = (
            x.transpose(0, 1)[None] for x in (queries[rows], cache[0][where], cache[1][where])
        )
        behind = batch.positions[rows, None] - context
        visible = (behind >= 0) & (behind < (heads.window or len(context)))
        out[rows] = _weigh_values(heads, q, k, v, visible)[0].transpose(0, 1)
    return out.flatten(1)


def _weigh_values(heads: Heads, q: Tensor, k: Tensor, v: Tensor, visible: Tensor) -> Tensor:
    if not heads.soft_cap:
        return functional.scaled_dot_product_attention(
            q, k, v, attn_mask=visible, scale=heads.scale, enable_gqa=True
        )
    k, v = (x.repeat_interleave(heads.queries // heads.keys, dim=1) for x in (k, v))
    scores = heads.soft_cap * (q.float() @ k.float().mT * heads.scale / heads.soft_cap).tanh()
    return scores.masked_fill(~visible, -torch.inf).softmax(-1).to(v) @ v
