"""Tensors of every framework, in and out."""

import array
import ctypes
import gc
import itertools

import ml_dtypes
import numpy as np
import pytest
import torch
from support import (
    DTYPES,
    FRAMEWORKS,
    as_numpy,
    assert_same,
    make,
    random_bits,
    run_python,
    tensor_type,
)

import tensorferry as ferry

VALUES = np.random.default_rng(0).random((6, 5), dtype=np.float32)


@pytest.mark.parametrize("framework", FRAMEWORKS)
@pytest.mark.parametrize("target", ["cpu", "cuda"])
def test_a_result_is_of_its_framework_where_that_can_hold_it(framework, device, target, request):
    if target == "cuda":
        request.getfixturevalue("gpu")
    big = np.tile(VALUES, (9000, 1))
    tree = [VALUES, VALUES + 1, big, np.float32([]), np.zeros((2, 0), "i4"), np.array(7, "i4")]
    moved = ferry.to([make(framework, values, device) for values in tree], target, copy=True)
    is_homeless = (framework, target) in (("numpy", "cuda"), ("cupy", "cpu"))
    for result, values in zip(moved, tree, strict=True):
        assert isinstance(result, ferry.Tensor if is_homeless else tensor_type(framework))
        assert result.__dlpack_device__()[0] == (1 if target == "cpu" else 2)
        np.testing.assert_array_equal(as_numpy(result), values, strict=True)


@pytest.mark.parametrize(("source", "wanted"), list(itertools.permutations(FRAMEWORKS, 2)))
def test_from_any_framework_to_any_other(source, wanted, device):
    make(wanted, VALUES, device)
    x = make(source, VALUES, "cuda" if source == "cupy" else "cpu")
    result = ferry.to(x, device, dtype="float64", framework=wanted)
    assert isinstance(result, tensor_type(wanted))
    np.testing.assert_array_equal(as_numpy(result), VALUES.astype("f8"), strict=True)


@pytest.mark.parametrize("framework", ["numpy", "cupy", "jax"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e4m3fn], ids=str)
def test_the_floats_that_numpy_lacks(framework, dtype, device):
    make(framework, VALUES, device)
    x = random_bits(dtype, 3, 4).t()
    there = ferry.to(x, device, framework=framework)
    assert there.dtype == getattr(ml_dtypes, str(dtype)[6:])
    assert_same(ferry.to(there, "cpu", framework="torch"), x)


@pytest.mark.parametrize("dtype", [*DTYPES, torch.complex128], ids=str)
def test_every_dtype_keeps_its_bits(dtype, device):
    x = random_bits(dtype, 6, 10)
    tree = [x, x[::2], x[:, 2:6]]
    for framework in (None, "ferry"):
        there = ferry.to(tree, device, copy=True, framework=framework)
        for result, source in zip(ferry.to(there, "cpu", framework="torch"), tree, strict=True):
            assert_same(result, source)


def test_numpy_arrays_of_any_strides(device):
    record = np.zeros(30, dtype=[("flag", "u1"), ("value", "f4")])
    record["value"] = VALUES.ravel()
    tree = [VALUES[::-1, ::-2], VALUES.T, np.broadcast_to(VALUES[0], (3, 5)), record["value"]]
    for framework in ("numpy", "torch"):
        moved = ferry.to(tree, device, copy=True, framework=framework)
        for result, values in zip(moved, tree, strict=True):
            np.testing.assert_array_equal(as_numpy(result), values, strict=True)


def test_buffers(device):
    tree = [array.array("h", [1, -2]), bytearray(b"ab"), (ctypes.c_double * 2)(1, 2)]
    moved = ferry.to([*tree, memoryview(b"abcd")[::2]], device, copy=True)
    assert [t.dtype for t in moved] == ["int16", "uint8", "float64", "uint8"]
    assert [as_numpy(t).tolist() for t in moved] == [[1, -2], [97, 98], [1, 2], [97, 99]]
    assert ferry.copy(bytearray(2), ferry.to(b"xy", device, copy=True)) == b"xy"


class Foreign:
    """Knows only DLPack, as it was before version 1."""

    def __init__(self, tensor):
        self._tensor = tensor

    def __dlpack__(self, stream=None):
        return self._tensor.__dlpack__(stream=stream)

    def __dlpack_device__(self):
        return self._tensor.__dlpack_device__()


def test_an_unknown_dlpack_object(device):
    x = torch.randn(3, 4, device=device)
    result = ferry.to(Foreign(x.t()), "cpu", copy=True)
    assert repr(result) == "tensorferry.Tensor(shape=(4, 3), dtype='float32', device='cpu')"
    assert_same(torch.from_dlpack(result), x.t())
    ferry.copy(Foreign(x), np.ones((3, 4)))
    assert x.eq(1).all()


def test_our_tensor_lends_its_memory_and_the_loan_outlives_it():
    ours = ferry.to(VALUES, "cpu", framework="ferry")
    assert (ours.shape, ours.nbytes, ours.device) == ((6, 5), 120, "cpu")
    assert not hasattr(ours, "__cuda_array_interface__")
    loans = [np.asarray(ours), np.from_dlpack(ours), torch.from_dlpack(ours.__dlpack__()).numpy()]
    own = np.from_dlpack(ours, copy=True)
    ours.__dlpack__(max_version=(1, 0))  # dropped unused
    del ours
    gc.collect()
    loans[0] += 1
    assert all(np.array_equal(loan, VALUES + 1) for loan in loans)
    assert np.array_equal(own, VALUES)
    with pytest.raises(BufferError, match="only DLPack"):
        memoryview(ferry.to(VALUES, "cpu", dtype="bfloat16", framework="ferry"))


def test_our_tensor_on_a_gpu_has_the_cuda_array_interface(gpu):
    ours = ferry.to(VALUES, gpu)
    assert_same(torch.as_tensor(ours, device=gpu), torch.tensor(VALUES))
    np.testing.assert_array_equal(pytest.importorskip("cupy").asarray(ours).get(), VALUES)
    with pytest.raises(BufferError, match="not on the CPU"):
        memoryview(ours)


def test_new_jax_arrays_share_no_memory_with_constants(device):
    x = make("jax", VALUES, device)
    moved = ferry.to([np.array(5, "f4"), np.array(6, "f4")], x.device, framework="jax")
    zero = x.__array_namespace__().zeros((), "f4", device=x.device)
    assert [float(moved[0]), float(moved[1]), float(zero)] == [5, 6, 0]
    with pytest.raises(ferry.Error, match="immutable"):
        ferry.copy(x, VALUES)


@pytest.mark.parametrize(
    ("values", "words"),
    [
        (VALUES.astype(np.longdouble), "format"),
        (np.zeros(2, dtype="i4,f4"), "its dtype is"),
        (np.ma.masked_less(VALUES, 0.5), "masked"),
        (np.zeros(2, ml_dtypes.float4_e2m1fn), "float4_e2m1fn"),
        (np.zeros((1,) * 33), "rank of 33"),
    ],
)
def test_arrays_that_would_come_out_wrong_are_refused(values, words):
    with pytest.raises(ferry.Error, match=f'"odd".*{words}'):
        ferry.to({"fine": VALUES, "odd": values}, "cpu", copy=True)


def test_jax_keys_move_and_tracers_are_refused():
    jax = pytest.importorskip("jax")
    state = {"key": jax.random.key(7), "w": jax.numpy.ones(2)}
    moved = ferry.to(state, "cpu", dtype="float16")
    assert ferry.to(jax.random.key_data(moved["key"]), "cpu").tolist() == [0, 7]
    assert moved["w"].dtype == np.float16
    with pytest.raises(ferry.Error, match=r'"key".*key_data'):
        ferry.save(state, "m")
    with pytest.raises(ferry.Error, match="tracing"):
        jax.jit(lambda x: ferry.to(x, "cpu"))(state["w"])


def test_importing_the_package_imports_no_framework():
    run_python("""
        import sys
        ferry.to([bytearray(3)], "cpu", copy=True)
        assert not {"torch", "jax", "cupy"} & sys.modules.keys()
    """)
