"""Check lm_eval, guidellm and LangChain against a real server.

The clients are installed with uv, in an environment of their own in tokenmill's cache folder.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tests.support.fleet import Fleet
from tokenmill_config import ModelConfig, cache_dir
from tokenmill_hub.model_files import locate

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
FILES = Path(__file__).resolve().parent / "client_files"
METRICS = {"facts_choice": "acc", "facts_generation": "exact_match"}
# The server keeps keys and values in bfloat16, and the reference in float32.
MOST_LOGPROB_DIFFERENCE = 0.25
GUIDELLM_REQUESTS = 24

# The clients get the model as a folder, so they need no host but the server.
NO_OTHER_HOSTS = {
    "DO_NOT_TRACK": "1",
    "HF_DATASETS_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_OFFLINE": "1",
    "LANGCHAIN_TRACING_V2": "false",
    "LANGSMITH_TRACING": "false",
    "NO_PROXY": "127.0.0.1",
    "OPENAI_API_KEY": "none",
    "OTEL_SDK_DISABLED": "true",
    "WANDB_MODE": "disabled",
}


class CheckFailed(Exception):
    pass


@dataclass(frozen=True)
class Clients:
    environment: Path
    model_folder: Path
    url: str
    scratch: Path

    def run(self, program: str, *arguments: str | Path) -> str:
        # torch's threads spin while they wait, which takes minutes on a busy machine.
        own = {"HF_DATASETS_CACHE": str(self.scratch / "datasets"), "OMP_WAIT_POLICY": "passive"}
        done = subprocess.run(
            [self.environment / "bin" / program, *arguments],
            cwd=FILES,
            env=os.environ | NO_OTHER_HOSTS | own,
            capture_output=True,
            text=True,
        )
        if done.returncode:
            output = (done.stdout + done.stderr)[-4000:]
            raise CheckFailed(f"{program} exited with status {done.returncode}:\n{output}")
        return done.stdout


@dataclass(frozen=True)
class Evaluation:
    scores: dict[str, float]
    logprobs: list[float]
    texts: list[str]


def evaluate(clients: Clients, backend: str, settings: str) -> Evaluation:
    folder = clients.scratch / backend
    clients.run(
        "lm_eval",
        *("--model", backend, "--model_args", settings, "--device", "cpu", "--batch_size", "8"),
        *("--include_path", FILES, "--tasks", ",".join(METRICS)),
        *("--output_path", folder, "--log_samples"),
    )

    def responses(task: str) -> list[Any]:
        (file,) = folder.rglob(f"samples_{task}_*.jsonl")
        samples = sorted(map(json.loads, file.read_bytes().splitlines()), key=lambda s: s["doc_id"])
        return [response for sample in samples for response in sample["filtered_resps"]]

    (report,) = folder.rglob("results_*.json")
    results = json.loads(report.read_bytes())["results"]
    return Evaluation(
        {metric: results[task][f"{metric},none"] for task, metric in METRICS.items()},
        [float(logprob) for logprob, _ in responses("facts_choice")],
        responses("facts_generation"),
    )


def check_lm_eval(clients: Clients) -> str:
    ours = evaluate(
        clients,
        "local-completions",
        f"model={MODEL},base_url={clients.url}/v1/completions,tokenizer={clients.model_folder}",
    )
    theirs = evaluate(clients, "hf", f"pretrained={clients.model_folder},dtype=float32")
    furthest = max(abs(a - b) for a, b in zip(ours.logprobs, theirs.logprobs, strict=True))
    same = sum(a == b for a, b in zip(ours.texts, theirs.texts, strict=True))
    scores = [f"{m} {ours.scores[m]:.3f} (hf {theirs.scores[m]:.3f})" for m in METRICS.values()]
    figures = (
        f"{', '.join(scores)}; {len(ours.logprobs)} loglikelihoods within {furthest:.3f}; "
        f"{same} of {len(ours.texts)} generations equal"
    )
    if ours.scores != theirs.scores or furthest > MOST_LOGPROB_DIFFERENCE:
        raise CheckFailed(figures)
    return figures


def check_guidellm(clients: Clients) -> str:
    figures = []
    for route in ("/v1/chat/completions", "/v1/completions"):
        report = clients.scratch / f"guidellm{route.replace('/', '-')}.json"
        clients.run(
            "guidellm",
            "run",
            *("--backend", f"kind=openai_http,target={clients.url},request_format={route}"),
            *("--tokenizer", f"kind=huggingface_auto,model={clients.model_folder}"),
            *("--data", "kind=synthetic_text,prompt_tokens=64,output_tokens=32"),
            *("--profile", "kind=concurrent,streams=4"),
            *("--constraint", f"kind=max_requests,count={GUIDELLM_REQUESTS}"),
            *("--output", f"kind=json,path={report}", "--disable-progress"),
        )
        (benchmark,) = json.loads(report.read_bytes())["benchmarks"]
        totals = benchmark["metrics"]["request_totals"]
        if totals["successful"] != GUIDELLM_REQUESTS or totals["errored"]:
            raise CheckFailed(f"{route}: {totals}")
        figures.append(f"{totals['successful']} of {totals['total']} requests succeeded on {route}")
    return "; ".join(figures)


def check_langchain(clients: Clients) -> str:
    return clients.run("python", FILES / "langchain_tool.py", f"{clients.url}/v1", MODEL).strip()


CHECKS: dict[str, Callable[[Clients], str]] = {
    "lm_eval": check_lm_eval,
    "guidellm": check_guidellm,
    "langchain": check_langchain,
}


def install_clients() -> Path:
    environment = cache_dir() / "client-checks"
    uv = ["uv", "--quiet"]
    make = ["venv", "--allow-existing", "--no-project", "--python", sys.executable]
    subprocess.run([*uv, *make, environment], check=True)
    install = ["pip", "install", "--python", str(environment), "--requirements"]
    subprocess.run([*uv, *install, FILES / "requirements.txt"], check=True)
    return environment


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=list(CHECKS), default=list(CHECKS))
    names = parser.parse_args().only
    environment = install_clients()
    model_folder = locate(ModelConfig(model=MODEL), weights=True)
    failed = False
    with Fleet(MODEL, "--max-model-len", 2048) as fleet, tempfile.TemporaryDirectory() as scratch:
        server = fleet.server("--enable-auto-tool-choice", "--tool-call-parser", "hermes").sees(1)
        clients = Clients(environment, model_folder, server.url, Path(scratch))
        for name in names:
            try:
                print(f"ok      {name}: {CHECKS[name](clients)}", flush=True)
            except CheckFailed as error:
                print(f"FAILED  {name}: {error}", flush=True)
                failed = True
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
