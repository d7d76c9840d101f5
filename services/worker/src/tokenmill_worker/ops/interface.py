"""What a backend provides. The model and the sampler are written against this alone.

Weights and indices come in as numpy arrays. Everything between the embedding and the sampled token
is the backend's own `Tensor`, a [rows, width] matrix that no other code looks into. So only a
backend that needs torch pays for importing it.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, Literal, NamedTuple, Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray

from tokenmill_protocol.messages import Logprobs
from tokenmill_worker.distributed.communicator import Communicator
from tokenmill_worker.ops.delta_rule import DeltaRule
from tokenmill_worker.ops.mamba import SelectiveScan, SplitNorm
from tokenmill_worker.ops.quantized import Quantized

Tensor = TypeVar("Tensor")
_View = TypeVar("_View", covariant=True)

Weight = NDArray[Any]
"""bfloat16, float16 or float32; matrices are [outputs, inputs]. Backends copy what they keep."""
Matrix = Weight | Quantized
"""Matrices that are fused into one operation must share a format and an order of inputs."""
Ints = NDArray[np.int32]
Floats = NDArray[np.float32]
Bytes = NDArray[np.uint8]
Bitmask = NDArray[np.uint32]
Activation = Literal["silu", "gelu_tanh", "relu2", "swiglu_oai"]
"""relu2 is the squared ReLU. swiglu_oai is gpt-oss's, and needs a gate: with g = min(gate, 7), it
gives g * sigmoid(1.702 * g) * (clamp(up, -7, 7) + 1).
"""

# What sampling returns in place of a token when it fails.
NOT_FINITE = -1
NOTHING_ALLOWED = -2


class Batch(NamedTuple, Generic[Tensor]):
    """A step's tokens, one to a row.

    Consecutive rows with the same block table are consecutive tokens of one sequence.
    """

    tokens: Tensor
    positions: Tensor
    tables: Tensor
    """[table, row]: where the row's block table starts in `blocks`. Each layer uses one table."""
    blocks: Tensor
    """The sequences' block tables, end to end. An entry is a page of the KV cache.

    Entries before a layer's window are left out, so what stands in their place is another's.
    """


class BatchLimits(NamedTuple):
    """The sizes of the batches that a recording must take."""

    max_rows: int
    max_blocks: int
    tables: int = 1


class LayerCache(NamedTuple, Generic[Tensor]):
    """One layer's view of the KV cache.

    A row's block is `pages[batch.blocks[batch.tables[table, row] + position // block_size]]`.
    """

    pages: Tensor
    """[page, bytes], as uint8. What the bytes mean is up to the layer."""
    table: int
    block_size: int

    def split(self, token_bytes: int) -> tuple["LayerCache[Tensor]", "LayerCache[Tensor]"]:
        """Cut each block in two, for two operations. The first keeps this much for a token."""
        pages: Any = self.pages
        at = token_bytes * self.block_size
        return self._replace(pages=pages[:, :at]), self._replace(pages=pages[:, at:])


# What a row's entry in a `LayerState`'s tables holds in place of a state.
NO_STATE = -1
PREVIOUS_ROW = -2


class LayerState(NamedTuple, Generic[Tensor]):
    """A recurrent layer's view of the KV cache, which holds whole states, cut into pieces.

    A state is named by where its list of pages starts in `batch.blocks`. Three consecutive rows of
    `batch.tables` name states for each row of the batch:

    - `table`: the one that the row starts from. That is `PREVIOUS_ROW` for all but the first row of
      a sequence, and `NO_STATE` for one that starts from zeros.
    - `table + 1` and `table + 2`: two to which the state after the row is written, or `NO_STATE`.

    A sequence may write the state that it read. No other sequence of the batch reads what it
    writes. With `entry, offset = pieces[i]`, piece `i` of state `s` starts at byte
    `offset + batch.blocks[s + entry] * page_bytes` of `memory`, which is a multiple of 64.
    """

    memory: Tensor
    """The whole cache, as one row of uint8."""
    page_bytes: int
    pieces: NDArray[np.int64]
    """[piece, 2], in the order of the layer's `StateSpec`."""
    table: int

    def some(self, first: int, count: int) -> "LayerState[Tensor]":
        """Return the view of some of the pieces, for one of the layer's operations."""
        return self._replace(pieces=self.pieces[first : first + count])


DeltaRecurrence = Callable[[LayerState[Tensor]], Callable[[Tensor, Tensor, Batch[Tensor]], Tensor]]
"""A `Recurrence` with two inputs: the queries, keys, values and output gates, and then b and a."""

Recurrence = Callable[[LayerState[Tensor]], Callable[[Tensor, Batch[Tensor]], Tensor]]
"""An operation that keeps a state. Given its pieces of the cache, it returns the call on rows."""

MAX_TAPS = 8
CONV_PIECE_CHANNELS = 256


class Convolution(NamedTuple):
    """A depthwise causal convolution of a row's first columns. The others pass through."""

    weight: Weight
    """[channels, taps], with from 2 to `MAX_TAPS` taps. The last is for the row itself."""
    bias: Weight | None = None
    silu: bool = False
    gated: bool = False
    """Whether a row is [x, b, c], each as wide as the channels, and the result c * conv(b * x)."""

    def by_tap(self) -> tuple[Floats, Floats]:
        """Return the weight as [taps, channels], and the bias or zeros."""
        bias = np.zeros(len(self.weight)) if self.bias is None else self.bias
        return np.array(self.weight.T, np.float32, order="C"), np.array(bias, np.float32)


def conv_pieces(channels: int, taps: int) -> tuple[int, ...]:
    """Return the bytes of each piece of a convolution's state: its last inputs, in float32."""
    starts = range(0, channels, CONV_PIECE_CHANNELS)
    return tuple(4 * (taps - 1) * min(CONV_PIECE_CHANNELS, channels - at) for at in starts)


class PageMemory(Protocol[_View]):
    """The device's memory behind a `KVCache`, as [plane, page, bytes]."""

    def view(self, plane: int, start: int, size: int) -> _View:
        """Return [page, bytes] for some of one plane's bytes."""

    def flat(self) -> _View:
        """Return all of it, as one row of bytes."""

    def reset(self, pages: Ints) -> None:
        """Make pages fit for new use: they are unused, or hold the bytes of other layers."""

    def read(self, pages: Ints) -> Bytes:
        """Return [page, plane, bytes], once the work under way has written them."""

    def write(self, pages: Ints, contents: Bytes) -> None: ...

    def copy(self, sources: Ints, targets: Ints) -> None: ...


class Projection(NamedTuple):
    weight: Matrix
    bias: Weight | None = None


@dataclass(frozen=True)
class Heads:
    """A layer's attention: its numbers of query heads and KV heads, and the size of each."""

    queries: int
    keys: int
    dim: int
    scale: float
    soft_cap: float = 0.0
    """Unless 0, a scaled score becomes soft_cap * tanh(score / soft_cap)."""
    window: int = 0
    """The sliding window: unless 0, a token attends to this many keys, its own included."""
    value_dim: int = 0
    """The size of a value head, and so of a head's output. 0 stands for `dim`."""
    gated: bool = False
    """Whether each query is followed by a gate, whose sigmoid multiplies the head's output."""
    interleaved: bool = False
    """Whether the rotary embedding turns neighbouring dimensions (GPT-J), and not two halves."""

    @property
    def output_dim(self) -> int:
        return self.value_dim or self.dim

    @property
    def widths(self) -> tuple[int, int, int]:
        """Those of a row's queries with any gates, its keys and its values, which lie in turn."""
        queries = self.queries * (1 + self.gated) * self.dim
        return queries, self.keys * self.dim, self.keys * self.output_dim


class QkNorm(NamedTuple):
    """One rank's part of an RMS norm of all query heads together, and of one of all key heads."""

    weights: tuple[Weight, Weight]
    """For this rank's queries and its keys."""
    factors: tuple[float, float]
    """Each rank multiplies its sums of squares by these, and the results add up to the means."""
    epsilon: float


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


class Expert(NamedTuple):
    """A layer's experts all have a gate or all lack one, and likewise with each bias."""

    gate: Matrix | None
    up: Matrix
    down: Matrix
    gate_bias: Weight | None = None
    up_bias: Weight | None = None
    down_bias: Weight | None = None

    @property
    def inputs(self) -> list[Projection]:
        up = Projection(self.up, self.up_bias)
        return [up] if self.gate is None else [Projection(self.gate, self.gate_bias), up]

    @property
    def output(self) -> Projection:
        return Projection(self.down, self.down_bias)


class Router(NamedTuple):
    weight: Weight
    """A row for each expert. One more gives the gate of a shared expert: see `Mixture`."""
    bias: Weight | None = None
    choice_bias: Weight | None = None
    """Added to the experts' scores to choose among them, but not to weight them."""
    expert_scales: Weight | None = None
    """Multiply the chosen experts' weights, after those are normalised."""


MOST_EXPERT_GROUPS = 32


class Routing(NamedTuple):
    """A row goes to its top `chosen` experts, weighted by score. Ties go to the lower index."""

    chosen: int
    normalized: bool
    """Whether the weights are divided by their sum plus `epsilon`."""
    scoring: Literal["softmax", "sigmoid"] = "softmax"
    groups: int = 1
    """Consecutive experts form a group, whose score is the sum of its best two."""
    chosen_groups: int = 1
    """Only the experts of this many groups, the best ones, can be chosen."""
    scale: float = 1.0
    """Multiplies the weights last."""
    epsilon: float = 0.0


class SampleParams(NamedTuple):
    """How to sample one row's token.

    The edits and the mask apply first, then temperature, min-p, top-k and top-p. Tokens that tie
    at a cut-off are all kept. The random numbers depend only on `seed` and `position`.
    """

    seed: int
    position: int
    temperature: float
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    edit_tokens: Ints | None = None
    edits: Floats | None = None
    """For each of `edit_tokens`: a bias to add, a repetition penalty, and a penalty to subtract."""
    allowed: Bitmask | None = None


class SampledTokens(Protocol):
    """Each row's token, `NOT_FINITE` or `NOTHING_ALLOWED`. The device may still be at work."""

    @property
    def placeholders(self) -> Sequence[int]:
        """Values that the next `Batch` can hold in place of the tokens, until they are `done`."""

    def done(self) -> bool: ...

    def tokens(self) -> list[int]:
        """Wait for the tokens, and return them."""


class ReadyTokens(NamedTuple):
    """`SampledTokens` from a backend that samples before it returns."""

    placeholders: list[int]

    def done(self) -> bool:
        return True

    def tokens(self) -> list[int]:
        return self.placeholders


class Linear(Protocol[Tensor]):
    """A layer that adds `residual`, if it is given one, to its output."""

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor: ...


class Mixture(Protocol[Tensor]):
    """A mixture of experts, which adds `residual` to its output as a `Linear` does.

    If its router has a gate for a shared expert, it takes that expert's output as `shared`, and
    adds it times the gate's sigmoid. The router reads `routed_by`, if that is given, and not `x`.
    """

    def __call__(
        self,
        x: Tensor,
        residual: Tensor | None = None,
        shared: Tensor | None = None,
        routed_by: Tensor | None = None,
    ) -> Tensor: ...


class Embedding(NamedTuple, Generic[Tensor]):
    lookup: Callable[[Tensor], Tensor]
    tied_output: Linear[Tensor]


class LoraUpdate(NamedTuple):
    """An adapter adds `up @ down` to a projection's matrix. peft calls them B and A."""

    down: Floats
    up: Floats


class LoraLinear(NamedTuple, Generic[Tensor]):
    linear: Linear[Tensor]
    store: Callable[[int, Sequence[LoraUpdate | None]], None]
    """Fills a slot with an update for each projection. Steps already launched do not see it."""


class Overlay(Protocol[Tensor]):
    """Replaces some rows of a tensor during the forward pass, also when that is a recording."""

    def __call__(self, x: Tensor) -> Tensor:
        """Overwrite the covered rows of `x` in place, and return it."""

    def cover(self, rows: Ints, values: Tensor) -> None:
        """Use `values` for these rows in every later pass, until `clear` is called."""

    def clear(self) -> None: ...


class LoraSlots(Protocol[Tensor]):
    """Room for LoRA adapters. A row with `NO_SLOT` gets the same bits as without them."""

    def linear(self, activation: Activation | None, *parts: Projection) -> LoraLinear[Tensor]:
        """`Ops.linear` or `Ops.activated_linear`, with each row's update added to the matmul."""

    def select(self, slots: Ints) -> None:
        """Set each row's slot for the next forward pass, whether or not that is a recording."""


class Attention(Protocol[Tensor]):
    """What the layers that attend alike have in common."""

    def layer(
        self, cache: LayerCache[Tensor], sinks: Weight | None = None, borrowed: bool = False
    ) -> Callable[[Tensor, Batch[Tensor]], Tensor]:
        """Return a call that rotates fused queries, keys and values, stores them, and attends.

        `sinks` has a score for each query head, which joins its softmax and has no value.
        A `borrowed` cache is written by an earlier layer, so the call takes only queries,
        which must not be gated.
        A step must call the layers in the order in which they were made.
        """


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


class Ops(Protocol[Tensor]):
    """A backend. It owns the device's copy of the weights, and runs every operation on rows.

    On the CPU and CUDA backends, a row's result depends on that row alone, to the bit.
    """

    @property
    def kernel_path(self) -> str:
        """The kernels' name, for logs and the fingerprint. Code must not branch on it.

        Workers with the same name compute the same bits, if the backend is repeatable at all.
        """

    @property
    def threads(self) -> int: ...

    @property
    def dtype(self) -> str:
        """The KV cache's type. Except on the CPU, also that of the weights and activations."""

    @property
    def step_tokens(self) -> int:
        """The fewest rows at which a step is about as efficient as it gets."""

    @property
    def row_block(self) -> int:
        """A step's cost jumps when its rows pass a multiple of this."""

    @property
    def logit_rows(self) -> int:
        """The most rows to hold logits for at once, however long a prompt is scored."""

    @property
    def keeps_quantized(self) -> bool:
        """Whether quantised matrices stay packed. If not, they are dequantised as they load."""

    @property
    def keeps_stored_precision(self) -> bool:
        """Whether a matrix keeps values that `dtype` cannot hold. If not, they are rounded."""

    @property
    def lora_terms(self) -> int:
        """How many times an adapter's rank its slot must hold. See `split_factors`."""

    @property
    def cheap_recordings(self) -> bool:
        """Whether a second recording of the forward pass takes little time and memory to make."""

    def embedding(self, weight: Matrix) -> Embedding[Tensor]: ...

    def linear(self, *parts: Projection) -> Linear[Tensor]:
        """Fuse the projections into one matmul, whose outputs lie side by side."""

    def activated_linear(self, activation: Activation, *parts: Projection) -> Linear[Tensor]:
        """Fuse `activation(first(x)) * second(x)`. With one projection there is no second."""

    def lora_slots(self, count: int, max_rank: int, max_rows: int) -> LoraSlots[Tensor]: ...

    def overlay(self, max_rows: int, width: int) -> Overlay[Tensor]: ...

    def copy_rows(self, x: Tensor, target: Tensor) -> None:
        """Copy `x` to the first rows of an uploaded tensor, as a part of the recorded step."""

    def with_own_memory(self) -> "Ops[Tensor]":
        """Return a backend whose operations free their weights when dropped. Never record them."""

    def experts(
        self,
        router: Router,
        experts: Iterable[Expert],
        routing: Routing,
        activation: Activation,
        router_linear: Linear[Tensor] | None = None,
    ) -> Mixture[Tensor]:
        """Build a mixture of experts. `experts` is lazy, so that one at a time is in memory.

        `router_linear` takes the place of the router's weight and bias, as when LoRA adapts them.
        """

    def rms_norm(self, weight: Weight, epsilon: float) -> Callable[[Tensor], Tensor]: ...

    def layer_norm(
        self, weight: Weight, bias: Weight, epsilon: float
    ) -> Callable[[Tensor], Tensor]: ...

    def head_norm(
        self, heads: Heads, query_weight: Weight, key_weight: Weight, epsilon: float
    ) -> Callable[[Tensor], Tensor]:
        """Apply `rms_norm` to each query head and key head of fused queries, keys and values."""

    def qk_norm(
        self, norm: QkNorm, sum_over_ranks: Callable[[Tensor], Tensor]
    ) -> Callable[[Tensor], Tensor]:
        """Norm the queries and the keys of fused queries, keys and values, each as one vector.

        `sum_over_ranks` gets each row's two means, in float32.
        """

    def add(self, x: Tensor, y: Tensor) -> Tensor: ...

    def multiply(self, x: Tensor, y: Tensor) -> Tensor: ...

    def scale(self, x: Tensor, factor: float) -> Tensor: ...

    def soft_cap(self, x: Tensor, cap: float) -> Tensor:
        """cap * tanh(x / cap)."""

    def kv_bytes(self, heads: Heads) -> int:
        """Return the bytes that one token takes in one layer's KV cache."""

    def page_memory(self, planes: int, pages: int, width: int) -> PageMemory[Tensor]: ...

    def attention(self, heads: Heads, rotary: Floats) -> Attention[Tensor]:
        """`rotary` is [position, cosines then sines], for as many of a head's first dimensions."""

    def group_norm(self, gains: Floats, epsilon: float) -> Callable[[Tensor], Tensor]:
        """An RMS norm of each group of a row's columns. `gains` is [group, column]."""

    def split_norm(
        self, norm: SplitNorm, sum_over_ranks: Callable[[Tensor], Tensor]
    ) -> Callable[[Tensor], Tensor]:
        """`sum_over_ranks` gets each row's mean squares, one for each group, in float32."""

    def selective_scan(self, scan: SelectiveScan) -> Recurrence[Tensor]:
        """Its state has the pieces that `scan.heads` gives."""

    def delta_rule(self, rule: DeltaRule) -> DeltaRecurrence[Tensor]:
        """Its state has the pieces `rule.heads.state_pieces`."""

    def causal_conv(self, conv: Convolution) -> Recurrence[Tensor]:
        """Its state has the pieces that `conv_pieces` gives."""

    def slice_norm(self, weight: Weight, epsilon: float, start: int) -> Callable[[Tensor], Tensor]:
        """Return the `rms_norm` of as many columns as there are weights, from `start` on."""

    def head_linear(self, weights: Weight, head_stride: int) -> Callable[[Tensor], Tensor]:
        """Multiply each head by its own matrix. `weights` is [head, outputs, inputs].

        A head's inputs are the first of its `head_stride` columns. Later columns are not read.
        """

    def latent_bytes(self, heads: LatentHeads) -> int:
        """Return the bytes that one token takes in the KV cache of a layer of latent attention."""

    def latent_attention(
        self, heads: LatentHeads, rotary: Floats, scales: Floats
    ) -> LatentAttention[Tensor]:
        """`rotary` is as in `attention`. `scales` multiplies the scores, by a query's position."""

    def indexer_bytes(self, heads: IndexerHeads) -> int:
        """Return the bytes that one token takes in the KV cache of an indexer."""

    def indexer(self, heads: IndexerHeads, rotary: Floats) -> Indexer[Tensor]:
        """`rotary` is as in `attention`."""

    def record(
        self, forward: Callable[[Batch[Tensor]], Tensor], limits: BatchLimits
    ) -> Callable[[Batch[Ints]], Tensor]:
        """Return a faster form of `forward`, which must make the same calls for every batch.

        Each result is valid until any recording is next called.
        """

    def connect(self, group: Communicator) -> Communicator:
        """Return a communicator for this backend's tensors, given one for the host's."""

    def empty(self, like: Tensor, width: int | None = None) -> Tensor:
        """Return an uninitialised tensor with the shape and type of `like`.

        With `width`, it is activations of that width instead, with as many rows as `like`.
        """

    def with_torch(
        self, call: Callable[..., None], *tensors: Tensor, whole: Sequence[Tensor] = ()
    ) -> None:
        """Let torch code read and write these tensors, as a part of the step that is recorded.

        `tensors` have a row for each of the batch's. Others, such as a cache, go in `whole`, and
        `call` gets them last.
        """

    def upload(self, array: Ints | Floats) -> Tensor: ...

    def download(self, x: Tensor) -> Floats: ...

    def take(self, x: Tensor, rows: Sequence[int]) -> Tensor: ...

    def put(self, x: Tensor, rows: Ints, values: Tensor, columns: Ints | None = None) -> None:
        """Overwrite those rows, or those columns of them. It cannot be recorded."""

    def sample(self, logits: Tensor, params: Sequence[SampleParams]) -> SampledTokens: ...

    def score(self, logits: Tensor, tokens: Sequence[int], top: int) -> list[Logprobs | None]:
        """Return logprobs for each row's token and its `top` likeliest tokens.

        A row whose logits are not finite gets None.
        """


def eager(
    ops: Ops[Tensor], forward: Callable[[Batch[Tensor]], Tensor]
) -> Callable[[Batch[Ints]], Tensor]:
    """Like `Ops.record`, but the result runs `forward` anew for each batch."""
    return lambda batch: forward(Batch(*map(ops.upload, batch)))
