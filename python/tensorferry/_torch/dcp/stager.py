"""The copy of a state dict that `async_save` writes while training goes on."""

import copy
import ctypes
import gc
import time
import weakref
from collections.abc import Iterator
from typing import Any

import torch  # type: ignore[import-not-found, unused-ignore]
from torch.distributed._shard.sharded_tensor import (  # type: ignore[import-not-found, unused-ignore]
    ShardedTensor,
)
from torch.distributed.checkpoint.staging import (  # type: ignore[import-not-found, unused-ignore]
    AsyncStager,
)

from ... import _native, _views
from ..._tree import Tree
from ..storage import wrapped_tensors

_PATIENCE_SECONDS = 0.05


class _Snapshot:
    """Host copies of plain tensors. It is in `_snapshots` until its memory is back in the pool."""

    def __init__(self, tensors: list[Any], names: list[str]) -> None:
        self._owner, self.addresses = _native.snapshot(_views.read(tensors, names))
        self.is_written = False

    def share(self, originals: list[Any]) -> list[Any]:
        """Gives the copies as tensors, each of which keeps all of them alive."""
        keeper = _Keeper()
        _snapshots.add(self)
        weakref.finalize(keeper, self._release).atexit = False
        return [_copy_at(*pair, keeper) for pair in zip(originals, self.addresses, strict=True)]

    def _release(self) -> None:
        self._owner = None
        _snapshots.discard(self)


class _Keeper:
    pass


_snapshots: set[_Snapshot] = set()


def _copy_at(original: Any, address: int, keeper: _Keeper) -> Any:
    if original.numel() == 0:
        made = torch.empty(original.shape, dtype=original.dtype, device="cpu")
    else:
        memory: Any = (ctypes.c_char * original.nbytes).from_address(address)
        memory.keeper = keeper
        made = torch.frombuffer(memory, dtype=original.dtype).view(original.shape)
    if type(original) not in (torch.Tensor, torch.nn.Parameter):
        made = made.as_subclass(type(original))
    vars(made).update(vars(original))  # which may say what part of a larger tensor it is
    return made


def _addresses_of(tensors: list[Any]) -> set[int]:
    return {tensor.untyped_storage().data_ptr() for tensor in tensors if tensor.numel() > 0}


def are_staged(tensors: list[Any]) -> bool:
    """Whether all are in snapshots, and so wait for no stream."""
    return not _addresses_of(tensors).difference(*(s.addresses for s in _snapshots.copy()))


def note_written(tensors: list[Any]) -> None:
    addresses = _addresses_of(tensors)
    for snapshot in _snapshots.copy():
        snapshot.is_written |= not addresses.isdisjoint(snapshot.addresses)


def _await_written() -> None:
    """Lets the last save give back its memory, since pinning as much again would take seconds.

    Its thread holds the state dict for a moment after its future is done, and older versions of
    PyTorch leave that in a reference cycle.
    """
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while written := [snapshot for snapshot in _snapshots.copy() if snapshot.is_written]:
        time.sleep(0.001)
        if time.monotonic() > deadline:
            gc.collect()
            for snapshot in written:
                snapshot.is_written = False  # if it is still there, the program is keeping it


def _plain_parts(tensor: Any) -> Iterator[Any]:
    """The tensors that hold this rank's values of a DTensor or the like; or the tensor itself."""
    if isinstance(tensor, ShardedTensor):
        yield from (shard.tensor for shard in tensor.local_shards())
    else:
        yield from wrapped_tensors(tensor)


def _around_copies(tensor: Any, copies: dict[int, Any]) -> Any:
    if isinstance(tensor, ShardedTensor):
        shards = list(map(copy.copy, tensor.local_shards()))
        for shard in shards:
            shard.tensor = copies[id(shard.tensor)]
        made = torch.Tensor._make_wrapper_subclass(type(tensor), tensor.size(), dtype=tensor.dtype)
        vars(made).update(vars(tensor), _local_shards=shards, _sharded_tensor_id=None)
        return made
    if hasattr(tensor, "__tensor_flatten__"):
        names, context = tensor.__tensor_flatten__()
        parts = {name: _around_copies(getattr(tensor, name), copies) for name in names}
        return type(tensor).__tensor_unflatten__(parts, context, tensor.size(), tensor.stride())
    return copies.get(id(tensor), tensor)


class Stager(AsyncStager):  # type: ignore[misc, unused-ignore]
    """Copies a state dict to pinned memory at the speed of the link, for `async_save`.

    The memory goes back to the pool when the save ends, and the next save reuses it. So a stager
    holds nothing, and need not be kept or closed.
    """

    __module__ = "tensorferry.torch.dcp"
    _synchronize_after_execute = False

    def __init__(self) -> None:
        super().__init__()

    def stage(self, state_dict: dict[str, Any]) -> dict[str, Any]:
        """Gives a deep copy whose tensors are on the host. The originals may then change."""
        _await_written()
        tree = Tree(state_dict)
        leaves = zip(tree.names(), tree.leaves, strict=True)
        tensors = [(name, leaf) for name, leaf in leaves if isinstance(leaf, torch.Tensor)]
        named = {id(part): (name, part) for name, leaf in tensors for part in _plain_parts(leaf)}
        names, parts = [name for name, _ in named.values()], [part for _, part in named.values()]
        copies = dict(zip(named, _Snapshot(parts, names).share(parts), strict=True))
        return copy.deepcopy(state_dict, {id(t): _around_copies(t, copies) for _, t in tensors})

    def synchronize_staging(self) -> None:
        """`stage` has waited already."""

    def close(self) -> None:
        """There is nothing to free."""
