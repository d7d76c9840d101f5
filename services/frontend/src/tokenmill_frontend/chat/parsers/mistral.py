"""`[TOOL_CALLS][{"name": ..., "arguments": {...}}]` or the newer `[TOOL_CALLS]name[ARGS]{...}`."""

import re

from tokenmill_frontend.chat.parsers.calls import CallFormat, CallRules
from tokenmill_frontend.chat.parsers.json_calls import (
    call_rule,
    call_sequence,
    stream_call,
    whole_call,
)
from tokenmill_frontend.chat.parsers.reply import Reply
from tokenmill_frontend.chat.parsers.scanner import Parse, Scanner
from tokenmill_frontend.chat.parsers.tools import Tools, is_name
from tokenmill_frontend.constraints.json_schema import schema_rule
from tokenmill_frontend.constraints.lark import quote

_CALLS, _ID, _ARGS = "[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"
_WORD = re.compile(r"[^\s\[{]*")


def _read(text: Scanner, reply: Reply, tools: Tools) -> Parse[None]:
    while (yield from text.accept(_CALLS)):
        yield from text.space()
    if (yield from text.sees_any(("[", "{"))):
        yield from call_sequence(text, reply)
        return
    name = yield from text.run(_WORD)
    if (yield from text.accept(_ID)):
        yield from text.run(_WORD)
    has_arguments = yield from text.accept(_ARGS)
    yield from text.space()
    if is_name(name) and (yield from text.sees("{")):
        yield from stream_call(text, reply, name)
    elif is_name(name) and has_arguments:
        yield from whole_call(text, reply, name)


def _grammar(tools: Tools, rules: CallRules) -> str:
    calls, id, args = map(rules.marker, (_CALLS, _ID, _ARGS))
    more_objects = rules.more("/, ?/ object")
    more_named = rules.more("named")
    return f"""
start: {calls} " "? "[" object {more_objects} "]" | named {more_named}
object: {call_rule(tools, "arguments", id={"type": "string", "maxLength": 9})}
named: {calls} NAME ({id} /[a-zA-Z0-9]{{1,9}}/)? {args} arguments
NAME: {" | ".join(map(quote, tools))}
arguments: {schema_rule({"type": "object"}, "tools")}
"""


FORMAT = CallFormat(_read, _grammar, markers=(_CALLS, _ID, _ARGS))
