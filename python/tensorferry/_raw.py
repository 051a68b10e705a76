"""safetensors' low-level calls, which take tensors by address and give them as bytes."""

import ctypes
import operator
from collections.abc import Mapping, Sequence
from typing import Any

from . import _drop_in, _native
from ._errors import InvalidError, NotStorableError, about
from ._values import FilePath


class TensorSpec:
    """A dense tensor in host memory. The caller keeps that memory alive while it is saved."""

    __module__ = "tensorferry"

    def __init__(self, *, dtype: str, shape: Sequence[int], data_ptr: int, data_len: int) -> None:
        sizes = [operator.index(size) for size in shape]
        if dtype == "float4_e2m1fn_x2" and sizes:  # which counts pairs
            dtype, sizes[-1] = "float4_e2m1fn", 2 * sizes[-1]
        self._tensor = _native.borrow(data_ptr, dtype, tuple(sizes))
        self._data_ptr = data_ptr
        if data_len != self._tensor.nbytes:
            wanted = self._tensor.nbytes
            raise InvalidError(
                f"data_len is {data_len}, but the dtype and shape make {wanted} bytes"
            )

    @property
    def dtype(self) -> str:
        return _native.stored_dtype_name(self._tensor.dtype)

    @property
    def shape(self) -> list[int]:
        return list(self._tensor.shape)

    @property
    def data_ptr(self) -> int:
        return self._data_ptr

    @property
    def data_len(self) -> int:
        return self._tensor.nbytes


def _as_tensors(specs: Mapping[str, TensorSpec]) -> dict[str, _native.Tensor]:
    for name, spec in specs.items():
        if not isinstance(spec, TensorSpec):
            raise NotStorableError(f"{about(name)} is a {type(spec).__name__}, not a TensorSpec")
    return {name: spec._tensor for name, spec in specs.items()}


def serialize(
    tensor_dict: Mapping[str, TensorSpec], metadata: Mapping[str, str] | None = None
) -> bytes:
    """The bytes of a safetensors file."""
    return _drop_in.save(_as_tensors(tensor_dict), metadata)


def serialize_file(
    tensor_dict: Mapping[str, TensorSpec],
    filename: FilePath,
    metadata: Mapping[str, str] | None = None,
) -> None:
    """Saves one safetensors file, atomically and durably."""
    _drop_in.save_file(_as_tensors(tensor_dict), filename, metadata)


def deserialize(bytes: bytes) -> list[tuple[str, dict[str, Any]]]:
    """For each tensor in the bytes of a file, its name, and its "shape", "dtype" and "data"."""
    checkpoint = _native.Checkpoint.from_bytes(bytes)
    items = []
    for name in checkpoint.names():
        source = checkpoint.views([name])
        dtype, shape = source.describe(0)
        data = bytearray(_native.count_bytes(dtype, shape))
        address = ctypes.addressof((ctypes.c_char * 0).from_buffer(data))
        transfer = _native.Transfer()
        transfer.add(_native.Views([_native.borrow(address, dtype, shape)]), source)
        transfer.run()
        stored = _native.stored_dtype_name(dtype)
        items.append((name, {"shape": list(shape), "dtype": stored, "data": data}))
    return items
