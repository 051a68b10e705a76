"""Servers that fail. A load gives the right bytes or a clear error."""

import collections
import gzip
import itertools
import shutil
import signal
import socket
import subprocess
import threading
import time

import pytest
import torch
from remote_support import COMMAND, refused, sample
from servers import Server
from support import assert_same, assert_same_dicts, python

import tensorferry as ferry

pytestmark = pytest.mark.usefixtures("isolated")

NAME = "/m.safetensors"


@pytest.fixture
def tensors():
    return sample()


@pytest.fixture
def url(server, tensors, tmp_path):
    ferry.save(tensors, NAME[1:])
    return server.publish(tmp_path / NAME[1:]) + "?signature=SECRET"


def once_for_each_range(server, fault):
    """A request that resumes another has the same end."""
    tries = collections.defaultdict(itertools.count)
    server.answer = lambda r: fault(r) if next(tries[r.range.stop]) == 0 else r.serve()


def after_opening(server, fault):
    server.answer = lambda request: request.serve() if request.is_opening else fault(request)


# ---- Faults that pass ----


@pytest.mark.parametrize("status", [408, 429, 500, 502, 503, 504])
def test_a_status_that_may_pass_is_retried(server, url, tensors, status):
    tries = itertools.count()
    server.answer = lambda r: r.reply(status, b"<html>busy") if next(tries) == 1 else r.serve()
    assert_same_dicts(ferry.load(url), tensors)


@pytest.mark.parametrize(
    "fault",
    [
        lambda request: request.reset(),
        lambda request: request.wfile.write(b"HTTP/1.1 206 Partial\r\nETag") and request.reset(),
        lambda request: request.serve(cut=0),
        lambda request: request.reply(400, b"<Error><Code>RequestTimeout</Code></Error>"),
    ],
    ids=["reset", "in the headers", "before the body", "S3's timeout"],
)
def test_a_request_that_brings_nothing_is_retried(server, url, tensors, fault):
    once_for_each_range(server, fault)
    assert_same_dicts(ferry.load(url), tensors)


def test_a_dropped_range_is_resumed_where_it_ended(server, url, tensors, device, monkeypatch):
    monkeypatch.setenv("TENSORFERRY_RETRIES", "0")
    after_opening(server, lambda request: request.serve(cut=70_001))
    assert_same_dicts(ferry.load(url, device), tensors)
    assert sum(server.sent[1:]) == sum(t.nbytes for t in tensors.values())


@pytest.mark.parametrize(
    "change",
    [
        lambda asked: asked[:50_000],
        lambda asked: range(asked.start // 4096 * 4096, asked.stop + 5000),
        lambda asked: None,
    ],
    ids=["shorter", "longer", "the whole file"],
)
def test_a_server_may_send_another_range(server, url, tensors, change):
    server.answer = lambda request: request.serve(part=change(request.range))
    assert_same_dicts(ferry.load(url), tensors)


def test_a_small_file_needs_neither_ranges_nor_a_length(server, url, tensors):
    headers = {"Content-Length": None, "ETag": None, "Connection": "close"}
    server.answer = lambda request: request.serve(part=None, headers=headers)
    assert_same_dicts(ferry.load(url), tensors)


@pytest.mark.parametrize("header", [{"Retry-After": 1}, {"RateLimit": '"resolvers";r=0;t=1'}])
def test_a_server_that_asks_for_a_pause_gets_it(server, url, header):
    times = []

    def answer(request):
        times.append(time.monotonic())
        request.reply(429, headers=header) if len(times) == 1 else request.serve()

    server.answer = answer
    ferry.safe_open(url, "pt")
    assert times[1] - times[0] >= 1


def test_a_server_that_takes_one_request_at_a_time(server, tmp_path, monkeypatch):
    monkeypatch.setenv("TENSORFERRY_RETRIES", "3")
    large, door = torch.arange(8 << 18, dtype=torch.int32), threading.Lock()
    ferry.save({"large": large}, NAME[1:])

    def answer(request):
        if not door.acquire(blocking=False):
            return request.reply(503)
        time.sleep(0.2)
        door.release()
        return request.serve()

    server.answer = answer
    assert_same(ferry.load(server.publish(tmp_path / NAME[1:]))["large"], large)
    assert max(collections.Counter(seen.range for seen in server.requests).values()) > 2


# ---- Faults that last ----


def test_retries_back_off_and_end(server, url, monkeypatch):
    monkeypatch.setenv("TENSORFERRY_RETRIES", "2")
    times = []
    server.answer = lambda request: (times.append(time.monotonic()), request.reply(503))
    with refused(r"m.safetensors in 3 tries: the request failed \(HTTP 503\)"):
        ferry.load(url)
    assert len(times) == 3 and times[1] - times[0] >= 0.125 and times[2] - times[1] >= 0.25


@pytest.mark.parametrize("status", [400, 401, 403, 404, 501])
def test_any_other_status_is_final_and_its_body_is_not_shown(server, url, status):
    body = b"<Error><Code>Refused</Code><Token>SECRET</Token></Error>" + bytes(1 << 20)
    server.answer = lambda request: request.reply(status, body)
    with refused(f"HTTP {status}, Refused"):
        ferry.load(url)
    assert len(server.requests) == 1


def test_a_pause_of_hours_is_not_waited_for(server, url):
    server.answer = lambda request: request.reply(429, headers={"Retry-After": 7200})
    with refused("HTTP 429"):
        ferry.load(url)


def test_a_port_where_nobody_listens():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        with refused("(?i)in 3 tries: .*connect"):
            ferry.load(f"http://127.0.0.1:{unused.getsockname()[1]}/m?SECRET")


@pytest.mark.parametrize("name", ["TENSORFERRY_TIMEOUT", "TENSORFERRY_RETRIES"])
def test_a_bad_setting_is_named(url, name, monkeypatch):
    monkeypatch.setenv(name, "soon")
    with refused(f'{name} is "soon"', ValueError):
        ferry.load(url)


@pytest.mark.parametrize("length", [..., None])
def test_a_large_file_on_a_server_that_ignores_ranges_is_refused(server, length):
    server.files[NAME] = bytes(33 << 20)
    headers = {"Content-Length": None, "Connection": "close"} if length is None else {}
    server.answer = lambda request: request.serve(part=None, headers=headers)
    with refused("the server ignores Range requests", TypeError):
        ferry.load(server.url + NAME)


@pytest.mark.parametrize("span", [None, "bytes 9999999-10000000/{size}", "bytes", "bytes 0-9/*"])
def test_a_range_that_cannot_be_placed_is_refused(server, url, span):
    headers = {"Content-Range": span and span.format(size=len(server.files[NAME]))}
    after_opening(server, lambda request: request.serve(headers=headers))
    with refused("Content-Range does not give the range"):
        ferry.load(url)


def test_a_compressed_body_is_refused(server, url):
    body = gzip.compress(server.files[NAME], 1)
    server.answer = lambda request: request.reply(200, body, {"Content-Encoding": "gzip"})
    with refused("Content-Encoding", TypeError):
        ferry.load(url)


# ---- A file that changes ----


@pytest.mark.parametrize(
    ("validators", "grows"),
    [
        (lambda version: {"ETag": f'"{version}"'}, False),
        (lambda version: {"ETag": None, "Last-Modified": f"day {version}"}, False),
        (lambda version: {"ETag": 'W/"same"', "Last-Modified": f"day {version}"}, False),
        (lambda version: {"ETag": None}, True),
    ],
    ids=["ETag", "Last-Modified", "weak ETag", "size"],
)
def test_a_file_that_changes_within_a_range_is_an_error(server, url, validators, grows):
    server.files["/new"] = server.files[NAME][::-1] + bytes(grows)

    def answer(request):
        is_new = len(server.requests) > 2
        cut = None if request.is_opening else 100
        request.serve("/new" if is_new else NAME, headers=validators(is_new), cut=cut)

    server.answer = answer
    with refused("changed on the server while it was in use"):
        ferry.load(url, names=["layer.bias"])


def test_a_file_that_is_cut_short_or_removed_while_open(server, url):
    with ferry.safe_open(url, "pt") as file:
        server.files[NAME] = server.files[NAME][:100]
        with refused("changed on the server"):
            file.get_tensor("bytes")
        del server.files[NAME]
        with refused("not found", FileNotFoundError):
            file.get_tensor("bytes")


# ---- Stalls ----


def test_a_stall_in_a_body_is_resumed(server, url, tensors, monkeypatch):
    monkeypatch.setenv("TENSORFERRY_TIMEOUT", "1")
    with ferry.safe_open(url, "pt") as file:
        once_for_each_range(server, lambda request: (request.serve(cut=1000), request.stall()))
        assert_same(file.get_tensor("embedding"), tensors["embedding"])


def test_a_stalled_server_times_out(server, url, monkeypatch):
    monkeypatch.setenv("TENSORFERRY_TIMEOUT", "1")
    after_opening(server, lambda request: request.stall())
    with refused("in 2 tries: timed out: the server sent nothing for 1 s"):
        ferry.load(url)


def test_one_failure_ends_the_requests_that_are_stalled(server, url, monkeypatch):
    monkeypatch.setenv("TENSORFERRY_TIMEOUT", "3600")
    tries = itertools.count()
    after_opening(server, lambda r: r.reply(403) if next(tries) == 1 else r.stall())
    with refused("access denied"):
        ferry.load(url)


@pytest.mark.parametrize(
    ("call", "stage"),
    [
        ("load", "opening"),
        ("load", "opening shards"),
        ("load", "backing off"),
        ("load", "reading"),
        ("offload_checkpoint", "reading"),
        ("convert", "reading"),
    ],
)
def test_ctrl_c_ends_a_stall(server, url, tmp_path, call, stage, monkeypatch):
    monkeypatch.setenv("TENSORFERRY_TIMEOUT", "3600")
    if stage == "reading":
        after_opening(server, lambda request: request.stall())
    elif stage == "backing off":
        pause = {"Retry-After": 200}
        server.answer = lambda r: (r.reply(503, headers=pause), server.is_stalled.set())
    else:
        server.answer = lambda r: r.serve() if r.name == "/index.json" else r.stall()
    if stage == "opening shards":
        server.files["/index.json"] = b'{"weight_map": {"a": "1", "b": "2"}}'
        url = f"{server.url}/index.json"
    code = python(f"ferry.{call}({url!r}, names=['embedding'], framework='numpy')")
    line = [COMMAND, call, url, "out.safetensors"] if call == "convert" else code
    with subprocess.Popen(line, stderr=subprocess.PIPE, text=True) as process:
        try:
            assert server.is_stalled.wait(60)
            process.send_signal(signal.SIGINT)
            message = process.communicate(timeout=60)[1]
        finally:
            process.kill()
    assert ("cancelled" if call == "convert" else "KeyboardInterrupt") in message
    assert [path.name for path in tmp_path.iterdir()] == [NAME[1:]]


# ---- Redirects ----


def test_a_redirect_is_followed_once_and_again_when_it_expires(server, other_server, url, tensors):
    other_server.files, key = server.files, ["a"]
    server.answer = lambda request: request.redirect(f"{other_server.url}{NAME}?SECRET={key[0]}")
    other_server.answer = lambda r: r.serve() if r.query == f"SECRET={key[0]}" else r.reply(403)
    with ferry.safe_open(url.replace("://", "://user:SECRET@"), "pt") as file:
        assert_same_dicts(file.get_tensors(), tensors)
        assert len(server.requests) == 1
        key[0] = "b"
        assert_same_dicts(file.get_tensors(), tensors)
        other_server.answer = lambda request: request.reply(403)
        with refused("access denied"):
            file.get_tensors()
    assert not any("Authorization" in request.headers for request in other_server.requests)


def test_redirects_without_end_or_to_a_local_file_are_refused(server, url, tmp_path):
    server.answer = lambda request: request.redirect(url)
    with refused("redirects more than 10 times"):
        ferry.load(url)
    server.answer = lambda request: request.redirect(f"file://{tmp_path}{NAME}")
    with refused("an address that is not HTTP or HTTPS"):
        ferry.load(url)


# ---- TLS ----


@pytest.fixture(scope="module")
def certificates(tmp_path_factory):
    """Two self-signed ones with their keys: for the loopback's address, and for another name."""
    if shutil.which("openssl") is None:
        pytest.skip("there is no openssl to make a certificate")
    folder = tmp_path_factory.mktemp("certificates")
    for name, subject in {"ours": "IP:127.0.0.1", "another": "DNS:models.invalid"}.items():
        make = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -keyout -"
        names = ["-subj", f"/CN={name}", "-addext", f"subjectAltName={subject}"]
        made = subprocess.run([*make.split(), *names], capture_output=True, check=True)
        (folder / name).write_bytes(made.stdout)
    return folder


def test_a_certificate_must_be_trusted(certificates, server, url, tensors, device, monkeypatch):
    with Server(certificates / "ours") as secure:
        secure.files = server.files
        with refused("certificate"):
            ferry.load(f"{secure.url}{NAME}?SECRET")
        assert not secure.requests
        monkeypatch.setenv("SSL_CERT_FILE", str(certificates / "ours"))
        assert_same_dicts(ferry.load(secure.url + NAME, device), tensors)
        secure.answer = lambda request: request.redirect(url)
        with refused("an address that is not HTTPS"):
            ferry.load(secure.url + NAME)
        assert not server.requests


def test_a_certificate_must_name_the_host(certificates, monkeypatch):
    monkeypatch.setenv("SSL_CERT_FILE", str(certificates / "another"))
    with Server(certificates / "another") as secure, refused("(?i)certificate.*name"):
        ferry.load(secure.url + NAME)


def test_a_process_may_fork_and_exit_with_requests_in_flight(certificates, tmp_path, monkeypatch):
    monkeypatch.setenv("SSL_CERT_FILE", str(certificates / "ours"))
    ferry.save({"large": torch.ones(2 << 20)}, NAME[1:])
    with Server(certificates / "ours") as secure:
        code = f"""
            import os, threading, warnings
            warnings.simplefilter("ignore")
            load = lambda: ferry.load({secure.publish(tmp_path / NAME[1:])!r}, framework="numpy")
            has_loaded = threading.Event()
            def keep_loading():
                while True:
                    load()
                    has_loaded.set()
            threading.Thread(target=keep_loading, daemon=True).start()
            has_loaded.wait()
            for _ in range(3):
                if (child := os.fork()) == 0:
                    os._exit(int(load()["large"].sum()) != 2 << 20)
                assert os.waitpid(child, 0)[1] == 0
        """
        done = subprocess.run(python(code), capture_output=True, timeout=120, check=False)
    assert (done.returncode, done.stderr) == (0, b"")
