"""`save` and `save_async`."""

import os
from collections.abc import Mapping
from typing import Any, TypeAlias

from . import _frameworks, _native, _views
from ._errors import UnsupportedError, about
from ._stored_tree import take_apart
from ._ticket import Ticket, hold_up_exit
from ._values import FilePath, loaded_class, read_float_dtype, read_size

_Items: TypeAlias = tuple[tuple[str, str], ...]


def _items(metadata: Mapping[str, str] | None) -> _Items | None:
    return None if metadata is None else tuple(metadata.items())


def _contents_of(
    module: Any, metadata: Mapping[str, str] | None
) -> tuple[dict[str, Any], Mapping[str, str] | None]:
    """The tree and the metadata to store for a module."""
    from ._torch.state import record_versions, redundant_names

    state = module.state_dict()
    redundant = redundant_names(module, state)
    versions = record_versions(module, state)
    kept = {name: value for name, value in state.items() if name not in redundant}
    return kept, {**versions, **(metadata or {})} if versions else metadata


def _with_format(
    named: Mapping[str, Any], metadata: Mapping[str, str] | None
) -> Mapping[str, str] | None:
    """Some versions of transformers refuse a file that does not name its framework."""
    tensor_type = loaded_class("torch", "Tensor")
    if any(isinstance(tensor, tensor_type) for tensor in named.values()):
        return {"format": "pt", **(metadata or {})}
    return metadata


def _refuse_distributed(named: Mapping[str, Any]) -> None:
    if "DTensor" in {kind.__name__ for kind in set(map(type, named.values()))}:
        name = next(name for name, tensor in named.items() if type(tensor).__name__ == "DTensor")
        raise UnsupportedError(
            f"{about(name)} is a DTensor, which the ranks save together: use tensorferry.torch.dcp"
        )


def _save(
    tensors: Any,
    path: FilePath,
    metadata: Mapping[str, str] | None,
    max_shard_size: int | str | None,
    durable: bool,
    dtype: Any,
    is_async: bool,
) -> _native.Ticket | None:
    if not isinstance(path, str | bytes | os.PathLike):
        raise UnsupportedError(
            f"the second argument must be a path, not of type {type(path).__name__}: call "
            "save(tensors, path), or tensorferry.torch.save(tensors) to get bytes"
        )
    if _frameworks.is_module(tensors):
        tensors, metadata = _contents_of(tensors, metadata)
    named, structure = take_apart(tensors)
    _refuse_distributed(named)
    metadata = _with_format(named, {**(metadata or {}), **structure} if structure else metadata)
    return _native.save(
        _views.read_named(named),
        os.fsencode(path),
        _items(metadata),
        0 if max_shard_size is None else read_size(max_shard_size, "max_shard_size"),
        read_float_dtype(dtype, "a checkpoint"),
        durable,
        False,
        is_async,
    )


def save(
    tensors: Any,
    path: FilePath,
    *,
    metadata: Mapping[str, str] | None = None,
    max_shard_size: int | str | None = None,
    durable: bool = True,
    dtype: Any = None,
) -> None:
    """Saves a tree or a module as safetensors. Nested keys join by dots; `dtype` applies to floats.

    Besides tensors, the leaves may be None, numbers, strings and bytes. `load` with `tree=True`
    gives them back in their containers.

    Whatever happens, `path` holds the old checkpoint or the new one. It is a model folder if it is
    one already, has no extension, or comes with `max_shard_size`. Without `durable` the call does
    not wait for the disk: a kill is still safe, but a power cut is not.

    PyTorch tensors get the metadata `format="pt"` unless `metadata` has another format. The tied
    weights of a transformers model are stored once; a dict keeps every name.
    """
    _save(tensors, path, metadata, max_shard_size, durable, dtype, is_async=False)


def save_async(
    tensors: Any,
    path: FilePath,
    *,
    metadata: Mapping[str, str] | None = None,
    max_shard_size: int | str | None = None,
    durable: bool = True,
    dtype: Any = None,
) -> Ticket[None]:
    """Takes a snapshot in host memory, and saves that in the background.

    The tensors may change as soon as this returns. The process waits for the save before it exits.
    """
    work = _save(tensors, path, metadata, max_shard_size, durable, dtype, is_async=True)
    assert work is not None
    hold_up_exit(work)
    return Ticket(work, f"the save to {os.fsdecode(path)}", lambda: None)


def save_one_file(
    named: Mapping[str, Any], path: FilePath, metadata: Mapping[str, str] | None
) -> None:
    views = _views.read_named(named)
    _native.save(views, os.fsencode(path), _items(metadata), 0, None, True, True, False)


def save_to_bytes(named: Mapping[str, Any], metadata: Mapping[str, str] | None) -> bytes:
    return _native.serialize(_views.read_named(named), _items(metadata))
