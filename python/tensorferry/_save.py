"""`save` and `save_async`."""

import os
import re
import sys
from collections.abc import Mapping
from typing import Any, NamedTuple

from . import _frameworks, _native, _views
from ._ticket import Ticket, hold_up_exit
from ._values import FilePath, read_float_dtype, read_size


class _Arguments(NamedTuple):
    tensors: _native.Views
    path: bytes
    metadata: tuple[tuple[str, str], ...]
    max_shard_bytes: int
    float_dtype: str | None


def _redundant_names(module: Any, state: Mapping[str, Any]) -> set[str]:
    """The names that transformers does not store, since it ties them again on loading."""
    patterns = [
        re.compile(f"{re.escape(prefix)}[.]{key}" if prefix else key)
        for prefix, part in module.named_modules()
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


def _tensors_to_store(tensors: Any) -> dict[str, Any]:
    if not _frameworks.is_module(tensors):
        return _views.named_tensors(tensors)
    state = _views.named_tensors(tensors.state_dict())
    for name in _redundant_names(tensors, state):
        del state[name]
    return state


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
    named = _tensors_to_store(tensors)
    metadata = _with_format(named, metadata)
    return _Arguments(
        _views.read(list(named.values()), list(named)),
        os.fsencode(path),
        tuple((metadata or {}).items()),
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


def save_one_file(tensors: Any, path: FilePath, metadata: Mapping[str, str] | None) -> None:
    named = _views.named_tensors(tensors)
    views = _views.read(list(named.values()), list(named))
    _native.save(views, os.fsencode(path), tuple((metadata or {}).items()), 0, None, True, True)
