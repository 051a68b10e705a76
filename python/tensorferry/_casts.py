"""What a `dtype` makes of a checkpoint's tensors: their names, dtypes and sources."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from . import _native
from ._errors import InvalidError, abridge
from ._values import read_names


class Reading(NamedTuple):
    """How one result is read."""

    stored: str
    dtype: str | None = None  # None keeps the stored one
    is_decoded: bool = False  # it gets a quantized weight's true values, in their own shape


def check_slices(slices: Mapping[str, Any], known: Iterable[str]) -> None:
    if slices and (unknown := sorted(slices.keys() - known)):
        raise InvalidError(
            f"slices= has {abridge(unknown)}, which the checkpoint lacks: give the names as they "
            "are stored"
        )


def open_views(
    checkpoint: _native.Checkpoint, readings: Mapping[str, Reading], slices: Mapping[str, Any]
) -> _native.Views:
    """`slices` goes by the name of a result, or else of its stored tensor."""
    decoded = {reading.stored for reading in readings.values() if reading.is_decoded}
    views = checkpoint.views([reading.stored for reading in readings.values()], decoded)
    for index, (name, reading) in enumerate(readings.items() if slices else ()):
        if (key := name if name in slices else reading.stored) in slices:
            views.narrow(index, slices[key])
    return views


class Casts:
    """A checkpoint under one `dtype`, or none. A decoded weight answers to both its names."""

    def __init__(self, checkpoint: _native.Checkpoint, dtype: str | None = None) -> None:
        self.checkpoint, self._dtype = checkpoint, dtype
        self._decodable = checkpoint.decodable() if dtype is not None else {}
        self._stored_names = {new: name for name, (new, _) in self._decodable.items()}

    def choose(self, names: Iterable[str] | None, slices: Mapping[str, Any]) -> dict[str, Reading]:
        """Plans for a caller's `names`, which are all by default, after checking `slices`."""
        stored = self.checkpoint.names() if names is None else self.checkpoint.readable_names()
        check_slices(slices, [*stored, *self._stored_names])
        return self.plan(read_names(names, stored))

    def plan(self, names: Iterable[str]) -> dict[str, Reading]:
        """By the results' names. A scale that goes into one of the weights gives no result."""
        if self._dtype is None:
            return {name: Reading(name) for name in names}
        stored = [self._stored_names.get(name, name) for name in names]
        readings = {}
        for name, dtype in zip(stored, self.checkpoint.plan_cast(stored, self._dtype), strict=True):
            new_name, stored_dtype = self._decodable.get(name, (name, dtype))
            is_decoded = dtype != stored_dtype
            if dtype is not None:
                readings[new_name if is_decoded else name] = Reading(name, dtype, is_decoded)
        return readings

    def names(self) -> list[str]:
        """Those of a whole load, even if it would be refused for the sake of some weight."""
        names = self.checkpoint.names()
        if not self._decodable:
            return names
        weights = self.checkpoint.scales()
        involved = {name for name in names if weights.get(name, name) in self._decodable}
        kept = {reading.stored: name for name, reading in self.plan(involved).items()}
        return [kept.get(name, name) for name in names if name in kept or name not in involved]
