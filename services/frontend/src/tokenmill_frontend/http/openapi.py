"""The OpenAPI document, made from the types that the routes parse and return."""

import re
from dataclasses import dataclass
from typing import Any

import msgspec

from tokenmill_frontend.api.openai.errors import ErrorReply

_REFERENCE = "#/components/schemas/{name}"


@dataclass(frozen=True)
class Operation:
    summary: str
    request: type | None = None
    reply: type | None = None
    """None is plain text."""
    chunk: type | None = None
    """The data of each event, if the reply can be a stream."""
    public: bool = False
    """Needs no API key."""

    @property
    def method(self) -> str:
        return "GET" if self.request is None else "POST"


def _event(*payloads: dict[str, Any]) -> dict[str, Any]:
    """A stream's schema is that of one event, whose `data` is a string."""
    encoded = {"contentMediaType": "application/json", "contentSchema": {"anyOf": list(payloads)}}
    data = {"type": "string", "anyOf": [{"const": "[DONE]"}, encoded]}
    return {"type": "object", "required": ["data"], "properties": {"data": data}}


def openapi_document(
    operations: dict[str, Operation], version: str, *, keyed: bool
) -> dict[str, Any]:
    types = [ErrorReply] + [
        kind
        for operation in operations.values()
        for kind in (operation.request, operation.reply, operation.chunk)
        if kind is not None
    ]
    references, components = msgspec.json.schema_components(types, ref_template=_REFERENCE)
    schemas = dict(zip(types, references, strict=True))

    def content(media_type: str, kind: type) -> dict[str, Any]:
        return {media_type: {"schema": schemas[kind]}}

    def describe(path: str, operation: Operation) -> dict[str, Any]:
        success: dict[str, Any] = {"text/plain": {}}
        if operation.reply:
            success = content("application/json", operation.reply)
        if operation.chunk:
            event = _event(schemas[operation.chunk], schemas[ErrorReply])
            success["text/event-stream"] = {"schema": event}
        described: dict[str, Any] = {
            "summary": operation.summary,
            "responses": {
                "200": {"description": "Success", "content": success},
                "default": {
                    "description": "Error",
                    "content": content("application/json", ErrorReply),
                },
            },
        }
        if names := re.findall(r"{(\w+)}", path):
            described["parameters"] = [
                {"name": name, "in": "path", "required": True, "schema": {"type": "string"}}
                for name in names
            ]
        if operation.request:
            body = content("application/json", operation.request)
            described["requestBody"] = {"required": True, "content": body}
        if keyed and not operation.public:
            described["security"] = [{"apiKey": []}]
        return described

    return {
        "openapi": "3.1.0",
        "info": {"title": "tokenmill", "version": version},
        "paths": {
            path: {operation.method.lower(): describe(path, operation)}
            for path, operation in operations.items()
        },
        "components": {
            "schemas": components,
            "securitySchemes": {"apiKey": {"type": "http", "scheme": "bearer"}},
        },
    }
