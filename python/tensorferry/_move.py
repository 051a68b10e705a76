"""Planning the move of a tree: what becomes of each leaf, as one transfer."""

import itertools
import math
import numbers
import sys
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

from . import _frameworks, _held, _native, _views
from ._conversion import UNCHANGED, Conversion, ConversionPolicy, find_scales
from ._errors import InvalidError, UnsupportedError, about, abridge
from ._frameworks.base import Framework, Memory
from ._guard import SourceGuard
from ._results import Destination, Results
from ._tree import Tree
from ._values import read_device
from ._views import Indexes

if TYPE_CHECKING:
    from ._torch.module import ModuleGroup

Choice: TypeAlias = str | int | Iterable[str | int]


# With this many results in slabs, their objects are made while the copy runs.
_WORTH_OVERLAPPING = 64
_VALUES = (type(None), numbers.Number, str, bytes)


class Request(NamedTuple):
    device: str
    conversion: Conversion
    only: tuple[str, ...] | None
    memory: Memory
    framework: Framework | None
    copy: bool
    non_blocking: bool


def read_request(
    device: object,
    conversion: Conversion,
    only: Choice | None,
    slabs: bool,
    framework: str | None,
    copy: bool,
    non_blocking: bool = False,
) -> Request:
    keys = [only] if isinstance(only, str | int) else only
    return Request(
        read_device(device),
        conversion,
        None if keys is None else tuple(map(str, keys)),
        Memory.ANY if slabs else Memory.POOL,
        None if framework is None else _frameworks.named(framework),
        copy,
        non_blocking,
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


def _check_root(leaf: Any, request: Request) -> None:
    """Checks a tree that is one leaf. Passing it through, or ignoring a keyword, would mislead."""
    kind: type = type(leaf)
    if _frameworks.is_module(leaf) and (request.only or request.framework):
        raise InvalidError(
            "a module takes a device and a dtype only: for only= or framework=, give its "
            "state_dict()"
        )
    if not (_frameworks.of_type(kind) or _frameworks.has_own_to(kind) or isinstance(leaf, _VALUES)):
        raise UnsupportedError(
            f"a {kind.__name__} is neither a tensor nor a tree: give a dict, a list or a tuple, or "
            "register its class with register_container"
        )


def _call_to(leaf: Any, device: str) -> Any:
    """Calls a leaf's own `to`. Some take only PyTorch's devices, and some return None."""
    if torch := sys.modules.get("torch"):
        device = torch.device(Destination.choose(_frameworks.named("torch"), device).device)
    moved = leaf.to(device)
    return leaf if moved is None else moved


class _Placement(NamedTuple):
    """What becomes of some leaves of one type. `aliases` and `linked` index `sources`."""

    framework: Framework
    indexes: Indexes
    sources: list[Any]
    new: Results
    aliases: dict[int, int]
    linked: list[int]  # the sources whose results join the autograd graph


class Move:
    """After `run` or `start`, `leaves` holds the results, and `result` completes the move."""

    def __init__(
        self, tree: Tree, request: Request, is_async: bool = False, parent: "Move | None" = None
    ) -> None:
        """A move with a `parent` is of the tensors of its modules, and joins its transfer."""
        self._tree, self._request, self._is_async = tree, request, is_async
        self._policy = ConversionPolicy(tree.is_leaf or request.only is not None)
        # The names are only for messages. A plain move rarely fails, so it finds them only then.
        self._names = None if request.conversion == UNCHANGED else tree.names()
        self.leaves = tree.leaves
        self._transfer: _native.Transfer = parent._transfer if parent else _native.Transfer()
        self._placements: list[_Placement] = []
        self._modules: list[tuple[ModuleGroup, Move]] = []
        # From a snapshot, a module would get old values, and silently lose the write.
        self._guard = SourceGuard(tree.names, may_snapshot=parent is None)
        self._originals: list[_native.Views] = []  # of sources that have snapshots
        self._may_queue = True  # whether each new result will be used in its stream's order

        if tree.is_leaf:
            _check_root(tree.leaves[0], request)
        parts = self._split_by_conversion()
        objects = [self._add_leaves(indexes, asked) for indexes, asked in parts]
        if tree.host_only:
            self._add_tensors(tree.host_only, UNCHANGED, "cpu")
        self._policy.check()
        for indexes in objects:  # last, since an object may move in place
            self._move_objects(indexes)

    @property
    def has_modules(self) -> bool:
        return bool(self._modules)

    def run(self) -> None:
        if self._request.non_blocking and self._may_queue:
            self._collect()
            self._transfer.queue(_held.hold)
            return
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
        for guard in self._guards():
            guard.watch(work)
        return work

    def result(self) -> Any:
        for guard in self._guards():
            guard.check()
        for group, move in self._modules:
            group.install(move.leaves)
        return self._tree.rebuild(self.leaves)

    def _guards(self) -> list[SourceGuard]:
        return [self._guard, *(move._guard for _, move in self._modules)]

    def _collect(self) -> None:
        for _, move in self._modules:
            move._collect()
        while self._placements:  # freeing each one now saves the garbage collector work
            placed = self._placements.pop()
            results = placed.new.collect(placed.sources)
            for at, first in placed.aliases.items():
                if results[first] is not placed.sources[first]:
                    results[at] = results[first]
            for at in placed.linked:
                results[at] = placed.framework.link_grad(placed.sources[at], results[at])
            self.leaves = _views.replaced(self.leaves, placed.indexes, results)

    def _split_by_conversion(self) -> list[tuple[Indexes, Conversion]]:
        """The leaves that go to the requested device, with what they are to become."""
        indexes = _without(range(len(self.leaves)), self._tree.host_only)
        only, asked = self._request.only, self._request.conversion
        scales: set[int] = set()
        if asked.dtype is not None and not self._tree.is_leaf:
            names = self._tree.names()
            scales = {at for at in find_scales(self.leaves, names) if names[at] not in (only or ())}
        if only is None and not scales:
            return [(indexes, asked)]
        chosen = (set(indexes) if only is None else _choose(only, self._tree.names())) - scales
        return [
            ([index for index in indexes if index in chosen], asked),
            ([index for index in indexes if index not in chosen], UNCHANGED),
        ]

    def _add_leaves(self, indexes: Indexes, asked: Conversion) -> list[int]:
        """Plans the tensors and the modules. Gives the other leaves that have their own `to`."""
        leaves, objects = self._tree.leaves, []
        if movable := set(filter(_frameworks.has_own_to, self._tree.types)):
            found = [index for index in indexes if type(leaves[index]) in movable]
            objects = [index for index in found if not _frameworks.is_module(leaves[index])]
            if objects and asked != UNCHANGED:
                raise UnsupportedError(
                    f"a {type(leaves[objects[0]]).__name__} moves by its own to(), so it cannot be "
                    "converted: use register_container, or choose other leaves with only="
                )
            if modules := [index for index in found if _frameworks.is_module(leaves[index])]:
                parameter_ids = self._add_modules(modules, asked)
                if not self._request.copy:  # a module's parameter moves with the module
                    indexes = [i for i in indexes if id(leaves[i]) not in parameter_ids]
        self._add_tensors(indexes, asked, self._request.device)
        return objects

    def _add_modules(self, indexes: Indexes, asked: Conversion) -> set[int]:
        """Plans the move of the modules, and gives the ids of their parameters."""
        from ._torch.module import ModuleGroup

        names = _views.pick(self._tree.names(), indexes)
        named = list(zip(names, self._at(indexes), strict=True))
        group = ModuleGroup(named, self._request.device, asked)
        is_copied = self._request.copy and self._tree.is_leaf
        request = Request(
            group.device, asked, None, Memory.OWN, None, is_copied, self._request.non_blocking
        )
        with group.planning():
            self._modules.append((group, Move(Tree(group.tensors), request, self._is_async, self)))
        return group.parameter_ids

    def _move_objects(self, indexes: Indexes) -> None:
        objects = self._at(indexes)
        distinct = {id(leaf): leaf for leaf in objects}
        moved = {key: _call_to(leaf, self._request.device) for key, leaf in distinct.items()}
        self.leaves = _views.replaced(self.leaves, indexes, [moved[id(leaf)] for leaf in objects])

    def _add_tensors(self, indexes: Indexes, asked: Conversion, device: str) -> None:
        is_all = len(indexes) == len(self.leaves)
        groups = _views.group_by_type(self._at(indexes), self._tree.types if is_all else None)
        for kind, positions in groups.items():
            is_raw = kind is bytes and self._tree.is_leaf
            if source := _frameworks.FERRY if is_raw else _frameworks.of_type(kind):
                alike = positions if is_all else [indexes[at] for at in positions]
                self._add(source, alike, asked, device)

    def _at(self, indexes: Indexes) -> list[Any]:
        return _views.pick(self._tree.leaves, indexes)

    def _names_at(self, indexes: Indexes) -> list[str] | None:
        return self._names and _views.pick(self._names, indexes)

    def _read(self, indexes: Indexes) -> _native.Views:
        alike = self._at(indexes)
        outlasts_call = self._is_async or self._request.non_blocking
        return _views.read(alike, self._names_at(indexes), outlasts_call, {*map(type, alike[:1])})

    def _add(self, source: Framework, indexes: Indexes, asked: Conversion, device: str) -> None:
        """Plans the move of leaves that are all of one type."""
        indexes = _without(indexes, source.non_numeric(self._at(indexes)))
        if not indexes:
            return
        to = Destination.choose(self._request.framework or source, device)
        may_delegate = to.framework is source and asked.is_only_a_cast
        if may_delegate:
            cast_to = asked.dtype if self._policy.is_singled_out else None
            delegated = source.needing_framework(self._at(indexes), cast_to)
            indexes = self._delegate(to, indexes, delegated, asked.dtype)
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
        """Has the framework move the tensors at `positions`. Gives the indexes that are left."""
        moved: dict[int, Any] = {}
        for at in positions:
            tensor = self._tree.leaves[indexes[at]]
            is_cast = self._policy.is_singled_out or to.framework.is_float(tensor)
            result = to.framework.move_itself(
                tensor,
                to.device,
                dtype if is_cast else None,
                self._request.copy,
                self._request.non_blocking,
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
        may_stay = to.framework is source and not self._request.copy
        aliases = dict(views.aliases())
        needing_grad = set(source.needing_grad(tensors))
        linked: list[int] = []
        moving = []
        for alike, dtype, shape, strides, device in views.kinds():
            how = self._policy.fit(asked, dtype, shape)
            if may_stay and device == to.device and how == UNCHANGED:
                continue
            in_graph = needing_grad.intersection(alike) if needing_grad else ()
            if in_graph and not (to.framework is source and how.is_only_a_cast):
                raise UnsupportedError(
                    f"{about(self._tree.names()[indexes[min(in_graph)]])} needs a gradient, which "
                    "cannot pass a layout, scale, bias or other framework: detach it first"
                )
            firsts = [at for at in alike if at not in aliases] if aliases else alike
            moving.append((firsts, dtype, shape, strides, how))
            linked += in_graph
        self._may_queue &= not moving or to.framework.has_current_stream()
        if self._request.non_blocking and moving and to.device != "cpu":
            source.note_queued(tensors)
        new = Results(views, self._names_at(indexes), to, memory)
        for kind in moving:
            new.place(*kind)
        if self._is_async:  # after the results have their memory, which they need more
            positions = sorted(at for kind in moving for at in kind[0])
            new.sources = self._protect(views, indexes, positions)
        new.add_to(self._transfer)
        self._placements.append(_Placement(source, indexes, tensors, new, aliases, linked))

    def _protect(self, views: _native.Views, indexes: Indexes, moving: list[int]) -> _native.Views:
        """Guards the sources at the positions `moving`. Gives the views to read instead."""
        sources = [indexes[at] for at in moving]
        if not (snapshots := self._guard.protect(self._at(sources), sources)):
            return views
        self._originals.append(views)
        places = [moving[at] for at in snapshots]
        protected = _views.replaced(self._at(indexes), places, list(snapshots.values()))
        return _views.read(protected, self._names_at(indexes), is_async=True)
