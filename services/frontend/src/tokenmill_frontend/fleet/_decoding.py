"""An engine's messages, with a long prompt's logprobs left packed until they are read.

Unpacking millions at once would pause every stream, and so would collecting and freeing them.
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


class _Positions(Sequence[Logprobs]):
    def __init__(self, packed: list[msgspec.Raw]) -> None:
        self._packed = packed

    def __len__(self) -> int:
        return len(self._packed)

    def __iter__(self) -> Iterator[Logprobs]:
        return map(_unpack, self._packed)

    def __getitem__(self, place: int | slice) -> Any:
        if isinstance(place, slice):
            return _Positions(self._packed[place])
        return _unpack(self._packed[place])


class OtherVersions(Exception):
    """The engine speaks only protocol versions that this frontend does not."""

    def __init__(self, versions: Versions) -> None:
        self.versions = versions


class Decoder:
    def __init__(self) -> None:
        self._first = True
        self._whole = sockets.to_frontend_decoder()

    def decode(self, frames: list[bytes]) -> ToFrontend | None:
        if self._first and (theirs := other_versions(frames, Welcome)):
            raise OtherVersions(theirs)
        self._first = False
        if len(frames[0]) > _LARGE_FRAME_BYTES and len(frames) == 1:
            # What is not tokens, or is malformed, is the other decoder's to judge.
            with contextlib.suppress(ValueError, RecursionError, msgspec.DecodeError):
                return Tokens(list(map(_readable, _decode_packed(frames[0]).outputs)))
        return self._whole.decode(frames)


def _readable(output: _PackedOutput) -> Output:
    if not output.prompt_logprobs:
        return output
    positions = cast(Any, _Positions(output.prompt_logprobs))
    return msgspec.structs.replace(output, prompt_logprobs=positions)
