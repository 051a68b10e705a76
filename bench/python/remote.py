"""Times loading a 4 GB checkpoint from servers on the loopback, and measures the memory it takes.

usage: remote.py [http] [far] [memory] [s3]

"s3" needs SeaweedFS, as the tests do. Run:ai's streamer is measured too, if it is installed: on
SeaweedFS, and on the plain server, which takes its requests for S3's.
"""

import functools
import importlib
import importlib.util
import itertools
import mmap
import os
import runpy
import socket
import subprocess
import sys
import tempfile
import urllib.parse
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import range_server
import torch  # type: ignore[import-not-found, unused-ignore]
from measure import OURS, Way, race, report, report_amount, seconds

import tensorferry as ferry

MIB = 1 << 20
GIGABYTES = 4
HEADER, NBYTES = range_server.layout(GIGABYTES)

MEASURE_MEMORY = """
import re, sys, tensorferry as ferry
url, device, dtype = sys.argv[1:]
status = lambda key: int(re.search(key + r":\\s+(\\d+)", open("/proc/self/status").read())[1]) << 10
if device == "cuda":
    import torch
    torch.zeros(1, device=device)
before = status("VmRSS")
loaded = ferry.load(url, device, dtype=dtype or None, framework="numpy" if device == "cpu" else "torch")
print(status("VmHWM") - before - sum(t.nbytes for t in loaded.values()) * (device == "cpu"))
"""


def use_endpoint(url: str, access_key: str = "none", secret_key: str = "none") -> None:
    """With keys and no metadata service, no client searches for credentials."""
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        del os.environ[name]
    os.environ.update(
        AWS_ENDPOINT_URL=url,
        AWS_ACCESS_KEY_ID=access_key,
        AWS_SECRET_ACCESS_KEY=secret_key,
        AWS_REGION="us-east-1",
        AWS_CONFIG_FILE=os.devnull,
        AWS_SHARED_CREDENTIALS_FILE=os.devnull,
        AWS_EC2_METADATA_DISABLED="true",
        RUNAI_STREAMER_S3_REQUEST_TIMEOUT_MS="60000",  # by default a busy server fails the load
        RUNAI_STREAMER_S3_USE_VIRTUAL_ADDRESSING="0",
        no_proxy="127.0.0.1",
    )


class Destination:
    """Host memory for all the tensors, which every way but `load` fills."""

    def __init__(self, url: str) -> None:
        self._block = torch.frombuffer(mmap.mmap(range_server.block(), 0), dtype=torch.uint8)
        self.memory = torch.zeros(NBYTES, dtype=torch.uint8)
        with ferry.safe_open(url, "pt") as file:
            shapes = {name: file.get_slice(name).get_shape() for name in file.offset_keys()}
        parts = self.memory.view(torch.bfloat16).split(
            [torch.Size(s).numel() for s in shapes.values()]
        )
        self.tensors = {name: p.view(shapes[name]) for name, p in zip(shapes, parts, strict=True)}

    def check(self, result: Any) -> None:
        """Then spoils the memory, so that a way that wrote nothing would fail the next check."""
        for name, tensor in result.items() if isinstance(result, dict) else ():
            self.tensors[name].copy_(tensor)
        for part in self.memory.split(len(self._block)):
            if not torch.equal(part, self._block[: len(part)]):
                raise SystemExit("wrong result")
        self.memory[::4096] ^= 1


def by_plain_requests(url: str, into: Destination, connections: int, mebibytes: int) -> None:
    """Bare sockets, which receive each body with one call, straight into its place."""
    address, memory = urllib.parse.urlsplit(url), memoryview(into.memory.numpy())
    starts = iter(range(0, NBYTES, mebibytes * MIB))

    def fetch(_: int) -> None:
        with socket.create_connection((address.hostname, address.port)) as server:
            for start in starts:
                part = memory[start : start + mebibytes * MIB]
                first = len(HEADER) + start
                server.sendall(
                    f"GET {address.path} HTTP/1.1\r\nHost: {address.netloc}\r\n"
                    f"Range: bytes={first}-{first + len(part) - 1}\r\n\r\n".encode()
                )
                while (end := server.recv(4096, socket.MSG_PEEK).find(b"\r\n\r\n")) < 0:
                    pass
                server.recv(end + 4)
                if server.recv_into(part, 0, socket.MSG_WAITALL) != len(part):
                    raise SystemExit("a plain request was cut short")

    with ThreadPoolExecutor(connections) as pool:
        list(pool.map(fetch, range(connections)))


def by_runai(path: str, into: Destination, concurrency: int) -> None:
    os.environ["RUNAI_STREAMER_OBJ_CONCURRENCY"] = str(concurrency)
    with importlib.import_module("runai_model_streamer").SafetensorsStreamer() as streamer:
        streamer.stream_file(path)
        for name, tensor in streamer.get_tensors():
            into.tensors[name].copy_(tensor)


def best(name: str, way: Any, settings: list[tuple[int, ...]]) -> dict[str, Way]:
    ways: dict[str, Way] = {f"{name} {s}": functools.partial(way, *s) for s in settings}
    fastest = (
        min(ways, key=lambda label: seconds(ways[label])) if len(ways) > 1 else next(iter(ways))
    )
    return {fastest: ways[fastest]}


def compare(
    title: str, path: str, url: str, bucket_path: str, plain: list[tuple[int, ...]]
) -> None:
    """`path` is ours to load, `url` is for plain requests, and `bucket_path` is for the peer."""
    into = Destination(url)
    ways: dict[str, Way] = {OURS: lambda: ferry.load_into(into.tensors, path)}
    ways |= best("plain requests", functools.partial(by_plain_requests, url, into), plain)
    ways["our load into new memory"] = lambda: ferry.load(path)
    if torch.cuda.is_available():
        ways["our load to the GPU"] = lambda: ferry.load(path, "cuda")
    if importlib.util.find_spec("runai_model_streamer_s3") is not None:
        ways |= best("Run:ai", functools.partial(by_runai, bucket_path, into), [(8,), (32,)])
    into.memory[::4096] = 0
    report(title, race(ways, into.check, rounds=1, burst=2), NBYTES)


def http(server: str) -> None:
    url = f"{server}/near/{GIGABYTES}"
    settings: list[tuple[int, ...]] = [(8, 32), (16, 32), (64, 8)]
    compare("HTTP on the loopback", url, url, f"s3://near/{GIGABYTES}", settings)


def far(server: str) -> None:
    url = f"{server}/far/{GIGABYTES}"
    title = "HTTP with 50 ms a request and 80 MB/s a connection"
    compare(title, url, url, f"s3://far/{GIGABYTES}", [(64, 8)])


def memory(server: str) -> None:
    cases = [("cuda", "")] if torch.cuda.is_available() else [("cpu", "")]
    for (device, dtype), gigabytes in itertools.product([*cases, ("cpu", "float16")], (1, 10)):
        url = f"{server}/near/{gigabytes}"
        extra = subprocess.check_output([sys.executable, "-c", MEASURE_MEMORY, url, device, dtype])
        title = f"host memory beyond the results, {gigabytes} GB to {device}"
        title += f" as {dtype}" if dtype else ""
        report_amount(title, int(extra) / MIB, "MiB")


def _file_parts() -> Iterator[bytes]:
    yield HEADER
    for at in range(0, NBYTES, range_server.BLOCK_BYTES):
        yield os.pread(range_server.block(), min(NBYTES - at, range_server.BLOCK_BYTES), 0)


def s3(_: str) -> None:
    helper = runpy.run_path(str(Path(__file__).parents[2] / "tests/python/s3_server.py"))
    if (program := helper["find_program"]()) is None:
        print("S3 is skipped: it needs SeaweedFS")
        return
    with (
        tempfile.TemporaryDirectory() as folder,
        helper["S3Server"](program, Path(folder)) as store,
    ):
        key = "public/model.safetensors"
        store.put(key, _file_parts(), len(HEADER) + NBYTES)
        use_endpoint(store.url, helper["ACCESS_KEY"], helper["SECRET_KEY"])
        settings: list[tuple[int, ...]] = [(8, 32), (16, 8), (64, 8)]
        compare("S3 on the loopback", f"s3://{key}", f"{store.url}/{key}", f"s3://{key}", settings)


def main() -> None:
    rows = {"http": http, "far": far, "memory": memory, "s3": s3}
    with range_server.serving() as server:
        for name in sys.argv[1:] or rows:
            use_endpoint(server)
            rows[name](server)


if __name__ == "__main__":
    main()
