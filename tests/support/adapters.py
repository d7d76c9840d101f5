"""Random LoRA adapters that change every linear layer of a model with Llama's tensor names."""

import json
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from tokenmill import LoRARequest


def write_adapter(folder: Path, config: dict[str, int], rank: int, seed: int) -> LoRARequest:
    width, mlp = config["hidden_size"], config["intermediate_size"]
    heads = config["num_attention_heads"]
    dim = config.get("head_dim") or width // heads
    queries, keys = heads * dim, config["num_key_value_heads"] * dim
    shapes = {
        "self_attn.q_proj": (queries, width),
        "self_attn.k_proj": (keys, width),
        "self_attn.v_proj": (keys, width),
        "self_attn.o_proj": (width, queries),
        "mlp.gate_proj": (mlp, width),
        "mlp.up_proj": (mlp, width),
        "mlp.down_proj": (width, mlp),
    }
    generator, tensors = np.random.default_rng(seed), {}
    for layer in range(config["num_hidden_layers"]):
        for name, (outputs, inputs) in shapes.items():
            for factor, shape in (("A", (rank, inputs)), ("B", (outputs, rank))):
                key = f"base_model.model.model.layers.{layer}.{name}.lora_{factor}.weight"
                tensors[key] = generator.normal(0, 0.02, shape).astype(np.float32)
    folder.mkdir()
    save_file(tensors, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps({"r": rank, "lora_alpha": rank}))
    return LoRARequest(folder.name, seed, folder)
