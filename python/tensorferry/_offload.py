"""`offload`, and the handle that restores."""

import bisect
import functools
import math
from collections import Counter
from collections.abc import Iterable
from typing import Any, NamedTuple, NoReturn, TypeAlias

from . import _frameworks, _native, _views
from ._conversion import UNCHANGED
from ._errors import InvalidError, UnsupportedError, about
from ._frameworks.base import Framework, Memory
from ._guard import SourceGuard
from ._results import Destination, Results
from ._ticket import Ticket
from ._tree import Tree
from ._values import FilePath, Shape, read_device

# A new tensor takes some microseconds. From here on, a restore overlaps that with the link.
_MANY_TENSORS = 32
_MANY_BYTES = 32 << 20


class _Kind(NamedTuple):
    framework: Framework
    device: str
    dtype: str
    shape: Shape
    indexes: list[int]  # in the stash, ascending
    is_host_only: bool = False  # so a restore to a GPU leaves them on the host


# The places of leaves that are tied to a tensor of another framework, by its index and their own.
_ForeignAliases: TypeAlias = dict[tuple[int, Framework], list[int]]


class _Placeholder(int):
    """A tensor's index in the stash. It stands in the tree, which must not keep that alive."""

    __slots__ = ()


def _stand_in(device: str, dtype: str, shape: Shape) -> _native.Tensor:
    return _native.empty(device, dtype, shape, 1, False)[0]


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
    def _forms(self) -> tuple[list[tuple[str, Shape]], list[int]]:
        """The distinct dtypes and shapes, and which of them each placeholder has."""
        numbers: dict[tuple[str, Shape], int] = {}
        kinds = (self._kind_at[index] for index in self._indexes.values())
        each = [numbers.setdefault((kind.dtype, kind.shape), len(numbers)) for kind in kinds]
        return list(numbers), each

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
        return self._restore(device, into, framework, is_async=False)[1]

    def restore_async(
        self, device: Any = None, *, into: Any = None, framework: str | None = None
    ) -> Ticket[Any]:
        """Starts `restore`. It blocks for casts, strides, and tied tensors that need copies."""
        work, result = self._restore(device, into, framework, is_async=True)
        return Ticket(work or _native.Transfer().start(), "a restore", lambda: result)

    def _restore(
        self, device: Any, into: Any, framework: str | None, is_async: bool
    ) -> tuple[_native.Ticket | None, Any]:
        if into is None:
            return self._create(device, framework, is_async)
        if device is not None or framework is not None:
            raise InvalidError("into= decides the device and the framework: give neither")
        return self._fill(into, is_async), into

    def _create(
        self, device: Any, framework: str | None, is_async: bool
    ) -> tuple[_native.Ticket | None, Any]:
        """A large blocking call goes in growing ranges, each allocated while those before it cross."""
        place = None if device is None else read_device(device)
        maker = None if framework is None else _frameworks.named(framework)
        homes = [
            Destination.choose(maker or k.framework, "cpu" if k.is_host_only else place or k.device)
            for k in self._kinds
        ]
        count = len(self._kind_at)
        tensors: list[Any] = [None] * count
        step = count if is_async or self.nbytes < _MANY_BYTES else _MANY_TENSORS
        under_way, first = [], 0
        while True:
            end = min(first + max(first // 2, step), count)
            results = self._allocate(homes, first, end)
            groups = tuple(group for new in results for group in new.views())
            for new in results:
                tensors = new.collect(tensors)
            if end == count:
                break
            under_way.append(self._stash.restore(groups, True))
            first = end
        leaves = [tensors[x] if isinstance(x, _Placeholder) else x for x in self._tree.leaves]
        if maker is None:
            self._restore_foreign_aliases(place, leaves)
        tree = self._tree.rebuild(leaves)
        work = self._stash.restore(groups, is_async)
        for earlier in filter(None, under_way):
            earlier.wait(math.inf)
        return work, tree

    def _restore_foreign_aliases(self, device: str | None, leaves: list[Any]) -> None:
        for (index, framework), places in self._foreign_aliases.items():
            kind = self._kind_at[index]
            to = Destination.choose(framework, device or kind.device)
            new = Results(_native.Views([]), None, to, Memory.POOL)
            new.place([0], kind.dtype, kind.shape, None, UNCHANGED)
            self._stash.restore(tuple((views, [index]) for views, _ in new.views()), False)
            (tensor,) = new.collect([None])
            for place in places:
                leaves[place] = tensor

    def _allocate(self, homes: list[Destination], first: int, end: int) -> list[Results]:
        results = {to: Results(_native.Views([]), None, to, Memory.POOL) for to in set(homes)}
        for to, (_, _, dtype, shape, indexes, _) in zip(homes, self._kinds, strict=True):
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

    def _deal(self, views: _native.Views) -> tuple[list[int], dict[int, _native.Tensor]]:
        """Gives each destination its index in the stash, or -1 if another is the same memory.

        What the library cannot write as it is also gets a stand-in, to be copied from.
        """
        indexes, (forms, form_at) = list(self._indexes.values()), self._forms
        order = list(indexes)
        for at, original in views.aliases():
            if indexes[at] == indexes[original]:
                order[at] = -1
        awkward = set(views.scattered())
        if len(order) > len(self._kind_at):
            uses = Counter(order)
            awkward.update(at for at, index in enumerate(order) if uses[index] > 1)

        stand_ins = {}
        for alike, dtype, shape, _, place in views.kinds():
            is_exact = all(forms[n] == (dtype, shape) for n in {form_at[at] for at in alike})
            for at in awkward.intersection(alike) if is_exact else alike:
                kept_dtype, kept_shape = forms[form_at[at]]
                if shape != kept_shape:
                    name = list(self._indexes)[at]
                    raise InvalidError(f"{about(name)} has shape {shape}, not {kept_shape}")
                if order[at] >= 0 and (at in awkward or dtype != kept_dtype):
                    stand_ins[order[at]] = _stand_in(place, kept_dtype, shape)
        return order, stand_ins

    def _fill(self, into: Any, is_async: bool) -> _native.Ticket | None:
        targets, names = self._match(Tree(into)), list(self._indexes)
        _views.refuse_graphs(targets, names)
        to = _views.Destinations(targets, names, is_async)
        order, stand_ins = self._deal(to.views)
        if not stand_ins and not to.follow_ups:
            to.note_written()
            return self._stash.restore(((to.views, order),), is_async)

        copied = [at for at, index in enumerate(order) if index in stand_ins]
        sources = _native.Views(list(stand_ins.values()))
        later = _views.Destinations([targets[at] for at in copied], [names[at] for at in copied])
        transfer = _native.Transfer()
        places = {index: at for at, index in enumerate(stand_ins)}
        transfer.add(later.views, sources, [places[order[at]] for at in copied])
        direct = [-1 if index in stand_ins else index for index in order]
        to.note_written()
        self._stash.restore(((to.views, direct), (sources, list(stand_ins))), False)
        for follow_up in to.follow_ups:
            follow_up()
        later.fill(transfer)
        return None


def _read_dense(tensors: list[Any], names: list[str], is_async: bool) -> _native.Views:
    """Strided tensors are first copied, on their own devices."""
    views = _views.read(tensors, names, is_async)
    if not (scattered := set(views.scattered())):
        return views
    copies = {
        at: _stand_in(place, dtype, shape)
        for alike, dtype, shape, _, place in views.kinds()
        for at in scattered.intersection(alike)
    }
    transfer = _native.Transfer()
    transfer.add(_native.Views(list(copies.values())), views, list(copies))
    transfer.run()
    return _views.read(
        _views.replaced(tensors, list(copies), list(copies.values())), names, is_async
    )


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
            "give a module's state_dict(), or use tensorferry.torch.stream_layers"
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
    if aliases or snapshots or views.scattered():
        sources = _views.replaced(tensors, list(snapshots), list(snapshots.values()))
        views = _read_dense(sources, stored_names, is_async)
    stash, work = _native.offload(views, compress, None, is_async)

    leaves = list(
        _views.replaced(whole.leaves, stored, list(map(_Placeholder, range(len(stored)))))
    )
    foreign_aliases: _ForeignAliases = {}
    for at, original in aliases.items():
        placeholder = leaves[places[at]] = leaves[places[original]]
        own, hosts = (
            _frameworks.of_tensor_type(type(whole.leaves[places[i]])) for i in (at, original)
        )
        if own is not hosts:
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
    path: FilePath,
    *,
    names: Iterable[str] | None = None,
    compress: bool = True,
    framework: str = "torch",
) -> Offloaded:
    """Offloads a checkpoint's tensors, or `names`, holding little of it unpacked at any time."""
    maker = _frameworks.named(framework)
    checkpoint = _native.Checkpoint(path)
    wanted = checkpoint.names() if names is None else [names] if isinstance(names, str) else names
    skeleton = {name: _Placeholder(index) for index, name in enumerate(dict.fromkeys(wanted))}
    views = checkpoint.views(list(skeleton))
    kinds = [
        _Kind(maker, "cpu", dtype, shape, alike) for alike, dtype, shape, _, _ in views.kinds()
    ]
    return Offloaded(_native.offload(views, compress, None, False)[0], Tree(skeleton), kinds, {})
