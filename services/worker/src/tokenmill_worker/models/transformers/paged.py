"""Running a transformers model in the decoder's place, one call at a time."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Generic

import numpy as np
import torch

from tokenmill_config import ConfigError
from tokenmill_worker.cache.kv_cache import KVCache
from tokenmill_worker.cache.layout import lay_out
from tokenmill_worker.lora.adapters import Adapters
from tokenmill_worker.models.collectives import Collectives
from tokenmill_worker.models.mixers.mixer import Binding, CacheView, Mix
from tokenmill_worker.models.shard import Shard
from tokenmill_worker.models.transformers.backend_matrix import as_torch, from_torch
from tokenmill_worker.models.transformers.lora import AdaptedModules
from tokenmill_worker.models.transformers.matrices import Matrices
from tokenmill_worker.models.transformers.pretrained import explained
from tokenmill_worker.models.transformers.sharding import divide
from tokenmill_worker.models.transformers.split_model import Call, SplitModel
from tokenmill_worker.ops.interface import Batch, Ops, Tensor, eager

# Relative to the logits' norm. Rounding to 16 bits gives a few hundredths at most.
_MAX_ERROR = 0.1


class PagedModel(Generic[Tensor]):
    """A `Network` that runs transformers' layers, and hands their attention to the backend."""

    def __init__(
        self,
        split: SplitModel,
        shard: Shard,
        ops: Ops[Tensor],
        collectives: Collectives[Tensor] | None,
        adapted: AdaptedModules | None,
    ) -> None:
        self._adapted = adapted
        self._split, self._shard, self._ops, self._collectives = split, shard, ops, collectives
        self._spec = spec = shard.whole
        attention = shard.spec.attention[0]  # The layers differ only in their windows and scales.
        self._heads = attention.heads
        self._own_heads = [
            slice(r.start, r.stop) for r in (attention.query_heads, attention.key_heads)
        ]
        self._as_torch = partial(as_torch, ops)
        self._from_torch: Callable[[torch.Tensor], Tensor] = partial(from_torch, ops)
        self.logits = self._logits if shard.last and shard.tensor_rank == 0 else None
        # A token that is still being sampled has a placeholder, which only an embedding resolves.
        # This one gives back the bytes of the token's id, each exact in any float.
        ids = np.arange(spec.vocab_size, dtype="<u8").view(np.uint8).reshape(-1, 8)
        self._id_bytes = ops.embedding(ids.astype(np.float32)).lookup
        self.device = self._as_torch(ops.upload(np.zeros(1, np.int32))).device
        self._byte_values = 256 ** torch.arange(8, device=self.device)
        torch.set_num_threads(ops.threads)
        split.model.to(self.device)

    def bind(self, caches: Sequence[CacheView[Tensor]], max_len: int) -> list[Mix[Tensor]]:
        binding, pairs = Binding(max_len), zip(self._shard.spec.attention, caches, strict=True)
        return [attention.bind(self._ops, cache, binding) for attention, cache in pairs]

    def forward(self, mixes: Sequence[Mix[Tensor]], batch: Batch[Tensor]) -> Tensor:
        layers, heads, (queries, keys) = iter(mixes), self._heads, self._own_heads
        dim = heads.dim

        def attend(call: Call) -> torch.Tensor:
            # Zeros change no dot product, so narrower heads are padded to the cache's.
            parts = call.queries[:, queries], call.keys[:, keys], call.values[:, keys]
            qkv = torch.cat([torch.nn.functional.pad(x, (0, dim - x.shape[2])) for x in parts], 1)
            own = next(layers)(self._from_torch(qkv.flatten(1)), batch)
            attended = self._as_torch(own)
            if self._collectives:
                attended = self._collectives.joined(heads.queries * dim, attended)
            return attended.view(len(qkv), -1, dim)[..., : call.values.shape[2]]

        tokens = (self._as_torch(self._id_bytes(batch.tokens)).long() * self._byte_values).sum(1)
        positions = self._as_torch(batch.positions).long()
        return self._from_torch(self._split.hidden(tokens, positions, attend))

    def _logits(self, hidden: Tensor) -> Tensor:
        logits = self._split.logits(self._as_torch(hidden))
        if self._adapted:
            self._adapted.shorten(logits)
        return self._from_torch(logits[:, : self._spec.vocab_size])


def load_paged(
    split: SplitModel,
    matrices: Matrices,
    shard: Shard,
    ops: Ops[Any],
    collectives: Collectives[Any] | None,
    adapters: Adapters[Any] | None,
    block_size: int,
    max_rows: int,
) -> PagedModel[Any]:
    """Load the model, and check that two steps of a short sequence match transformers alone."""
    spec = shard.whole
    length = min(12, spec.max_positions, 2 * max_rows)
    tokens = np.random.default_rng(0).integers(0, spec.vocab_size, length, np.int32)
    where = "on paged attention and several workers" if collectives else "on paged attention"
    where += " with its matrices in our kernels" if shard.packings or adapters else ""
    with explained(f"{spec.architecture} does not run {where}"):
        ids = torch.from_numpy(tokens).long()
        theirs = split.own_logits(ids)[:, : spec.vocab_size].float().numpy()
        adapted = AdaptedModules(split, adapters) if adapters else None
        if collectives:
            divide(matrices.layers, shard, collectives, partial(split.own_logits, ids[:1]))
    matrices.bind(shard, ops, adapters)
    model = PagedModel(split, shard, ops, collectives, adapted)
    cache = KVCache(ops, lay_out([own.cache(ops) for own in shard.spec.attention], block_size), 1)
    forward = eager(ops, partial(model.forward, model.bind(cache.layers, length)))
    with explained(f"{spec.architecture} does not run {where}"):
        chunks = np.array_split(np.arange(length, dtype=np.int32), 2)
        hidden = [forward(cache.trial_batch(tokens[at], at)) for at in chunks]
        if not model.logits:
            return model
        ours = np.concatenate([ops.download(model.logits(rows)) for rows in hidden])
    # The median, since rounding may send a few tokens to other experts.
    error = np.median((ours - theirs).std(axis=1) / theirs.std(axis=1))
    if not error < _MAX_ERROR:
        raise ConfigError(
            f"Run {where}, the logits of {spec.architecture} are off by {error:.2g} of their "
            "norm, so it does something that is not supported."
        )
    return model
