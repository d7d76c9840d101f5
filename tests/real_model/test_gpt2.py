"""The real GPT-2, from its name to its text, against transformers."""

from tests.support.against_transformers import compare


def test_gpt2_agrees_with_transformers():
    result = compare("openai-community/gpt2", new_tokens=12, kv_cache_memory_bytes="32M")
    print(f"mean error {result.error:.4f}, regret {result.largest_regret:.4f}")
    assert result.same_ids
    # Its logits lie around -100, so rounding its float32 weights to bfloat16 moves them by tenths.
    assert result.error < 0.25
    assert result.largest_regret < 0.5
