"""The part of tools/check/gpu.py that generates with a worker's runner, on random weights."""

import gc
import itertools
import json
import logging
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch

from tests.support.blocks import whole_table
from tests.support.gpu_kernels import MODELS, Ceilings, measure_ceilings, open_first_gpu
from tokenmill_config import Config, with_settings
from tokenmill_kernels.cuda.cases import Shapes
from tokenmill_protocol.messages import Admission, Chunk, ModelFacts, Sampling, Step, StepResult
from tokenmill_worker.startup.worker import start_runner

# Layers, whether the output is tied, and the share of the bandwidth that one stream should reach.
WHOLE_MODELS = {"Llama-3.2-1B": (16, True, 0.60), "Llama-3.1-8B": (32, False, 0.75)}
PROMPT_TARGET = 0.55
SHORT_PROMPT, LONG_PROMPT, NEW_TOKENS, STREAMS = 300, 8192, 128, 64
# Between logprobs in bfloat16 and in float32. Those of unrelated logits differ by about 1.
ALLOWED_MEAN_ERROR = 0.1


class Worker:
    """Plans steps as an engine would: a prompt in chunks, and the next step always ready."""

    def __init__(self, folder: Path, **settings: object) -> None:
        settings = {"model": str(folder), "load_format": "dummy", **settings}
        gc.collect()  # The last worker filled the GPU.
        self._runner, facts = start_runner(with_settings(Config(), settings))
        self.facts: ModelFacts = facts

    def generate(
        self, prompts: list[list[int]], count: int, sampling: Sampling
    ) -> tuple[list[list[Any]], list[float]]:
        """Each sequence's results, and the time at which each step ended."""
        planned = list(self._plan(prompts, count, sampling))
        steps, times = iter(planned), [time.perf_counter()]
        results: list[StepResult] = []
        for step in steps:
            for result in self._runner.run_ahead(step, lambda: next(steps, None)):
                results.append(result)
                times.append(time.perf_counter())
        self._runner.run(Step(list(range(len(prompts))), [], []))
        outcomes: list[list[Any]] = [[] for _ in prompts]
        for step, result in zip(planned, results, strict=True):
            for chunk, outcome in zip(step.chunks, result.chunks, strict=True):
                if outcome.failure:
                    raise RuntimeError(outcome.error)
                outcomes[chunk.id].append(outcome)
        return outcomes, times

    def _plan(self, prompts: list[list[int]], count: int, sampling: Sampling) -> Iterator[Step]:
        blocks, most = itertools.count(), self.facts.max_step_tokens
        for id, prompt in enumerate(prompts):
            own = list(itertools.islice(blocks, (len(prompt) + count) // self.facts.block_size + 1))
            if own[-1] >= self.facts.num_blocks:
                raise RuntimeError("This GPU's KV cache is too small for the benchmark.")
            admitted = [Admission(id, prompt.copy(), len(prompt), sampling)]
            for start in range(0, len(prompt), most):
                end = min(start + most, len(prompt))
                new = [] if start else whole_table(own)
                yield Step([], admitted, [Chunk(id, start, end - start, end == len(prompt), new)])
                admitted = []
        for sampled in range(count - 1):
            yield Step(
                [], [], [Chunk(id, len(p) + sampled, 1, True) for id, p in enumerate(prompts)]
            )


def write_config(folder: Path, shapes: Shapes, layers: int, tied: bool) -> None:
    config = {
        "model_type": "llama",
        "vocab_size": shapes.vocab,
        "hidden_size": shapes.width,
        "intermediate_size": next(m.columns // 2 for m in shapes.matrices if m.gated),
        "num_hidden_layers": layers,
        "num_attention_heads": shapes.query_heads,
        "num_key_value_heads": shapes.kv_heads,
        "head_dim": shapes.dim,
        "max_position_embeddings": 2 * LONG_PROMPT,
        "tie_word_embeddings": tied,
    }
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "tokenizer.json").touch()


def random_prompts(vocab: int, count: int, length: int) -> list[list[int]]:
    return np.random.default_rng(0).integers(0, vocab, (count, length)).tolist()


def repeats(worker: Worker) -> bool:
    prompts = random_prompts(worker.facts.vocab_size, STREAMS, SHORT_PROMPT)

    def first_answer(batch: list[list[int]], logprobs: int | None) -> list[Any]:
        return worker.generate(batch, NEW_TOKENS // 4, Sampling(seed=1, logprobs=logprobs))[0][0]

    alone, together = first_answer(prompts[:1], 1), first_answer(prompts, 1)
    # Without logprobs, a step is launched before the host knows its tokens.
    ahead = first_answer(prompts, None)
    same = alone == together and [o.tokens for o in alone] == [o.tokens for o in ahead]
    print(f"  alone and among {STREAMS} streams: {'the same bits' if same else 'DIFFERENT'}")
    return same


def prompt_logprobs(worker: Worker) -> np.ndarray:
    prompts = random_prompts(worker.facts.vocab_size, 1, SHORT_PROMPT)
    (outcomes,), _ = worker.generate(prompts, 1, Sampling(prompt_logprobs=0))
    return np.array([score.logprob for outcome in outcomes for score in outcome.prompt_logprobs])


def benchmark(worker: Worker, shapes: Shapes, name: str, ceilings: Ceilings) -> None:
    layers, _, target = WHOLE_MODELS[name]
    *in_layer, in_output = (matrix.columns * matrix.depth for matrix in shapes.matrices)
    kv_bytes = worker.facts.kv_bytes / worker.facts.num_blocks / worker.facts.block_size
    for streams in (1, STREAMS):
        prompts = random_prompts(shapes.vocab, streams, SHORT_PROMPT)
        _, times = worker.generate(prompts, NEW_TOKENS, Sampling(temperature=0))
        seconds = statistics.median(np.diff(times[-NEW_TOKENS:]))
        cached = streams * (SHORT_PROMPT + NEW_TOKENS / 2) * kv_bytes
        share = (2 * (layers * sum(in_layer) + in_output) + cached) / seconds
        print(
            f"  {streams} at once: {streams / seconds:.0f} tokens/s, "
            f"{share / ceilings.bytes_per_second:.0%} of the bandwidth"
            + (f" (target {target:.0%})" if streams == 1 else "")
        )

    prompts = random_prompts(shapes.vocab, 1, LONG_PROMPT)
    runs = [worker.generate(prompts, 1, Sampling(temperature=0))[1] for _ in range(3)]
    seconds = statistics.median(times[-1] - times[0] for times in runs)
    attention = LONG_PROMPT * shapes.query_heads * shapes.dim
    share = 2 * layers * LONG_PROMPT * (sum(in_layer) + attention) / seconds
    print(
        f"  a prompt of {LONG_PROMPT}: {LONG_PROMPT / seconds:.0f} tokens/s, "
        f"{share / ceilings.flops_per_second:.0%} of the matmul rate (target {PROMPT_TARGET:.0%})"
    )


def check(folder: Path, name: str, ceilings: Ceilings, compare: bool) -> bool:
    write_config(folder, MODELS[name], *WHOLE_MODELS[name][:2])
    started = time.monotonic()
    worker = Worker(folder, backend="cuda")
    cached = worker.facts.num_blocks * worker.facts.block_size
    print(f"{name}: ready in {time.monotonic() - started:.0f} s, with {cached} tokens of KV cache")
    passed = repeats(worker)
    benchmark(worker, MODELS[name], name, ceilings)
    if compare:
        ours = prompt_logprobs(worker)
        del worker
        theirs = prompt_logprobs(Worker(folder, backend="reference", dtype="float32"))
        error = float(np.abs(ours - theirs).mean())
        print(f"  logprobs differ from the float32 reference's by {error:.3f} on average")
        passed &= error <= ALLOWED_MEAN_ERROR
    return passed


def main() -> int:
    ceilings = measure_ceilings(open_first_gpu(torch.bfloat16))
    with tempfile.TemporaryDirectory() as folder:
        passed = [check(Path(folder), name, ceilings, i == 0) for i, name in enumerate(MODELS)]
    return int(not all(passed))


if __name__ == "__main__":
    logging.basicConfig(format="  %(message)s")
    sys.exit(main())
