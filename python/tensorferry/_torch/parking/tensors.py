"""Parking tensors in PyTorch's ordinary memory, which come back at other addresses."""

import functools
from typing import Any, NamedTuple

import torch  # type: ignore[import-not-found, unused-ignore]

from ... import _native
from ..._errors import InvalidError, OutOfMemoryError, UnsupportedError, about
from . import gpus, kept, region
from .search import Found
from .storages import Buffer, Slot, buffer_of, find_swap, owner_of

WORKSPACE_BYTES = 0  # the library's default


class _Entry(NamedTuple):
    slot: Slot
    device: Any
    nbytes: int


def _buffer_to_park(found: Found, in_regions: set[int]) -> Buffer:
    storage, who = found.storage, about(found.name)
    if owner_of(storage) is not None:
        raise InvalidError(f"{who} is parked already")
    try:
        buffer = buffer_of(storage, found.dtype)
    except RuntimeError as error:
        raise UnsupportedError(f"{who} has no memory of its own to park: {error}") from None
    is_on_host = storage.device.type == "cpu"
    if not storage.resizable() or (is_on_host and storage.is_shared()):
        raise UnsupportedError(
            f"{who} shares its memory with another library, a file or a process, so PyTorch "
            "cannot free it: clone it first"
        )
    if is_on_host and torch.cuda.is_initialized() and found.tensors[0].is_pinned():
        raise UnsupportedError(f"{who} is pinned, and would come back pageable")
    if storage.data_ptr() in in_regions:
        raise UnsupportedError(f"{who} lives in a region: park the region")
    return buffer


def _release_freed_memory(entries: list[_Entry]) -> None:
    if any(entry.device.type == "cuda" for entry in entries):
        torch.cuda.empty_cache()


class ParkedTensors:
    """Some storages, and while they are parked, their bytes."""

    def __init__(self, found: list[Found]) -> None:
        find_swap()
        self._entries = [
            _Entry(Slot(x.storage), x.storage.device, x.storage.nbytes()) for x in found
        ]
        self._count = sum(not each.is_discarded for each in found)  # those come first
        self._keeps = False
        self._parking: _native.Parking | None = None
        self.stats: dict[str, int] = {}

    def park(self, found: list[Found], keeps: bool, owner: object) -> None:
        """Each storage then refers to `owner`, so that the bytes last as long as any of them."""
        in_regions = region.blocks_in_use()
        buffers = [_buffer_to_park(each, in_regions) for each in found]
        stream = gpus.settle(entry.device for entry in self._entries)
        self._keeps, self._parking = keeps, kept.take([each.storage for each in found])
        self._parking.park(buffers[: self._count], keeps, stream, WORKSPACE_BYTES)
        self.stats = self._parking.stats()
        try:
            for entry, each in zip(self._entries, found, strict=True):
                message = f"{about(each.name)} is parked: call resume() on its handle first"
                entry.slot.take_memory(owner, message)
        except BaseException:
            for entry in self._entries:
                entry.slot.undo()
            raise
        for entry in self._entries:
            entry.slot.taken = None
        _release_freed_memory(self._entries)

    @property
    def is_parked(self) -> bool:
        return self._parking is not None

    def resume(self) -> None:
        if self._parking is None:
            return
        stream = gpus.settle(entry.device for entry in self._entries)
        fresh: dict[int, Any] = {}
        try:
            provide = functools.partial(self._allocate, fresh)
            self._parking.resume(self._count, provide, stream, WORKSPACE_BYTES)
            self._allocate(fresh, self._count, len(self._entries))
            self._zero([storage for at, storage in fresh.items() if at >= self._count])
        except BaseException:
            fresh.clear()
            _release_freed_memory(self._entries)
            raise
        for at, storage in fresh.items():
            self._entries[at].slot.put_memory(storage)
        if self._keeps:
            storages = (entry.slot.storage() for entry in self._entries)
            kept.keep(self._parking, [storage for storage in storages if storage is not None])
        self._parking, self._entries = None, []

    def _allocate(self, fresh: dict[int, Any], first: int, end: int) -> list[int]:
        """Gives the address of new memory for each of these entries, or 0 if it needs none."""
        for at in range(first, end):
            slot, device, nbytes = self._entries[at]
            if at in fresh or not slot.is_empty or slot.storage() is None:
                continue
            try:
                fresh[at] = torch.UntypedStorage(nbytes, device=device)
            except RuntimeError as error:
                if device.type == "cuda" and not isinstance(error, torch.OutOfMemoryError):
                    raise
                raise OutOfMemoryError(f"the tensors are still parked: {error}") from None
        return [fresh[at].data_ptr() if at in fresh else 0 for at in range(first, end)]

    @staticmethod
    def _zero(storages: list[Any]) -> None:
        for storage in storages:
            storage.fill_(0)
        for device in {storage.device for storage in storages if storage.is_cuda}:
            torch.cuda.current_stream(device).synchronize()
