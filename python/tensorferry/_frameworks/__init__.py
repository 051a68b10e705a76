"""Finding a tensor's framework. None is imported unless the program uses it or asks for it."""

import functools
import importlib
import re
import sys
from typing import Any

from .. import _native
from .._errors import Error, InvalidError
from .._values import loaded_class
from .base import Ferry, Framework

_TENSOR_TYPES = {"torch": "Tensor", "numpy": "ndarray", "cupy": "ndarray", "jax": "Array"}

FERRY: Framework = Ferry()
loaded: dict[str, Framework] = {}  # the adapters that some call has needed


def _check_pytorch(version: str) -> None:
    if tuple(map(int, re.findall(r"\d+", version)[:2])) < (2, 4):
        raise Error(f"TensorFerry needs PyTorch 2.4 or later, and this is {version}")


@functools.cache
def named(name: str) -> Framework:
    if name == "ferry":
        return FERRY
    if name not in _TENSOR_TYPES:
        choices = ", ".join(_TENSOR_TYPES)
        raise InvalidError(f"there is no framework {name!r}: give {choices} or ferry")
    try:
        if name == "torch":
            _check_pytorch(importlib.import_module(name).__version__)
        adapter = importlib.import_module(f".{name}", __name__)
    except ImportError as error:
        raise Error(f"cannot import {name}: install it, or give another framework=") from error
    framework: Framework = adapter.FRAMEWORK
    loaded[name] = framework
    return framework


def in_use() -> list[Framework]:
    return [named(name) for name in ("torch", "cupy") if sys.modules.get(name) is not None]


def empty_caches() -> None:
    """The extension calls this when the library has run out of memory."""
    for framework in in_use():
        framework.empty_cache()


@functools.lru_cache(maxsize=256)
def of_type(kind: type) -> Framework | None:
    """None if the type is not a tensor's. Bytes and NumPy's scalars count as plain values."""
    for name, tensor_type in _TENSOR_TYPES.items():
        if issubclass(kind, loaded_class(name, tensor_type)):
            return named(name)
    if issubclass(kind, loaded_class("jax.core", "Tracer")):
        return named("jax")
    if issubclass(kind, (bytes, loaded_class("numpy", "generic"))):
        return None
    protocols = ("__dlpack__", "__dlpack_c_exchange_api__")
    is_tensor = _native.exports_buffers(kind) or any(hasattr(kind, name) for name in protocols)
    return FERRY if is_tensor else None


def of(leaf: Any) -> Framework | None:
    kind: type = type(leaf)
    return of_type(kind)


def of_tensor_type(kind: type) -> Framework:
    """The framework of a leaf that was already read as a tensor, which may be `bytes`."""
    return of_type(kind) or FERRY


@functools.lru_cache(maxsize=256)
def has_own_to(kind: type) -> bool:
    """Whether a leaf of this type is no tensor, but moves tensors with a method, as modules do."""
    is_symbolic = issubclass(kind, loaded_class("torch.fx", "Proxy"))
    return is_symbolic or (callable(getattr(kind, "to", None)) and of_type(kind) is None)


def is_module(tree: object) -> bool:
    return isinstance(tree, loaded_class("torch.nn", "Module"))
