"""The descriptions of latent attention and of its indexer."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic, NamedTuple, Protocol

from tokenmill_worker.ops.arrays import Tensor
from tokenmill_worker.ops.batch import (
    Batch,
    LayerCache,
)


@dataclass(frozen=True)
class LatentHeads:
    """A layer's latent attention: its query heads, which all read one latent and key per token."""

    count: int
    query_dim: int
    """The size of a query head, of which the last `rotary_dim` dimensions are rotated."""
    rank: int
    """The size of a token's latent."""
    rotary_dim: int
    interleaved: bool
    """Whether neighbouring dimensions are rotated together, and not the two halves."""

    @property
    def cached(self) -> int:
        """How many values a token keeps."""
        return self.rank + self.rotary_dim


class LatentRows(NamedTuple, Generic[Tensor]):
    """The inputs of latent attention. One tensor may be both `queries` and `keys`."""

    absorbed: Tensor
    """Each head's query in the space of the latents."""
    queries: Tensor
    """Starts with the query heads, of which only the rotated dimensions are read."""
    latents: Tensor
    keys: Tensor
    """Ends with the key that all heads share, which is yet to be rotated."""


@dataclass(frozen=True)
class IndexerHeads:
    """The indexer of sparse attention: its query heads, which all read one key per token.

    A key's score is the sum over the heads of weight * relu(query . key). A row picks the `top`
    highest among its own token and the earlier ones. Ties go to the earlier token, and NaN counts
    as infinity.
    """

    count: int
    dim: int
    top: int
    interleaved: bool
    """Whether neighbouring dimensions are rotated together, and not the two halves."""


class IndexerRows(NamedTuple, Generic[Tensor]):
    """The inputs of an indexer. The queries and keys are yet to be rotated."""

    queries: Tensor
    keys: Tensor
    weights: Tensor
    """One for each head."""


class LatentLayer(Protocol[Tensor]):
    """Stores latents and keys, and gives each head's weighted latents.

    With an `Indexer`'s `picks`, a row attends only to those. Either all of a step's layers have
    picks of one width, or none has any.
    """

    def __call__(
        self, given: LatentRows[Tensor], batch: Batch[Tensor], picks: Tensor | None = None
    ) -> Tensor: ...


class LatentAttention(Protocol[Tensor]):
    """What a model's layers of latent attention have in common."""

    def layer(self, cache: LayerCache[Tensor]) -> LatentLayer[Tensor]:
        """A step must call the layers in the order in which they were made."""


class Indexer(Protocol[Tensor]):
    """What a model's indexers have in common."""

    def layer(
        self, cache: LayerCache[Tensor]
    ) -> Callable[[IndexerRows[Tensor], Batch[Tensor]], Tensor]:
        """Return a call that stores keys, and gives each row's picks.

        They are `top` positions in ascending order, which end in -1 if the row has fewer keys.
        """
