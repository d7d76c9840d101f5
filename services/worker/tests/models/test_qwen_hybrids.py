"""What Qwen3-Next and Qwen3.5 need beyond the tests of every family."""

import shutil

import numpy as np
import pytest
import torch

from tokenmill_config import ConfigError
from tokenmill_worker.startup.worker import start_runner

from ..support.quantized_files import edit
from ..support.ranks import on_workers
from ..support.tiny_checkpoints import configure, ours, theirs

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
