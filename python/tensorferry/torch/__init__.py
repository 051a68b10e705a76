"""safetensors.torch's functions, `from_pretrained`, `stream_layers` and the DDP hook.

Saves are atomic and durable.
"""

import importlib
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from .. import _drop_in, _load
from .._safe_open import safe_open
from .._ties import Ties
from .._values import FilePath

if TYPE_CHECKING:
    from .._ddp import CompressionState, compression_hook
    from .._torch.parking.region import Region, region
    from .._torch.pretrained import from_pretrained
    from .._torch.streaming import LayerStream, stream_layers

__all__ = [
    "CompressionState",
    "LayerStream",
    "Region",
    "compression_hook",
    "from_pretrained",
    "load",
    "load_file",
    "load_model",
    "region",
    "safe_open",
    "save",
    "save_file",
    "save_model",
    "storage_ptr",
    "storage_size",
    "stream_layers",
]


_NEEDING_TORCH = {
    "CompressionState": ".._ddp",
    "compression_hook": ".._ddp",
    "from_pretrained": ".._torch.pretrained",
    "LayerStream": ".._torch.streaming",
    "Region": ".._torch.parking.region",
    "region": ".._torch.parking.region",
    "stream_layers": ".._torch.streaming",
}


def __getattr__(name: str) -> Any:
    """The package must not import PyTorch unasked."""
    if name == "dcp":
        return importlib.import_module(".dcp", __package__)
    if name not in _NEEDING_TORCH:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(_NEEDING_TORCH[name], __package__), name)


def load(data: bytes) -> dict[str, Any]:
    """Gives copies of the tensors in the bytes of a file, on the CPU."""
    return _drop_in.load(data, "torch")


def load_file(filename: FilePath, device: Any = "cpu", *, backend: str = "mmap") -> dict[str, Any]:
    _drop_in.check_backend(backend)
    return _load.load(filename, device)


def save(tensors: Mapping[str, Any], metadata: Mapping[str, str] | None = None) -> bytes:
    """Gives the bytes that `save_file` would write."""
    return _drop_in.save(tensors, metadata)


def save_file(
    tensors: Mapping[str, Any], filename: FilePath, metadata: Mapping[str, str] | None = None
) -> None:
    """The tensors may share memory, and have any strides."""
    _drop_in.save_file(tensors, filename, metadata)


def load_model(
    model: Any,
    filename: FilePath,
    strict: bool = True,
    device: Any = "cpu",
    *,
    backend: str = "mmap",
) -> tuple[list[str], list[str]]:
    """`load_into` for a module. Gives the missing and the unexpected names."""
    _drop_in.check_backend(backend)
    return _load.load_into(model, filename, strict=strict, device=device)


def save_model(
    model: Any,
    filename: FilePath,
    metadata: Mapping[str, str] | None = None,
    force_contiguous: bool = True,
) -> None:
    """Leaves out each tensor that is another, or a part of another.

    The metadata maps each name that was left out to the one that holds its values.
    """
    from .._torch.state import record_versions

    state = model.state_dict()
    with _drop_in.as_safetensors_errors():
        left_out = Ties(state).holders(state)
    kept = {name: tensor for name, tensor in state.items() if name not in left_out}
    added = left_out | record_versions(model, state)
    _drop_in.save_file(kept, filename, {**added, **(metadata or {})} if added else metadata)


def storage_ptr(tensor: Any) -> int:
    """The address of the tensor's storage, which is 0 on the meta device."""
    return int(tensor.untyped_storage().data_ptr())


def storage_size(tensor: Any) -> int:
    """The size of the tensor's storage in bytes."""
    return int(tensor.untyped_storage().nbytes())
