"""A real S3 server on the loopback: SeaweedFS, from the PATH or from conda-forge."""

import contextlib
import json
import os
import pathlib
import shutil
import socket
import subprocess
import time
import urllib.parse
import urllib.request

ACCESS_KEY, SECRET_KEY = "ferry-test", "a/secret+key:0123456789"
INSTALLED = pathlib.Path(__file__).parents[2] / "build-venv/seaweedfs"
_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def find_program():
    """None if it is not there and micromamba cannot install it."""
    path = f"{os.environ['PATH']}:{INSTALLED / 'bin'}"
    if not shutil.which("weed", path=path) and shutil.which("micromamba"):
        install = ["create", "-qy", "-p", INSTALLED, "--override-channels", "-c", "conda-forge"]
        with contextlib.suppress(subprocess.TimeoutExpired):
            subprocess.run(
                ["micromamba", *install, "seaweedfs"], capture_output=True, timeout=300, check=False
            )
    return shutil.which("weed", path=path)


def _free_ports(names):
    with contextlib.ExitStack() as stack:
        sockets = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in names]
        return {name: s.getsockname()[1] for name, s in zip(names, sockets, strict=True)}


class S3Server:
    """Anyone may read the bucket "public". Any other needs the keys."""

    def __init__(self, program, folder):
        keys = [{"accessKey": ACCESS_KEY, "secretKey": SECRET_KEY}]
        identities = [
            {"name": "tests", "credentials": keys, "actions": ["Admin", "Read", "List"]},
            {"name": "anonymous", "actions": ["Read:public", "List:public"]},
        ]
        (folder / "s3.json").write_text(json.dumps({"identities": identities}))
        parts = ("master", "volume", "filer", "s3")
        ports = _free_ports([f"{part}.port{kind}" for part in parts for kind in ("", ".grpc")])
        options = ports | {
            "dir": folder,
            "ip": "127.0.0.1",
            "ip.bind": "127.0.0.1",
            "master.telemetry": "false",
            "master.peers": "none",
            "master.volumeSizeLimitMB": 2048,
            "volume.max": 64,
            "filer.localSocket": folder / "filer.sock",
            "s3": "true",
            "s3.config": folder / "s3.json",
            "s3.localSocket": folder / "s3.sock",
            "s3.port.iceberg": 0,
        }
        self.url = f"http://127.0.0.1:{ports['s3.port']}"
        self._filer = f"http://127.0.0.1:{ports['filer.port']}"
        self._log = folder / "log"
        with self._log.open("w") as log:
            self._process = subprocess.Popen(
                [program, "server", *(f"-{name}={value}" for name, value in options.items())],
                cwd=folder,
                env={"HOME": str(folder)},
                stdout=log,
                stderr=log,
            )

    def __enter__(self):
        deadline = time.monotonic() + 60
        while time.monotonic() < deadline and self._process.poll() is None:
            with contextlib.suppress(OSError):
                self.put("public/ready", b"yes")
                _DIRECT.open(f"{self.url}/public/ready", timeout=5).close()
                return self
            time.sleep(0.1)
        self.__exit__()
        raise RuntimeError(f"SeaweedFS did not start:\n{self._log.read_text()[-2000:]}")

    def __exit__(self, *_):
        self._process.kill()
        self._process.wait()

    def put(self, key, data, size=None):
        """`key` starts with its bucket. `data` is bytes, or a file of `size` bytes."""
        url = f"{self._filer}/buckets/{urllib.parse.quote(key)}"
        headers = {"Content-Length": size or len(data), "Content-Type": "application/octet-stream"}
        _DIRECT.open(urllib.request.Request(url, data, headers, method="PUT"), timeout=600).close()
