"""Allocating new tensors for sources, and adding the copies into them to a transfer."""

from typing import Any, NamedTuple

from . import _frameworks, _native
from ._conversion import Conversion, Scaling
from ._errors import Error, about
from ._frameworks.base import Form, Framework, Memory
from ._values import Shape


class Destination(NamedTuple):
    framework: Framework
    device: str

    @staticmethod
    def choose(framework: Framework, device: str) -> "Destination":
        if device == "cuda":
            device = _native.device_name(f"cuda:{framework.current_gpu()}")
        return Destination(framework if framework.can_hold(device) else _frameworks.FERRY, device)


class Results:
    """The new tensors for one `Views`. Each kind of tensor in it is placed by one call."""

    def __init__(
        self, sources: _native.Views, names: list[str] | None, to: Destination, memory: Memory
    ) -> None:
        self._sources, self._names, self._to, self._memory = sources, names, to, memory
        self._plain: tuple[list[int], list[Any]] = ([], [])
        self._converted: list[tuple[list[int], list[Any], Shape, Conversion]] = []

    def place(
        self, indexes: list[int], dtype: str, shape: Shape, strides: Shape | None, how: Conversion
    ) -> list[Any]:
        try:
            dtype = how.dtype or dtype
            stored = shape
            if how.layout is not None:
                stored, strides = _native.stored_shape(how.layout, dtype, shape), None
            form = Form(self._to.device, dtype, stored, strides, _native.count_bytes(dtype, stored))
            tensors = self._to.framework.allocate(form, len(indexes), self._memory)
        except Error as error:
            name = self._names[indexes[0]] if self._names else ""
            raise type(error)(f"{about(name)}: {error}" if name else str(error)) from None
        if how.is_only_a_cast:
            self._plain[0].extend(indexes)
            self._plain[1].extend(tensors)
        else:
            self._converted.append((indexes, tensors, shape, how))
        return tensors

    def add_to(self, transfer: _native.Transfer) -> None:
        if self._plain[0]:
            transfer.add(_read_new(self._plain[1]), self._sources, self._plain[0])
        for indexes, tensors, shape, how in self._converted:
            views = _read_new(tensors)
            if how.layout is not None:
                for index in range(len(tensors)):
                    views.lay_out(index, how.layout, shape)
            transfer.add(views, self._sources, indexes, _for_rank(how.scaling, len(shape)))


def _read_new(tensors: list[Any]) -> _native.Views:
    framework = _frameworks.of(tensors[0]) or _frameworks.FERRY
    views = _native.Views(framework.expose_new(tensors))
    framework.follow(views, tensors)
    views.treat_as_new()
    return views


def _for_rank(scaling: Scaling | None, rank: int) -> Scaling | None:
    if scaling is None:
        return None
    scale, bias, axis = scaling
    return scale, bias, axis + rank if -rank <= axis < 0 else axis
