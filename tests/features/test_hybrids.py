"""A model with recurrent layers gives the same bits however its requests are run."""

import json
import os
import random
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from services.worker.tests.support.tiny_checkpoints import FAMILIES, RECURRENT, save
from tests.support import ROOT
from tests.support.fleet import Fleet
from tests.support.in_process import InProcess
from tests.support.mixed_traffic import PLAIN, TOKENIZER, ask
from tokenmill_config import ConfigError, ModelConfig
from tokenmill_hub.model_files import locate_tokenizer
from tokenmill_protocol.messages import Generate, Sampling
from tokenmill_worker.speculation.cost_model import StepTimes
from tokenmill_worker.startup import speculation

LENGTH = 320
# One for each kind of recurrence.
HYBRIDS = ["qwen3_next", *(pytest.param(f, marks=pytest.mark.slow) for f in ("lfm2", "nemotron_h"))]


def text(seed, length):
    return random.Random(seed).choices(range(3, 200), k=length)


def asking(prompt, max_tokens, seed, **fields):
    return Generate(0, prompt, max_tokens, Sampling(seed=seed, logprobs=1, **fields))


# Some share a prefix, one is scored, and those with few allowed tokens repeat themselves.
REQUESTS = [
    asking(text(0, 161), 100, 0, allowed_token_ids=[5, 6]),
    asking(text(0, 161) + text(1, 30), 60, 1),
    asking(text(0, 96) + text(2, 100), 90, 2, allowed_token_ids=[7, 8]),
    asking(text(3, 90), 40, 3, prompt_logprobs=1),
    *(asking(text(seed, seed**2 - 15), 130, seed) for seed in range(4, 8)),
]


def write(folder, family, **fields):
    return save(folder, family, **FAMILIES[family] | {"max_position_embeddings": LENGTH} | fields)


@pytest.fixture(scope="module", params=HYBRIDS)
def model(request, tmp_path_factory):
    return write(tmp_path_factory.mktemp(request.param), request.param)


@pytest.fixture(scope="module")
def alone(model):
    return InProcess(model, enable_prefix_caching=False, kv_cache_memory_bytes=16 << 20)


@pytest.fixture(scope="module")
def expected(alone):
    assert alone.facts.state_pages
    return [alone.answer_all([request])[0] for request in REQUESTS]


def cache_bytes(facts, blocks, states):
    return facts.kv_bytes // facts.num_blocks * (blocks + states * facts.state_pages)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["falcon_h1", "mamba2"])
def test_the_transformers_backend_resumes_from_snapshots_and_rewinds(kind, tmp_path, monkeypatch):
    """It does not repeat bit for bit, but in float32 it is too close to change these tokens."""
    folder = save(tmp_path, kind, **RECURRENT[kind], max_position_embeddings=LENGTH)
    requests = [
        asking(text(0, 161) + text(seed, 9), 16, seed, allowed_token_ids=[5, 6]) for seed in (1, 2)
    ]
    flags = {"dtype": "float32", "kv_cache_memory_bytes": 16 << 20}
    expected = InProcess(folder, enable_prefix_caching=False, **flags).answer_all(requests)
    times = (StepTimes([1, 2], [one, one * 1.001]) for one in (1, 0.01))
    monkeypatch.setattr(speculation, "time_steps", lambda *_: next(times))
    drafting = {"method": "ngram", "num_speculative_tokens": 2, "prompt_lookup_min": 1}
    engine = InProcess(folder, speculative_config=drafting, max_num_batched_tokens=37, **flags)
    for _ in range(2):
        for got, wanted in zip(engine.answer_all(requests), expected, strict=True):
            assert got[0] == wanted[0]
            logprobs = [own.logprob for own in wanted[1]]
            assert [own.logprob for own in got[1]] == pytest.approx(logprobs, abs=1e-4)
    assert engine.scheduler.cache.prefix_hits > 250 and engine.accepted


@pytest.mark.parametrize("method", [None, "ngram", "draft_model"])
def test_chunks_the_prefix_cache_preemption_and_speculation_change_no_bit(
    model, alone, expected, tmp_path, monkeypatch, method
):
    times = (StepTimes([1, 2], [one, one * 1.001]) for one in (1, 0.01))
    monkeypatch.setattr(speculation, "time_steps", lambda *_: next(times))
    drafting = method and {"method": method, "num_speculative_tokens": 2}
    if method == "draft_model":
        drafting["model"] = str(write(tmp_path, "llama", num_hidden_layers=1, rope_scaling=None))
    flags = {"speculative_config": drafting, "max_num_batched_tokens": 37}
    roomy = InProcess(model, kv_cache_memory_bytes=16 << 20, **flags)
    for _ in range(2):
        assert roomy.answer_all(REQUESTS) == expected
    assert roomy.scheduler.cache.prefix_hits > 500 and bool(roomy.accepted) == bool(method)

    times = (StepTimes([1, 2], [one, one * 1.001]) for one in (1, 0.01))
    size = cache_bytes(roomy.facts, 20, 9 if method else 3)
    tight = InProcess(model, kv_cache_memory_bytes=size, **flags)
    assert tight.answer_all(REQUESTS[::-1]) == expected[::-1]
    assert tight.scheduler.preemptions


def test_a_chats_next_turn_starts_from_a_snapshot_and_has_the_bits_of_a_cold_start(model, alone):
    warm = InProcess(model, kv_cache_memory_bytes=16 << 20)
    prompt = text(9, 120)
    ((answer, *_),) = warm.answer_all([asking(prompt, 90, 0)])
    for shared in prompt + answer, prompt[:-3]:
        turn, hits = asking(shared + text(10, 20), 10, 1), warm.scheduler.cache.prefix_hits
        assert warm.answer_all([turn]) == alone.answer_all([turn])
        assert len(shared) - (warm.scheduler.cache.prefix_hits - hits) <= 64


def test_a_hybrid_cannot_be_a_draft_model(model):
    with pytest.raises(ConfigError, match="draft model cannot have recurrent layers"):
        InProcess(model, speculative_config={"model": str(model)})


@pytest.mark.slow
@pytest.mark.parametrize("stages", [1, 2])
def test_streams_with_grammars_and_drafts_outlive_an_engine(tmp_path, monkeypatch, stages):
    folder = write(tmp_path / "model", "nemotron_h", vocab_size=49152)
    for file in locate_tokenizer(ModelConfig(model=TOKENIZER)).glob("tokenizer*"):
        shutil.copy(file, folder)
    monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=os.pathsep)
    monkeypatch.setenv("DYING_FILE", str(tmp_path / "die"))
    asked = {"seed": 1, "max_tokens": 80, "logprobs": 1, "return_token_ids": True, "n": 2}
    bodies = [
        {"prompt": text(0, 81), "structured_outputs": {"regex": "(1234[5-9]){20}"}, **asked},
        {"prompt": text(0, 81) + text(1, 40), "allowed_token_ids": [1000, 1001], **asked},
        {"prompt": text(2, 5), "stream": True, **asked},
    ]
    with Fleet(folder, "--cpu-threads", 1) as fleet, ThreadPoolExecutor() as threads:
        plain = fleet.server(*PLAIN)
        busy = fleet.server(
            *("--speculative-config", json.dumps({"method": "ngram"}), "-pp", stages),
            *("--distributed-executor-backend", "tests.support.dying_worker.DyingExecutor"),
            *("--max-num-batched-tokens", 37, "--kv-cache-memory-bytes", "16M"),
        )
        expected = [ask(plain.sees(1).url, body) for body in bodies]
        url = busy.sees(1).url
        (tmp_path / "die").touch()
        assert list(threads.map(lambda body: ask(url, body), bodies * 2)) == expected * 2
        for counter in "tokenmill:resumes_total", "vllm:spec_decode_num_accepted_tokens_total":
            assert busy.metric(counter)
