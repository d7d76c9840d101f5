"""Run the CPU kernels' tests under AddressSanitizer with UBSan, and under ThreadSanitizer.

python -m tools.check.sanitizers [address] [thread]

It needs Linux, g++ and uv. Each build is made in a temporary folder, and is first given a fault on
purpose, which the sanitizer must report. It covers the instruction sets that this processor has.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

from tests.support import ROOT
from tokenmill_kernels.cpu import instruction_sets


class Sanitizer(NamedTuple):
    flags: str
    runtime: str
    report: str
    """What it says of the fault that is made on purpose."""


SANITIZERS = {
    "address": Sanitizer(
        "-fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all",
        "libasan.so",
        "AddressSanitizer: heap-buffer-overflow",
    ),
    "thread": Sanitizer("-fsanitize=thread", "libtsan.so", "ThreadSanitizer: data race"),
}
OPTIONS = {
    "ASAN_OPTIONS": "detect_leaks=0",  # Python frees little at exit.
    "UBSAN_OPTIONS": "print_stacktrace=1",
    "TSAN_OPTIONS": "halt_on_error=1",
    # The threads of numpy and torch wait in ways that ThreadSanitizer cannot see.
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
}
# These flags come after CMake's own, and so override them. Its -O3 would take far longer, and so
# would instrumenting an instruction set that cannot run here.
LAUNCHER = """#!/bin/sh
case "$*" in
  {runnable}) exec "$@" -O1 -g1 ;;
  *TM_PATH=*) exec "$@" -O0 -g0 -fno-sanitize=all ;;
  *) exec "$@" -O0 -g1 ;;
esac
"""


def build(name: str, folder: Path) -> Path:
    runnable = "|".join(f'*"TM_PATH={isa.replace("-", "_")} "*' for isa in instruction_sets())
    launcher = folder / "compile"
    launcher.write_text(LAUNCHER.format(runnable=runnable))
    launcher.chmod(0o700)
    settings = {
        "CXX": "g++",
        "CXXFLAGS": SANITIZERS[name].flags,
        "CMAKE_CXX_COMPILER_LAUNCHER": str(launcher),
        "SKBUILD_CMAKE_BUILD_TYPE": "Debug",
        "SKBUILD_INSTALL_STRIP": "false",
    }
    command = ["uv", "build", "--wheel", "--python", sys.executable, "-o", str(folder), "kernels"]
    built = _capture(command, os.environ | settings)
    if built.returncode:
        raise SystemExit(f"{built.stdout}The {name} build failed.")
    (wheel,) = folder.glob("*.whl")
    shutil.unpack_archive(wheel, folder, "zip")
    (module,) = folder.glob("tokenmill_kernels/cpu*.so")
    return module


def check(name: str, module: Path) -> None:
    sanitizer = SANITIZERS[name]
    # Python does not link libstdc++, and the runtime looks for its `throw` as it starts.
    preloaded = " ".join(_library(each) for each in (sanitizer.runtime, "libstdc++.so"))
    environment = os.environ | OPTIONS | {"LD_PRELOAD": preloaded}
    command = [sys.executable, "-m", "tools.check.sanitized_kernels", name, str(module)]
    provoked = _capture([*command, "fault"], environment)
    if not provoked.returncode or sanitizer.report not in provoked.stdout:
        raise SystemExit(f"{provoked.stdout}The {name} build missed a fault made on purpose.")
    if subprocess.run([*command, "tests"], cwd=ROOT, env=environment).returncode:
        raise SystemExit(f"The tests fail with the {name} build.")
    print(f"{name}: the fault made on purpose was reported, and the tests pass.", flush=True)


def _library(name: str) -> str:
    return subprocess.check_output(["g++", f"-print-file-name={name}"], text=True).strip()


def _capture(command: list[str], environment: dict[str, str]) -> subprocess.CompletedProcess[str]:
    return subprocess.run(
        command,
        cwd=ROOT,
        env=environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", default=SANITIZERS, metavar="address|thread")
    names = parser.parse_args().names
    if unknown := set(names) - set(SANITIZERS):
        parser.error(f"There is no sanitizer called {unknown.pop()}.")
    for name in names:
        with tempfile.TemporaryDirectory() as folder:
            print(f"{name}: building, which takes minutes.", flush=True)
            check(name, build(name, Path(folder)))


if __name__ == "__main__":
    main()
