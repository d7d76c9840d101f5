"""A client that disconnects costs the engine nothing more."""

import json
import socket

import httpx
import pytest

from tests.support.fleet import wait_until


@pytest.fixture(scope="module")
def server(serve_for_module, tiny_model):
    return serve_for_module(tiny_model, "--max-num-seqs", 1)


@pytest.mark.parametrize("stream", [False, True])
def test_a_disconnect_stops_running_and_queued_work_and_frees_its_blocks(server, stream):
    before = server.metric("vllm:generation_tokens_total")
    fields = {"prompt": "a", "n": 64, "max_tokens": 4000, "ignore_eos": True, "stream": stream}
    body = json.dumps(fields).encode()
    head = b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n" % len(
        body
    )
    gauges = ("num_requests_running", "num_requests_waiting", "kv_cache_usage_perc")
    with socket.create_connection(("127.0.0.1", httpx.URL(server.url).port)) as connection:
        connection.sendall(head + body)
        wait_until(lambda: all(server.metric(f"vllm:{gauge}") for gauge in gauges))
    wait_until(lambda: not any(server.metric(f"vllm:{gauge}") for gauge in gauges))
    assert server.metric("vllm:generation_tokens_total") - before < 32 * 4000
    reply = server.client.completions.create(
        model=server.model, prompt="a", max_tokens=2, extra_body={"ignore_eos": True}
    )
    assert reply.usage.completion_tokens == 2
