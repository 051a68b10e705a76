"""Choosing which streamed weights wait in host memory, and which stay in their checkpoint."""

import re
from pathlib import Path

from ... import _native
from ..._errors import InvalidError, OutOfMemoryError
from ..._values import read_size
from ..recipes import sources_of
from .blocks import Weight, room_of
from .checkpoint import Origin
from .store import WeightStore


def read_host_budget(size: int | str | None) -> int | None:
    """Unlike other sizes, it may be 0."""
    if size is None:
        return None
    return 0 if size == 0 else read_size(size, "the host budget")


def _safe_share() -> int:
    """Half of the available memory, within the pinned pool's cap, which follows a cgroup's limit."""
    stats = _native.stats()
    room = stats["pool_cap_bytes"] - stats["pool_used_bytes"]
    available = re.search(r"MemAvailable:\s*(\d+) kB", Path("/proc/meminfo").read_text())
    return min(room, int(available[1]) * 1024 // 2) if available else room


def _is_quantized(weight: Weight) -> bool:
    return weight.recipe is not None and any(
        stored.reading.is_decoded for stored in sources_of(weight.recipe)
    )


class HostTier:
    def __init__(self, budget: int | None, origin: Origin, streamed: list[Weight]) -> None:
        """Refuses a budget that is below what only host memory can hold."""
        self._origin = origin
        self._budget = _safe_share() if budget is None else budget
        needed = room_of(filter(self._must_hold, streamed))
        if budget is not None and needed > budget:
            cause = (
                "they have no checkpoint to stay in"
                if origin.is_watched
                else "a change to a file object or a buffer would go unnoticed; pass a path or URL"
            )
            raise InvalidError(
                f"the host budget is {budget} bytes, but weights of {needed} must wait in host "
                f"memory: {cause}"
            )

    def _must_hold(self, weight: Weight) -> bool:
        return weight.recipe is None or not self._origin.is_watched

    def _should_hold(self, weight: Weight) -> bool:
        """The host would hold a quantized weight decoded. From its file, fewer bytes cross."""
        return self._origin.is_remote or not _is_quantized(weight)

    def fill(self, store: WeightStore, groups: list[list[Weight]]) -> tuple[int, int]:
        """Gives the weights to the store, and returns the bytes on the host and in the checkpoint.

        The first groups get the host's memory.
        """
        held = left = 0
        for group in groups:
            if weights := list(filter(self._must_hold, group)):
                held += store.pack(weights)
                store.take(weights)
        for group in groups:
            weights = [weight for weight in group if not self._must_hold(weight)]
            wanted = list(filter(self._should_hold, weights))
            packed = self._pack_within(store, wanted, self._budget - held)
            others = [w for w in weights if not (packed and self._should_hold(w))]
            store.leave_in_checkpoint(others)
            store.take(weights)
            held += packed
            left += sum(weight.like.nbytes for weight in others)
        return held, left

    def _pack_within(self, store: WeightStore, weights: list[Weight], room: int) -> int:
        """Gives the packed size, or 0 if the weights do not fit."""
        if not 0 < room_of(weights) <= room:
            return 0
        try:
            packed = store.pack(weights)
        except OutOfMemoryError:  # the pool is at its cap, or the system will pin no more
            self._budget = 0
            return 0
        return packed if packed <= room else 0
