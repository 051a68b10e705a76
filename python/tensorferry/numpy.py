"""safetensors.numpy's functions. Saves are atomic and durable."""

from collections.abc import Mapping
from typing import Any

from . import _drop_in, _load
from ._safe_open import safe_open
from ._values import FilePath

__all__ = ["load", "load_file", "safe_open", "save", "save_file"]


def load(data: bytes) -> dict[str, Any]:
    """Gives copies of the arrays in the bytes of a file."""
    return _drop_in.load(data, "numpy")


def load_file(filename: FilePath, *, backend: str = "mmap") -> dict[str, Any]:
    _drop_in.check_backend(backend)
    return _load.load(filename, framework="numpy")


def save(tensor_dict: Mapping[str, Any], metadata: Mapping[str, str] | None = None) -> bytes:
    """Gives the bytes that `save_file` would write."""
    return _drop_in.save(tensor_dict, metadata)


def save_file(
    tensor_dict: Mapping[str, Any], filename: FilePath, metadata: Mapping[str, str] | None = None
) -> None:
    _drop_in.save_file(tensor_dict, filename, metadata)
