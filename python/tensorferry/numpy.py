"""safetensors.numpy's functions. Saves are atomic and durable, and `backend` is ignored."""

from collections.abc import Mapping
from typing import Any

from ._load import load
from ._safe_open import safe_open
from ._save import save_one_file
from ._values import FilePath

__all__ = ["load_file", "safe_open", "save_file"]


def load_file(filename: FilePath, *, backend: str = "mmap") -> dict[str, Any]:
    return load(filename, framework="numpy")


def save_file(
    tensor_dict: Mapping[str, Any], filename: FilePath, metadata: Mapping[str, str] | None = None
) -> None:
    save_one_file(tensor_dict, filename, metadata)
