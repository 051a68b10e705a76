"""Taking a tree apart into its leaves, and building the same tree around other ones."""

import copy
import dataclasses
import functools
import operator
from collections import UserDict, UserList, deque
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple, TypeAlias

from ._errors import InvalidError
from ._values import loaded_class

Flatten: TypeAlias = Callable[[Any], tuple[Mapping[Any, Any], Any]]
Unflatten: TypeAlias = Callable[[dict[Any, Any], Any], Any]

_Sequence: TypeAlias = list | tuple | deque | UserList  # type: ignore[type-arg]

_registered: dict[type, tuple[Flatten, Unflatten]] = {}


def register_container(cls: type, flatten: Flatten, unflatten: Unflatten) -> None:
    """Makes trees look inside the instances of `cls` and of its subclasses.

    `flatten(instance)` gives a dict of the children, and a context of whatever else it takes to
    make an instance. `unflatten(children, context)` makes one around a dict of other children.
    """
    if not isinstance(cls, type) or cls in (object, dict, list, tuple):
        raise InvalidError(f"{cls!r} cannot be registered as a container: give a class of your own")
    if not (callable(flatten) and callable(unflatten)):
        raise InvalidError(
            f"flatten and unflatten must be functions, not {flatten!r} and {unflatten!r}"
        )
    _registered[cls] = flatten, unflatten
    registered_class.cache_clear()
    _is_branch.cache_clear()


@functools.lru_cache(maxsize=256)
def registered_class(kind: type) -> type | None:
    """The class, or the base of it, that was registered."""
    return next((base for base in kind.__mro__ if base in _registered), None)


def find_unflatten(is_wanted: Callable[[type], bool]) -> Unflatten | None:
    return next((_registered[kind][1] for kind in reversed(_registered) if is_wanted(kind)), None)


class _Flattened(dict[Any, Any]):
    """The children of a registered container, which stand for that container in a walk."""

    unflatten: Unflatten
    context: Any


def _flatten(node: Any, flatten: Flatten, unflatten: Unflatten) -> _Flattened:
    parts = flatten(node)
    if not (isinstance(parts, tuple) and len(parts) == 2 and isinstance(parts[0], Mapping)):
        raise InvalidError(
            f"flatten must give a dict and a context for a {type(node).__name__}, but gave a "
            f"{type(parts).__name__}: return ({{key: child, ...}}, context)"
        )
    flattened = _Flattened(parts[0])
    flattened.unflatten, flattened.context = unflatten, parts[1]
    return flattened


@functools.lru_cache(maxsize=256)
def _is_branch(kind: type) -> bool:
    is_known = issubclass(kind, Mapping | _Sequence | SimpleNamespace) or dataclasses.is_dataclass(
        kind
    )
    return is_known or registered_class(kind) is not None


def _is_packed_sequence(node: Any) -> bool:
    return isinstance(node, loaded_class("torch.nn.utils.rnn", "PackedSequence"))


def _fields(node: Any) -> list[str]:
    if not dataclasses.is_dataclass(node):
        return list(vars(node))
    return [field.name for field in dataclasses.fields(node) if hasattr(node, field.name)]


def _keys(node: Any) -> Sequence[Any]:
    if isinstance(node, Mapping):
        return list(node.keys())
    if isinstance(node, _Sequence):
        return getattr(node, "_fields", range(len(node)))
    return _fields(node)


def _children(node: Any) -> Collection[Any]:
    if isinstance(node, Mapping):
        return node.values()
    if isinstance(node, _Sequence):
        return node
    return [getattr(node, name) for name in _fields(node)]


def is_sequence(node: Any) -> bool:
    return isinstance(node, _Sequence)


def open_branch(node: Any) -> tuple[Sequence[Any], Collection[Any], Any] | None:
    """A container's keys, its children, and its context if it is registered. None for a leaf."""
    kind: type = type(node)
    if not _is_branch(kind):
        return None
    if registered := registered_class(kind):
        node = _flatten(node, *_registered[registered])
    return _keys(node), _children(node), node.context if registered else None


def _remake(node: Any, keys: Sequence[Any], children: list[Any]) -> Any:
    """The container with other children. A copy keeps the rest, like a state dict's versions."""
    kind = type(node)
    if kind is list:
        return children
    if isinstance(node, tuple):
        if hasattr(node, "_make"):  # which skips a constructor that checks its tensors
            return node._make(children)
        return kind(*children) if hasattr(node, "_fields") else kind(children)
    if kind is not dict and isinstance(node, dict | UserDict | list | deque | UserList):
        remade = copy.copy(node)
        for key, child in zip(keys, children, strict=True):
            remade[key] = child
        return remade
    if isinstance(node, Mapping):
        return dict(zip(keys, children, strict=True))
    remade = copy.copy(node)
    for name, child in zip(keys, children, strict=True):
        object.__setattr__(remade, name, child)  # it may be frozen
    return remade


class _Branch(NamedTuple):
    node: Any
    keys: Sequence[Any]
    children: list[Any] | None  # None for a dict or a list, which is always rebuilt
    branches: "list[_Branch | None] | None"  # None if every child is a leaf


class Tree:
    def __init__(self, tree: Any) -> None:
        self.leaves: list[Any] = []
        self.types: set[type] = set()  # of the leaves
        self.host_only: list[int] = []  # the leaves that their container needs on the host
        self._root = self._walk(tree)

    @property
    def is_leaf(self) -> bool:
        return self._root is None

    def _walk(self, node: Any) -> _Branch | None:
        kind: type = type(node)
        if not _is_branch(kind):
            self.leaves.append(node)
            self.types.add(kind)
            return None
        if registered := registered_class(kind):
            node = _flatten(node, *_registered[registered])
        keys, children = _keys(node), _children(node)
        kept = None
        if not isinstance(node, dict | list):
            children = kept = list(children)  # a mapping may make its values anew each time
        types: set[type] = set(map(type, children))
        if any(map(_is_branch, types)):
            return _Branch(node, keys, kept, [self._walk(child) for child in children])
        if kept and _is_packed_sequence(node):
            self.host_only.append(len(self.leaves) + keys.index("batch_sizes"))
        self.leaves += children
        self.types |= types
        return _Branch(node, keys, kept, None)

    def names(self) -> list[str]:
        """For each leaf, the keys that lead to it, joined by dots."""
        if self._root is None:
            return [""]
        is_flat = self._root.branches is None
        return list(map(format, self._root.keys) if is_flat else _names(self._root, ""))

    def has_keys_of(self, other: "Tree") -> bool:
        """Whether both have the same keys in the same order, and so the same names."""
        return _have_same_keys(self._root, other._root)

    def rebuild(self, leaves: list[Any]) -> Any:
        return leaves[0] if self._root is None else _rebuild(self._root, leaves, 0, True)[0]

    def with_placeholders(self, leaves: list[Any]) -> "Tree":
        """The same tree around other leaves, which no registered container gets to see."""
        return Tree(leaves[0] if self._root is None else _rebuild(self._root, leaves, 0, False)[0])


def _have_same_keys(a: _Branch | None, b: _Branch | None) -> bool:
    if a is None or b is None:
        return a is b
    if a.branches is None or b.branches is None:
        return a.branches is b.branches and a.keys == b.keys
    return a.keys == b.keys and all(map(_have_same_keys, a.branches, b.branches))


def _names(branch: _Branch, prefix: str) -> Iterator[str]:
    for key, below in zip(branch.keys, branch.branches or [None] * len(branch.keys), strict=True):
        if below is None:
            yield f"{prefix}{key}"
        else:
            yield from _names(below, f"{prefix}{key}.")


def _rebuild(branch: _Branch, leaves: list[Any], at: int, unflattens: bool) -> tuple[Any, int]:
    if branch.branches is None:
        children = leaves[at : at + len(branch.keys)]
        at += len(children)
    else:
        children = []
        for below in branch.branches:
            child, at = (
                (leaves[at], at + 1) if below is None else _rebuild(below, leaves, at, unflattens)
            )
            children.append(child)
    if unflattens and isinstance(branch.node, _Flattened):
        by_key = dict(zip(branch.keys, children, strict=True))
        return branch.node.unflatten(by_key, branch.node.context), at
    # A container whose children are unchanged, such as a configuration, is returned itself.
    if branch.children is not None and all(map(operator.is_, children, branch.children)):
        return branch.node, at
    return _remake(branch.node, branch.keys, children), at
