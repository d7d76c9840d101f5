"""The routes, and the checks in front of them.

This is plain ASGI. A framework's import would be a large share of start-up, and its layers would
each handle every token.
"""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from importlib import metadata
from typing import Any

import msgspec
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from tokenmill_config import HttpConfig
from tokenmill_frontend.api.admission import Lane, Quota
from tokenmill_frontend.api.errors import Refusal
from tokenmill_frontend.api.openai import replies, requests
from tokenmill_frontend.api.openai.adapters import LoadAdapterRequest, UnloadAdapterRequest
from tokenmill_frontend.api.openai.parsing import parse_request
from tokenmill_frontend.api.openai.service import Api
from tokenmill_frontend.api.parsing import decode_json
from tokenmill_frontend.http.exchange import Exchange
from tokenmill_frontend.http.keys import ApiKeys
from tokenmill_frontend.http.openapi import Operation, openapi_document

_TEXT = "text/plain; charset=utf-8"
_LARGE_BODY_BYTES = 1 << 16
_MODELS = "/v1/models/"
_ONE_MODEL = _MODELS + "{model}"


@dataclass(frozen=True)
class _Route:
    operation: Operation
    handle: Callable[[Exchange, Any], Awaitable[None]]
    """Takes the parsed body, or the path if the operation has no body."""


class App:
    def __init__(self, api: Api, config: HttpConfig) -> None:
        self._api = api
        self._keys = ApiKeys(api.generator.config)
        self._max_body_bytes = config.max_body_bytes
        most = api.generator.config.frontend.max_queued_bytes
        self._bodies = Quota(most, "bytes of bodies", "--max-queued-bytes")
        # Each pass over a body holds the GIL, but a thread lets streams flow between the passes.
        self._parsing = Lane(1)
        self._routes = {
            "/v1/chat/completions": _Route(
                Operation(
                    "Answer a chat", requests.ChatRequest, replies.ChatCompletion, replies.ChatChunk
                ),
                self._generate,
            ),
            "/v1/completions": _Route(
                Operation(
                    "Continue prompts",
                    requests.CompletionRequest,
                    replies.Completion,
                    replies.Completion,
                ),
                self._generate,
            ),
            "/v1/models": _Route(
                Operation("The served models", reply=replies.ModelList), self._models
            ),
            _ONE_MODEL: _Route(
                Operation("One model or adapter", reply=replies.ModelCard), self._model
            ),
            "/v1/load_lora_adapter": _Route(
                Operation("Serve an adapter, if the server allows it", LoadAdapterRequest),
                self._load_adapter,
            ),
            "/v1/unload_lora_adapter": _Route(
                Operation("Stop serving an adapter", UnloadAdapterRequest), self._unload_adapter
            ),
            "/tokenize": _Route(
                Operation("Text to tokens", requests.TokenizeRequest, replies.Tokenized),
                self._tokenize,
            ),
            "/detokenize": _Route(
                Operation("Tokens to text", requests.DetokenizeRequest, replies.Detokenized),
                self._detokenize,
            ),
            "/health": _Route(
                Operation("Whether requests can be served", public=True), self._health
            ),
            "/metrics": _Route(Operation("Prometheus metrics", public=True), self._metrics),
            "/version": _Route(Operation("The version", reply=replies.Version), self._version),
            "/openapi.json": _Route(Operation("This document", reply=dict), self._openapi),
        }

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        exchange = Exchange(scope, receive, send)
        try:
            await self._dispatch(exchange, scope["method"], scope["path"])
        # Only the end of the shutdown's grace cancels a request, and that needs no traceback.
        except (ClientDisconnect, asyncio.CancelledError):
            pass
        except Exception as error:
            await exchange.send_error(error)

    async def _dispatch(self, exchange: Exchange, method: str, path: str) -> None:
        route = self._routes.get(path.removesuffix("/"))
        if route is None and path.startswith(_MODELS):  # A model's id can have slashes.
            route = self._routes[_ONE_MODEL]
        if route is None or not route.operation.public:
            exchange.key = self._keys.authenticate(exchange.headers.get("authorization", ""))
        if route is None:
            raise Refusal(404, f"There is no such route. The routes are {', '.join(self._routes)}.")
        operation = route.operation
        if operation.method != ("GET" if method == "HEAD" else method):
            refusal = Refusal(405, f"This route takes {operation.method} requests.")
            await exchange.send_error(refusal, [(b"allow", operation.method.encode())])
        elif operation.request is None:
            await route.handle(exchange, path)
        else:
            with self._bodies.share() as take:
                await route.handle(exchange, await self._read(exchange, operation.request, take))

    async def _read(self, exchange: Exchange, kind: type, take: Callable[[int], None]) -> Any:
        body = await exchange.read_body(self._max_body_bytes, take)

        def parse() -> Any:
            return parse_request(kind, decode_json(body, self._max_body_bytes))

        exchange.large = len(body) > _LARGE_BODY_BYTES
        return await self._parsing.run(parse) if exchange.large else parse()

    async def _generate(
        self, exchange: Exchange, request: requests.ChatRequest | requests.CompletionRequest
    ) -> None:
        scores_prompt = request.prompt_logprobs is not None or request.echo
        large, tenant = exchange.large, await self._keys.tenant(exchange.key)

        async def send_whole() -> None:
            reply = await self._api.reply(request, large=large, tenant=tenant)
            await exchange.send_json(reply, sliced=scores_prompt or bool(request.logprobs))

        if given_id := exchange.headers.get("x-request-id"):
            request = msgspec.structs.replace(request, request_id=given_id[:256])
        await exchange.while_attended(
            exchange.send_events(
                self._api.stream(request, large=large, tenant=tenant), sliced=scores_prompt
            )
            if request.stream
            else send_whole()
        )

    async def _models(self, exchange: Exchange, _: str) -> None:
        await exchange.send_json(self._api.models())

    async def _model(self, exchange: Exchange, path: str) -> None:
        await exchange.send_json(self._api.model(path.removeprefix(_MODELS)))

    async def _load_adapter(self, exchange: Exchange, request: LoadAdapterRequest) -> None:
        await exchange.send_bytes((await self._api.adapters.load(request)).encode(), _TEXT)

    async def _unload_adapter(self, exchange: Exchange, request: UnloadAdapterRequest) -> None:
        await exchange.send_bytes((await self._api.adapters.unload(request)).encode(), _TEXT)

    async def _tokenize(self, exchange: Exchange, request: requests.TokenizeRequest) -> None:
        await exchange.send_json(await self._api.tokenize(request, large=exchange.large))

    async def _detokenize(self, exchange: Exchange, request: requests.DetokenizeRequest) -> None:
        await exchange.send_json(await self._api.detokenize(request, large=exchange.large))

    async def _health(self, exchange: Exchange, _: str) -> None:
        self._api.check_health()
        await exchange.send_bytes(b"", "text/plain")

    async def _metrics(self, exchange: Exchange, _: str) -> None:
        exposition = self._api.generator.metrics.exposition()
        await exchange.send_bytes(exposition, CONTENT_TYPE_PLAIN_0_0_4)

    async def _version(self, exchange: Exchange, _: str) -> None:
        await exchange.send_json(replies.Version(metadata.version("tokenmill-frontend")))

    async def _openapi(self, exchange: Exchange, _: str) -> None:
        operations = {path: route.operation for path, route in self._routes.items()}
        version = metadata.version("tokenmill-frontend")
        await exchange.send_json(openapi_document(operations, version, keyed=self._keys.required))


class Gate:
    """Stands in for the app, which cannot be made until an engine has described the model."""

    def __init__(self, wait_seconds: float) -> None:
        self.app: asyncio.Future[App] = asyncio.get_running_loop().create_future()
        self._wait_seconds = wait_seconds

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if not self.app.done() and scope["path"].removesuffix("/") not in ("/health", "/metrics"):
            try:
                await asyncio.wait([self.app], timeout=self._wait_seconds)
            except asyncio.CancelledError:  # As in the app.
                return
        if self.app.done():
            await self.app.result()(scope, receive, send)
        else:
            await Exchange(scope, receive, send).send_error(Refusal(503, "No engine is up yet."))
