"""Taking a tree apart into its leaves, and building the same tree around other ones."""

import copy
import dataclasses
import functools
import operator
from collections import UserDict
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple


@functools.lru_cache(maxsize=256)
def _is_branch(kind: type) -> bool:
    return issubclass(kind, Mapping | list | tuple) or dataclasses.is_dataclass(kind)


def _fields(node: Any) -> list[str]:
    return [field.name for field in dataclasses.fields(node) if hasattr(node, field.name)]


def _keys(node: Any) -> Sequence[Any]:
    if isinstance(node, Mapping):
        return list(node.keys())
    if isinstance(node, list | tuple):
        return getattr(node, "_fields", range(len(node)))
    return _fields(node)


def _children(node: Any) -> Collection[Any]:
    if isinstance(node, Mapping):
        return node.values()
    if isinstance(node, list | tuple):
        return node
    return [getattr(node, name) for name in _fields(node)]


def _remake(node: Any, keys: Sequence[Any], children: list[Any]) -> Any:
    """A copy keeps what else a container holds, such as a state dict's versions."""
    kind = type(node)
    if kind is list:
        return children
    if isinstance(node, tuple):
        return kind(*children) if hasattr(node, "_fields") else kind(children)
    if kind is not dict and isinstance(node, dict | UserDict | list):
        twin = copy.copy(node)
        for key, child in zip(keys, children, strict=True):
            twin[key] = child
        return twin
    if isinstance(node, Mapping):
        return dict(zip(keys, children, strict=True))
    twin = copy.copy(node)
    for name, child in zip(keys, children, strict=True):
        object.__setattr__(twin, name, child)  # it may be frozen
    return twin


class _Branch(NamedTuple):
    node: Any
    keys: Sequence[Any]
    children: list[Any] | None  # None for a dict or a list, which is always rebuilt
    branches: "list[_Branch | None] | None"  # None if every child is a leaf


class Tree:
    def __init__(self, tree: Any) -> None:
        self.leaves: list[Any] = []
        self.types: set[type] = set()  # of the leaves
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
        keys, children = _keys(node), _children(node)
        kept = None
        if not isinstance(node, dict | list):
            children = kept = list(children)  # a mapping may make its values anew each time
        types: set[type] = set(map(type, children))
        if any(map(_is_branch, types)):
            return _Branch(node, keys, kept, [self._walk(child) for child in children])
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
        return leaves[0] if self._root is None else _rebuild(self._root, leaves, 0)[0]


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


def _rebuild(branch: _Branch, leaves: list[Any], at: int) -> tuple[Any, int]:
    if branch.branches is None:
        children = leaves[at : at + len(branch.keys)]
        at += len(children)
    else:
        children = []
        for below in branch.branches:
            child, at = (leaves[at], at + 1) if below is None else _rebuild(below, leaves, at)
            children.append(child)
    # One that only happens to be a container, such as a configuration, passes through.
    if branch.children is not None and all(map(operator.is_, children, branch.children)):
        return branch.node, at
    return _remake(branch.node, branch.keys, children), at
