"""A seeded request gives the same tokens and logprob bits, whatever happens around it."""

import random
from concurrent.futures import ThreadPoolExecutor

import pytest

PREFIX = random.Random(0).choices(range(1000, 30000), k=270)
REQUESTS = [
    {"prompt": [*PREFIX, 5, 6, 7], "temperature": 0},
    {"prompt": PREFIX[:100], "temperature": 1.0},
    {"prompt": PREFIX[:48], "temperature": 0.8, "top_p": 0.9, "extra_body": {"top_k": 40}},
    {"prompt": "Once upon a time", "presence_penalty": 1.0, "frequency_penalty": 0.5},
    {"prompt": "def fibonacci(n):", "extra_body": {"min_p": 0.05, "repetition_penalty": 1.2}},
    {"prompt": "A list: ", "extra_body": {"structured_outputs": {"regex": "([a-z]+, ){40}"}}},
    {"prompt": PREFIX[100:170], "echo": True},
]


def ask(server, request):
    extra = {"ignore_eos": True, "return_token_ids": True, **request.get("extra_body", {})}
    return server.client.completions.create(
        model=server.model, max_tokens=24, seed=11, logprobs=3, **{**request, "extra_body": extra}
    )


def bits(replies):
    # JSON carries a float exactly, so equal values are equal bits.
    return [(reply.choices[0].token_ids, reply.choices[0].logprobs) for reply in replies]


def together(server, requests):
    with ThreadPoolExecutor(len(requests)) as threads:
        return list(threads.map(lambda request: ask(server, request), requests))


def cached_tokens(replies):
    return [reply.usage.prompt_tokens_details.cached_tokens for reply in replies]


@pytest.fixture(scope="module")
def alone(server):
    """One at a time, each on a cold cache."""
    replies = [
        ask(
            server,
            {**request, "extra_body": {**request.get("extra_body", {}), "cache_salt": str(i)}},
        )
        for i, request in enumerate(REQUESTS)
    ]
    assert not any(cached_tokens(replies))
    assert all(len(reply.choices[0].token_ids) == 24 for reply in replies)
    return bits(replies)


def test_in_a_batch_and_on_a_warm_cache(server, alone):
    others = [{"prompt": PREFIX[i : i + 3 * i]} for i in range(1, 12)]
    assert bits(together(server, others + REQUESTS))[len(others) :] == alone
    warm = together(server, REQUESTS)
    assert cached_tokens(warm)[:3] == [272, 96, 32]
    assert bits(warm) == alone


@pytest.mark.slow
@pytest.mark.parametrize(
    "flags",
    [
        "--max-num-batched-tokens 5 --cpu-threads 1 --enforce-eager",
        "--max-num-batched-tokens 37 --block-size 32 --no-async-scheduling --cpu-threads 3",
    ],
)
def test_at_any_chunk_size_and_thread_count(serve, server, alone, flags):
    assert bits(together(serve(server.model, *flags.split()), REQUESTS)) == alone


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "stateful"),
    [
        ("--enable-prefix-caching --cpu-threads 2", REQUESTS[5]),
        ("--no-enable-prefix-caching --no-enable-chunked-prefill --max-model-len 304", REQUESTS[3]),
    ],
    ids=["cached, with a grammar", "uncached and unchunked, with penalties"],
)
def test_after_preemption(serve, server, alone, flags, stateful):
    blocks, block_bytes = 20, 30 * 16 * 2 * 3 * 64 * 2
    tight = serve(server.model, *flags.split(), "--kv-cache-memory-bytes", blocks * block_bytes)
    assert bits(together(tight, REQUESTS)) == alone
    # Twelve choices arrive at once and outgrow the pool, so preemption is certain.
    before, many = tight.metric("vllm:num_preemptions_total"), {**stateful, "n": 12}
    assert ask(tight, many).choices == ask(server, many).choices
    assert tight.metric("vllm:num_preemptions_total") > before


def test_another_seed_gives_another_answer(server, alone):
    other = server.client.completions.create(
        model=server.model,
        max_tokens=24,
        seed=12,
        **REQUESTS[1],
        extra_body={"return_token_ids": True},
    )
    assert other.choices[0].token_ids != alone[1][0]
