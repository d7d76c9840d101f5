"""Serve a model, and compare its token ids, logprobs and greedy answer with transformers'."""

from typing import NamedTuple

import numpy as np
import torch
import transformers

from tokenmill import LLM, SamplingParams

PROMPT = (
    "The mill stood where the river narrowed, and for 140 years its wheel turned day and night. "
    "Farmers brought wheat, barley and rye from three valleys; the miller kept one sack in twelve. "
    "Le moulin ferma enfin ses portes. 水车不再转动了。\n\n"
    "def toll(sacks: int) -> int:\n    return sacks // 12\n\n"
    "When the railway came in 1871, flour from the coast cost less than grinding did, and so"
)


class Comparison(NamedTuple):
    same_ids: bool
    tokens: list[int]
    exact: np.ndarray
    """The logprob of each token but the first, by transformers in float32."""
    error: float
    largest_regret: float
    """How far one of our greedy tokens is below float32's likeliest, in logprob."""
    answer: str


def compare(model: str, new_tokens: int = 24, **settings: object) -> Comparison:
    params = SamplingParams(
        temperature=0, max_tokens=new_tokens, ignore_eos=True, logprobs=0, prompt_logprobs=0
    )
    with LLM(model, max_model_len=512, **settings) as llm:
        (reply,) = llm.generate([PROMPT], params, use_tqdm=False)
    answer = reply.outputs[0]
    tokens = [*reply.prompt_token_ids, *answer.token_ids]
    scores = zip([*reply.prompt_logprobs[1:], *answer.logprobs], tokens[1:], strict=True)
    ours = np.array([score[token].logprob for score, token in scores])

    every, exact = transformers_logprobs(model, tokens, torch.float32)
    return Comparison(
        transformers.AutoTokenizer.from_pretrained(model).encode(PROMPT) == reply.prompt_token_ids,
        tokens,
        exact,
        float(abs(ours - exact).mean()),
        float((every.max(axis=1) - exact)[-new_tokens:].max()),
        answer.text,
    )


def transformers_logprobs(
    model: str, tokens: list[int], dtype: torch.dtype
) -> tuple[np.ndarray, np.ndarray]:
    """Of every token at each position, and of the one that follows there."""
    loaded = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=dtype)
    with torch.no_grad():
        every = loaded(torch.tensor([tokens[:-1]])).logits[0].float().log_softmax(-1).numpy()
    return every, every[range(len(every)), tokens[1:]]
