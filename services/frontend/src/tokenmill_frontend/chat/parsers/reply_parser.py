"""Runs the parsers of one choice's reply over its text."""

from collections.abc import Callable
from typing import Protocol

from tokenmill_frontend.chat.events import Event, Text
from tokenmill_frontend.chat.parsers.reply import Reply
from tokenmill_frontend.chat.parsers.scanner import Cut, Parse, Scanner

Stage = Callable[[Scanner, Reply], Parse[None]]
"""Reads one part of a reply: its thought, or its answer."""


class ReplyParser(Protocol):
    calls: int
    """How many calls it has found so far."""

    def feed(self, text: str) -> list[Event]:
        """Take the next piece of the reply. No event has empty text."""

    def finish(self, cut: Cut = None) -> list[Event]:
        """End the reply, and release what was held back.

        Unless it was cut by length, the arguments of every call are now a JSON object.
        """

    @property
    def cut_off(self) -> bool:
        """After `finish`: whether a part of a call may be missing, which rules out "tool_calls"."""


class PlainParser:
    cut_off = False

    def __init__(self) -> None:
        self.calls = 0

    def feed(self, text: str) -> list[Event]:
        return [Text(text)] if text else []

    def finish(self, cut: Cut = None) -> list[Event]:
        return []


class FormatParser:
    def __init__(self, thought: Stage | None, answer: Stage, parallel: bool) -> None:
        self.calls = 0
        self._text = Scanner()
        self._reply = Reply(parallel)
        self._steps = _parse(self._text, self._reply, thought, answer)

    @property
    def cut_off(self) -> bool:
        return self._reply.cut_off

    def feed(self, text: str) -> list[Event]:
        self._text.append(text)
        return self._run()

    def finish(self, cut: Cut = None) -> list[Event]:
        self._text.end(cut)
        return self._run()

    def _run(self) -> list[Event]:
        next(self._steps, None)
        self.calls = self._reply.calls
        return self._reply.drain()


def plain_answer(text: Scanner, reply: Reply) -> Parse[None]:
    yield from text.rest(reply.verbatim)


def _parse(text: Scanner, reply: Reply, thought: Stage | None, answer: Stage) -> Parse[None]:
    if thought is not None:
        yield from thought(text, reply)
    yield from answer(text, reply)
