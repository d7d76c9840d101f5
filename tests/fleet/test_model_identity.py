"""A server answers from the model that it started with, or says why it cannot."""

import contextlib
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from tests.support.fault_injection import post
from tests.support.fleet import Fleet, wait_until
from tests.support.processes import descendants
from tests.support.tiny_llama import save_tiny_llama
from tokenmill import LLM, SamplingParams
from tokenmill.launch.in_process import open_in_process
from tokenmill_config import Config, ConfigError, with_settings
from tokenmill_frontend.failures import NoEngine
from tokenmill_hub import file_digests
from tokenmill_hub.model_identity import resolve_model
from tokenmill_worker.weights.checkpoint import Safetensors

CHANGED = "The model's files changed after tokenmill started"


@pytest.fixture
def model(tiny_model, tmp_path):
    return shutil.copytree(tiny_model, tmp_path / "model")


def flip_a_bit(file):
    """In place, with its size and its modification time kept."""
    before = file.stat()
    with file.open("r+b") as opened:
        opened.seek(-2, os.SEEK_END)
        byte = opened.read(1)[0]
        opened.seek(-2, os.SEEK_END)
        opened.write(bytes([byte ^ 1]))
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))


def answer(server, **body):
    reply = post(server, temperature=0, logprobs=1, max_tokens=8, **body)
    assert reply.status_code == 200, reply.text
    return reply.json()["choices"]


def kill_a_worker(server):
    worker = descendants(server, "tokenmill_worker")[0]
    worker.kill()
    wait_until(lambda: not worker.is_running())


def test_after_a_restart_changed_weights_are_refused_until_they_are_put_back(model):
    with Fleet(model, "--shutdown-timeout", 600) as fleet:
        server = fleet.server().sees(1)
        expected = answer(server)
        flip_a_bit(weights := model / "model.safetensors")
        kill_a_worker(server)
        refusal = post(server)
        assert (refusal.status_code, server.health()) == (503, 503)
        assert f"{CHANGED}: {weights} has other content" in refusal.json()["error"]["message"]
        flip_a_bit(weights)
        assert answer(server.sees(1)) == expected
        assert server.log().count("Starting the engine again") == 1


@pytest.mark.slow
def test_a_relative_folder_that_is_gone_is_not_looked_for_on_the_hub(model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("HuggingFaceTB").mkdir()
    folder = model.rename(tmp_path / "HuggingFaceTB/SmolLM2-135M-Instruct")
    with Fleet(folder.relative_to(tmp_path), "--shutdown-timeout", 0) as fleet:
        server = fleet.server().sees(1)
        folder.rename(model)
        kill_a_worker(server)
        assert server.process.wait(60) == 1
        assert f"the folder {folder} is gone" in server.log().splitlines()[-1]
        assert server.log().count("Starting the engine again") == 1


@pytest.mark.slow
def test_a_repointed_link_and_files_copied_anew_leave_the_model_as_it_was(
    model, tiny_model, tmp_path
):
    other, link = shutil.copytree(model, tmp_path / "other"), tmp_path / "current"
    (other / "model.safetensors").write_bytes(b"")
    link.symlink_to(model)
    with Fleet(link) as fleet:
        server = fleet.server().sees(1)
        expected = answer(server)
        link.unlink()
        link.symlink_to(other)
        shutil.rmtree(model)
        shutil.copytree(tiny_model, model, copy_function=shutil.copyfile)
        kill_a_worker(server)
        assert answer(server) == expected


@pytest.mark.slow
def test_an_engine_that_holds_the_model_serves_on_beside_one_that_cannot_load_it(model):
    with Fleet(model, "--data-parallel-size", 2, "--shutdown-timeout", 0) as fleet:
        server = fleet.server().sees(2)
        expected = answer(server)
        (template := model / "chat_template.json").write_text("{}")
        kill_a_worker(server)
        server.says(f"{CHANGED}: {template} is new")
        wait_until(lambda: len(descendants(server, "tokenmill_engine")) == 1)
        assert answer(server.sees(1)) == expected
        template.unlink()
        assert answer(server.sees(2)) == expected


@pytest.mark.slow
def test_llm_raises_that_the_files_changed(model):
    others = psutil.Process().children(recursive=True)
    with LLM(model) as llm:
        ours = set(psutil.Process().children(recursive=True)).difference(others)
        (worker,) = (each for each in ours if "tokenmill_worker" in each.cmdline())
        (model / "generation_config.json").unlink()
        worker.kill()
        with pytest.raises(NoEngine, match=f"{CHANGED}: .*generation_config.json is gone"):
            llm.generate("Hello", SamplingParams(max_tokens=1))


@pytest.mark.slow
def test_large_weights_are_read_while_the_engine_starts(tmp_path, monkeypatch):
    model = save_tiny_llama(tmp_path, hidden_size=192)
    weights, beside_engine = model / "model.safetensors", []
    others, hash_piece = psutil.Process().children(recursive=True), file_digests._hash_piece

    def workers():
        ours = set(psutil.Process().children(recursive=True)).difference(others)
        with contextlib.suppress(psutil.Error):
            return [each for each in ours if "tokenmill_worker" in each.cmdline()]

    def hash_once_there_is_a_worker(piece):
        if piece[0] == weights:
            wait_until(workers)
            beside_engine.append(piece)
        return hash_piece(piece)

    monkeypatch.setattr(file_digests, "_hash_piece", hash_once_there_is_a_worker)
    greedy = SamplingParams(temperature=0, max_tokens=4)
    with LLM(model) as llm:
        assert beside_engine
        expected = llm.generate("Hello", greedy)[0].outputs[0].text
        weights.touch()
        workers()[0].kill()
        assert llm.generate("Hello", greedy)[0].outputs[0].text == expected


def test_the_launcher_starts_the_services_before_any_slow_import():
    script = "import sys, tokenmill.launch.services; print(*sys.modules)"
    imported = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert not {"zmq", "numpy", "huggingface_hub.hf_api"}.intersection(imported)


ELSEWHERE = """
import msgspec
from tokenmill_engine import Executor, start_local_worker

class Elsewhere(Executor):
    def start_worker(self, launch):
        model = launch.model.replace("/model\\"", "/copy\\"")
        return start_local_worker(msgspec.structs.replace(launch, model=model))
"""


@pytest.mark.slow
def test_a_worker_on_another_machine_takes_its_copy_of_large_weights(tmp_path, monkeypatch):
    model = save_tiny_llama(tmp_path / "model", hidden_size=192)
    shutil.copytree(model, tmp_path / "copy")
    (tmp_path / "elsewhere.py").write_text(ELSEWHERE)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=":")
    with LLM(model, distributed_executor_backend="elsewhere.Elsewhere") as llm:
        assert llm.generate("Hello", SamplingParams(max_tokens=1))[0].outputs[0].token_ids


def test_files_that_change_before_the_first_load_are_refused(model):
    config = with_settings(Config(), {"model": model})
    resolved = resolve_model(config)
    flip_a_bit(model / "model.safetensors")
    with (
        pytest.raises(ConfigError, match=CHANGED),
        open_in_process(config, resolved),
    ):
        pass


SWAPPING = """
import runpy, sys
from pathlib import Path
from tokenmill_engine import Executor
from tokenmill_protocol.process import Child

class Swapping(Executor):
    def start_worker(self, launch):
        return Child("worker", "swapping", launch)

def swap(event, arguments):
    if event == "mmap.__new__" and not swapped:
        swapped.append(Path(__file__).with_name("model") / "model.safetensors")
        with swapped[0].open("r+b") as weights:
            weights.seek(-2, 2)
            weights.write(b"ab")

if __name__ == "__main__":
    swapped = []
    sys.addaudithook(swap)
    runpy.run_module("tokenmill_worker", run_name="__main__")
"""


@pytest.mark.slow
def test_weights_that_change_while_they_load_are_refused(model, tmp_path, monkeypatch):
    (tmp_path / "swapping.py").write_text(SWAPPING)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=":")
    with pytest.raises(ConfigError, match=f"{CHANGED}: .*model.safetensors has other content"):
        LLM(model, distributed_executor_backend="swapping.Swapping")


@pytest.mark.slow
@pytest.mark.parametrize(
    "flags",
    [
        ["--speculative-config", '{"model": "model", "quantization": null}'],
        ["--backend", "reference"],
        ["--model-impl", "transformers"],
    ],
    ids=["with a draft", "reference", "transformers"],
)
def test_a_live_server_reads_no_file_of_its_model_again(model, flags, monkeypatch):
    monkeypatch.chdir(model.parent)
    with Fleet(model, *flags) as fleet:
        server = fleet.server().sees(1)
        expected = answer(server)
        for process in psutil.Process(server.process.pid).children(recursive=True):
            held = [*process.memory_maps(), *process.open_files()]
            assert not [each.path for each in held if each.path.startswith(str(model))]
        for file in model.iterdir():
            with file.open("r+b") as opened:
                opened.write(bytes(file.stat().st_size))
        assert answer(server) == expected
        choices = ["positive", "negative"]
        assert answer(server, structured_outputs={"choice": choices})[0]["text"] in choices


@pytest.mark.parametrize("layout", ["stale index", "subfolder", "named in config.json"])
def test_the_weights_are_those_that_transformers_loads(model, layout):
    from safetensors.torch import load_file, save_file
    from transformers import AutoModelForCausalLM

    tensors = load_file(model / "model.safetensors")
    (model / "parts").mkdir()
    save_file({name: -tensor for name, tensor in tensors.items()}, model / "parts/a.safetensors")
    shard = "gone.safetensors" if layout == "stale index" else "parts/a.safetensors"
    index = {"metadata": {}, "weight_map": dict.fromkeys(tensors, shard)}
    (model / "model.safetensors.index.json").write_text(json.dumps(index))
    if layout == "subfolder":
        (model / "model.safetensors").rename(model / "old.safetensors")
    elif layout == "named in config.json":
        config = json.loads((model / "config.json").read_text()) | {"transformers_weights": shard}
        (model / "config.json").write_text(json.dumps(config))
    theirs = AutoModelForCausalLM.from_pretrained(model).lm_head.weight.detach().float().numpy()
    assert (Safetensors(model).raw("lm_head.weight").astype("f4") == theirs).all()
