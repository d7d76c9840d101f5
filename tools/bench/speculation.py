"""Measure what speculation gains on real text, and check that it changes no answer.

python -m tools.bench.speculation MODEL '{"method": "ngram"}'
"""

import argparse
import asyncio
import shlex
import sys
import time
from typing import NamedTuple

from tests.support import ROOT
from tokenmill.client.api import Server, choices
from tools.bench.workloads import OURS, started

_LICENSE = (ROOT / "LICENSE").read_text()
_PASSAGE = " ".join(_LICENSE[_LICENSE.index("Unless required by") :].split()[:150])
_STOCK = """[
  {"name": "flour", "qty": 12, "unit": "kg", "shelf": "A1"},
  {"name": "sugar", "qty": 5, "unit": "kg", "shelf": "A2"},
  {"name": "olive oil", "qty": 3, "unit": "litres", "shelf": "B4"},
  {"name": "yeast", "qty": 250, "unit": "g", "shelf": "C1"}
]"""
_QUESTIONS = [
    "Explain how a water mill works.",
    "Write a Python function that checks whether a number is prime.",
    "What should I pack for a week of hiking?",
    "Write a short story about a lighthouse keeper.",
]


class Task(NamedTuple):
    prompts: list[str]
    at_once: int = 1
    temperature: float = 0
    expected: str = ""
    """Text that the answer must contain to show that the model did the task."""


TASKS = {
    "quoting": Task([f"Repeat this text word for word:\n\n{_PASSAGE}"], expected=_PASSAGE[-80:]),
    "editing": Task(
        [f'Rename the key "qty" to "quantity" in this JSON:\n\n{_STOCK}\n'],
        expected=_STOCK.replace("qty", "quantity"),
    ),
    "questions": Task(_QUESTIONS),
    "questions, sampled": Task(_QUESTIONS, temperature=0.8),
    "questions, 16 streams": Task(_QUESTIONS * 4, at_once=16, temperature=0.8),
}


class Answers(NamedTuple):
    texts: list[str]
    seconds: float
    decode_seconds: float
    """From the first text of any answer. For a single prompt, that leaves out the prefill."""


async def ask(url: str, prompts: list[str], first_seed: int, **fields: object) -> Answers:
    arrivals: list[float] = []
    async with Server(url, None).connect() as client:

        async def one(seed: int, prompt: str) -> str:
            body = {"messages": [{"role": "user", "content": prompt}], "seed": seed, **fields}
            text = ""
            async for chunk in client.stream("/v1/chat/completions", body):
                text += "".join(choice["delta"].get("content") or "" for choice in choices(chunk))
                if text:
                    arrivals.append(time.perf_counter())
            return text

        start = time.perf_counter()
        texts = await asyncio.gather(*(one(*each) for each in enumerate(prompts, first_seed)))
        end = time.perf_counter()
        return Answers(texts, end - start, end - min(arrivals, default=start))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model")
    parser.add_argument("speculative_config")
    parser.add_argument("--tasks", nargs="*", choices=TASKS, default=list(TASKS))
    parser.add_argument("--max-tokens", type=int, default=256)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    command = f"{OURS} {shlex.quote(arguments.model)}"
    flag = f"--speculative-config {shlex.quote(arguments.speculative_config)}"

    print("| task | plain, s | speculative, s | speed-up | after the first token |")
    print("| --- " * 5 + "|")
    with started(command) as plain, started(f"{command} {flag}") as speculative:
        for task in arguments.tasks:
            prompts, at_once, temperature, expected = TASKS[task]
            fields = {"temperature": temperature, "max_tokens": arguments.max_tokens}
            slow, fast = [], []
            # Interleaved, so that a change in the machine's speed affects every case equally.
            for first in range(0, arguments.rounds * len(prompts), at_once):
                some = (arguments.rounds * prompts)[first : first + at_once]
                fields["cache_salt"] = f"{task} {first}"  # No round hits the prefix cache.
                slow.append(asyncio.run(ask(plain.url, some, first, **fields)))
                fast.append(asyncio.run(ask(speculative.url, some, first, **fields)))
                if fast[-1].texts != slow[-1].texts:
                    sys.exit(f"Speculation changed an answer of the task {task!r}.")
            without, with_drafts = (sum(each.seconds for each in side) for side in (slow, fast))
            before, after = (sum(each.decode_seconds for each in side) for side in (slow, fast))
            ratios = f"{without / with_drafts:.2f} | {before / after:.2f}"
            cells = f"{without:.1f} | {with_drafts:.1f} | {ratios}"
            done = all(expected in text for each in slow for text in each.texts)
            print(f"| {task}{'' if done else ', cut off or wrong'} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
