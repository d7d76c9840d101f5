"""gpt-oss: attention with sinks, and experts with biases and a clamped SwiGLU."""

from dataclasses import replace

from tokenmill_worker.models.config_fields import Fields, windows
from tokenmill_worker.models.families.llama import NAMES, like_llama, with_attention_bias
from tokenmill_worker.models.families.qwen import EXPERT
from tokenmill_worker.models.missing_option import MissingOption
from tokenmill_worker.models.mixers.attention import AttentionNames
from tokenmill_worker.models.spec import DecoderSpec, ExpertsSpec
from tokenmill_worker.ops.interface import Routing

_NAMES = replace(NAMES, router="mlp.router", expert=EXPERT)
_ATTENTION = AttentionNames(sinks="self_attn.sinks")


def gpt_oss(config: Fields) -> DecoderSpec:
    for key, fixed in (("swiglu_alpha", 1.702), ("swiglu_limit", 7.0)):
        if config[key] != fixed:
            raise MissingOption(f"A {key} of {config[key]} is not supported; {fixed} is.")
    # The experts have their own activation, whatever hidden_act says.
    config = {**config, "hidden_act": "silu"}
    spec = like_llama(config, "GptOssForCausalLM", windows(config), _NAMES, _ATTENTION)
    spec = with_attention_bias(spec, config)
    routing = Routing(config["num_experts_per_tok"], normalized=True)
    return replace(
        spec,
        layer_specs=tuple(replace(layer, sparse=True) for layer in spec.layer_specs),
        experts=ExpertsSpec(config["num_local_experts"], spec.mlp_width, routing, biased=True),
        activation="swiglu_oai",
    )
