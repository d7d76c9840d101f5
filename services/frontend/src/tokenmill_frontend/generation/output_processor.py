"""One answer in the making: the engine's outputs in, deltas of text out."""

from collections.abc import Sequence
from typing import Literal

import msgspec

from tokenmill_frontend.generation.repetition import Repetitions
from tokenmill_frontend.generation.sampling_params import SamplingParams
from tokenmill_frontend.text.detokenizer import Detokenizer
from tokenmill_frontend.text.stop_strings import StopStrings
from tokenmill_protocol.messages import Logprobs, Output

_Finish = Literal["stop", "length", "repetition"]


class Delta(msgspec.Struct, gc=False):
    """What one choice has gained. Joined in order, a choice's deltas are its answer."""

    index: int
    """The prompt's place in the request times `n`, plus the choice's place among the `n`."""
    first: bool
    text: str
    tokens: list[int]
    offsets: list[int]
    """Where in the answer's text each token begins."""
    logprobs: list[Logprobs] | None
    prompt_logprobs: Sequence[Logprobs] | None
    """In the first delta: one for each prompt token after the first."""
    cached_tokens: int
    """Meaningful in the first delta."""
    finish_reason: _Finish | None
    stop_reason: str | int | None
    """The stop string or stop token that ended the answer. None for end-of-sequence."""

    def followed_by(self, later: "Delta") -> "Delta":
        return msgspec.structs.replace(
            self,
            text=self.text + later.text,
            tokens=self.tokens + later.tokens,
            offsets=self.offsets + later.offsets,
            logprobs=self.logprobs and self.logprobs + (later.logprobs or []),
            finish_reason=later.finish_reason,
            stop_reason=later.stop_reason,
        )


class Choice:
    """Goes token by token, so the result does not depend on how the engine groups tokens."""

    def __init__(
        self,
        index: int,
        params: SamplingParams,
        detokenizer: Detokenizer,
        eos_ids: frozenset[int],
    ) -> None:
        self._index = index
        self._params = params
        self._eos_ids = eos_ids
        self._detokenizer = detokenizer
        self._stops = StopStrings(
            params.stop_strings, include_match=params.include_stop_str_in_output
        )
        asked = params.repetition_detection
        self._repetitions = Repetitions(asked) if asked and asked.max_pattern_size else None
        self._first = True
        self._token_count = 0
        self._text_length = 0

    def advance(self, output: Output) -> Delta:
        """Take an output that is not a failure. After a `finish_reason` there must be no more."""
        tokens, params = output.tokens, self._params
        finish: _Finish | None = None
        stop_reason: str | int | None = None
        spoken = len(tokens)
        if output.finish == "length":
            finish = "length"
        elif output.finish == "stop":
            finish = "stop"
            stop_reason = None if tokens[-1] in self._eos_ids else tokens[-1]
            spoken -= not params.include_stop_str_in_output

        text, offsets = "", []
        for place, token in enumerate(tokens):
            offsets.append(self._text_length)
            self._token_count += 1
            if place == spoken:
                break
            piece = self._detokenizer.feed(token)
            self._text_length += len(piece)
            safe, match = self._stops.feed(piece, armed=self._token_count > params.min_tokens)
            text += safe
            if match is not None:
                finish, stop_reason, tokens = "stop", match, tokens[: place + 1]
                break
            if self._repetitions and self._repetitions.feed(token):
                ends_anyway = finish and place == len(tokens) - 1
                if self._token_count >= params.min_tokens and not ends_anyway:
                    finish, stop_reason = "repetition", "repetition_detected"
                    tokens = tokens[: place + 1]
                    break
        if finish:
            text += self._stops.flush()

        first, self._first = self._first, False
        return Delta(
            self._index,
            first,
            text if params.detokenize else "",
            tokens,
            offsets,
            output.logprobs and output.logprobs[: len(tokens)],
            output.prompt_logprobs,
            output.cached_tokens,
            finish,
            stop_reason,
        )
