"""A tiny model on an emulated GPU, from the choice of the backend to the drawn tokens."""

import importlib.util
import itertools
import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from types import SimpleNamespace

import pytest

if sys.platform != "linux":
    pytest.skip("CUDA comes with torch only on Linux.", allow_module_level=True)

import numpy as np
import torch
from safetensors.torch import save_file

from tokenmill_config import Config, ConfigError, InclusiveRange, with_settings
from tokenmill_kernels.cuda import rows as row_kernels
from tokenmill_kernels.cuda.cases import decoder_shapes
from tokenmill_kernels.cuda.matmul import Matmul
from tokenmill_protocol.messages import Admission, Chunk, Sampling, Step
from tokenmill_worker.distributed.world import World
from tokenmill_worker.ops.cuda import backend as cuda
from tokenmill_worker.ops.cuda.graphs import row_buckets
from tokenmill_worker.speculation.cost_model import StepTimes
from tokenmill_worker.startup import backend as backends
from tokenmill_worker.startup import gpu_backend as cuda_choice
from tokenmill_worker.startup import memory_plan
from tokenmill_worker.startup.worker import start_rank, start_runner

from .emulation.device import CHIP, EmulatedGpu
from .emulation.ranks import Board, EnqueuedGloo

MIB = 1 << 20
PROMPTS = [np.random.default_rng(n).integers(0, 97, n).tolist() for n in (19, 3, 7)]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    config = {
        "model_type": "llama",
        "vocab_size": 97,
        "hidden_size": 32,
        "intermediate_size": 24,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
        "max_position_embeddings": 64,
    }
    layer = {"input_layernorm": (32,), "post_attention_layernorm": (32,)}
    layer |= {f"self_attn.{p}_proj": (32 if p in "qo" else 16, 32) for p in "qkvo"}
    layer |= {"mlp.gate_proj": (24, 32), "mlp.up_proj": (24, 32), "mlp.down_proj": (32, 24)}
    shapes = {f"model.layers.{i}.{name}": shape for i in (0, 1) for name, shape in layer.items()}
    shapes |= {"model.embed_tokens": (97, 32), "model.norm": (32,), "lm_head": (97, 32)}
    normal = partial(torch.normal, generator=torch.manual_seed(0))
    weights = {f"{n}.weight": normal(float("norm" in n), 0.2, s) for n, s in shapes.items()}
    save_file({name: w.bfloat16() for name, w in weights.items()}, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "tokenizer.json").touch()
    return folder


@pytest.fixture
def machine(monkeypatch):
    """Has small GPUs. Their kernels are checked only if a test asks, since that takes a while."""
    state = SimpleNamespace(gpus=[], count=1, total=8 * MIB, chip=CHIP, checked=False)

    def open_gpu(index, dtype, cache_path):
        state.gpus.append(EmulatedGpu(dtype, state.total, state.chip._replace(uuid=str(index))))
        return state.gpus[-1]

    check = cuda_choice.check_backend
    monkeypatch.setattr(cuda_choice, "check_backend", lambda *a: state.checked and check(*a))
    monkeypatch.setattr(cuda_choice, "open_gpu", open_gpu)
    monkeypatch.setattr(backends, "count_gpus", lambda: state.count)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(memory_plan, "_HEADROOM_BYTES", 0)
    state.open_gpu = open_gpu
    return state


def configure(model, **settings):
    small = {"max_num_batched_tokens": 20, "max_cudagraph_capture_size": 4}
    return with_settings(Config(), {"model": str(model), **small, **settings})


def start(model, **settings):
    return start_runner(configure(model, **settings))


def plan(ids, count, **sampling):
    """The first prompt comes in two chunks, and the others join its second."""
    admitted = [
        Admission(id, PROMPTS[id].copy(), len(PROMPTS[id]), Sampling(**sampling), [5 - id, id])
        for id in ids
    ]
    rest = [Chunk(id, 0, len(PROMPTS[id]), True) for id in ids[1:]]
    yield Step([], admitted[:1], [Chunk(0, 0, 17, False)])
    yield Step([], admitted[1:], [Chunk(0, 17, 2, True), *rest])
    for drawn in range(count - 1):
        yield Step([], [], [Chunk(id, len(PROMPTS[id]) + drawn, 1, True) for id in ids[::-1]])
    yield Step(ids, [], [])


def generate(runner, ids=(0, 1, 2), count=3, ahead=False, **sampling):
    planned = list(plan(list(ids), count, **sampling))
    steps = iter(planned)
    poll = partial(next, steps, None) if ahead else lambda: None
    results = [result for step in steps for result in runner.run_ahead(step, poll)]
    answers = {id: [] for id in ids}
    for step, result in zip(planned, results, strict=True):
        for chunk, outcome in zip(step.chunks, result.chunks, strict=True):
            answers[chunk.id] += [outcome] * chunk.sample
    return answers


def assert_alike(answers, expected, tolerance):
    for ours, theirs in zip(
        *(itertools.chain(*a.values()) for a in (answers, expected)), strict=True
    ):
        assert ours.tokens == theirs.tokens
        assert ours.logprobs[0].top_logprobs == pytest.approx(
            theirs.logprobs[0].top_logprobs, abs=tolerance
        )


@pytest.fixture(scope="module")
def expected(model):
    runner, _ = start(model, backend="reference", dtype="float32", kv_cache_memory_bytes=MIB)
    return generate(runner, seed=3, logprobs=3)


def test_a_gpu_is_chosen_checked_and_generates_what_the_reference_does(
    model, expected, machine, caplog
):
    machine.checked = True
    runner, facts = start(model)
    assert facts.backend.startswith("cuda sm_90 with Triton") and "WARNING" not in caplog.text
    replays = machine.gpus[0].replays
    together = generate(runner, seed=3, logprobs=3)
    assert_alike(together, expected, 0.1)
    assert machine.gpus[0].replays == replays + 2, "Both steps of three rows, padded to four."
    assert generate(runner, [0], seed=3, logprobs=3)[0] == together[0]


@pytest.mark.parametrize(
    ("settings", "path", "tolerance"),
    [({"dtype": "float16"}, "Triton", 0.01), ({"batch_invariant": False}, "cuBLAS", 0.1)],
)
def test_eager_float16_and_vendor_products_generate_it_too(
    model, expected, machine, settings, path, tolerance
):
    runner, facts = start(model, enforce_eager=True, **settings)
    assert_alike(generate(runner, seed=3, logprobs=3), expected, tolerance)
    assert path in facts.backend and machine.gpus[0].replays == 0


def test_a_step_is_launched_before_the_last_ones_tokens_arrive(model, machine, monkeypatch):
    runner, _ = start(model, max_cudagraph_capture_size=1)
    monkeypatch.setattr(cuda.CudaOps, "logit_rows", 2)
    monkeypatch.setattr(cuda, "TOKEN_RING_SIZE", 7)
    forward, fed = runner._model.forward, []
    runner._model.forward = lambda batch, *more: fed.extend(batch.tokens) or forward(batch, *more)
    # Each draw depends on the tokens before it, which the host must know by then.
    sampling = {"seed": 3, "temperature": 0.3, "presence_penalty": 2.0}
    in_turn = generate(runner, **sampling)
    assert min(fed) >= 0
    assert generate(runner, ahead=True, **sampling) == in_turn
    assert max(fed[-6:]) < 0

    stuck = generate(runner, [0], 2, ahead=True, allowed_token_ids=[5], bad_words=[[5]])
    assert stuck[0][0].failure == "invalid"


@pytest.mark.parametrize("method", ["draft_model", "ngram"])
def test_guesses_give_the_same_answer_in_fewer_steps(model, machine, monkeypatch, method):
    # With one token to draw, the answer repeats itself.
    allowed = [5] if method == "ngram" else None

    def answer(**settings):
        runner, _ = start(model, max_cudagraph_capture_size=1, **settings)
        tokens, sampling = (
            PROMPTS[1].copy(),
            Sampling(seed=3, logprobs=0, allowed_token_ids=allowed),
        )
        steps = runner.run(Step([], [Admission(0, tokens, 3, sampling, [1])], [])).chunks
        while len(tokens) < 8:
            start_at = len(tokens) - 1 if steps else 0
            chunk = Chunk(0, start_at, len(tokens) - start_at, True, draft=7 - len(tokens))
            steps += runner.run(Step([], [], [chunk])).chunks
        return len(steps), tokens, [score for step in steps for score in step.logprobs]

    times = (StepTimes([1, 2], [seconds] * 2) for seconds in (1, 0.001))
    monkeypatch.setattr("tokenmill_worker.startup.speculation.time_steps", lambda *_: next(times))
    how = {"method": method} if method == "ngram" else {"model": str(model)}
    plain, guessing = answer(), answer(speculative_config=how)
    assert guessing[1:] == plain[1:] and guessing[0] < plain[0]


def test_tensor_parallel_ranks_replay_their_collectives(model, expected, machine, monkeypatch):
    def connect(ops, group):
        return EnqueuedGloo(ops._gpu, group)

    def serve(rank):
        config = configure(model, tensor_parallel_size=2, cpu_threads=1 << 10)
        runner, _ = start_rank(config, World(board, rank, ["here"] * 2))
        if rank == 0:
            return generate(runner, seed=3, logprobs=3)
        return [runner.run(step) for step in plan([0, 1, 2], 3)]

    monkeypatch.setattr(cuda.CudaOps, "connect", connect)
    with ThreadPoolExecutor(2) as pool:
        board = Board()
        with pytest.raises(ConfigError, match="needs a GPU of its own, but they have 1"):
            list(pool.map(serve, range(2)))
        machine.count, board = 2, Board()
        answers, _ = pool.map(serve, range(2))
    assert_alike(answers, expected, 0.1)
    assert [gpu.replays for gpu in machine.gpus[2:]] == [2, 2]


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
    product, upload, machine.checked = Matmul.__call__, cuda.sampling.upload_params, True

    def wavering(matmul, x, residual=None):
        return product(matmul, x, residual).mul_(1.005 if len(x) > 1 else 1)

    with monkeypatch.context() as patch:
        patch.setattr(Matmul, "__call__", wavering)
        patch.setattr(Matmul, "turning_points", lambda *_: [1, 2])
        assert start(model, enforce_eager=True)[1].backend.startswith("cuda")
    assert "will not repeat bit for bit" in caplog.text

    def unseeded(gpu, draws):
        return upload(gpu, [(0, *draw[1:]) for draw in draws])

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


@pytest.mark.parametrize("most", [1, 3, 100, 2048])
def test_every_row_count_is_in_one_bucket_with_little_padding(most):
    buckets = list(row_buckets(most))
    for rows in range(1, most + 1):
        (bucket,) = (bucket for bucket in buckets if rows in bucket)
        assert bucket.last - rows < max(16, bucket.last / 5)
    assert buckets[-1].last == most and len(buckets) <= 28
    with pytest.raises(ValueError, match="holds nothing"):
        InclusiveRange(most, 0)


def test_the_gpu_check_runs_from_end_to_end(machine, monkeypatch, capsys):
    def shrunk(name, **values):
        tool = importlib.import_module(name)
        for key, value in values.items():
            monkeypatch.setattr(tool, key, value)
        return tool

    models = {"tiny": decoder_shapes(16, 8, 40, (2, 1, 8))}
    sizes = {"BATCH": 2, "PROMPT": 3, "CONTEXT": 8, "UNCACHED_BYTES": 99, "REPLAYS": 1, "SQUARE": 8}
    kernels = shrunk("tests.support.gpu_kernels", MODELS=models, open_gpu=machine.open_gpu, **sizes)
    sizes = {"SHORT_PROMPT": 3, "LONG_PROMPT": 5, "NEW_TOKENS": 4, "STREAMS": 2}
    serving = shrunk(
        "tests.support.gpu_serving", MODELS=models, WHOLE_MODELS={"tiny": (1, True, 1)}, **sizes
    )
    monkeypatch.setattr(cuda.CudaOps, "step_tokens", 2)
    assert (kernels.main(), serving.main()) == (0, 0)
    printed = capsys.readouterr().out
    for line in ("matmul down, 2 rows", "sample, 2 rows", "the same bits", "of the matmul rate"):
        assert line in printed
