"""Run schemathesis on the OpenAPI document of a real server, which this starts on loopback.

    uv run --with schemathesis -m tools.check.fuzz_api [--seconds 300] [schemathesis's flags]

It fails on a 5xx, an error inside a stream, a reply that the document does not describe, and an
error in the server's log.
"""

import argparse
import importlib.util
import json
import os
import re
import subprocess
import sys
import tempfile

from tests.support import ROOT
from tests.support.fleet import Fleet

_TINY = {
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 32,
}
_SERVER = f"""
    HuggingFaceTB/SmolLM2-135M-Instruct --load-format dummy --max-model-len 128 --cpu-threads 1
    --hf-overrides {json.dumps(_TINY, separators=(",", ":"))} --kv-cache-memory-bytes 4M
    --max-choices 8 --enable-auto-tool-choice --tool-call-parser hermes --reasoning-parser qwen3
    --enable-lora --allow-runtime-lora-updating --peer-timeout 60
"""
_CHECKS = "served_without_the_refused_fields,content_type_conformance,response_schema_conformance"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--seconds", type=int, default=300)
    arguments, for_schemathesis = parser.parse_known_args()
    if importlib.util.find_spec("schemathesis") is None:
        parser.error("schemathesis is not installed. Run this with `uv run --with schemathesis`.")
    with Fleet() as fleet, tempfile.TemporaryDirectory() as folder:
        server = fleet.server(*_SERVER.split(), "--allowed-lora-dirs", folder).sees(1)
        at_start = len(server.log())
        command = [sys.executable, "-m", "schemathesis.cli", "run", f"{server.url}/openapi.json"]
        command += [f"--checks={_CHECKS}", f"--max-time={arguments.seconds}"]
        command += ["--request-timeout=120", "--suppress-health-check=all", "--warnings=off"]
        variables = os.environ | {
            "SCHEMATHESIS_HOOKS": "tools.check.fuzz_api_hooks",
            "PYTHONPATH": str(ROOT),
            "no_proxy": "127.0.0.1",
        }
        status = subprocess.call([*command, *for_schemathesis], cwd=folder, env=variables)
        generated = server.metric("vllm:e2e_request_latency_seconds_count")
        complaints = re.findall(r"(?m)^(?!\S+ \S+ (?:INFO|WARNING) ).+", server.log()[at_start:])
    print(*complaints, f"{generated:.0f} choices were generated to their end.", sep="\n")
    return status or int(bool(complaints) or not generated)


if __name__ == "__main__":
    sys.exit(main())
