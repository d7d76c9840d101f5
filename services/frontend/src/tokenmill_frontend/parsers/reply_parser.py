"""Runs the parsers of one choice's reply over its text."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from tokenmill_frontend.grammar import Thinking
from tokenmill_frontend.parsers import reasoning
from tokenmill_frontend.parsers.events import Content, Event
from tokenmill_frontend.parsers.reply import Reply
from tokenmill_frontend.parsers.scanner import Parse, Scanner
from tokenmill_frontend.parsers.tools import Tools


@dataclass(frozen=True)
class ToolFormat:
    parse: Callable[[Scanner, Reply, Tools], Parse[None]]
    markers: tuple[str, ...] = ()
    """Its syntax that a tokenizer may hold as special tokens. The first opens a call."""


class ReplyParser(Protocol):
    def feed(self, text: str) -> list[Event]:
        """Take the next piece of the reply. No event has empty text."""

    def finish(self, *, cut_by_length: bool = False) -> list[Event]:
        """End the reply, and release what was held back."""

    @property
    def cut_off(self) -> bool:
        """After `finish`: whether a call was left unfinished, which rules out "tool_calls"."""


class PlainParser:
    cut_off = False

    def feed(self, text: str) -> list[Event]:
        return [Content(text)] if text else []

    def finish(self, *, cut_by_length: bool = False) -> list[Event]:
        return []


class FormatParser:
    def __init__(
        self, thinking: Thinking | None, calls: ToolFormat | None, tools: Tools, parallel: bool
    ) -> None:
        self._text = Scanner()
        self._reply = Reply(parallel)
        self._steps = _parse(self._text, self._reply, thinking, calls, tools)

    @property
    def cut_off(self) -> bool:
        return self._reply.cut_off

    def feed(self, text: str) -> list[Event]:
        self._text.append(text)
        return self._run()

    def finish(self, *, cut_by_length: bool = False) -> list[Event]:
        self._text.end(cut_by_length)
        return self._run()

    def _run(self) -> list[Event]:
        next(self._steps, None)
        return self._reply.drain()


def _parse(
    text: Scanner, reply: Reply, thinking: Thinking | None, calls: ToolFormat | None, tools: Tools
) -> Parse[None]:
    if thinking is not None:
        call_opener = calls.markers[0] if calls and calls.markers else None
        yield from reasoning.parse(text, reply, thinking, call_opener)
    if calls is None:
        yield from text.rest(reply.verbatim)
    else:
        yield from calls.parse(text, reply, tools)
        reply.end()
