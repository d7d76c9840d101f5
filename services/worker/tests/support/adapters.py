"""LoRA adapters that peft writes, and their logprobs by peft and by a worker."""

import numpy as np
import peft
import torch
from msgspec.structs import replace

from tests.support.blocks import groups_of, state_of, whole_table
from tokenmill_frontend.lora.files import read_adapter
from tokenmill_protocol.messages import NO_SLOT, Admission, Chunk, Sampling, Step
from tokenmill_worker.startup.worker import start_runner

from . import tiny_checkpoints as tiny
from .tiny_checkpoints import TOKENS, configure

LORA = {"enable_lora": True, "max_loras": 2, "max_lora_rank": 20, "max_model_len": 128}


def train(model_folder, folder, dtype=torch.float32, **options):
    """An adapter with random weights, and the logprobs that peft gives with it."""
    base = tiny.from_pretrained(model_folder)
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
    for step in tiny.steps(runner):
        chunks = [replace(c, slot=neighbours_slot if c.id else slot) for c in step.chunks]
        result, placed = runner.run(replace(step, chunks=chunks, placed=placed)), []
        logprobs += [each.logprob for each in result.chunks[1].prompt_logprobs] if result else []
    return np.array(logprobs)


def start(folder, **settings):
    return start_runner(configure(folder, **LORA | settings))[0]


TRAINED = [TOKENS[7], TOKENS[2], 205, TOKENS[70]]


def tune(
    model_folder, folder, retrained=(), save_tables="auto", vocab_size=None, seed=1, **options
):
    """An adapter with random values, and the logprobs that peft gives once it has loaded it."""

    def base():
        model = tiny.from_pretrained(model_folder)
        if vocab_size:
            model.resize_token_embeddings(vocab_size)
        return model

    config = peft.LoraConfig(**{"r": 5, "lora_alpha": 7, "target_modules": ["q_proj"], **options})
    torch.manual_seed(seed)  # Before peft, which initialises the adapter at random.
    model = peft.get_peft_model(base(), config)
    for name, weight in model.named_parameters(remove_duplicate=False):
        if weight.requires_grad or any(table in name for table in retrained):
            weight.data += torch.normal(0, 0.1, weight.shape)
    model.save_pretrained(folder, save_embedding_layers=save_tables)
    with torch.no_grad():
        loaded = peft.PeftModel.from_pretrained(base(), folder, torch_device="cpu")
        logits = loaded(torch.tensor([TOKENS])).logits
    return read_adapter(folder), logits[0].log_softmax(-1)[range(89), TOKENS[1:]].numpy()


def generate(runner, slots, placed=(), steps=6, ahead=True):
    """Each sequence's tokens. A step goes `ahead` whenever the runner allows it."""
    for _, adapter in placed:
        for part in adapter.parts():
            runner.adapters.receive(part)
    ids, sampling = range(len(slots)), Sampling(seed=5)
    admitted = [Admission(id, TOKENS[:9], 9, sampling, 0, state_of(runner, id)) for id in ids]
    first = [
        Chunk(id, 0, 9, True, whole_table([id], groups_of(runner)), slot=slots[id]) for id in ids
    ]
    plan = [Step([], admitted, first, [(slot, adapter.digest) for slot, adapter in placed])]
    for at in range(9, 8 + steps):
        plan.append(Step([], [], [Chunk(id, at, 1, True, slot=slots[id]) for id in ids]))
    results = []
    while plan:
        results += runner.run_ahead(plan.pop(0), lambda: plan.pop(0) if plan and ahead else None)
    runner.run(Step(list(ids), [], []))
    return [[result.chunks[id].tokens[0] for result in results] for id in ids]
