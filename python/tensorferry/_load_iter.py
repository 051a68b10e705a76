"""`load_iter`. It does not use the C iterator, since results need their framework's allocator."""

import contextlib
import math
from collections import deque
from collections.abc import Generator, Iterable, Mapping
from typing import Any, NamedTuple

from . import _frameworks, _native
from ._casts import Casts, Reading, open_views
from ._errors import Error
from ._frameworks.base import Framework
from ._load import device_for, plan_reads
from ._source import Source, open_checkpoint
from ._values import read_device, read_float_dtype, read_size

_DEFAULT_BUDGET = 1 << 30
_LEAST_BATCHES = 8  # in a budget, so that most of it is in flight while one batch is consumed
_LARGEST_BATCH = 64 << 20  # unless it is one tensor


class _Batch(NamedTuple):
    """Small tensors share a transfer."""

    readings: dict[str, Reading]
    nbytes: int


class _Started(NamedTuple):
    tensors: dict[str, Any]
    work: _native.Ticket
    nbytes: int


def _batches(views: _native.Views, readings: dict[str, Reading], budget: int) -> deque[_Batch]:
    limit = min(budget // _LEAST_BATCHES, _LARGEST_BATCH)
    batches: deque[_Batch] = deque()
    for index, (name, reading) in enumerate(readings.items()):
        stored, shape = views.describe(index)
        nbytes = _native.count_bytes(reading.dtype or stored, shape)
        has_room = batches and batches[-1].nbytes + nbytes <= limit
        batch = batches.pop() if has_room else _Batch({}, 0)
        batch.readings[name] = reading
        batches.append(_Batch(batch.readings, batch.nbytes + nbytes))
    return batches


def _iterate(
    checkpoint: _native.Checkpoint,
    waiting: deque[_Batch],
    budget: int,
    device: Any,
    framework: Framework,
    slices: Mapping[str, Any],
) -> Generator[tuple[str, Any], None, None]:
    started: deque[_Started] = deque()
    try:
        while waiting or started:
            room = budget - sum(batch.nbytes for batch in started)
            while waiting and (not started or waiting[0].nbytes <= room):
                readings, nbytes = waiting.popleft()
                tensors, transfer = plan_reads(
                    checkpoint, readings, device, framework, slices, keeps_views=False
                )
                started.append(_Started(tensors, transfer.start(), nbytes))
                room -= nbytes
                del transfer  # which would keep its tensors alive
            started[0].work.wait(math.inf)
            checkpoint.check_unchanged()
            tensors = started.popleft().tensors
            for name in list(tensors):
                yield name, tensors.pop(name)
    finally:
        for batch in started:
            batch.work.cancel()
        for batch in started:
            with contextlib.suppress(Error):
                batch.work.wait(math.inf)


def load_iter(
    path: Source,
    device: Any = "cpu",
    *,
    budget: int | str | None = None,
    dtype: Any = None,
    names: Iterable[str] | None = None,
    slices: Mapping[str, Any] | None = None,
    framework: str | None = None,
) -> Generator[tuple[str, Any], None, None]:
    """Yields the names and tensors that `load` gives, in order, with the next ones on their way.

    Those take at most `budget` bytes, by default 1 GiB, together with the one that was yielded
    last. A larger tensor is read when its turn comes. Each tensor is row-major, in memory of its
    own, so it may be kept. The arguments are checked by this call, before any tensor is read.
    """
    maker, cast = _frameworks.named(framework or "torch"), read_float_dtype(dtype, "a checkpoint")
    size = _DEFAULT_BUDGET if budget is None else read_size(budget, "the budget")
    checkpoint, slices = open_checkpoint(path), dict(slices or {})
    readings = Casts(checkpoint, cast).choose(names, slices)
    if isinstance(device, Mapping):
        device = {name: read_device(device_for(name, device)) for name in readings}
    else:
        device = read_device(device)
    batches = _batches(open_views(checkpoint, readings, slices), readings, size)
    return _iterate(checkpoint, batches, size, device, maker, slices)
