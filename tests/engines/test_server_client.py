"""Retries, time-outs and the key, against a stand-in on loopback. tests/models has the real server."""

import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from harness import EngineError
from harness.engines.server import client as server_client
from harness.engines.server.client import Client, Rejected


@pytest.fixture
def answering(monkeypatch):
    """Gives a client of a server that answers with these statuses in turn, and echoes the key."""
    monkeypatch.setattr(server_client, "RETRY_WAITS", (0.01, 0.01))
    monkeypatch.setenv("VLLM_API_KEY", "sesame")
    statuses = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            if (status := statuses.pop(0)) is None:
                return time.sleep(1)
            self.send_response(status)
            self.end_headers()
            self.wfile.write(json.dumps({"error": {"message": self.headers["Authorization"]}}).encode())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        client = Client(f"http://127.0.0.1:{server.server_port}/v1", timeout=0.5)
        yield lambda *given: statuses.extend(given) or client
        client.close()
        server.shutdown()
    assert not statuses


def test_a_busy_server_is_asked_again(answering):
    assert answering(429, 503, 200).call("/v1/models") == {"error": {"message": "Bearer sesame"}}


@pytest.mark.parametrize(
    ("statuses", "kind", "words"),
    [
        ((500, 500, 500), EngineError, "keeps answering HTTP 500"),
        ((400,), Rejected, "HTTP 400"),
        ((401,), EngineError, "VLLM_API_KEY"),
        ((None,), EngineError, "no answer in 0.5 s"),
    ],
)
def test_a_failure_names_its_cause_and_never_the_key(answering, statuses, kind, words):
    with pytest.raises(kind, match=words) as caught:
        answering(*statuses).call("/v1/models")
    assert "sesame" not in str(caught.value)
