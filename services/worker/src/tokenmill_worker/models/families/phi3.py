"""Phi-3, 3.5 and 4."""

from dataclasses import replace

from tokenmill_worker.models.config_fields import Fields, refuse_set, windows
from tokenmill_worker.models.families.llama import NAMES, like_llama
from tokenmill_worker.models.mixers.attention import AttentionNames
from tokenmill_worker.models.spec import DecoderSpec, MlpNames

_NAMES = replace(NAMES, mlp=MlpNames("mlp.gate_up_proj", "mlp.gate_up_proj", "mlp.down_proj"))
_ATTENTION = AttentionNames("self_attn.qkv_proj", "self_attn.qkv_proj", "self_attn.qkv_proj")


def phi3(config: Fields) -> DecoderSpec:
    refuse_set(config, "layer_types")
    return like_llama(
        config, "Phi3ForCausalLM", windows(config), _NAMES, _ATTENTION, partial_rotary=True
    )
