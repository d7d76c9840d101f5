"""How peers with no protocol version in common still learn each other's versions.

In every version, a greeting starts with its tag and its versions, and has the same required fields.
"""

import contextlib

import msgspec

from tokenmill_protocol.messages import Versions, Welcome

_decode_parts = msgspec.msgpack.Decoder(list[msgspec.Raw]).decode


def other_versions(frames: list[bytes], greeting: type[msgspec.Struct]) -> Versions | None:
    """Return the versions in a `greeting` whose other fields this release must not read."""
    with contextlib.suppress(ValueError, RecursionError, msgspec.DecodeError):
        (frame,) = frames
        tag, versions, *_ = _decode_parts(frame)
        if msgspec.msgpack.decode(tag) == greeting.__struct_config__.tag:
            theirs = msgspec.msgpack.decode(versions, type=Versions)
            return None if theirs.overlaps(Versions()) else theirs
    return None


def encode_for_any_version(welcome: Welcome) -> bytes:
    """Leave out the optional fields, which are what versions differ in."""
    model = _required(welcome.model)
    return msgspec.msgpack.encode(
        [Welcome.__struct_config__.tag, welcome.versions, welcome.boot_id, model]
    )


def _required(struct: msgspec.Struct) -> list[object]:
    return [getattr(struct, f.name) for f in msgspec.structs.fields(struct) if f.required]
