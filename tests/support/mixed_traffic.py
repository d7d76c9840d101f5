"""A tiny model that every feature applies to, requests that mix them, and answers to compare."""

import json
import random
import shutil
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import httpx

from tests.support.adapters import write_adapter
from tokenmill_config import ModelConfig
from tokenmill_hub.model_files import locate_tokenizer

Json = dict[str, Any]

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
# The first layer sees every key, and the second a window that ends inside a block.
CONFIG: Json = {
    "model_type": "qwen2",
    "vocab_size": 49152,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 384,
    "use_sliding_window": True,
    "sliding_window": 21,
    "max_window_layers": 1,
    "eos_token_id": 2,
}
BLOCK_BYTES = 4096
ADAPTER_RANKS = {"a": 16, "b": 3, "c": 8}
_NO_REUSE = httpx.Limits(max_connections=None, max_keepalive_connections=0)
HTTP = httpx.Client(timeout=300, trust_env=False, limits=_NO_REUSE)

_WORDS = ["the", "mill", "river", "wheel", "turns", "all", "winter", "café", "水车", "🙂", "\n"]


def write_model(folder: Path) -> list[object]:
    """With its adapters. Returns the flags that serve them, with random weights, quantised."""
    (model := folder / "model").mkdir()
    (model / "config.json").write_text(json.dumps(CONFIG))
    for file in locate_tokenizer(ModelConfig(model=TOKENIZER)).glob("tokenizer*"):
        shutil.copy(file, model)
    for seed, (name, rank) in enumerate(ADAPTER_RANKS.items()):
        write_adapter(folder / name, CONFIG, rank, seed)
    return [
        *(model, "--load-format", "dummy", "--quantization", "int4", "--cpu-threads", 1),
        *("--enable-auto-tool-choice", "--tool-call-parser", "hermes"),
        *("--enable-lora", "--allow-runtime-lora-updating", "--allowed-lora-dirs", folder),
        *("--lora-modules", *(f"{name}={folder / name}" for name in ADAPTER_RANKS)),
    ]


def under_pressure(speculation: Json, blocks: int) -> list[object]:
    """Flags for small steps, few blocks, and fewer slots than adapters. PYTHONPATH needs `ROOT`."""
    copies = 2 if "model" in speculation else 1
    return [
        *("--kv-cache-memory-bytes", copies * blocks * BLOCK_BYTES, "--max-loras", 2),
        *("--max-num-batched-tokens", 37, "--scheduling-policy", "priority"),
        *("--speculative-config", json.dumps(speculation | {"num_speculative_tokens": 3})),
        *("--distributed-executor-backend", "tests.support.drafting_worker.DraftingExecutor"),
    ]


PLAIN = ["--no-enable-prefix-caching", "--no-async-scheduling", "--kv-cache-memory-bytes", "4M"]
"""Flags under which a request is prefilled in one step, with no draft tokens and no preemption."""


def random_request(seed: int) -> Json:
    """Seeds that are near each other share the starts of their prompts."""
    rng = random.Random(seed)

    def sometimes(chance: float, **fields: object) -> Json:
        return fields if rng.random() < chance else {}

    def text(source: random.Random, most: int) -> str:
        return " ".join(source.choices(_WORDS, k=source.randint(1, most)))

    prompt = f"{text(random.Random(seed // 64 * 4 + rng.randrange(4)), 60)} {text(rng, 15)}"
    body: Json = {"seed": seed, "max_tokens": rng.randint(1, 64), "return_token_ids": True}
    # Random weights give nearly equal logits, so only at a low temperature do they decide a token.
    body |= {"temperature": rng.choice([0, 0.01, 0.03, 1]), "stream": rng.random() < 0.6}
    body |= {"priority": rng.randint(-2, 2), "n": rng.choice([1, 1, 1, 2, 4])}
    body |= sometimes(0.5, model=rng.choice(list(ADAPTER_RANKS)))
    body |= sometimes(0.3, top_k=20) | sometimes(0.2, top_p=0.9) | sometimes(0.1, min_p=0.1)
    body |= sometimes(0.2, frequency_penalty=0.02, presence_penalty=0.01)
    body |= sometimes(0.2, repetition_penalty=1.1) | sometimes(0.1, cache_salt=str(seed % 3))
    body |= sometimes(0.3, stop=["ing", f"e {rng.choice('acst')}"])
    body |= sometimes(0.15, prompt_logprobs=rng.randrange(3))
    if chat := rng.random() < 0.5:
        body["messages"] = [{"role": "user", "content": prompt}]
        body |= sometimes(0.7, logprobs=True, top_logprobs=rng.randrange(3))
    else:
        body["prompt"] = prompt if rng.random() < 0.8 else [prompt, text(rng, 15)]
        body |= sometimes(0.7, logprobs=rng.randrange(3)) | sometimes(0.1, echo=True)

    items = {"enum": [f"mill {seed}", "river"]}
    array = {"type": "array", "items": items, "minItems": rng.randint(1, 6), "maxItems": 6}
    schema = {"type": "object", "properties": {"seen": array}, "required": ["seen"]}
    tool = {"type": "function", "function": {"name": "note", "parameters": schema}}
    named = {"type": "function", "function": {"name": "note"}}
    tools = {"tools": [tool], "tool_choice": rng.choice(["auto", "required", named])}
    few = rng.sample(range(1000, 2000), 3)
    constraints: list[Json] = [
        {"min_tokens": body["max_tokens"] // 2, "bad_words": ["mill"]},
        {"logit_bias": {str(token): 0.5 for token in few}, "stop_token_ids": few[:1]},
        {"allowed_token_ids": few},
        {"structured_outputs": {"json": schema}},
        {"structured_outputs": {"regex": f"({seed % 1000}[ab] ){{12}}"}},
        tools if chat else {"structured_outputs": {"choice": [f"mill {seed}", "river"]}},
    ]
    return body | rng.choice(constraints)


def route(url: str, body: Json) -> str:
    return f"{url}/v1/{'chat/' if 'messages' in body else ''}completions"


def ask(url: str, body: Json, on_chunk: Callable[[], None] = lambda: None) -> Json:
    """What must repeat in the reply, however a stream was cut into chunks."""
    answer: Json = {}
    with HTTP.stream("POST", route(url, body), json=body) as reply:
        if reply.status_code != 200:
            raise RuntimeError(f"{reply.status_code} {reply.read().decode()} for {body}")
        # Not `iter_lines`, which would also split at the line separators in a token's text.
        rest = b""
        for piece in reply.iter_bytes() if body.get("stream") else [reply.read() + b"\n"]:
            *lines, rest = (rest + piece).split(b"\n")
            for line in lines:
                if (data := line.removeprefix(b"data: ")).startswith(b"{"):
                    answer = _joined(answer, _repeatable(json.loads(data), body))
                    on_chunk()
    if not answer or not all(choice["finish_reason"] for choice in answer["choices"]):
        raise RuntimeError(f"The reply ended before the answer did, for {body}")
    return answer


def _repeatable(chunk: Json, body: Json) -> Json:
    if "error" in chunk:
        raise RuntimeError(f"{chunk} for {body}")
    (chunk.get("usage") or {}).pop("prompt_tokens_details", None)
    return {key: chunk[key] for key in chunk.keys() - {"id", "created", "object", "model"}}


def _joined(old: Any, new: Any) -> Any:
    match old, new:
        case dict(), dict():
            return old | {key: _joined(old.get(key), value) for key, value in new.items()}
        case [{"index": _}, *_], list():
            return _by_index([*old, *new])
        case (str(), str()) | (list(), list()):
            return old + new
    return old if new is None else new


def _by_index(pieces: Sequence[Json]) -> list[Json]:
    whole: dict[int, Json] = {}
    for piece in pieces:
        whole[piece["index"]] = _joined(whole.get(piece["index"]), piece)
    return [whole[index] for index in sorted(whole)]
