"""Other versions of Python and PyTorch, their neighbours, and GPUs that are full or unusable."""

import os
import pathlib
import pickle
import re
import shutil
import subprocess
import time
import types

import numpy as np
import pytest
import torch
from support import assert_same, random_bits, run_python

import tensorferry as ferry

ROOT = pathlib.Path(__file__).parents[2]
SOURCES = sorted((ROOT / "python/native").glob("*.c"))
ASK_HEADERS = """
import sys, sysconfig
assert sys.version_info >= (3, 11) and not sysconfig.get_config_var("Py_GIL_DISABLED")
print(sys.version_info.minor, sysconfig.get_path("include"))
"""
COUNT_REFERENCES = """
import pickle, sys, tensorferry as ferry
def work(times):
    for _ in range(times):
        ferry.copy(bytearray(8), ferry.to_async(bytearray(8), "cpu", copy=True).result())
    return [sys.getrefcount(value) for value in (None, True, False)]
before, after = work(10), work(2000)
if sys.version_info < (3, 12):  # after which they are immortal
    assert all(abs(a - b) < 100 for a, b in zip(before, after)), (before, after)
ferry.save({"x": ferry.to(pickle.PickleBuffer(b"ab"), "cpu", dtype="float32")}, "m")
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


def test_too_old_a_pytorch_is_named():
    refusal = run_python("""
        import sys, types
        sys.modules["torch"] = types.SimpleNamespace(__version__="2.3.1+cu121")
        ferry.save({"x": np.zeros(1)}, "m")
        try:
            ferry.load("m")
        except ferry.Error as error:
            print(error)
    """).stdout
    assert "needs PyTorch 2.4 or later, and this is 2.3.1+cu121" in refusal


def test_a_pytorch_without_the_exchange_api(device):
    """`make test-oldest` runs the suite on a real one."""
    run_python(f"""
        import sys, torch
        sys.path.append({str(ROOT / "tests/python")!r})
        from support import DTYPES, assert_same, assert_same_dicts, random_bits, stall
        if hasattr(torch.Tensor, "__dlpack_c_exchange_api__"):
            del torch.Tensor.__dlpack_c_exchange_api__

        values = {{str(dtype): random_bits(dtype, 3, 8)[:, :4] for dtype in DTYPES}}
        ferry.save(ferry.to(values, {device!r}, copy=True), "m")
        assert_same_dicts(ferry.load("m", {device!r}), values)

        with torch.inference_mode():
            frozen = torch.zeros(4, device={device!r})
        targets = [torch.zeros(4, device={device!r}), frozen]
        ferry.copy(targets, [torch.ones(4)] * 2)
        assert targets[0]._version == 1 and frozen.sum() == 4
        if frozen.is_cuda:
            with torch.cuda.stream(torch.cuda.Stream()):
                stall()
                assert_same(ferry.to(targets[0].add_(1), "cpu"), torch.full((4,), 2.0))
    """)


def test_any_buffer_is_a_tensor():
    buffers = [pickle.PickleBuffer(b"ab"), pytest.importorskip("pyarrow").py_buffer(b"ab")]
    for result in ferry.to(buffers, "cpu", framework="numpy"):
        assert result.tolist() == [97, 98]


@pytest.mark.parametrize("kind", [np.longlong, np.ulonglong, np.intc, np.half, np.bool_])
def test_numpys_aliases_are_dtypes(kind):
    assert ferry.to(np.ones(3), "cpu", dtype=kind).dtype == kind
    assert ferry.to(np.ones(3, kind), "cpu", copy=True).dtype == kind


def test_a_weak_type_stays_weak_unless_it_is_cast(device):
    jax = pytest.importorskip("jax")
    if device == "cuda" and jax.default_backend() != "gpu":
        pytest.skip("this JAX has no GPU")
    tree = {"rate": jax.numpy.asarray(0.5), "step": jax.numpy.asarray(3), "x": jax.numpy.ones(2)}
    moved = ferry.to(ferry.to(tree, "cpu", copy=True), device)
    assert [moved[name].weak_type for name in tree] == [True, True, False]
    assert (moved["rate"] * jax.numpy.ones(1, "bfloat16")).dtype == "bfloat16"
    assert ferry.to(moved["rate"], device) is moved["rate"]
    cast = ferry.to(tree, device, dtype="float16")
    assert (cast["rate"].dtype, cast["rate"], cast["step"].weak_type) == ("float16", 0.5, True)


def test_pytorch_takes_a_float4_tensor_of_ours(device):
    if not hasattr(torch, "float4_e2m1fn_x2"):
        pytest.skip("this PyTorch has no float4")
    pairs = random_bits(torch.float4_e2m1fn_x2, 3, 5)
    ours = ferry.to(pairs, device, framework="ferry")
    assert ours.shape == (3, 10)
    assert_same(torch.from_dlpack(ours), pairs)
    assert_same(ferry.to(ours, "cpu", framework="torch"), pairs)


ON_A_FULL_GPU = """
    import torch
    wanted = torch.arange(1 << 22, dtype=torch.float32).view(2048, -1)
    x, y = wanted.cuda(), wanted.cuda()
    small = [x[i, :100] for i in range(0, 2048, 8)]
    def fill():
        held, size = [], 1 << 37
        while size >= 512:
            try:
                held.append(torch.empty(size, dtype=torch.uint8, device="cuda"))
            except torch.cuda.OutOfMemoryError:
                size //= 2
        return held
"""


@pytest.mark.usefixtures("gpu")
def test_copies_need_no_memory_on_a_gpu_that_tensors_fill():
    run_python(f"""{ON_A_FULL_GPU}
    held = fill()
    ferry.save({{"x": x, "t": x[:64].t()}}, "m")
    ferry.save_async({{"x": x, "t": x[:64].t()}}, "m").result()
    assert torch.equal(ferry.load("m")["t"], wanted[:64].t())
    assert torch.equal(ferry.to(x, "cpu", dtype="bfloat16"), wanted.bfloat16())
    assert torch.equal(torch.stack(ferry.to(small, "cpu")), wanted[::8, :100])
    ferry.copy(y, wanted.half().clamp(max=7))
    assert torch.equal(y.cpu(), wanted.clamp(max=7))
    ferry.load_into({{"x": y}}, "m", strict=False)
    assert torch.equal(y.cpu(), wanted)

    del held
    torch.cuda.empty_cache()
    assert torch.equal(ferry.to(x, "cuda", dtype="bfloat16").cpu(), wanted.bfloat16())

    held = fill()  # now that the kernels are loaded, though most have not run
    assert torch.equal(torch.stack(ferry.to(small, "cpu")), wanted[::8, :100])
    ferry.save({{"t": x[:64].t()}}, "m", dtype="bfloat16")
    assert torch.equal(ferry.load("m")["t"], wanted[:64].t().bfloat16())
    """)


@pytest.mark.usefixtures("gpu")
def test_every_call_works_on_a_gpu_that_pytorchs_cache_fills():
    run_python(f"""{ON_A_FULL_GPU}
    fill()
    ferry.save({{"x": x}}, "m")
    assert torch.equal(ferry.load("m", "cuda")["x"].cpu(), wanted)
    assert torch.equal(ferry.offload_async(x).result().restore("cpu"), wanted)
    fill()
    assert torch.equal(ferry.offload(x).restore().cpu(), wanted)
    assert torch.equal(ferry.to(x[:, ::2], "cpu", dtype="float64"), wanted[:, ::2].double())
    fill()
    assert torch.equal(torch.from_dlpack(ferry.to(wanted, "cuda", framework="ferry")).cpu(), wanted)
    """)


def test_a_fork_copies_none_of_the_pool_and_the_child_reads_what_is_held(device):
    run_python(f"""
        import os, torch
        torch.set_num_threads(1)
        def count_own_bytes_of_child():
            reader, writer = os.pipe()
            if os.fork() == 0:
                lines = [line.split() for line in open("/proc/self/smaps")]
                own = sum(int(line[1]) << 10 for line in lines if line[0] == "Private_Dirty:")
                is_right = all(read().eq(7).all() for read in readers)
                os.write(writer, str(own if is_right else -1).encode())
                os._exit(0)
            os.close(writer)
            return int(os.read(reader, 100))

        x, readers = torch.full((128 << 20,), 7, dtype=torch.uint8, device={device!r}), []
        ferry.warm_up({device!r})
        before = count_own_bytes_of_child()
        ferry.save_async({{"x": x}}, "m", durable=False).result()  # leaves its snapshot cached
        result, offloaded = ferry.to(x, "cpu", copy=True), ferry.offload(x)
        readers = [lambda: result, lambda: offloaded.restore("cpu")]
        assert 0 <= count_own_bytes_of_child() < before + x.nbytes // 2
    """)


def test_a_graph_is_captured_inside_a_prefetch_loop(gpu):
    def batches():
        for number in range(5):
            time.sleep(0.01)  # so that the thread allocates and copies during a capture
            yield torch.full(((number + 1) << 22,), float(number))

    static = torch.ones(8, device=gpu) * 2
    for number, batch in enumerate(ferry.prefetch(batches(), gpu)):
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            doubled = static * 2
            time.sleep(0.05)
        static.copy_(batch[-8:])
        graph.replay()
        assert doubled.tolist() == [2.0 * number] * 8
