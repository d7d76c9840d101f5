"""`<think>...</think>` before the answer: DeepSeek-R1, QwQ and Qwen3."""

import re

from tokenmill_frontend.chat.events import Event, Text
from tokenmill_frontend.chat.parsers.calls import CallFormat, calls_in_thought
from tokenmill_frontend.chat.parsers.reply import Reply
from tokenmill_frontend.chat.parsers.scanner import Cut, Parse, Scanner, ignore
from tokenmill_frontend.chat.parsers.tools import Tools
from tokenmill_frontend.constraints.compiler import Thinking

MARKERS = _OPEN, _CLOSE = "<think>", "</think>"

_GAP = "\n\n"
# R1 thinks whether or not it writes the opener. Qwen3 may answer at once.
_ALWAYS_THINKS = {"deepseek_r1": True, "qwen3": False}
_HEADER_ENDS = (">", "]", "assistant", "assistant:")
# After words of the answer, the opener is only a mention.
_OPENS_THOUGHT = re.compile(
    rf"(^|{'|'.join(map(re.escape, _HEADER_ENDS))}) *{_OPEN}", re.IGNORECASE | re.MULTILINE
)


def thinking_after(prompt: str, continued: str, parser: str) -> Thinking | None:
    """Return how the reply to this prompt marks its thought, or None if it has no thought.

    `continued` is the turn that is left open, with the template's markup before it.
    """
    if continued:
        # A template may put an empty thought before the message's own.
        if _OPENS_THOUGHT.search(answer_so_far(continued)):
            return Thinking(_OPEN, _CLOSE, _GAP, begun=True)
        may_be_empty = _CLOSE not in continued and continued.rstrip().lower().endswith(_HEADER_ENDS)
        return Thinking(_OPEN, _CLOSE, _GAP, begun=False) if may_be_empty else None
    ending = prompt.rstrip()
    if ending.endswith(_CLOSE):
        return None
    return Thinking(_OPEN, _CLOSE, _GAP, begun=_ALWAYS_THINKS[parser] or ending.endswith(_OPEN))


def answer_so_far(continued: str) -> str:
    """Return the part of a continued turn that follows its thought."""
    return continued.rpartition(_CLOSE)[2]


def parse(
    text: Scanner, reply: Reply, thinking: Thinking, call_format: CallFormat | None, tools: Tools
) -> Parse[None]:
    """Read the thought, if there is one, and leave the answer."""
    if not (yield from text.discard(thinking.opener)) and not thinking.begun:
        if text.ran_out and text.cut == "length" and (yield from text.peek()):
            yield from text.rest(ignore)
        return
    calls = _ThoughtCalls(reply, call_format, tools) if call_format else None
    think = calls.feed if calls else reply.reasoning
    if closed := (yield from text.until((thinking.closer,), think)):
        yield from text.accept(thinking.closer)
        for character in thinking.gap:
            yield from text.accept(character)
        text.drop()
    else:
        yield from text.rest(think)
    if calls is None:
        return
    # Some models call from inside the thought, whether or not they then close it. If an answer
    # follows, or may have been cut off, the model was only thinking about the call.
    ends_in_call = calls.finish(None if closed else text.cut)
    if calls.has_calls:
        silent, _ = yield from text.look(_only_space_follows(text))
        if silent and (not text.cut or (ends_in_call and not closed)):
            calls.make_calls()
            return
    calls.keep_as_reasoning()


def _only_space_follows(text: Scanner) -> Parse[bool]:
    yield from text.space()
    return not (yield from text.peek())


class _ThoughtCalls:
    """Looks for calls inside a thought.

    From the first call on, the thought is held back until it is known whether the model meant to
    make the calls or was only thinking about them.
    """

    def __init__(self, reply: Reply, call_format: CallFormat, tools: Tools) -> None:
        self._reply = reply
        self._text = Scanner()
        self._found = Reply(parallel_calls=True)
        self._steps = calls_in_thought(self._text, self._found, call_format, tools)
        self._thought: list[str] = []
        self._sent = 0
        self._waiting: list[Event] = []

    @property
    def has_calls(self) -> bool:
        return bool(self._waiting)

    def feed(self, piece: str) -> None:
        self._thought.append(piece)
        self._text.append(piece)
        self._run()

    def finish(self, cut: Cut) -> bool:
        """End the thought, and say whether its last part is a call."""
        self._text.end(cut)
        self._run()
        return self.has_calls and not isinstance(self._waiting[-1], Text)

    def make_calls(self) -> None:
        self._reply.replay(self._waiting)
        if self._found.cut_off:
            self._reply.mark_cut_off()

    def keep_as_reasoning(self) -> None:
        self._reply.reasoning("".join(self._thought)[self._sent :])

    def _run(self) -> None:
        next(self._steps, None)
        for event in self._found.drain():
            if isinstance(event, Text) and not self._waiting:
                self._reply.reasoning(event.text)
                self._sent += len(event.text)
            else:
                self._waiting.append(event)
