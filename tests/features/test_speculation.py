"""Speculative decoding changes how many steps an answer takes, and nothing else."""

import json
import random
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
from llguidance import LLMatcher

from tests.support import in_process
from tokenmill_config import ConfigError
from tokenmill_protocol.messages import Generate, Sampling
from tokenmill_worker.speculation.cost_model import StepTimes
from tokenmill_worker.speculation.draft_model import DraftModel
from tokenmill_worker.startup import speculation as startup

PROMPT = random.Random(0).choices(range(1000, 1008), k=150)
FEW = [1000, 1001]
SAMPLINGS = [
    Sampling(temperature=0, logprobs=2),
    Sampling(seed=1, temperature=0.7, top_p=0.9, top_k=5),
    Sampling(seed=2, allowed_token_ids=FEW, logprobs=1, prompt_logprobs=0),
    Sampling(temperature=0, frequency_penalty=0.1, repetition_penalty=1.3, bad_words=[FEW]),
    Sampling(seed=3, allowed_token_ids=FEW, min_tokens=9, stop_token_ids=FEW[:1]),
    Sampling(temperature=0, grammar=LLMatcher.grammar_from_regex("(1234){8}"), stop_token_ids=[2]),
    Sampling(temperature=0, allowed_token_ids=FEW[:1], bad_words=[FEW[:1] * 12]),
]


class InProcess(in_process.InProcess):
    def answer(self, samplings, max_tokens=40, prompt=PROMPT):
        return self.answer_all([Generate(0, prompt, max_tokens, own) for own in samplings])


@pytest.fixture
def local(tiny_model, monkeypatch):
    """With made-up step times, so that what is drafted does not depend on the machine."""

    def start(speculation, row_cost=0.001, draft_cost=0.01, row_block=1, **flags):
        times = (
            StepTimes([1, 2], [one, one + one * row_cost], row_block) for one in (1, draft_cost)
        )
        monkeypatch.setattr(startup, "time_steps", lambda *_: next(times))
        return InProcess(tiny_model, speculative_config=speculation, **flags)

    return start


@pytest.fixture(scope="module")
def plain(tiny_model):
    answers = InProcess(tiny_model).answer(SAMPLINGS)
    assert [rest[-1][:6] for *_, rest in answers] == ["length"] * 4 + ["stop"] * 2 + ["No tok"]
    return answers


@pytest.mark.parametrize("method", ["ngram", "draft_model"])
@pytest.mark.parametrize(
    "flags",
    [
        pytest.param({}, marks=pytest.mark.slow),
        pytest.param(
            {"async_scheduling": False, "max_num_batched_tokens": 13}, marks=pytest.mark.slow
        ),
        {"kv_cache_memory_bytes": 16 * 4096},
    ],
    ids=["roomy", "small steps", "preempted"],
)
def test_answers_are_unchanged(local, tiny_model, plain, method, flags):
    draft = str(tiny_model) if method == "draft_model" else None
    if draft and "kv_cache_memory_bytes" in flags:
        flags = {"kv_cache_memory_bytes": 2 * flags["kv_cache_memory_bytes"]}
    drafting = local({"method": method, "model": draft}, **flags)
    assert drafting.answer(SAMPLINGS) == plain
    assert 0 < drafting.accepted < drafting.drafted
    assert bool(drafting.scheduler.preemptions) == ("kv_cache_memory_bytes" in flags)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["ngram", "draft_model"])
def test_draft_tokens_cut_to_whole_blocks_change_no_answer(local, tiny_model, plain, method):
    how = {"method": method, "model": str(tiny_model) if method == "draft_model" else None}
    whole, cut, amx = (local(how, row_cost=0.1, row_block=block) for block in (1, 8, 16))
    # A grammar joins the batch whenever its thread is done, which would change the counts.
    steady = [sampling for sampling in SAMPLINGS if not sampling.grammar]
    assert whole.answer(steady) == cut.answer(steady)
    assert 0 < cut.drafted < whole.drafted
    assert whole.answer(SAMPLINGS) == cut.answer(SAMPLINGS) == amx.answer(SAMPLINGS) == plain


def test_a_draft_model_that_equals_the_model_is_always_right(local, tiny_model, monkeypatch):
    drafting = local({"model": str(tiny_model), "quantization": None})
    rows, feed = [], DraftModel._feed

    def count_rows(self, batch, *more):
        before, ready = len(batch), feed(self, batch, *more)
        rows.append(len(batch) - before)
        return ready

    monkeypatch.setattr(DraftModel, "_feed", count_rows)
    for sampling in SAMPLINGS[:2]:
        rows.clear()
        drafting.answer([sampling], max_tokens=60)
        assert drafting.accepted == drafting.drafted > 40 * drafting.requests
    assert sum(rows) < len(PROMPT), "It read a cached prefix again."
    drafting.answer(SAMPLINGS[:2], prompt=PROMPT[::-1])
    assert drafting.accepted == drafting.drafted


@pytest.mark.slow
def test_a_stream_outgrows_the_draft_models_context(local, tiny_model, plain, tmp_path):
    short = shutil.copytree(tiny_model, tmp_path / "short")
    written = json.loads((short / "config.json").read_text()) | {"max_position_embeddings": 160}
    (short / "config.json").write_text(json.dumps(written))
    drafting = local({"model": str(short), "quantization": None}, max_num_seqs=1)
    assert drafting.answer(SAMPLINGS[:1]) == plain[:1]
    assert 0 < drafting.accepted <= 160 - len(PROMPT)


@pytest.mark.slow
def test_drafts_are_long_at_a_high_acceptance_rate_and_stop_at_a_low_one(local):
    def drafted(sampling, streams=1):
        drafting = local({"method": "ngram"}, row_cost=0.3)
        drafting.answer([sampling] * streams, max_tokens=200)
        return drafting.drafted / streams

    repeating = Sampling(allowed_token_ids=FEW[:1])
    assert drafted(repeating) > 160
    assert drafted(Sampling(temperature=100, allowed_token_ids=list(range(1000, 1008)))) < 30
    assert drafted(repeating, streams=32) < 160


def test_a_draft_model_with_another_vocabulary_is_refused(local, tiny_model, tmp_path):
    written = (tiny_model / "config.json").read_text().replace("49152", "32000")
    (tmp_path / "config.json").write_text(written)
    with pytest.raises(ConfigError, match="has 32000 tokens and the model 49152"):
        local({"model": str(tmp_path)}, load_format="dummy")


@pytest.mark.slow
def test_every_rank_verifies_the_same_draft_tokens(serve_drafting, tiny_model):
    ranks = serve_drafting(tiny_model, "-tp", 2, "-pp", 2, "-sc", '{"method": "ngram"}')

    def sample(seed, max_tokens, sampled=()):
        (choice,) = ranks.client.completions.create(
            model=ranks.model,
            prompt=[*FEW * 8, *sampled],
            max_tokens=max_tokens,
            seed=seed,
            temperature=3,
            logprobs=0,
            extra_body={"allowed_token_ids": FEW, "return_token_ids": True},
        ).choices
        return list(zip(choice.token_ids, choice.logprobs.token_logprobs, strict=True))

    with ThreadPoolExecutor(3) as threads:
        answers = list(threads.map(lambda seed: sample(seed, 24), range(3)))
    assert ranks.metric("vllm:spec_decode_num_accepted_tokens_total") > 0
    # A request for one token leaves no room for a draft token.
    tokens = [token for token, _ in answers[0]]
    assert [sample(0, 1, tokens[:place])[0] for place in range(24)] == answers[0]
