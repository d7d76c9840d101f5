"""LoRA adapters by every entry point: a server, its routes, `LLM`, run-batch and a fleet."""

import json
import re
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import httpx
import numpy as np
import pytest
from prometheus_client.parser import text_string_to_metric_families
from safetensors.numpy import load_file, save_file

from tests.support import ROOT
from tests.support.adapters import write_adapter
from tests.support.fleet import Fleet, free_port, wait_until
from tokenmill import LLM, SamplingParams
from tokenmill.lora.request import LoRARequest

HTTP = httpx.Client(timeout=120, trust_env=False)
PROMPT = [*range(100, 120)] * 3
ASKED = {"seed": 3, "max_tokens": 40, "ignore_eos": True, "logprobs": 0}
RANKS = {"a": 16, "b": 3, "c": 8, "tall": 17}
NAMES = [None, "a", "b", "c"]
SMALL = ["--kv-cache-memory-bytes", "4M", "--cpu-threads", 1]


@pytest.fixture(scope="module")
def root(tiny_model, tmp_path_factory):
    root = tmp_path_factory.mktemp("adapters")
    config = json.loads((tiny_model / "config.json").read_text())
    for seed, (name, rank) in enumerate(RANKS.items()):
        write_adapter(root / name, config, rank, seed)
    add_tables(root / "c", config)
    write_adapter(root / "wide", config | {"intermediate_size": 128}, 4, 0)
    write_adapter(root / "huge", config, 4, 0)
    (root / "huge/adapter_config.json").write_text('{"r": 4, "lora_alpha": 1e300}')
    return root


def add_tables(folder, model):
    """Factors for the embedding, and an output layer and a norm of its own."""
    settings = json.loads((folder / "adapter_config.json").read_text())
    vocab, width, rank = model["vocab_size"], model["hidden_size"], settings["r"]
    shapes = {
        "model.embed_tokens.lora_embedding_A": (rank, vocab),
        "model.embed_tokens.lora_embedding_B": (width, rank),
        "model.layers.0.input_layernorm.weight": (width,),
        "lm_head.weight": (vocab, width),
    }
    random, tensors = np.random.default_rng(0), load_file(folder / "adapter_model.safetensors")
    for name, shape in shapes.items():
        tensors[f"base_model.model.{name}"] = random.normal(0, 0.2, shape).astype(np.float32)
    save_file(tensors, folder / "adapter_model.safetensors")
    settings |= {"target_modules": ".*", "modules_to_save": ["lm_head", "0.input_layernorm"]}
    (folder / "adapter_config.json").write_text(json.dumps(settings))


def updating(root):
    return ["--enable-lora", "--allow-runtime-lora-updating", "--allowed-lora-dirs", root]


@pytest.fixture(scope="module")
def server(tiny_model, root):
    described = json.dumps({"name": "b", "path": str(root / "b"), "base_model_name": "parent"})
    modules = ["--lora-modules", f"a={root / 'a'}", described, f"c={root / 'c'}"]
    with Fleet(tiny_model, *SMALL) as fleet:
        yield fleet.server(*updating(root), *modules, "--max-loras", 2).sees(1)


@pytest.fixture(scope="module")
def expected(server):
    """Each one's answer when it runs alone."""
    answers = {name: answer(server, name) for name in NAMES}
    assert len({tuple(logprobs) for logprobs in answers.values()}) == len(NAMES)
    return answers


def post(service, route, **body):
    return HTTP.post(f"{service.url}/v1/{route}", json=body)


def complete(service, model, **fields):
    return post(service, "completions", model=model, **{"prompt": PROMPT, **ASKED, **fields})


def logprobs_of(body):
    return body["choices"][0]["logprobs"]["token_logprobs"]


def answer(service, model):
    reply = complete(service, model)
    assert reply.status_code == 200, reply.text
    return logprobs_of(reply.json())


def load(service, name, path, **fields):
    return post(service, "load_lora_adapter", lora_name=name, lora_path=str(path), **fields)


def adapters_in_use(service):
    families = text_string_to_metric_families(HTTP.get(f"{service.url}/metrics").text)
    (sample,) = (s for f in families for s in f.samples if s.name == "vllm:lora_requests_info")
    return [sample.labels[f"{state}_lora_adapters"] for state in ("running", "waiting")]


def refusal(reply):
    return f"{reply.status_code} {reply.json()['error']['message']}"


def test_adapters_are_listed_and_named_in_replies(server, root, tiny_model):
    cards = HTTP.get(f"{server.url}/v1/models").json()["data"]
    assert [(card["id"], card["root"], card["parent"]) for card in cards[1:3]] == [
        ("a", str(root / "a"), str(tiny_model)),
        ("b", str(root / "b"), "parent"),
    ]
    assert HTTP.get(f"{server.url}/v1/models/b").json() == cards[2]
    chat = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1}
    assert post(server, "chat/completions", model="b", **chat).json()["model"] == "b"
    assert complete(server, "a").json()["model"] == "a"
    assert complete(server, "unknown").status_code == 404


def test_more_adapters_than_slots_at_once_each_give_their_own_bits(server, expected):
    with ThreadPoolExecutor(16) as pool:
        answers = list(pool.map(lambda name: answer(server, name), NAMES * 4))
    assert answers == [expected[name] for name in NAMES * 4]


def test_the_prefix_cache_goes_by_content_and_not_by_name(server, root):
    def cached(name):
        usage = complete(server, name, cache_salt="fresh", max_tokens=1).json()["usage"]
        return usage["prompt_tokens_details"]["cached_tokens"]

    assert [cached(name) for name in ("a", None, "b", "a")] == [0, 0, 0, 48]
    copy = shutil.copytree(root / "a", root / "copy")
    assert load(server, "twin", copy).text == "Success: LoRA adapter 'twin' added successfully."
    assert cached("twin") == 48
    shutil.copytree(root / "c", copy, dirs_exist_ok=True)
    assert "400 The adapter `twin` has already been" in refusal(load(server, "twin", copy))
    assert load(server, "twin", copy, load_inplace=True).status_code == 200
    assert cached("twin") == 0
    assert post(server, "unload_lora_adapter", lora_name="twin").status_code == 200
    assert post(server, "unload_lora_adapter", lora_name="twin").status_code == 404
    assert complete(server, "twin").status_code == 404


def test_a_wrong_adapter_harms_nothing(server, root, tiny_model, expected):
    for name, path, reason in [
        ("a", root / "tall", "400 .*its rank is 17, and --max-lora-rank is 16"),
        ("a", root / "wide", "400 .*another base model"),
        ("a", root / "missing", "400 .*has no adapter_config.json"),
        ("a", tiny_model, "403 .*--allowed-lora-dirs"),
        (str(tiny_model), root / "b", "400 .*the name of the model itself"),
        ("", root / "b", "400 .*lora_name"),
    ]:
        assert re.match(reason, refusal(load(server, name, path, load_inplace=True)))
    # Its values are finite, but the activations and the cached keys that it makes are not.
    assert load(server, "huge", root / "huge").status_code == 200
    for _ in range(2):
        assert "not finite" in refusal(complete(server, "huge", prompt=PROMPT[:15]))
        reply = complete(server, "a", cache_salt=str(_))
        assert logprobs_of(reply.json()) == expected["a"]
    assert answer(server, None) == expected[None]


def test_an_adapter_that_learnt_a_token_needs_a_tokenizer_that_has_it(server, root, tiny_model):
    tokenizer = json.loads((tiny_model / "tokenizer.json").read_text())
    for name, added, status in [
        ("c", [], 200),
        ("c", ["<pad>"], 200),
        ("a", ["<new>"], 200),
        ("c", ["<new>"], 400),
    ]:
        folder = shutil.copytree(root / name, root / f"tokens-{name}", dirs_exist_ok=True)
        tokens = tokenizer["added_tokens"] + [{"id": 99, "content": text} for text in added]
        (folder / "tokenizer.json").write_text(json.dumps(tokenizer | {"added_tokens": tokens}))
        (folder / "tokenizer_config.json").write_text('{"pad_token": "<pad>"}')
        reply = load(server, "tokens", folder, load_inplace=True)
        assert reply.status_code == status
    assert re.search("'<new>' as the token 99.* --tokenizer", refusal(reply))


@pytest.mark.slow
def test_a_wrong_adapter_stops_the_start(tiny_model, root):
    with Fleet(tiny_model, *SMALL) as fleet:
        server = fleet.server("--enable-lora", "--lora-modules", f"x={root / 'tall'}")
        assert server.process.wait(120) == 1
        assert "--lora-modules x cannot be used: its rank is 17" in server.log()
        assert "Traceback" not in server.log()


@pytest.mark.slow
@pytest.mark.parametrize(
    "flags",
    [{"speculative_config": "itself", "max_loras": 3}, {"pipeline_parallel_size": 2}],
    ids=["draft model", "two stages"],
)
def test_llm_takes_lora_requests_and_gives_the_servers_bits(
    tiny_model, root, expected, flags, tmp_path
):
    def generate(loras):
        results = llm.generate([PROMPT] * len(loras), SamplingParams(**ASKED), lora_request=loras)
        assert [result.lora_request for result in results] == loras
        outputs = (result.outputs[0] for result in results)
        return [[next(iter(each.values())).logprob for each in out.logprobs] for out in outputs]

    if "speculative_config" in flags:
        flags = flags | {"speculative_config": {"model": str(tiny_model)}}
    modules = [f"c={root / 'c'}"]
    with LLM(tiny_model, enable_lora=True, lora_modules=modules, cpu_threads=1, **flags) as llm:
        own = LoRARequest("own", 1, shutil.copytree(root / "a", tmp_path / "own"))
        loras = [None, own, LoRARequest("b", 1, str(root / "b")), LoRARequest("c")]
        assert generate(loras) == list(expected.values())
        shutil.copytree(root / "b", own.lora_path, dirs_exist_ok=True)
        assert generate([own]) == [expected["b"]]

        chat, params = [{"role": "user", "content": "Hi"}], SamplingParams(**ASKED)
        plain, adapted = (llm.chat(chat, params, lora_request=lora)[0] for lora in (None, own))
        assert plain.outputs[0].logprobs != adapted.outputs[0].logprobs
        with pytest.raises(ValueError, match="tall cannot be used: its rank is 17"):
            llm.generate(PROMPT, lora_request=LoRARequest("tall", 2, root / "tall"))


@pytest.mark.slow
def test_run_batch_picks_adapters_by_model(tiny_model, root, expected, tmp_path):
    bodies = ({"model": name, "prompt": PROMPT, **ASKED} for name in ("a", None, "b"))
    lines = [
        json.dumps({"custom_id": str(n), "method": "POST", "url": "/v1/completions", "body": body})
        for n, body in enumerate(bodies)
    ]
    (tmp_path / "in").write_text("\n".join(lines))
    command = [sys.executable, "-m", "tokenmill", "run-batch", tiny_model, "-i", "in", "-o", "out"]
    flags = ["--enable-lora", "--lora-modules", f"a={root / 'a'}"]
    subprocess.run([*command, *flags], cwd=tmp_path, check=True)
    *good, bad = (json.loads(x)["response"] for x in (tmp_path / "out").read_text().splitlines())
    assert [logprobs_of(reply["body"]) for reply in good] == [expected["a"], expected[None]]
    assert bad["status_code"] == 404


@pytest.mark.slow
def test_a_stream_outlives_its_adapter_its_folder_and_its_engine(
    tiny_model, root, expected, brake, tmp_path, monkeypatch
):
    def stream(name, logprobs):
        body = {"model": name, "prompt": PROMPT, "stream": True, **ASKED}
        with HTTP.stream("POST", f"{frontend.url}/v1/completions", json=body) as reply:
            for line in reply.iter_lines():
                if line.startswith("data: {"):
                    logprobs += logprobs_of(json.loads(line.removeprefix("data: ")))

    monkeypatch.setenv("BRAKE_FILE", str(brake))
    monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=":")
    lora = [
        "--enable-lora",
        "--distributed-executor-backend",
        "tests.support.faulty_worker.FaultyExecutor",
    ]
    with Fleet(tiny_model, *SMALL) as fleet, ThreadPoolExecutor(2) as threads:
        first, plain, later = fleet.engine(*lora, "--max-loras", 2), fleet.engine(), free_port()
        frontend = fleet.frontend([first.port, plain.port, later], *updating(tmp_path))
        other = fleet.frontend([plain.port])
        frontend.sees(2)
        for name in "abc":
            shutil.copytree(root / name, tmp_path / name)
        assert all(load(frontend, name, tmp_path / name).is_success for name in "ab")
        streams = {"a": [], "b": []}
        reading = [threads.submit(stream, *item) for item in streams.items()]
        wait_until(lambda: all(streams.values()))
        assert adapters_in_use(frontend) == ["a,b", ""]

        assert load(frontend, "a", tmp_path / "c", load_inplace=True).is_success
        assert post(frontend, "unload_lora_adapter", lora_name="b").is_success
        for name in "abc":
            shutil.rmtree(tmp_path / name)
        first.kill()
        wait_until(lambda: frontend.metric("tokenmill:resumes_total") == 2)
        brake.unlink()
        fleet.engine(*lora, "--max-lora-rank", 64, port=later)
        for each in reading:
            each.result()
        assert streams == {"a": expected["a"], "b": expected["b"]}
        assert answer(frontend, "a") == expected["c"]

        assert answer(other.sees(1), None) == expected[None]
        assert "404 This route is off" in refusal(load(other, "a", root / "a"))
        assert not any("Traceback" in service.log() for service in fleet.services)
