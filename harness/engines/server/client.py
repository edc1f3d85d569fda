"""HTTP to a vLLM server, with time-outs and retries, and with its key kept out of every message."""

from __future__ import annotations

import json
import os
import threading
from collections.abc import Generator
from contextlib import suppress
from typing import Any
from urllib.parse import urlsplit

import httpx

from harness.core.errors import EngineError, InputError
from harness.core.secrets import hide

KEY_VARIABLE = "VLLM_API_KEY"
RETRY_WAITS = (0.5, 1, 2, 4)
LONGEST_WAIT = 30


def server_url(text: str) -> str:
    try:
        url = urlsplit(text)
        valid = url.hostname and url.port != 0
    except ValueError:
        valid = False
    if not valid or "@" in text or url.query or url.fragment:
        # The URL is not repeated, since it may hold a secret.
        raise InputError("A server's URL must look like http://host:port/v1. Put its key in VLLM_API_KEY.")
    return f"{url.scheme}://{url.netloc}{url.path.rstrip('/') or '/v1'}"


class Rejected(Exception):
    """The server understood a request and turned it down."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(f"HTTP {status}: {message}")
        self.status = status


class Client:
    def __init__(self, url: str, timeout: float, key: str = "") -> None:
        self.url, self._timeout = url, timeout
        self._key = key or os.environ.get(KEY_VARIABLE, "").strip()
        if not (self._key.isascii() and self._key.isprintable()):
            raise InputError(
                f"{KEY_VARIABLE} holds characters that a header cannot. Set it to the key alone."
            )
        self._closed = threading.Event()
        self._http = httpx.Client(
            base_url=url.removesuffix("/v1"),
            headers={"Authorization": f"Bearer {self._key}"} if self._key else {},
            timeout=httpx.Timeout(timeout, connect=min(timeout, 10)),
            limits=httpx.Limits(max_connections=None),
            # A proxy cannot reach this machine's own ports.
            trust_env=urlsplit(url).hostname not in ("127.0.0.1", "localhost", "::1"),
        )

    def close(self) -> None:
        self._closed.set()
        self._http.close()

    def call(self, route: str, body: dict[str, Any] | None = None, *, takes_500: bool = False) -> Any:
        """With `takes_500`, an internal error is the server's answer to this request, and is not retried."""
        for wait in (*RETRY_WAITS, None):
            try:
                response = self._http.request("GET" if body is None else "POST", route, json=body)
            except httpx.ReadTimeout:
                raise self._error(
                    f"gave no answer in {self._timeout:g} s. If it is slow, raise --timeout"
                ) from None
            except httpx.HTTPError as error:
                problem, asked = f"cannot be reached ({type(error).__name__}: {error}). Is it running?", ""
            else:
                if response.status_code != 429 and response.status_code < 500 + takes_500:
                    return self._read(response)
                problem = f"keeps answering HTTP {response.status_code}: {self._message(response)}"
                asked = response.headers.get("Retry-After", "")
            if wait is None or self._closed.wait(min(int(asked), LONGEST_WAIT) if asked.isdigit() else wait):
                break
        raise self._error(problem)

    def text(self, route: str) -> str:
        """Empty if the server does not offer it."""
        with suppress(httpx.HTTPError):
            return self._http.get(route).raise_for_status().text
        return ""

    def events(self, route: str, body: dict[str, Any]) -> Generator[Any, None, None]:
        """A stream's chunks. Closing this early aborts the request."""
        try:
            with self._http.stream("POST", route, json={**body, "stream": True}) as response:
                if not response.is_success:
                    response.read()
                    self._read(response)
                for line in response.iter_lines():
                    if line.startswith("data:") and (data := line[5:].strip()) != "[DONE]":
                        yield json.loads(data)
        except (httpx.HTTPError, ValueError) as error:
            raise self._error(f"broke off a stream ({type(error).__name__}: {error}).") from None

    def _read(self, response: httpx.Response) -> Any:
        if response.status_code == 401:
            raise self._error(f"refused access (HTTP 401). Set {KEY_VARIABLE} to its key.")
        if not response.is_success:
            raise Rejected(response.status_code, self._message(response))
        try:
            return response.json()
        except ValueError:
            raise self._error("did not answer with JSON. Is this the URL of a vLLM server?") from None

    def _message(self, response: httpx.Response) -> str:
        try:
            text = str(response.json()["error"]["message"])
        except (ValueError, KeyError, TypeError):
            text = response.text
        return self._hide_key(text)[:500]

    def _error(self, problem: str) -> EngineError:
        return EngineError(self._hide_key(f"The server at {self.url} {problem}"))

    def _hide_key(self, text: str) -> str:
        return str(hide(text, [self._key]))
