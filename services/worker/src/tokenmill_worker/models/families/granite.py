"""Granite 4: Mamba-2 and attention, with an MLP that may have experts beside it."""

from dataclasses import replace

from tokenmill_worker.models.config_fields import Fields
from tokenmill_worker.models.families.hybrid_fields import layer_types, require_silu, time_steps
from tokenmill_worker.models.families.llama import NAMES, like_llama, with_attention_bias
from tokenmill_worker.models.mixers.mamba2 import Mamba2Spec
from tokenmill_worker.models.rotary import Rotary
from tokenmill_worker.models.spec import DecoderSpec, ExpertsSpec, LayerSpec, MlpNames
from tokenmill_worker.ops.interface import Routing
from tokenmill_worker.ops.mamba import ScanHeads

_MLP = MlpNames("shared_mlp.input_linear", "shared_mlp.input_linear", "shared_mlp.output_linear")
_EXPERT = MlpNames(*(f"block_sparse_moe.experts.{{}}.{n}_proj" for n in ("gate", "up", "down")))
_LAYOUTS = tuple(
    replace(NAMES, mlp=_MLP, router=router, expert=_EXPERT, shared_expert=_MLP).under("model.")
    for router in ("block_sparse_moe.router.layer", "block_sparse_moe.router")
)


def granitemoehybrid(config: Fields) -> DecoderSpec:
    kinds = layer_types(config["layer_types"], "linear_attention", "full_attention")
    spec = like_llama(config, "GraniteMoeHybridForCausalLM", [0] * len(kinds))
    spec = with_attention_bias(spec, config).with_attention(
        lambda own: replace(
            own,
            heads=replace(own.heads, scale=config["attention_multiplier"]),
            rotary=own.rotary if config["position_embedding_type"] == "rope" else Rotary(),
        )
    )
    count, shared = config["num_local_experts"], config["shared_intermediate_size"]
    routing = Routing(config["num_experts_per_tok"], normalized=True)
    return replace(
        spec,
        layouts=_LAYOUTS,
        mlp_width=shared,
        layer_specs=tuple(
            LayerSpec(own.mixer if kind == "full_attention" else _mamba(config), sparse=count > 0)
            for kind, own in zip(kinds, spec.layer_specs, strict=True)
        ),
        experts=ExpertsSpec(count, spec.mlp_width, routing, shared_width=shared) if count else None,
        embedding_scale=config["embedding_multiplier"],
        residual_scale=config["residual_multiplier"],
        logit_divisor=config["logits_scaling"],
    )


def _mamba(config: Fields) -> Mamba2Spec:
    require_silu(config, "hidden_act")
    sizes = "mamba_n_heads", "mamba_n_groups", "mamba_d_head", "mamba_d_state"
    return Mamba2Spec(
        "mamba",
        ScanHeads(*(config[key] for key in sizes)),
        taps=config["mamba_d_conv"],
        conv_bias=config["mamba_conv_bias"],
        bias=config["mamba_proj_bias"],
        time_steps=time_steps(config),
    )
