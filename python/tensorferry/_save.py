"""`save` and `save_async`."""

import os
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


def _read(
    tensors: Any,
    path: FilePath,
    metadata: Mapping[str, str] | None,
    max_shard_size: int | str | None = None,
    dtype: Any = None,
) -> _Arguments:
    named = _views.named_tensors(
        tensors.state_dict() if _frameworks.is_module(tensors) else tensors
    )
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
    _native.save(*_read(tensors, path, metadata), True, True)
