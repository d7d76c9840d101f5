"""Serve a model, and compare its token ids, logprobs and greedy answer with transformers'.

    python -m tools.check.model HuggingFaceTB/SmolLM2-1.7B-Instruct

It passes if the logprobs are about as near to float32's as those of transformers' bfloat16, or
nearer.
"""

import argparse
import sys

import torch

from tests.support.against_transformers import compare, transformers_logprobs

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("model")
    parser.add_argument("--model-impl", default="auto")
    flags = parser.parse_args()
    result = compare(**vars(flags))
    theirs = abs(
        transformers_logprobs(flags.model, result.tokens, torch.bfloat16)[1] - result.exact
    ).mean()
    print(f"answer: {result.answer!r}")
    print(f"the prompt's ids are {'the same' if result.same_ids else 'DIFFERENT'}")
    print(f"mean logprob error: {result.error:.4f}, against {theirs:.4f} for transformers' bf16")
    print(f"greedy tokens are within {result.largest_regret:.4f} of float32's likeliest")
    # A model that runs on transformers' own layers has their error, give or take.
    near = result.error <= 1.25 * theirs and result.largest_regret < 0.1
    sys.exit(0 if result.same_ids and near else 1)
