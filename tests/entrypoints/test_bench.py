"""`tokenmill bench`, against tokenmill and against a scripted server."""

import itertools
import json
import random
import statistics
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy
import pytest

from tokenmill.bench.command import bench
from tokenmill.bench.flags import parse_flags
from tokenmill.bench.load import Reply, Run
from tokenmill.bench.report import summarize
from tokenmill.bench.workload import arrival_times
from tokenmill_config import ConfigError
from tokenmill_config.sources.flag_parser import FlagParser

ROLE = {"choices": [{"delta": {"role": "assistant", "content": ""}}]}
TOKEN = {"choices": [{"delta": {"content": "a"}}]}
FINISH = {"choices": [{"delta": {}, "finish_reason": "length"}]}


class Scripted(BaseHTTPRequestHandler):
    """Another maker's server, which sends no usage, and fails as its script says."""

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.seen.append((self.headers["Authorization"], body))
        status, chunks = self.server.script()
        self.send_response(status)
        self.end_headers()
        for chunk in chunks:
            self.wfile.write(f": ping\r\n\r\ndata:{json.dumps(chunk)}\r\n\r\n".encode())

    def log_message(self, *args):
        pass


@pytest.fixture
def scripted():
    with ThreadingHTTPServer(("127.0.0.1", 0), Scripted) as server:
        server.seen = []
        server.script = lambda: (200, [ROLE, TOKEN, FINISH])
        server.flags = f"--port {server.server_port} --model m --num-warmups 0"
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


@pytest.fixture(scope="module")
def server(serve_for_module, tiny_model):
    return serve_for_module(tiny_model)


@pytest.fixture
def run(tmp_path):
    def run(line, *more):
        path = tmp_path / "result.json"
        bench(FlagParser("bench", ""), [*line.split(), *more, "--result-filename", str(path)])
        return json.loads(path.read_text())

    return run


def test_a_tilde_in_a_path_is_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    flags = ["--result-dir=~/a", "--result-filename=~/b", "--plot=~/c"]
    given = parse_flags(FlagParser("bench", ""), flags)
    assert [given.result_dir, given.result_filename, given.plot] == [tmp_path / n for n in "abc"]


def test_a_sweep_counts_what_the_server_counts_and_plots_it(server, run, tmp_path):
    names = ("vllm:prompt_tokens_total", "vllm:generation_tokens_total")
    before = [server.metric(name) for name in names]
    results = run(
        f"--base-url {server.url} --max-concurrency 1 4 --num-prompts 4 --num-warmups 0 "
        f"--input-len 20 --output-len 5 --plot {tmp_path}/sweep.png"
    )
    assert [result["max_concurrency"] for result in results] == [1, 4]
    for result in results:
        assert (result["model_id"], result["completed"], result["failed"]) == (server.model, 4, 0)
        assert result["total_input_tokens"] == pytest.approx(4 * 20, abs=4)
        assert result["total_output_tokens"] == 4 * 5
        assert 0 < result["median_ttft_ms"] <= result["p99_ttft_ms"] <= result["p99_e2el_ms"]
    ours = [sum(r[f"total_{side}_tokens"] for r in results) for side in ("input", "output")]
    assert ours == [server.metric(name) - was for name, was in zip(names, before, strict=True)]
    assert (tmp_path / "sweep.png").read_bytes().startswith(b"\x89PNG")


def test_a_vllm_command_runs_with_a_schema_on_every_request(server, run):
    schema = {"type": "object", "properties": {"a": {"type": "boolean"}}, "required": ["a"]}
    result = run(
        f"serve --backend openai-chat --endpoint /v1/chat/completions --base-url {server.url} "
        f"--model {server.model} --dataset-name random --random-input-len 8 "
        "--random-output-len 4 --request-rate 50 --num-prompts 3 --extra-body",
        json.dumps({"structured_outputs": {"json": schema}}),
    )
    assert (result["completed"], result["request_rate"]) == (3, 50)


def test_a_refused_warm_up_stops_the_benchmark(server, run):
    with pytest.raises(ConfigError, match="maximum context length"):
        run(f"--base-url {server.url} --input-len 9000")


def test_every_kind_of_failure_is_counted(scripted, run, tmp_path, capsys):
    scripted.script = [
        (200, [ROLE, TOKEN, TOKEN, FINISH]),
        (200, [ROLE, TOKEN]),
        (200, [TOKEN, {"error": {"message": "engine died"}}]),
        (503, []),
    ].pop
    with pytest.raises(ConfigError, match="3 of 4 requests failed"):
        run(f"{scripted.flags} --num-prompts 4")
    result = json.loads((tmp_path / "result.json").read_text())
    assert (result["completed"], result["failed"], result["total_output_tokens"]) == (1, 3, 2)
    printed = capsys.readouterr().out
    for said in ("answered 503", "engine died", "ended before the answer", "gave no usage"):
        assert said in printed


def test_the_concurrency_is_reached_and_not_passed(scripted, run):
    together = threading.Barrier(3, timeout=30)
    arrived = []

    def script():
        if together.wait() == 0:
            time.sleep(0.05)  # Time for a fourth request to show itself.
            arrived.append(len(scripted.seen))
        together.wait()
        return 200, [TOKEN, FINISH]

    scripted.script = script
    run(f"{scripted.flags} --max-concurrency 3 --num-prompts 6")
    assert arrived == [3, 6]


def test_requests_share_only_their_prefix_and_carry_the_extra_fields(scripted, run):
    run(
        f"{scripted.flags} --num-prompts 4 --prefix-len 10 --input-len 10 --range-ratio 0.5 "
        '--api-key k --temperature 0 --extra-body {"n":1}'
    )
    prompts = [body["prompt"].split() for _, body in scripted.seen]
    assert len({tuple(words[:10]) for words in prompts}) == 1
    assert len({tuple(words[10:]) for words in prompts}) == 4
    assert all(15 <= len(words) <= 25 for words in prompts)
    for authorization, body in scripted.seen:
        assert (authorization, body["temperature"], body["n"]) == ("Bearer k", 0, 1)


def test_latencies_follow_their_definitions():
    usage = {"prompt_tokens": 10, "completion_tokens": 5}
    firsts = [0.1, 0.4, 0.2, 0.9]
    replies = [Reply([first, first + 0.1, first + 0.4], first + 0.4, usage) for first in firsts]
    result = summarize(Run(2.0, replies, ["lost"]), [99.9])
    assert result["p99.9_ttft_ms"] == pytest.approx(1000 * numpy.percentile(firsts, 99.9))
    assert result["median_ttft_ms"] == pytest.approx(300)
    assert result["mean_itl_ms"] == pytest.approx(200)
    assert result["mean_tpot_ms"] == pytest.approx(100)
    assert (result["request_throughput"], result["output_throughput"]) == (2, 10)


def test_arrivals_are_a_poisson_process():
    gaps = [b - a for a, b in itertools.pairwise(arrival_times(10_000, 4, random.Random(0)))]
    assert statistics.fmean(gaps) == pytest.approx(0.25, rel=0.05)
    assert statistics.stdev(gaps) == pytest.approx(0.25, rel=0.05)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("throughput", "There is no `bench throughput`"),
        ("--max-concurrency 0", "'0' is not a whole number above 0"),
        ("--request-rate nan", "'nan' is not a number above 0"),
        ("--max-concurrency 1 2 --request-rate 1 2", "not both"),
        ("--extra-body [1]", "is not a JSON object"),
        ("--plot sweep.txt", "should end in"),
        (f"--plot {__file__}/sweep.png", "Cannot write"),
    ],
)
def test_a_mistake_is_refused_before_any_request(scripted, run, line, message):
    with pytest.raises(ConfigError, match=message):
        run(f"{line} {scripted.flags}")
    assert not scripted.seen
