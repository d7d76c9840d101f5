"""Services are released apart, so today's code must read every version that it claims to speak."""

import typing

import msgspec
import pytest

from tests.support.protocol_fixtures import DIRECTIONS, fixture_file, named, read_fixtures
from tests.support.tools import run_tool
from tokenmill_protocol import greetings, messages

VERSIONS = range(messages.MIN_VERSION, messages.MAX_VERSION + 1)
RETIRED = range(1, messages.MIN_VERSION)


def assert_kept(old, new, where):
    """`new` may have more fields, after the old ones."""
    if isinstance(old, dict):
        assert list(new)[: len(old)] == list(old), f"A field of {where} was moved or renamed."
        for name in old:
            assert_kept(old[name], new[name], f"{where}.{name}")
    elif isinstance(old, list):
        for before, now in zip(old, new, strict=True):
            assert_kept(before, now, where)
    else:
        assert (type(new), new) == (type(old), old), f"{where} reads differently."


def assert_readable(fixture, kind):
    message = msgspec.msgpack.decode(bytes.fromhex(fixture["encoded"]), type=kind)
    assert type(message).__name__ == fixture["type"]
    assert_kept(fixture["fields"], named(message), fixture["type"])


@pytest.mark.parametrize("version", VERSIONS)
def test_every_recorded_message_reads_as_it_was_written(version):
    fixtures = read_fixtures(fixture_file(version))
    assert fixtures
    for fixture in fixtures:
        assert_readable(fixture, getattr(messages, fixture["direction"]))


def recorded(version, kind):
    return [each for each in read_fixtures(fixture_file(version)) if each["type"] == kind.__name__]


@pytest.mark.parametrize("version", RETIRED)
@pytest.mark.parametrize("kind", [messages.Hello, messages.Welcome, messages.WorkerReady])
def test_the_greeting_of_a_retired_version_still_gives_its_versions(version, kind):
    fixtures = recorded(version, kind)
    assert fixtures
    for fixture in fixtures:
        frames = [bytes.fromhex(fixture["encoded"])]
        assert named(greetings.other_versions(frames, kind)) == fixture["fields"]["versions"]
        assert greetings.other_versions(frames, messages.Tokens) is None
        if kind is messages.Hello:  # An engine reads it whole.
            hello = msgspec.msgpack.decode(frames[0], type=messages.ToEngine)
            assert list(named(hello).values()) == list(fixture["fields"].values())


@pytest.mark.parametrize("version", range(1, messages.MAX_VERSION + 1))
def test_the_welcome_for_any_version_is_a_start_of_each_versions_own(version):
    today = bytes.fromhex(recorded(messages.MAX_VERSION, messages.Welcome)[0]["encoded"])
    welcome = msgspec.msgpack.decode(today, type=messages.Welcome)
    *head, model = msgspec.msgpack.decode(greetings.encode_for_any_version(welcome))
    theirs = msgspec.msgpack.decode(
        bytes.fromhex(recorded(version, messages.Welcome)[0]["encoded"])
    )
    assert [*head, model] == [*theirs[:3], theirs[3][:12]]


def test_every_message_and_field_has_a_fixture():
    done = run_tool("release.protocol_fixtures", "--check")
    assert done.returncode == 0, done.stderr


def test_every_tagged_message_travels_in_a_recorded_direction():
    structs = [kind for kind in vars(messages).values() if hasattr(kind, "__struct_config__")]
    tagged = {kind for kind in structs if kind.__struct_config__.tag is not None}
    recorded = {kind for name in DIRECTIONS for kind in typing.get_args(getattr(messages, name))}
    assert tagged == recorded


def notice_with(*fields, tag=10):
    return msgspec.defstruct("Notice", fields, array_like=True, tag=tag)


NOTICE = next(each for each in read_fixtures(fixture_file(1)) if each["type"] == "Notice")
KEY, VALUE = ("key", str), ("value", bytes)


def test_a_field_appended_with_a_default_is_no_break():
    assert_readable(NOTICE, notice_with(KEY, VALUE, ("more", int, 0)))


@pytest.mark.parametrize(
    "changed",
    [
        pytest.param(notice_with(("value", str), ("key", bytes)), id="moved"),
        pytest.param(notice_with(KEY), id="removed"),
        pytest.param(notice_with(("key", int), VALUE), id="retyped"),
        pytest.param(notice_with(KEY, VALUE, ("more", int)), id="appended with no default"),
        pytest.param(notice_with(KEY, VALUE, tag=11), id="retagged"),
    ],
)
def test_a_break_is_noticed(changed):
    with pytest.raises((AssertionError, msgspec.ValidationError)):
        assert_readable(NOTICE, changed)
