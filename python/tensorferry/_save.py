"""`save` and `save_async`."""

import os
from collections.abc import Mapping
from typing import Any, TypeAlias

from . import _frameworks, _native, _views
from ._ticket import Ticket, hold_up_exit
from ._values import FilePath, loaded_class, read_float_dtype, read_size

_Items: TypeAlias = tuple[tuple[str, str], ...]


def _items(metadata: Mapping[str, str] | None) -> _Items | None:
    return None if metadata is None else tuple(metadata.items())


def _contents_of(
    module: Any, metadata: Mapping[str, str] | None
) -> tuple[dict[str, Any], Mapping[str, str] | None]:
    """The tensors and the metadata to store for a module."""
    from ._torch.state import record_versions, redundant_names

    state = module.state_dict()
    named = _views.named_tensors(state)
    for name in redundant_names(module, named):
        del named[name]
    versions = record_versions(module, state)
    return named, {**versions, **(metadata or {})} if versions else metadata


def _with_format(
    named: Mapping[str, Any], metadata: Mapping[str, str] | None
) -> Mapping[str, str] | None:
    """Some versions of transformers refuse a file that does not name its framework."""
    tensor_type = loaded_class("torch", "Tensor")
    if any(isinstance(tensor, tensor_type) for tensor in named.values()):
        return {"format": "pt", **(metadata or {})}
    return metadata


def _save(
    tensors: Any,
    path: FilePath,
    metadata: Mapping[str, str] | None,
    max_shard_size: int | str | None,
    durable: bool,
    dtype: Any,
    is_async: bool,
) -> _native.Ticket | None:
    if _frameworks.is_module(tensors):
        named, metadata = _contents_of(tensors, metadata)
    else:
        named = _views.named_tensors(tensors)
    metadata = _with_format(named, metadata)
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
