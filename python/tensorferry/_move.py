"""Planning the move of a tree: what becomes of each leaf, as one transfer."""

import itertools
import math
import numbers
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, TypeAlias

from . import _frameworks, _native, _views
from ._conversion import UNCHANGED, Conversion, Fitter
from ._errors import InvalidError, UnsupportedError, about, abridge
from ._frameworks.base import Framework, Memory
from ._results import Destination, Results
from ._tree import Tree
from ._values import read_device
from ._views import Indexes

Choice: TypeAlias = str | int | Iterable[str | int]


_WORTH_OVERLAPPING = 64
_VALUES = (type(None), numbers.Number, str)


class Request(NamedTuple):
    device: str
    conversion: Conversion
    only: tuple[str, ...] | None
    memory: Memory
    framework: Framework | None
    copy: bool


def read_request(
    device: object,
    conversion: Conversion,
    only: Choice | None,
    slabs: bool,
    framework: str | None,
    copy: bool,
) -> Request:
    keys = [only] if isinstance(only, str | int) else only
    return Request(
        read_device(device),
        conversion,
        None if keys is None else tuple(map(str, keys)),
        Memory.ANY if slabs else Memory.POOL,
        None if framework is None else _frameworks.named(framework),
        copy,
    )


def _choose(only: tuple[str, ...], names: list[str]) -> set[int]:
    """The leaves whose name is in `only`, or starts with a key of `only` and a dot."""
    keys, unused = set(only), set(only)
    chosen: set[int] = set()
    for index, name in enumerate(names):
        if matches := keys.intersection(itertools.accumulate(name.split("."), "{}.{}".format)):
            chosen.add(index)
            unused -= matches
    if unused:
        key = next(key for key in only if key in unused)
        raise InvalidError(f"only= has {key!r}, but the tree has {abridge(names)}")
    return chosen


def _without(indexes: Indexes, positions: Sequence[int]) -> Indexes:
    gone = set(positions)
    return [index for at, index in enumerate(indexes) if at not in gone] if gone else indexes


def _is_readable(tensor: Any) -> bool:
    try:
        _views.read([tensor], None)
    except Exception:  # noqa: BLE001 (each framework has its own)
        return False
    return True


class _Placement(NamedTuple):
    """What becomes of some leaves of one type. `twins` and `linked` count among those."""

    framework: Framework
    indexes: Indexes
    sources: list[Any]
    new: Results
    twins: dict[int, int]
    linked: list[int]  # whose results join the graph


class Move:
    """After `run` or `start`, `leaves` holds the results."""

    def __init__(self, tree: Any, request: Request, is_async: bool = False) -> None:
        self._tree = Tree(tree)
        self._request, self._is_async = request, is_async
        self._fitter = Fitter(self._tree.is_leaf or request.only is not None)
        # For messages. A plain move can hardly fail, so it does without until it does.
        self._names = None if request.conversion == UNCHANGED else self._tree.names()
        self.leaves = self._tree.leaves
        self._transfer = _native.Transfer()
        self._placements: list[_Placement] = []

        chosen = None if request.only is None else _choose(request.only, self._tree.names())
        for kind, indexes in _views.group_by_type(self._tree.leaves, self._tree.types).items():
            source = _frameworks.of_type(kind)
            if source is None and self._tree.is_leaf and not isinstance(tree, _VALUES):
                if kind is not bytes:
                    raise UnsupportedError(f"a {kind.__name__} is neither a tensor nor a tree")
                source = _frameworks.FERRY
            if source is None:
                continue
            if chosen is None:
                self._add(source, indexes, request.conversion)
            else:
                self._add(source, [i for i in indexes if i in chosen], request.conversion)
                self._add(source, [i for i in indexes if i not in chosen], UNCHANGED)
        self._fitter.check()

    def run(self) -> None:
        if sum(p.new.count_in_slabs for p in self._placements) < _WORTH_OVERLAPPING:
            self._collect()
            self._transfer.run()
            return
        work = self.start()
        try:
            work.wait(math.inf)
        except BaseException:
            work.cancel()
            raise

    def start(self) -> _native.Ticket:
        work = self._transfer.start()
        self._collect()
        return work

    def _collect(self) -> None:
        while self._placements:  # what is let go now, the collector need not visit
            placed = self._placements.pop()
            results = placed.new.collect(placed.sources)
            for at, first in placed.twins.items():
                if results[first] is not placed.sources[first]:
                    results[at] = results[first]
            for at in placed.linked:
                results[at] = placed.framework.link_grad(placed.sources[at], results[at])
            self.leaves = _views.replaced(self.leaves, placed.indexes, results)

    def result(self) -> Any:
        return self._tree.rebuild(self.leaves)

    def _at(self, indexes: Indexes) -> list[Any]:
        return _views.pick(self._tree.leaves, indexes)

    def _names_at(self, indexes: Indexes) -> list[str] | None:
        return self._names and _views.pick(self._names, indexes)

    def _read(self, indexes: Indexes) -> _native.Views:
        alike = self._at(indexes)
        return _views.read(alike, self._names_at(indexes), self._is_async, {*map(type, alike[:1])})

    def _add(self, source: Framework, indexes: Indexes, asked: Conversion) -> None:
        """For leaves of one type."""
        indexes = _without(indexes, source.without_numbers(self._at(indexes)))
        if not indexes:
            return
        to = Destination.choose(self._request.framework or source, self._request.device)
        may_delegate = to.framework is source and asked.is_only_a_cast
        if may_delegate:
            cast_to = asked.dtype if self._fitter.is_singled_out else None
            beyond = source.beyond_library(self._at(indexes), cast_to)
            indexes = self._delegate(to, indexes, beyond, asked.dtype)
        try:
            views = self._read(indexes)
        except Exception:  # noqa: BLE001 (to ask each tensor first would slow down every tree)
            views = None
        if views is None:
            self._names = self._tree.names()
            if may_delegate:
                odd = [at for at, leaf in enumerate(self._at(indexes)) if not _is_readable(leaf)]
                indexes = self._delegate(to, indexes, odd, asked.dtype)
            views = self._read(indexes)
        if indexes:
            self._place(source, to, views, indexes, asked)

    def _delegate(
        self, to: Destination, indexes: Indexes, positions: Sequence[int], dtype: str | None
    ) -> Indexes:
        """Has the framework move some, and gives the indexes that are left."""
        moved: dict[int, Any] = {}
        for at in positions:
            tensor = self._tree.leaves[indexes[at]]
            is_cast = self._fitter.is_singled_out or to.framework.is_float(tensor)
            result = to.framework.move_itself(
                tensor, to.device, dtype if is_cast else None, self._request.copy
            )
            if result is not NotImplemented:
                moved[at] = result
        places = [indexes[at] for at in moved]
        self.leaves = _views.replaced(self.leaves, places, list(moved.values()))
        return _without(indexes, list(moved))

    def _place(
        self,
        source: Framework,
        to: Destination,
        views: _native.Views,
        indexes: Indexes,
        asked: Conversion,
    ) -> None:
        tensors = self._at(indexes)
        memory = self._request.memory & source.memory_for(type(tensors[0]))
        new = Results(views, self._names_at(indexes), to, memory)
        may_stay = to.framework is source and not self._request.copy
        twins = dict(views.twins())
        needing_grad = set(source.needing_grad(tensors))
        placed = _Placement(source, indexes, tensors, new, twins, [])
        for alike, dtype, shape, strides, device in views.kinds():
            how = self._fitter.fit(asked, dtype, shape)
            if may_stay and device == to.device and how == UNCHANGED:
                continue
            linked = needing_grad.intersection(alike) if needing_grad else ()
            if linked and not (to.framework is source and how.is_only_a_cast):
                raise UnsupportedError(
                    f"{about(self._tree.names()[indexes[min(linked)]])} needs a gradient, which "
                    "cannot pass a layout, scale, bias or other framework: detach it first"
                )
            firsts = [at for at in alike if at not in twins] if twins else alike
            new.place(firsts, dtype, shape, strides, how)
            placed.linked.extend(linked)
        new.add_to(self._transfer)
        self._placements.append(placed)
