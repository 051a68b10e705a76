"""safetensors.torch's functions, the DDP hook `compression_hook`, and `stream_layers`.

Saves are atomic and durable, and `backend` is ignored.
"""

import importlib
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from ._load import load, load_into
from ._safe_open import safe_open
from ._save import save_one_file
from ._ties import Ties
from ._values import FilePath

if TYPE_CHECKING:
    from ._ddp import CompressionState, compression_hook
    from ._streaming import LayerStream, stream_layers

__all__ = [
    "CompressionState",
    "LayerStream",
    "compression_hook",
    "load_file",
    "load_model",
    "safe_open",
    "save_file",
    "save_model",
    "stream_layers",
]


_NEEDING_TORCH = {
    "CompressionState": "._ddp",
    "compression_hook": "._ddp",
    "LayerStream": "._streaming",
    "stream_layers": "._streaming",
}


def __getattr__(name: str) -> Any:
    """The package must not import PyTorch unasked."""
    if name not in _NEEDING_TORCH:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(_NEEDING_TORCH[name], __package__), name)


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
    from ._state import record_versions

    state = model.state_dict()
    left_out = Ties(state).holders(state)
    kept = {name: tensor for name, tensor in state.items() if name not in left_out}
    save_one_file(kept, filename, {**left_out, **record_versions(model, state), **(metadata or {})})
