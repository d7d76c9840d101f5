"""`<think>...</think>` before the answer: DeepSeek-R1, QwQ and Qwen3."""

from tokenmill_frontend.grammar import Thinking
from tokenmill_frontend.parsers.reply import Reply
from tokenmill_frontend.parsers.scanner import Parse, Scanner

MARKERS = _OPEN, _CLOSE = "<think>", "</think>"

_GAP = "\n\n"
# R1 thinks whether or not it writes the opener. Qwen3 may answer at once.
_ALWAYS_THINKS = {"deepseek_r1": True, "qwen3": False}


def thinking_after(prompt: str, continued: str, parser: str) -> Thinking | None:
    """How the reply to this prompt thinks, or None if it starts in the answer.

    `continued` is the part of the reply's own turn that the prompt ends with.
    """
    if continued.strip():
        # Some templates open the thought in the turn's header.
        header = prompt[: -len(continued)].rstrip()
        turn = _OPEN + continued if header.endswith(_OPEN) else continued
        # A template may put an empty thought before the message's own. After words of the answer,
        # the opener is only a mention.
        thinks = turn.rpartition(_CLOSE)[2].lstrip().startswith(_OPEN)
        return Thinking(_OPEN, _CLOSE, _GAP, begun=True) if thinks else None
    ending = prompt.rstrip()
    if ending.endswith(_CLOSE):
        return None
    return Thinking(_OPEN, _CLOSE, _GAP, begun=_ALWAYS_THINKS[parser] or ending.endswith(_OPEN))


def parse(text: Scanner, reply: Reply, thinking: Thinking, call_opener: str | None) -> Parse[None]:
    """Read the thought, if there is one, and leave the answer."""
    if not (yield from text.discard(thinking.opener)) and not thinking.begun:
        return
    ends = (thinking.closer, call_opener) if call_opener else (thinking.closer,)
    if (yield from text.until(ends, reply.reasoning)) == call_opener:
        # Some models go on to a call without closing the thought. If they do close it, the call
        # was only a draft.
        pieces: list[str] = []
        if not (yield from text.until((thinking.closer,), pieces.append)):
            text.unread("".join(pieces))
            return
        reply.reasoning("".join(pieces))
    yield from text.accept(thinking.closer)
    for character in thinking.gap:
        yield from text.accept(character)
    text.drop()
