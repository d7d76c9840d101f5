"""The way into chats: `ChatModel` prepares a conversation, and `PreparedChat` streams its reply."""

import contextlib
import secrets
from collections.abc import AsyncGenerator, AsyncIterator

from tokenmill_config import Config
from tokenmill_frontend.chat.conversation import Conversation
from tokenmill_frontend.chat.events import End, ReplyUpdate, Start, ToolCallStart
from tokenmill_frontend.chat.parsers.plan import ReplyPlan, plan_reply
from tokenmill_frontend.chat.parsers.scanner import Cut
from tokenmill_frontend.chat.prompts import ChatPrompts
from tokenmill_frontend.chat.templates.template import ChatTemplate, load_chat_template
from tokenmill_frontend.generation.generator import (
    Generator,
    PreparedRequest,
    load_text_assets,
    open_generator,
)
from tokenmill_frontend.generation.output_processor import Delta
from tokenmill_frontend.generation.sampling_params import SamplingParams
from tokenmill_frontend.generation.stream import RunOptions, Usage, stream


class ChatModel:
    """A generator together with the model's chat template. Every API's chats go through it.

        chat = model.prepare(Conversation(messages=[Message("user", "Hi")]), SamplingParams())
        async for updates in chat.stream(RunOptions(time.monotonic())): ...

    `prepare` makes all of the frontend's checks, so a bad conversation is refused before its
    reply begins. It blocks, and any thread may call it. `stream` belongs to the event loop.
    """

    def __init__(self, generator: Generator, template: ChatTemplate) -> None:
        self.generator = generator
        self.template = template
        self.prompts = ChatPrompts(
            generator.tokenizer, template, generator.model.max_model_len, generator.requests.eos_ids
        )

    def prepare(
        self,
        conversation: Conversation,
        params: SamplingParams,
        *,
        cut_end: bool = False,
        call_id_prefix: str = "",
    ) -> "PreparedChat":
        """Render the prompt and compile the grammar, or raise `InvalidRequest`.

        With `cut_end`, `params.truncate_prompt_tokens` keeps the prompt's start and not its end.
        """
        generator, builder = self.generator, self.generator.requests
        keep_last = builder.kept_prompt_tokens(params)
        prompt = self.prompts.build(conversation, keep_last=keep_last, cut_end=cut_end)
        builder.check_room(prompt.tokens, params)
        text = prompt.text or generator.tokenizer.decode(prompt.tokens)
        plan = plan_reply(
            generator.config.frontend,
            generator.grammars,
            prompt=text,
            tools=conversation.tools,
            tool_choice=conversation.tool_choice,
            parallel_tool_calls=conversation.parallel_tool_calls,
            constraint=conversation.constraint,
            described_tools=prompt.described_tools,
            continued=prompt.continued,
        )
        request = generator.prepare([prompt], params, grammar=plan.grammar, markers=plan.markers)
        turn = len(conversation.messages)
        return PreparedChat(generator, request, text, plan, turn, call_id_prefix)


class PreparedChat:
    """A conversation that has passed every check. It owns a parser for each choice, and runs once.

    Each choice's events begin with `Start` and finish with `End`. Joined, they are the same
    however the engine grouped the tokens.
    """

    def __init__(
        self,
        generator: Generator,
        request: PreparedRequest,
        prompt_text: str,
        plan: ReplyPlan,
        turn: int,
        call_id_prefix: str,
    ) -> None:
        self.request = request
        self.prompt_text = prompt_text
        self._generator = generator
        self._plan = plan
        self._turn = turn
        self._call_id_prefix = call_id_prefix
        self._parsers = [plan.new_parser() for _ in request.requests]
        self._choices_with_calls: set[int] = set()

    def stream(self, options: RunOptions) -> AsyncGenerator[list[ReplyUpdate], None]:
        """Run the chat, and yield the updates that are ready, in batches. Closing it aborts it."""
        return stream(self._generator, self.request, options, self._parse)

    def _parse(self, delta: Delta, usage: Usage) -> ReplyUpdate:
        choice, finish = delta.index, delta.finish_reason
        parser = self._parsers[choice]
        events = parser.feed(delta.text)
        if finish:
            events += parser.finish(_cut(delta))
        for event in events:
            if type(event) is ToolCallStart:
                event.id = self._call_id(choice, event.index)
                self._choices_with_calls.add(choice)
        if delta.first:
            events.insert(0, Start())
        if finish:
            called = finish == "stop" and choice in self._choices_with_calls and not parser.cut_off
            events.append(End("called_tools" if called else finish, delta.stop_reason))
        return ReplyUpdate(
            choice, events, delta.tokens, delta.logprobs, delta.prompt_logprobs, usage
        )

    def _call_id(self, choice: int, call: int) -> str:
        """Repeatable under a seed, yet unique within a conversation, even a truncated one."""
        if self.request.params.seed in (None, -1):
            identity = secrets.token_bytes()
        else:
            identity = repr((self.request.requests[choice], self._turn, call)).encode()
        return self._plan.call_id(identity, self._call_id_prefix)


def _cut(delta: Delta) -> Cut:
    if delta.finish_reason == "length":
        return "length"
    by_model = delta.finish_reason == "stop" and delta.stop_reason is None
    return None if by_model else "stop"


@contextlib.asynccontextmanager
async def open_chat_model(config: Config, *engines: str) -> AsyncIterator[ChatModel]:
    """Load the tokenizer and the template while the engines boot, then wait for the first."""
    assets = load_text_assets(config, engines)
    template = load_chat_template(assets.tokenizer, config.frontend)
    async with open_generator(config, assets, engines) as generator:
        yield ChatModel(generator, template)
