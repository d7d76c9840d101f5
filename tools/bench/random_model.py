"""Write a checkpoint with the shapes of a published model and random weights, to measure speed.

    python -m tools.bench.random_model Qwen3.5-0.8B FOLDER

The workloads send token ids, so one small tokenizer serves every model.
"""

import argparse
from typing import Any

TOKENIZER = "HuggingFaceTB/SmolLM2-360M-Instruct"

# Each is the published config of the text model, without the fields that have their defaults.
CONFIGS: dict[str, dict[str, Any]] = {
    "Qwen3.5-0.8B": {
        "model_type": "qwen3_5_text",
        "vocab_size": 248320,
        "hidden_size": 1024,
        "intermediate_size": 3584,
        "num_hidden_layers": 24,
        "full_attention_interval": 4,
        "num_attention_heads": 8,
        "num_key_value_heads": 2,
        "head_dim": 256,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 16,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "max_position_embeddings": 262144,
        "rope_parameters": {
            "rope_type": "default",
            "rope_theta": 1e7,
            "partial_rotary_factor": 0.25,
            "mrope_section": [11, 11, 10],
            "mrope_interleaved": True,
        },
    },
    "LFM2-350M": {
        "model_type": "lfm2",
        "vocab_size": 65536,
        "hidden_size": 1024,
        "intermediate_size": 4608,
        "block_auto_adjust_ff_dim": False,  # The published 6656 is adjusted to 4608.
        "num_hidden_layers": 16,
        "full_attn_idxs": [2, 5, 8, 10, 12, 14],
        "num_attention_heads": 16,
        "num_key_value_heads": 8,
        "max_position_embeddings": 128000,
    },
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", choices=CONFIGS)
    parser.add_argument("folder")
    arguments = parser.parse_args()

    import torch
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(TOKENIZER)
    config = transformers.AutoConfig.for_model(
        **CONFIGS[arguments.model],
        tie_word_embeddings=True,
        bos_token_id=tokenizer.bos_token_id,
        eos_token_id=tokenizer.eos_token_id,
    )
    torch.manual_seed(0)
    # Matrices start out normal with a deviation of 0.02, which is about that of trained ones.
    # They are drawn in float32 and then rounded, so that they use every bit of bfloat16.
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    model.to(torch.bfloat16).save_pretrained(arguments.folder)
    tokenizer.save_pretrained(arguments.folder)
    print(f"Wrote {model.num_parameters() / 1e6:.0f}M weights to {arguments.folder}.")


if __name__ == "__main__":
    main()
