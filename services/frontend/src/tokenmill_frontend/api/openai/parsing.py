"""Parses a request's body, and looks for fields that the client put in the wrong place.

Unknown fields are ignored. But an ignored constraint would give an answer that looks constrained
and is not, so a constraint under an unknown name is refused.
"""

import re
from collections.abc import Collection
from typing import Any, TypeVar

from tokenmill_frontend.api.openai.requests import GenerationRequest
from tokenmill_frontend.api.parsing import convert_fields, given_fields
from tokenmill_protocol.validation import InvalidRequest

_Request = TypeVar("_Request")

# What other servers call a constraint, and misspellings of our own names, without case or `_`.
_CONSTRAINT_NAME = re.compile(
    r"guided(?!decodingbackend).*|structured(outputs?)?|structuredoutputs?params|.*schema"
    r"|(response|output)?formats?|json(object|mode)?|choices?|grammars|lark|gbnf"
)
# Where the Responses API, Anthropic, NIM, SGLang, Gemini and Ollama nest their options.
_NESTING = {"text", "outputconfig", "nvext", "samplingparams", "generationconfig", "options"}
_NESTED_ONLY = {"regex", "grammar", "ebnf"}
# They choose vLLM's library for constraints, which changes no promise about the answer.
_BACKEND_KEYS = {"backend", "disable_fallback", "_backend", "_backend_was_auto"}


def parse_request(kind: type[_Request], body: Any) -> _Request:
    """A null field counts as absent, and an unknown one is ignored unless it is a constraint."""
    given = _lift_extra_body(given_fields(body))
    if issubclass(kind, GenerationRequest):
        given = _check_constraints(given, kind.__struct_fields__)
    return convert_fields(kind, given)


def _lift_extra_body(body: dict[str, Any]) -> dict[str, Any]:
    """OpenAI's client merges `extra_body` into the body, but people copy its calls into JSON."""
    extra = body.pop("extra_body", {})
    if not isinstance(extra, dict):
        raise InvalidRequest("extra_body", "extra_body must be an object of request fields.")
    for name, value in extra.items():
        if value is not None and body.setdefault(name, value) != value:
            raise InvalidRequest(
                "extra_body", f"{name[:200]} has one value in extra_body and another beside it."
            )
    return body


def _check_constraints(body: dict[str, Any], known: Collection[str]) -> dict[str, Any]:
    """Refuse a constraint under an unknown name. Drop the keys of ours that ask for nothing."""
    for name in sorted(body.keys() - known - {"metadata"}):
        if _is_constraint(name, body[name]) or _nests_constraint(name, body[name]):
            raise InvalidRequest(
                name[:200],
                f"{name[:200]} is not a field here, so its constraint would not be enforced. "
                "Use response_format or structured_outputs.",
            )
    for name in ("response_format", "structured_outputs"):
        if isinstance(given := body.get(name), dict):
            body[name] = {
                key: value
                for key, value in given.items()
                if value is not None and key not in _BACKEND_KEYS
            }
    return body


def _is_constraint(name: str, value: object) -> bool:
    if isinstance(value, dict) and value.get("type") in ("json_schema", "json_object"):
        return True
    asks = bool(value) and value not in ("text", {"type": "text"})
    return asks and bool(_CONSTRAINT_NAME.fullmatch(_plain(name)))


def _nests_constraint(name: str, value: object) -> bool:
    return (
        isinstance(value, dict)
        and _plain(name) in _NESTING
        and any(
            _is_constraint(key, inner) or (key in _NESTED_ONLY and inner)
            for key, inner in value.items()
        )
    )


def _plain(name: str) -> str:
    return name.lower().replace("_", "").replace("-", "")
