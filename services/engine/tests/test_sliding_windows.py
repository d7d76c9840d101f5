"""Blocks that have left a sliding window are freed, and the prefix cache still finds prefixes."""

import random

import pytest

from tokenmill_config import Config
from tokenmill_engine.scheduler import Scheduler
from tokenmill_protocol.messages import CacheGroup, ChunkResult, ModelFacts, StepResult

from .scheduler_rig import Rig, generate

WINDOW = 12
SMALL = (CacheGroup(), CacheGroup(WINDOW, 5))
GEMMA_3 = (CacheGroup(), CacheGroup(1024, 5))
WITHOUT_WINDOWS = (CacheGroup(0, 6),)


def text(seed, length):
    return random.Random(seed).choices(range(1, 256), k=length)


def scheduler_for_two_contexts(groups):
    """Without windows, its cache holds two contexts of 32K tokens."""
    facts = ModelFacts("", "", 256, 2**15, [], 16, 2 * 2**11, 512, "", "", 0, 0, None, groups)
    return Scheduler(Config(), facts)


def run(scheduler, until=lambda: False):
    """With a worker that only answers: `Rig`'s would take minutes to check such contexts."""
    outputs = []
    while not until() and (step := scheduler.plan()):
        results = [ChunkResult([1] * chunk.sample) for chunk in step.chunks]
        outputs += scheduler.apply(StepResult(results))
    return outputs


@pytest.mark.parametrize(("groups", "contexts"), [(WITHOUT_WINDOWS, 2), (GEMMA_3, 10)])
def test_a_gemma_3_decodes_five_times_as_many_long_contexts_at_once(groups, contexts):
    scheduler = scheduler_for_two_contexts(groups)
    for id in range(12):
        scheduler.add(id, generate(text(id, 2**15 - 3000), 3000))
    run(scheduler, lambda: scheduler.running and all(r.answered for r in scheduler.running))
    assert len(scheduler.running) == contexts
    run(scheduler, lambda: len(scheduler.waiting) < 12 - contexts)
    assert scheduler.preemptions == 0


@pytest.mark.parametrize(("groups", "contexts"), [(WITHOUT_WINDOWS, 2), (GEMMA_3, 8)])
def test_a_gemma_3_keeps_four_times_as_many_long_contexts_cached(groups, contexts):
    scheduler, length = scheduler_for_two_contexts(groups), 2**15 - 64
    cached = []
    for id in range(2 * contexts):
        scheduler.add(id, generate(text(id % contexts, length) + text(100 + id, 30)))
        cached.append(run(scheduler)[0].cached_tokens)
    assert cached == [0] * contexts + [length] * contexts


def cached_tokens(rig, *prompts, max_tokens=1):
    """Runs each prompt after the one before it has finished."""
    first = len(rig.requests)
    for prompt in prompts:
        rig.add(generate(prompt, max_tokens))
        rig.drain()
    return [rig.firsts[id].cached_tokens for id in range(first, len(rig.requests))]


def full_rig():
    """Every page of its cache holds something, so each new block evicts another."""
    rig = Rig(blocks=40, groups=SMALL)
    cached_tokens(rig, *(text(1000 + seed, 17) for seed in range(12)))
    return rig


def test_a_cache_with_room_to_spare_finds_any_prefix():
    rig = Rig(groups=SMALL)
    assert cached_tokens(rig, text(0, 120), text(0, 41), text(0, 81)) == [0, 40, 80]


def test_a_full_cache_finds_a_chats_next_turn_with_or_without_the_last_answer():
    rig, prompt = full_rig(), text(0, 100)
    cached_tokens(rig, prompt, max_tokens=41)
    assert cached_tokens(rig, [*prompt, *rig.answers[-1], 7], [*prompt, 255]) == [140, 100]


def test_a_full_cache_finds_a_text_that_is_asked_another_question():
    prompts = [text(0, 100) + text(seed, WINDOW) for seed in (1, 2)]
    assert cached_tokens(full_rig(), *prompts) == [0, 100]


def test_a_full_cache_finds_a_system_prompt_that_fits_the_window():
    prompts = [text(0, WINDOW) + text(seed, 80) for seed in (1, 2)]
    assert cached_tokens(full_rig(), *prompts) == [0, WINDOW]


def test_a_full_cache_keeps_a_longer_system_prompt_once_two_requests_have_shared_it():
    prompts = [text(0, 40) + text(seed, 80) for seed in (1, 2, 3, 4)]
    assert cached_tokens(full_rig(), *prompts) == [0, WINDOW, 40, 40]


def test_requests_that_arrive_together_compute_a_prefix_far_from_their_ends_once():
    rig = full_rig()
    for seed in (1, 2, 3):
        rig.add(generate(text(0, 40) + text(seed, 80)))
    rig.drain()
    assert [rig.firsts[id].cached_tokens for id in sorted(rig.firsts)[-3:]] == [0, 40, 40]


def test_a_model_with_only_windows_runs_a_sequence_longer_than_its_cache():
    rig = Rig(blocks=4, groups=(CacheGroup(WINDOW),))
    rig.add(generate(text(0, 100), 50))
    rig.drain()
    assert len(rig.answers[0]) == 50 and rig.scheduler.preemptions == 0
