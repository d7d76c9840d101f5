"""The bodies that the routes take."""

from typing import Annotated, Any, Literal

import msgspec

from tokenmill_frontend.api.tools import Tool, ToolAsSent, check_tools
from tokenmill_frontend.grammar import Constraint
from tokenmill_frontend.params import (
    AllOrCount,
    NotNegative,
    SamplingOptions,
    SamplingParams,
    StructuredOutputs,
)
from tokenmill_frontend.text.messages import Message
from tokenmill_frontend.text.prompts import ChatOptions
from tokenmill_protocol.validation import InvalidRequest

_Positive = Annotated[int, msgspec.Meta(ge=1)]


class StreamOptions(msgspec.Struct):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class JsonSchemaFormat(msgspec.Struct):
    schema: dict[str, Any] | None = None


class ResponseFormat(msgspec.Struct):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchemaFormat | None = None


class GenerationRequest(SamplingOptions, kw_only=True):
    model: str | None = None
    stream: bool = False
    stream_options: StreamOptions | None = None
    response_format: ResponseFormat | None = None
    guided_json: str | dict[str, Any] | None = None
    guided_regex: str | None = None
    guided_choice: list[str] | None = None
    guided_grammar: str | None = None
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False
    echo: bool = False
    request_id: Annotated[str, msgspec.Meta(max_length=256)] | None = None
    use_beam_search: bool = False
    best_of: int | None = None
    truncation_side: Literal["left"] = "left"

    @property
    def prompt_count(self) -> int:
        return 1

    def sampling_params(self, **own: Any) -> SamplingParams:
        """The shared fields, under those that each route spells in its `own` way."""
        if self.use_beam_search:
            raise InvalidRequest("use_beam_search", "Beam search is not supported.")
        if self.best_of not in (None, self.n):
            raise InvalidRequest("best_of", "best_of is not supported. Use n, and pick a choice.")
        shared = {name: getattr(self, name) for name in SamplingOptions.__struct_fields__}
        return SamplingParams(**shared | own)

    def constraint(self) -> Constraint | None:
        """From whichever of the fields for one the request has."""
        given = {
            f"guided_{kind}": StructuredOutputs(**{kind: value})
            for kind in ("json", "regex", "choice", "grammar")
            if (value := getattr(self, f"guided_{kind}")) is not None
        }
        if self.structured_outputs is not None:
            given["structured_outputs"] = self.structured_outputs
        match self.response_format:
            case ResponseFormat(type="json_object"):
                given["response_format"] = StructuredOutputs(json_object=True)
            case ResponseFormat(type="json_schema", json_schema=JsonSchemaFormat(schema=schema)):
                given["response_format"] = StructuredOutputs(json=schema or {})
            case ResponseFormat(type="json_schema"):
                raise InvalidRequest(
                    "response_format", "A response_format of type json_schema needs json_schema."
                )
        if len(given) > 1:
            raise InvalidRequest(
                next(iter(given)), f"Give one constraint on the answer, not {' and '.join(given)}."
            )
        return next((outputs.constraint(field) for field, outputs in given.items()), None)


class CompletionRequest(GenerationRequest, kw_only=True):
    prompt: str | list[int | str | list[int]]
    max_tokens: NotNegative = 16
    logprobs: AllOrCount | None = None
    add_special_tokens: bool = True
    suffix: str | None = None
    prompt_embeds: Any = None

    @property
    def prompt_count(self) -> int:
        match self.prompt:
            case [str() | list(), *_]:
                return len(self.prompt)
        return 1


class ChatRequest(GenerationRequest, kw_only=True):
    messages: list[Message]
    max_tokens: _Positive | None = None
    max_completion_tokens: _Positive | None = None
    logprobs: bool = False
    top_logprobs: AllOrCount = 0
    tools: list[ToolAsSent] | None = None
    tool_choice: Literal["none", "auto", "required"] | Tool | None = None
    parallel_tool_calls: bool = True
    include_reasoning: bool = True
    reasoning_effort: str | None = None
    documents: list[dict[str, Any]] | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    add_special_tokens: bool = False
    chat_template_kwargs: dict[str, Any] | None = None
    chat_template: str | None = None
    functions: Any = None
    audio: Any = None
    web_search_options: Any = None
    moderation: Any = None

    def sampling_params(self, **own: Any) -> SamplingParams:
        # Ignored as unknown fields are, these would give an answer that only seems to honour them.
        if self.functions:
            raise InvalidRequest("functions", "functions is not supported. Use tools.")
        for field in ("audio", "web_search_options", "moderation"):
            if getattr(self, field) is not None:
                raise InvalidRequest(field, f"{field} is not supported.")
        return super().sampling_params(**own)


class TokenizeRequest(msgspec.Struct, kw_only=True):
    """Has `prompt` or `messages`."""

    model: str | None = None
    prompt: str | None = None
    messages: list[Message] | None = None
    return_token_strs: bool = False
    tools: list[ToolAsSent] | None = None
    reasoning_effort: str | None = None
    documents: list[dict[str, Any]] | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    add_special_tokens: bool | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    chat_template: str | None = None


class DetokenizeRequest(msgspec.Struct, kw_only=True):
    model: str | None = None
    tokens: list[int]


def chat_options(request: ChatRequest | TokenizeRequest) -> ChatOptions:
    if request.chat_template is not None:
        raise InvalidRequest(
            "chat_template",
            "A request cannot bring a chat template. Start the server with --chat-template.",
        )
    check_tools(request.tools or [])
    effort = request.reasoning_effort
    variables = {
        "documents": request.documents,
        "reasoning_effort": effort,
        "enable_thinking": None if effort is None else effort != "none",
    }
    return ChatOptions(
        tools=request.tools or None,
        add_generation_prompt=request.add_generation_prompt,
        continue_final_message=request.continue_final_message,
        add_special_tokens=bool(request.add_special_tokens),
        chat_template_kwargs={name: value for name, value in variables.items() if value is not None}
        | (request.chat_template_kwargs or {}),
    )
