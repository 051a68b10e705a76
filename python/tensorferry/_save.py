"""`save` and `save_async`."""

import os
import re
import sys
from collections.abc import Mapping
from typing import Any, NamedTuple, TypeAlias

from . import _frameworks, _native, _views
from ._ticket import Ticket, hold_up_exit
from ._values import FilePath, read_float_dtype, read_size

_Items: TypeAlias = tuple[tuple[str, str], ...]


class _Arguments(NamedTuple):
    tensors: _native.Views
    path: bytes
    metadata: _Items | None
    max_shard_bytes: int
    float_dtype: str | None


def _items(metadata: Mapping[str, str] | None) -> _Items | None:
    return None if metadata is None else tuple(metadata.items())


def _redundant_names(module: Any, state: Mapping[str, Any]) -> set[str]:
    """The names that transformers does not store, since it ties them again on loading."""
    patterns = [
        re.compile(f"{re.escape(prefix)}[.]{key}" if prefix else key)
        for prefix, part in module.named_modules()
        if getattr(part, "all_tied_weights_keys", True)  # empty if its config turns tying off
        for key in getattr(part, "_tied_weights_keys", None) or ()
    ]
    if not patterns:
        return set()
    ties: dict[int, list[str]] = {}
    for name, parameter in module.named_parameters(remove_duplicate=False):
        if name in state:
            ties.setdefault(id(parameter), []).append(name)
    redundant: set[str] = set()
    for names in ties.values():
        if len(names) > 1:
            declared = [name for name in sorted(names) if any(p.search(name) for p in patterns)]
            redundant.update(declared[: len(names) - 1])
    return redundant


def _contents_of(
    module: Any, metadata: Mapping[str, str] | None
) -> tuple[dict[str, Any], Mapping[str, str] | None]:
    """The tensors and the metadata to store for a module."""
    from ._torch.state import record_versions

    state = module.state_dict()
    named = _views.named_tensors(state)
    for name in _redundant_names(module, named):
        del named[name]
    versions = record_versions(module, state)
    return named, {**versions, **(metadata or {})} if versions else metadata


def _with_format(
    named: Mapping[str, Any], metadata: Mapping[str, str] | None
) -> Mapping[str, str] | None:
    """Some versions of transformers refuse a file that does not name its framework."""
    tensor_type = getattr(sys.modules.get("torch"), "Tensor", ())
    if any(isinstance(tensor, tensor_type) for tensor in named.values()):
        return {"format": "pt", **(metadata or {})}
    return metadata


def _read(
    tensors: Any,
    path: FilePath,
    metadata: Mapping[str, str] | None,
    max_shard_size: int | str | None,
    dtype: Any,
) -> _Arguments:
    if _frameworks.is_module(tensors):
        named, metadata = _contents_of(tensors, metadata)
    else:
        named = _views.named_tensors(tensors)
    metadata = _with_format(named, metadata)
    return _Arguments(
        _views.read(list(named.values()), list(named)),
        os.fsencode(path),
        _items(metadata),
        0 if max_shard_size is None else read_size(max_shard_size, "max_shard_size"),
        read_float_dtype(dtype, "a checkpoint"),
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
    _native.save(*_read(tensors, path, metadata, max_shard_size, dtype), durable, False)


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
    work = _native.save_async(
        *_read(tensors, path, metadata, max_shard_size, dtype), durable, False
    )
    hold_up_exit(work)
    return Ticket(work, f"the save to {os.fsdecode(path)}", lambda: None)


def save_one_file(
    named: Mapping[str, Any], path: FilePath, metadata: Mapping[str, str] | None
) -> None:
    views = _views.read(list(named.values()), list(named))
    _native.save(views, os.fsencode(path), _items(metadata), 0, None, True, True)


def save_to_bytes(named: Mapping[str, Any], metadata: Mapping[str, str] | None) -> bytes:
    return _native.serialize(_views.read(list(named.values()), list(named)), _items(metadata))
