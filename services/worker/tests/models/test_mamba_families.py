"""What LFM2, Granite 4 and Nemotron-H need beyond the tests that every family gets."""

import json
import math
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from tokenmill_config import ConfigError
from tokenmill_worker.startup.worker import start_runner

from ..support.adapters import LORA, score, train
from ..support.ranks import on_workers
from ..support.tiny_checkpoints import FAMILIES, configure, ours, save, theirs

pytestmark = pytest.mark.slow
OWN = ["lfm2", "lfm2_moe", "granitemoehybrid", "nemotron_h"]


@pytest.mark.parametrize(
    ("family", "fields"),
    [
        ("lfm2", {"layer_types": None, "full_attn_idxs": [2], "block_auto_adjust_ff_dim": False}),
        ("lfm2_moe", {"use_expert_bias": False, "norm_topk_prob": False}),
        ("lfm2_moe", {"original_format": False}),
        ("granitemoehybrid", {"original_format": False, "mamba_n_groups": 3}),
        ("granitemoehybrid", {"mamba_conv_bias": False, "mamba_proj_bias": False}),
        ("granitemoehybrid", {"num_local_experts": 0, "position_embedding_type": "rope"}),
        ("granitemoehybrid", {"layer_types": ["attention"] * 3, "attention_bias": True}),
        ("granitemoehybrid", {"layer_types": ["mamba"] * 3, "use_cache": False}),
        ("nemotron_h", {"original_format": False, "n_routed_experts": 6, "n_group": 2}),
        ("nemotron_h", {"hybrid_override_pattern": "M-M*-", "mlp_bias": True, "use_bias": True}),
    ],
)
def test_a_variation_agrees_with_transformers(tmp_path, family, fields):
    folder = save(tmp_path, family, **FAMILIES[family] | fields)
    assert ours(folder, dtype="float32") == pytest.approx(theirs(folder), abs=1e-4)


@pytest.mark.parametrize("ranks", [2, 4])
def test_ranks_share_or_split_mambas_groups(saved, ranks):
    """Of four ranks, two split the first of the three groups, and the others have one each."""
    got, _ = on_workers(saved("nemotron_h"), ranks, 1, dtype="float32")
    assert got == pytest.approx(theirs(saved("nemotron_h")), abs=1e-4)


def test_experts_may_work_in_a_latent_space(tmp_path):
    """As in Nemotron 3 Super and Ultra."""
    fields = {"moe_latent_size": 20}
    folder = save(tmp_path / "model", "nemotron_h", **FAMILIES["nemotron_h"] | fields)
    exact, whole = theirs(folder), ours(folder, cuts=())
    assert on_workers(folder, 2, 2, dtype="float32")[0] == pytest.approx(exact, abs=1e-4)
    assert whole.tobytes() == ours(folder, cuts=(1, 2, 30), cpu_threads=2).tobytes()
    for got in whole, ours(folder, quantization="int8"):
        assert np.median(abs(got - exact)) < 0.03
    adapter, expected = train(folder, tmp_path / "adapter", target_modules=r".*_latent_proj")
    got = score(start_runner(configure(folder, dtype="float32", **LORA))[0], adapter)
    assert got == pytest.approx(expected, abs=2e-4)
    assert abs(exact - expected).max() > 0.01


@pytest.mark.parametrize("dtype", ["auto", "float32"])
def test_a_limit_on_time_steps_beyond_float32_is_no_limit(saved, dtype):
    huge, none = (
        ours(saved("nemotron_h"), dtype=dtype, hf_overrides={"time_step_limit": [0.0, most]})
        for most in (1e308, 1e30)
    )
    assert huge.tobytes() == none.tobytes()


def test_an_adapter_follows_mambas_projections_across_ranks(saved, tmp_path):
    folder = saved("granitemoehybrid")
    adapter, expected = train(folder, tmp_path, target_modules=["in_proj", "out_proj"])
    got, _ = on_workers(folder, 2, 1, lambda runner: score(runner, adapter), **LORA)
    assert np.median(abs(got - expected)) < 0.01 < np.median(abs(theirs(folder) - expected))


@pytest.mark.parametrize("family", OWN)
def test_a_family_can_be_quantised_or_given_dummy_weights(saved, family):
    plain = ours(saved(family))
    for quantization, limit in (("int8", 0.05), ("int4", 0.4)):
        assert 0 < np.median(abs(ours(saved(family), quantization=quantization) - plain)) < limit
    assert (ours(saved(family), load_format="dummy") < 0).all()


def test_nemotron_loads_as_it_is_published(saved, tmp_path):
    folder = shutil.copytree(saved("nemotron_h"), tmp_path / "published")
    config = json.loads((folder / "config.json").read_text())
    del config["layers_block_type"]
    config |= {"hybrid_override_pattern": "M-*ME", "time_step_limit": [0.0, math.inf]}
    (folder / "config.json").write_text(json.dumps(config))
    tensors = load_file(saved("nemotron_h") / "model.safetensors")
    assert "backbone.layers.4.mixer.experts.0.up_proj.weight" in tensors
    tensors["mtp.layers.0.enorm.weight"] = torch.ones(48)
    save_file(tensors, folder / "model.safetensors")
    unlimited = {"time_step_limit": [0.0, {"__float__": "Infinity"}]}
    assert ours(folder).tobytes() == ours(saved("nemotron_h"), hf_overrides=unlimited).tobytes()


@pytest.mark.parametrize(
    ("family", "fields", "reason"),
    [
        ("lfm2", {"conv_L_cache": 9}, "conv_L_cache is 9"),
        ("lfm2", {"layer_types": ["sliding_attention"] * 3}, "'sliding_attention' are not"),
        ("lfm2_moe", {"layer_types": None}, "does not give the layers' types"),
        ("granitemoehybrid", {"hidden_act": "gelu_new"}, "only silu"),
        ("granitemoehybrid", {"mamba_n_groups": 2}, "3 heads a multiple of its 2 groups"),
        ("granitemoehybrid", {"mamba_d_state": 512}, "state size is 512"),
        ("granitemoehybrid", {"mamba_d_conv": 1}, "has 1 taps"),
        ("nemotron_h", {"time_step_limit": [1.0, 0.5]}, "time_step_limit"),
        ("nemotron_h", {"moe_latent_size": 0}, "moe_latent_size must be positive"),
        ("nemotron_h", {"mlp_bias": True}, "mlp_bias"),
        ("nemotron_h", {"attention_bias": True}, "attention_bias"),
    ],
)
def test_what_is_not_implemented_is_refused(saved, family, fields, reason):
    with pytest.raises(ConfigError, match=reason):
        start_runner(configure(saved(family), hf_overrides=fields, model_impl="vllm"))
