"""MiMo-V2-Flash. Its sliding layers have sinks, and twice the KV heads of its full ones."""

from dataclasses import replace

from tokenmill_config import ConfigError
from tokenmill_worker.models.config_fields import Fields, grouped_routing, refuse_set, windows
from tokenmill_worker.models.families.llama import NAMES, like_llama
from tokenmill_worker.models.families.qwen import EXPERT
from tokenmill_worker.models.mixers.attention import ATTENTION, AttentionNames, AttentionSpec
from tokenmill_worker.models.spec import DecoderSpec, ExpertsSpec, LayerSpec

_NAMES = replace(
    NAMES,
    router="mlp.gate",
    expert=EXPERT,
    choice_bias="mlp.gate.e_score_correction_bias",
    unused=(*NAMES.unused, "model.mtp.*"),
)
_WITH_SINKS = AttentionNames(sinks="self_attn.attention_sink_bias")


def mimo_v2_flash(config: Fields) -> DecoderSpec:
    ropes = {
        kind: {"partial_rotary_factor": 0.334 if own["rope_type"] == "default" else 1, **own}
        for kind, own in dict(config["rope_parameters"]).items()
    }
    config = {**config, "rope_parameters": ropes}
    _check_original_keys(config)
    architecture = "MiMoV2FlashForCausalLM"
    spec = like_llama(config, architecture, windows(config), _NAMES, partial_rotary=True)
    scale = config["attention_value_scale"]

    def attention(own: AttentionSpec) -> AttentionSpec:
        keys = own.heads.keys * (2 if own.heads.window else 1)
        return replace(
            own,
            heads=replace(own.heads, keys=keys, value_dim=config["v_head_dim"]),
            names=_WITH_SINKS if own.heads.window else ATTENTION,
            bias=config["attention_bias"],
            value_scale=1.0 if scale is None else scale,
        )

    layers = zip(map(attention, spec.attention), config["mlp_layer_types"], strict=True)
    sizes = config["n_routed_experts"], config["moe_intermediate_size"]
    return replace(
        spec,
        layer_specs=tuple(LayerSpec(mixer, sparse=kind == "sparse") for mixer, kind in layers),
        experts=ExpertsSpec(*sizes, grouped_routing(config)),
    )


def _check_original_keys(config: Fields) -> None:
    """The published config.json has keys that transformers ignores. They must agree with it."""
    refuse_set(config, "add_full_attention_sink_bias", "n_shared_experts")
    ropes = config["rope_parameters"]
    assumed = [
        ("hybrid_layer_pattern", [int(window > 0) for window in windows(config)]),
        ("moe_layer_freq", [int(kind == "sparse") for kind in config["mlp_layer_types"]]),
        ("layernorm_epsilon", config["rms_norm_eps"]),
        ("add_swa_attention_sink_bias", True),
        ("swa_num_key_value_heads", 2 * config["num_key_value_heads"]),
        *((f"swa_{key}", config[key]) for key in ("num_attention_heads", "head_dim", "v_head_dim")),
    ]
    for kind, key in (("full_attention", "rope_theta"), ("sliding_attention", "swa_rope_theta")):
        if own := ropes.get(kind):
            assumed.append((key, own["rope_theta"]))
            assumed.append(("partial_rotary_factor", own["partial_rotary_factor"]))
    for key, value in assumed:
        if config.get(key) not in (None, value):
            raise ConfigError(
                f"config.json sets {key} to {config[key]}, but transformers ignores that and takes "
                f"{value}, so the intent is unknown. Make the two agree with --hf-overrides."
            )
