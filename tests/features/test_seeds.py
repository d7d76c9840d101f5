"""Requests with no seed get new samples in every run, unless `--seed` is given."""

import pytest

from tokenmill import LLM, SamplingParams

pytestmark = pytest.mark.slow


def test_each_llm_has_new_samples_unless_it_is_given_a_seed(tiny_model):
    def sample(**flags):
        with LLM(tiny_model, kv_cache_memory_bytes="4M", **flags) as llm:
            return llm.generate("Hi", SamplingParams(ignore_eos=True))[0].outputs[0].token_ids

    assert sample() != sample() != sample(seed=0) == sample(seed=0)


def test_a_restarted_server_has_new_samples(tiny_model, serve):
    def sample():
        server = serve(tiny_model, "--kv-cache-memory-bytes", "4M")
        return server.client.completions.create(model=server.model, prompt="Hi").choices[0].text

    assert sample() != sample()
