"""How frontends and engines find each other, whom they refuse, and how they bear overload."""

import contextlib
import json
import resource
import shutil
import signal
import socket
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
import zmq

from tests.support.fault_injection import CHAT, HTTP, PLAIN_CHOICES, Streams, post
from tests.support.fleet import Fleet, free_port, wait_until
from tests.support.processes import alive, descendants
from tokenmill.launch.in_process import open_in_process
from tokenmill_config import Config, ConfigError, FleetConfig, with_settings
from tokenmill_engine.frontend_socket import FrontendSocket, listening_address
from tokenmill_protocol import sockets
from tokenmill_protocol.curve import Keys
from tokenmill_protocol.messages import Ping
from tokenmill_protocol.process import ChildFailed
from tokenmill_worker.host import usable_memory

WITH_A_RESOLVER = """
import pathlib, socket, sys
from tokenmill_frontend.command import main

resolve, records = socket.getaddrinfo, pathlib.Path(sys.argv.pop(1))
socket.getaddrinfo = lambda host, *args, **kwargs: [
    entry
    for address in (records.read_text().split() if host == "engines.test" else [host])
    for entry in resolve(address, *args, **kwargs)
]
sys.exit(main())
"""


@pytest.mark.slow
def test_a_frontend_that_starts_first_follows_a_name_as_engines_come_and_go(
    fleet, finishes, tmp_path
):
    records, port, engine_port = tmp_path / "records", free_port(), free_port()
    records.write_text("")
    command = [sys.executable, "-c", WITH_A_RESOLVER, records]
    frontend = fleet.run(command, port, "--port", port, "--engines", f"engines.test:{engine_port}")
    wait_until(lambda: frontend.health() == 503)
    streams = Streams(frontend)
    first, _ = (fleet.engine("--engine-host", f"127.0.0.{n}", port=engine_port) for n in (2, 3))
    records.write_text("127.0.0.2")
    streams.under_way()
    records.write_text("127.0.0.2 127.0.0.3")
    frontend.sees(2)
    records.write_text("127.0.0.3")
    (worker,) = descendants(first, "tests.support.faulty_worker")
    first.kill()
    finishes(streams)
    assert frontend.sees(1).health() == 200
    wait_until(lambda: not alive([worker]))


FROM_THE_FUTURE = """
import sys
from tokenmill_protocol import messages

class Versions(messages.Versions, frozen=True):
    oldest: int = 98
    newest: int = 99

messages.Versions = Versions
from tokenmill_frontend.command import main
sys.exit(main())
"""


@pytest.mark.slow
def test_a_peer_with_another_model_or_protocol_is_never_used_and_both_logs_say_why(
    fleet, tiny_model, tmp_path
):
    other = shutil.copytree(tiny_model, tmp_path / "other")
    config = json.loads((other / "config.json").read_text())
    (other / "config.json").write_text(json.dumps(config | {"rms_norm_eps": 0.1}))
    engine, port = fleet.engine(), free_port()
    address = f"127.0.0.1:{engine.port}"
    future = fleet.run(
        [sys.executable, "-c", FROM_THE_FUTURE], port, "--port", port, "--engines", address
    )
    with Fleet(other) as strangers:
        stranger = strangers.frontend([engine.port], "--fleet-secret", fleet.secret)
        for service in (stranger, engine):
            service.says("another model.*config.json is")
        for service in (future, engine):
            service.says("protocol versions (2 to .* 98 to 99|98 to 99 .* 2 to)")
        assert (stranger.health(), future.health()) == (503, 503)


@pytest.mark.slow
def test_a_frontend_without_the_weights_never_mixes_two_fine_tunes(tiny_model, tmp_path):
    bare = shutil.copytree(
        tiny_model, tmp_path / "bare", ignore=shutil.ignore_patterns("*.safetensors")
    )
    tuned = shutil.copytree(bare, tmp_path / "tuned")
    weights = (tiny_model / "model.safetensors").read_bytes()
    (tuned / "model.safetensors").write_bytes(
        weights[:-2] + bytes([weights[-2] ^ 1]) + weights[-1:]
    )
    with Fleet("--cpu-threads", 1) as fleet:
        first, port = fleet.engine("--model", tiny_model), free_port()
        frontend = fleet.frontend([first.port, port], "--model", bare).sees(1)
        for service in (fleet.engine("--model", tuned, port=port), frontend):
            service.says("another model.*weights is")
        assert frontend.metric("tokenmill:engines") == 1
        answer = post(frontend, temperature=0).json()["choices"]
        first.kill()
        imposter = fleet.engine("--model", tuned, port=first.port)
        refusal = post(frontend)
        assert refusal.status_code == 503
        assert "Every engine has another model" in refusal.text and "weights" in refusal.text
        imposter.kill()
        fleet.engine("--model", shutil.copytree(tiny_model, tmp_path / "copy"), port=first.port)
        assert post(frontend.sees(1), temperature=0).json()["choices"] == answer


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux sets another process's limits.")
def test_a_frontend_that_ran_out_of_file_descriptors_finds_its_engine_again(fleet, finishes):
    engine = fleet.engine()
    frontend = fleet.frontend([engine.port]).sees(1)
    streams, pid = Streams(frontend).under_way(), frontend.process.pid
    limits = resource.prlimit(pid, resource.RLIMIT_NOFILE)
    resource.prlimit(pid, resource.RLIMIT_NOFILE, (3, limits[1]))
    engine.kill()
    engine.start()
    frontend.says("Too many open files")
    resource.prlimit(pid, resource.RLIMIT_NOFILE, limits)
    finishes(streams)


def test_a_burst_of_requests_is_read_in_turns_and_none_is_lost():
    address = f"tcp://127.0.0.1:{free_port()}"
    with (
        contextlib.closing(FrontendSocket(address, None, 60)) as port,
        zmq.Context() as context,
        sockets.connect_dealer(context, address) as frontend,
    ):
        for _ in range(4):
            frontend.send(sockets.encode(Ping()))
        turns = []
        while sum(turns) < 4:
            turns.append(len([time.sleep(0.05) for _ in port.receive()]))
    assert max(turns) == 1


@pytest.mark.slow
def test_local_engines_divide_the_cores_and_the_memory(tiny_model, monkeypatch):
    monkeypatch.setattr("tokenmill_worker.host.usable_cores", lambda: 7)
    flags = {"data_parallel_size": 2, "backend": "cpu"}

    def config(**more):
        return with_settings(Config(), {"model": tiny_model, **flags, **more})

    # Enough for one engine, which needs 256 MiB beside its weights, but not for each of two.
    share = 400 * 2**20 / usable_memory().total
    with (
        pytest.raises(ChildFailed, match=r"but 200.00 MiB is free.*--gpu-memory-utilization"),
        open_in_process(config(gpu_memory_utilization=share)),
    ):
        pass
    with open_in_process(config()) as core:
        assert "3 threads" in core.chat_model.generator.model.backend


@pytest.mark.slow
def test_ten_times_too_much_load_gets_503s_and_the_queue_stays_bounded(fleet, finishes):
    most = PLAIN_CHOICES + 4
    server = fleet.server("--max-num-queued-reqs", most, "--max-num-seqs", PLAIN_CHOICES).sees(1)
    streams = Streams(server).under_way()
    with ThreadPoolExecutor(10 * most) as threads:
        flood = [threads.submit(post, server) for _ in range(10 * most)]
        wait_until(lambda: sum(reply.done() for reply in flood) >= len(flood) - 4)
        wait_until(lambda: server.metric("vllm:num_requests_waiting") == 4)
        finishes(streams)
    assert Counter(reply.result().status_code for reply in flood) == {200: 4, 503: 96}


@pytest.mark.slow
def test_a_client_that_stops_reading_is_paused_while_others_go_on(fleet, brake, finishes):
    server = fleet.server().sees(1)
    brake.unlink()
    # Logprobs make the stream far longer than the sockets can buffer.
    body = {"messages": CHAT, "n": 8, "max_tokens": 4000, "ignore_eos": True, "stream": True}
    body |= {"logprobs": True, "top_logprobs": 20}
    with HTTP.stream("POST", f"{server.url}/v1/chat/completions", json=body) as unread:
        assert unread.status_code == 200
        wait_until(lambda: server.metric("vllm:generation_tokens_total"))
        wait_until(lambda: server.metric("vllm:num_requests_running") == 0, 240)
        written = server.metric("vllm:generation_tokens_total")
        assert written < 8 * 4000
        finishes(Streams(server))
        for _ in unread.iter_bytes(2**18):
            if server.metric("vllm:generation_tokens_total") > written + 100 * PLAIN_CHOICES:
                break
        else:
            pytest.fail("The stream did not go on.")


@pytest.mark.slow
def test_garbage_and_peers_without_the_key_are_dropped_and_counted(fleet, finishes):
    engine = fleet.engine()
    frontend = fleet.frontend([engine.port]).sees(1)
    streams = Streams(frontend).under_way()
    address = f"tcp://127.0.0.1:{engine.port}"

    def dropped():
        return frontend.metric("tokenmill:dropped_total")

    assert dropped() == 0
    with zmq.Context() as context:
        with sockets.connect_dealer(context, address, Keys(fleet.secret)) as insider:
            for frames in ([b"\xc1"], [b""], [sockets.encode(Ping())] * 2):
                insider.send_multipart(frames)
            wait_until(lambda: dropped() == 3)
        with socket.create_connection(("127.0.0.1", engine.port)) as raw:
            raw.sendall(b"GET / HTTP/1.1\r\n\r\n")
        wait_until(lambda: dropped() == 4)
        for keys in (None, Keys("not the fleet's secret")):
            before = dropped()
            with sockets.connect_dealer(context, address, keys) as outsider:
                with contextlib.suppress(zmq.Again):
                    outsider.send(sockets.encode(Ping()), zmq.NOBLOCK)
                wait_until(lambda before=before: dropped() > before)
                assert not outsider.poll(0)
    finishes(streams)
    outsider = fleet.frontend([engine.port], "--fleet-secret", "not the fleet's secret")
    assert outsider.says("check that --fleet-secret is the same").health() == 503
    assert "Refused a connection" in engine.log()


@pytest.mark.slow
def test_the_engine_command_checks_health_and_explains_its_refusals(fleet):
    def outcome(*flags):
        run = fleet.engine(*flags, port=engine.port)
        return run.process.wait(60), run.log()

    engine = fleet.engine().says("Serving")
    assert outcome("--check-health") == (0, "")
    status, said = outcome()
    assert status == 1 and "--engine-port" in said and len(said.splitlines()) == 1
    engine.process.send_signal(signal.SIGSTOP)
    status, said = outcome("--check-health", "--peer-timeout", 1)
    assert status == 1 and "No engine answers" in said


def test_an_engine_with_no_secret_listens_on_loopback_only():
    with pytest.raises(ConfigError, match="--fleet-secret"):
        listening_address(FleetConfig(engine_host="0.0.0.0"), None)
    assert listening_address(FleetConfig(), None) == "tcp://127.0.0.1:5550"
