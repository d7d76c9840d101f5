"""The reference backend: plain torch, written to be obviously right. It is not repeatable."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from tokenmill_protocol.messages import NO_SLOT, Logprobs
from tokenmill_worker.distributed.communicator import Communicator
from tokenmill_worker.ops.interface import (
    NOT_FINITE,
    NOTHING_ALLOWED,
    Activation,
    Adapted,
    Attention,
    Batch,
    Draw,
    Drawn,
    Embedding,
    Expert,
    Floats,
    Heads,
    Ints,
    Linear,
    Matrix,
    Projection,
    Routing,
    Slots,
    Update,
    Weight,
    eager,
)
from tokenmill_worker.ops.quantized import Quantized
from tokenmill_worker.ops.torch_lora import TorchOverlay, put

_ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
}


class ReferenceOps:
    kernel_path = "reference"
    step_tokens = 512
    row_block = 1
    logit_rows = 48

    def __init__(self, dtype: str, threads: int, device: torch.device | str = "cpu") -> None:
        torch.set_num_threads(threads)
        self.threads = threads
        self.dtype = dtype
        self._dtype: torch.dtype = getattr(torch, dtype)
        self._device = device

    def embedding(self, weight: Matrix) -> Embedding[Tensor]:
        table = self._weight(weight)
        return Embedding(lambda tokens: table[tokens], partial(_linear, table, None))

    def linear(self, *parts: Projection) -> Linear[Tensor]:
        weight = torch.cat([self._weight(part.weight) for part in parts])
        biases = [np.zeros(len(part.weight)) if part.bias is None else part.bias for part in parts]
        return partial(_linear, weight, torch.cat([self._weight(bias) for bias in biases]))

    def activated_linear(self, activation: Activation, *parts: Projection) -> Linear[Tensor]:
        return partial(_activated, activation, self.linear(*parts), len(parts))

    def slots(self, count: int, max_rank: int, max_rows: int) -> Slots[Tensor]:
        return _Slots(self.linear, self._weight)

    def overlay(self, max_rows: int, width: int) -> TorchOverlay:
        staged = torch.empty(max_rows, width, dtype=self._dtype, device=self._device)
        return TorchOverlay(self.upload, staged)

    def apart(self) -> "ReferenceOps":
        return self

    def experts(
        self, router: Weight, experts: Iterable[Expert], routing: Routing, activation: Activation
    ) -> Linear[Tensor]:
        route = self.linear(Projection(router))
        mlps = [
            (self.activated_linear(activation, gate, up), self.linear(down))
            for gate, up, down in (map(Projection, expert) for expert in experts)
        ]

        def mix(x: Tensor, residual: Tensor | None = None) -> Tensor:
            ranked = route(x).float().softmax(-1).sort(descending=True, stable=True)
            weights, chosen = (field[:, : routing.chosen] for field in ranked)
            if routing.normalized:
                weights = weights / weights.sum(-1, keepdim=True)
            out = torch.zeros_like(x, dtype=torch.float32)
            for expert in set(chosen.flatten().tolist()):
                rows, places = torch.where(chosen == expert)
                widen, narrow = mlps[expert]
                out[rows] += narrow(widen(x[rows])) * weights[rows, places, None]
            return (out if residual is None else out + residual).to(x)

        return mix

    def rms_norm(self, weight: Weight, epsilon: float) -> Callable[[Tensor], Tensor]:
        gains = torch.from_numpy(np.array(weight, np.float32)).to(self._device)
        return lambda x: functional.rms_norm(x.float(), gains.shape, gains, epsilon).to(x)

    def layer_norm(
        self, weight: Weight, bias: Weight, epsilon: float
    ) -> Callable[[Tensor], Tensor]:
        gains, shifts = self._weight(weight), self._weight(bias)
        return lambda x: functional.layer_norm(x, gains.shape, gains, shifts, epsilon)

    def head_norm(
        self, heads: Heads, query_weight: Weight, key_weight: Weight, epsilon: float
    ) -> Callable[[Tensor], Tensor]:
        of_queries, of_keys = (self.rms_norm(w, epsilon) for w in (query_weight, key_weight))

        def norm(qkv: Tensor) -> Tensor:
            queries, keys, values = _by_head(heads, qkv)
            return torch.cat([of_queries(queries), of_keys(keys), values], dim=1).flatten(1)

        return norm

    def add(self, x: Tensor, y: Tensor) -> Tensor:
        return x + y

    def scale(self, x: Tensor, factor: float) -> Tensor:
        return x * factor

    def soft_cap(self, x: Tensor, cap: float) -> Tensor:
        return (cap * (x.float() / cap).tanh()).to(x)

    def kv_bytes(self, heads: Heads) -> int:
        return 2 * heads.keys * heads.dim * self._dtype.itemsize

    def attention(
        self, heads: Heads, rotary: Floats, layers: int, blocks: int, block_size: int
    ) -> Sequence[Attention[Tensor]]:
        shape = (layers, 2, blocks, block_size, heads.keys, heads.dim)
        caches = torch.empty(shape, dtype=self._dtype, device=self._device)
        table = torch.from_numpy(rotary).to(self._device)
        return [partial(_attend, heads, table, cache) for cache in caches]

    def record(
        self, forward: Callable[[Batch[Tensor]], Tensor], max_rows: int, max_blocks: int
    ) -> Callable[[Batch[Ints]], Tensor]:
        return eager(self, forward)

    def connect(self, group: Communicator) -> Communicator:
        return group

    def empty(self, like: Tensor, width: int | None = None) -> Tensor:
        if width is None:
            return torch.empty_like(like)
        return like.new_empty(len(like), width, dtype=self._dtype)

    def with_torch(self, call: Callable[..., None], *tensors: Tensor) -> None:
        call(*tensors)

    def upload(self, array: Ints | Floats) -> Tensor:
        dtype = torch.int64 if array.dtype == np.int32 else self._dtype
        return torch.tensor(array, dtype=dtype, device=self._device)

    def download(self, x: Tensor) -> Floats:
        return x.to("cpu", torch.float32, copy=True).numpy()

    def take(self, x: Tensor, rows: Sequence[int]) -> Tensor:
        return x[list(rows)]

    def put(self, x: Tensor, rows: Ints, values: Tensor, columns: Ints | None = None) -> None:
        put(self.upload, x, rows, values, columns)

    def sample(self, logits: Tensor, draws: Sequence[Draw]) -> Drawn:
        rows = zip(logits.cpu(), draws, strict=True)
        return Drawn([_draw(row.double(), draw) for row, draw in rows])

    def score(self, logits: Tensor, tokens: Sequence[int], top: int) -> list[Logprobs | None]:
        return [_score(row.float(), token, top) for row, token in zip(logits, tokens, strict=True)]

    def _weight(self, weight: Matrix) -> Tensor:
        if isinstance(weight, Quantized):
            weight = weight.dequantized()
        return torch.from_numpy(np.array(weight, np.float32)).to(self._device, self._dtype)


class _Slots:
    def __init__(
        self, fuse: Callable[..., Linear[Tensor]], upload: Callable[[Matrix], Tensor]
    ) -> None:
        self._fuse, self._upload = fuse, upload
        self._rows: dict[int, list[int]] = {}

    def select(self, slots: Ints) -> None:
        used = set(slots.tolist()) - {NO_SLOT}
        self._rows = {slot: np.flatnonzero(slots == slot).tolist() for slot in used}

    def linear(self, activation: Activation | None, *parts: Projection) -> Adapted[Tensor]:
        fused, sizes = self._fuse(*parts), [len(part.weight) for part in parts]
        stored: dict[int, list[list[Tensor]]] = {}

        def store(slot: int, updates: Sequence[Update | None]) -> None:
            stored[slot] = [list(map(self._upload, update or ())) for update in updates]

        def updated(x: Tensor, residual: Tensor | None = None) -> Tensor:
            out = fused(x, residual)
            for slot, rows in self._rows.items():
                for own, factors in zip(out.split_with_sizes(sizes, 1), stored[slot], strict=True):
                    if factors:
                        down, up = factors
                        own[rows] += x[rows] @ down.T @ up.T
            return out

        linear = partial(_activated, activation, updated, len(parts)) if activation else updated
        return Adapted(linear, store)


def _activated(
    activation: Activation,
    fused: Linear[Tensor],
    parts: int,
    x: Tensor,
    residual: Tensor | None = None,
) -> Tensor:
    first, *others = fused(x).chunk(parts, dim=-1)
    out = _ACTIVATIONS[activation](first) * (others[0] if others else 1)
    return out if residual is None else out + residual


def _linear(
    weight: Tensor, bias: Tensor | None, x: Tensor, residual: Tensor | None = None
) -> Tensor:
    out = functional.linear(x, weight, bias)
    return out if residual is None else out + residual


def _by_head(heads: Heads, qkv: Tensor) -> Sequence[Tensor]:
    sizes = [heads.queries, heads.keys, heads.keys]
    return qkv.view(len(qkv), -1, heads.dim).split_with_sizes(sizes, dim=1)


def _attend(
    heads: Heads, rotary: Tensor, cache: Tensor, qkv: Tensor, batch: Batch[Tensor]
) -> Tensor:
    half = rotary.shape[1] // 2
    cos, sin = rotary[batch.positions, None].tensor_split([half], dim=-1)

    def rotate(x: Tensor) -> Tensor:
        first, second, rest = x.tensor_split([half, 2 * half], dim=-1)
        return torch.cat([first * cos - second * sin, second * cos + first * sin, rest], -1).to(x)

    block_size = cache.shape[2]

    def locate(tables: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        return batch.blocks[tables + positions // block_size], positions % block_size

    queries, keys, values = _by_head(heads, qkv)
    queries = rotate(queries)
    cache[0][locate(batch.tables, batch.positions)] = rotate(keys)
    cache[1][locate(batch.tables, batch.positions)] = values

    out = torch.empty_like(queries)
    for table in set(batch.tables.tolist()):
        rows = batch.tables == table
        context = torch.arange(int(batch.positions[rows].max()) + 1, device=qkv.device)
        where = locate(context.new_tensor(table), context)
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


def _draw(logits: Tensor, draw: Draw) -> int:
    if not logits.max().isfinite():
        return NOT_FINITE
    if draw.edit_tokens is not None and draw.edits is not None:
        edited = logits.numpy()
        for token, (bias, repetition, penalty) in zip(draw.edit_tokens, draw.edits, strict=True):
            logit = edited[token] + bias
            edited[token] = (logit / repetition if logit > 0 else logit * repetition) - penalty
    if draw.allowed is not None:
        bits = np.unpackbits(draw.allowed.view(np.uint8), count=len(logits), bitorder="little")
        logits[torch.from_numpy(bits == 0)] = -torch.inf
    if logits.max() == -torch.inf:
        return NOTHING_ALLOWED
    if draw.temperature == 0:
        return int(logits.argmax())

    weights = ((logits - logits.max()) / draw.temperature).exp()
    weights[weights < draw.min_p] = 0
    if 0 < draw.top_k < len(logits):
        weights[logits < logits.topk(draw.top_k).values[-1]] = 0
    if draw.top_p < 1:
        ordered = weights.sort(descending=True).values
        mass = ordered.cumsum(0)
        weights[weights < ordered[(mass < draw.top_p * mass[-1]).sum()]] = 0
    return int((weights.log() + _gumbel_noise(draw, len(logits))).argmax())


def _gumbel_noise(draw: Draw, vocab: int) -> Tensor:
    """SplitMix64, keyed by the seed and the position, at each token id."""

    def scramble(x: NDArray[Any]) -> NDArray[Any]:
        x = (x ^ x >> 30) * np.uint64(0xBF58476D1CE4E5B9)
        x = (x ^ x >> 27) * np.uint64(0x94D049BB133111EB)
        return np.asarray(x ^ x >> 31)

    golden, seed, position = np.array([[0x9E3779B97F4A7C15], [draw.seed], [draw.position]], "u8")
    key = scramble(scramble(seed + golden) + golden * position)
    uniform = ((scramble(key + golden * np.arange(vocab, dtype=np.uint64)) >> 12) + 0.5) / 2**52
    return torch.from_numpy(-np.log(-np.log1p(-uniform)))


def _score(logits: Tensor, token: int, top: int) -> Logprobs | None:
    if not logits.max().isfinite():
        return None
    logprobs = logits.log_softmax(0)
    likeliest = logits.argsort(descending=True, stable=True)[:top]
    rank = 1 + int((logits > logits[token]).sum())
    return Logprobs(float(logprobs[token]), rank, likeliest.tolist(), logprobs[likeliest].tolist())
