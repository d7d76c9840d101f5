"""What each of OpenAI's routes does, given its parsed request."""

import asyncio
import contextlib
import time
import uuid
from collections.abc import AsyncGenerator, Sequence
from functools import cached_property, partial
from typing import Any, Protocol, TypeVar

from tokenmill_frontend.api.admission import Admission
from tokenmill_frontend.api.models import find_adapter, no_such_model
from tokenmill_frontend.api.openai import replies
from tokenmill_frontend.api.openai.adapters import AdapterUpdates
from tokenmill_frontend.api.openai.chat import ChatWriter
from tokenmill_frontend.api.openai.completions import CompletionWriter
from tokenmill_frontend.api.openai.replies import (
    ChatChunk,
    ChatCompletion,
    Completion,
    Detokenized,
    ModelCard,
    ModelList,
    Tokenized,
)
from tokenmill_frontend.api.openai.requests import (
    ChatRequest,
    CompletionRequest,
    DetokenizeRequest,
    StreamOptions,
    TokenizeRequest,
    read_conversation,
)
from tokenmill_frontend.chat.model import ChatModel
from tokenmill_frontend.generation.stream import RunOptions, Usage
from tokenmill_protocol.adapters import Adapter
from tokenmill_protocol.messages import Logprobs
from tokenmill_protocol.validation import InvalidRequest, check_token_ids

_CHUNKS_PER_TURN = 2048
"""How many chunks the event loop may fold or free before other requests get a turn."""


class _Update(Protocol):
    @property
    def usage(self) -> Usage: ...

    @property
    def prompt_logprobs(self) -> Sequence[Logprobs] | None: ...


_Chunk = TypeVar("_Chunk", ChatChunk, Completion)
_AnyUpdate = TypeVar("_AnyUpdate", bound=_Update)


class _Writer(Protocol[_AnyUpdate, _Chunk]):
    """Holds one prepared request, and writes its updates as one route's chunks."""

    size: int

    def stream(self, options: RunOptions) -> AsyncGenerator[list[_AnyUpdate], None]: ...

    def chunks(self, update: _AnyUpdate) -> list[_Chunk]: ...

    def usage_chunk(self, usage: replies.Usage) -> _Chunk: ...

    def fold(self, chunks: list[_Chunk]) -> ChatCompletion | Completion: ...


class Api:
    """Answers parsed requests with OpenAI's replies. The HTTP routes and batch files call it.

    Whatever a method raises, `error_reply` turns into the answer for the client. `large` is
    explained in `Admission`, and `tenant` in `RunOptions`.
    """

    def __init__(self, chat_model: ChatModel) -> None:
        self.generator = generator = chat_model.generator
        self.adapters = AdapterUpdates(generator.adapters, generator.config.lora)
        self._chat_model = chat_model
        self._admission = Admission(generator.config.frontend)
        self._created = int(time.time())

    async def stream(
        self,
        request: ChatRequest | CompletionRequest,
        *,
        large: bool = False,
        tenant: bytes | None = None,
    ) -> AsyncGenerator[list[ChatChunk | Completion], None]:
        """Yield the chunks that are ready, in batches. Closing the stream aborts the request."""
        run = RunOptions(time.monotonic(), find_adapter(self.generator, request.model), tenant)
        options = request.stream_options or StreamOptions()
        async with (
            self._admit(request, run.adapter, large) as writer,
            contextlib.aclosing(_write(writer, run, options)) as batches,
        ):
            async for batch in batches:
                yield batch

    async def reply(
        self,
        request: ChatRequest | CompletionRequest,
        *,
        large: bool = False,
        tenant: bytes | None = None,
    ) -> ChatCompletion | Completion:
        """Return the stream's chunks folded into one reply. Cancelling aborts the request."""
        run = RunOptions(time.monotonic(), find_adapter(self.generator, request.model), tenant)
        async with self._admit(request, run.adapter, large) as writer:
            batches = _write(writer, run, StreamOptions(include_usage=True))
            chunks = [chunk async for batch in batches for chunk in batch]
            if len(chunks) <= _CHUNKS_PER_TURN:
                return writer.fold(chunks)
            whole = await asyncio.to_thread(writer.fold, chunks)
            while chunks:  # Freeing them all at once would hold up every stream.
                del chunks[-_CHUNKS_PER_TURN:]
                await asyncio.sleep(0)
            return whole

    async def tokenize(self, request: TokenizeRequest, *, large: bool = False) -> Tokenized:
        find_adapter(self.generator, request.model)
        return await self._admission.in_thread(partial(self._tokenize, request), large)

    async def detokenize(self, request: DetokenizeRequest, *, large: bool = False) -> Detokenized:
        find_adapter(self.generator, request.model)
        return await self._admission.in_thread(partial(self._detokenize, request), large)

    def models(self) -> ModelList:
        names, length = self.generator.model_names, self.generator.model.max_model_len
        cards = [
            ModelCard(name, "model", self._created, "tokenmill", names[0], None, length)
            for name in names
        ]
        for (name, path, parent), _ in self.generator.adapters.entries.values():
            cards.append(
                ModelCard(
                    name, "model", self._created, "tokenmill", path, parent or names[0], length
                )
            )
        return ModelList("list", cards)

    def model(self, name: str) -> ModelCard:
        cards = {card.id: card for card in self.models().data}
        # As on every route, a last slash is optional, but a folder's name can end in one.
        if card := cards.get(name) or cards.get(name.removesuffix("/")):
            return card
        raise no_such_model(self.generator, name)

    def _admit(
        self, request: ChatRequest | CompletionRequest, adapter: Adapter | None, large: bool
    ) -> contextlib.AbstractAsyncContextManager[_Writer[Any, Any]]:
        self.generator.requests.check_size(request, request.prompt_count)
        choices = request.prompt_count * request.n
        return self._admission.admit(partial(self._prepare, request, adapter), choices, large)

    def _prepare(
        self, request: ChatRequest | CompletionRequest, adapter: Adapter | None
    ) -> _Writer[Any, Any]:
        id, created = request.request_id or uuid.uuid4().hex, int(time.time())
        model = request.model if adapter and request.model else self.generator.model_names[0]
        if isinstance(request, ChatRequest):
            return ChatWriter(self._chat_model, request, id, created, model)
        return CompletionWriter(self.generator, request, id, created, model)

    def _tokenize(self, request: TokenizeRequest) -> Tokenized:
        prompts, backend = self.generator.prompts, self.generator.tokenizer.backend
        if request.messages is not None and request.prompt is None:
            conversation = read_conversation(request)
            tokens = self._chat_model.prompts.build(conversation, must_fit=False).tokens
        elif request.prompt is not None and request.messages is None:
            special = request.add_special_tokens is not False
            tokens = prompts.from_text(
                request.prompt, add_special_tokens=special, must_fit=False
            ).tokens
        else:
            raise InvalidRequest("prompt", "Give either prompt or messages.")
        pieces = None
        if request.return_token_strs:
            pieces = [backend.id_to_token(token) or "" for token in tokens]
        return Tokenized(len(tokens), self.generator.model.max_model_len, tokens, pieces)

    def _detokenize(self, request: DetokenizeRequest) -> Detokenized:
        check_token_ids("tokens", request.tokens, self._known_tokens)
        return Detokenized(self.generator.tokenizer.decode(request.tokens))

    @cached_property
    def _known_tokens(self) -> int:
        """Cached, since the tokenizer copies its vocabulary to count it."""
        size: int = self.generator.tokenizer.backend.get_vocab_size()
        return max(self.generator.model.vocab_size, size)


async def _write(
    writer: _Writer[_AnyUpdate, _Chunk], run: RunOptions, options: StreamOptions
) -> AsyncGenerator[list[_Chunk], None]:
    usage_in_every_chunk = options.include_usage and options.continuous_usage_stats
    async with contextlib.aclosing(writer.stream(run)) as batches:
        async for updates in batches:
            batch: list[_Chunk] = []
            for update in updates:
                if update.prompt_logprobs:  # Thousands of entries, which take a while.
                    chunks = await asyncio.to_thread(writer.chunks, update)
                else:
                    chunks = writer.chunks(update)
                if usage_in_every_chunk:
                    for chunk in chunks:
                        chunk.usage = _usage(update.usage)
                batch += chunks
            if batch:
                yield batch
    if options.include_usage:
        yield [writer.usage_chunk(_usage(update.usage))]


def _usage(usage: Usage) -> replies.Usage:
    prompt, output = usage.prompt_tokens, usage.output_tokens
    cached = replies.PromptTokensDetails(usage.cached_tokens)
    return replies.Usage(prompt, output, prompt + output, cached)
