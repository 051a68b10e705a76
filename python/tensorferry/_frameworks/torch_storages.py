"""Reusing the storages of PyTorch's large host results once the program has dropped them.

New pages take longer to fault in than a download takes to fill them. The library's pool avoids
that, but PyTorch cannot resize a storage that it did not allocate. So these storages are PyTorch's
own, and this module keeps a reference to each, which tells it when all the others have gone.
"""

import operator
import os
import sys
import sysconfig
from typing import Any

import torch  # type: ignore[import-not-found, unused-ignore]

from .. import _native
from .._values import Shape

# This bounds the time of a search. With no GIL, reference counts cannot show that a storage is idle.
_MOST_KEPT = 0 if sysconfig.get_config_var("Py_GIL_DISABLED") else 512
_IDLE_ALLOWANCE = 1 << 30  # the same as the pool's
_use_count = torch._C._storage_Use_Count
_COUNTERS = (sys.getrefcount, _use_count)


class _Entry:
    def __init__(self, nbytes: int) -> None:
        self.nbytes = nbytes
        self._storage = torch.UntypedStorage(nbytes, device="cpu")
        self._address = self._storage.data_ptr()
        self._handle = self._storage._cdata
        self._counts_when_idle = self._reference()[1]

    def _reference(self) -> tuple[Any, list[int]]:
        """A new reference to the storage, and then Python's and PyTorch's reference counts.

        Both are read in one call, so that no other thread can run between the two.
        """
        storage = self._storage
        return storage, list(map(operator.call, _COUNTERS, (storage, self._handle)))

    def claim(self) -> Any:
        """The storage if it is idle, or None. Racing threads see each other's references."""
        # This is the usual case, and is quick to tell.
        if _use_count(self._handle) > self._counts_when_idle[1]:
            return None
        storage, counts = self._reference()
        return storage if counts == self._counts_when_idle else None

    def is_as_allocated(self, storage: Any) -> bool:
        """`resize_`, `share_memory_` and `numpy` change a storage for good."""
        if not storage.resizable() or storage.nbytes() != self.nbytes or vars(storage):
            return False
        return bool(storage.data_ptr() == self._address and not storage.is_shared())


class StorageCache:
    """The cache has no lock, so a signal handler or a forked child may use it at any time."""

    def __init__(self) -> None:
        self._entries: dict[_Entry, None] = {}  # oldest first
        self._most_used = 0

    def take(self, nbytes: int, count: int) -> list[Any]:
        """Gives `count` storages that nobody else has."""
        storages = self._reuse(nbytes, count)
        if lacking := count - len(storages):
            room = self._make_room(nbytes * lacking, lacking)
            storages += [self._allocate(nbytes, (at + 1) * nbytes <= room) for at in range(lacking)]
        return storages

    def count_bytes(self) -> tuple[int, int]:
        """The bytes that are in use, and those that are idle."""
        used, idle = self._split()
        return _total(used), _total(idle)

    def trim(self) -> None:
        """Frees the idle storages."""
        used, idle = self._split()
        self._most_used = _total(used)
        for entry in idle:
            self._entries.pop(entry, None)

    def clear(self) -> None:
        """Frees the idle storages, and leaves the others to PyTorch."""
        self._entries.clear()
        self._most_used = 0

    def _reuse(self, nbytes: int, count: int) -> list[Any]:
        storages: list[Any] = []
        for entry in [entry for entry in list(self._entries) if entry.nbytes == nbytes]:
            if (storage := entry.claim()) is None:
                continue
            self._entries.pop(entry, None)
            if entry.is_as_allocated(storage):
                self._entries[entry] = None
                storages.append(storage)
                if len(storages) == count:
                    break
        return storages

    def _allocate(self, nbytes: int, is_kept: bool) -> Any:
        entry = _Entry(nbytes)
        storage = entry.claim()
        _native.Views(
            [torch.to_dlpack(as_tensor(storage, torch.uint8, (nbytes,), (1,)))]
        ).prefault()
        if is_kept and len(self._entries) < _MOST_KEPT:
            self._entries[entry] = None
        return storage

    def _split(self) -> tuple[list[_Entry], list[_Entry]]:
        """The entries that are in use, and those that are idle."""
        used: list[_Entry] = []
        idle: list[_Entry] = []
        for entry in list(self._entries):
            (used if entry.claim() is None else idle).append(entry)
        return used, idle

    def _make_room(self, nbytes: int, count: int) -> int:
        """Frees idle storages by the pool's rules, and gives the bytes left under its cap."""
        pool = _native.stats()
        used, idle = self._split()
        used_bytes, idle_bytes = _total(used), _total(idle)
        room = pool["pool_cap_bytes"] - pool["pool_used_bytes"] - pool["pool_cached_bytes"]
        room -= used_bytes
        self._most_used = max(self._most_used, used_bytes + nbytes)
        allowed = min(max(2 * self._most_used, _IDLE_ALLOWANCE), room - nbytes)
        for entry in idle:
            if idle_bytes <= allowed and len(self._entries) + count <= _MOST_KEPT:
                break
            self._entries.pop(entry, None)
            idle_bytes -= entry.nbytes
        for entry in used[: max(len(self._entries) + count - _MOST_KEPT, 0)]:
            self._entries.pop(entry, None)
        return room - idle_bytes


def _total(entries: list[_Entry]) -> int:
    return sum(entry.nbytes for entry in entries)


def as_tensor(storage: Any, dtype: Any, shape: Shape, strides: Shape) -> Any:
    """`.data` has a new version counter, which has not counted `set_`."""
    return torch.empty(0, dtype=dtype, device="cpu").set_(storage, 0, shape, strides).data


CACHE = StorageCache()
# A child would otherwise keep pages that it has no use for, once its parent has written them anew.
os.register_at_fork(before=CACHE.trim, after_in_child=CACHE.clear)
