"""Measure the throughput of streams that use several LoRA adapters, and of the same without.

python -m tools.bench.lora [MODEL]

The adapters are random, and change every linear layer of a model with Llama's tensor names.
"""

import argparse
import json
import random
import statistics
import tempfile
import time
from pathlib import Path

from tests.support.adapters import write_adapter
from tokenmill import LLM, LoRARequest, SamplingParams
from tokenmill_config import ModelConfig
from tokenmill_hub.model_files import locate


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", nargs="?", default=ModelConfig().model)
    parser.add_argument("--quantization")
    for name, default in (
        *(("streams", 16), ("adapters", 4), ("rank", 16)),
        *(("prompt-tokens", 64), ("new-tokens", 128), ("rounds", 3)),
    ):
        parser.add_argument(f"--{name}", type=int, default=default)
    given = parser.parse_args()
    model = locate(ModelConfig(model=given.model), weights=True)
    config = json.loads((model / "config.json").read_text())
    flags = {"quantization": given.quantization, "enable_prefix_caching": False}
    slots = {"enable_lora": True, "max_loras": given.adapters, "max_lora_rank": given.rank}
    tokens = random.Random(0).choices
    prompts = [
        tokens(range(config["vocab_size"]), k=given.prompt_tokens) for _ in range(given.streams)
    ]

    def rate(llm: LLM, loras: list[LoRARequest] | None, count: int) -> float:
        params = SamplingParams(temperature=0, max_tokens=count, ignore_eos=True)
        start = time.perf_counter()
        llm.generate(prompts, params, lora_request=loras, use_tqdm=False)
        return given.streams * count / (time.perf_counter() - start)

    with (
        tempfile.TemporaryDirectory() as folder,
        LLM(model, **flags) as plain,
        LLM(model, **flags, **slots) as adapted,
    ):
        written = [
            write_adapter(Path(folder, str(seed)), config, given.rank, seed)
            for seed in range(given.adapters)
        ]
        mixed = [written[stream % given.adapters] for stream in range(given.streams)]
        cases = {
            "without --enable-lora": (plain, None),
            "--enable-lora, no adapter in use": (adapted, None),
            f"{given.adapters} adapters of rank {given.rank}": (adapted, mixed),
        }
        for case in cases.values():
            rate(*case, 1)
        # Interleaved, so that a change in the machine's speed affects every case equally.
        rounds = [
            [rate(*case, given.new_tokens) for case in cases.values()] for _ in range(given.rounds)
        ]
    print(f"| {given.streams} streams | output tokens/s | share |\n| --- | --- | --- |")
    for place, name in enumerate(cases):
        speed = statistics.median(rates[place] for rates in rounds)
        share = statistics.median(rates[place] / rates[0] for rates in rounds)
        print(f"| {name} | {speed:.1f} | {share:.0%} |")


if __name__ == "__main__":
    main()
