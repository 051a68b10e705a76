"""The one engine that all transfers of the process share."""

import contextlib
from typing import Any

from . import _frameworks, _native, _park
from ._errors import BusyError, InvalidError
from ._values import read_device, read_size

_settings = [0, 0, 0]


def configure(
    *,
    threads: int | None = None,
    staging_bytes: int | str | None = None,
    pinned_cap_bytes: int | str | None = None,
) -> None:
    """Changes the settings that are given; 0 restores a default. No transfer may be in flight.

    `threads` copy, through at most `staging_bytes` of pinned memory. `pinned_cap_bytes` caps the
    pool that downloads and snapshots come from.
    """
    if threads is not None and threads < 0:
        raise InvalidError(
            f"threads must be a positive number, or 0 for the default, not {threads}"
        )
    chosen = [
        threads,
        staging_bytes and read_size(staging_bytes, "staging_bytes"),
        pinned_cap_bytes and read_size(pinned_cap_bytes, "pinned_cap_bytes"),
    ]
    settings = [
        old if new is None else int(new) for old, new in zip(_settings, chosen, strict=True)
    ]
    _native.configure(*settings)
    _settings[:] = settings
    if pinned_cap_bytes is not None:
        _trim_frameworks()


def _trim_frameworks() -> None:
    for framework in _frameworks.in_use():
        framework.trim()


def warm_up(device: Any = "cuda") -> None:
    """Does now what the first transfer would: the GPU's context, threads and staging memory."""
    _native.warm_up(read_device(device))


def stats() -> dict[str, int]:
    """The bytes moved so far by each way, and the state of the pool."""
    counters = _native.stats()
    for framework in _frameworks.in_use():
        used, idle = framework.count_pooled_bytes()
        counters["pool_used_bytes"] += used
        counters["pool_cached_bytes"] += idle
    return counters


def trim() -> None:
    """Gives back the pool's cache, and what `park` has kept after a resume.

    If no transfer is in flight, the threads and staging go too.
    """
    _trim_frameworks()
    _park.trim()
    _native.trim_pool()
    with contextlib.suppress(BusyError):
        _native.configure(*_settings)
