"""What the families with sparse attention need beyond the checks of test_families.py."""

import shutil
from functools import partial

import numpy as np
import pytest
import torch

from tokenmill_config import ConfigError
from tokenmill_worker.startup.worker import start_runner

from ..support.quantized_files import edit, fp8
from ..support.ranks import on_workers
from ..support.tiny_checkpoints import FAMILIES, configure, ours, save, theirs

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:.*config file")]


@pytest.mark.parametrize("top", [3, 2048])
def test_any_number_of_picks_agrees_with_transformers(saved, tmp_path, top):
    save(tmp_path, "deepseek_v32", **FAMILIES["deepseek_v32"] | {"index_topk": top})
    assert ours(tmp_path, dtype="float32") == pytest.approx(theirs(tmp_path), abs=1e-4)
    assert np.median(abs(ours(tmp_path) - theirs(tmp_path))) < 0.01
    assert np.median(abs(theirs(saved("deepseek_v32")) - theirs(tmp_path))) > 0.03


def test_layers_that_share_picks_stay_on_one_stage(saved):
    folder = saved("glm_moe_dsa")  # An even cut would come before its shared layer.
    got, _ = on_workers(folder, 1, 2, dtype="float32")
    assert got == pytest.approx(theirs(folder), abs=1e-4)
    with pytest.raises(ConfigError, match=r"separate layers that share results\. Use 2 or less"):
        start_runner(configure(folder, pipeline_parallel_size=3))


def test_the_indexer_of_a_shared_layer_is_passed_over(saved, tmp_path):
    folder = shutil.copytree(saved("glm_moe_dsa"), tmp_path / "copy")
    edit(folder, config=lambda own: own.update(indexer_types=["full", "shared", "shared"]))
    assert ours(folder, dtype="float32") == pytest.approx(theirs(folder), abs=1e-4)


def test_block_fp8_keeps_its_values(saved, tmp_path, caplog):
    packed, plain = (shutil.copytree(saved("deepseek_v32"), tmp_path / name) for name in "ab")
    skip = ("embed", "lm_head", "mlp.gate.", "weights_proj")
    meant = fp8(packed, skip=skip, weight_block_size=[16, 16])
    assert any("indexer.wk" in name for name in meant)
    edit(plain, lambda tensors: tensors.update({k: torch.tensor(meant[k]) for k in meant}))
    got, _ = on_workers(packed, 2, 1, dtype="float32")
    assert got == pytest.approx(theirs(plain), abs=1e-4)
    caplog.clear()  # Two ranks cut through blocks, which one does not.
    assert np.median(abs(ours(packed) - got)) < 0.01
    assert "held unpacked" not in caplog.text


@pytest.mark.parametrize("quantization", ["int8", "int4"])
def test_it_can_be_quantised_as_it_loads(saved, quantization):
    run = partial(ours, saved("deepseek_v32"), quantization=quantization)
    widened = run(dtype="float32")
    assert np.median(abs(run(cpu_isa="portable") - widened)) < 0.01
    error = np.median(abs(widened - theirs(saved("deepseek_v32"))))
    assert 0 < error < (0.03 if quantization == "int8" else 0.3)


@pytest.mark.parametrize(
    ("family", "fields", "reason"),
    [
        ("deepseek_v32", {"index_topk": 0}, "index_topk must be positive"),
        ("deepseek_v32", {"index_head_dim": 6}, "index_head_dim is 6"),
        ("deepseek_v32", {"index_topk_freq": 4}, "sets index_topk_freq"),
        ("deepseek_v32", {"layer_types": ["full_attention"] * 2}, "type 'full_attention'"),
        ("deepseek_v32", {"rope_interleave": False}, "rope_interleave must be true"),
        ("glm_moe_dsa", {"indexer_rope_interleave": False}, "indexer_rope_interleave must be true"),
        ("glm_moe_dsa", {"indexer_types": ["shared", "full", "full"]}, "'full' for the first"),
    ],
)
def test_what_is_not_implemented_is_refused(saved, family, fields, reason):
    with pytest.raises(ConfigError, match=reason):
        start_runner(configure(saved(family), hf_overrides=fields))
