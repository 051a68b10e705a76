"""Parking tensors in PyTorch's ordinary memory, which come back at other addresses."""

import ctypes
import functools
from typing import Any

import torch  # type: ignore[import-not-found, unused-ignore]

from ... import _native
from ..._errors import InvalidError, OutOfMemoryError, UnsupportedError, about
from . import gpus, kept, region
from .search import Found
from .storages import Buffer, Slot, buffer_of, find_swap, owner_of

_CPU = torch.device("cpu")


def _buffer_to_park(found: Found, slot: Slot, in_regions: set[int]) -> Buffer:
    storage = found.storage
    if owner_of(storage) is not None:
        raise InvalidError(f"{about(found.name)} is parked already")
    try:
        buffer = buffer_of(storage, found.dtype)
    except RuntimeError as error:
        raise UnsupportedError(f"{about(found.name)} has no memory to park: {error}") from None
    is_on_host = slot.device == _CPU
    if not storage.resizable() or (is_on_host and storage.is_shared()):
        reason = (
            "shares its memory with another library, a file or a process, so PyTorch cannot free "
            "it: clone it first"
        )
    elif is_on_host and torch.cuda.is_initialized() and found.tensors[0].is_pinned():
        reason = "is pinned, and would come back pageable"
    elif buffer[0] in in_regions:
        reason = "lives in a region: park the region"
    else:
        return buffer
    raise UnsupportedError(f"{about(found.name)} {reason}")


class ParkedTensors:
    """Some storages, and while they are parked, their bytes."""

    def __init__(self, found: list[Found]) -> None:
        find_swap()
        self._slots = [Slot(each.storage) for each in found]
        self._devices = {slot.device for slot in self._slots}
        self._count = sum(not each.is_discarded for each in found)  # those come first
        self._keeps = False
        self._parking: _native.Parking | None = None
        self.stats: dict[str, int] = {}

    def park(self, found: list[Found], keeps: bool, owner: object) -> None:
        """Each storage then refers to `owner`, so that the bytes last as long as any of them."""
        in_regions = region.blocks_in_use()
        buffers = [
            _buffer_to_park(*pair, in_regions) for pair in zip(found, self._slots, strict=True)
        ]
        stream = gpus.settle(self._devices)
        self._keeps, self._parking = keeps, kept.take([each.storage for each in found])
        self._parking.park(buffers[: self._count], keeps, stream)
        self.stats = self._parking.stats()
        try:
            for slot, each in zip(self._slots, found, strict=True):
                message = f"{about(each.name)} is parked: call resume() on its handle first"
                slot.take_memory(owner, message)
        except BaseException:
            for slot in self._slots:
                slot.undo()
            raise
        for slot in self._slots:
            slot.taken = None
        self._release_freed_memory()

    @property
    def is_parked(self) -> bool:
        return self._parking is not None

    def resume(self) -> None:
        if self._parking is None:
            return
        stream = gpus.settle(self._devices)
        fresh: dict[int, Any] = {}
        try:
            provide = functools.partial(self._allocate, fresh)
            self._parking.resume(self._count, provide, stream)
            self._allocate(fresh, self._count, len(self._slots))
            self._zero([storage for at, storage in fresh.items() if at >= self._count])
        except BaseException:
            fresh.clear()
            self._release_freed_memory()
            raise
        for at, storage in fresh.items():
            self._slots[at].put_memory(storage)
        if self._keeps:
            storages = (slot.storage() for slot in self._slots)
            kept.keep(self._parking, [storage for storage in storages if storage is not None])
        self._parking, self._slots = None, []

    def _release_freed_memory(self) -> None:
        if self._devices - {_CPU}:
            torch.cuda.empty_cache()
        else:
            ctypes.CDLL(None).malloc_trim(0)  # malloc would keep what it had cut from its heap

    def _allocate(self, fresh: dict[int, Any], first: int, end: int) -> list[int]:
        """Gives the address of new memory for each of these slots, or 0 if it needs none."""
        for at in range(first, end):
            slot = self._slots[at]
            if at in fresh or not slot.is_empty or slot.storage() is None:
                continue
            try:
                fresh[at] = torch.UntypedStorage(slot.nbytes, device=slot.device)
            except RuntimeError as error:
                if slot.device != _CPU and not isinstance(error, torch.OutOfMemoryError):
                    raise
                raise OutOfMemoryError(f"the tensors are still parked: {error}") from None
        return [fresh[at].data_ptr() if at in fresh else 0 for at in range(first, end)]

    @staticmethod
    def _zero(storages: list[Any]) -> None:
        for storage in storages:
            storage.fill_(0)
        for device in {storage.device for storage in storages if storage.is_cuda}:
            torch.cuda.current_stream(device).synchronize()
