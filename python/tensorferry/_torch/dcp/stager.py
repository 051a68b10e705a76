"""The copy of a state dict that `async_save` writes while training goes on."""

import copy
import ctypes
import gc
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


class _Snapshot:
    """Host copies of plain tensors. Each copy keeps all of them alive."""

    def __init__(self, tensors: list[Any], names: list[str]) -> None:
        self._owner, self.addresses = _native.snapshot(_views.read(tensors, names))
        _snapshots.add(self)

    def copy_of(self, tensor: Any, address: int) -> Any:
        if tensor.numel() == 0:
            made = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
        else:
            memory: Any = (ctypes.c_char * tensor.nbytes).from_address(address)
            memory.snapshot = self
            made = torch.frombuffer(memory, dtype=tensor.dtype).view(tensor.shape)
        if type(tensor) not in (torch.Tensor, torch.nn.Parameter):
            made = made.as_subclass(type(tensor))
        vars(made).update(vars(tensor))  # which may say what part of a larger tensor it is
        return made


_snapshots: weakref.WeakSet[_Snapshot] = weakref.WeakSet()


def are_staged(tensors: list[Any]) -> bool:
    """Whether all are in snapshots, and so wait for no stream."""
    addresses = {address for snapshot in _snapshots for address in snapshot.addresses}
    return all(t.numel() == 0 or t.untyped_storage().data_ptr() in addresses for t in tensors)


def _plain_parts(tensor: Any) -> Iterator[Any]:
    """The tensors that hold this rank's values of a DTensor or the like; or the tensor itself."""
    if isinstance(tensor, ShardedTensor):
        yield from (shard.tensor for shard in tensor.local_shards())
    elif hasattr(tensor, "__tensor_flatten__"):
        for name in tensor.__tensor_flatten__()[0]:
            yield from _plain_parts(getattr(tensor, name))
    elif isinstance(tensor, torch.Tensor):
        yield tensor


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
        if _snapshots:  # PyTorch's planner leaves the last save's state dict in a reference cycle
            gc.collect()
        tree = Tree(state_dict)
        leaves = zip(tree.names(), tree.leaves, strict=True)
        tensors = [(name, leaf) for name, leaf in leaves if isinstance(leaf, torch.Tensor)]
        parts = {id(part): (name, part) for name, leaf in tensors for part in _plain_parts(leaf)}
        snapshot = _Snapshot([p for _, p in parts.values()], [name for name, _ in parts.values()])
        copies = {
            key: snapshot.copy_of(part, address)
            for (key, (_, part)), address in zip(parts.items(), snapshot.addresses, strict=True)
        }
        return copy.deepcopy(state_dict, {id(t): _around_copies(t, copies) for _, t in tensors})

    def synchronize_staging(self) -> None:
        """`stage` has waited already."""

    def close(self) -> None:
        """There is nothing to free."""
