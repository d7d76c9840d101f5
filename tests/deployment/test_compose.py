"""compose.yaml on a real Docker engine, under load, while its engines come and go."""

import contextlib
import itertools
import json
import os
import platform
import shutil
import ssl
import subprocess
import sys
import threading
import time
import uuid

import httpx
import pytest
import yaml

from tests.support import ROOT
from tests.support.fault_injection import HTTP
from tests.support.snapshot import SKIP_COMPILING, snapshot

SUITE = "bookworm"
SETTINGS = """
PYTHONPYCACHEPREFIX=/cache/bytecode
TOKENMILL_CPU_THREADS=1
TOKENMILL_KV_CACHE_MEMORY_BYTES=67108864
TOKENMILL_PEER_TIMEOUT=3
TOKENMILL_DISTRIBUTED_EXECUTOR_BACKEND=faulty_worker.FaultyExecutor
PYTHONPATH=/model
BRAKE_FILE=/model/brake
"""
# Slow steps keep the engines busy with requests, and leave the processor to the rest.
STEP_SECONDS = 0.1
TOKENS = 20
BODIES = [
    {"prompt": f"{seed} " * 20 + "is", "seed": seed, "n": 1 + seed % 2, "stream": seed != 2}
    for seed in range(6)
]

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1500)]


def run(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, f"{command}:\n{done.stdout[-5000:]}{done.stderr[-5000:]}"
    return done.stdout.strip()


def succeeds(*command):
    return shutil.which(command[0]) and not subprocess.run(command, capture_output=True).returncode


def compose_program():
    programs = ["docker", "compose"], ["docker-compose"]
    return next((program for program in programs if succeeds(*program, "version")), None)


def missing_requirements():
    met = {
        "a Docker engine": succeeds("docker", "info"),
        "Docker Compose": compose_program(),
        "mmdebstrap": shutil.which("mmdebstrap"),
        "root, for mmdebstrap": os.geteuid() == 0,
    }
    return [name for name, found in met.items() if not found]


def make_base_image(root, tag):
    """With no registry. It reaches packages the way this machine does."""
    query = ["--format", "$(REPO_URI)", "Label: Debian", f"Codename: {SUITE}"]
    mirrors = run("apt-get", "indextargets", *query).split()
    options = ['--aptopt=Acquire::Languages "none"', '--aptopt=Dir::Cache::srcpkgcache ""']
    options += ["--variant=apt", "--dpkgopt=force-unsafe-io"]
    run("mmdebstrap", *options, SUITE, root, *mirrors[:1])
    # As in Debian's slim images. Each step of a build takes time for every file.
    for name in ("doc", "info", "locale", "man"):
        run("find", root / "usr/share" / name, "!", "-type", "d", "-delete")
    shutil.copy(ssl.get_default_verify_paths().cafile, root / "etc/authorities.pem")
    variables = dict.fromkeys(("PIP_CERT", "SSL_CERT_FILE"), "/etc/authorities.pem")
    for name in ("PIP_INDEX_URL", "UV_DEFAULT_INDEX", "http_proxy", "https_proxy", "no_proxy"):
        if name in os.environ:
            variables[name] = os.environ[name]
    if can_skip_compiling():
        variables |= SKIP_COMPILING
    changes = [f"--change=ENV {name}={value}" for name, value in variables.items()]
    with subprocess.Popen(["tar", "-cC", root, "."], stdout=subprocess.PIPE) as tar:
        run("docker", "import", *changes, "-", tag, stdin=tar.stdout)
    shutil.rmtree(root)


def can_skip_compiling():
    """Whether this machine's build can load in the image: compiling again takes minutes."""
    system = platform.freedesktop_os_release().get("VERSION_CODENAME")
    return (system, sys.version_info[:2]) == (SUITE, (3, 11))


class Stack:
    def __init__(self, folder, model):
        self.name = f"tokenmill-test-{uuid.uuid4().hex[:8]}"
        self.base = f"{self.name}-base"
        self._folder = snapshot(folder / "clone", precompiled=True)
        self._program = compose_program()
        self._variables = {k: v for k, v in os.environ.items() if not k.startswith("TOKENMILL_")}
        self._variables |= {
            "BASE": self.base,
            "KERNELS": "kernels",
            "PUBLISH": "127.0.0.1:",
            "TOKENMILL_MODEL": "/model",
            "COMPOSE_HTTP_TIMEOUT": "300",
        }
        (self._folder / "deploy/settings.env").write_text(SETTINGS)
        model = shutil.copytree(model, folder / "model")
        shutil.copy(ROOT / "tests/support/faulty_worker.py", model)
        self.brake = model / "brake"
        self.brake.write_text("0")
        run("chmod", "-R", "a+rX", model)
        # Only the modules that run get compiled, once, into PYTHONPYCACHEPREFIX.
        build = {"build": {"network": "host", "args": {"COMPILE_BYTECODE": "0"}}}
        mounted = build | {"volumes": [f"{model}:/model:ro"]}
        override = {"services": {"proxy": build, "frontend": mounted, "engine": mounted}}
        (self._folder / "compose.override.yaml").write_text(json.dumps(override))

    def compose(self, *arguments):
        command = [*self._program, "--project-name", self.name, *arguments]
        return run(*command, cwd=self._folder, env=self._variables)

    def engine_image_from_wheel(self):
        """As `KERNELS=dist/...` builds it."""
        command = ["uv", "build", "--wheel", "--python", sys.executable, "-o", "dist", "kernels"]
        run(*command, cwd=self._folder, env=os.environ | SKIP_COMPILING)
        (wheel,) = self._folder.glob("dist/*.whl")
        values = [f"BASE={self.base}", f"KERNELS=dist/{wheel.name}", "COMPILE_BYTECODE=0"]
        options = ["--network=host", "--target=engine", *(f"--build-arg={v}" for v in values)]
        return run("docker", "build", "--quiet", *options, self._folder)

    def containers(self, service):
        """Those that run."""
        labels = (f"project={self.name}", f"service={service}")
        filters = [f"--filter=label=com.docker.compose.{label}" for label in labels]
        return run("docker", "ps", "--quiet", *filters).split()

    def scale(self, frontends, engines):
        counts = ("--scale", f"frontend={frontends}", "--scale", f"engine={engines}")
        self.compose("up", "--detach", "--no-recreate", *counts)
        self._frontends = [address(each) for each in self.containers("frontend")]
        assert len(self._frontends) == frontends
        self.await_engines(engines)

    def metric(self, name):
        """From each frontend, as Prometheus would get it."""
        values = []
        for frontend in self._frontends:
            text = get(f"http://{frontend}:8000/metrics").text
            lines = [line for line in text.splitlines() if line.startswith(name + "{")]
            values.append(sum(float(line.split()[-1]) for line in lines))
        return values

    def await_engines(self, count):
        until(lambda: set(self.metric("tokenmill:engines")) == {count})

    def resumes(self):
        return sum(self.metric("tokenmill:resumes_total"))


def inspect(container):
    return json.loads(run("docker", "inspect", container))[0]


def address(container):
    (network,) = inspect(container)["NetworkSettings"]["Networks"].values()
    return network["IPAddress"]


def get(url):
    try:
        return HTTP.get(url)
    except httpx.TransportError:
        return httpx.Response(503)


def until(condition):
    deadline = time.monotonic() + 300
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.3)


@pytest.fixture
def stack(tmp_path, request):
    if missing := missing_requirements():
        pytest.skip(f"The Compose test needs {' and '.join(missing)}.")
    stack = Stack(tmp_path, request.getfixturevalue("tiny_model"))
    with contextlib.ExitStack() as cleanup:
        make_base_image(tmp_path / "root", stack.base)
        cleanup.callback(remove_images, stack.base)
        cleanup.callback(stack.compose, "down", "--volumes", "--timeout", "0")
        stack.compose("build")
        yield stack
        print(stack.compose("logs", "--no-color", "--tail", "60"))


def remove_images(base):
    """The base, and all that was built on it, the unnamed stages too."""
    (layer,) = inspect(base)["RootFS"]["Layers"]
    recent = run("docker", "images", "--quiet", "--filter", f"since={base}").split()
    ours = [image for image in recent if inspect(image)["RootFS"]["Layers"][0] == layer]
    run("docker", "rmi", "--force", *dict.fromkeys(ours), base)


def answer(client, body):
    """The text and the logprobs of each choice."""
    body = body | {"max_tokens": TOKENS, "ignore_eos": True, "logprobs": 1}
    reply = client.post("/v1/completions", json=body)
    assert reply.status_code == 200, reply.text
    chunks = [reply.text]
    if body["stream"]:
        *chunks, done = (event.removeprefix("data: ") for event in reply.text.split("\n\n")[:-1])
        assert done == "[DONE]"
    texts, logprobs = [""] * body["n"], [[] for _ in range(body["n"])]
    for chunk in chunks:
        assert "choices" in json.loads(chunk), chunk
        for choice in json.loads(chunk)["choices"]:
            texts[choice["index"]] += choice["text"]
            logprobs[choice["index"]] += choice["logprobs"]["token_logprobs"]
    assert all(len(each) == TOKENS for each in logprobs)
    return texts, logprobs


@contextlib.contextmanager
def load(client, brake):
    """Keeps every request of BODIES open, and fails unless each answer is as it was at first."""
    expected = [answer(client, body) for body in BODIES]
    brake.write_text(str(STEP_SECONDS))
    stopping, outcomes = threading.Event(), []

    def repeat(body, first):
        while not stopping.is_set():
            try:
                outcomes.append("same" if answer(client, body) == first else "changed")
            except Exception as error:
                outcomes.append(repr(error))
                time.sleep(0.2)

    threads = [
        threading.Thread(target=repeat, args=pair) for pair in zip(BODIES, expected, strict=True)
    ]
    for thread in threads:
        thread.start()
    try:
        yield
    finally:
        stopping.set()
        for thread in threads:
            thread.join()
    assert set(outcomes) == {"same"}


def check_images(stack):
    for service in ("proxy", "frontend", "engine"):
        container = stack.containers(service)[0]
        assert run("docker", "exec", container, "id", "-u") != "0"
        until(
            lambda container=container: inspect(container)["State"]["Health"]["Status"] == "healthy"
        )
    frontend = stack.containers("frontend")[0]
    installed = run("docker", "exec", frontend, "sh", "-c", "ls /opt/tokenmill/lib/*/site-packages")
    assert "tokenmill_frontend" in installed and "torch" not in installed
    needing_torch = ["tokenmill-engine", "--backend", "reference", "--engine-port", "5551"]
    command = ["docker", "exec", stack.containers("engine")[0], *needing_torch]
    refusal = subprocess.run(command, capture_output=True, text=True, timeout=120).stderr
    assert "engine-torch" in refusal and "Traceback" not in refusal
    if can_skip_compiling():
        python = ["docker", "run", "--rm", "--entrypoint=python", stack.engine_image_from_wheel()]
        run(*python, "-c", "from tokenmill_kernels import cpu, cuda")


def test_no_request_fails_or_changes_while_the_fleet_does(stack):
    stack.scale(frontends=1, engines=1)
    url = "http://" + stack.compose("port", "proxy", "8000")
    with httpx.Client(base_url=url, timeout=180, trust_env=False) as client:
        until(lambda: get(f"{url}/health").is_success)
        assert client.get("/health", headers={"Host": "rebound.example"}).status_code == 403
        with load(client, stack.brake):
            stack.scale(frontends=2, engines=3)
            until(lambda: all(stack.metric("vllm:generation_tokens_total")))
            until(lambda: client.get("/metrics").status_code == 409)

            # A fault that meets an idle engine shows nothing, so it is tried on the next.
            for engine in itertools.islice(itertools.cycle(stack.containers("engine")), 6):
                before = stack.resumes()
                run("docker", "kill", engine)
                stack.await_engines(2)
                run("docker", "start", engine)
                stack.await_engines(3)
                if stack.resumes() > before:
                    break
            else:
                pytest.fail("No kill met a request.")

            for engine in itertools.islice(itertools.cycle(stack.containers("engine")), 6):
                before = stack.resumes()
                (network,) = inspect(engine)["NetworkSettings"]["Networks"]
                run("docker", "network", "disconnect", network, engine)
                stack.await_engines(2)
                run("docker", "network", "connect", "--alias", "engine", network, engine)
                stack.await_engines(3)
                if stack.resumes() > before:
                    break
            else:
                pytest.fail("No cut met a request.")

            for engine in stack.containers("engine"):
                run("docker", "restart", "--time", "30", engine)
                stack.await_engines(3)

            stack.scale(frontends=1, engines=1)

            # With no engine left, requests wait until Docker has restarted this one.
            (engine,) = stack.containers("engine")
            # The shell has no status to go by: it may die with its container.
            subprocess.run(["docker", "exec", engine, "sh", "-c", "kill -KILL -1"])
            until(lambda: inspect(engine)["RestartCount"] == 1)
            assert answer(client, BODIES[0])

    check_images(stack)
    merged = stack.compose("--file", "compose.yaml", "--file", "compose.gpu.yaml", "config")
    engine = yaml.safe_load(merged)["services"]["engine"]
    assert engine["build"]["target"] == "engine-torch" and len(engine["volumes"]) == 3
