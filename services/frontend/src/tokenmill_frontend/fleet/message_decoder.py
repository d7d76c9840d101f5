"""Decodes an engine's messages, leaving a long prompt's logprobs packed until they are read.

Unpacking millions of logprobs at once would pause every stream, as would garbage-collecting them.
"""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, cast

import msgspec

from tokenmill_protocol import sockets
from tokenmill_protocol.greetings import other_versions
from tokenmill_protocol.messages import Logprobs, Output, ToFrontend, Tokens, Versions, Welcome

_LARGE_FRAME_BYTES = 1 << 16


class _PackedOutput(Output, frozen=True):
    prompt_logprobs: list[msgspec.Raw] | None = None  # type: ignore[assignment]


class _PackedTokens(Tokens, frozen=True, tag=Tokens.__struct_config__.tag):
    outputs: list[_PackedOutput]  # type: ignore[assignment]


_decode_packed = msgspec.msgpack.Decoder(_PackedTokens).decode
_unpack = msgspec.msgpack.Decoder(Logprobs).decode


class _LazyLogprobs(Sequence[Logprobs]):
    def __init__(self, packed: list[msgspec.Raw]) -> None:
        self._packed = packed

    def __len__(self) -> int:
        return len(self._packed)

    def __iter__(self) -> Iterator[Logprobs]:
        return map(_unpack, self._packed)

    def __getitem__(self, index: int | slice) -> Any:
        if isinstance(index, slice):
            return _LazyLogprobs(self._packed[index])
        return _unpack(self._packed[index])


class IncompatibleVersions(Exception):
    """The engine speaks only protocol versions that this frontend does not."""

    def __init__(self, versions: Versions) -> None:
        self.versions = versions


class MessageDecoder:
    """Decodes the messages of one connection, and checks the protocol version in the first."""

    def __init__(self) -> None:
        self._first = True
        self._eager = sockets.to_frontend_decoder()

    def decode(self, frames: list[bytes]) -> ToFrontend | None:
        if self._first and (theirs := other_versions(frames, Welcome)):
            raise IncompatibleVersions(theirs)
        self._first = False
        if len(frames[0]) > _LARGE_FRAME_BYTES and len(frames) == 1:
            # Other kinds of message, and malformed ones, fall through to the eager decoder.
            with contextlib.suppress(ValueError, RecursionError, msgspec.DecodeError):
                return Tokens(list(map(_with_lazy_logprobs, _decode_packed(frames[0]).outputs)))
        return self._eager.decode(frames)


def _with_lazy_logprobs(output: _PackedOutput) -> Output:
    if not output.prompt_logprobs:
        return output
    positions = cast(Any, _LazyLogprobs(output.prompt_logprobs))
    return msgspec.structs.replace(output, prompt_logprobs=positions)
