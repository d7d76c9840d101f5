"""`[get_weather(city="Oslo"), get_time()]`: Llama 3.2, Llama 4 and ToolACE."""

import json

from tokenmill_frontend.chat.parsers.calls import CallFormat, CallRules
from tokenmill_frontend.chat.parsers.loose_json import LooseJson
from tokenmill_frontend.chat.parsers.reply import Reply
from tokenmill_frontend.chat.parsers.scanner import Parse, Scanner
from tokenmill_frontend.chat.parsers.strings import encodable
from tokenmill_frontend.chat.parsers.tools import Tools
from tokenmill_frontend.constraints.lark import quote

# Some families wrap the list in tokens, which reach the parser unless they are skipped as special.
_STARTS = ("<|python_start|>", "<|python_tag|>", "<|tool_call_start|>")
_ENDS = ("<|python_end|>", "<|tool_call_end|>")

_VALUES = r"""
value: STRING | NUMBER | CONSTANT | "[" (value (COMMA value)*)? "]" | "{" (item (COMMA item)*)? "}"
item: STRING /: ?/ value
STRING: /"([^"\\\x00-\x1f]|\\[^\x00-\x1f])*"/ | /'([^'\\\x00-\x1f]|\\[^\x00-\x1f])*'/
NUMBER: /-?(0|[1-9][0-9]{0,30})(\.[0-9]{1,30})?([eE][+-]?[0-9]{1,2})?/
CONSTANT: "True" | "False" | "None" | "true" | "false" | "null"
COMMA: /, ?/
"""


def _read(text: Scanner, reply: Reply, tools: Tools) -> Parse[None]:
    yield from text.choose(_STARTS)
    if not (yield from text.expect("[")):
        return
    while (yield from _call(text, reply, tools)):
        yield from text.discard(",")
        if (yield from text.discard("]")):
            yield from text.choose(_ENDS)
            text.drop()
            return


def _call(text: Scanner, reply: Reply, tools: Tools) -> Parse[bool]:
    if not (name := (yield from _name(text, tools))):
        return False
    # Nothing streams: an expression in the last argument would make all of it text.
    reader = LooseJson(text, python=True)
    yield from reader.keywords()
    if reader.repaired:
        return False
    arguments = reader.json
    if reader.whole or text.cut != "length":
        try:
            value = json.loads(arguments, object_pairs_hook=_without_repeats)
            arguments = encodable(json.dumps(value, ensure_ascii=False, allow_nan=False))
        except (ValueError, RecursionError):
            return False
    text.drop()
    reply.call(name)
    reply.arguments(arguments)
    if not reader.whole:
        reply.mark_cut_off()
    return True


def _name(text: Scanner, tools: Tools) -> Parse[str]:
    """Read a name and its parenthesis. Only an offered one tells a call from a list in prose."""
    yield from text.space()
    return (yield from text.choose(f"{name}(" for name in tools))[:-1]


def _without_repeats(pairs: list[tuple[str, object]]) -> dict[str, object]:
    members = dict(pairs)
    if any(members[key] != value for key, value in pairs):
        raise ValueError("a key has two values")
    return members


def _head(text: Scanner, tools: Tools) -> Parse[bool]:
    return (yield from text.accept("[")) and bool((yield from _name(text, tools)))


def _grammar(tools: Tools, rules: CallRules) -> str:
    more = rules.more("COMMA call")
    return rf"""
start: "[" call {more} "]"
call: NAME (argument (COMMA argument)*)? ")"
NAME: {" | ".join(quote(f"{name}(") for name in tools)}
argument: /[\w$@.-]{{1,100}}=/ value
{_VALUES}"""


FORMAT = CallFormat(_read, _grammar, unmarked=("[", *_STARTS), unmarked_head=_head)
