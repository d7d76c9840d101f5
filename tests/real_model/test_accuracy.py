"""A real model's logprobs, through the whole server, against transformers'."""

from unittest import mock

import numpy as np
import pytest
import torch
import transformers

from tests.support.tiny_llama import SMOL
from tokenmill_kernels.cpu import instruction_sets

DEFAULT_ISA = instruction_sets()[0]
QUESTION = (
    "The mill stood where the river narrowed, and for 140 years its wheel turned day and night. "
    "Farmers brought wheat, barley and rye from three valleys; the miller kept one sack in twelve. "
    "When the railway came in 1871, flour from the coast cost less than grinding did.\n\n"
    "def toll(sacks: int) -> int:\n    return sacks // 12\n\n"
    "Le moulin ferma enfin ses portes, et la roue s'arrêta. 水车不再转动了。\n\n"
) * 2 + "Explain why the mill closed, and what the function computes."


@pytest.fixture(scope="module")
def text(server):
    """A prompt of more than one attention span, and the answer that was decoded after it."""
    reply = server.client.chat.completions.create(
        model=server.model,
        messages=[{"role": "user", "content": QUESTION}],
        max_tokens=96,
        seed=0,
        logprobs=True,
        extra_body={"return_token_ids": True, "ignore_eos": True},
    )
    decoded = [entry.logprob for entry in reply.choices[0].logprobs.content]
    return reply.prompt_token_ids + reply.choices[0].token_ids, np.array(decoded)


def linear_in_float32(inputs, weight, bias=None):
    """Sum in float32 and round once, as torch does for bfloat16, which is slow on many CPUs."""
    assert bias is None
    return (inputs.float() @ weight.float().T).to(inputs.dtype)


@pytest.fixture(scope="module")
def oracle(text):
    """transformers' logprobs in float32, and its own error in bfloat16."""
    tokens, results = text[0], []
    for dtype in (torch.float32, torch.bfloat16):
        model = transformers.AutoModelForCausalLM.from_pretrained(SMOL, dtype=dtype)
        with torch.no_grad(), mock.patch("torch.nn.functional.linear", linear_in_float32):
            logprobs = model(torch.tensor([tokens])).logits[0].float().log_softmax(-1)
        results.append(logprobs[range(len(tokens) - 1), tokens[1:]].numpy())
    return results[0], abs(results[1] - results[0])


def score(server, tokens):
    reply = server.client.completions.create(
        model=server.model, prompt=tokens, max_tokens=0, echo=True, logprobs=0
    )
    return np.array(reply.choices[0].logprobs.token_logprobs[1:])


@pytest.mark.parametrize("isa", instruction_sets())
def test_logprobs_are_as_close_to_float32_as_transformers_own_bfloat16(
    server, serve, text, oracle, isa
):
    exact, their_error = oracle
    if isa != DEFAULT_ISA:
        server = serve(SMOL, "--cpu-isa", isa)
    assert f"cpu {isa}," in server.log()
    error = abs(score(server, text[0]) - exact)
    print(f"mean error {error.mean():.4f}, against {their_error.mean():.4f} for transformers")
    assert error.mean() <= their_error.mean()
    assert error.max() <= their_error.max()


def test_a_decoded_token_has_the_logprob_that_it_has_in_a_prompt(server, text):
    tokens, decoded = text
    assert len(tokens) > 256 + len(decoded)
    assert score(server, tokens)[-len(decoded) :].tolist() == decoded.tolist()


def test_float32_equals_transformers(serve, text, oracle):
    server = serve(SMOL, "--dtype", "float32")
    assert "reference backend" in server.log()
    assert score(server, text[0]) == pytest.approx(oracle[0], abs=1e-3)
