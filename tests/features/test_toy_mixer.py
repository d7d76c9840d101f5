"""A new mixer is one file: this one gets the prefix cache, preemption and freed blocks for free."""

import json
import random
from dataclasses import dataclass, replace

import numpy as np
import pytest
import torch

from tests.support.in_process import InProcess
from tokenmill_config import ConfigError, ParallelConfig
from tokenmill_protocol.messages import Generate, Sampling
from tokenmill_worker.cache.layout import CacheSpec
from tokenmill_worker.models.describe import describe
from tokenmill_worker.models.families import FAMILIES
from tokenmill_worker.models.mixers.mixer import Mixer, MixerSpec
from tokenmill_worker.models.projections import Sublayer
from tokenmill_worker.models.shard import cut_shards

WIDTH = 24


@dataclass(frozen=True)
class TokenShiftSpec(MixerSpec):
    """Adds to each token's projection that of the token `distance` places before it."""

    distance: int

    def cache(self, ops):
        return CacheSpec(token_bytes=WIDTH * 4, window=self.distance + 1)

    def sublayer(self, projections):
        inputs = projections.column_parallel([("shift.in_proj", WIDTH, range(WIDTH))])
        return Sublayer(inputs, projections.row_parallel("shift.out_proj", WIDTH, range(WIDTH)))

    def load(self, loader):
        return TokenShift(self, loader)


class TokenShift(Mixer):
    def __init__(self, spec, loader):
        self._distance, self._ops = spec.distance, loader.ops
        inputs, output = spec.sublayer(loader.projections)
        self.project, self.output = loader.linear(inputs), loader.linear([output])

    def bind(self, cache, binding):
        def shift(out, x, positions, tables, blocks, pages):
            kept = pages.view(torch.float32).view(len(pages), cache.block_size, WIDTH)

            def locate(at):
                return blocks[tables + at // cache.block_size], at % cache.block_size

            kept[locate(positions)] = x.float()
            earlier = positions - self._distance
            out.copy_(x + torch.where(earlier[:, None] < 0, 0, kept[locate(earlier.clamp(0))]))

        def mix(x, batch):
            out, tables = self._ops.empty(x), batch.tables[cache.table]
            whole = batch.blocks, cache.pages
            self._ops.with_torch(shift, out, x, batch.positions, tables, whole=whole)
            return out

        return mix


@pytest.fixture
def start(tiny_model, monkeypatch):
    """A Llama whose first layer shifts tokens in place of attending."""
    llama = FAMILIES["llama"]

    def start(distance, **flags):
        def family(config):
            spec = llama(config)
            first, *others = spec.layer_specs
            return replace(
                spec, layer_specs=(replace(first, mixer=TokenShiftSpec(distance)), *others)
            )

        monkeypatch.setitem(FAMILIES, "llama", family)
        return InProcess(tiny_model, load_format="dummy", max_model_len=200, **flags)

    return start


def asking(seed, length):
    prompt = random.Random(0).choices(range(999), k=length)
    return Generate(0, prompt, 40, Sampling(seed=seed, logprobs=0, prompt_logprobs=seed or None))


def test_its_answers_are_the_same_bits_under_any_load(start):
    requests = [asking(seed % 2, 30 * seed) for seed in range(1, 6)]
    alone = start(20, enable_prefix_caching=False, enforce_eager=True)
    expected = [alone.answer_all([request])[0] for request in requests]
    block_bytes = alone.facts.kv_bytes // alone.facts.num_blocks
    busy = start(20, kv_cache_memory_bytes=12 * block_bytes, max_num_batched_tokens=23)
    assert [group.window for group in busy.facts.cache_groups] == [0, 21]
    assert busy.answer_all(requests * 2) == expected * 2
    assert busy.scheduler.preemptions and busy.scheduler.cache.prefix_hits


def test_it_reads_the_token_that_it_asked_the_cache_to_keep(start):
    def scores(distance, **flags):
        ((_, _, (scored, _)),) = start(distance, **flags).answer_all([asking(1, 90)])
        return np.array([score.logprob for score in scored])

    shifted, unshifted = scores(20, max_num_batched_tokens=7), scores(150)
    assert (shifted[:20] == unshifted[:20]).all() and (shifted[20:] != unshifted[20:]).mean() > 0.9
    assert abs(shifted - scores(20, dtype="float32")).max() < 0.1 * abs(shifted - unshifted).max()


def test_tensor_parallelism_names_the_mixer_that_it_cannot_split(tiny_model):
    spec = describe(json.loads((tiny_model / "config.json").read_text()), None)
    first, second = spec.layer_specs
    spec = replace(spec, layer_specs=(first, replace(second, mixer=TokenShiftSpec(1))))
    with pytest.raises(ConfigError, match=r"the mixer of layer 1 .* Use 1 or less"):
        cut_shards(spec, ParallelConfig(tensor_parallel_size=2))
