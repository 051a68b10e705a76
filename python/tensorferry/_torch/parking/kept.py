"""The host memory that `keep=True` holds between a resume and the next park."""

import weakref
from typing import Any

from ... import _native

_ATTRIBUTE = "_tensorferry_kept"


class _Kept:
    """The storages that were resumed refer to this, so it goes when the last of them does."""

    def __init__(self, parking: _native.Parking) -> None:
        self.parkings = [parking]  # empty once taken; popping is atomic, so only one thread gets it


_everywhere: weakref.WeakSet[_Kept] = weakref.WeakSet()


def keep(parking: _native.Parking, storages: list[Any]) -> None:
    kept = _Kept(parking)
    _everywhere.add(kept)
    for storage in storages:
        vars(storage)[_ATTRIBUTE] = kept


def take(storages: list[Any]) -> _native.Parking:
    """The parking that was kept for most of these storages' bytes, or else a new one."""
    shares: dict[_Kept, int] = {}
    for storage in storages:
        if (kept := vars(storage).pop(_ATTRIBUTE, None)) is not None:
            shares[kept] = shares.get(kept, 0) + storage.nbytes()
    for kept in sorted(shares, key=shares.__getitem__, reverse=True):
        try:
            return kept.parkings.pop()
        except IndexError:
            continue
    return _native.Parking()


def trim() -> None:
    for kept in list(_everywhere):
        kept.parkings.clear()
