"""From a chat to the text of its prompt, with everything shown and only the template's tokens."""

from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property

from tokenmill_frontend.chat.templates.chat_tokenizer import ChatTokenizer
from tokenmill_frontend.chat.templates.control_tokens import ControlTokens, find_control_tokens
from tokenmill_frontend.chat.templates.escaping import Breaker, unescape
from tokenmill_frontend.chat.templates.messages import TemplateInput
from tokenmill_frontend.chat.templates.rewrite_search import Fitter
from tokenmill_frontend.chat.templates.rewrites import describe_tools
from tokenmill_frontend.chat.templates.template import ChatTemplate
from tokenmill_frontend.text.tokenizer import Tokenizer
from tokenmill_protocol.validation import InvalidRequest


@dataclass(frozen=True, slots=True)
class RenderedChat:
    text: str
    """With breaks, for `ChatRenderer.tokenizer`."""
    described_tools: bool
    continued: str | None


class ChatRenderer:
    """What it learns of the template, it learns at the first chat. It may be shared by threads."""

    def __init__(
        self, tokenizer: Tokenizer, template: ChatTemplate, eos_ids: Collection[int]
    ) -> None:
        self._tokenizer = tokenizer
        self._eos_ids = eos_ids
        self._template = template
        self._fitter = Fitter(template)

    @cached_property
    def tokenizer(self) -> ChatTokenizer:
        return ChatTokenizer(self._tokenizer, self._controls.all)

    def render(self, chat: TemplateInput) -> RenderedChat:
        try:
            return self._render(chat)
        except RecursionError:
            raise InvalidRequest(
                "messages", "A tool or a call's arguments are nested too deeply. Flatten them."
            ) from None
        except InvalidRequest as refusal:  # A template's message may quote the chat.
            raise InvalidRequest(refusal.field, unescape(str(refusal))) from None

    def _render(self, chat: TemplateInput) -> RenderedChat:
        every, between_turns = self._controls
        breaker = Breaker(every, between_turns, everywhere=False)
        broken = breaker.chat(chat)
        fit = self._fitter.fit(broken)
        text = self._fitter.render(broken, fit)
        tokens = Counter(every.find(text))
        if breaker.saw_risky_key or tokens - Counter(every.find(fit.rendered_outline)):
            # Extra tokens are most likely the assistant's markup. But a template can also make one
            # by joining two texts, by cutting a word out of one, or by writing a key as a tag.
            careful = Breaker(every, between_turns, everywhere=True).chat(chat)
            guarded = text if careful == broken else self._fitter.render(careful, fit)
            # Needless breaks could change the prompt, as where the template sorts the keys.
            if tokens - Counter(every.find(guarded)):
                text = guarded
        continued = None
        if chat.continued:
            continued = unescape(fit.outline.last_turn(fit.rendered_outline))
        return RenderedChat(text, describe_tools in fit.rewrites, continued)

    @cached_property
    def _controls(self) -> ControlTokens:
        probes = self._fitter.probes
        source = "\n".join(self._template.sources.values())
        return find_control_tokens(
            self._tokenizer, self._eos_ids, source, probes(False), probes(True)
        )
