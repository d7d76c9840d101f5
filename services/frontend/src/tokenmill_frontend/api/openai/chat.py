"""/v1/chat/completions: from the request to a job, from deltas to chunks, and on to a reply."""

import secrets

from tokenmill_frontend.api.openai.logprobs import LogprobShapes
from tokenmill_frontend.api.openai.replies import (
    AssistantMessage,
    ChatChoice,
    ChatChunk,
    ChatChunkChoice,
    ChatCompletion,
    ChatLogprobs,
    FunctionCall,
    FunctionDelta,
    MessageDelta,
    ToolCall,
    ToolCallDelta,
    Usage,
)
from tokenmill_frontend.api.openai.requests import ChatRequest, chat_options
from tokenmill_frontend.api.openai.tools import Tool
from tokenmill_frontend.chat.parsers import (
    Content,
    Cut,
    Event,
    NamedTool,
    Reasoning,
    ToolCallStart,
    plan_reply,
)
from tokenmill_frontend.chat.templates.messages import for_template, text_of
from tokenmill_frontend.generation.generator import Generator
from tokenmill_frontend.generation.output_processor import Delta
from tokenmill_frontend.limits import check_echo
from tokenmill_protocol.validation import InvalidRequest


class ChatWriter:
    """Making one renders and tokenizes the chat, so it blocks."""

    def __init__(
        self, generator: Generator, request: ChatRequest, id: str, created: int, model: str
    ) -> None:
        if request.top_logprobs and not request.logprobs:
            raise InvalidRequest("top_logprobs", "top_logprobs needs logprobs to be true.")
        builder = generator.requests
        top = builder.alternatives("top_logprobs", request.top_logprobs)
        params = request.sampling_params(
            max_tokens=request.max_completion_tokens or request.max_tokens,
            logprobs=top if request.logprobs else None,
        )
        options, choice = chat_options(request), request.tool_choice
        prompt = generator.prompts.from_chat(
            request.messages,
            options,
            keep_last=builder.kept_prompt_tokens(params),
            cut_end=request.truncation_side == "right",
        )
        builder.check_room(prompt.tokens, params)
        last = request.messages[-1]
        self._echo = (
            text_of(for_template(last)) if request.echo and last.role == "assistant" else ""
        )
        check_echo(request.n * len(self._echo))
        self._prompt_text = prompt.text or generator.tokenizer.decode(prompt.tokens)
        plan = plan_reply(
            generator.config.frontend,
            generator.grammars,
            prompt=self._prompt_text,
            tools=options.tools or (),
            tool_choice=NamedTool(choice.function.name) if isinstance(choice, Tool) else choice,
            parallel_tool_calls=request.parallel_tool_calls,
            constraint=request.constraint(),
            described_tools=prompt.described_tools,
            continued=prompt.continued,
        )
        self.job = generator.prepare([prompt], params, grammar=plan.grammar, markers=plan.markers)
        self._request = request
        self._head = (f"chatcmpl-{id}", "chat.completion.chunk", created, model)
        self._shapes = LogprobShapes(
            generator.tokenizer, tokens_as_ids=request.return_tokens_as_token_ids
        )
        self._parsers = [plan.new_parser() for _ in range(request.n)]
        self._hash_call_id = plan.call_id
        self._callers: set[int] = set()
        self._prompt_sent = False

    def chunks(self, delta: Delta) -> list[ChatChunk]:
        chunks = [self._opening(delta)] if delta.first else []
        request, parser = self._request, self._parsers[delta.index]
        events = parser.feed(delta.text)
        if delta.finish_reason:
            events = events + parser.finish(_cut(delta))
        elif not (events or request.logprobs or request.return_token_ids):
            return chunks
        choice = ChatChunkChoice(delta.index, self._message(delta.index, events), None, None)
        if request.logprobs:
            choice.logprobs = self._shapes.chat(delta.tokens, delta.logprobs or [])
        if request.return_token_ids:
            choice.token_ids = delta.tokens
        if delta.finish_reason:
            # A call to a tool that the request named ends with "stop", at OpenAI and in vLLM.
            chose_to_call = delta.index in self._callers and not isinstance(
                request.tool_choice, Tool
            )
            called = chose_to_call and delta.finish_reason == "stop" and not parser.cut_off
            choice.finish_reason = "tool_calls" if called else delta.finish_reason
            choice.stop_reason = delta.stop_reason
        chunks.append(ChatChunk(*self._head, [choice]))
        return chunks

    def usage_chunk(self, usage: Usage) -> ChatChunk:
        return ChatChunk(*self._head, [], usage)

    def fold(self, chunks: list[ChatChunk]) -> ChatCompletion:
        pieces: list[list[ChatChunkChoice]] = [[] for _ in self.job.requests]
        for chunk in chunks:
            for choice in chunk.choices:
                pieces[choice.index].append(choice)
        first = chunks[0]
        return ChatCompletion(
            first.id,
            "chat.completion",
            first.created,
            first.model,
            [_join(piece) for piece in pieces],
            chunks[-1].usage,
            first.prompt_token_ids,
            first.prompt_logprobs,
            first.prompt_text,
        )

    def _opening(self, delta: Delta) -> ChatChunk:
        request = self._request
        choice = ChatChunkChoice(delta.index, MessageDelta("assistant", self._echo), None, None)
        chunk = ChatChunk(*self._head, [choice])
        if not self._prompt_sent:
            self._prompt_sent = True
            sent = self.job.requests[0]
            if request.return_token_ids:
                chunk.prompt_token_ids = sent.prompt
            if request.return_prompt_text:
                chunk.prompt_text = self._prompt_text
            if (top := sent.sampling.prompt_logprobs) is not None:
                scores = delta.prompt_logprobs or []
                chunk.prompt_logprobs = self._shapes.prompt(sent.prompt, scores, top)
        return chunk

    def _message(self, index: int, events: list[Event]) -> MessageDelta:
        message = MessageDelta()
        calls: dict[int, ToolCallDelta] = {}
        for event in events:
            if isinstance(event, Content):
                message.content = (message.content or "") + event.text
            elif isinstance(event, Reasoning):
                if self._request.include_reasoning:
                    message.reasoning = (message.reasoning or "") + event.text
                    message.reasoning_content = message.reasoning
            elif isinstance(event, ToolCallStart):
                self._callers.add(index)
                id = self._call_id(index, event.index)
                calls[event.index] = ToolCallDelta(
                    event.index, FunctionDelta("", event.name), id, "function"
                )
            else:
                call = calls.setdefault(event.index, ToolCallDelta(event.index, FunctionDelta("")))
                call.function.arguments += event.text
        if calls:
            message.tool_calls = list(calls.values())
        return message

    def _call_id(self, choice: int, call: int) -> str:
        """Repeatable under a seed, yet unique within a conversation, even a truncated one."""
        if self._request.seed in (None, -1):
            return self._hash_call_id(secrets.token_bytes())
        identity = (self.job.requests[choice], len(self._request.messages), call)
        return self._hash_call_id(repr(identity).encode())


def _cut(delta: Delta) -> Cut:
    if delta.finish_reason == "length":
        return "length"
    by_model = delta.finish_reason == "stop" and delta.stop_reason is None
    return None if by_model else "stop"


def _join(pieces: list[ChatChunkChoice]) -> ChatChoice:
    content = "".join(piece.delta.content or "" for piece in pieces)
    reasoning = "".join(piece.delta.reasoning or "" for piece in pieces) or None
    calls = _join_calls([call for piece in pieces for call in piece.delta.tool_calls or ()])
    message = AssistantMessage(
        role="assistant",
        content=None if not content and (calls or reasoning) else content,
        refusal=None,
        reasoning=reasoning,
        reasoning_content=reasoning,
        tool_calls=calls or None,
    )
    last = pieces[-1]
    choice = ChatChoice(last.index, message, None, last.finish_reason, last.stop_reason)
    if last.logprobs is not None:
        scored = (piece.logprobs.content for piece in pieces if piece.logprobs)
        choice.logprobs = ChatLogprobs([entry for entries in scored for entry in entries])
    if last.token_ids is not None:
        choice.token_ids = [id for piece in pieces for id in piece.token_ids or ()]
    return choice


def _join_calls(deltas: list[ToolCallDelta]) -> list[ToolCall]:
    arguments: dict[int, list[str]] = {}
    for delta in deltas:
        arguments.setdefault(delta.index, []).append(delta.function.arguments)
    return [
        ToolCall(delta.id, "function", FunctionCall(name, "".join(arguments[delta.index])))
        for delta in deltas
        if delta.id and (name := delta.function.name)
    ]
