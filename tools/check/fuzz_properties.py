"""Run the suite's property tests on fresh examples, and on many more of them.

    uv run --group test -m tools.check.fuzz_properties [--examples 2000] [--seed N] [pytest's flags]

A test that sets its own number of examples keeps it.
"""

import argparse
import os
import secrets
import subprocess
import sys

from tests.support import ROOT


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--examples", type=int, default=2000, help="For each property.")
    parser.add_argument("--seed", type=int, default=secrets.randbits(32))
    arguments, for_pytest = parser.parse_known_args()
    print(f"--examples {arguments.examples} --seed {arguments.seed}", flush=True)
    tests = [file for folder in ("packages", "services") for file in _tests(folder)]
    command = [sys.executable, "-m", "pytest", "-m", "hypothesis", "--timeout=0"]
    command += ["--hypothesis-profile=fuzz", f"--hypothesis-seed={arguments.seed}"]
    variables = os.environ | {"FUZZ_EXAMPLES": str(arguments.examples)}
    return subprocess.call([*command, *for_pytest, *tests], cwd=ROOT, env=variables)


def _tests(folder: str) -> list[str]:
    """Only the files with properties, since collecting the others takes long."""
    files = sorted((ROOT / folder).glob("*/tests/**/test_*.py"))
    return [str(file) for file in files if "@given" in file.read_text()]


if __name__ == "__main__":
    sys.exit(main())
