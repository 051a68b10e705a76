"""Allocating new tensors for sources, and adding the copies into them to a transfer."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from . import _frameworks, _native, _views
from ._conversion import UNCHANGED, Conversion, Scaling
from ._errors import Error, blame
from ._frameworks.base import SMALLEST_POOLED, Form, Framework, Memory, Slab
from ._values import Shape

_SLAB_BYTES = 4 << 20
_LARGEST_IN_SLAB = _SLAB_BYTES // 16


class Destination(NamedTuple):
    framework: Framework
    device: str

    @staticmethod
    def choose(framework: Framework, device: str) -> "Destination":
        if device == "cuda":
            device = _native.device_name(f"cuda:{framework.current_gpu()}")
        return Destination(framework if framework.can_hold(device) else _frameworks.FERRY, device)


class _ResultGroup:
    """Results that are converted alike, each with the index of its source."""

    def __init__(self, how: Conversion, logical_shape: Shape = ()) -> None:
        self.how, self.logical_shape = how, logical_shape
        self.tensors: list[Any] = []
        self.tensor_sources: list[int] = []
        self.slabs: list[Slab] = []
        self.slab_sources: list[int] = []

    def add(self, made: list[Any] | Slab, sources: list[int]) -> None:
        if isinstance(made, Slab):
            self.slabs.append(made)
            self.slab_sources += sources
        else:
            self.tensors += made
            self.tensor_sources += sources

    def read(self, framework: Framework) -> Iterator[tuple[_native.Views, list[int]]]:
        if self.tensors:
            yield _read_new(framework, self.tensors), self.tensor_sources
        if self.slabs:
            stacks = [slab.stack for slab in self.slabs]
            yield _read_new(framework, stacks).unstack(), self.slab_sources


def _read_new(framework: Framework, tensors: list[Any]) -> _native.Views:
    views = _native.Views(framework.expose_new(tensors))
    framework.follow(views, tensors)
    views.treat_as_new()
    return views


def _for_rank(scaling: Scaling | None, rank: int) -> Scaling | None:
    if scaling is None:
        return None
    scale, bias, axis = scaling
    return scale, bias, axis + rank if -rank <= axis < 0 else axis


class Results:
    """The new tensors for one `Views`: `place` each kind, `add_to` a transfer, then `collect`."""

    def __init__(
        self, sources: _native.Views, names: list[str] | None, to: Destination, memory: Memory
    ) -> None:
        self.sources, self._names, self._to = sources, names, to
        self._has_slabs = Memory.SLABS in memory and to.framework.has_slabs(to.device)
        self._may_pool = Memory.POOL in memory and to.device == "cpu"
        self._groups = [
            _ResultGroup(UNCHANGED)
        ]  # the first is for results that need at most a cast

    @property
    def count_in_slabs(self) -> int:
        return sum(len(group.slab_sources) for group in self._groups)

    def place(
        self, indexes: list[int], dtype: str, shape: Shape, strides: Shape | None, how: Conversion
    ) -> None:
        dtype = how.dtype or dtype
        if not how.is_only_a_cast:
            self._groups.append(_ResultGroup(how, shape))
        try:
            if how.layout is not None:
                shape, strides = _native.stored_shape(how.layout, dtype, shape), None
            form = Form(self._to.device, dtype, shape, strides, _native.count_bytes(dtype, shape))
            self._allocate(self._groups[0 if how.is_only_a_cast else -1], form, indexes)
        except Error as error:
            raise blame(error, self._names[indexes[0]] if self._names else "") from None

    def _allocate(self, group: _ResultGroup, form: Form, indexes: list[int]) -> None:
        framework = self._to.framework
        if self._may_pool and form.nbytes >= SMALLEST_POOLED:
            group.add(framework.allocate_pooled(form, len(indexes)), indexes)
        elif self._has_slabs and len(indexes) > 1 and 0 < form.nbytes <= _LARGEST_IN_SLAB:
            most = _SLAB_BYTES // form.pitch
            for first in range(0, len(indexes), most):
                sources = indexes[first : first + most]
                group.add(framework.allocate(form, len(sources), is_pooled=False), sources)
        else:
            group.add(framework.allocate_each(form, len(indexes)), indexes)

    def views(self) -> list[tuple[_native.Views, list[int]]]:
        """The new tensors with their indexes, for filling by other means than a transfer."""
        return [read for group in self._groups for read in group.read(self._to.framework)]

    def add_to(self, transfer: _native.Transfer) -> None:
        for group in self._groups:
            scaling = _for_rank(group.how.scaling, len(group.logical_shape))
            for views, sources in group.read(self._to.framework):
                if group.how.layout is not None:
                    for index in range(len(sources)):
                        views.lay_out(index, group.how.layout, group.logical_shape)
                transfer.add(views, self.sources, sources, scaling)

    def collect(self, others: list[Any]) -> list[Any]:
        """`others`, with each new tensor at the index of its source."""
        sources: list[int] = []
        tensors: list[Any] = []
        for group in self._groups:
            sources += group.tensor_sources + group.slab_sources
            tensors += group.tensors
            for slab in group.slabs:
                tensors += slab.carve()
        return _views.replaced(others, sources, tensors)


def allocate_one(
    to: Destination, dtype: str, shape: Shape, name: str = ""
) -> tuple[Any, _native.Views]:
    """A new row-major tensor, and the views through which to fill it. `name` is for messages."""
    new = Results(_native.Views([]), [name], to, Memory.POOL)
    new.place([0], dtype, shape, None, UNCHANGED)
    ((views, _),) = new.views()
    return new.collect([None])[0], views
