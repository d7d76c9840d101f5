"""DeepSeek-V3, and the families with its latent attention: GLM-4.7-Flash, Kimi K2.5, Mistral 4."""

import math
from collections.abc import Sequence
from dataclasses import replace

from tokenmill_config import ConfigError
from tokenmill_worker.models.config_fields import Fields, eos_token_ids, grouped_routing, refuse_set
from tokenmill_worker.models.families.llama import NAMES, like_llama
from tokenmill_worker.models.families.multimodal import in_wrapper
from tokenmill_worker.models.families.qwen import EXPERT
from tokenmill_worker.models.missing_option import MissingOption
from tokenmill_worker.models.mixers.latent_attention import LatentAttentionSpec
from tokenmill_worker.models.rotary import read_rotary
from tokenmill_worker.models.spec import DecoderSpec, ExpertsSpec, LayerSpec, MlpNames, WeightNames
from tokenmill_worker.ops.interface import Routing
from tokenmill_worker.ops.latent import LatentHeads

_MISTRAL_NAMES = replace(
    NAMES,
    router="mlp.gate",
    expert=EXPERT,
    shared_expert=MlpNames(*(f"mlp.shared_experts.{name}_proj" for name in ("gate", "up", "down"))),
)
_NAMES = replace(_MISTRAL_NAMES, choice_bias="mlp.gate.e_score_correction_bias")
# As Moonshot's checkpoints spell it, and as transformers does.
_KIMI = ("KimiK25ForConditionalGeneration", "Kimi_K25ForConditionalGeneration")


def deepseek_v3(config: Fields) -> DecoderSpec:
    return like_deepseek(config, "DeepseekV3ForCausalLM", _sparse_after_the_first(config))


def glm4_moe_lite(config: Fields) -> DecoderSpec:
    sparse = [kind == "sparse" for kind in config["mlp_layer_types"]]
    return like_deepseek(config, "Glm4MoeLiteForCausalLM", sparse[: config["num_hidden_layers"]])


def kimi_k25(config: Fields) -> DecoderSpec:
    if (kind := config["text_config"]["model_type"]) != "deepseek_v3":
        raise MissingOption(f"A text model of the type {kind!r} is not supported for kimi_k25.")
    text = deepseek_v3(config["text_config"])
    vision = ("*vision_tower.*", "*mm_projector.*")
    names = replace(_NAMES, unused=(*text.layouts[0].unused, *vision))
    published = names.under("language_model.model.", output="language_model.lm_head")
    return replace(
        text,
        architecture=next((a for a in config.get("architectures") or () if a in _KIMI), _KIMI[0]),
        layouts=(
            published,
            # In saving, transformers gives the text model's layers the name of the vision tower's.
            replace(published, layer="language_model.model.blocks.{}."),
            names.under("model.language_model."),
        ),
        tied_output=bool(config["tie_word_embeddings"]),
        eos_token_ids=eos_token_ids(config) or text.eos_token_ids,
    )


def mistral4(config: Fields) -> DecoderSpec:
    rope = dict(config["rope_parameters"])
    growth, period = rope.pop("llama_4_scaling_beta"), rope["original_max_position_embeddings"]
    spec = _latent_decoder(
        {**config, "rope_parameters": rope},
        "Mistral4ForCausalLM",
        _sparse_after_the_first(config),
        _MISTRAL_NAMES,
        grouped_routing(config, "softmax"),
    )
    mixer = spec.mixers[0]
    assert isinstance(mixer, LatentAttentionSpec), "Every layer has the same latent attention."
    mixer = replace(mixer, scale_growth=float(growth), scale_period=int(period))
    return replace(spec, layer_specs=tuple(replace(own, mixer=mixer) for own in spec.layer_specs))


def mistral3(config: Fields) -> DecoderSpec:
    """The multimodal wrapper in which Mistral 4 is published. It runs as its text model."""
    if (kind := config["text_config"]["model_type"]) != "mistral4":
        raise MissingOption(f"A text model of the type {kind!r} is not supported for mistral3.")
    text = mistral4(config["text_config"])
    return in_wrapper(config, "Mistral3ForConditionalGeneration", text, _MISTRAL_NAMES)


def like_deepseek(config: Fields, architecture: str, sparse: Sequence[bool]) -> DecoderSpec:
    # The layers for multi-token prediction are numbered on from the model's own.
    first = config["num_hidden_layers"]
    count = config.get("num_nextn_predict_layers", config.get("num_mtp_layers", 1)) or 0
    extra = (f"*model.layers.{layer}.*" for layer in range(first, first + count))
    names = replace(_NAMES, unused=(*_NAMES.unused, *extra))
    config = {**config, "head_dim": config["qk_rope_head_dim"]}
    return _latent_decoder(config, architecture, sparse, names, grouped_routing(config))


def _latent_decoder(
    config: Fields, architecture: str, sparse: Sequence[bool], names: WeightNames, routing: Routing
) -> DecoderSpec:
    if config.get("moe_layer_freq") not in (None, 1):  # vLLM applies it, and transformers does not.
        refuse_set(config, "moe_layer_freq")
    layers = config["num_hidden_layers"]
    if len(sparse) != layers:
        raise ConfigError(f"mlp_layer_types has {len(sparse)} entries for {layers} layers.")
    spec = like_llama(config, architecture, [0] * layers, names, partial_rotary=True)
    rope, rotated = config["rope_parameters"], config["qk_rope_head_dim"]
    dim, interleaved = config["qk_nope_head_dim"] + rotated, bool(config["rope_interleave"])
    mixer = LatentAttentionSpec(
        LatentHeads(
            config["num_attention_heads"], dim, config["kv_lora_rank"], rotated, interleaved
        ),
        value_dim=int(config["v_head_dim"]),
        query_rank=config["q_lora_rank"],
        rotary=read_rotary(rope, config["head_dim"], config["max_position_embeddings"]),
        scale=dim**-0.5 * _mscale(rope) ** 2,
        bias=config["attention_bias"],
    )
    width = config["moe_intermediate_size"]
    shared = width * config["n_shared_experts"]
    experts = ExpertsSpec(config["n_routed_experts"], width, routing, shared_width=shared)
    return replace(
        spec,
        layer_specs=tuple(LayerSpec(mixer, own) for own in sparse),
        experts=experts if any(sparse) else None,
    )


def _sparse_after_the_first(config: Fields) -> list[bool]:
    return [i >= config["first_k_dense_replace"] for i in range(config["num_hidden_layers"])]


def _mscale(rope: Fields) -> float:
    """Return YaRN's factor on all dimensions of queries and keys, rotated or not."""
    if rope.get("rope_type", "default") == "default" or not rope.get("mscale_all_dim"):
        return 1.0
    return float(1 + 0.1 * rope["mscale_all_dim"] * math.log(max(rope["factor"], 1)))
