"""Servers on the loopback for the tests of remote sources. Each can be told to misbehave."""

import hashlib
import http.server
import json
import os
import re
import socket
import ssl
import struct
import threading
import urllib.parse

SETTINGS = re.compile(r"(AWS|HF|HUGGING|TRANSFORMERS|TENSORFERRY)_?\w*|\w+_proxy", re.IGNORECASE)


def isolate(monkeypatch, home):
    """Leaves no setting, key or cache of the user's, and no way to a real service."""
    for name in [name for name in os.environ if SETTINGS.fullmatch(name)]:
        monkeypatch.delenv(name)
    for name in ("CURL_CA_BUNDLE", "SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "XDG_CACHE_HOME"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("HOME", str(home))
    monkeypatch.setenv("CUDA_CACHE_DISABLE", "1")  # or the driver makes a folder there
    monkeypatch.setenv("AWS_ENDPOINT_URL", "none")
    monkeypatch.setenv("HF_ENDPOINT", "none")
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")


class Request(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def do_GET(self):
        url = urllib.parse.urlsplit(self.path)
        self.name, self.query = urllib.parse.unquote(url.path), url.query
        asked = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
        self.range = range(int(asked[1]), int(asked[2]) + 1) if asked else None
        self.is_opening = self.range is not None and self.range.start == 0
        self.server.requests.append(Seen(self))
        self.server.answer(self)

    def reply(self, status, body=b"", headers=None, cut=None):
        """With `cut`, only that much of the body is sent."""
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            if value is not None:
                self.send_header(name, value)
        self.end_headers()
        self.server.sent.append(len(body[:cut]))
        self.wfile.write(body[:cut])
        self.close_connection |= cut is not None

    def serve(self, name=None, *, part=..., headers=None, cut=None):
        """Answers as a good server does, unless `part` is another range, or None for the whole."""
        data = self.server.files.get(name or self.name)
        part = self.range if part is ... else part
        if data is None:
            return self.reply(404)
        headers = {"ETag": f'"{hash(data):x}"', **(headers or {})}
        if part is None:
            return self.reply(200, data, headers, cut)
        if part.start >= len(data):
            return self.reply(416, headers={"Content-Range": f"bytes */{len(data)}"})
        body = memoryview(data)[part.start : part.stop]
        span = f"bytes {part.start}-{part.start + len(body) - 1}/{len(data)}"
        return self.reply(206, body, {"Content-Range": span, **headers}, cut)

    def redirect(self, url):
        self.reply(302, headers={"Location": url})

    def stall(self):
        self.server.is_stalled.set()
        self.server.is_closing.wait()
        self.close_connection = True

    def reset(self):
        self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        self.connection.close()
        self.close_connection = True


class Seen:
    """What a request held. Its handler goes on to the connection's next one."""

    def __init__(self, request):
        self.path, self.name, self.query = request.path, request.name, request.query
        self.range, self.headers = request.range, request.headers
        self.port = request.client_address[1]


class Server(http.server.ThreadingHTTPServer):
    """Serves `files`, from a path to its bytes. A test replaces `answer` to make it misbehave."""

    request_queue_size = 256

    def __init__(self, certificate=None):
        super().__init__(("127.0.0.1", 0), Request)
        self.files, self.requests, self.sent = {}, [], []
        self.is_stalled, self.is_closing = threading.Event(), threading.Event()
        self.url = f"{'https' if certificate else 'http'}://127.0.0.1:{self.server_port}"
        if certificate:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(certificate)
            self.socket = context.wrap_socket(
                self.socket, server_side=True, do_handshake_on_connect=False
            )
        threading.Thread(target=self.serve_forever, args=(0.005,), daemon=True).start()

    def server_bind(self):
        """Without the base class's look-up of the host's name."""
        self.socket.bind(self.server_address)
        self.server_port = self.socket.getsockname()[1]

    def answer(self, request):
        request.serve()

    def handle_error(self, *_):
        """Clients hang up on purpose."""

    def publish(self, path, at=""):
        """Serves a file, or all that a folder holds, and gives the URL of `path`."""
        for file in [path] if path.is_file() else (p for p in path.rglob("*") if p.is_file()):
            self.files[f"{at}/{file.relative_to(path.parent)}"] = file.read_bytes()
        return f"{self.url}{at}/{urllib.parse.quote(path.name)}"

    def __exit__(self, *_):
        self.is_closing.set()
        self.shutdown()
        self.socket.close()


class Hub(Server):
    """The hub's API and its resolve URLs. As on the real one, weights come from another host."""

    def __init__(self, storage):
        super().__init__()
        self.storage, self.token = storage, None
        self.refs, self.commits = {}, {}

    def commit(self, repo, folder, revision="main"):
        files = {
            str(p.relative_to(folder)): p.read_bytes() for p in folder.rglob("*") if p.is_file()
        }
        commit = hashlib.sha1(f"{repo} {len(self.commits)} {self.url}".encode()).hexdigest()
        self.commits[commit] = files
        self.refs[repo, revision] = self.refs[repo, commit] = commit
        for name, data in files.items():
            host = self if name.endswith(".json") else self.storage
            host.files[f"/blobs/{commit}/{name}"] = data
        return commit

    def answer(self, request):
        if self.token and request.headers["Authorization"] != f"Bearer {self.token}":
            return request.reply(401, headers={"X-Error-Code": "GatedRepo"})
        if request.name.startswith("/blobs/"):
            return request.serve()
        api = re.fullmatch(r"/api/(?:models/)?(.+)/revision/([^/]+)", request.path)
        repo, revision, *name = map(
            urllib.parse.unquote,
            (api or re.fullmatch(r"/(.+)/resolve/([^/]+)/(.+)", request.path)).groups(),
        )
        if (commit := self.refs.get((repo, revision))) is None:
            is_known = (repo, "main") in self.refs
            code = "RevisionNotFound" if is_known else "RepoNotFound"
            return request.reply(404 if is_known else 401, headers={"X-Error-Code": code})
        if api:
            siblings = [{"rfilename": name} for name in self.commits[commit]]
            return request.reply(200, json.dumps({"sha": commit, "siblings": siblings}).encode())
        if name[0] not in self.commits[commit]:
            return request.reply(404, headers={"X-Error-Code": "EntryNotFound"})
        blob = urllib.parse.quote(f"/blobs/{commit}/{name[0]}")
        is_own = name[0].endswith(".json")
        return request.redirect(blob if is_own else f"{self.storage.url}{blob}?Signature=SECRET")
