"""pip installs the package, with the command, into an environment that has nothing else."""

import os
import pathlib
import subprocess
import sys

import pytest

import tensorferry

ROOT = pathlib.Path(__file__).parents[2]
QUICK_BUILD = (  # the kernels and optimising are most of the build's time
    "-DFERRY_CUDA=OFF -DCMAKE_INTERPROCEDURAL_OPTIMIZATION=OFF -DCMAKE_C_FLAGS_RELEASE=-Og"
)
USE = """
import tensorferry as ferry
ferry.save({"x": ferry.to(bytearray(b"ab"), "cpu", dtype="float16")}, "m")
assert ferry.load("m", framework="ferry")["x"].dtype == "float16"
try:
    ferry.load("m")
except ferry.Error as error:
    print(error)
"""


def run(*command):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    environment["CMAKE_ARGS"] = QUICK_BUILD
    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_a_wheel_from_the_checkout():
    try:
        run(
            sys.executable, "-m", "pip", "download", "--retries=0", "--no-deps", "scikit-build-core"
        )
    except AssertionError:
        pytest.skip("pip cannot reach a package index")
    pytest.importorskip("auditwheel")
    run(ROOT / "scripts/wheel.sh", sys.executable, "dist")
    (wheel,) = pathlib.Path("dist").iterdir()
    assert wheel.name.startswith(f"tensorferry-{tensorferry.__version__}-cp311-abi3-manylinux")
    run(sys.executable, "-m", "venv", "--without-pip", "env")
    run(sys.executable, "-m", "pip", "--python=env", "install", "--no-index", wheel)
    assert "cannot import torch" in run("env/bin/python", "-c", USE)
    assert "float16" in run("env/bin/tensorferry", "inspect", "m")
    assert list(pathlib.Path("env").glob("lib/*/site-packages/tensorferry/py.typed"))
    maps = run("env/bin/python", "-c", "import tensorferry; print(open('/proc/self/maps').read())")
    janssons = [line for line in maps.splitlines() if "jansson" in line]
    assert janssons
    assert all("/env/" in line for line in janssons)
