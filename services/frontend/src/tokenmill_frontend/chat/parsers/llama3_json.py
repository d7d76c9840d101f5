"""`{"name": ..., "parameters": {...}}`, perhaps after `<|python_tag|>`: Llama 3.1 to 3.3."""

from tokenmill_frontend.chat.parsers.calls import CallFormat, CallRules
from tokenmill_frontend.chat.parsers.json_calls import call_rule, call_sequence, offered_name
from tokenmill_frontend.chat.parsers.reply import Reply
from tokenmill_frontend.chat.parsers.scanner import Parse, Scanner
from tokenmill_frontend.chat.parsers.tools import Tools

_TAG = "<|python_tag|>"


def _read(text: Scanner, reply: Reply, tools: Tools) -> Parse[None]:
    yield from text.accept(_TAG)
    # Only an offered name tells a call from an answer in JSON.
    yield from call_sequence(text, reply, tools)


def _head(text: Scanner, tools: Tools) -> Parse[bool]:
    for literal in ("{", '"name"', ":", None, ",", '"parameters"', ":", "{"):
        if not (yield from text.expect(literal) if literal else offered_name(text, tools)):
            return False
    return True


def _grammar(tools: Tools, rules: CallRules) -> str:
    more = rules.more("/; ?/ call")
    return f"""
start: {rules.marker(_TAG)}? call {more}
call: {call_rule(tools, "parameters")}
"""


FORMAT = CallFormat(_read, _grammar, markers=(_TAG,), unmarked=("{", "["), unmarked_head=_head)
