"""Phi-3, 3.5 and 4."""

from dataclasses import replace

from tokenmill_worker.models.config_fields import Fields, refuse_set, windows
from tokenmill_worker.models.families.llama import NAMES, like_llama
from tokenmill_worker.models.spec import DecoderSpec, MlpNames

_NAMES = replace(
    NAMES,
    query="self_attn.qkv_proj",
    key="self_attn.qkv_proj",
    value="self_attn.qkv_proj",
    mlp=MlpNames("mlp.gate_up_proj", "mlp.gate_up_proj", "mlp.down_proj"),
)


def phi3(config: Fields) -> DecoderSpec:
    refuse_set(config, "layer_types")
    return like_llama(config, "Phi3ForCausalLM", windows(config), _NAMES, partial_rotary=True)
