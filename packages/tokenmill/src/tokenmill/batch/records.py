"""The records of a batch's output, in OpenAI's shape."""

from dataclasses import dataclass

import msgspec

from tokenmill.batch.input import Line
from tokenmill_frontend import error_reply

_ID_PREFIX = "batch_req_"
_RECORD_START = f'{{"id":"{_ID_PREFIX}'.encode()


class Failure(msgspec.Struct):
    code: str
    message: str
    param: str | None
    line: int


@dataclass(frozen=True)
class Record:
    json: bytes
    """The whole line, with its line end."""
    key: str
    status: int
    error: Failure | None
    model_name: str | None = None
    """The reply's `model`. Only a record that was read from a file has it."""


class _Body(msgspec.Struct):
    model: str | None = None


class _Response(msgspec.Struct):
    status_code: int
    body: _Body


class _Stored(msgspec.Struct):
    id: str
    response: _Response
    error: Failure | None


def answer_record(key: str, custom_id: str | None, reply: object) -> Record:
    return _record(key, custom_id, 200, reply, None)


def error_record(key: str, custom_id: str | None, line: Line, cause: Exception) -> Record:
    """It sets both the status, which scripts for OpenAI read, and `error`, as vLLM does."""
    reply = error_reply(cause)
    detail = reply.error
    failure = Failure(detail.type, detail.message, detail.param, line.number)
    return _record(key, custom_id, detail.code, reply, failure)


def read_record(json: bytes) -> Record | None:
    """Return None unless the line is a whole record."""
    try:
        stored = msgspec.json.decode(json, type=_Stored)
    except ValueError:
        return None
    if not json.endswith(b"\n") or not stored.id.startswith(_ID_PREFIX):
        return None
    key, response = stored.id.removeprefix(_ID_PREFIX), stored.response
    return Record(json, key, response.status_code, stored.error, response.body.model)


def begins_a_record(start: bytes) -> bool:
    return _RECORD_START.startswith(start[: len(_RECORD_START)])


def key_in(start: bytes) -> str | None:
    """Return the key of a truncated record, or None if the key itself is truncated."""
    key, quote, _ = start[len(_RECORD_START) :].partition(b'"')
    return key.decode(errors="replace") if quote else None


def _record(
    key: str, custom_id: str | None, status: int, body: object, error: Failure | None
) -> Record:
    response = {"status_code": status, "request_id": key, "body": body}
    fields = {"id": _ID_PREFIX + key, "custom_id": custom_id, "response": response, "error": error}
    json = _escape_line_breaks(msgspec.json.encode(fields)) + b"\n"
    return Record(json, key, status, error)


def _escape_line_breaks(json: bytes) -> bytes:
    """JSON allows these three as they are, but readers such as `str.splitlines` cut at them."""
    for character in "\x85\u2028\u2029":
        json = json.replace(character.encode(), b"\\u%04x" % ord(character))
    return json
