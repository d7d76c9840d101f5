"""Finds the calls in a reply, by the rules that all formats share.

A marker such as `<tool_call>` opens a call, unless prose quotes it as code. Without a marker, only
its position tells a call from an example. It is a call if it opens the reply. It is also a call if
it ends the reply and comes after a line break, a sentence or a colon, unless the words before it
announce an example.
"""

import functools
import re
from collections.abc import Callable
from dataclasses import dataclass

from tokenmill_frontend.chat.parsers.reply import Reply
from tokenmill_frontend.chat.parsers.scanner import Parse, Scanner, ignore
from tokenmill_frontend.chat.parsers.tools import Tools
from tokenmill_frontend.constraints.compiler import GrammarCompiler
from tokenmill_frontend.constraints.lark import quote

MAX_CALLS = 32
"""A small model may repeat a call for as long as a grammar lets it."""

_FENCE = re.compile(r"```\w*\s*")
_SPARE_BRACKETS = re.compile(r"[\s}\]]*")
_FIRST_CHARS = 32
# The last ends a tag, such as that of a thought which no parser has taken out.
_SENTENCE_ENDS = tuple(".!?:\N{IDEOGRAPHIC FULL STOP}\uff01\uff1f\uff1a>")
_LAST_CHARS = 200
_ANNOUNCES_EXAMPLE = re.compile(
    r"(\b(for (example|instance)|an example|such as|looks? like|like (this|so))\b[^.!?\n]*:"
    r"|(^|[.!?] )\W*examples?( call| usage)?\W*:|\be\.g\.)[\s*:,]*\Z",
    re.IGNORECASE | re.MULTILINE,
)


@dataclass(frozen=True)
class CallRules:
    """Writes the parts of a grammar for calls that depend on the model and the request."""

    compiler: GrammarCompiler
    several: bool

    def marker(self, marker: str) -> str:
        return self.compiler.special(marker) or quote(marker)

    def more(self, call: str) -> str:
        """Return Lark for the calls that may follow the first."""
        return f"({call}){{0,{MAX_CALLS - 1}}}" if self.several else ""


@dataclass(frozen=True)
class CallFormat:
    """How one family of models writes its calls."""

    read: Callable[[Scanner, Reply, Tools], Parse[None]]
    """Reads an opener and the calls after it. Text that turns out to be no call stays held."""
    grammar: Callable[[Tools, CallRules], str]
    """Returns Lark for calls with any arguments."""
    markers: tuple[str, ...] = ()
    """Strings that a tokenizer may have as special tokens. The first opens a call."""
    unmarked: tuple[str, ...] = ()
    """What may open a call without the marker."""
    unmarked_head: Callable[[Scanner, Tools], Parse[bool]] | None = None
    """Reads enough of an unmarked call, as `grammar` has it, to tell it from an answer."""

    @functools.cached_property
    def openers(self) -> tuple[str, ...]:
        return self.markers[:1] + self.unmarked


def calls_in_prose(
    text: Scanner, reply: Reply, call_format: CallFormat, tools: Tools, earlier: str
) -> Parse[None]:
    """Read an answer that may hold calls. `earlier` is its part that the prompt ends with."""
    prose = _Prose()
    prose.add(earlier)

    def content(piece: str) -> None:
        prose.add(piece)
        reply.content(piece)

    only_calls_remain = False
    while opener := (yield from text.until(call_format.openers, content)):
        marked = opener in call_format.markers
        if not (only_calls_remain or prose.is_empty or (marked and not prose.quotes_code)):
            if not (marked or prose.is_at_break):
                yield from text.accept(opener)
                continue
            trial = _only_calls_remain(text, call_format, tools, prose.is_fence)
            only_calls_remain, source = yield from text.look(trial)
            only_calls_remain = only_calls_remain and (marked or not prose.announces_example)
            if not only_calls_remain:
                yield from text.accept(source)
                continue
        yield from read_calls(text, reply, call_format, tools)
    yield from _end_reply(text, reply)


def calls_in_thought(
    text: Scanner, reply: Reply, call_format: CallFormat, tools: Tools
) -> Parse[None]:
    """Read every call, wherever it stands: what follows the thought says whether it is made."""
    while (yield from text.until(call_format.openers, reply.content)):
        yield from read_calls(text, reply, call_format, tools)
    yield from _end_reply(text, reply)


def calls_or_answer(
    text: Scanner, reply: Reply, call_format: CallFormat, tools: Tools
) -> Parse[None]:
    """Read a reply that a grammar holds to either calls or an answer, which may resemble one."""
    is_call, _ = yield from text.look(_begins_call(text, call_format, tools))
    if is_call:
        yield from calls_in_thought(text, reply, call_format, tools)
    else:
        yield from text.rest(reply.verbatim)


def read_calls(text: Scanner, reply: Reply, call_format: CallFormat, tools: Tools) -> Parse[None]:
    """Read the calls at an opener. Where the reply is cut off in their syntax, drop the syntax."""
    marked = yield from text.sees_any(call_format.markers[:1])
    text.ran_out = False
    yield from call_format.read(text, reply, tools)
    if text.ran_out and text.cut:
        reply.cut_off |= bool(marked) and text.holds_words()
        yield from text.rest(ignore)


def close_tag(text: Scanner, tag: str) -> Parse[None]:
    """Read the tag that ends a call, and any brackets too many before it."""
    if not text.holds_words():
        yield from text.run(_SPARE_BRACKETS)
        yield from text.discard(tag)


def _end_reply(text: Scanner, reply: Reply) -> Parse[None]:
    """End the reply. Any text that is left is the start of a marker."""
    if not (text.cut == "length" or (text.cut and reply.calls)):
        yield from text.rest(reply.content)
    reply.end()


def _only_calls_remain(
    text: Scanner, call_format: CallFormat, tools: Tools, fenced: bool
) -> Parse[bool]:
    found = Reply(parallel_calls=True)
    while (yield from text.sees_any(call_format.openers)):
        before = found.calls
        yield from call_format.read(text, found, tools)
        if text.ran_out and text.cut:
            return True
        if found.calls == before or text.holds_words():
            return False
        yield from text.space()
    if fenced and (yield from text.accept("```")):
        yield from text.space()
    return not (yield from text.peek()) or (text.ran_out and text.cut is not None)


def _begins_call(text: Scanner, call_format: CallFormat, tools: Tools) -> Parse[bool]:
    yield from text.space()
    if (yield from text.sees_any(call_format.markers[:1])):
        return True
    if call_format.unmarked_head and (yield from call_format.unmarked_head(text, tools)):
        return True
    return text.ran_out and text.cut == "length"


class _Prose:
    """What the content so far says about a call that comes next."""

    def __init__(self) -> None:
        self._first_chars = ""
        self._last_chars = ""
        self.is_at_break = True
        """Whether a line or a sentence starts here, or a colon ends the prose."""
        self._in_block = False
        self._backticks = 0
        """Counted per line, so that a stray backtick does not turn the rest into code."""

    def add(self, piece: str) -> None:
        if len(self._first_chars) < _FIRST_CHARS:
            self._first_chars = (self._first_chars + piece).lstrip()[:_FIRST_CHARS]
        self._last_chars = (self._last_chars + piece)[-_LAST_CHARS:]
        for later, line in enumerate(piece.split("\n")):
            if later:
                self._in_block ^= self._backticks >= 3 and self._backticks % 2 == 1
                self._backticks = 0
            self._backticks += line.count("`")
        if words := piece.rstrip():
            self.is_at_break = words.endswith(_SENTENCE_ENDS)
        self.is_at_break |= "\n" in piece[len(words) :]

    @property
    def announces_example(self) -> bool:
        return bool(_ANNOUNCES_EXAMPLE.search(self._last_chars))

    @property
    def is_empty(self) -> bool:
        return not self._first_chars

    @property
    def is_fence(self) -> bool:
        """Whether it only opens a block of code, as some models do around a real call."""
        return len(self._first_chars) < _FIRST_CHARS and bool(_FENCE.fullmatch(self._first_chars))

    @property
    def quotes_code(self) -> bool:
        return self._in_block != (self._backticks % 2 == 1)
