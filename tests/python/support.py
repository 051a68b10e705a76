"""What the test files share."""

import collections
import importlib
import struct
import subprocess
import sys
import sysconfig
import textwrap

import numpy as np
import pytest
import torch

IS_FREE_THREADED = bool(sysconfig.get_config_var("Py_GIL_DISABLED"))
FRAMEWORKS = ["torch", "numpy", "cupy", "jax"]
DTYPES = [
    getattr(torch, name)
    for name in """bool uint8 int8 uint16 int16 uint32 int32 uint64 int64 float16 bfloat16 float32
    float64 complex64 float8_e4m3fn float8_e5m2 float8_e4m3fnuz float8_e5m2fnuz float8_e8m0fnu
    float4_e2m1fn_x2""".split()  # noqa: SIM905
    if hasattr(torch, name)
]


def random_bits(dtype, *shape):
    top = 2 if dtype == torch.bool else 256
    return torch.randint(top, (*shape[:-1], shape[-1] * dtype.itemsize), dtype=torch.uint8).view(
        dtype
    )


def assert_same(got, wanted):
    """The same dtype, shape and bits, wherever the two are."""
    assert (got.dtype, got.shape) == (wanted.dtype, wanted.shape)
    plain = [t.detach().resolve_conj().resolve_neg() for t in (got, wanted)]
    if got.numel() > 0:
        bits = [t.unsqueeze(-1).view(torch.uint8).cpu() for t in plain]
        assert torch.equal(*bits)


def assert_same_dicts(got, wanted):
    assert got.keys() == wanted.keys()
    for name in wanted:
        assert_same(got[name], wanted[name])


def assert_same_trees(got, wanted):
    """The same containers, keys, types and bits."""
    assert type(got) is type(wanted)
    if isinstance(wanted, torch.Tensor):
        assert_same(got, wanted)
    elif isinstance(wanted, np.ndarray | np.generic):
        assert (got.dtype, got.shape, got.tobytes()) == (
            wanted.dtype,
            wanted.shape,
            wanted.tobytes(),
        )
    elif isinstance(wanted, float):
        assert struct.pack("d", got) == struct.pack("d", wanted)
    elif isinstance(wanted, dict):
        assert_same_trees(list(got.items()), list(wanted.items()))
    elif isinstance(wanted, list | tuple | collections.deque):
        for a, b in zip(got, wanted, strict=True):
            assert_same_trees(a, b)
    else:
        assert got == wanted


def make(framework, values, device):
    """A copy of a NumPy array in a framework. Skips the test if that cannot be."""
    module = pytest.importorskip(framework)
    if framework == "torch":
        return torch.tensor(values, device=device)
    if framework == "jax":
        if device == "cuda" and module.default_backend() != "gpu":
            pytest.skip("this JAX has no GPU")
        return module.device_put(values.copy(), module.devices(device)[0])
    if (framework == "numpy") != (device == "cpu"):
        pytest.skip(f"{framework} has no {device} arrays")
    return module.array(values)


def as_numpy(tensor):
    if isinstance(tensor, np.ndarray):
        return tensor
    if hasattr(tensor, "get"):
        return tensor.get()
    if "jax" in type(tensor).__module__:
        return np.asarray(tensor)
    return torch.from_dlpack(tensor).cpu().numpy()


def tensor_type(framework):
    name = {"torch": "Tensor", "jax": "Array"}.get(framework, "ndarray")
    return getattr(importlib.import_module(framework), name)


def stall(milliseconds=100):
    """Keeps PyTorch's current stream busy for about that long."""
    torch.cuda._sleep(milliseconds * 2_000_000)


def python(code):
    """The command line that runs it, with NumPy and the package imported."""
    return [
        sys.executable,
        "-c",
        "import numpy as np, tensorferry as ferry\n" + textwrap.dedent(code),
    ]


def run_python(code):
    done = subprocess.run(python(code), capture_output=True, text=True, timeout=120, check=False)
    assert done.returncode == 0, done.stderr
    return done
