"""Checkpoints on a web server that behaves."""

import json
import os
import pty
import re
import subprocess
import threading
import time

import numpy as np
import pytest
import torch
from remote_support import COMMAND, command, refused, sample, save_model
from support import assert_same, assert_same_dicts, python, run_python

import tensorferry as ferry

pytestmark = pytest.mark.usefixtures("isolated")


@pytest.fixture
def tensors():
    return sample()


@pytest.fixture
def url(server, tensors, tmp_path):
    ferry.save(tensors, "m.safetensors")
    return server.publish(tmp_path / "m.safetensors")


def test_every_call_takes_a_url(url, tensors, device):
    assert_same_dicts(ferry.load(url, device), tensors)
    targets = {name: torch.zeros_like(t, device=device) for name, t in tensors.items()}
    ferry.load_into(targets, url)
    assert_same_dicts(targets, tensors)
    with ferry.safe_open(url, "pt", device) as file:
        assert_same(file.get_tensor("bytes"), tensors["bytes"])
        assert_same(file.get_slice("embedding")[5:9, ::3], tensors["embedding"][5:9, ::3])
    assert_same_dicts(ferry.offload_checkpoint(url).restore(device), tensors)


def test_casts_and_slices(url, tensors, device):
    slices = {"embedding": np.s_[:, 100:164], "layer.weight": np.s_[3:200:2]}
    wanted = {name: t[slices.get(name, ...)] for name, t in tensors.items()}
    wanted = {name: t.half() if t.is_floating_point() else t for name, t in wanted.items()}
    assert_same_dicts(ferry.load(url, device, dtype=torch.half, slices=slices), wanted)


def test_the_command_takes_a_url(url, tensors):
    assert command("inspect", url).stdout == command("inspect", "m.safetensors").stdout
    assert "verified" in command("load", url, "--device", "cpu", "--verify").stdout
    assert command("convert", url, "same.safetensors").returncode == 0
    assert_same_dicts(ferry.load("same.safetensors"), tensors)
    assert command("convert", url, "half.safetensors", "--dtype", "f16").returncode == 0
    assert_same(ferry.load("half.safetensors")["embedding"], tensors["embedding"].half())


def test_only_the_chosen_bytes_are_fetched(server, url, tensors):
    with ferry.safe_open(url, "pt") as file:
        assert (len(server.requests), sum(server.sent)) == (1, 64 << 10)
        server.sent.clear()
        file.get_tensor("layer.weight")
        file.get_slice("embedding")[10:20]
        assert server.sent == [tensors["layer.weight"].nbytes, 10 * 4096]


def test_a_narrow_slice_skips_long_gaps_with_its_requests_in_flight_together(server, tmp_path):
    wide = torch.randn(160, 20_000)
    ferry.save({"wide": wide}, "wide.safetensors")
    with ferry.safe_open(server.publish(tmp_path / "wide.safetensors"), "pt") as file:
        server.sent.clear()
        assert_same(file.get_slice("wide")[:, 40:296], wide[:, 40:296])
    assert sum(server.sent) == 160 * 256 * 4
    assert len({request.port for request in server.requests}) > 1


@pytest.mark.parametrize("dtype", [None, torch.bfloat16])
def test_many_small_tensors_and_their_long_header_share_requests(server, tmp_path, dtype, device):
    many = {f"expert.{i}.weight": torch.randn(1 + i % 200) for i in range(3000)}
    ferry.save(many, "many.safetensors")
    loaded = ferry.load(server.publish(tmp_path / "many.safetensors"), device, dtype=dtype)
    assert_same_dicts(loaded, {name: t.to(dtype) for name, t in many.items()})
    assert len(server.requests) < 16


def test_many_requests_are_in_flight_at_once(server, tmp_path):
    large = torch.arange(48 << 18, dtype=torch.int32)
    ferry.save({"large": large}, "large.safetensors")
    together = threading.Barrier(40, timeout=20)

    def answer(request):
        if 1 < len(server.requests) <= 41 and not done.is_set():
            together.wait()
            done.set()
        request.serve()

    done, server.answer = threading.Event(), answer
    assert_same(ferry.load(server.publish(tmp_path / "large.safetensors"))["large"], large)
    assert done.is_set() and not together.broken


def test_shards_are_opened_together_and_keep_the_indexs_query(server, tensors, tmp_path):
    url = server.publish(save_model(tmp_path / "a model", tensors))
    shards = sum(name.endswith(".safetensors") for name in server.files)
    together = threading.Barrier(shards, timeout=20)

    def answer(request):
        if request.is_opening and request.name.endswith(".safetensors"):
            together.wait()
        request.serve()

    server.answer = answer
    index = url.replace("%20", " ") + "/model.safetensors.index.json?sig=a%2Fb&se=1"
    assert shards > 1
    assert_same_dicts(ferry.load(index), tensors)
    assert {request.query for request in server.requests} == {"sig=a%2Fb&se=1"}


@pytest.mark.parametrize("format", ["zip", "long header"])
def test_shards_that_take_further_requests_make_them_together(server, tmp_path, format):
    shards = {f"{i}.bin": {f"t{i}": torch.randn(50_000)} for i in range(4)}
    for name, shard in shards.items():
        if format == "zip":
            torch.save(shard, name)
        else:
            ferry.save(shard, name, metadata={"notes": "x" * 100_000})
        server.publish(tmp_path / name)
    weight_map = {tensor: name for name, shard in shards.items() for tensor in shard}
    server.files["/index.json"] = json.dumps({"weight_map": weight_map}).encode()
    together = threading.Barrier(len(shards), timeout=20)

    def answer(request):
        if sum(seen.name == request.name for seen in server.requests) == 2:
            together.wait()
        request.serve()

    server.answer = answer
    with ferry.safe_open(f"{server.url}/index.json", "pt") as file:
        assert not together.broken
        assert_same_dicts(file.get_tensors(), {n: shards[s][n] for n, s in weight_map.items()})


def test_a_shards_name_stays_a_name(server, tensors, tmp_path):
    name = "we?ird #%41 é.safetensors"
    ferry.save(tensors, name)
    server.publish(tmp_path / name)
    index = {"weight_map": dict.fromkeys(tensors, f"./{name}")}
    server.files["/index.json"] = json.dumps(index).encode()
    assert_same_dicts(ferry.load(f"{server.url}/index.json"), tensors)


def test_connections_are_used_again(server, url):
    with ferry.safe_open(url, "pt") as file:
        for _ in range(5):
            file.get_tensor("layer.bias")
    assert len({request.port for request in server.requests}) == 1


def test_what_is_not_a_checkpoint_is_named(server):
    server.files |= {"/empty": b"", "/page": b"<!DOCTYPE html><html>Sign in</html>"}
    with refused("it is empty", ValueError):
        ferry.load(f"{server.url}/empty")
    with refused("HTML page", ValueError):
        ferry.load(f"{server.url}/page?token=SECRET")
    with refused(r"/absent: not found \(HTTP 404\)", FileNotFoundError):
        ferry.load(f"{server.url}/absent")
    with refused("a folder, which HTTP cannot list", TypeError):
        ferry.load(f"{server.url}/folder/")


def test_what_is_not_a_source_is_named(server, tensors, tmp_path):
    with refused("only http, https, s3 and hf", TypeError):
        ferry.load("gs://bucket/key?SECRET")
    with refused("a URL has two slashes", FileNotFoundError):
        ferry.load(type(tmp_path)(f"{server.url}/m?SECRET"))
    with refused("not a valid HTTP", ValueError):
        ferry.load("http://user:SECRET/x@127.0.0.1/m")
    with refused("cannot save over http://", TypeError):
        ferry.save(tensors, f"{server.url}/m.safetensors?SECRET")
    assert not server.requests and not os.listdir()


def test_no_message_has_the_password_or_the_query(server, url):
    secret = url.replace("://", "://user:SECRET@") + "?signature=SECRET#SECRET"
    with refused(f"{url} has no tensor", ValueError):
        ferry.load(secret, names=["absent"])
    with refused(f"{url} does not match", ValueError):
        ferry.load_into({"absent": torch.zeros(1)}, secret)
    assert server.requests[0].headers["Authorization"] == "Basic dXNlcjpTRUNSRVQ="


def test_a_proxy_is_used_unless_exempt(server, other_server, url, tensors, monkeypatch):
    other_server.files = server.files
    monkeypatch.setenv("http_proxy", other_server.url)
    assert_same_dicts(ferry.load(url), tensors)
    assert other_server.requests[-1].path == url and not server.requests
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    ferry.load(url)
    assert server.requests


def test_a_forked_child_reads_on_connections_of_its_own(url):
    run_python(f"""
        import os
        with ferry.safe_open({url!r}, "np") as file:
            first = file.get_tensor("embedding")
            child = os.fork()
            is_same = all((file.get_tensor("embedding") == first).all() for _ in range(5))
            if child == 0:
                os._exit(not is_same)
            assert is_same and os.waitpid(child, 0)[1] == 0
    """)


@pytest.mark.parametrize("caller", ["python", "command"])
def test_progress_shows_only_on_a_terminal(server, url, caller):
    line = {
        "python": python(f"ferry.load({url!r}, names=['embedding'], framework='numpy')"),
        "command": [COMMAND, "load", url, "--device", "cpu"],
    }[caller]

    def answer(request):
        request.serve(cut=None if request.is_opening else 500_000)
        time.sleep(0 if request.is_opening else 0.2)

    server.answer = answer
    piped = subprocess.Popen(line, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE)
    ours, theirs = pty.openpty()
    subprocess.run(line, stdout=subprocess.DEVNULL, stderr=theirs, check=True)
    os.close(theirs)
    shown = os.read(ours, 1 << 16).decode()
    os.close(ours)
    assert re.search(r" [1-9]\d%.*B/s", shown) and shown.endswith("\r\033[K")
    assert piped.communicate()[1] == b""
