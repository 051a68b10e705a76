"""safetensors.torch's functions, and `compression_hook` with its `CompressionState`.

Saves are atomic and durable, and `backend` is ignored.
"""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from ._load import find_ties, load, load_into
from ._safe_open import safe_open
from ._save import save_one_file
from ._values import FilePath

if TYPE_CHECKING:
    from ._ddp import CompressionState, compression_hook

__all__ = [
    "CompressionState",
    "compression_hook",
    "load_file",
    "load_model",
    "safe_open",
    "save_file",
    "save_model",
]


def __getattr__(name: str) -> Any:
    """These two import PyTorch, which the package must not do unasked."""
    if name not in ("CompressionState", "compression_hook"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from . import _ddp

    return getattr(_ddp, name)


def load_file(filename: FilePath, device: Any = "cpu", *, backend: str = "mmap") -> dict[str, Any]:
    return load(filename, device)


def save_file(
    tensors: Mapping[str, Any], filename: FilePath, metadata: Mapping[str, str] | None = None
) -> None:
    """The tensors may share memory, and have any strides."""
    save_one_file(tensors, filename, metadata)


def load_model(
    model: Any,
    filename: FilePath,
    strict: bool = True,
    device: Any = "cpu",
    *,
    backend: str = "mmap",
) -> tuple[list[str], list[str]]:
    """Gives the missing and the unexpected names. Only meta tensors are created on `device`."""
    return load_into(model, filename, strict=strict, device=device)


def save_model(
    model: Any,
    filename: FilePath,
    metadata: Mapping[str, str] | None = None,
    force_contiguous: bool = True,
) -> None:
    """Saves tied tensors once. The metadata maps each name that was left out to the one kept."""
    state = model.state_dict()
    left_out = {name: min(tied) for tied in find_ties(state) for name in sorted(tied)[1:]}
    kept = {name: tensor for name, tensor in state.items() if name not in left_out}
    save_one_file(kept, filename, {**left_out, **(metadata or {})})
