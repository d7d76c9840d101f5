"""Starting on a GPU: the kernel check, the fallbacks and the memory plan."""

import subprocess
import sys

import pytest
import torch

from tokenmill_config import ConfigError
from tokenmill_kernels.cuda import rows as row_kernels
from tokenmill_kernels.cuda.matmul import Matmul
from tokenmill_worker.ops.cuda import backend as cuda

from ..support.emulated_serving import MIB, assert_alike, generate, start
from ..support.emulation.device import CHIP, EmulatedGpu


def test_a_wrong_kernel_never_serves(model, expected, machine, monkeypatch, caplog):
    norm, machine.checked = row_kernels.rms_norm, True
    monkeypatch.setattr(row_kernels, "rms_norm", lambda gpu, w, _, x: norm(gpu, w, 0.1, x))
    runner, facts = start(model)
    assert facts.backend.startswith("reference") and "rms_norm, 3 rows is off by" in caplog.text
    assert_alike(generate(runner, seed=3, logprobs=3), expected, 0.1)
    with pytest.raises(ConfigError, match=r"--backend cuda cannot run.*rms_norm"):
        start(model, backend="cuda")


def lose_a_row(gpu, kernel, grid, out, *arguments, launch, **constants):
    """Only where steps are long, so that one row would not show it."""
    launch(gpu, kernel, grid, out, *arguments, **constants)
    if constants.get("ROWS", 0) > 16:
        out[-1] = 0


def fail_to_compile(*_, **__):
    raise RuntimeError("ptxas fatal")


@pytest.mark.parametrize(
    ("fault", "logged"),
    [(lose_a_row, "matmul qkv, 17 rows is off by"), (fail_to_compile, "ptxas fatal")],
)
def test_one_wrong_tile_or_a_failed_compile_falls_back(
    model, machine, monkeypatch, caplog, fault, logged
):
    launch, machine.checked = EmulatedGpu.launch_triton, True
    monkeypatch.setattr(EmulatedGpu, "launch_triton", lambda *a, **k: fault(*a, launch=launch, **k))
    assert start(model)[1].backend.startswith("reference") and logged in caplog.text


def test_a_wrong_sampler_is_caught_and_bits_that_vary_are_announced(
    model, machine, monkeypatch, caplog
):
    call, upload, machine.checked = Matmul.__call__, cuda.sampling.upload_params, True

    def wavering(matmul, x, residual=None):
        return call(matmul, x, residual).mul_(1.005 if len(x) > 1 else 1)

    with monkeypatch.context() as patch:
        patch.setattr(Matmul, "__call__", wavering)
        patch.setattr(Matmul, "turning_points", lambda *_: [1, 2])
        assert start(model, enforce_eager=True)[1].backend.startswith("cuda")
    assert "will not repeat bit for bit" in caplog.text

    def unseeded(gpu, params):
        return upload(gpu, [(0, *row[1:]) for row in params])

    monkeypatch.setattr("tokenmill_worker.startup.cuda_check.check.check_kernels", lambda *_: [])
    monkeypatch.setattr(cuda.sampling, "upload_params", unseeded)
    assert start(model)[1].backend.startswith("reference") and "other tokens" in caplog.text


def test_what_the_kernels_cannot_do_is_said(model, machine, monkeypatch, caplog):
    assert start(model, dtype="float32")[1].backend.startswith("reference")
    machine.chip = CHIP._replace(architecture=75)
    assert start(model)[1].backend.startswith("reference")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert start(model, kv_cache_memory_bytes=MIB)[1].backend.startswith("cpu")
    for reason in ("not float32", "need sm_80, not sm_75", "built without CUDA"):
        assert reason in caplog.text
    machine.count = 0
    with pytest.raises(ConfigError, match="shows no GPU"):
        start(model, backend="cuda")


def test_without_a_gpu_torch_is_never_imported(model):
    script = (
        "import sys; from tokenmill_config import *; from tokenmill_worker.startup.worker import *;"
        "start_runner(with_settings(Config(), {'model': sys.argv[1]}));"
        "assert 'torch' not in sys.modules"
    )
    command = ["env", "CUDA_VISIBLE_DEVICES=", sys.executable, "-c", script, model]
    subprocess.run(command, check=True)


def test_the_cache_takes_what_a_trial_step_leaves_of_the_share(model, machine):
    _, facts = start(model, gpu_memory_utilization=0.5, enforce_eager=True)
    assert 4 * MIB - 100_000 < facts.kv_bytes + facts.weight_bytes + 20 * 97 * 6 < 4 * MIB


@pytest.mark.parametrize(
    ("total", "settings", "message"),
    [
        (100_000, {}, "too little memory to check the kernels"),
        (8 * MIB, {"gpu_memory_utilization": 0.001}, "--tensor-parallel-size.*--gpu-memory-util"),
        (8 * MIB, {"gpu_memory_utilization": 0.01}, "Lower --max-num-batched-tokens"),
        (MIB, {"max_num_batched_tokens": 9000}, "step of 9000 tokens. Lower --max-num-batched"),
        (8 * MIB, {"kv_cache_memory_bytes": 9 * MIB}, "--kv-cache-memory-bytes is 9.00 MiB"),
    ],
)
def test_running_out_of_memory_names_the_flag(model, machine, total, settings, message):
    machine.total = total
    with pytest.raises(ConfigError, match=message):
        start(model, enforce_eager=True, **settings)
