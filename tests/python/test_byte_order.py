"""Big-endian tensors give their values, wherever they are taken."""

import ctypes

import ml_dtypes
import numpy as np
import pytest
import torch
from support import as_numpy

import tensorferry as ferry

PATH = "m.safetensors"
DTYPES = ["f2", "f4", "f8", "i2", "u4", "i8", "c8", "u1", ml_dtypes.bfloat16]


def big_endian(array):
    if array.dtype.isbuiltin != 2:
        return array.astype(array.dtype.newbyteorder(">"))
    return array.view("u2").byteswap().view(array.dtype.newbyteorder(">"))


def values(dtype):
    array = np.arange(1, 25).reshape(2, 3, 4).astype(dtype)
    return array * (1 + 2j) if array.dtype.kind == "c" else array


def test_bfloat16(device):
    source = big_endian(np.array([1, 2], ml_dtypes.bfloat16))
    assert source.tobytes() == b"\x3f\x80\x40\x00"
    assert ferry.to(source, device, framework="torch").tolist() == [1, 2]
    assert ferry.copy(torch.zeros(2, device=device), source).tolist() == [1, 2]


@pytest.mark.parametrize("dtype", DTYPES)
def test_saving_swaps(dtype):
    native = values(dtype)
    swapped = big_endian(native)
    parts = {
        "all": np.s_[...],
        "strided": np.s_[::-1, :, 1::2],
        "one": np.s_[0, 0, 0, ...],
        "none": np.s_[:0],
    }
    ferry.save({name: swapped[key] for name, key in parts.items()}, PATH)
    for name, loaded in ferry.load(PATH, framework="numpy").items():
        wanted = native[parts[name]]
        assert (loaded.dtype, loaded.shape) == (wanted.dtype, wanted.shape)
        assert loaded.tobytes() == wanted.tobytes()
    assert swapped.tobytes() == big_endian(native).tobytes()


@pytest.mark.parametrize("dtype", DTYPES)
def test_an_array_is_filled_in_its_own_order(dtype):
    native = values(dtype)
    ferry.save({"a": native}, PATH)
    copied, loaded = (big_endian(np.zeros_like(native)) for _ in range(2))
    ferry.copy_async(copied, native).result()
    ferry.load_into({"a": loaded}, PATH)
    assert copied.tobytes() == loaded.tobytes() == big_endian(native).tobytes()


def test_complex128(device):
    moved = ferry.to(big_endian(values("c16")), device, framework="torch")
    assert np.array_equal(as_numpy(moved), values("c16"))


def test_offloading_and_quantizing():
    native = values("f4")
    restored = ferry.offload({"a": big_endian(native)}).restore("cpu")
    assert np.array_equal(restored["a"], native)
    packed = [ferry.quantize(a, bits=4) for a in (native, big_endian(native))]
    assert np.array_equal(*packed)


def test_a_buffer_is_read_but_not_written():
    buffer = (ctypes.c_float.__ctype_be__ * 2)(1, 2)
    assert ferry.copy(torch.zeros(2), buffer).tolist() == [1, 2]
    with pytest.raises(ValueError, match="big-endian"):
        ferry.copy(buffer, torch.zeros(2))
    assert list(buffer) == [1, 2]
