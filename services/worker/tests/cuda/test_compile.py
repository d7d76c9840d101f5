"""Every kernel compiles for real GPUs, into the instructions that it was written for."""

import re
import subprocess
from types import SimpleNamespace

import pytest
import torch
import triton
from triton.backends.compiler import GPUTarget

from tokenmill_kernels.cuda import matmul, nvrtc, packed
from tokenmill_kernels.cuda.attention import PagedAttention
from tokenmill_kernels.cuda.experts import Experts, Routing
from tokenmill_kernels.cuda.gpu import Chip, Gpu
from tokenmill_kernels.cuda.indexer import pick_keys
from tokenmill_kernels.cuda.latent_attention import PagedLatentAttention
from tokenmill_kernels.cuda.latent_projections import head_linear
from tokenmill_kernels.cuda.lora import LowRank, RowTiles
from tokenmill_kernels.cuda.matmul import Matmul
from tokenmill_worker.startup.gpu_backend import kernel_cache_path

# sm_80 with the least shared memory of the chips that run its code, which are sm_86 and sm_89.
TARGETS = pytest.mark.parametrize(
    ("chip", "dtype"),
    [
        (Chip("Ampere", "", 80, 108, 99 << 10), torch.float16),
        (Chip("Hopper", "", 90, 132, 227 << 10), torch.bfloat16),
    ],
    ids=["sm_80", "sm_90"],
)


def stack_bytes(cubin, folder):
    """For each kernel. A stack means that registers have spilled."""
    (folder / "code.cubin").write_bytes(cubin)
    command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", folder / "code.cubin"]
    usage = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    return {name: int(size) for name, size in re.findall(r"Function (\w+):\n.*STACK:(\d+)", usage)}


@TARGETS
def test_the_cuda_sources_compile_without_spilling(chip, dtype, tmp_path):
    cubin = nvrtc.cubin(chip.architecture, dtype == torch.float16, lambda _: tmp_path / "kept")
    stacks = stack_bytes(cubin, tmp_path)
    sources = "".join(path.read_text() for path in nvrtc.SOURCES.glob("*.cu"))
    assert len(stacks) == sources.count("__global__")
    assert set(stacks.values()) == {0}


def test_a_cubin_is_kept_until_its_source_or_target_changes(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(nvrtc, "SOURCES", tmp_path)
    for body, architecture, float16, kept in [
        ("", 90, False, 1),
        ("", 90, False, 1),
        ("", 80, False, 2),
        ("", 90, True, 3),
        (";", 90, False, 4),
    ]:
        (tmp_path / "one.cu").write_text(f"__global__ void one() {{{body}}}")
        assert nvrtc.cubin(architecture, float16, kernel_cache_path).startswith(b"\x7fELF")
        files = list(tmp_path.glob("tokenmill/kernels/*"))
        assert len(files) == kept
    for file in files:
        file.write_bytes(b"kept")
    assert nvrtc.cubin(90, False, kernel_cache_path) == b"kept"
    (tmp_path / "one.cu").write_text("nonsense")
    with pytest.raises(RuntimeError, match=r"one\.cu\(1\): error"):
        nvrtc.cubin(90, False, kernel_cache_path)


class CompilingGpu(Gpu):
    def __init__(self, chip, dtype):
        super().__init__(torch.device("meta"), chip, dtype, cache_path=None)
        self.compiled = []

    def upload(self, array):
        return self.empty(*array.shape, dtype=getattr(torch, array.dtype.name))

    def launch(self, *arguments):
        """The CUDA sources are compiled whole, by another test."""

    def launch_triton(self, kernel, grid, *arguments, **constants):
        def build(*arguments, **options):
            self.compiled.append(kernel.warmup(*arguments, grid=grid, **options))

        super().launch_triton({grid: build}, grid, *arguments, **constants)


def compiling_gpu(chip, dtype, monkeypatch):
    driver = SimpleNamespace(
        get_current_device=lambda: chip.name,
        get_current_stream=lambda _: 0,
        get_current_target=lambda: GPUTarget("cuda", chip.architecture, 32),
    )
    monkeypatch.setattr(triton.runtime.driver, "_active", driver)
    return CompilingGpu(chip, dtype)


@pytest.mark.slow
@TARGETS
def test_the_triton_kernels_compile_to_tensor_cores_and_wide_loads(
    chip, dtype, tmp_path, monkeypatch
):
    gpu = compiling_gpu(chip, dtype, monkeypatch)
    # In Llama-3.1-8B's shapes: each tile, and each way of going through the segments.
    down = Matmul(gpu, gpu.empty(4096, 14336), gpu.empty(4096), gated=False)
    for rows in (1, 64, 2048):
        down(gpu.empty(rows, 14336), gpu.empty(rows, 4096))
    Matmul(gpu, gpu.empty(28672, 4096), None, gated=True)(gpu.empty(2048, 4096))
    attention = PagedAttention(gpu, 32, 8, 128, 0.1, gpu.empty(1, 128))
    blocks = gpu.empty(1, dtype=torch.int32)
    attention.attend(gpu.empty(1, 2, 8, 16, 128).unbind(1), gpu.empty(1, 4096), blocks, blocks)
    # Gemma 2's attention, and experts of Qwen3-30B-A3B's shapes in both of their tiles.
    attention = PagedAttention(gpu, 16, 8, 256, 0.1, gpu.empty(8192, 256), 50.0, window=4096)
    attention.attend(gpu.empty(1, 2, 8, 16, 256).unbind(1), gpu.empty(1, 4096), blocks, blocks)
    weights = [(gpu.empty(1536, 2048), packed.allocate(gpu, 2048, 768, 4, 128, None))] * 128
    for rows in (1, 2048):
        experts = Experts(gpu, weights, Routing(8, True), "gelu_tanh")
        experts(gpu.empty(rows, 2048), gpu.empty(rows, 128))
    # gpt-oss's experts, in MXFP4 and with biases.
    weights = [tuple(packed.allocate(gpu, n, 2880, 4, 32, None, 2) for n in (5760, 2880))] * 32
    biases = tuple(gpu.empty(32, n, dtype=torch.float32) for n in (5760, 2880))
    experts = Experts(gpu, weights, Routing(4, True), "swiglu_oai", True, biases)
    experts(gpu.empty(1, 2880), gpu.empty(1, 32))
    Matmul(gpu, gpu.empty(1024, 512), None, False, "relu2")(gpu.empty(1, 512))

    assert len(gpu.compiled) == 13
    for kernel in gpu.compiled:
        ptx = kernel.asm["ptx"]
        assert kernel.metadata.shared <= chip.shared_bytes
        assert max(stack_bytes(kernel.asm["cubin"], tmp_path).values()) <= 64
        # One instruction for every tile, or a row's bits would depend on its batch.
        instructions = set(re.findall(r"\b(wgmma|mma)\.(?:mma_async|sync)", ptx))
        assert instructions == {"wgmma" if chip.architecture == 90 else "mma"}
        assert re.search(r"cp\.async\.cg\.shared\.global.*0x10", ptx)
        first = re.search(r"griddepcontrol\.wait|(ld|st|atom|async\.c.\.shared)\.global", ptx)[0]
        assert (first == "griddepcontrol.wait") == chip.overlaps_launches


@pytest.mark.slow
@TARGETS
def test_attention_compiles_with_gates_sinks_and_narrow_values(chip, dtype, tmp_path, monkeypatch):
    gpu = compiling_gpu(chip, dtype, monkeypatch)
    blocks, sinks = gpu.empty(1, dtype=torch.int32), gpu.empty(64, dtype=torch.float32)
    # Qwen3.5's heads, and those of MiMo-V2-Flash's sliding layers.
    gated = PagedAttention(gpu, 16, 4, 256, 0.1, gpu.empty(1, 64), gated=True)
    cache = gpu.empty(1, 2, 4, 16, 256).unbind(1)
    gated.attend(cache, gpu.empty(1, 4096), blocks, blocks, gates=gpu.empty(1, 10240))
    narrow = PagedAttention(gpu, 64, 8, 192, 0.1, gpu.empty(999, 64), window=129, value_dim=128)
    cache = gpu.empty(1, 8, 16, 192), gpu.empty(1, 8, 16, 128)
    narrow.attend(cache, gpu.empty(1, 12288), blocks, blocks, sinks)

    assert len(gpu.compiled) == 2
    for kernel in gpu.compiled:
        assert kernel.metadata.shared <= chip.shared_bytes
        assert max(stack_bytes(kernel.asm["cubin"], tmp_path).values()) <= 64


@pytest.mark.slow
@TARGETS
def test_attention_compiles_with_heads_of_512(chip, dtype, tmp_path, monkeypatch):
    gpu = compiling_gpu(chip, dtype, monkeypatch)
    # Gemma 4's layers of full attention.
    attention = PagedAttention(gpu, 32, 4, 512, 1.0, gpu.empty(1, 512))
    blocks = gpu.empty(1, dtype=torch.int32)
    attention.attend(gpu.empty(1, 2, 4, 16, 512).unbind(1), gpu.empty(1, 16384), blocks, blocks)

    (kernel,) = gpu.compiled
    assert kernel.metadata.shared <= chip.shared_bytes
    assert max(stack_bytes(kernel.asm["cubin"], tmp_path).values()) <= 64


@pytest.mark.slow
@TARGETS
def test_latent_attention_compiles_to_tensor_cores(chip, dtype, tmp_path, monkeypatch):
    gpu = compiling_gpu(chip, dtype, monkeypatch)
    # In DeepSeek-V3's shapes.
    blocks, scales = gpu.empty(1, dtype=torch.int32), gpu.empty(1, dtype=torch.float32)
    absorbed = head_linear(gpu, gpu.empty(128, 512, 128), 192, gpu.empty(1, 128 * 192))
    attention = PagedLatentAttention(gpu, 128, 512, 192, True, gpu.empty(1, 64), scales)
    paging = blocks, blocks, blocks
    indexer = gpu.empty(1, 16, 128), gpu.empty(1, 64 * 128), gpu.empty(1, 64)
    for picks in (None, pick_keys(gpu, 2048, 4096, *indexer, *paging)):
        attention.attend(gpu.empty(1, 16, 576), absorbed, gpu.empty(1, 128 * 64), *paging, picks)

    assert len(gpu.compiled) == 4
    for kernel in gpu.compiled:
        ptx = kernel.asm["ptx"]
        assert kernel.metadata.shared <= chip.shared_bytes
        assert max(stack_bytes(kernel.asm["cubin"], tmp_path).values()) <= 64
        assert re.search(r"\b(wgmma|mma)\.(mma_async|sync)", ptx)
        assert re.search(r"cp\.async\.cg\.shared\.global.*0x10", ptx)
        first = re.search(r"griddepcontrol\.wait|(ld|st|atom|async\.c.\.shared)\.global", ptx)[0]
        assert (first == "griddepcontrol.wait") == chip.overlaps_launches


@pytest.mark.slow
@TARGETS
def test_the_lora_kernels_compile_to_tensor_cores(chip, dtype, tmp_path, monkeypatch):
    monkeypatch.setattr(RowTiles, "select", lambda *_: None)
    gpu, part_columns = (
        compiling_gpu(chip, dtype, monkeypatch),
        [slice(0, None, 2), slice(1, None, 2)],
    )
    low_rank = LowRank(gpu, RowTiles(gpu, 4, 64), (28672, 4096), part_columns, 64)
    low_rank(gpu.empty(64, 4096), gpu.empty(64, 28672), None, True, "silu")

    assert len(gpu.compiled) == 2
    for kernel in gpu.compiled:
        ptx = kernel.asm["ptx"]
        assert kernel.metadata.shared <= chip.shared_bytes
        assert set(stack_bytes(kernel.asm["cubin"], tmp_path).values()) == {0}
        assert re.search(r"\b(wgmma|mma)\.(mma_async|sync)", ptx)
        first = re.search(r"griddepcontrol\.wait|(ld|st|atom|async\.c.\.shared)\.global", ptx)[0]
        assert (first == "griddepcontrol.wait") == chip.overlaps_launches


@pytest.mark.slow
@TARGETS
def test_quantised_matmuls_compile_with_weights_that_go_straight_to_the_tensor_cores(
    chip, dtype, tmp_path, monkeypatch
):
    gpu = compiling_gpu(chip, dtype, monkeypatch)
    # The tile for one row, and the one that fills the registers.
    for rows, shape, bits, group, exponent_bits in [
        (1, (4096, 14336), 8, 256, 0),
        (2048, (28672, 4096), 8, 128, 4),
        (1, (4096, 14336), 4, 16, 2),
        (2048, (28672, 4096), 4, 16, 2),
        (2048, (28672, 4096), 4, 64, 0),
    ]:
        weight = packed.allocate(gpu, *shape, bits, group, None, exponent_bits)
        matmul.Matmul(gpu, weight, None, gated=rows > 1)(gpu.empty(rows, shape[1]))
    tokens = gpu.empty(1, dtype=weight.grids.dtype)
    packed.look_up(gpu, weight, tokens, tokens)

    *matmuls, _ = gpu.compiled
    for kernel in gpu.compiled:
        assert kernel.metadata.shared <= chip.shared_bytes
        assert max(stack_bytes(kernel.asm["cubin"], tmp_path).values()) <= 64
    for kernel in matmuls:
        ptx = kernel.asm["ptx"]
        used = set(re.findall(r"\b(wgmma|mma)\.(?:mma_async|sync)", ptx))
        assert used == {"wgmma" if chip.architecture == 90 else "mma"}
        assert re.search(r"async_copy_global_to_local .*x!tt.ptr<i8>", kernel.asm["ttgir"])
        assert not re.search(r"cvt\.rn\.f32\.[su]", ptx)
