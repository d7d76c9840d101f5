"""Check that each way to install tokenmill serves, and asks no index for tokenmill's packages."""

import argparse
import contextlib
import http.server
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import threading
import urllib.request
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path

from tests.support.snapshot import SKIP_COMPILING, snapshot
from tools.release.workspace import read_packages, third_party_requirements

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ROUTES = {
    "pip-folder": "cd {clone} && pip install .",
    "pip-git": "pip install git+file://{clone}",
    "uv-git": "uv pip install git+file://{clone}",
    "wheels": "uv build --all-packages --out-dir dist {clone} && pip install dist/*.whl",
}


class CheckFailed(Exception):
    pass


def check_install(route: str, model: str, scratch: Path, *, quick: bool) -> str:
    """Install and serve, and return an answer. `quick` reuses this interpreter's packages."""
    clone, home = snapshot(scratch / "clone", precompiled=quick), scratch / "environment"
    variables = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    variables |= {"VIRTUAL_ENV": str(home), "PATH": f"{home}/bin:{os.environ['PATH']}"}

    def run(*command: str | Path, **more: str) -> None:
        done = subprocess.run(command, cwd=scratch, env=variables | more, capture_output=True)
        if done.returncode:
            raise CheckFailed(f"{command} failed:\n{(done.stdout + done.stderr).decode()}")

    run("uv", "venv", "--seed", "--python", sys.executable, home)
    if quick:
        variables |= SKIP_COMPILING
        run("uv", "pip", "install", "--constraints", _pin(scratch / "pins"), *_third_parties())
    with _listening_index() as (url, asked):
        command = ROUTES[route].format(clone=clone)
        run("sh", "-c", command, PIP_EXTRA_INDEX_URL=url, UV_EXTRA_INDEX_URL=url)
    # Build requirements are looked up even when everything else is installed.
    if "hatchling" not in asked or any(name.startswith("tokenmill") for name in asked):
        raise CheckFailed(f"The index was asked for {sorted(asked)}.")
    shutil.rmtree(clone)
    for program in ("tokenmill-frontend", "tokenmill-engine"):
        run(home / "bin" / program, "--help")
    return _ask(home / "bin/tokenmill", model, scratch, variables)


def _third_parties() -> list[str]:
    packages = read_packages()
    lines = [line for package in packages.values() for line in package.project["dependencies"]]
    return third_party_requirements(lines, packages)


def _pin(file: Path) -> Path:
    """To the versions that are installed here, and so in uv's cache."""
    file.write_text("".join(f"{each.name}=={each.version}\n" for each in metadata.distributions()))
    return file


@contextlib.contextmanager
def _listening_index() -> Iterator[tuple[str, set[str]]]:
    """An empty index. Installers ask it for every name that they would ask the real one for."""
    asked: set[str] = set()

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self) -> None:
            asked.add(self.path.strip("/"))
            self.send_error(404)

        def log_message(self, *_: object) -> None:
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", asked
        finally:
            server.shutdown()


def _ask(program: Path, model: str, folder: Path, variables: dict[str, str]) -> str:
    command = [str(program), "serve", model, "--port", "0", "--log-level", "warning"]
    body = {"prompt": "Once upon a time", "max_tokens": 8, "temperature": 0, "ignore_eos": True}
    with subprocess.Popen(
        command, cwd=folder, env=variables, stdout=subprocess.PIPE, text=True
    ) as server:
        try:
            assert server.stdout is not None
            if not (ready := re.search(r"http://[\d.:]+", server.stdout.readline())):
                raise CheckFailed("The server did not start.")
            # This reads the installed metadata, which differs between the routes.
            urllib.request.urlopen(f"{ready[0]}/version").close()
            request = urllib.request.Request(
                f"{ready[0]}/v1/completions",
                json.dumps(body).encode(),
                {"Content-Type": "application/json"},
            )
            with urllib.request.urlopen(request) as reply:
                return str(json.load(reply)["choices"][0]["text"])
        finally:
            server.terminate()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=list(ROUTES), default=list(ROUTES))
    parser.add_argument("--model", default=MODEL)
    parser.add_argument(
        "--quick", action="store_true", help="reuse this interpreter's kernels and package versions"
    )
    options, failed = parser.parse_args(), False
    for route in options.only:
        with tempfile.TemporaryDirectory() as scratch:
            try:
                answer = check_install(route, options.model, Path(scratch), quick=options.quick)
                print(f"ok      {route}: {answer!r}", flush=True)
            except (CheckFailed, OSError) as error:
                print(f"FAILED  {route}: {error}", flush=True)
                failed = True
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
