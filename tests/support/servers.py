"""Servers on loopback: files behind a credential, and a small Hugging Face hub that can go away."""

import base64
import hashlib
import json
import socket
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

COMMIT = "c" * 40


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        status, content, headers = self.server.answer(self)
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(content)}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content)

    def do_HEAD(self):
        self.do_GET()

    def do_POST(self):
        self.do_GET()

    def log_message(self, *_):
        pass


@contextmanager
def _serving(answer):
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.answer = answer
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def guarded_files(folder, accepted, failures=()):
    """Yields HOST:PORT. A request needs one of `accepted` as its password or a query's value.

    While the list `failures` has a status, a request gets that instead of its answer.
    """

    def answer(request):
        if failures:
            return failures.pop(), b"", {}
        url = urlsplit(request.path)
        login = base64.b64decode(request.headers.get("Authorization", "").removeprefix("Basic "))
        given = {login.decode().partition(":")[2], *(v[0] for v in parse_qs(url.query).values())}
        path = folder / url.path.lstrip("/")
        if given.isdisjoint(accepted):
            return 403, b"", {}
        content = path.read_bytes() if path.is_file() else None
        if content is not None and (span := request.headers.get("Range")):
            first, last = map(int, span.removeprefix("bytes=").split("-"))
            return 206, content[first : last + 1], {}
        return (404, b"", {}) if content is None else (200, content, {})

    return _serving(answer)


def hub(folders):
    """Yields HOST:PORT. `folders` has the files of each model or dataset, by its name."""

    def answer(request):
        path = unquote(urlsplit(request.path).path)
        name = next((name for name in folders if f"/{name}" in path), None)
        if name is None:
            return 404, b"", {"X-Error-Code": "RepoNotFound"}
        files = {file.name: file.read_bytes() for file in folders[name].iterdir()}
        ids = {file: hashlib.sha1(content).hexdigest() for file, content in files.items()}
        entries = [{"type": "file", "path": f, "size": len(files[f]), "oid": ids[f]} for f in files]
        action, *rest = path.partition(name)[2].strip("/").split("/", 2)
        if action in ("", "revision"):
            return 200, json.dumps({"id": name, "sha": COMMIT}).encode(), {}
        if action == "tree" and len(rest) == 1:
            return 200, json.dumps(entries).encode(), {}
        if action == "paths-info":
            asked = request.rfile.read(int(request.headers["Content-Length"])).decode()
            return 200, json.dumps([e for e in entries if e["path"] in asked]).encode(), {}
        if action == "resolve" and rest[1] in files:
            return 200, files[rest[1]], {"ETag": f'"{ids[rest[1]]}"', "X-Repo-Commit": COMMIT}
        return 404, b"", {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": COMMIT}

    return _serving(answer)


@contextmanager
def dead_port(*, silent):
    """Yields HOST:PORT, which refuses connections, or takes them and never answers."""
    with socket.socket() as port:
        port.bind(("127.0.0.1", 0))
        if silent:
            port.listen(64)
        yield f"127.0.0.1:{port.getsockname()[1]}"
