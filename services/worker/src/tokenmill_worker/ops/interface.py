"""What a backend provides. The model and the sampler are written against this alone.

Weights and indices come in as numpy arrays. Everything between the embedding and the drawn token is
the backend's own `Tensor`, a [rows, width] matrix that no other code looks into. So only a backend
that needs torch pays for importing it.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, Literal, NamedTuple, Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray

from tokenmill_protocol.messages import Logprobs
from tokenmill_worker.distributed.communicator import Communicator
from tokenmill_worker.ops.quantized import Quantized

Tensor = TypeVar("Tensor")

Weight = NDArray[Any]
"""bfloat16, float16 or float32; matrices are [outputs, inputs]. Backends copy what they keep."""
Matrix = Weight | Quantized
"""Matrices that are fused into one operation have one format and one order of inputs."""
Ints = NDArray[np.int32]
Floats = NDArray[np.float32]
Bitmask = NDArray[np.uint32]
Activation = Literal["silu", "gelu_tanh"]

NOT_FINITE = -1
NOTHING_ALLOWED = -2


class Batch(NamedTuple, Generic[Tensor]):
    """A step's rows. Consecutive rows with one table are consecutive tokens of one sequence."""

    tokens: Tensor
    positions: Tensor
    tables: Tensor
    """Where each row's block table starts in `blocks`."""
    blocks: Tensor


class Projection(NamedTuple):
    weight: Matrix
    bias: Weight | None = None


@dataclass(frozen=True)
class Heads:
    queries: int
    keys: int
    dim: int
    scale: float
    soft_cap: float = 0.0
    """Unless 0, a scaled score becomes soft_cap * tanh(score / soft_cap)."""
    window: int = 0
    """Unless 0, a token sees only this many keys, its own being the last."""


class Expert(NamedTuple):
    gate: Matrix
    up: Matrix
    down: Matrix


class Routing(NamedTuple):
    """A row goes to its likeliest experts, the first of equals, weighted by their softmax."""

    chosen: int
    normalized: bool
    """Whether the softmax is over the chosen experts only."""


class Draw(NamedTuple):
    """How to draw one row's token.

    Edits and the mask come first, then temperature, min-p, top-k and top-p. Ties at a cut are kept.
    """

    seed: int
    position: int
    temperature: float
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    edit_tokens: Ints | None = None
    edits: Floats | None = None
    """A (bias, repetition, penalty) for each edited token: add, scale towards -inf, subtract."""
    allowed: Bitmask | None = None


class Drawing(Protocol):
    """For each row a token, `NOT_FINITE` or `NOTHING_ALLOWED`, which may still be on its way."""

    @property
    def stand_ins(self) -> Sequence[int]:
        """What the next `Batch` can hold in place of each token, while they are not `done`."""

    def done(self) -> bool: ...

    def tokens(self) -> list[int]:
        """Waits for them."""


class Drawn(NamedTuple):
    """A `Drawing` that was over at once."""

    stand_ins: list[int]

    def done(self) -> bool:
        return True

    def tokens(self) -> list[int]:
        return self.stand_ins


class Linear(Protocol[Tensor]):
    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor: ...


class Embedding(NamedTuple, Generic[Tensor]):
    lookup: Callable[[Tensor], Tensor]
    tied_output: Linear[Tensor]


class Update(NamedTuple):
    """An adapter adds up @ down to a projection's matrix."""

    down: Floats
    up: Floats


class Adapted(NamedTuple, Generic[Tensor]):
    linear: Linear[Tensor]
    store: Callable[[int, Sequence[Update | None]], None]
    """Fills a slot, with an entry for each part, once the work that is under way has run."""


class Overlay(Protocol[Tensor]):
    """Rows that take the place of some of a tensor's, in a forward pass that is recorded or not."""

    def __call__(self, x: Tensor) -> Tensor:
        """In place."""

    def cover(self, rows: Ints, values: Tensor) -> None:
        """In every pass from the next one on, until `clear`."""

    def clear(self) -> None: ...


class Slots(Protocol[Tensor]):
    """Room for LoRA adapters. A row with `NO_SLOT` gets the same bits as without them."""

    def linear(self, activation: Activation | None, *parts: Projection) -> Adapted[Tensor]:
        """`Ops.linear` or `Ops.activated_linear`, with each row's update added to the product."""

    def select(self, slots: Ints) -> None:
        """Each row's slot in the next forward pass, recorded or not."""


Attention = Callable[[Tensor, Batch[Tensor]], Tensor]
"""Rotates fused queries, keys and values, stores them in one layer's cache, and attends."""


class Ops(Protocol[Tensor]):
    @property
    def kernel_path(self) -> str:
        """Workers with the same one compute the same bits, if the backend is repeatable at all."""

    @property
    def threads(self) -> int: ...

    @property
    def dtype(self) -> str:
        """Of the KV cache. Every backend but the CPU's also rounds weights and rows to it."""

    @property
    def step_tokens(self) -> int:
        """The fewest rows at which a step is about as efficient as it gets."""

    @property
    def row_block(self) -> int:
        """A step's cost jumps when its rows pass a multiple of this."""

    @property
    def logit_rows(self) -> int:
        """The most rows to hold logits for at once, however long a prompt is scored."""

    def embedding(self, weight: Matrix) -> Embedding[Tensor]: ...

    def linear(self, *parts: Projection) -> Linear[Tensor]:
        """The parts' outputs side by side."""

    def activated_linear(self, activation: Activation, *parts: Projection) -> Linear[Tensor]:
        """The activation of the first part's outputs, times the second's if there is one."""

    def slots(self, count: int, max_rank: int, max_rows: int) -> Slots[Tensor]: ...

    def overlay(self, max_rows: int, width: int) -> Overlay[Tensor]: ...

    def apart(self) -> "Ops[Tensor]":
        """For operations that are never recorded, and whose memory is freed along with them."""

    def experts(
        self, router: Weight, experts: Iterable[Expert], routing: Routing, activation: Activation
    ) -> Linear[Tensor]:
        """The weighted sum of each row's experts. They come one at a time, to be copied."""

    def rms_norm(self, weight: Weight, epsilon: float) -> Callable[[Tensor], Tensor]: ...

    def layer_norm(
        self, weight: Weight, bias: Weight, epsilon: float
    ) -> Callable[[Tensor], Tensor]: ...

    def head_norm(
        self, heads: Heads, query_weight: Weight, key_weight: Weight, epsilon: float
    ) -> Callable[[Tensor], Tensor]:
        """`rms_norm` of each query and each key in fused queries, keys and values."""

    def add(self, x: Tensor, y: Tensor) -> Tensor: ...

    def scale(self, x: Tensor, factor: float) -> Tensor: ...

    def soft_cap(self, x: Tensor, cap: float) -> Tensor:
        """cap * tanh(x / cap)."""

    def kv_bytes(self, heads: Heads) -> int:
        """What one token takes in one layer's cache."""

    def attention(
        self, heads: Heads, rotary: Floats, layers: int, blocks: int, block_size: int
    ) -> Sequence[Attention[Tensor]]:
        """Allocate the KV cache. A step calls the layers in order.

        `rotary` is [position, cosines then sines], for as many of a head's first dimensions.
        """

    def record(
        self, forward: Callable[[Batch[Tensor]], Tensor], max_rows: int, max_blocks: int
    ) -> Callable[[Batch[Ints]], Tensor]:
        """A faster `forward`, which must make the same calls for every batch.

        Each result is valid until any recording is next called.
        """

    def connect(self, group: Communicator) -> Communicator:
        """A communicator for this backend's tensors, given one for the host's."""

    def empty(self, like: Tensor, width: int | None = None) -> Tensor:
        """Of the same shape and type, or else rows of `width` values.

        Those are of the type of `like`, or of the embedding's if `like` holds indices.
        """

    def with_torch(self, call: Callable[..., None], *tensors: Tensor) -> None:
        """Let torch code read and write these tensors, as a part of the step that is recorded."""

    def upload(self, array: Ints | Floats) -> Tensor: ...

    def download(self, x: Tensor) -> Floats: ...

    def take(self, x: Tensor, rows: Sequence[int]) -> Tensor: ...

    def put(self, x: Tensor, rows: Ints, values: Tensor, columns: Ints | None = None) -> None:
        """Overwrite those rows, or those columns of them. It cannot be recorded."""

    def sample(self, logits: Tensor, draws: Sequence[Draw]) -> Drawing: ...

    def score(self, logits: Tensor, tokens: Sequence[int], top: int) -> list[Logprobs | None]:
        """Each row's token and `top` likeliest tokens; None where the logits are not finite."""


def eager(
    ops: Ops[Tensor], forward: Callable[[Batch[Tensor]], Tensor]
) -> Callable[[Batch[Ints]], Tensor]:
    """`Ops.record` without the recording."""
    return lambda batch: forward(Batch(*map(ops.upload, batch)))
