"""Adapters that peft wrote give peft's logprobs, in every family and layout."""

import functools
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import peft
import pytest
import torch
import transformers
from msgspec.structs import replace

from tokenmill_config import ConfigError
from tokenmill_frontend.lora.files import read_adapter
from tokenmill_protocol.adapter_fit import fit_adapter
from tokenmill_protocol.adapters import InvalidAdapter
from tokenmill_protocol.messages import NO_SLOT
from tokenmill_worker.distributed.world import World
from tokenmill_worker.startup.worker import start_rank, start_runner

from . import tiny_checkpoints as tiny
from .emulation.ranks import Board
from .tiny_checkpoints import FAMILIES, TOKENS, configure

pytestmark = pytest.mark.filterwarnings("ignore:fan_in_fan_out", "ignore:.*config file")
LORA = {"enable_lora": True, "max_loras": 2, "max_lora_rank": 20, "max_model_len": 128}
ATTENTION = {"target_modules": ["q_proj", "k_proj", "v_proj", "o_proj"]}
OPTIONS = {"mixtral": ATTENTION, "qwen3_moe": ATTENTION}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return functools.cache(lambda f: tiny.save(tmp_path_factory.mktemp(f), f, **FAMILIES[f]))


def train(model_folder, folder, dtype=torch.float32, **options):
    """An adapter with random weights, and the logprobs that peft gives with it."""
    base = transformers.AutoModelForCausalLM.from_pretrained(
        model_folder, dtype=torch.float32, attn_implementation="eager"
    )
    config = {"r": 5, "lora_alpha": 7, "target_modules": "all-linear", **options}
    model = peft.get_peft_model(base, peft.LoraConfig(task_type="CAUSAL_LM", **config)).eval()
    torch.manual_seed(1)
    adapted = [weight for name, weight in model.named_parameters() if "lora_" in name]
    for weight in adapted:
        weight.data = torch.normal(0, 0.12, weight.shape).to(dtype).float()
    with torch.no_grad():
        logprobs = model(torch.tensor([TOKENS])).logits[0].log_softmax(-1)
    model.to(dtype).save_pretrained(folder)
    return read_adapter(folder), logprobs[range(89), TOKENS[1:]].numpy()


def score(runner, adapter, slot=1, neighbours_slot=NO_SLOT):
    for part in adapter.parts():
        runner.adapters.receive(part)
    placed, logprobs = [(1, adapter.digest)], []
    for step in tiny.steps():
        chunks = [replace(c, slot=neighbours_slot if c.id else slot) for c in step.chunks]
        result, placed = runner.run(replace(step, chunks=chunks, placed=placed)), []
        logprobs += [each.logprob for each in result.chunks[1].prompt_logprobs] if result else []
    return np.array(logprobs)


def start(folder, **settings):
    return start_runner(configure(folder, **LORA | settings))[0]


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_agrees_with_peft_and_keeps_its_own_bits(saved, family, tmp_path):
    adapter, expected = train(saved(family), tmp_path, **OPTIONS.get(family, {}))
    exact = score(start(saved(family), dtype="float32"), adapter)
    assert exact == pytest.approx(expected, abs=2e-4)

    runner, plain = start(saved(family)), tiny.ours(saved(family), max_model_len=128)
    assert np.median(abs(score(runner, adapter) - expected)) < 0.01
    assert np.median(abs(plain - expected)) > 0.03
    assert score(runner, adapter, NO_SLOT, neighbours_slot=1).tobytes() == plain.tobytes()


@pytest.mark.parametrize(
    "options",
    [
        {"use_rslora": True, "dtype": torch.bfloat16},
        {
            "rank_pattern": {"q_proj": 19, r"layers\.1\.mlp\..*": 1},
            "alpha_pattern": {"^model.layers.0.self_attn.v_proj": 30, "up_proj": 2.5},
            "dtype": torch.float16,
        },
        {"target_modules": ["k_proj", "up_proj"], "layers_to_transform": [1]},
        {"target_modules": r".*\.(v|gate)_proj", "exclude_modules": ["0.mlp.gate_proj"]},
    ],
    ids=["rsLoRA", "patterns", "layers", "regex"],
)
def test_an_option_means_what_it_does_in_peft(saved, options, tmp_path):
    adapter, expected = train(saved("llama"), tmp_path, **options)
    got = score(start(saved("llama"), dtype="float32"), adapter)
    assert got == pytest.approx(expected, abs=2e-4)


@pytest.mark.parametrize(
    ("family", "options", "reason"),
    [
        ("llama", {"use_dora": True}, "use_dora"),
        ("llama", {"modules_to_save": ["up_proj"]}, "replaces .*up_proj and not mlp.gate_proj"),
        ("mixtral", {"modules_to_save": ["gate"], **ATTENTION}, "mlp.gate, which this model lacks"),
        ("llama", {"init_lora_weights": "pissa"}, "init_lora_weights=pissa"),
        ("llama", {"target_modules": ["lm_head"], "r": 21}, "its rank is 21"),
        ("llama", {"r": 21}, "its rank is 21, and --max-lora-rank is 20"),
        ("mistral", {}, "another base model: .*k_proj has 48 inputs and 32 outputs"),
        ("phi3", {}, "gate_up_proj, which this model lacks .* self_attn.q_proj"),
        ("mixtral", {"target_parameters": ["experts.down_proj"], **ATTENTION}, "target_parameters"),
    ],
)
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_what_would_not_be_pefts_answer_is_refused(saved, family, options, reason, tmp_path):
    with pytest.raises(InvalidAdapter, match=reason):
        adapter, _ = train(saved(family), tmp_path, **options)
        fit_adapter(adapter, start(saved("llama")).adapters.facts)


@pytest.mark.parametrize("family", ["llama", "phi3", "gpt2"])
def test_two_stages_of_two_ranks_share_an_adapter_out(saved, family, tmp_path):
    adapter, expected = train(saved(family), tmp_path)
    sizes = {"tensor_parallel_size": 2, "pipeline_parallel_size": 2}
    config, board = configure(saved(family), **sizes, **LORA), Board()

    def serve(rank):
        return score(start_rank(config, World(board, rank, ["127.0.0.1"] * 4))[0], adapter)

    with ThreadPoolExecutor(4) as pool:
        (got,) = (logprobs for logprobs in pool.map(serve, range(4)) if len(logprobs))
    # Activations in bf16 leave up to 0.01. Without the adapter it is 0.4 or more.
    assert np.median(abs(got - expected)) < 0.015


@pytest.mark.parametrize("quantization", ["int8", "int4"])
def test_an_adapter_goes_on_top_of_quantised_weights(saved, quantization, tmp_path):
    adapter, _ = train(saved("llama"), tmp_path)
    runner = start(saved("llama"), quantization=quantization)
    widened = start(saved("llama"), quantization=quantization, dtype="float32")
    precise = start(saved("llama"), quantization=quantization, cpu_isa="portable")
    expected = score(widened, adapter)
    assert np.median(abs(score(precise, adapter) - expected)) < 0.01
    assert np.median(abs(score(runner, adapter) - expected)) < 0.02  # Activations are rounded too.
    plain = tiny.ours(saved("llama"), quantization=quantization, max_model_len=128)
    assert score(runner, adapter, NO_SLOT, neighbours_slot=1).tobytes() == plain.tobytes()


def test_slots_that_do_not_fit_in_memory_are_named(saved):
    huge = {"load_format": "dummy", "hf_overrides": {"intermediate_size": 200_000}}
    with pytest.raises(ConfigError, match="lower --max-loras or --max-lora-rank"):
        start(saved("llama"), max_loras=1024, max_lora_rank=1024, **huge)
