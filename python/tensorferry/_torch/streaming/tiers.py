"""Choosing which streamed weights wait in host memory, and which stay in their checkpoint."""

import functools
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from ... import _native
from ..._errors import InvalidError, OutOfMemoryError
from ..._values import read_size
from ..recipes import Stored, sources_of, stored_sizes
from .blocks import Weight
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


def _encoded(weight: Weight) -> list[Stored]:
    """The stored tensors from which a quantized weight is decoded, without their scales."""
    sources = list(sources_of(weight.recipe)) if weight.recipe else []
    return sources if any(source.reading.is_decoded for source in sources) else []


def _sizes_with_scales(checkpoint: _native.Checkpoint) -> dict[str, int]:
    sizes = stored_sizes(checkpoint, checkpoint.names())
    for scale, weight in checkpoint.scales().items():
        sizes[weight] += sizes[scale]
    return sizes


class HostTier:
    def __init__(self, budget: int | None, origin: Origin, streamed: list[Weight]) -> None:
        """Refuses a budget that is below what only host memory can hold."""
        self._origin = origin
        self._budget = _safe_share() if budget is None else budget
        self._stored_sizes = functools.cache(_sizes_with_scales)
        needed = self._size_of(filter(self._must_hold, streamed))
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

    def _size_of(self, weights: Iterable[Weight]) -> int:
        """Quantized weights count as they are stored, and others as they are before packing."""
        return sum(
            sum(self._stored_sizes(s.checkpoint)[s.reading.stored] for s in _encoded(weight))
            or weight.room
            for weight in weights
        )

    def fill(self, store: WeightStore, groups: list[list[Weight]], buffer: Any) -> tuple[int, int]:
        """Gives the weights to the store, and returns the bytes on the host and in the checkpoint.

        The first groups get the host's memory. Each group is read into `buffer` to be packed.
        """
        held = left = 0
        for group in groups:
            if weights := list(filter(self._must_hold, group)):
                held += self._hold(store, weights, buffer)
                store.take(weights)
        for group in groups:
            weights = [weight for weight in group if not self._must_hold(weight)]
            packed = self._hold_within(store, weights, buffer, self._budget - held)
            if not packed:
                store.leave_in_checkpoint(weights)
                left += self._size_of(weights)
            store.take(weights)
            held += packed
        return held, left

    def _hold(self, store: WeightStore, weights: list[Weight], buffer: Any) -> int:
        """Gives the bytes that are held. Quantized weights wait as they are stored, in extracts."""
        quantized = list(filter(_encoded, weights))
        others = [weight for weight in weights if weight not in quantized]
        held = self._size_of(quantized) + (store.pack(others, buffer) if others else 0)
        sources = {source for weight in quantized for source in _encoded(weight)}
        extracts = {
            checkpoint: checkpoint.extract(
                [s.reading.stored for s in sources if s.checkpoint is checkpoint], "cpu"
            )
            for checkpoint in {source.checkpoint for source in sources}
        }
        for source in sources:
            source.checkpoint = extracts[source.checkpoint]
        store.leave_in_checkpoint(quantized)
        return held

    def _hold_within(
        self, store: WeightStore, weights: list[Weight], buffer: Any, room: int
    ) -> int:
        """Gives the bytes that are held, or 0 if the weights do not fit."""
        if not 0 < self._size_of(weights) <= room:
            return 0
        try:
            return self._hold(store, weights, buffer)
        except OutOfMemoryError:  # the pool is at its cap, or the system will pin no more
            self._budget = 0
            return 0
