"""`<tool_call><function=name><parameter=key>value</parameter></function></tool_call>`.

Values are bare text without escapes. So a tag in a value ends it only if the rest of the reply
agrees, and the tool's schema decides whether `5` is a number or a string.
"""

import re
from collections.abc import Callable, Hashable

from tokenmill_frontend.chat.parsers.calls import CallFormat, CallRules, close_tag
from tokenmill_frontend.chat.parsers.json_calls import call_sequence, stream_call
from tokenmill_frontend.chat.parsers.parameters import Parameters, typed
from tokenmill_frontend.chat.parsers.reply import Reply
from tokenmill_frontend.chat.parsers.scanner import Parse, Scanner, Sink, ignore
from tokenmill_frontend.chat.parsers.strings import escaped, quoted
from tokenmill_frontend.chat.parsers.tools import Tools, is_name
from tokenmill_frontend.constraints.lark import quote

_OPEN, _CLOSE = "<tool_call>", "</tool_call>"
_FUNCTION, _END_FUNCTION = "<function=", "</function>"
_PARAMETER, _END_PARAMETER = "<parameter=", "</parameter>"

_AFTER_VALUE = (_PARAMETER, _END_FUNCTION, _CLOSE)
# One line break on each side of a value belongs to the tags.
_VALUE_ENDS = tuple(line + tag for tag in (_END_PARAMETER, *_AFTER_VALUE) for line in ("\n", ""))
_NAME = re.compile(r"[^<>\n]*")


def _read(text: Scanner, reply: Reply, tools: Tools) -> Parse[None]:
    before = reply.calls
    # Models also forget the outer tag. Then only an offered name makes it a call.
    wrapped = yield from text.accept(_OPEN)
    while (name := (yield from _tag(text, _FUNCTION))) and (wrapped or name in tools):
        yield from text.space()
        if (yield from text.sees("{")):
            yield from stream_call(text, reply, name)
        elif (yield from _sees_next_part(text)) and (wrapped or (yield from text.peek())):
            yield from _call(text, reply, name, Parameters(tools.get(name, {})))
        else:
            break
        yield from close_tag(text, _END_FUNCTION)
    if wrapped and name == "" and reply.calls == before:  # Some fall back on Hermes's JSON.
        yield from call_sequence(text, reply)
    if reply.calls > before:
        yield from close_tag(text, _CLOSE)


def _tag(text: Scanner, opener: str) -> Parse[str | None]:
    """Read a tag and return its name: "" if no such tag comes next, and None if it is broken."""
    if not (yield from text.expect(opener)):
        return ""
    name = (yield from text.run(_NAME)).strip(" \t\r\"'")
    return name if (yield from text.accept(">")) and is_name(name) else None


def _call(text: Scanner, reply: Reply, name: str, parameters: Parameters) -> Parse[None]:
    reply.call(name)
    reply.arguments("{")
    separator, whole = "", True
    text.drop()
    while whole and (key := (yield from _tag(text, _PARAMETER))):
        text.drop()
        reply.arguments(f"{separator}{quoted(key)}: ")
        separator = ", "
        whole = yield from _value(text, reply, parameters, key)
    closed = whole and key == "" and bool((yield from text.sees_any((_END_FUNCTION, _CLOSE))))
    cut = text.cut if text.ran_out and not closed else None
    if cut != "length":
        reply.arguments("}")
    if cut or not whole or key is None or not (yield from _sees_next_part(text)):
        reply.mark_cut_off()


def _value(text: Scanner, reply: Reply, parameters: Parameters, key: str) -> Parse[bool]:
    """Write one value as JSON, and say whether it was whole."""
    kinds = parameters.kinds(key)
    pieces: list[str] = []

    def add(piece: str) -> None:
        pieces.append(piece)
        if kinds == {"string"}:
            reply.arguments(escaped(piece))

    reply.arguments('"' if kinds == {"string"} else "")
    whole = yield from _raw_value(text, add, lambda other: parameters.may_follow(key, other))
    raw = parameters.written[key] = "".join(pieces)
    if whole or text.cut != "length":
        reply.arguments('"' if kinds == {"string"} else typed(raw, kinds))
    elif kinds != {"string"}:
        reply.arguments(raw)
    return whole


def _raw_value(text: Scanner, sink: Sink, may_follow: Callable[[str], bool]) -> Parse[bool]:
    may_be_empty = bool((yield from text.sees_any(_VALUE_ENDS)))
    if not may_be_empty:
        yield from text.accept("\n")
        text.drop()
    quotes_tags = False
    while end := (yield from text.until(_VALUE_ENDS, sink)):
        goes_on, source = yield from text.look(_value_goes_on(text, end, quotes_tags, may_follow))
        if not goes_on:
            if end.endswith(_END_PARAMETER):
                yield from text.discard(_END_PARAMETER)
            return True
        yield from text.discard(source.lstrip())
        sink(source.removeprefix("\n") if may_be_empty and not quotes_tags else source)
        quotes_tags = True
    yield from text.rest(ignore)
    return False


def _value_goes_on(
    text: Scanner, end: str, quotes_tags: bool, may_follow: Callable[[str], bool]
) -> Parse[bool]:
    """Say whether the tag that comes next is part of the value. If so, read past it."""
    tag, starts_line = end.lstrip(), end.startswith("\n")
    regular, _ = yield from text.look(_is_regular_end(text))
    if tag == _END_PARAMETER:
        if regular and not quotes_tags:
            return False
        may_end, _ = yield from text.look(_closes_value(text))
    elif tag == _PARAMETER:  # Models forget the end of a parameter.
        key, _ = yield from text.look(_tag(text, _PARAMETER))
        may_end = starts_line and bool(key and may_follow(key))
    else:
        may_end = starts_line or regular
    if not may_end:
        return (yield from text.accept(end))
    found, source = yield from text.look(_spare_end(text, end))
    if found:
        return (yield from text.accept(source))
    # The value's own end may be what was cut off.
    doubtful = not regular and (quotes_tags or tag != _END_PARAMETER)
    return doubtful and text.cut is not None and (yield from text.accept(end))


def _is_regular_end(text: Scanner) -> Parse[bool]:
    """Say whether only closing tags stand before the next parameter, the next call or the end."""
    yield from text.expect(_END_PARAMETER)
    if (yield from text.expect(_PARAMETER)):
        return True
    closed = (yield from text.expect(_END_FUNCTION)) | (yield from text.expect(_CLOSE))
    yield from text.space()
    return (closed and bool((yield from text.sees_any((_OPEN, _FUNCTION))))) or text.ran_out


def _spare_end(text: Scanner, first: str) -> Parse[bool]:
    """Read up to a later end of a parameter that has no start, and so ends the value at hand.

    A search that fails notes, for each tag that it passed, how many open parameters the rest of the
    reply closes. That keeps the time linear for a model that leaves every value unclosed.
    """
    yield from text.accept(first)
    opened = first.endswith(_PARAMETER)
    depth, after_tag, in_first_call = int(opened), first.endswith(_END_PARAMETER), True
    passed: list[tuple[Hashable, int]] = []
    while True:
        state = text.position, opened, after_tag, in_first_call
        if (closes := text.dead_ends.get(state)) is not None and closes <= depth:
            break
        passed.append((state, depth))
        # Anywhere but straight after a tag, a start is only mentioned.
        if after_tag and (yield from text.look(text.expect(_PARAMETER)))[0]:
            depth, opened = depth + 1, True
        tag = yield from text.until((_FUNCTION, f"\n{_END_PARAMETER}", _END_PARAMETER), ignore)
        if not tag:
            closes = 0
            break
        if tag == _FUNCTION:
            after_tag, in_first_call = bool((yield from _tag(text, _FUNCTION))), False
            continue
        after_tag, _ = yield from text.look(_closes_value(text))
        if after_tag and not depth:
            return True
        # Prose may follow a parameter that is quoted without a call around it.
        if after_tag or (opened and in_first_call and tag.startswith("\n")):
            depth, opened = depth - 1, False
        yield from text.accept(tag)
    lowest = depth - closes
    for place, depth in reversed(passed):
        lowest = min(lowest, depth)
        text.dead_ends[place] = depth - lowest
    return False


def _closes_value(text: Scanner) -> Parse[bool]:
    """Followed by anything but a tag, `</parameter>` is only mentioned."""
    yield from text.expect(_END_PARAMETER)
    return (yield from _sees_next_part(text))


def _sees_next_part(text: Scanner) -> Parse[bool]:
    yield from text.space()
    return bool((yield from text.sees_any((*_AFTER_VALUE, _OPEN, _FUNCTION)))) or text.ran_out


def _grammar(tools: Tools, rules: CallRules) -> str:
    opener, closer = rules.marker(_OPEN), rules.marker(_CLOSE)
    more = rules.more(r"/\n/? call")
    return rf"""
start: call {more}
call: {opener} /\n/? NAME /\n/? parameter* "{_END_FUNCTION}" /\n/? {closer}
NAME: {" | ".join(quote(f"{_FUNCTION}{name}>") for name in tools)}
parameter: /{_PARAMETER}[\w$@.-]{{1,100}}>/ value /\n/?
value[lazy]: /(?s:.*)/ "{_END_PARAMETER}"
"""


FORMAT = CallFormat(_read, _grammar, markers=(_OPEN, _CLOSE), unmarked=(_FUNCTION,))
