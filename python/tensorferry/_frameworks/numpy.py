"""NumPy, with the floats of ml_dtypes if that is installed."""

import contextlib
import contextvars
import functools
import importlib
from collections.abc import Sequence
from typing import Any

import numpy  # type: ignore[import-not-found, unused-ignore]

from .. import _native
from .._errors import UnsupportedError
from .._values import Shape, loaded_class
from .base import Form, Framework


@functools.cache
def numpy_dtype(name: str) -> Any:
    """CuPy and JAX use NumPy's dtypes too."""
    if name.startswith(("float4_", "float6_")):
        raise UnsupportedError(
            f"{name} packs several values into a byte, which this framework cannot hold: give "
            'framework="ferry"'
        )
    if not name.startswith(("bfloat", "float8")):
        return numpy.dtype(name)
    with contextlib.suppress(ImportError, AttributeError):
        return numpy.dtype(getattr(importlib.import_module("ml_dtypes"), name))
    raise UnsupportedError(f"NumPy has {name} only with ml_dtypes: install it, or give a dtype")


@functools.cache
def _c_api() -> object:
    core = "numpy.core" if numpy.__version__.startswith("1.") else "numpy._core"
    return importlib.import_module(f"{core}._multiarray_umath")._ARRAY_API


def byte_strides(form: Form) -> Shape | None:
    size = numpy_dtype(form.dtype).itemsize
    return form.strides and tuple(stride * size for stride in form.strides)


def _bits_of(array: Any) -> Any:
    """A view as unsigned integers, in the same byte order."""
    return array.view(f"{array.dtype.byteorder}u{array.dtype.itemsize}")


def _assign(dst: Any, src: Any) -> None:
    """Copies between byte orders, which ml_dtypes' own casts may ignore."""
    is_custom = dst.dtype.isbuiltin == 2
    numpy.copyto(*((_bits_of(dst), _bits_of(src)) if is_custom else (dst, src)))


def as_integers(array: Any) -> Any:
    """NumPy exports none of ml_dtypes' types, so those go as integers with a name."""
    dtype = array.dtype
    return (_bits_of(array), dtype.name) if dtype.isbuiltin == 2 else array


def _as_strided(vector: Any, shape: Shape, strides: Shape, offset: int) -> Any:
    size = vector.itemsize
    steps = [stride * size for stride in strides]
    return numpy.ndarray(shape, vector.dtype, _bits_of(vector), offset * size, steps)


def _in_native_order(array: Any) -> Any:
    if array.dtype.byteorder != ">" or not array.flags.writeable:
        return array
    native = numpy.empty(array.shape, array.dtype.newbyteorder("="))
    _assign(native, array)  # some calls add to what is there
    return native


class NumPy(Framework):
    as_strided = staticmethod(_as_strided)

    def expose(self, tensors: list[Any], is_async: bool) -> list[Any]:
        return list(map(as_integers, tensors))

    def why_opaque(self, kind: type) -> str | None:
        is_masked = issubclass(kind, loaded_class("numpy.ma", "MaskedArray"))
        return "it is a masked array: give its data and its mask" if is_masked else None

    def why_unreadable(self, tensor: Any) -> str | None:
        return (
            f"its dtype is {tensor.dtype}, not a number or a bool"
            if tensor.dtype.kind in "mMOSTUV"
            else None
        )

    def stand_ins(self, tensors: list[Any]) -> list[Any]:
        if self.why_opaque(type(tensors[0])):
            return tensors
        return list(map(_in_native_order, tensors))

    def assign(self, tensor: Any, stand_in: Any) -> None:
        _assign(tensor, stand_in)

    def non_numeric(self, tensors: list[Any]) -> Sequence[int]:
        return [index for index, array in enumerate(tensors) if array.dtype.kind in "mMOSTU"]

    def can_hold(self, device: str) -> bool:
        return device == "cpu"

    def allocate(self, form: Form, count: int, is_pooled: bool) -> list[Any]:
        dtype = numpy_dtype(form.dtype)
        create = functools.partial(numpy.ndarray, form.shape, dtype, strides=byte_strides(form))
        if not is_pooled:
            return [create()]
        return [contextvars.copy_context().run(_native.pooled_array, _c_api(), form.nbytes, create)]


FRAMEWORK = NumPy()
