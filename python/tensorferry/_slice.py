"""What `safe_open.get_slice` gives: a stored tensor that is indexed as its framework's are."""

import itertools
from typing import Any, NamedTuple

from . import _frameworks, _native
from ._casts import Casts, open_views
from ._conversion import UNCHANGED
from ._errors import BadIndexError, about
from ._frameworks.base import Framework, Memory
from ._load import read_tensors
from ._results import Destination, Results
from ._to import to


class Reader(NamedTuple):
    casts: Casts
    framework: Framework
    device: str

    @property
    def checkpoint(self) -> _native.Checkpoint:
        return self.casts.checkpoint

    def read(self, names: list[str], slices: dict[str, Any]) -> dict[str, Any]:
        readings = self.casts.plan(names)
        return read_tensors(self.checkpoint, readings, self.device, self.framework, slices)

    def read_one(self, name: str, slices: dict[str, Any]) -> Any:
        [tensor] = self.read([name], slices).values()
        return tensor


def _as_python(item: Any) -> Any:
    """A tensor, an array or a range as a list or a number; anything else as it is."""
    if isinstance(item, range | tuple):
        return list(item)
    return item.tolist() if hasattr(item, "tolist") else item


def _lists_rows(item: Any, plain: Any) -> bool:
    is_mask = str(getattr(item, "dtype", "")) == "torch.uint8"
    return isinstance(plain, list) and all(type(row) is int for row in plain) and not is_mask


class Slice:
    """A stored tensor. Indexing it reads only that part.

    If the index has a list, a mask or a tensor in it, whole rows of the first axis are read.
    """

    def __init__(self, reader: Reader, name: str) -> None:
        self._reader, self._name = reader, name
        readings = reader.casts.plan([name])
        [self._reading] = readings.values()
        stored_dtype, self._shape = open_views(reader.checkpoint, readings, {}).describe(0)
        self._dtype = self._reading.dtype or stored_dtype

    def get_shape(self) -> list[int]:
        return list(self._shape)

    def get_dtype(self) -> str:
        return _native.stored_dtype_name(self._dtype)

    def __getitem__(self, key: Any) -> Any:
        items = key if isinstance(key, tuple) else (key,)
        is_basic = not any(isinstance(_as_python(item), list | bool) for item in items)
        if is_basic or self._reader.framework is _frameworks.FERRY:
            return self._read(key)
        device = self._reader.device
        if device != "cpu" and self._reader.framework.can_hold("cpu"):
            # On a GPU, an index that is out of range would be a fault that ends the context.
            on_host = Slice(self._reader._replace(device="cpu"), self._name)
            (host_key,) = to((key,), "cpu")
            return to(on_host[host_key], device)
        rows, first = self._read_rows(items[0])
        try:
            return rows[key if first is items[0] else (first, *items[1:])]
        except IndexError as error:
            raise BadIndexError(f"{about(self._name)}: {error}") from None

    def _read(self, key: Any) -> Any:
        return self._reader.read_one(self._name, {self._name: key})

    def _read_rows(self, item: Any) -> tuple[Any, Any]:
        """The rows that an index's first item selects, and the item that selects them there."""
        plain = _as_python(item)
        if len(self._shape) > 1 and _lists_rows(item, plain):
            rows = [self._check_row(row) for row in plain]
            places = {row: place for place, row in enumerate(sorted(set(rows)))}
            return self._gather(list(places)), [places[row] for row in rows]
        if isinstance(item, slice):
            return self._read(item), slice(None)
        if type(plain) is int and self._shape:
            row = self._check_row(plain)
            return self._read(slice(row, row + 1)), 0
        return self._read(()), item

    def _check_row(self, row: int) -> int:
        size = self._shape[0]
        if not -size <= row < size:
            message = f"index {row} is outside axis 0, whose size is {size}"
            raise BadIndexError(f"{about(self._name)}: {message}")
        return row % size

    def _gather(self, rows: list[int]) -> Any:
        """A new tensor of these ascending rows. Each run of neighbours is one read."""
        runs = [list(run) for _, run in itertools.groupby(enumerate(rows), lambda p: p[1] - p[0])]
        stored, _, is_decoded = self._reading
        decoded = {stored} if is_decoded else set()
        sources = self._reader.checkpoint.views([stored] * len(runs), decoded)
        place = Destination.choose(self._reader.framework, self._reader.device)
        new = Results(sources, [self._name], place, Memory.OWN)
        new.place([0], self._dtype, (len(rows), *self._shape[1:]), None, UNCHANGED)
        transfer = _native.Transfer()
        for index, run in enumerate(runs):
            first, row = run[0]
            [(destination, _)] = new.views()
            destination.narrow(0, slice(first, first + len(run)))
            sources.narrow(index, slice(row, row + len(run)))
            transfer.add(destination, sources, [index])
        transfer.run()
        return new.collect([None])[0]
