"""Fields of vLLM and OpenAI that would change a reply, and that tokenmill cannot honour.

Ignored as unknown fields are, they would give an answer that only seems to follow them.
"""

from typing import Annotated, Any

import msgspec

from tokenmill_protocol.validation import InvalidRequest

Unsupported = Annotated[
    Any, msgspec.Meta(description="Not supported. Any value that asks for something gets a 400.")
]

_LEAVE_OUT = "Leave it out."
_USE_TOOLS = "Use tools and tool_choice."
_USE_PROMPT_LOGPROBS = "Use prompt_logprobs, which scores the whole prompt."
_NO_PLUGINS = "There are no plugins to read it."
_NO_TAGS = "Use tools, or a Lark grammar."

# Each has the values, beside None, at which it asks for nothing, and the way out.
_FIELDS: dict[str, tuple[tuple[object, ...], str]] = {
    "audio": (({},), _LEAVE_OUT),
    "ec_transfer_params": (({},), _LEAVE_OUT),
    "extra_args": (({},), _NO_PLUGINS),
    "flat_logprobs": ((False,), _LEAVE_OUT),
    "function_call": (("none", "auto"), _USE_TOOLS),
    "functions": (([],), _USE_TOOLS),
    "kv_transfer_params": (({},), _LEAVE_OUT),
    "logits_processors": (([],), _NO_PLUGINS),
    "logprob_token_ids": (([],), "Ask for more alternatives, or score each token in a prompt."),
    "modalities": (([], ["text"]), "Only text can be generated."),
    "moderation": (({}, False), _LEAVE_OUT),
    "prompt_embeds": (("", []), "Send text or token ids."),
    "prompt_logprob_start": ((0,), _USE_PROMPT_LOGPROBS),
    "prompt_logprob_token_ids": (([],), _USE_PROMPT_LOGPROBS),
    "return_weight_versions": ((False,), "A server has one version of its weights for life."),
    "structural_tag": (("",), _NO_TAGS),
    "suffix": (("",), "Write the model's fill-in-the-middle tokens in the prompt."),
    "thinking_token_budget": ((-1,), "Limit the whole reply with max_tokens."),
    "trace_decode_token_ids": (([],), "Put the tokens in the prompt, and use prompt_logprobs."),
    "use_beam_search": ((False,), "Use n, and pick a choice."),
    "vllm_xargs": (({},), _NO_PLUGINS),
    "watermarking": ((False,), _LEAVE_OUT),
    "web_search_options": ((), _LEAVE_OUT),
}


def refuse_unsupported(fields: msgspec.Struct, within: str | None = None) -> None:
    """`within` is the request's field that holds these, if they are not its own."""
    for name, (idle, way_out) in _FIELDS.items():
        value = getattr(fields, name, None)
        if value is not None and value not in idle:
            path = f"{within}.{name}" if within else name
            raise InvalidRequest(within or name, f"{path} is not supported. {way_out}")
