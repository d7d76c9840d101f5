"""What each route does, given its parsed request."""

import asyncio
import contextlib
import dataclasses
import hmac
import time
import uuid
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from functools import cached_property, partial
from typing import Any, Protocol, TypeVar

from msgspec.structs import replace

from tokenmill_frontend.api.admission import Lane, Quota
from tokenmill_frontend.api.errors import Refusal
from tokenmill_frontend.api.intervals import Intervals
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
    PromptTokensDetails,
    Tokenized,
    Usage,
)
from tokenmill_frontend.api.openai.requests import (
    ChatRequest,
    CompletionRequest,
    DetokenizeRequest,
    StreamOptions,
    TokenizeRequest,
    chat_options,
)
from tokenmill_frontend.generation.generator import Generator, PreparedRequest
from tokenmill_frontend.generation.output_processor import Delta
from tokenmill_protocol.adapters import Adapter
from tokenmill_protocol.validation import InvalidRequest, check_token_ids

_Chunk = TypeVar("_Chunk", ChatChunk, Completion)
_Result = TypeVar("_Result")

# Tokenizing takes a hundred megabytes for each megabyte of text.
_LARGE_REQUESTS_AT_ONCE = 3
_CHUNKS_PER_TURN = 2048


class _Writer(Protocol[_Chunk]):
    job: PreparedRequest

    def chunks(self, delta: Delta) -> list[_Chunk]: ...

    def usage_chunk(self, usage: Usage) -> _Chunk: ...

    def fold(self, chunks: list[_Chunk]) -> ChatCompletion | Completion: ...


class Api:
    """Whatever a method raises, `error_reply` turns into the answer for the client.

    Requests that are marked `large` take turns at being prepared, so they delay only each other.
    A `tenant` is a secret, and requests share cached prefixes only with those that have the same.
    """

    def __init__(self, generator: Generator) -> None:
        self.generator = generator
        self.adapters = AdapterUpdates(generator.adapters, generator.config.lora)
        self._created = int(time.time())
        config = generator.config.frontend
        self._choices = Quota(config.max_num_queued_reqs, "choices", "--max-num-queued-reqs")
        self._copies = Quota(config.max_queued_bytes, "bytes for engines", "--max-queued-bytes")
        self._large = Lane(_LARGE_REQUESTS_AT_ONCE)

    async def stream(
        self,
        request: ChatRequest | CompletionRequest,
        *,
        large: bool = False,
        tenant: bytes | None = None,
    ) -> AsyncGenerator[list[ChatChunk | Completion], None]:
        """The chunks that are ready, batch by batch. Closing it aborts the request."""
        options, arrived = request.stream_options or StreamOptions(), time.monotonic()
        async with (
            self._admitted(request, large) as (writer, adapter),
            contextlib.aclosing(self._run(writer, options, arrived, adapter, tenant)) as batches,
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
        """The stream, folded. Cancelling it aborts the request."""
        options, arrived = StreamOptions(include_usage=True), time.monotonic()
        async with self._admitted(request, large) as (writer, adapter):
            batches = self._run(writer, options, arrived, adapter, tenant)
            chunks = [chunk async for batch in batches for chunk in batch]
            if len(chunks) <= _CHUNKS_PER_TURN:
                return writer.fold(chunks)
            whole = await asyncio.to_thread(writer.fold, chunks)
            while chunks:  # Freeing them all at once would hold up every stream.
                del chunks[-_CHUNKS_PER_TURN:]
                await asyncio.sleep(0)
            return whole

    async def tokenize(self, request: TokenizeRequest, *, large: bool = False) -> Tokenized:
        self._check_model(request.model)
        return await self._in_thread(partial(self._tokenize, request), large)

    async def detokenize(self, request: DetokenizeRequest, *, large: bool = False) -> Detokenized:
        self._check_model(request.model)
        return await self._in_thread(partial(self._detokenize, request), large)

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
        raise self._no_such_model(name)

    def _check_model(self, name: str | None) -> Adapter | None:
        names = self.generator.model_names
        if entry := self.generator.adapters.entries.get(name or ""):
            return entry.adapter
        if name and name not in names:
            raise self._no_such_model(name)
        return None

    def _no_such_model(self, name: str) -> Refusal:
        served = self.generator.model_names[0]
        message = f"The model `{name[:200]}` does not exist. This server has `{served}`."
        return Refusal(404, message, "model")

    async def _in_thread(self, call: Callable[[], _Result], large: bool) -> _Result:
        return await (self._large.run(call) if large else asyncio.to_thread(call))

    @contextlib.asynccontextmanager
    async def _admitted(
        self, request: ChatRequest | CompletionRequest, large: bool
    ) -> AsyncIterator[tuple[_Writer[Any], Adapter | None]]:
        """Holds the request's places in the queue, and prepares it."""
        adapter = self._check_model(request.model)
        self.generator.requests.check_size(request, request.prompt_count)
        with self._choices.share() as take_choices, self._copies.share() as take_bytes:
            take_choices(request.prompt_count * request.n)
            writer = await self._in_thread(partial(self._writer, request, adapter), large)
            take_bytes(writer.job.size)
            yield writer, adapter

    def _writer(
        self, request: ChatRequest | CompletionRequest, adapter: Adapter | None
    ) -> _Writer[Any]:
        id, created = request.request_id or uuid.uuid4().hex, int(time.time())
        model = request.model if adapter and request.model else self.generator.model_names[0]
        if isinstance(request, ChatRequest):
            return ChatWriter(self.generator, request, id, created, model)
        return CompletionWriter(self.generator, request, id, created, model)

    async def _run(
        self,
        writer: _Writer[_Chunk],
        options: StreamOptions,
        arrived: float,
        adapter: Adapter | None,
        tenant: bytes | None,
    ) -> AsyncGenerator[list[_Chunk], None]:
        job = writer.job if tenant is None else _for_tenant(writer.job, tenant)
        # A prompt counts once, however many choices it has.
        read = sum(len(request.prompt) for request in job.requests[:: job.params.n])
        written = cached = 0
        intervals = Intervals(job.params.stream_interval) if job.params.stream_interval else None

        def usage() -> Usage:
            return Usage(read, written, read + written, PromptTokensDetails(cached))

        with self.generator.start(job, arrived, adapter) as generation:
            async for deltas in generation:
                batch: list[_Chunk] = []
                for delta in intervals.due(deltas) if intervals else deltas:
                    if delta.first and delta.index % job.params.n == 0:
                        cached += delta.cached_tokens
                    written += len(delta.tokens)
                    if delta.prompt_logprobs:  # Thousands of entries, which take a while.
                        chunks = await asyncio.to_thread(writer.chunks, delta)
                    else:
                        chunks = writer.chunks(delta)
                    if options.continuous_usage_stats and options.include_usage:
                        for chunk in chunks:
                            chunk.usage = usage()
                    batch += chunks
                if batch:
                    yield batch
        if options.include_usage:
            yield [writer.usage_chunk(usage())]

    def _tokenize(self, request: TokenizeRequest) -> Tokenized:
        prompts, backend = self.generator.prompts, self.generator.tokenizer.backend
        if request.messages is not None and request.prompt is None:
            tokens = prompts.from_chat(
                request.messages, chat_options(request), must_fit=False
            ).tokens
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
        """Kept, since the tokenizer copies its vocabulary to count it."""
        size: int = self.generator.tokenizer.backend.get_vocab_size()
        return max(self.generator.model.vocab_size, size)


def _for_tenant(job: PreparedRequest, tenant: bytes) -> PreparedRequest:
    """Without a tenant's secret, no `cache_salt` leads to the salts that its requests get."""
    salt = hmac.digest(tenant, job.requests[0].cache_salt.encode(), "sha256").hex()
    requests = [replace(request, cache_salt=salt) for request in job.requests]
    return dataclasses.replace(job, requests=requests)
