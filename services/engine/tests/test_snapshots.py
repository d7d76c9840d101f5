"""Where a model with recurrent layers finds a cached prefix, and what that costs in memory."""

import random

import pytest

from .scheduler_rig import Rig, drafts, generate

STATE_PAGES = 40


def text(seed, length):
    return random.Random(seed).choices(range(11, 256), k=length)


class Hybrid(Rig):
    def __init__(self, **flags):
        super().__init__(blocks=600, budget=64, block_size=16, state_pages=STATE_PAGES, **flags)

    def recomputed(self, shared, own=(), max_tokens=1):
        """Run a prompt, and return how many of its `shared` tokens the cache did not have."""
        self.add(generate([*shared, *own], max_tokens))
        self.drain()
        return len(shared) - self.firsts[len(self.requests) - 1].cached_tokens


@pytest.mark.parametrize("speculation", [None, drafts(3)], ids=["plain", "with drafts"])
def test_each_turn_of_a_chat_computes_at_most_64_tokens_again(speculation):
    rig, chance, prompt = Hybrid(speculative_config=speculation), random.Random(0), text(0, 150)
    rig.recomputed(prompt, max_tokens=20)
    for turn in range(1, 25):
        # The template keeps the answer, rewrites its end, or drops it with the prompt's end.
        whole = prompt + rig.answers[-1]
        shared = chance.choice([whole, whole[:-3], prompt[:-5]])
        own = text(turn, chance.choice([6, 20, 40]))
        assert rig.recomputed(shared, own, chance.choice([4, 30, 70])) <= 64
        prompt = shared + own


def test_a_system_prompt_is_a_hit_once_two_requests_have_shared_it():
    rig, system = Hybrid(), text(0, 330)
    assert [rig.recomputed(system, text(seed, 100)) for seed in (1, 2, 3)] == [330, 330, 10]


@pytest.mark.parametrize("own", [0, 100])
def test_requests_that_arrive_together_compute_a_shared_prefix_once(own):
    rig = Hybrid()
    for seed in (1, 2, 3):
        rig.add(generate(text(0, 330) + text(seed, own)))
    rig.drain()
    assert [rig.firsts[id].cached_tokens for id in range(3)] == [0, 320, 320]


def test_a_long_answer_leaves_no_trail_of_snapshots():
    rig = Hybrid()
    rig.recomputed(text(0, 100), max_tokens=700)
    # The working state, a snapshot at the prompt's end, two in the answer, one being written.
    assert rig.pool._first_unused <= 5 * STATE_PAGES + 800 // 16


def test_without_the_prefix_cache_no_snapshot_is_taken():
    rig = Hybrid(enable_prefix_caching=False)
    rig.recomputed(text(0, 100), max_tokens=70)
    assert not any(chunk.snapshots for step in rig.steps for chunk in step.chunks)


@pytest.mark.slow
def test_the_snapshot_at_a_prompts_end_outlasts_a_long_answer_in_a_busy_cache():
    rig, prompt = Hybrid(), text(0, 300)
    rig.add(generate(prompt, 300))
    for seed in range(1, 25):
        rig.add(generate(text(seed, 50), 1))
        for _ in range(12):
            rig.step()
    rig.drain()
    assert rig.pool._first_unused == rig.pool.size
    assert rig.recomputed(prompt[:-5], text(25, 20)) <= 64
