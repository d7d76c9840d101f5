"""DeepSeek-V3.2 and GLM-5: DeepSeek-V3 with sparse attention."""

from collections.abc import Sequence
from dataclasses import replace

from tokenmill_config import ConfigError
from tokenmill_worker.models.config_fields import CHECK_CONFIG, Fields, refuse_set
from tokenmill_worker.models.families.deepseek import like_deepseek
from tokenmill_worker.models.mixers.sparse_attention import INDEXER, SparseAttentionSpec
from tokenmill_worker.models.spec import DecoderSpec
from tokenmill_worker.ops.latent import IndexerHeads


def deepseek_v32(config: Fields) -> DecoderSpec:
    # With these vLLM shares picks between layers, which transformers does only for GLM-5.
    refuse_set(config, "index_topk_pattern", "indexer_types")
    if config.get("index_topk_freq") not in (None, 1):
        refuse_set(config, "index_topk_freq")
    kinds = ["full"] * config["num_hidden_layers"]
    return _with_indexers(config, "DeepseekV32ForCausalLM", kinds, interleaved=False)


def glm_moe_dsa(config: Fields) -> DecoderSpec:
    layers = config["num_hidden_layers"]
    kinds = config["indexer_types"][:layers]
    if len(kinds) < layers or kinds[:1] != ["full"] or set(kinds) - {"full", "shared"}:
        raise ConfigError(
            f"indexer_types must say 'full' or 'shared' for each of the {layers} layers, and "
            f"'full' for the first. {CHECK_CONFIG}"
        )
    return _with_indexers(config, "GlmMoeDsaForCausalLM", kinds, interleaved=True)


def _with_indexers(
    config: Fields, architecture: str, kinds: Sequence[str], interleaved: bool
) -> DecoderSpec:
    refuse_set(config, "mlp_bias")
    if other := set(config["layer_types"]) - {"indexed_attention", "deepseek_sparse_attention"}:
        raise ConfigError(
            f"Layers of the type {min(other)!r} are not supported for {architecture}."
        )
    # vLLM follows these keys, and transformers does not.
    for key, fixed in (("rope_interleave", True), ("indexer_rope_interleave", interleaved)):
        if config.get(key) not in (None, fixed):
            raise ConfigError(f"{key} must be {str(fixed).lower()} for {architecture}.")
    sparse = [kind == "sparse" for kind in config["mlp_layer_types"][: len(kinds)]]
    spec = like_deepseek({**config, "rope_interleave": True}, architecture, sparse)
    indexer = IndexerHeads(
        config["index_n_heads"], config["index_head_dim"], config["index_topk"], interleaved
    )
    full = SparseAttentionSpec(**vars(spec.mixers[0]), indexer=indexer)
    layers = (
        replace(own, mixer=replace(full, reuses_picks=kind == "shared"))
        for own, kind in zip(spec.layer_specs, kinds, strict=True)
    )
    (names,) = spec.layouts
    idle = (f"{names.layer.format(i)}{INDEXER}.*" for i, own in enumerate(kinds) if own == "shared")
    names = replace(names, unused=(*names.unused, *idle))
    return replace(spec, layer_specs=tuple(layers), layouts=(names,))
