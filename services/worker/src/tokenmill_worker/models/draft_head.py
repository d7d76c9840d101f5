"""What MTP and EAGLE-3 heads have in common.

A draft head is one more layer. From the model's hidden states at a position and the token after
it, it predicts the token after that.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Generic

from tokenmill_worker.models.decoder import Decoder
from tokenmill_worker.models.mixers.mixer import Binding, CacheView, Mix
from tokenmill_worker.models.shard import Shard
from tokenmill_worker.models.spec import DecoderSpec
from tokenmill_worker.ops.arrays import Ints, Tensor
from tokenmill_worker.ops.batch import Batch
from tokenmill_worker.ops.interface import Ops, Overlay

OTHER_METHODS = 'Give --speculative-config a draft model, or {"method": "ngram"}.'


@dataclass(frozen=True)
class DraftHead(Generic[Tensor]):
    """A `Network`, whose forward pass returns hidden states that it can take as its next input."""

    bind_layer: Callable[[CacheView[Tensor], Binding], Mix[Tensor]]
    run: Callable[[Mix[Tensor], Batch[Tensor], bool], Tensor]
    logits: Callable[[Tensor], Tensor]
    previous: Overlay[Tensor]
    """Cover each row with the hidden state that came before the row's token."""
    from_model: Callable[[Tensor, Sequence[int]], Tensor]
    """Given the result of the model's last pass, returns such hidden states for some rows."""
    vocabulary: Ints | None = None
    """The token of each of its logits, if it has fewer than the model."""

    def bind(self, caches: Sequence[CacheView[Tensor]], max_len: int) -> list[Mix[Tensor]]:
        return [self.bind_layer(caches[0], Binding(max_len, caches))]

    def forward(
        self, mixes: Sequence[Mix[Tensor]], batch: Batch[Tensor], outputs: bool = True
    ) -> Tensor:
        """Without `outputs` it stops once the cache is filled, and the result means nothing."""
        return self.run(mixes[0], batch, outputs)


class HeadSource(ABC):
    """A draft head whose checkpoint is open."""

    spec: DecoderSpec
    shard: Shard
    """For the memory plan. Its table stands for all the matrices that a layer does not have."""

    @abstractmethod
    def load(
        self, ops: Ops[Tensor], model: Decoder[Tensor], max_rows: int
    ) -> tuple[Decoder[Tensor], DraftHead[Tensor]]:
        """Return the model, made to keep what the head reads, and the head."""
