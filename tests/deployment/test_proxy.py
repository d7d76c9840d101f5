"""deploy/haproxy.cfg in a real HAProxy, before frontends that hang up on cue."""

import contextlib
import shutil
import socket
import socketserver
import struct
import threading
import time
from http.server import BaseHTTPRequestHandler

import httpx
import pytest

from tests.support import ROOT
from tests.support.fleet import Service, free_port, wait_until

CONFIG = ROOT / "deploy/haproxy.cfg"

pytestmark = pytest.mark.skipif(not shutil.which("haproxy"), reason="It needs haproxy.")


class Echo(BaseHTTPRequestHandler):
    def do_GET(self):
        self.reply(b"")

    def do_POST(self):
        body = self.rfile.read(int(self.headers["content-length"]))
        if not self.server.endings:
            self.reply(body)
        elif self.server.endings.pop() == "reset":
            self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            self.connection.close()

    def reply(self, body):
        self.send_response(200)
        self.send_header("content-length", len(body))
        self.end_headers()
        self.wfile.write(body)


class Frontend(socketserver.ThreadingTCPServer):
    def shutdown_request(self, request):
        """With no FIN before a reset."""
        request.close()


@pytest.fixture
def endings():
    """A frontend that finds one here takes it, and gives it in place of an answer."""
    return []


@pytest.fixture
def proxy(tmp_path, endings):
    with contextlib.ExitStack() as stack:
        servers = []
        for name in ("first", "second"):
            frontend = stack.enter_context(Frontend(("127.0.0.1", 0), Echo))
            frontend.endings = endings
            threading.Thread(target=frontend.serve_forever, args=[0.02]).start()
            stack.callback(frontend.shutdown)
            servers.append(f"server {name} 127.0.0.1:{frontend.server_address[1]}")
        port, config = free_port(), CONFIG.read_text()
        for in_docker, here in {
            "bind :8000": f"bind 127.0.0.1:{port}",
            " resolvers docker init-addr none": "",
            "parse-resolv-conf": "",
            "server-template frontend 32 frontend:8000": "\n".join(servers),
        }.items():
            assert in_docker in config
            config = config.replace(in_docker, here)
        (tmp_path / "haproxy.cfg").write_text(config)
        proxy = Service(["haproxy", "-db", "-f", tmp_path / "haproxy.cfg"], tmp_path / "log", port)
        stack.callback(proxy.kill)
        wait_until(lambda: proxy.health() == 200)
        yield proxy


@pytest.mark.parametrize("ending", ["close", "reset"])
def test_a_request_that_one_frontend_drops_is_answered_by_another(proxy, endings, ending):
    def after_the_head():
        time.sleep(0.2)
        yield b"prompt"

    endings.append(ending)
    headers = {"content-length": "6"}
    reply = httpx.post(proxy.url, content=after_the_head(), headers=headers, trust_env=False)
    assert (reply.status_code, reply.text, endings) == (200, "prompt", [])


def test_a_body_that_is_too_large_to_keep_passes_whole(proxy):
    body = bytes(range(256)) * 4096
    assert httpx.post(proxy.url, content=body, trust_env=False).content == body


def test_a_client_that_asks_first_is_refused_before_it_sends_its_body(proxy):
    with socket.create_connection(("127.0.0.1", proxy.port), 30) as client:
        client.sendall(
            b"PUT / HTTP/1.1\r\nHost: x\r\nContent-Length: 9\r\nExpect: 100-continue\r\n\r\n"
        )
        assert client.recv(12).split()[1] == b"501"
