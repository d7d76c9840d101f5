"""Experts that a checkpoint stores in one tensor are read one by one."""

import numpy as np
import pytest
import torch
from safetensors.numpy import save_file

from tokenmill_config import ConfigError
from tokenmill_worker.weights.checkpoint import Safetensors
from tokenmill_worker.weights.formats.registry import open_format
from tokenmill_worker.weights.formats.stored import Module
from tokenmill_worker.weights.regrouping import dequantize

STACK = np.arange(2 * 6 * 4, dtype=np.float32).reshape(2, 6, 4)


def stored(folder, tensors):
    save_file(tensors, folder / "model.safetensors")
    return Safetensors(folder)


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (["experts.gate_up_proj"], STACK[1, 3:]),
        (["experts.up_proj"], STACK[1]),
        (["input_linear.weight"], STACK[1, 3:]),
        (["experts.gate_up_proj", "experts.gate_up_proj_bias"], STACK[1, :, 1::2].T),
    ],
)
def test_an_expert_is_found_in_its_stack(tmp_path, names, expected):
    tensors = {f"m.{name}": STACK[:, 0].copy() if "bias" in name else STACK for name in names}
    checkpoint = stored(tmp_path, tensors)
    assert (checkpoint.read("m.experts.1.up_proj.weight", expected.shape) == expected).all()
    assert checkpoint.name_in_file("m.experts.1.up_proj.weight") == f"m.{names[0]}"


@pytest.mark.slow
def test_mxfp4_has_the_values_that_transformers_gives_it(tmp_path):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    random = np.random.default_rng(0)
    blocks = random.integers(0, 256, (2, 6, 3, 16), np.uint8)
    scales = random.integers(115, 130, (2, 6, 3), np.uint8)
    tensors = {"blocks": blocks, "scales": scales, "bias": np.zeros((2, 6), np.float32)}
    checkpoint = stored(tmp_path, {f"m.experts.gate_up_proj_{k}": v for k, v in tensors.items()})
    expected = convert_moe_packed_tensors(*map(torch.from_numpy, (blocks, scales))).float().numpy()
    _, find = open_format({"quant_method": "mxfp4"})
    matrix, columns = find(Module(checkpoint, "m.experts.1.up_proj", 3, 96)), slice(32, 80)
    got = dequantize(matrix.read(slice(1, 3), columns), matrix.groups[columns], exponent_bits=2)
    assert (got == expected[1, columns, 3::2].T).all()
    with pytest.raises(ConfigError, match="weight_blocks has the shape"):
        find(Module(checkpoint, "m.experts.1.up_proj", 3, 64))
