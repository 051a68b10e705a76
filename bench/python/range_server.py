"""A web server for remote.py, in processes of its own. It needs only the standard library.

"/SPEED/N" is a safetensors file of N GB, whose data is one block over and over, so it takes no
disk. With the speed "far", each request waits 50 ms and each connection is held to 80 MB/s.
"""

import contextlib
import functools
import json
import math
import os
import random
import re
import signal
import socket
import threading
import time
from collections.abc import Iterator

BLOCK_BYTES = (256 << 20) + 4098  # a misplaced range would not happen to hold the right bytes
DELAY_SECONDS, BYTES_PER_SECOND, PACED_BYTES = 0.05, 80e6, 512 << 10
LAYER = [(4096, 4096), (1024, 4096), (1024, 4096), (4096, 4096), (4096,), (4096,)]
LAYER += [(14336, 4096), (14336, 4096), (4096, 14336)]


@functools.cache
def block() -> int:
    """A descriptor."""
    fd = os.memfd_create("block")
    with open(fd, "wb", closefd=False) as file:
        noise = random.Random(0).randbytes((16 << 20) + 2)
        file.writelines(noise[: BLOCK_BYTES - at] for at in range(0, BLOCK_BYTES, len(noise)))
    return fd


@functools.cache
def layout(gigabytes: int) -> tuple[bytes, int]:
    """The header and the number of bytes after it."""
    entries: dict[str, object] = {}
    at = 0
    while at < gigabytes * 10**9:
        shape = LAYER[len(entries) % len(LAYER)]
        offsets = [at, at := at + 2 * math.prod(shape)]
        entries[f"w{len(entries):04}"] = {"dtype": "BF16", "shape": shape, "data_offsets": offsets}
    text = json.dumps(entries).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text, at


def _send_data(client: socket.socket, begin: int, end: int, is_far: bool) -> None:
    began, at = time.perf_counter(), begin
    while at < end:
        most = min(end - at, BLOCK_BYTES - at % BLOCK_BYTES, PACED_BYTES if is_far else end)
        if is_far:
            time.sleep(max(0, began + (at + most - begin) / BYTES_PER_SECOND - time.perf_counter()))
        at += os.sendfile(client.fileno(), block(), at % BLOCK_BYTES, most)


def _answer(client: socket.socket, request: str) -> None:
    path = re.match(r"GET (?:http://[^/]+)?/(near|far)/(\d+)", request)
    asked = re.search(r"bytes=(\d+)-(\d+)", request)
    if path is None or asked is None:
        client.sendall(b"HTTP/1.1 404 Not Found\r\nContent-Length: 0\r\n\r\n")
        return
    header, data_bytes = layout(int(path[2]))
    size = len(header) + data_bytes
    begin, end = int(asked[1]), min(int(asked[2]) + 1, size)
    time.sleep(DELAY_SECONDS if path[1] == "far" else 0)
    client.sendall(
        f'HTTP/1.1 206 Partial Content\r\nETag: "1"\r\nContent-Length: {end - begin}\r\n'
        f"Content-Range: bytes {begin}-{end - 1}/{size}\r\n\r\n".encode()
        + header[begin:end]
    )
    _send_data(client, max(0, begin - len(header)), end - len(header), path[1] == "far")


def _converse(client: socket.socket) -> None:
    client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    with client, contextlib.suppress(OSError):
        request = b""
        while part := client.recv(8192):
            if (request := request + part).endswith(b"\r\n\r\n"):
                _answer(client, request.decode())
                request = b""


@contextlib.contextmanager
def serving() -> Iterator[str]:
    """Gives the URL. It forks, so start it before any thread."""
    block()
    with socket.create_server(("127.0.0.1", 0), backlog=1024) as listener:
        children = []
        for _ in range(min(8, len(os.sched_getaffinity(0)))):
            if (child := os.fork()) == 0:
                try:
                    while True:
                        threading.Thread(target=_converse, args=listener.accept()[:1]).start()
                finally:
                    os._exit(0)
            children.append(child)
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            for child in children:
                os.kill(child, signal.SIGKILL)
                os.waitpid(child, 0)
