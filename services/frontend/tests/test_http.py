"""The routes beside generation, the guards, and clients or engines that go away."""

import asyncio
import json
import shutil
import signal
import socket
import ssl
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import quote

import httpx
import jsonschema
import pytest
import trustme

from tokenmill_frontend.api.dialect import EventStream
from tokenmill_frontend.http.exchange import Exchange
from tokenmill_frontend.http.server import DIALECTS
from tokenmill_protocol.messages import Output

HELLO = [{"role": "user", "content": "Hello"}]


def test_start_up_prints_one_line_and_logs_one_summary(start_frontend):
    frontend = start_frontend()
    assert frontend.ready_line.startswith("tokenmill is ready at http://127.0.0.1:")
    assert f"curl {frontend.url}/v1/chat/completions" in frontend.ready_line
    frontend.whole(**json.loads(frontend.ready_line.split("'")[-2]))
    (summary,) = frontend.log().splitlines()
    assert all(fact in summary for fact in ("smol", "scripted", "1024 tokens"))


def test_the_core_imports_no_http_server_and_nothing_heavy():
    def imported(module):
        script = f"import sys, {module}; print(*sys.modules)"
        return set(subprocess.check_output([sys.executable, "-c", script], text=True).split())

    assert not imported("tokenmill_frontend") & {"starlette", "uvicorn"}
    heavy = {"torch", "transformers", "llguidance", "numpy"}
    assert not imported("tokenmill_frontend.__main__") & heavy


def test_models_and_version(frontend):
    cards = frontend.http.get("/v1/models").json()["data"]
    assert [(card["id"], card["max_model_len"]) for card in cards] == [
        ("smol", 512),
        ("alias", 512),
    ]
    assert frontend.http.get("/version").json()["version"][0].isdigit()
    assert frontend.http.head("/health").status_code == 200


def test_a_model_is_found_by_its_id_with_slashes_plain_or_escaped(start_frontend):
    http = start_frontend(frontend={"served_model_name": ("org/é 1", "/models/a/")}).http
    for card in http.get("/v1/models/").json()["data"]:
        for id in (card["id"], card["id"] + "/", quote(card["id"], safe="")):
            assert http.get(f"/v1/models/{id}").json() == card
    missing = http.get("/v1/models/org")
    assert (missing.status_code, missing.json()["error"]["param"]) == (404, "model")
    assert http.delete("/v1/models/org").status_code == 405
    operation = http.get("/openapi.json").json()["paths"]["/v1/models/{model}"]["get"]
    assert [(given["name"], given["in"]) for given in operation["parameters"]] == [
        ("model", "path")
    ]


def test_a_wrong_route_or_method_gets_an_error_object(frontend):
    assert frontend.http.get("/v1/embeddings").json()["error"]["code"] == 404
    response = frontend.http.get("/v1/completions")
    assert (response.json()["error"]["code"], response.headers["allow"]) == (405, "POST")


def test_tokenize_and_detokenize_agree_with_generation(frontend):
    post = frontend.http.post
    reply = post("/tokenize", json={"prompt": "a two", "return_token_strs": True}).json()
    assert reply == {
        "count": 2,
        "max_model_len": 512,
        "tokens": [81, 827],
        "token_strs": ["a", "Ġtwo"],
    }
    assert post("/detokenize", json={"tokens": [81, 827, 2]}).json() == {
        "prompt": "a two<|im_end|>"
    }
    sent = frontend.whole(messages=HELLO, return_token_ids=True)["prompt_token_ids"]
    assert post("/tokenize", json={"messages": HELLO}).json()["tokens"] == sent
    assert post("/tokenize", json={"prompt": "a " * 600}).json()["count"] > 512
    assert post("/tokenize", json={}).status_code == 400
    assert post("/detokenize", json={"tokens": [2**40]}).json()["error"]["param"] == "tokens"


def test_the_openapi_document_describes_real_requests_and_replies(frontend):
    document = frontend.http.get("/openapi.json").json()
    frontend.will_say("Hi")
    for route, body in {
        "/v1/chat/completions": {"messages": HELLO, "logprobs": True, "prompt_logprobs": 1},
        "/v1/completions": {"prompt": [[1, 2]], "logprobs": 1, "echo": True},
        "/tokenize": {"prompt": "a"},
    }.items():
        operation = document["paths"][route]["post"]
        reply = frontend.http.post(route, json=body).json()
        for part, value in (
            (operation["requestBody"], body),
            (operation["responses"]["200"], reply),
        ):
            schema = part["content"]["application/json"]["schema"]
            jsonschema.validate(value, schema | {"components": document["components"]})


@pytest.mark.parametrize(
    ("route", "body"),
    [("/v1/chat/completions", {"messages": HELLO}), ("/v1/completions", {"prompt": "a"})],
)
def test_the_openapi_document_describes_a_streams_events(frontend, route, body):
    document = frontend.http.get("/openapi.json").json()
    content = document["paths"][route]["post"]["responses"]["200"]["content"]
    event = content["text/event-stream"]["schema"]
    done, encoded = event["properties"]["data"]["anyOf"]
    payload = encoded["contentSchema"] | {"components": document["components"]}
    frontend.will_say("Hi")
    chunks = frontend.chunks(**body, stream_options={"include_usage": True})
    for data in [*chunks, frontend.post(**body, n=0).json()]:
        jsonschema.validate({"data": json.dumps(data)}, event)
        jsonschema.validate(data, payload)
    jsonschema.validate("[DONE]", done)
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate(chunks[0] | {"choices": 1}, payload)


def test_metrics_count_what_was_served(start_frontend):
    frontend = start_frontend()
    frontend.will_say("one two three")
    frontend.whole(prompt=[5, 6, 7], stop="two")
    frontend.whole(prompt=[5, 6], max_tokens=3)
    frontend.wait_until(lambda: frontend.metric("num_requests_running"))
    expected = {
        "num_requests_running": 3,
        "num_requests_waiting": 4,
        "kv_cache_usage_perc": 0.25,
        "num_preemptions_total": 2,
        "prefix_cache_queries_total": 5,
        "prefix_cache_hits_total": 2,
        "prompt_tokens_total": 5,
        "generation_tokens_total": 5,
        "time_to_first_token_seconds_count": 2,
        "inter_token_latency_seconds_count": 3,
        "e2e_request_latency_seconds_count": 2,
        "request_queue_time_seconds_count": 2,
        "request_prefill_time_seconds_count": 2,
        "request_decode_time_seconds_count": 2,
        "request_prompt_tokens_sum": 5,
        "request_generation_tokens_sum": 5,
    }
    assert {name: frontend.metric(name) for name in expected} == expected
    buckets = [
        frontend.metric("request_prompt_tokens_bucket", le=e) for e in ("1.0", "2.0", "+Inf")
    ]
    assert buckets == [0, 1, 2]
    for reason, count in {"stop": 1, "length": 1, "abort": 0}.items():
        assert frontend.metric("request_success_total", finished_reason=reason) == count
    assert frontend.metric("cache_config_info", block_size="16", num_gpu_blocks="64") == 1


def test_a_key_guards_every_route_but_health_and_metrics(start_frontend):
    frontend = start_frontend(http={"api_key": ("s3cret", "other")})
    http = frontend.http
    routes = http.get("/openapi.json", headers={"Authorization": "bearer other"}).json()["paths"]
    for route in (*routes, "/unknown", "/healthy"):
        expected = 200 if route in ("/health", "/metrics") else 401
        for key in (b"", b"Bearer", b"Bearer s3cre", b"Basic s3cret", "Bearer é".encode()):
            response = http.get(frontend.url + route, headers={"Authorization": key})
            assert response.status_code == expected, (route, key)
    assert frontend.post(prompt="a").json()["error"]["code"] == 401
    http.headers["Authorization"] = "Bearer s3cret"
    frontend.whole(prompt="a private prompt")
    assert "s3cret" not in frontend.ready_line + frontend.log()
    assert "private" not in frontend.log()


def test_tls(start_frontend, tmp_path):
    authority, trust = trustme.CA(), ssl.create_default_context()
    authority.configure_trust(trust)
    certificate = authority.issue_cert("127.0.0.1")
    files = {"ssl_keyfile": str(tmp_path / "key"), "ssl_certfile": str(tmp_path / "cert")}
    certificate.private_key_pem.write_to_path(files["ssl_keyfile"])
    certificate.cert_chain_pems[0].write_to_path(files["ssl_certfile"])
    frontend = start_frontend(http=files)
    assert frontend.url.startswith("https://")
    assert httpx.get(f"{frontend.url}/health", verify=trust, trust_env=False).status_code == 200


def test_a_mistake_at_start_up_is_one_message_with_a_remedy(start_frontend):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        for settings, words in (
            ({"http": {"port": taken.getsockname()[1]}}, ("in use", "--port")),
            ({"http": {"ssl_certfile": __file__}}, (__file__, "--ssl-certfile")),
            ({"frontend": {"chat_template": "{% if %}"}}, ("line 1", "--chat-template")),
            ({"frontend": {"override_generation_config": {"top_p": 2}}}, ("top_p", "--override")),
            ({"frontend": {"generation_config": "~nobody-at-all"}}, ("no ~nobody-at-all/",)),
        ):
            frontend = start_frontend(**settings)
            assert frontend.process.wait(30) == 1
            message = frontend.lifeline.recv(4096).decode()
            assert all(word in message for word in words), message
            assert frontend.log() == ""


def test_a_body_over_the_limit_gets_a_413(start_frontend):
    frontend = start_frontend(http={"max_body_bytes": 1000})
    for content in (b" " * 1001, b" " * 5_000_000, iter([b" " * 600] * 2)):
        assert frontend.http.post("/tokenize", content=content).json()["error"]["code"] == 413
    frontend.whole(prompt="a")


def test_a_full_queue_gets_a_503_until_there_is_room(start_frontend):
    frontend = start_frontend(frontend={"max_num_queued_reqs": 3})
    frontend.will_say("", ending=None)
    with frontend.send_raw(prompt="a", n=2):
        frontend.wait_until(lambda: len(frontend.engine.requests) == 2)
        frontend.will_say("Hi")
        response = frontend.post(prompt=["a", "b"], stream=True)
        assert (response.status_code, response.headers["retry-after"]) == (503, "1")
        frontend.whole(prompt="a")
    frontend.wait_until(lambda: frontend.engine.aborted)
    frontend.whole(prompt="a", n=4)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("said", ["", "one two"], ids=["queued", "running"])
def test_a_client_that_leaves_has_its_work_aborted(frontend, stream, said):
    engine, before = (
        frontend.engine,
        frontend.metric("request_success_total", finished_reason="abort"),
    )
    frontend.will_say(said, ending=None)
    with frontend.send_raw(prompt="a", n=2, stream=stream) as connection:
        frontend.wait_until(lambda: len(engine.requests) == 2)
        if stream and said:
            assert b"200 OK" in connection.recv(100)
    frontend.wait_until(lambda: {request.id for request in engine.requests} <= set(engine.aborted))
    assert frontend.metric("request_success_total", finished_reason="abort") == before + 2


def test_a_client_that_stops_reading_holds_up_nobody(start_frontend):
    frontend = start_frontend()  # Its own, since paused choices resume at any time.
    frontend.will_say("word " * 400, group=50)
    # Logprobs make the stream far longer than the sockets can buffer.
    fields = {"n": 64, "logprobs": 3, "max_tokens": 400, "stream": True, "echo": True}
    with frontend.send_raw(prompt=[300] * 100, prompt_logprobs=3, **fields):
        frontend.wait_until(lambda: len(frontend.engine.requests) >= 64)
        frontend.will_say("Hi")
        assert frontend.whole(prompt="a")["choices"][0]["text"] == "Hi"


@pytest.mark.parametrize("reads", [False, True])
def test_only_a_client_that_stops_reading_is_timed_out(reads):
    seen = []

    async def send(message):
        if not reads:
            await asyncio.Event().wait()

    async def batches():
        try:
            yield [1]
            await asyncio.sleep(0.1)
            seen.append("finished")
        finally:
            seen.append("closed")

    async def main():
        exchange = Exchange({"type": "http", "path": "/"}, asyncio.Event().wait, send, DIALECTS)
        sending = exchange.send_reply(EventStream(batches()))
        await exchange.while_client_is_there(sending, write_timeout_seconds=0.01)

    asyncio.run(main())
    assert seen == ["finished"] * reads + ["closed"]


def test_two_requests_with_the_same_id_are_kept_apart(frontend):
    def ask(token):
        body = {"prompt": [token], "request_id": "same"}
        return frontend.http.post("/v1/completions", json=body, headers={"X-Request-Id": "same"})

    frontend.will_say("", ending=None)
    with ThreadPoolExecutor() as pool:
        responses = pool.map(ask, [81, 82])
        frontend.wait_until(lambda: len(frontend.engine.requests) == 2)
        frontend.engine.send(
            *(Output(r.id, 0, r.prompt, "length") for r in frontend.engine.requests)
        )
        replies = [response.json() for response in responses]
    assert [(r["id"], r["choices"][0]["text"]) for r in replies] == [
        ("cmpl-same", "a"),
        ("cmpl-same", "b"),
    ]


def test_health_follows_the_engine_and_not_a_stall_of_the_frontend(start_frontend):
    fleet = {"peer_timeout": 2, "engine_wait_timeout": 0}
    stalled, deserted = start_frontend(fleet=fleet), start_frontend(fleet=fleet)
    for frontend in (stalled, deserted):
        frontend.will_say("one", ending=None)
    with ThreadPoolExecutor() as pool:
        survivor, lost = (pool.submit(each.chunks, prompt="a") for each in (stalled, deserted))
        stalled.wait_until(lambda: stalled.engine.requests and deserted.engine.requests)
        stalled.process.send_signal(signal.SIGSTOP)
        stalled.engine.beating = deserted.engine.beating = False

        assert lost.result()[-1]["error"]["code"] == 503
        assert deserted.http.get("/health").status_code == 503
        assert deserted.post(prompt="a").status_code == 503
        deserted.engine.beating = True
        deserted.wait_until(lambda: deserted.http.get("/health").is_success)

        stalled.process.send_signal(signal.SIGCONT)
        assert stalled.http.get("/health").status_code == 200
        stalled.engine.beating = True
        stalled.engine.send(Output(stalled.engine.requests[0].id, 1, [827], "length"))
        assert survivor.result()[-1]["choices"][0]["finish_reason"] == "length"


def test_an_engines_last_tokens_are_read_even_after_it_has_hung_up(start_frontend):
    frontend = start_frontend(fleet={"engine_wait_timeout": 0})
    frontend.will_say("one", ending=None)
    with ThreadPoolExecutor() as pool:
        chunks = pool.submit(frontend.chunks, prompt="a")
        frontend.wait_until(lambda: frontend.engine.requests)
        frontend.process.send_signal(signal.SIGSTOP)
        id = frontend.engine.requests[0].id
        frontend.engine.send(*(Output(id, index, [827]) for index in range(1, 100)))
        for index in range(100, 200):
            frontend.engine.send(Output(id, index, [827], "length" if index == 199 else None))
        frontend.engine.close()
        frontend.process.send_signal(signal.SIGCONT)
        assert chunks.result()[-1]["choices"][0]["finish_reason"] == "length"


def test_without_a_tokenizer_json_constraints_work(start_frontend, smol_folder, tmp_path):
    model = json.loads((smol_folder / "tokenizer.json").read_text())["model"]
    merges = (merge if isinstance(merge, str) else " ".join(merge) for merge in model["merges"])
    (tmp_path / "vocab.json").write_text(json.dumps(model["vocab"]))
    (tmp_path / "merges.txt").write_text("\n".join(["#version: 0.2", *merges, ""]))
    shutil.copy(smol_folder / "tokenizer_config.json", tmp_path)
    frontend = start_frontend(model={"tokenizer": str(tmp_path)})
    tools = [{"type": "function", "function": {"name": "f"}}]
    for body in (
        {"prompt": "a", "guided_regex": "a"},
        {"messages": HELLO, "response_format": {"type": "json_object"}},
        {"messages": HELLO, "tools": tools, "tool_choice": "required"},
    ):
        frontend.whole(**body)
        assert frontend.engine.requests[-1].sampling.grammar


def test_call_ids_repeat_with_a_seed_but_never_within_a_conversation(frontend):
    def ids(messages, **fields):
        tools = [{"type": "function", "function": {"name": "f"}}]
        reply = frontend.whole(messages=messages, tools=tools, n=2, **fields)
        return [call["id"] for c in reply["choices"] for call in c["message"]["tool_calls"]]

    frontend.will_say('<tool_call>{"name": "f", "arguments": {}}</tool_call>' * 2)
    assert ids(HELLO, seed=1) == ids(HELLO, seed=1)
    turns = [ids(HELLO * turn, seed=1, truncate_prompt_tokens=2) for turn in (1, 2)]
    assert len({*turns[0], *turns[1], *ids(HELLO), *ids(HELLO), *ids(HELLO, seed=1)}) == 20
