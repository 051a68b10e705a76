"""Devices, dtypes, layouts and sizes, from the ways in which users give them."""

import contextlib
import math
import operator
import os
import sys
from collections.abc import Iterable
from typing import Any, NamedTuple, TypeAlias

from . import _native
from ._errors import InvalidError

Shape: TypeAlias = tuple[int, ...]
FilePath: TypeAlias = str | bytes | os.PathLike[Any]


class Layout(NamedTuple):
    """A layout by name, with the options that some of them take."""

    name: str
    axes: str | None = None
    groups: int = 0
    zero_point: int = 0
    bits: int = 0
    split_axis: int = 0
    pitch_alignment_bytes: int = 0
    pitch_alignment_pixels: int = 0
    pitch_bytes: int = 0
    input_size: int = 0
    hidden_size: int = 0


def loaded_class(module: str, name: str) -> Any:
    """A class for `isinstance`. Nothing matches it if the program has not imported the module."""
    return getattr(sys.modules.get(module), name, ())


def read_names(names: Iterable[str] | None, stored: list[str]) -> list[str]:
    """The distinct names that were asked for, which may be one string, or else all of `stored`."""
    if names is None:
        return stored
    return [names] if isinstance(names, str) else list(dict.fromkeys(names))


def read_layout(layout: object) -> Layout | None:
    if layout is None or isinstance(layout, Layout):
        return layout
    if isinstance(layout, str):
        return Layout(layout)
    raise InvalidError(f"a layout is a name or a tensorferry.Layout, not {layout!r}")


def read_device(device: Any) -> str:
    """Gives "cpu", "cuda:N", or "cuda" for the framework's current GPU. The device must exist."""
    if isinstance(device, int) and not isinstance(device, bool):
        name = f"cuda:{device}"
    elif hasattr(device, "platform"):  # JAX's
        is_gpu = device.platform == "gpu"
        name = f"cuda:{device.local_hardware_id}" if is_gpu else device.platform
    elif type(device).__module__.startswith("cupy"):
        name = f"cuda:{device.id}"
    else:
        name = str(device).replace("cpu:0", "cpu")
    return name if name == "cuda" else _native.device_name(name)


def gpu_index(device: str) -> int:
    return int(device.removeprefix("cuda:"))


def read_dtype(dtype: Any) -> str | None:
    if dtype is None:
        return None
    numpy = sys.modules.get("numpy")
    if numpy is not None and isinstance(dtype, type) and issubclass(dtype, numpy.generic):
        with contextlib.suppress(TypeError):  # an abstract one, such as numpy.floating
            dtype = numpy.dtype(dtype)  # whose name, unlike that of numpy.longlong, has its size
    if isinstance(dtype, type) and dtype.__module__ != "builtins":  # as JAX's are
        name = dtype.__name__.rstrip("_")
    else:
        name = str(dtype).removeprefix("torch.")
    return _native.dtype_name("float4_e2m1fn" if name == "float4_e2m1fn_x2" else name)


def read_float_dtype(dtype: object, whose: str) -> str | None:
    name = read_dtype(dtype)
    if name is not None and not _native.is_float(name):
        raise InvalidError(f"the dtype for {whose} must be a float, not {name}")
    return name


def read_numbers(numbers: Any, what: str) -> list[float]:
    """One number or several: also a tensor of any shape."""
    values = numbers.tolist() if hasattr(numbers, "tolist") else numbers
    if isinstance(values, list | tuple) and values:
        return [number for value in values for number in read_numbers(value, what)]
    if not isinstance(values, int | float):
        raise InvalidError(f"{what} is a number, or one for each channel, not {numbers!r}")
    return [float(values)]


def read_size(size: int | str, what: str) -> int:
    if isinstance(size, str):
        return _native.parse_size(size)
    count = int(size) if isinstance(size, float) and math.isfinite(size) else operator.index(size)
    if not 0 < count < 1 << 63:
        raise InvalidError(f'{what} is a positive size, such as 4096 or "5GB", not {size!r}')
    return count
