"""A Hub on loopback with one model, which can be told to fail."""

import hashlib
import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

NAME = "org/model"


class MockHub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.commits, self.main, self.asked = {}, "", []
        self.failures = []
        """What the next requests for `failing` get: a status with its headers, or seconds of silence."""
        self.failing = "/api/models/"
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def push(self, files):
        self.main = hashlib.sha1(repr(files).encode()).hexdigest()
        self.commits[self.main] = files
        return self.main

    def close(self):
        self.shutdown()
        self.server_close()


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, unquote(urlsplit(self.path).path)
        hub.asked.append(path)
        if hub.failures and hub.failing in path:
            failure = hub.failures.pop(0)
            return self.answer(*failure) if isinstance(failure, tuple) else time.sleep(failure)
        if NAME not in path:
            return self.answer(404, {"X-Error-Code": "RepoNotFound"})
        _, kind, revision, file = [*path.partition(NAME)[2].split("/", 3), "", "", ""][:4]
        commit = hub.main if revision in ("", "main") else revision
        if commit not in hub.commits:
            return self.answer(404, {"X-Error-Code": "RevisionNotFound"})
        files = hub.commits[commit]
        oids = {name: hashlib.sha1(data).hexdigest() for name, data in files.items()}
        if kind == "resolve":
            return self.answer(200, {"X-Repo-Commit": commit, "ETag": f'"{oids[file]}"'}, files[file])
        tree = [{"type": "file", "path": name, "size": len(files[name]), "oid": oids[name]} for name in files]
        info = {"id": NAME, "sha": commit, "siblings": [{"rfilename": name} for name in files]}
        return self.answer(200, {}, json.dumps(tree if kind == "tree" else info).encode())

    do_HEAD = do_GET

    def answer(self, status, headers, body=b"{}"):
        self.send_response(status)
        for name, value in {**headers, "Content-Length": len(body)}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass
