"""tokenmill's frontend: text to tokens and back, behind an OpenAI-compatible API.

`open_generator` gives the core, which turns prompts into deltas of text. `Api` puts OpenAI's
shapes on it. Neither needs HTTP.
"""

from tokenmill_frontend.api.openai.errors import error_reply
from tokenmill_frontend.api.openai.parsing import parse_request
from tokenmill_frontend.api.openai.requests import ChatRequest, CompletionRequest
from tokenmill_frontend.api.openai.service import Api
from tokenmill_frontend.chat.templates.messages import Message
from tokenmill_frontend.failures import GenerationFailed
from tokenmill_frontend.generation.generator import Generator, open_generator
from tokenmill_frontend.generation.output_processor import Delta
from tokenmill_frontend.generation.sampling_params import (
    RepetitionDetection,
    SamplingParams,
    StructuredOutputs,
)
from tokenmill_frontend.text.prompts import ChatOptions, Prompt

__all__ = [
    "Api",
    "ChatOptions",
    "ChatRequest",
    "CompletionRequest",
    "Delta",
    "GenerationFailed",
    "Generator",
    "Message",
    "Prompt",
    "RepetitionDetection",
    "SamplingParams",
    "StructuredOutputs",
    "error_reply",
    "open_generator",
    "parse_request",
]
