"""`offload`, and the handle that restores."""

import bisect
import functools
import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple, NoReturn, TypeAlias

from . import _frameworks, _native, _views
from ._casts import Casts, open_views
from ._conversion import UNCHANGED
from ._errors import InvalidError, UnsupportedError, about
from ._frameworks.base import Framework, Memory
from ._guard import SourceGuard
from ._results import Destination, Results, allocate_one
from ._source import Source, open_checkpoint
from ._ticket import JointWork, Ticket
from ._tree import Tree
from ._values import Shape, read_device, read_float_dtype

# Allocating a tensor takes some microseconds. Above these sizes, a blocking restore allocates
# while earlier tensors cross the link.
_MANY_TENSORS = 32
_MANY_BYTES = 32 << 20


class _Kind(NamedTuple):
    """Stored tensors that are restored alike."""

    framework: Framework
    device: str
    dtype: str
    shape: Shape
    indexes: list[int]  # in the stash, ascending
    is_host_only: bool = False  # if so, a restore to a GPU leaves them on the host


# Leaves that share memory with a stored tensor of another framework, and so need a result of their
# own. The key is that tensor's index in the stash and their framework; the value, their places.
_ForeignAliases: TypeAlias = dict[tuple[int, Framework], list[int]]
# Destinations, and the index in the stash of the tensor that each is to get.
_Group: TypeAlias = tuple[_native.Views, list[int]]


class _Placeholder(int):
    """A tensor's index in the stash. It replaces the tensor, which must not be kept alive."""

    __slots__ = ()


class Offloaded:
    """Tensors that wait in pinned host memory, until this is dropped."""

    __module__ = "tensorferry"

    def __init__(
        self,
        stash: _native.Stash,
        skeleton: Tree,
        kinds: list[_Kind],
        foreign_aliases: _ForeignAliases,
    ) -> None:
        self._stash, self._tree, self._kinds, self._foreign_aliases = (
            stash,
            skeleton,
            kinds,
            foreign_aliases,
        )

    def __reduce__(self) -> NoReturn:
        raise UnsupportedError("offloaded tensors cannot be pickled or copied: restore them first")

    @functools.cached_property
    def _kind_at(self) -> dict[int, _Kind]:
        return {index: kind for kind in self._kinds for index in kind.indexes}

    @functools.cached_property
    def _indexes(self) -> dict[str, int]:
        leaves = zip(self._tree.names(), self._tree.leaves, strict=True)
        return {name: int(leaf) for name, leaf in leaves if isinstance(leaf, _Placeholder)}

    @functools.cached_property
    def _has_complex128(self) -> bool:
        return any(kind.dtype == "complex128" for kind in self._kinds)

    @property
    def nbytes(self) -> int:
        """The packed size."""
        return self._stash.nbytes()

    @property
    def unpacked_nbytes(self) -> int:
        return sum(len(k.indexes) * _native.count_bytes(k.dtype, k.shape) for k in self._kinds)

    def restore(self, device: Any = None, *, into: Any = None, framework: str | None = None) -> Any:
        """Gives the tree, with new row-major tensors on `device`, or each on the one it came from.

        With `into`, a tree of the same names and shapes, it fills and returns that.
        """
        work, finish = self._restore(device, into, framework, is_async=False)
        work.wait(math.inf)
        return finish()

    def restore_async(
        self, device: Any = None, *, into: Any = None, framework: str | None = None
    ) -> Ticket[Any]:
        """Starts `restore`. The destinations have their values once the ticket is done."""
        work, finish = self._restore(device, into, framework, is_async=True)
        return Ticket(work, "a restore", finish)

    def _restore(
        self, device: Any, into: Any, framework: str | None, is_async: bool
    ) -> tuple[JointWork, Callable[[], Any]]:
        """Gives the work that is still under way, and a function that gives the tree after it."""
        if into is None:
            work, leaves = self._create(device, framework, is_async)
            return JointWork(work), functools.partial(self._tree.rebuild, leaves)
        if device is not None or framework is not None:
            raise InvalidError(
                "into= decides the device and the framework: leave out device= and framework="
            )
        return JointWork(self._fill(into, is_async)), lambda: into

    def _create(
        self, device: Any, framework: str | None, is_async: bool
    ) -> tuple[list[_native.Ticket], list[Any]]:
        """Restores into new tensors. Gives the work that is under way, and the tree's leaves.

        A large blocking call goes in growing ranges. Each range is allocated while the ones before
        it cross the link.
        """
        place = None if device is None else read_device(device)
        maker = None if framework is None else _frameworks.named(framework)
        destinations = [
            Destination.choose(maker or k.framework, "cpu" if k.is_host_only else place or k.device)
            for k in self._kinds
        ]
        count = len(self._kind_at)
        tensors: list[Any] = [None] * count
        step = count if is_async or self.nbytes < _MANY_BYTES else _MANY_TENSORS
        under_way: list[_native.Ticket] = []
        first = 0
        while True:
            end = min(first + max(first // 2, step), count)
            results = self._allocate(destinations, first, end)
            groups = tuple(group for new in results for group in new.views())
            for new in results:
                tensors = new.collect(tensors)
            if end == count:
                break
            under_way += self._stash.restore(groups, True)
            first = end
        leaves = [tensors[x] if isinstance(x, _Placeholder) else x for x in self._tree.leaves]
        if maker is None:
            groups += self._allocate_foreign_aliases(place, leaves)
        return under_way + self._stash.restore(groups, is_async), leaves

    def _allocate_foreign_aliases(
        self, device: str | None, leaves: list[Any]
    ) -> tuple[_Group, ...]:
        """Puts the new tensors in their places in `leaves`."""
        groups = []
        for (index, framework), places in self._foreign_aliases.items():
            kind = self._kind_at[index]
            to = Destination.choose(framework, device or kind.device)
            tensor, views = allocate_one(to, kind.dtype, kind.shape)
            groups.append((views, [index]))
            for place in places:
                leaves[place] = tensor
        return tuple(groups)

    def _allocate(self, destinations: list[Destination], first: int, end: int) -> list[Results]:
        results = {
            to: Results(_native.Views([]), None, to, Memory.POOL) for to in set(destinations)
        }
        for to, (_, _, dtype, shape, indexes, _) in zip(destinations, self._kinds, strict=True):
            among = indexes[bisect.bisect_left(indexes, first) : bisect.bisect_left(indexes, end)]
            if among:
                results[to].place(among, dtype, shape, None, UNCHANGED)
        return list(results.values())

    def _match(self, into: Tree) -> list[Any]:
        """The destination of each placeholder."""
        if len(self._indexes) == len(into.leaves) and into.has_keys_of(self._tree):
            return into.leaves
        given, names = _views.by_name(into), list(self._indexes)
        _views.require_names(given, names, "destination")
        extra = [n for n in given if n not in self._indexes and _views.is_tensor(given[n])]
        _views.require_names(self._indexes, extra, "offloaded tree")
        return [given[name] for name in names]

    def _check_complex128(self, views: _native.Views) -> None:
        """The library sees complex128 as pairs of float64, so it cannot make these checks."""
        for at, (name, index) in enumerate(self._indexes.items()):
            (dtype, shape), stored = views.describe(at), self._kind_at[index]
            if dtype != stored.dtype and "complex128" in (dtype, stored.dtype):
                raise UnsupportedError(
                    f"{about(name)}: cannot cast {stored.dtype} to {dtype}: give a destination of "
                    f"{stored.dtype}"
                )
            if shape != stored.shape:
                raise InvalidError(
                    f"{about(name)} was offloaded with shape {list(stored.shape)}, but its "
                    f"destination has shape {list(shape)}"
                )

    def _fill(self, into: Any, is_async: bool) -> list[_native.Ticket]:
        tree = Tree(into)
        targets, names = self._match(tree), list(self._indexes)
        _views.refuse_graphs(targets, names, tree.types if targets is tree.leaves else None)
        to = _views.Destinations(targets, names, is_async)
        if self._has_complex128 or to.views.has_complex():
            self._check_complex128(to.views)
        indexes = list(self._indexes.values())
        for at, original in to.views.aliases():
            if indexes[at] == indexes[original]:
                indexes[at] = -1  # tied in both trees, so it is written once
        to.note_written()
        # Follow-ups would never run if the ticket were dropped, so with any the call blocks.
        work = self._stash.restore(((to.views, indexes),), is_async and not to.follow_ups)
        for follow_up in to.follow_ups:
            follow_up()
        return work


def _find_kinds(views: _native.Views, tensors: list[Any], host_only: set[int]) -> list[_Kind]:
    kinds = []
    for alike, dtype, shape, _, device in views.kinds():
        for kind, among in _views.group_by_type(_views.pick(tensors, alike)).items():
            framework, indexes = _frameworks.of_tensor_type(kind), _views.pick(alike, among)
            if staying := host_only.intersection(indexes):
                kinds.append(_Kind(framework, device, dtype, shape, sorted(staying), True))
                indexes = [index for index in indexes if index not in staying]
            kinds.append(_Kind(framework, device, dtype, shape, indexes))
    return kinds


def _offload(
    tree: Any, compress: bool, is_async: bool
) -> tuple[_native.Ticket | None, Offloaded, SourceGuard]:
    if _frameworks.is_module(tree):
        raise UnsupportedError(
            "offload takes tensors, not a module: give the module's state_dict(), or use "
            "tensorferry.torch.stream_layers"
        )
    whole = Tree(tree)
    _views.refuse_hidden_tensors(whole)
    names = _views.distinct_names(whole)
    places = [0] if whole.is_leaf else _views.tensors_among(whole.leaves)
    views = _views.read(_views.pick(whole.leaves, places), _views.pick(names, places), is_async)
    aliases = dict(views.aliases())
    stored = [place for at, place in enumerate(places) if at not in aliases] if aliases else places
    tensors = _views.pick(whole.leaves, stored)
    stored_names = _views.pick(names, stored)
    guard = SourceGuard(lambda: stored_names)
    snapshots = guard.protect(tensors) if is_async else {}
    if aliases or snapshots:
        sources = _views.replaced(tensors, list(snapshots), list(snapshots.values()))
        views = _views.read(sources, stored_names, is_async)
    stash, work = _native.offload(views, compress, None, is_async)

    leaves = list(
        _views.replaced(whole.leaves, stored, list(map(_Placeholder, range(len(stored)))))
    )
    foreign_aliases: _ForeignAliases = {}
    for at, original in aliases.items():
        placeholder = leaves[places[at]] = leaves[places[original]]
        own, originals = (
            _frameworks.of_tensor_type(type(whole.leaves[places[i]])) for i in (at, original)
        )
        if own is not originals:
            foreign_aliases.setdefault((int(placeholder), own), []).append(places[at])
    kinds = _find_kinds(views, tensors, {leaves[place] for place in whole.host_only})
    return work, Offloaded(stash, whole.with_placeholders(leaves), kinds, foreign_aliases), guard


def offload(tree: Any, *, compress: bool = True) -> Offloaded:
    """Copies a tree's tensors to pinned host memory, packed without loss unless `compress` is off.

    The handle does not hold the tensors, so dropping them frees their memory.
    """
    return _offload(tree, compress, is_async=False)[1]


def offload_async(tree: Any, *, compress: bool = True) -> Ticket[Offloaded]:
    """Starts `offload`. The tensors may be dropped or written, as the sources of `to_async` may."""
    work, handle, guard = _offload(tree, compress, is_async=True)
    assert work is not None
    return guard.ticket(work, "an offload", handle)


def offload_checkpoint(
    path: Source,
    *,
    names: Iterable[str] | None = None,
    compress: bool = True,
    framework: str = "torch",
    dtype: Any = None,
    slices: Mapping[str, Any] | None = None,
) -> Offloaded:
    """Offloads a checkpoint's tensors, or `names`, holding little of it unpacked at any time.

    `dtype` and `slices` are as for `load`.
    """
    maker, cast = _frameworks.named(framework), read_float_dtype(dtype, "a checkpoint")
    checkpoint = open_checkpoint(path)
    wanted = Casts(checkpoint, cast).choose(names, slices or {})
    skeleton = {name: _Placeholder(index) for index, name in enumerate(wanted)}
    views = open_views(checkpoint, wanted, slices or {})
    dtypes: list[str] = []
    alike: dict[tuple[str, Shape], list[int]] = {}
    for index, reading in enumerate(wanted.values()):
        stored_dtype, shape = views.describe(index)
        dtypes.append(reading.dtype or stored_dtype)
        alike.setdefault((dtypes[-1], shape), []).append(index)
    kinds = [_Kind(maker, "cpu", *kind, indexes) for kind, indexes in alike.items()]
    stash, _ = _native.offload(views, compress, None, False, dtypes)
    return Offloaded(stash, Tree(skeleton), kinds, {})
