"""Chat templates, rendered in a sandbox to the same text as transformers renders."""

import json
from datetime import datetime
from pathlib import Path
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser

from tokenmill_config import ConfigError, FrontendConfig
from tokenmill_config.text_files import read_text
from tokenmill_frontend.text import _sandbox
from tokenmill_frontend.text.tokenizer import Tokenizer
from tokenmill_protocol.validation import InvalidRequest

# Marks where an open message ends. Its last space shows whether the template trims messages.
_OPEN_END = "TOKENMILL_OPEN_END "
_JSON_STEPS = 16
_JSON_CHARS_PER_STEP = 16


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's words for training, and renders its body as is."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> jinja2.nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return jinja2.nodes.Scope(body, lineno=line)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(
    value: Any,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Jinja's own filter sorts keys and escapes HTML, which is not what models were trained on."""
    text = json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )
    _sandbox.spend(_JSON_STEPS + len(text) // _JSON_CHARS_PER_STEP)
    return text


class ChatTemplate:
    """A model's templates by name: `default`, and `tool_use` for chats that have tools."""

    def __init__(self, sources: dict[str, str], variables: dict[str, Any]) -> None:
        environment = _sandbox.Sandbox(
            trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, loopcontrols]
        )
        environment.filters["tojson"] = _to_json
        environment.globals["raise_exception"] = _raise_exception
        environment.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)
        self._sources = sources
        self._variables = variables
        try:
            self._templates = {
                name: environment.load(sources[name])
                for name in sources.keys() & {"default", "tool_use"}
            }
        except jinja2.TemplateSyntaxError as error:
            raise ConfigError(
                f"The chat template has an error on line {error.lineno}: {error.message} "
                "Give a correct one with --chat-template."
            ) from error

    @property
    def exists(self) -> bool:
        return "default" in self._templates

    def render(
        self,
        messages: list[dict[str, Any]],
        *,
        tools: list[dict[str, Any]] | None = None,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        variables: dict[str, Any] | None = None,
    ) -> str:
        name = "tool_use" if tools and "tool_use" in self._templates else "default"
        if name not in self._templates:
            raise InvalidRequest(
                "messages",
                "This model has no chat template. Use /v1/completions, or start the server "
                "with --chat-template.",
            )
        if "developer" not in self._sources[name]:
            # OpenAI's newer name for the system role, which most templates drop or refuse.
            messages = [m | {"role": "system"} if m["role"] == "developer" else m for m in messages]
        if continue_final_message:
            *earlier, last = messages
            messages = [*earlier, last | {"content": last["content"] + _OPEN_END}]
        context = {
            "documents": None,
            **self._variables,
            **(variables or {}),
            "messages": messages,
            "tools": tools,
            "add_generation_prompt": add_generation_prompt,
        }
        try:
            text = _sandbox.render(self._templates[name], context)
        except Exception as error:  # A template is a program, and the request is its only input.
            raise InvalidRequest(
                "messages", f"The chat template refused these messages: {error}"
            ) from error
        return _cut_at_open_end(text) if continue_final_message else text


def _cut_at_open_end(text: str) -> str:
    before, mark, after = text.rpartition(_OPEN_END.rstrip())
    if not mark:
        raise InvalidRequest(
            "continue_final_message",
            "The chat template leaves out the final message, so it cannot be continued.",
        )
    return before if after.startswith(" ") else before.rstrip()


def load_chat_template(folder: Path, tokenizer: Tokenizer, config: FrontendConfig) -> ChatTemplate:
    if config.chat_template is None:
        sources = _model_sources(folder, tokenizer.settings.get("chat_template"))
    else:
        sources = {"default": _given_source(config.chat_template)}
    return ChatTemplate(sources, tokenizer.named_tokens | config.default_chat_template_kwargs)


def _given_source(value: str) -> str:
    if "{" in value:
        return value
    if not Path(value).is_file():
        raise ConfigError(
            f"--chat-template {value} is not a file, and has no Jinja in it. "
            "Give a template's path or its text."
        )
    return read_text(Path(value))


def _model_sources(folder: Path, declared: str | list[dict[str, str]] | None) -> dict[str, str]:
    files = {file.stem: file for file in folder.glob("additional_chat_templates/*.jinja")}
    if (default := folder / "chat_template.jinja").exists():
        files["default"] = default
    if files:
        return {name: read_text(file) for name, file in files.items()}
    if isinstance(declared, str):
        return {"default": declared}
    return {entry["name"]: entry["template"] for entry in declared or ()}
