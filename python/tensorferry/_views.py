"""Describing tensors of any mix of frameworks to the library."""

import functools
import operator
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

from . import _frameworks, _held, _native
from ._errors import InvalidError, UnsupportedError, about, abridge, expected_tensor, name_clash
from ._frameworks.base import Framework
from ._tree import Tree
from ._values import read_dtype

Indexes: TypeAlias = Sequence[int]


def group_by_type(leaves: list[Any], types: set[type] | None = None) -> Mapping[type, Indexes]:
    """The indexes of each type's leaves. Giving the `types` that occur saves a visit to each."""
    types = types or set(map(type, leaves))
    if len(types) == 1:
        return dict.fromkeys(types, range(len(leaves)))
    groups: dict[type, list[int]] = {}
    for index, leaf in enumerate(leaves):
        groups.setdefault(type(leaf), []).append(index)
    return groups


def pick(items: list[Any], indexes: Indexes) -> list[Any]:
    """The items at `indexes`, which ascend. If that is all of them, it is `items` itself."""
    return items if len(indexes) == len(items) else [items[index] for index in indexes]


def replaced(items: list[Any], indexes: Indexes, values: list[Any]) -> list[Any]:
    """`items` with `values` at those distinct indexes. Neither list is changed."""
    if not indexes:
        return items
    if len(indexes) == len(items) and (isinstance(indexes, range) or indexes == sorted(indexes)):
        return values  # each copy of a list has to visit every tensor
    merged = list(items)
    for index, value in zip(indexes, values, strict=True):
        merged[index] = value
    return merged


def distinct_names(tree: Tree) -> list[str]:
    names = tree.names()
    if len(set(names)) < len(names):
        twice = [name for name, count in Counter(names).items() if count > 1]
        raise name_clash(twice)
    return names


def by_name(tree: Tree) -> dict[str, Any]:
    return dict(zip(distinct_names(tree), tree.leaves, strict=True))


def require_names(leaves: Mapping[str, Any], names: list[str], side: str) -> None:
    if lacking := [name for name in names if name not in leaves]:
        raise InvalidError(
            f"the trees differ: the {side} lacks {abridge(lacking)}. Give both the same keys"
        )


def refuse_hidden_tensors(tree: Tree) -> None:
    """Refuses a module or the like, whose tensors a call would otherwise silently skip."""
    if hiding := set(filter(_frameworks.has_own_to, tree.types)):
        index = next(i for i, leaf in enumerate(tree.leaves) if type(leaf) in hiding)
        leaf = tree.leaves[index]
        remedy = (
            "give its state_dict()" if _frameworks.is_module(leaf) else "use register_container"
        )
        name = "the tree" if tree.is_leaf else repr(tree.names()[index])
        raise UnsupportedError(
            f"{name} is a {type(leaf).__name__}, which hides its tensors: {remedy}"
        )


def match(dst: Any, src: Any, sides: tuple[str, str]) -> tuple[list[Any], list[Any], list[str]]:
    """Pairs tensors by their place in the trees, so the order of a dict does not matter."""
    targets, sources = Tree(dst), Tree(src)
    if targets.is_leaf and sources.is_leaf:
        return [dst], [src], [""]
    refuse_hidden_tensors(targets)
    refuse_hidden_tensors(sources)
    if targets.is_leaf or sources.is_leaf:
        raise InvalidError(
            f"the trees differ: got {type(dst).__name__} as the {sides[0]} and "
            f"{type(src).__name__} as the {sides[1]}. Give two tensors, or two containers with "
            "the same keys"
        )
    to, of = by_name(targets), by_name(sources)
    names = [name for name in to | of if is_tensor(to.get(name)) or is_tensor(of.get(name))]
    for side, leaves in zip(sides, (to, of), strict=True):
        require_names(leaves, names, side)
    return [to[name] for name in names], [of[name] for name in names], names


def is_tensor(leaf: Any) -> bool:
    framework = _frameworks.of(leaf)
    return framework is not None and not framework.non_numeric([leaf])


def tensors_among(leaves: list[Any]) -> list[int]:
    """The indexes of the leaves that pass `is_tensor`, found a type at a time."""
    found: set[int] = set()
    for kind, indexes in group_by_type(leaves).items():
        if framework := _frameworks.of_type(kind):
            found.update(indexes)
            found -= {indexes[at] for at in framework.non_numeric(pick(leaves, indexes))}
    return sorted(found)


def refuse_graphs(tensors: list[Any], names: list[str], types: set[type] | None = None) -> None:
    for kind, indexes in group_by_type(tensors, types).items():
        framework = _frameworks.of_tensor_type(kind)
        for at in framework.needing_grad(pick(tensors, indexes)):
            raise UnsupportedError(
                f"{about(names[indexes[at]])} needs a gradient, which this call does not record: "
                "use torch.no_grad(), or tensorferry.to"
            )


def named_tensors(tensors: Any) -> dict[str, Any]:
    tree = Tree(tensors)
    if tree.is_leaf:
        raise UnsupportedError(f"tensors need names: give a dict, not a {type(tensors).__name__}")
    return by_name(tree)


def _framework_of(tensor: Any, name: str) -> Framework:
    framework = _frameworks.FERRY if isinstance(tensor, bytes) else _frameworks.of(tensor)
    if framework is None:
        remedy = ": give its state_dict()" if _frameworks.is_module(tensor) else ""
        raise UnsupportedError(expected_tensor(name, tensor) + remedy)
    return framework


def _check(reason: str | None, name: str) -> None:
    if reason is not None:
        raise UnsupportedError(f"{about(name)} is not supported here: {reason}")


def _read(
    tensors: list[Any], names: list[str] | None, is_async: bool, by_type: Mapping[type, Indexes]
) -> tuple[_native.Views, list[Any]]:
    """Also gives the tensors that it read, with a copy for each negative or conjugate view."""
    shown = names or [""] * len(tensors)
    groups = [(_framework_of(tensors[at[0]], shown[at[0]]), at) for at in by_type.values()]
    try:
        plain = exposed = tensors
        for framework, indexes in groups:
            _check(framework.why_opaque(type(tensors[indexes[0]])), shown[indexes[0]])
            alike = framework.unnegated(pick(tensors, indexes))
            plain = replaced(plain, indexes, alike)
            exposed = replaced(exposed, indexes, framework.expose(alike, is_async))
        views = _native.Views(exposed, names)
    except Exception:
        for tensor, name in zip(tensors, shown, strict=True):
            _check(_framework_of(tensor, name).why_unreadable(tensor), name)
        raise
    if views.has_complex():
        resolved = [_framework_of(tensor, "").unconjugated(tensor) for tensor in plain]
        if not all(map(operator.is_, resolved, plain)):
            return _read(resolved, names, is_async, by_type)
    for framework, indexes in groups:
        framework.follow(views, pick(plain, indexes))
    return views, plain


def read(
    tensors: list[Any],
    names: list[str] | None,
    is_async: bool = False,
    types: set[type] | None = None,
) -> _native.Views:
    return _read(tensors, names, is_async, group_by_type(tensors, types))[0]


def note_queued(tensors: list[Any]) -> None:
    for kind, indexes in group_by_type(tensors).items():
        _frameworks.of_tensor_type(kind).note_queued(pick(tensors, indexes))


def read_named(tensors: Mapping[str, Any]) -> _native.Views:
    return read(list(tensors.values()), list(tensors))


def dtype_of(tensor: Any, name: str) -> str | None:
    """Also for PyTorch's tensors that cannot be read, such as meta and lazy ones."""
    if isinstance(getattr(tensor, "is_meta", None), bool):
        return read_dtype(tensor.dtype)
    return read([tensor], [name]).describe(0)[0]


class Destinations:
    """Existing tensors that are about to be written."""

    def __init__(self, tensors: list[Any], names: list[str], is_async: bool = False) -> None:
        self._tensors, self._by_type = tensors, group_by_type(tensors)
        # To be called after the write. Each copies a stand-in to a tensor that cannot be written.
        self.follow_ups: list[Callable[[], object]] = []
        written = tensors
        for indexes in self._by_type.values():
            framework = _framework_of(tensors[indexes[0]], names[indexes[0]])
            if reason := framework.why_unwritable():
                raise InvalidError(f"{about(names[indexes[0]])} cannot be written: {reason}")
            written = replaced(written, indexes, framework.stand_ins(pick(tensors, indexes)))
        self.views, written = _read(written, names, is_async, self._by_type)
        if written is not tensors:
            self.follow_ups = [
                functools.partial(_framework_of(tensor, "").assign, tensor, stand_in)
                for tensor, stand_in in zip(tensors, written, strict=True)
                if stand_in is not tensor
            ]

    def note_written(self) -> None:
        for kind, indexes in self._by_type.items():
            _frameworks.of_tensor_type(kind).note_written(pick(self._tensors, indexes))

    def fill(self, transfer: _native.Transfer, non_blocking: bool = False) -> None:
        self.note_written()  # first, since a failure may come halfway
        frameworks = map(_frameworks.of_tensor_type, self._by_type)
        if non_blocking and all(framework.has_current_stream() for framework in frameworks):
            transfer.queue(_held.hold)
        else:
            transfer.run()
        for follow_up in self.follow_ups:
            follow_up()
