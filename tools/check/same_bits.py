"""Check that another installation gives the same tokens and logprob bits as this one.

    python -m tools.check.same_bits OTHER [--only MODEL ...] [-- flags of tokenmill serve]

OTHER is that installation's `tokenmill` command, or its Python. Both serve a real model and a
random model of each family, with and without int8, and answer the same requests over HTTP. The
long prompt and the long answers are each over ten times as long as a family's sliding window.
"""

import argparse
import contextlib
import itertools
import json
import os
import random
import shutil
import sys
import tempfile
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import httpx
import tokenizers
import transformers

from services.worker.tests.support.tiny_checkpoints import FAMILIES, SIZES, save
from tests.support.fleet import Service, free_port, wait_until
from tests.support.tiny_llama import SMOL

Json = dict[str, Any]

CONTEXT = 640
TIMEOUT = 900
"""Seconds for a start or a request, which are slow for a large model or on a busy machine."""
WEIGHTS = {"bfloat16": [], "int8": ["--quantization", "int8"]}
# A small token budget splits prefills into chunks, and puts them in steps with decodes.
FLAGS = ["--max-model-len", CONTEXT, "--max-num-batched-tokens", 100]
FLAGS += ["--kv-cache-memory-bytes", "128M", "--host", "127.0.0.1"]
COMPARED = ("token_ids", "logprobs", "prompt_logprobs")


class NoAnswer(Exception):
    """A server did not start, refused a request, or left out what is to be compared."""


def serve_command(program: str) -> list[str]:
    found = shutil.which(program)
    if found is None:
        raise argparse.ArgumentTypeError(f"{program} is not a program")
    path = Path(found).absolute()  # Not resolved, since an environment's Python is a link.
    if path.parent.samefile(Path(sys.executable).parent):
        raise argparse.ArgumentTypeError(f"{program} belongs to this installation")
    return [str(path), *(["-m", "tokenmill"] if path.name.startswith("python") else []), "serve"]


def write_random_model(folder: Path, family: str) -> list[object]:
    """Write the worker tests' model of that family, with a longer context. Return its flags."""
    fields, longer = FAMILIES[family], {"max_position_embeddings": CONTEXT}
    if "text_config" in fields:
        longer = {"text_config": fields["text_config"] | longer}
    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()  # It warns of the rows' RoPE settings.
    save(folder / "model", family, **fields | longer)
    # The tokenizer has its own folder, since beside config.json it would be read as the family's.
    words = {f"w{token}": token for token in range(SIZES["vocab_size"])}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, unk_token="w0"))
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
    return [folder / "model", "--tokenizer", folder]


def request_rounds() -> list[dict[str, Json]]:
    """The requests of a round run together. The second round finds the first's prefix cached."""
    tokens = random.Random(0).choices(range(3, SIZES["vocab_size"]), k=400)
    greedy, seeded = {"temperature": 0}, {"temperature": 0.9, "seed": 1}
    filtered = seeded | {"top_k": 40, "top_p": 0.9, "min_p": 0.01, "repetition_penalty": 1.1}

    def request(prompt: list[int], max_tokens: int, **fields: object) -> Json:
        always = {"logprobs": 3, "ignore_eos": True, "return_token_ids": True}
        return {"prompt": prompt, "max_tokens": max_tokens, **always, **fields}

    return [
        {
            "long prompt": request(tokens, 130, prompt_logprobs=3, **greedy),
            "long greedy answer": request(tokens[5:12], 270, **greedy),
            "long seeded answer": request(tokens[20:50], 270, prompt_logprobs=0, **seeded),
            "two filtered answers": request(tokens[60:140], 70, n=2, **filtered),
        },
        {"cached prefix": request(tokens[:333] + tokens[:9], 30, **seeded)},
    ]


@contextlib.contextmanager
def serving(command: Sequence[object]) -> Iterator[Service]:
    # Neither the working directory nor PYTHONPATH may lend this tree's code to the other server.
    variables = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    with tempfile.TemporaryDirectory() as folder:
        port, log = free_port(), Path(folder, "log")
        server = Service([*command, "--port", port], log, port, cwd=folder, env=variables)
        try:
            yield server
        finally:
            server.process.terminate()
            server.process.wait()


def ask(server: Service, request: Json) -> list[Json]:
    """Return the parts of each choice that are compared."""
    reply = httpx.post(
        f"{server.url}/v1/completions", json=request, timeout=TIMEOUT, trust_env=False
    )
    if reply.status_code != 200:
        raise NoAnswer(f"status {reply.status_code}: {reply.text}")
    choices = [{key: each.get(key) for key in COMPARED} for each in reply.json()["choices"]]
    for choice in choices:
        asked = [key for key in COMPARED if key == "token_ids" or key in request]
        if missing := [key for key in asked if not choice[key]]:
            raise NoAnswer(f"the reply has no {missing[0]}")
    return choices


def answers(command: Sequence[object]) -> dict[str, list[Json]]:
    found = {}
    try:
        with serving(command) as server, ThreadPoolExecutor() as threads:
            wait_until(lambda: server.health() == 200 or server.process.poll() is not None, TIMEOUT)
            server.says("tokenmill is ready")
            for requests in request_rounds():
                replies = threads.map(ask, itertools.repeat(server), requests.values())
                found.update(zip(requests, replies, strict=True))
    except (NoAnswer, RuntimeError, TimeoutError, httpx.HTTPError) as error:
        raise NoAnswer(f"{error}\nThe server was {' '.join(map(str, command))}") from None
    return found


def leaves(value: object, path: str = "") -> Iterator[tuple[str, object]]:
    """Yield every number and string in a JSON value, with its path."""
    if not isinstance(value, dict | list):
        yield path, value
        return
    for key, item in value.items() if isinstance(value, dict) else enumerate(value):
        yield from leaves(item, f"{path}/{key}")


def compare(ours: dict[str, list[Json]], theirs: dict[str, list[Json]]) -> tuple[bool, str]:
    """Return whether they are the same, and a line that says so."""
    here, there = dict(leaves(ours)), dict(leaves(theirs))
    # JSON spells two floats alike only if their bits are alike, whereas 0.0 == -0.0.
    differing = [p for p in here | there if json.dumps(here.get(p)) != json.dumps(there.get(p))]
    if differing:
        path = differing[0]
        return False, (
            f"DIFFERENT in {len(differing)} of {len(here)} values; "
            f"{path[1:]} is {here.get(path)!r} here and {there.get(path)!r} there"
        )
    tokens = sum(len(choice["token_ids"]) for choices in ours.values() for choice in choices)
    logprobs = sum(isinstance(value, float) for value in here.values())
    return True, f"the same {tokens} tokens and {logprobs} logprobs"


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("other", type=serve_command, metavar="OTHER")
    parser.add_argument(
        "--only",
        nargs="+",
        default=[SMOL, *FAMILIES],
        metavar="MODEL",
        help=f"hub names, folders, or families: {', '.join(FAMILIES)}",
    )
    parser.add_argument("--weights", nargs="+", choices=list(WEIGHTS), default=list(WEIGHTS))
    end = sys.argv.index("--") if "--" in sys.argv else len(sys.argv)
    options, extra_flags = parser.parse_args(sys.argv[1:end]), sys.argv[end + 1 :]

    commands = [[sys.executable, "-m", "tokenmill", "serve"], options.other]
    failures = 0
    with tempfile.TemporaryDirectory() as scratch:
        for name in options.only:
            if name in FAMILIES:
                model = write_random_model(Path(scratch, name), name)
            else:
                model = [Path(name).absolute() if Path(name).is_dir() else name]
            for weights in options.weights:
                flags = [*model, *FLAGS, *WEIGHTS[weights], *extra_flags]
                try:
                    same, line = compare(*(answers([*command, *flags]) for command in commands))
                except NoAnswer as error:
                    same, line = False, f"FAILED: {error}"
                failures += not same
                print(f"{name}, {weights}: {line}", flush=True)
    total = len(options.only) * len(options.weights)
    print(f"{total - failures} of {total} are the same.")
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
