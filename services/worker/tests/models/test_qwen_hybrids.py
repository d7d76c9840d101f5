"""What Qwen3-Next and Qwen3.5 need beyond the tests of every family."""

import shutil
from functools import partial

import numpy as np
import pytest
import torch

from tokenmill_config import ConfigError
from tokenmill_worker.startup.worker import start_runner

from ..support.adapters import LORA, score, start, tune
from ..support.quantized_files import edit, fp8
from ..support.ranks import on_workers
from ..support.tiny_checkpoints import FAMILIES, configure, ours, save, theirs

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("family", ["qwen3_5_text", "qwen3_next"])
def test_heads_with_long_memories_agree_with_transformers_on_uneven_ranks(saved, family, tmp_path):
    """As they are initialised, most heads forget their state within a token or two."""
    folder = shutil.copytree(saved(family), tmp_path / "copy")
    rates = {"model.layers.0.linear_attn.A_log": torch.linspace(-6, -1, 6)}
    edit(folder, lambda tensors: tensors.update(rates))
    got, _ = on_workers(folder, 2, 1, dtype="float32")
    assert got == pytest.approx(theirs(folder), abs=1e-4)
    assert np.median(abs(ours(folder) - got)) < 0.01


def test_block_fp8_stays_packed_beside_b_and_a_in_bf16(saved, tmp_path, caplog):
    folder, plain = (shutil.copytree(saved("qwen3_5_text"), tmp_path / name) for name in "ab")
    skip = "embed", "lm_head", "in_proj_a", "in_proj_b", "conv1d"
    meant = fp8(folder, skip=skip, weight_block_size=[16, 16])
    assert any("in_proj_z" in name for name in meant)
    edit(plain, lambda tensors: tensors.update({k: torch.tensor(meant[k]) for k in meant}))
    exact = ours(folder, dtype="float32")
    assert exact == pytest.approx(theirs(plain), abs=1e-4)
    assert np.median(abs(ours(folder) - exact)) < 0.01
    assert "held unpacked" not in caplog.text


def test_stacked_experts_give_the_same_bits(saved, tmp_path):
    stacked = save(tmp_path, "qwen3_5_moe_text", False, **FAMILIES["qwen3_5_moe_text"])
    folders = stacked, saved("qwen3_5_moe_text")
    assert [b"gate_up_proj" in (f / "model.safetensors").read_bytes() for f in folders] == [1, 0]
    assert ours(stacked).tobytes() == ours(folders[1]).tobytes()


@pytest.mark.filterwarnings("ignore:.*config file")
@pytest.mark.parametrize(
    "options",
    [{"target_modules": ["shared_expert_gate"]}, {"modules_to_save": ["shared_expert_gate"]}],
    ids=["factors", "saved"],
)
def test_an_adapter_may_change_the_gate_of_the_shared_expert(saved, tmp_path, options):
    folder = saved("qwen3_5_moe_text")
    adapter, expected = tune(folder, tmp_path, **options)
    assert abs(expected - theirs(folder)).mean() > 0.005
    run = partial(score, adapter=adapter)
    assert run(start(folder, dtype="float32")) == pytest.approx(expected, abs=2e-4)
    assert np.median(abs(on_workers(folder, 2, 1, run, **LORA)[0] - expected)) < 0.01


def test_a_draft_head_is_passed_over(saved, tmp_path):
    folder = shutil.copytree(saved("qwen3_5"), tmp_path / "copy")
    edit(folder, lambda tensors: tensors.update({"mtp.fc.weight": torch.ones(48, 96).bfloat16()}))
    assert ours(folder).tobytes() == ours(saved("qwen3_5")).tobytes()


@pytest.mark.parametrize("family", ["qwen3_5", "qwen3_next"])
def test_the_projections_can_be_quantised(saved, family):
    plain = ours(saved(family))
    assert 0 < np.median(abs(ours(saved(family), quantization="int8") - plain)) < 0.05
    exact = ours(saved(family), quantization="int4", dtype="float32")
    assert np.median(abs(exact - plain)) > 0.02
    assert np.median(abs(ours(saved(family), quantization="int4") - exact)) < 0.03
    assert (ours(saved(family), load_format="dummy") < 0).all()


@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        ({"output_gate_type": "sigmoid"}, "output_gate_type 'sigmoid' is not supported"),
        ({"attn_output_gate": False}, "attn_output_gate False"),
        ({"hidden_act": "gelu_new"}, "hidden_act 'gelu_new'"),
        ({"layer_types": ["linear_attention", "chunked_attention"]}, "chunked_attention"),
        ({"linear_num_value_heads": 4}, "a multiple of linear_num_key_heads"),
        ({"linear_key_head_dim": 129}, "More than 128"),
        ({"linear_conv_kernel_dim": 1}, "linear_conv_kernel_dim 1"),
    ],
)
def test_what_is_not_implemented_is_refused(saved, fields, reason):
    with pytest.raises(ConfigError, match=reason):
        start_runner(configure(saved("qwen3_5_text"), hf_overrides=fields, model_impl="vllm"))
