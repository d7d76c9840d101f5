"""N-gram speculation on a real model."""

import pytest


@pytest.mark.slow
def test_a_real_model_quotes_in_fewer_steps(serve_drafting, server):
    drafting = serve_drafting(server.model, "--speculative-config.method", "ngram")
    passage = "The mill stands where the river bends, and its wheel turns all through the winter."

    def quote(server, **fields):
        reply = server.client.completions.create(
            model=server.model, prompt=f"{passage}\n" * 3, max_tokens=40, seed=1, **fields
        )
        return reply.choices, reply.usage.completion_tokens

    for fields in ({"temperature": 0, "stop": "through"}, {"temperature": 0.5, "logprobs": 2}):
        assert quote(drafting, **fields) == quote(server, **fields)
    drafts, drafted, accepted = (
        drafting.metric(f"vllm:spec_decode_num_{name}_total")
        for name in ("drafts", "draft_tokens", "accepted_tokens")
    )
    assert 0 < drafts < accepted <= drafted
