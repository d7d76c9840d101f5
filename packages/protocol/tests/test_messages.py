import math
from types import UnionType
from typing import Union, get_args, get_origin

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import fields, replace

from tokenmill_protocol.messages import (
    Abort,
    FromWorker,
    Generate,
    ModelFacts,
    Sampling,
    ToEngine,
    ToFrontend,
    Tokens,
    ToWorker,
    Versions,
)
from tokenmill_protocol.sockets import (
    encode,
    from_worker_decoder,
    to_engine_decoder,
    to_frontend_decoder,
    to_worker_decoder,
)
from tokenmill_protocol.validation import InvalidRequest, check_request

MODEL = ModelFacts("", "", 100, 50, [], 16, 4, 16, "", "", 0, 0)
REQUEST = Generate(7, [0, 99], 48, Sampling(seed=2**64 - 1, logit_bias={99: -100.0}), priority=-3)


def test_a_request_at_every_limit_is_valid_and_survives_the_wire():
    check_request(REQUEST, MODEL)
    assert to_engine_decoder().decode([encode(REQUEST)]) == REQUEST


def test_fields_that_a_peer_appended_or_does_not_know_yet_do_no_harm():
    known = msgspec.msgpack.decode(encode(REQUEST))
    newer, older = msgspec.msgpack.encode([*known, {"x": 1}]), msgspec.msgpack.encode(known[:5])
    assert to_engine_decoder().decode([newer]) == REQUEST
    assert to_engine_decoder().decode([older]) == replace(REQUEST, priority=0)


def test_anything_else_is_dropped_and_counted():
    decoder, abort = to_engine_decoder(), encode(Abort([1]))
    for frames in (
        [],
        [b""],
        [abort[:-1]],
        [abort, abort],
        [encode(Tokens([]))],
        [b"\x91" * 99999],
    ):
        assert decoder.decode(frames) is None
    assert decoder.dropped == 6


DECODERS = {
    ToEngine: to_engine_decoder,
    ToFrontend: to_frontend_decoder,
    ToWorker: to_worker_decoder,
    FromWorker: from_worker_decoder,
}
SCALARS = {
    int: st.integers(-1, 101) | st.integers(-(2**63), 2**64 - 1),
    float: st.floats(allow_nan=False),
}


def values(kind):
    """Whatever a field of this type can hold."""
    origin, arguments = get_origin(kind), get_args(kind)
    if origin in (Union, UnionType):
        return st.one_of(*map(values, arguments))
    if origin is list:
        return st.lists(values(*arguments), max_size=2)
    if origin is dict:
        return st.dictionaries(*map(values, arguments), max_size=2)
    if origin is tuple and arguments[-1] is ...:
        return values(list[arguments[0]]).map(tuple)
    if origin is tuple:
        return st.tuples(*map(values, arguments))
    if isinstance(kind, msgspec.StructMeta):
        return st.builds(kind, *(values(field.type) for field in fields(kind)))
    return SCALARS[kind] if kind in SCALARS else st.from_type(kind)


MESSAGES = {direction: values(direction) for direction in DECODERS}


@pytest.mark.parametrize("direction", DECODERS, ids=lambda key: DECODERS[key].__name__)
@given(data=st.data())
def test_any_message_survives_the_wire_and_a_damaged_one_is_read_or_dropped(direction, data):
    message, decoder = data.draw(MESSAGES[direction]), DECODERS[direction]()
    frame = encode(message)
    assert decoder.decode([frame]) == message
    at, removed = data.draw(st.integers(0, len(frame))), data.draw(st.integers(0, 3))
    damaged = frame[:at] + data.draw(st.binary(max_size=8)) + frame[at + removed :]
    read = decoder.decode([damaged])
    assert decoder.dropped == (read is None)
    assert read is None or isinstance(read, direction)


def test_versions_overlap_at_their_ends():
    assert Versions(1, 2).overlaps(Versions(2, 5))
    assert not Versions(1, 2).overlaps(Versions(3, 5))
    assert not Versions(3, 5).overlaps(Versions(1, 2))


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("prompt", []),
        ("prompt", [100]),
        ("prompt", [-1, 5]),
        ("prompt", [1] * 50),
        ("max_tokens", 49),
        ("max_tokens", -1),
        ("output", [1] * 48),
        ("output", [100]),
        ("priority", 2**63),
        ("seed", 2**64),
        ("temperature", math.nan),
        ("temperature", 1e39),
        ("top_k", 2**70),
        ("top_p", 1.01),
        ("min_p", -0.1),
        ("repetition_penalty", 1e-60),
        ("frequency_penalty", math.inf),
        ("min_tokens", 49),
        ("logprobs", 101),
        ("prompt_logprobs", -1),
        ("logit_bias", {100: 1.0}),
        ("logit_bias", {1: math.nan}),
        ("allowed_token_ids", []),
        ("allowed_token_ids", [2**40]),
        ("stop_token_ids", [-1]),
        ("bad_words", [[]]),
        ("bad_words", [[1, 100]]),
    ],
)
def test_a_value_out_of_range_is_refused_by_its_field(field, value):
    changes = {field: value}
    if field in Sampling.__struct_fields__:
        changes = {"sampling": Sampling(**changes)}
    with pytest.raises(InvalidRequest) as refusal:
        check_request(replace(REQUEST, **changes), MODEL)
    assert refusal.value.field == field
