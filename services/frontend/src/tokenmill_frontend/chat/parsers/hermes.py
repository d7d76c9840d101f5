"""`<tool_call>{"name": ..., "arguments": {...}}</tool_call>`: Hermes, Qwen2.5 and Qwen3."""

from tokenmill_frontend.chat.parsers.calls import CallFormat, CallRules, close_tag
from tokenmill_frontend.chat.parsers.json_calls import call_rule, call_sequence
from tokenmill_frontend.chat.parsers.reply import Reply
from tokenmill_frontend.chat.parsers.scanner import Parse, Scanner
from tokenmill_frontend.chat.parsers.tools import Tools

_OPEN, _CLOSE = "<tool_call>", "</tool_call>"


def _read(text: Scanner, reply: Reply, tools: Tools) -> Parse[None]:
    before = reply.calls
    yield from text.accept(_OPEN)
    yield from call_sequence(text, reply)
    if reply.calls > before:
        yield from close_tag(text, _CLOSE)


def _grammar(tools: Tools, rules: CallRules) -> str:
    more = rules.more(r"/\n/? call")
    return rf"""
start: call {more}
call: {rules.marker(_OPEN)} /\s/? object /\s/? {rules.marker(_CLOSE)}
object: {call_rule(tools, "arguments")}
"""


FORMAT = CallFormat(_read, _grammar, markers=(_OPEN, _CLOSE))
