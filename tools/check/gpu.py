"""Check and time the CUDA backend on this machine's first GPU, without a network or a build.

    python -m tools.check.gpu [kernels] [serving] [contract]

`kernels` needs only torch, triton and numpy. The others also need pytest and what the worker does.
"""

import argparse
import importlib.util
import os
import signal
import subprocess
import sys
import time

from tests.support import ROOT

SOURCES = ("kernels", "packages/config", "packages/hub", "packages/protocol", "services/worker")
WORKER_NEEDS = ("huggingface_hub", "ml_dtypes", "msgspec", "psutil", "pydantic", "transformers")
NEEDS = {
    "kernels": ("torch", "triton", "numpy"),
    "serving": ("torch", "triton", "zmq", *WORKER_NEEDS),
    "contract": ("torch", "triton", "pytest", "scipy", *WORKER_NEEDS),
}


def command(part: str) -> list[str]:
    if part != "contract":
        return [sys.executable, "-u", "-m", f"tests.support.gpu_{part}"]
    # Most of its time goes to compiling Triton kernels for odd shapes, which cores can share.
    by_test = ["-n", "auto", "--maxprocesses", "8", "--dist", "load"]
    shared = by_test if importlib.util.find_spec("xdist") else []
    files = map(str, sorted(ROOT.glob("services/worker/tests/ops/test_*.py")))
    return [sys.executable, "-m", "pytest", "-q", "--tb=line", "-k", "cuda", *shared, *files]


def run(part: str, seconds: float) -> str:
    """In a process of its own, since a kernel that faults ruins its process's use of the GPU."""
    if missing := [name for name in NEEDS[part] if not importlib.util.find_spec(name)]:
        return f"not run: it needs {', '.join(missing)}"
    paths = [*(str(ROOT / source / "src") for source in SOURCES), *filter(None, sys.path)]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(paths), "HF_HUB_OFFLINE": "1"}
    child = subprocess.Popen(command(part), cwd=ROOT, env=environment, start_new_session=True)
    try:
        return "FAILED" if child.wait(seconds) else "passed"
    except subprocess.TimeoutExpired:
        return "out of time: run it alone, or raise --seconds"
    finally:
        if child.poll() is None:
            os.killpg(child.pid, signal.SIGKILL)
            child.wait()


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("parts", nargs="*", help="by default, all three")
    parser.add_argument("--seconds", type=float, default=470, help="for all the parts together")
    options = parser.parse_args(arguments)
    if unknown := set(options.parts) - NEEDS.keys():
        parser.error(f"{min(unknown)} is not one of {', '.join(NEEDS)}")

    sys.path.append(str(ROOT / "kernels/src"))
    from tokenmill_kernels.cuda import count_gpus

    if not count_gpus():
        print("There is no GPU here. `pytest services/worker` emulates one.", file=sys.stderr)
        return 1
    deadline, outcomes = time.monotonic() + options.seconds, {}
    for part in options.parts or NEEDS:
        print(f"\n==== {part}", flush=True)
        started = time.monotonic()
        outcomes[part] = run(part, deadline - started), time.monotonic() - started
    print()
    for part, (outcome, seconds) in outcomes.items():
        print(f"{part}: {outcome} ({seconds:.0f} s)")
    return int(any(outcome != "passed" for outcome, _ in outcomes.values()))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
