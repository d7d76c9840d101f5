"""A quantised model is checked and served on an emulated GPU."""

import shutil

import pytest

from tokenmill_config import ConfigError
from tokenmill_kernels.cuda import matmul, packed

from ..support.emulated_serving import assert_alike, generate, start
from ..support.quantized_files import fp8, gptq, modelopt
from ..support.tiny_checkpoints import save


def test_a_quantised_model_passes_its_check_and_answers_as_on_the_cpu(model, machine):
    machine.checked = True
    sampling = {"count": 2, "temperature": 0.0, "logprobs": 3}
    precise = {"backend": "cpu", "cpu_isa": "portable"}  # Other paths round activations further.
    on_cpu, planned = start(model, quantization="int4", kv_cache_memory_bytes="1M", **precise)
    runner, facts = start(model, quantization="int4", backend="cuda", dtype="float16")
    assert facts.weight_bytes == planned.weight_bytes
    assert_alike(generate(runner, **sampling), generate(on_cpu, **sampling), 0.06)


@pytest.mark.slow
def test_an_fp8_model_passes_its_check_and_answers_as_on_the_cpu(model, machine, tmp_path):
    fp8(folder := shutil.copytree(model, tmp_path / "copy"), skip=["lm_head"])
    machine.checked = True
    sampling = {"count": 2, "temperature": 0.0, "logprobs": 3}
    on_cpu, planned = start(folder, backend="cpu", dtype="float16", kv_cache_memory_bytes="1M")
    runner, facts = start(folder, backend="cuda", dtype="float16")
    assert facts.weight_bytes == planned.weight_bytes
    assert_alike(generate(runner, **sampling), generate(on_cpu, **sampling), 0.01)


@pytest.mark.slow
def test_nvfp4_with_experts_passes_its_check_and_answers_as_the_reference(machine, tmp_path):
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 2}
    folder = save(tmp_path, "mixtral", num_local_experts=2, num_hidden_layers=1, **sizes)
    modelopt(folder, "NVFP4", skip=["gate.weight"])
    machine.checked = True
    sampling = {"count": 2, "temperature": 0.0, "logprobs": 3}
    exact, _ = start(folder, backend="reference", dtype="float32", kv_cache_memory_bytes="1M")
    runner, _ = start(folder, backend="cuda", dtype="float16")
    assert_alike(generate(runner, **sampling), generate(exact, **sampling), 0.02)


@pytest.mark.parametrize(
    ("owner", "name", "reason"),
    [(matmul, "in_order", "matmul qkv in 8 bits"), (packed, "look_up", "look_up")],
)
def test_a_wrong_kernel_never_serves(model, machine, tmp_path, monkeypatch, owner, name, reason):
    folder, right = shutil.copytree(model, tmp_path / "copy"), getattr(owner, name)
    if name == "in_order":
        gptq(folder, bits=8, group_size=16, desc_act=True)
    machine.checked = True
    monkeypatch.setattr(owner, name, lambda *arguments: right(*arguments).flip(1))
    with pytest.raises(ConfigError, match=f"{reason}.* is off by"):
        start(folder, backend="cuda", quantization=None if name == "in_order" else "int4")
