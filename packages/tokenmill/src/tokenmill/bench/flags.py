"""The flags of `tokenmill bench`, under the names that `vllm bench serve` has for them."""

import argparse
import json
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from tokenmill_config import ConfigError
from tokenmill_config.folders import user_path
from tokenmill_config.sources.flag_parser import FlagParser

T = TypeVar("T")

BACKENDS = {
    "vllm": "/v1/completions",
    "openai": "/v1/completions",
    "openai-chat": "/v1/chat/completions",
}
SAMPLING = {"temperature": float, "top_p": float, "top_k": int, "min_p": float}


def parse_flags(parser: FlagParser, argv: Sequence[str]) -> argparse.Namespace:
    if argv and not argv[0].startswith("-"):
        if argv[0] != "serve":
            raise ConfigError(
                f"There is no `bench {argv[0]}`. `tokenmill bench` measures a server."
            )
        argv = argv[1:]
    _add_server(parser.add_argument_group("The server").add_argument)
    _add_load(parser.add_argument_group("The load; several values make a sweep").add_argument)
    _add_requests(parser.add_argument_group("The requests").add_argument)
    _add_output(parser.add_argument_group("The results").add_argument)
    # Prompts need no tokenizer, and every latency is reported, so these of vLLM's are ignored.
    parser.add_argument("--tokenizer", "--percentile-metrics", help=argparse.SUPPRESS)
    parser.add_argument("--trust-remote-code", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse(argv)
    if len(arguments.max_concurrency) > 1 and len(arguments.request_rate) > 1:
        raise ConfigError("Sweep either --max-concurrency or --request-rate, not both.")
    return arguments


def _add_server(add: Callable[..., object]) -> None:
    add(
        "--base-url", "--url", metavar="URL", help="The server's URL, instead of --host and --port."
    )
    add("--host", default="127.0.0.1", help="(default: %(default)s)")
    add("--port", type=int, default=8000, help="(default: %(default)s)")
    add("--api-key", metavar="KEY", help="By default, OPENAI_API_KEY.")
    add("--model", metavar="NAME", help="By default, the server's first model.")
    add("--served-model-name", metavar="NAME", help="The name to send, instead of --model.")
    add("--backend", choices=BACKENDS, default="openai", help="`openai-chat` sends chats.")
    add("--endpoint", metavar="PATH", help="The route, instead of the backend's.")
    add(
        "--timeout",
        type=_seconds,
        default=600.0,
        metavar="SECONDS",
        help="A request fails if it receives nothing for this long. (default: 600)",
    )


def _add_load(add: Callable[..., object]) -> None:
    add(
        "--max-concurrency",
        type=_count,
        nargs="+",
        default=[None],
        metavar="N",
        help="The maximum number of requests in flight. By default there is no limit.",
    )
    add(
        "--request-rate",
        type=_rate,
        nargs="+",
        default=[math.inf],
        metavar="RATE",
        help="Requests per second, arriving as a Poisson process. By default, all at the start.",
    )
    add(
        "--num-prompts",
        type=_count,
        metavar="N",
        help="Requests in a run. By default 64, or four times the concurrency if that is more.",
    )
    add("--num-warmups", type=_natural, default=1, metavar="N", help="Untimed warm-up requests.")
    add("--seed", type=int, help="Seeds prompts and arrivals. By default a new one each time.")


def _add_requests(add: Callable[..., object]) -> None:
    add("--dataset-name", choices=["random"], help="Prompts are random words.")
    for name, kind, default, meaning in (
        ("input-len", _count, 1024, "Tokens in a prompt, after the prefix."),
        ("output-len", _count, 128, "Tokens in an answer."),
        ("prefix-len", _natural, 0, "Tokens that all prompts begin with."),
        ("range-ratio", _ratio, 0.0, "Lengths vary uniformly by this fraction, up and down."),
    ):
        meaning += " (default: %(default)s)"
        add(f"--{name}", f"--random-{name}", type=kind, default=default, metavar="N", help=meaning)
    add(
        "--ignore-eos",
        action=argparse.BooleanOptionalAction,
        default=True,
        help="Generate every answer to --output-len, past end-of-sequence. On by default.",
    )
    for name, kind in SAMPLING.items():
        add(f"--{name.replace('_', '-')}", type=kind, metavar="N", help="By default, the server's.")
    add(
        "--extra-body",
        type=_json_object,
        default={},
        metavar="JSON",
        help="More fields for every request, such as a `response_format`.",
    )


def _add_output(add: Callable[..., object]) -> None:
    add(
        "--metric-percentiles",
        type=_percentiles,
        default=[90.0, 99.0],
        metavar="P,P",
        help="Percentiles to report beside the mean and the median. (default: 90,99)",
    )
    add("--result-filename", type=user_path, metavar="FILE", help="Write the results as JSON.")
    add("--save-result", action="store_true", help="Write them to bench-DATE-TIME.json.")
    add(
        "--result-dir", type=user_path, default=".", metavar="DIR", help="The result file's folder."
    )
    add(
        "--plot",
        type=user_path,
        metavar="FILE",
        help="Plot latency against throughput, as PNG, SVG or PDF.",
    )
    add("--disable-tqdm", action="store_true", help="Show no progress bar.")


def _checked(read: Callable[[str], T], valid: Callable[[T], bool], kind: str) -> Callable[[str], T]:
    def convert(text: str) -> T:
        try:
            if valid(value := read(text)):
                return value
        except ValueError:
            pass
        raise argparse.ArgumentTypeError(f"{text!r} is not {kind}")

    return convert


_count = _checked(int, lambda n: n > 0, "a whole number above 0")
_natural = _checked(int, lambda n: n >= 0, "a whole number, 0 or more")
_rate = _checked(float, lambda x: x > 0, "a number above 0, or inf")
_seconds = _checked(float, lambda x: 0 < x < math.inf, "a number above 0")
_ratio = _checked(float, lambda x: 0 <= x < 1, "at least 0 and below 1")
_json_object: Callable[[str], Any] = _checked(
    json.loads, lambda value: isinstance(value, dict), "a JSON object"
)
_percentiles = _checked(
    lambda text: [float(part) for part in text.split(",")],
    lambda shares: all(0 <= share <= 100 for share in shares),
    "a list of percentiles such as 90,99",
)
