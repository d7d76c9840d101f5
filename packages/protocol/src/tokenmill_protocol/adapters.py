"""A LoRA adapter, and how it travels in parts."""

import hashlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import msgspec
from msgspec.structs import replace

from tokenmill_protocol.messages import AdapterPart, Factors, SavedTensor

VALUE_BYTES = {"BF16": 2, "F16": 2, "F32": 4}
MERGE = "Merge the adapter into the model with peft's merge_and_unload, and serve that"

_PIECE_BYTES = 16 << 20


class InvalidAdapter(ValueError):
    """Why an adapter cannot be used."""


@dataclass(frozen=True, eq=False)
class Adapter:
    digest: str
    """A digest of all that decides its answers, which its name and its folder do not."""
    factors: Sequence[Factors]
    saved: Sequence[SavedTensor] = ()
    # These do not travel, so only the frontend that read the files checks them.
    absent: frozenset[str] = frozenset()
    """Names in modules_to_save that have no tensors."""
    added_tokens: Mapping[str, int] = field(default_factory=dict)
    """The tokens that were added to the tokenizer in its folder."""

    @classmethod
    def of(cls, factors: Sequence[Factors], saved: Sequence[SavedTensor] = ()) -> "Adapter":
        digest = hashlib.sha256()
        for own in sorted(factors, key=lambda own: own.module):
            digest.update(msgspec.msgpack.encode(own))
        for tensor in sorted(saved, key=lambda tensor: (tensor.module, tensor.role)):
            digest.update(msgspec.msgpack.encode(replace(tensor, data=b"")))
            digest.update(tensor.data)
        return cls(digest.hexdigest(), factors, saved)

    def parts(self) -> Iterator[AdapterPart]:
        pieces = [
            replace(tensor, data=memoryview(tensor.data)[start : start + _PIECE_BYTES])
            for tensor in self.saved
            for start in range(0, len(tensor.data) or 1, _PIECE_BYTES)
        ]
        count = len(self.factors) + len(pieces)
        yield from (AdapterPart(self.digest, count, own) for own in self.factors)
        yield from (AdapterPart(self.digest, count, None, piece) for piece in pieces)


class Assembler:
    """Joins the parts that come from one peer."""

    def __init__(self) -> None:
        self._begin("")

    def add(self, part: AdapterPart) -> Adapter | None:
        if part.digest != self._digest:
            self._begin(part.digest)
        if part.factors:
            self._factors.append(part.factors)
        if piece := part.saved:
            # Piece by piece, because to join a whole table at once would hold up an engine's loop.
            _, data = self._saved.setdefault((piece.module, piece.role), (piece, bytearray()))
            data.extend(piece.data)
        self._count += 1
        if self._count < part.parts:
            return None
        saved = [replace(first, data=data) for first, data in self._saved.values()]
        adapter = Adapter(part.digest, self._factors, saved)
        self._begin("")
        return adapter

    def _begin(self, digest: str) -> None:
        self._digest, self._count = digest, 0
        self._factors: list[Factors] = []
        self._saved: dict[tuple[str, str], tuple[SavedTensor, bytearray]] = {}
