"""The requests of a benchmark, and when each is sent."""

import itertools
import math
import random
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

# Each is one token after a space in the usual vocabularies, so a prompt has nearly the length
# asked for without the server's tokenizer.
_COMMON_WORDS = """
    time year people way day man thing woman life child world school state family student group
    country problem hand part place case week company system program question work night point home
    water room mother area money story fact month book eye job word business side kind head house
    service friend father power hour game line end member law car city name team minute idea
"""
_WORDS = _COMMON_WORDS.split()


@dataclass(frozen=True)
class Workload:
    path: str
    input_len: int
    output_len: int
    prefix_len: int
    range_ratio: float
    fields: Mapping[str, Any]
    """Added to every request. They override the generated fields."""

    def requests(self, count: int, rng: random.Random) -> list[dict[str, Any]]:
        """Each call has a new prefix, so that no run finds the one before it in the cache."""
        prefix = rng.choices(_WORDS, k=self.prefix_len)
        return [self._request(prefix, rng) for _ in range(count)]

    def _request(self, prefix: list[str], rng: random.Random) -> dict[str, Any]:
        text = " ".join(prefix + rng.choices(_WORDS, k=self._length(self.input_len, rng)))
        chat = self.path.endswith("chat/completions")
        return {
            **({"messages": [{"role": "user", "content": text}]} if chat else {"prompt": text}),
            "max_tokens": self._length(self.output_len, rng),
            "stream_options": {"include_usage": True},
            **self.fields,
        }

    def _length(self, mean: int, rng: random.Random) -> int:
        spread = int(mean * self.range_ratio)
        return rng.randint(mean - spread, mean + spread)


def arrival_times(count: int, rate: float, rng: random.Random) -> list[float]:
    """Seconds from the start, in a Poisson process. At an infinite rate, all are zero."""
    if math.isinf(rate):
        return [0.0] * count
    return list(
        itertools.accumulate((rng.expovariate(rate) for _ in range(count - 1)), initial=0.0)
    )
