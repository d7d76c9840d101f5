"""The real GPT-2, from its name to its text, against transformers.

Its checkpoint is float32, and tokenmill rounds the matrices to bfloat16. Its logits lie around
-100, so rounding the output layer alone moves a logprob by 0.095 on average, and hides any smaller
error. The tight bounds are therefore against transformers with the same rounded weights.
"""

import numpy as np
import pytest
import torch
import transformers

from tests.support.against_transformers import PROMPT
from tokenmill import LLM, SamplingParams
from tokenmill_kernels.cpu import instruction_sets

MODEL = "openai-community/gpt2"
NEW_TOKENS = 12

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def oracles():
    """Both compute in float32: one with the stored weights, and one with the rounded ones."""
    stored, rounded = (
        transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
        for _ in range(2)
    )
    for weight in rounded.parameters():
        if weight.ndim == 2:
            weight.data = weight.data.bfloat16().float()
    return stored, rounded


@torch.no_grad()
def all_logprobs(model, tokens):
    return model(torch.tensor([tokens[:-1]])).logits[0].log_softmax(-1).numpy()


@pytest.mark.parametrize("isa", instruction_sets())
def test_gpt2_agrees_with_transformers(oracles, isa):
    params = SamplingParams(
        temperature=0, max_tokens=NEW_TOKENS, ignore_eos=True, logprobs=0, prompt_logprobs=0
    )
    with LLM(MODEL, max_model_len=512, kv_cache_memory_bytes="32M", cpu_isa=isa) as llm:
        (reply,) = llm.generate(PROMPT, params, use_tqdm=False)
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    assert reply.prompt_token_ids == tokenizer.encode(PROMPT)

    (answer,) = reply.outputs
    tokens = [*reply.prompt_token_ids, *answer.token_ids]
    positions = zip([*reply.prompt_logprobs[1:], *answer.logprobs], tokens[1:], strict=True)
    ours = np.array([position[token].logprob for position, token in positions])
    stored, rounded = (all_logprobs(model, tokens) for model in oracles)
    chosen = range(len(ours)), tokens[1:]
    assert abs(ours - stored[chosen]).mean() < 0.12

    # With float32 activations the mean is 0.003 and the largest 0.03, mostly from the bfloat16 KV
    # cache. The bounds leave room for kernels that also round each matmul's inputs to bfloat16:
    # doing that in transformers gives 0.006 and 0.04.
    error = abs(ours - rounded[chosen])
    assert error.mean() < 0.015
    assert error.max() < 0.12
    below_the_likeliest = rounded.max(axis=1) - rounded[chosen]
    assert below_the_likeliest[-NEW_TOKENS:].max() < 0.1
