"""A quantised model on an emulated GPU, and its kernels compiled for real ones."""

import re
import shutil
import sys

import pytest

if sys.platform != "linux":
    pytest.skip("CUDA comes with torch only on Linux.", allow_module_level=True)


from tokenmill_config import ConfigError
from tokenmill_kernels.cuda import matmul, packed

from .quantized_files import fp8, gptq
from .test_cuda_compile import TARGETS, compiling_gpu, stack_bytes
from .test_cuda_serving import assert_alike, generate, machine, model, start  # noqa: F401


def test_a_quantised_model_passes_its_check_and_answers_as_on_the_cpu(model, machine):  # noqa: F811
    machine.checked = True
    sampling = {"count": 2, "temperature": 0.0, "logprobs": 3}
    precise = {"backend": "cpu", "cpu_isa": "portable"}  # Other paths round activations further.
    on_cpu, planned = start(model, quantization="int4", kv_cache_memory_bytes="1M", **precise)
    runner, facts = start(model, quantization="int4", backend="cuda", dtype="float16")
    assert facts.weight_bytes == planned.weight_bytes
    assert_alike(generate(runner, **sampling), generate(on_cpu, **sampling), 0.06)


def test_an_fp8_model_passes_its_check_and_answers_as_on_the_cpu(model, machine, tmp_path):  # noqa: F811
    fp8(folder := shutil.copytree(model, tmp_path / "copy"), skip=["lm_head"])
    machine.checked = True
    sampling = {"count": 2, "temperature": 0.0, "logprobs": 3}
    on_cpu, planned = start(folder, backend="cpu", dtype="float16", kv_cache_memory_bytes="1M")
    runner, facts = start(folder, backend="cuda", dtype="float16")
    assert facts.weight_bytes == planned.weight_bytes
    assert_alike(generate(runner, **sampling), generate(on_cpu, **sampling), 0.01)


@pytest.mark.parametrize(
    ("owner", "name", "reason"),
    [(matmul, "in_order", "matmul qkv in 8 bits"), (packed, "look_up", "look_up")],
)
def test_a_wrong_kernel_never_serves(model, machine, tmp_path, monkeypatch, owner, name, reason):  # noqa: F811
    folder, right = shutil.copytree(model, tmp_path / "copy"), getattr(owner, name)
    if name == "in_order":
        gptq(folder, bits=8, group_size=16, desc_act=True)
    machine.checked = True
    monkeypatch.setattr(owner, name, lambda *arguments: right(*arguments).flip(1))
    with pytest.raises(ConfigError, match=f"{reason}.* is off by"):
        start(folder, backend="cuda", quantization=None if name == "in_order" else "int4")


@TARGETS
def test_the_kernels_compile_with_weights_that_go_straight_to_the_tensor_cores(
    chip, dtype, tmp_path, monkeypatch
):
    gpu = compiling_gpu(chip, dtype, monkeypatch)
    # The tile for one row, and the one that fills the registers.
    for rows, shape, bits, group, exponent_bits in [
        (1, (4096, 14336), 8, 256, 0),
        (2048, (28672, 4096), 8, 128, 4),
        (2048, (28672, 4096), 4, 64, 0),
    ]:
        weight = packed.allocate(gpu, *shape, bits, group, None, exponent_bits)
        matmul.Matmul(gpu, weight, None, gated=rows > 1)(gpu.empty(rows, shape[1]))
    tokens = gpu.empty(1, dtype=weight.grids.dtype)
    packed.look_up(gpu, weight, tokens, tokens)

    *products, _ = gpu.compiled
    for kernel in gpu.compiled:
        assert kernel.metadata.shared <= chip.shared_bytes
        assert max(stack_bytes(kernel.asm["cubin"], tmp_path).values()) <= 64
    for kernel in products:
        ptx = kernel.asm["ptx"]
        used = set(re.findall(r"\b(wgmma|mma)\.(?:mma_async|sync)", ptx))
        assert used == {"wgmma" if chip.architecture == 90 else "mma"}
        assert re.search(r"async_copy_global_to_local .*x!tt.ptr<i8>", kernel.asm["ttgir"])
        assert not re.search(r"cvt\.rn\.f32\.[su]", ptx)
