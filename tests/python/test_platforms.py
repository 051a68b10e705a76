"""Other Pythons than the builder's, and machines whose GPU the library cannot use."""

import os
import pathlib
import re
import shutil
import subprocess
import types

import pytest
import torch
from support import assert_same, run_python

import tensorferry as ferry

ROOT = pathlib.Path(__file__).parents[2]
SOURCES = sorted((ROOT / "python/native").glob("*.c"))
ASK_HEADERS = """
import sys, sysconfig
assert sys.version_info >= (3, 11) and not sysconfig.get_config_var("Py_GIL_DISABLED")
print(sys.version_info.minor, sysconfig.get_path("include"))
"""
COUNT_REFERENCES = """
import sys, tensorferry as ferry
def work(times):
    for _ in range(times):
        ferry.copy(bytearray(8), ferry.to_async(bytearray(8), "cpu", copy=True).result())
    return [sys.getrefcount(value) for value in (None, True, False)]
before, after = work(10), work(2000)
assert all(abs(a - b) < 100 for a, b in zip(before, after)), (before, after)
ferry.save({"x": ferry.to(bytearray(b"ab"), "cpu", dtype="float32")}, "m")
assert memoryview(ferry.load("m", framework="ferry")["x"]).tolist() == [97, 98]
"""


def find_pythons():
    """Each supported version on the PATH or in pyenv, oldest first, with its headers' folder."""
    pyenv = pathlib.Path(os.environ.get("PYENV_ROOT", pathlib.Path.home() / ".pyenv"))
    on_path = filter(None, (shutil.which(f"python3.{minor}") for minor in range(11, 30)))
    found = {}
    for python in [*pyenv.glob("versions/3.1?.*/bin/python"), *on_path]:
        asked = subprocess.run([python, "-c", ASK_HEADERS], capture_output=True, check=False)
        minor, _, headers = asked.stdout.decode().strip().partition(" ")
        if asked.returncode == 0 and pathlib.Path(headers, "Python.h").exists():
            found.setdefault(int(minor), (python, headers))
    return [found[minor] for minor in sorted(found)]


def test_the_extension_runs_on_every_python_whichever_built_it():
    pythons = find_pythons()
    if len(pythons) < 2:
        pytest.skip("there is only one version of Python")
    package = shutil.copytree(pathlib.Path(ferry.__file__).parent, "site/tensorferry")
    for _, headers in pythons:
        flags = ["-shared", "-fPIC", "-DPy_LIMITED_API=0x030B0000", "-Wl,-rpath,$ORIGIN/lib"]
        inputs = [f"-I{headers}", f"-I{ROOT}/include", f"{package}/lib/libtensorferry.so.1"]
        output = f"-o{package}/_native.abi3.so"
        subprocess.run(["cc", *flags, *SOURCES, *inputs, output], check=True)
        for python, _ in pythons:
            subprocess.run([python, "-c", COUNT_REFERENCES], env={"PYTHONPATH": "site"}, check=True)


def test_the_extension_has_no_format_that_newer_headers_would_break():
    assert SOURCES
    for source in SOURCES:
        assert not re.findall(r'"[^"\n]*[szyuU]#[^"\n]*"', source.read_text()), source


def test_host_calls_work_when_pytorch_has_a_gpu_that_we_cannot_use(monkeypatch):
    stream = types.SimpleNamespace(device_index=63, cuda_stream=0)
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device=None: stream)
    model, other = torch.nn.Linear(3, 5), torch.nn.Linear(3, 5)
    ferry.save(model, "m")
    ferry.save_async(model, "m").result()
    ferry.load_into(other, "m")
    weight = model.weight.detach()
    assert_same(other.weight, weight)
    assert_same(ferry.load("m")["weight"], weight)
    assert_same(ferry.to(weight, "cpu", dtype="float16"), weight.half())
    assert_same(ferry.offload(weight).restore(), weight)


BROKEN_DRIVER = """
static int fail(void) { return ERROR; }
int cuGetProcAddress_v2(const char *name, void **function) { *function = (void *)fail; return 0; }
"""


@pytest.mark.parametrize("error", [803, 999])  # a mismatched kernel module; an unknown error
def test_host_calls_work_when_the_driver_cannot_start(error, monkeypatch):
    command = ["cc", "-shared", "-fPIC", f"-DERROR={error}", "-olibcuda.so.1", "-xc", "-"]
    subprocess.run(command, input=BROKEN_DRIVER, text=True, check=True)
    monkeypatch.setenv("LD_LIBRARY_PATH", os.getcwd(), prepend=":")
    refusal = run_python("""
        x = np.arange(1 << 20, dtype="float32")
        ferry.save_async({"x": x}, "m").result()
        assert (ferry.load("m", framework="numpy")["x"] == x).all()
        assert (ferry.to(x, "cpu", dtype="float64") == x).all()
        assert (ferry.offload(x).restore() == x).all()
        try:
            ferry.to(x, "cuda")
        except ferry.Error as error:
            print(error)
    """).stdout
    if "CPU-only" in refusal:
        pytest.skip("this build never opens the driver")
    assert "no GPU can be used: cuInit failed" in refusal
