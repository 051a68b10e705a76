"""Tied tensors: several names for one tensor, or for a tensor and a part of it."""

import functools
from collections.abc import Container, Iterator
from typing import Any, NamedTuple

from . import _views
from ._errors import InvalidError
from ._values import loaded_class


class Span(NamedTuple):
    """The bytes of its storage from a tensor's first element to the end of its last."""

    begin: int
    end: int
    is_dense: bool
    name: str


def conflict(first: str, second: str) -> InvalidError:
    return InvalidError(
        f"{first!r} and {second!r} share memory, but the checkpoint has different values for "
        "them: untie them, or drop one with rename="
    )


class Ties:
    """Which of some named tensors share memory. Partial views are found among PyTorch's only."""

    def __init__(self, tensors: dict[str, Any]) -> None:
        by_identity: dict[int, list[str]] = {}
        for name, tensor in tensors.items():
            by_identity.setdefault(id(tensor), []).append(name)
        # The names of each distinct view, by the first of them.
        self._names = {names[0]: names for names in by_identity.values()}
        self._overlaps: list[list[Span]] = []

        torch_tensor = loaded_class("torch", "Tensor")
        of_torch = {n: tensors[n] for n in self._names if isinstance(tensors[n], torch_tensor)}
        if not of_torch:
            self._join_aliases({name: tensors[name] for name in self._names})
            return
        from ._torch.storage import find_overlaps, is_ordinary

        ordinary = {name: tensor for name, tensor in of_torch.items() if is_ordinary(tensor)}
        others = {name: tensors[name] for name in self._names if name not in of_torch}
        self._join_aliases({n: t for n, t in ordinary.items() if not t.is_meta} | others)
        self._overlaps = find_overlaps({n: t for n, t in ordinary.items() if n in self._names})

    def _join_aliases(self, tensors: dict[str, Any]) -> None:
        names = list(tensors)
        for index, first in _views.read_named(tensors).aliases():
            self._names[names[first]] += self._names.pop(names[index])

    def are_aliases(self, first: str, second: str) -> bool:
        """Whether both name the same view of the same memory."""
        return self._firsts.get(first, first) == self._firsts.get(second, second)

    @functools.cached_property
    def _firsts(self) -> dict[str, str]:
        return {name: names[0] for names in self.aliases() for name in names}

    def aliases(self) -> Iterator[list[str]]:
        """The names of each view that has several."""
        return (names for names in self._names.values() if len(names) > 1)

    def overlaps(self) -> Iterator[list[str]]:
        """The names of each group of different views whose spans overlap."""
        for spans in self._overlaps:
            yield [name for span in spans for name in self._names[span.name]]

    def holders(self, present: Container[str]) -> dict[str, str]:
        """For each name that needs no values of its own, the `present` name that holds them.

        If several names could hold each other's values, the first in sorted order is chosen.
        """

        def choose(names: list[str]) -> str | None:
            return min((name for name in names if name in present), default=None)

        holders: dict[str, str] = {}
        for names in self.aliases():
            if (holder := choose(names)) is not None:
                holders |= {name: holder for name in names if name != holder}
        for spans in self._overlaps:
            whole = {s: choose(self._names[s.name]) if s.is_dense else None for s in spans}
            holder, end = None, 0
            for span in sorted(spans, key=lambda s: (s.begin, -s.end, not whole[s], whole[s])):
                if holder is not None and span.end <= end:
                    holders |= dict.fromkeys(self._names[span.name], holder)
                elif whole[span] is not None:
                    holder, end = whole[span], span.end
        return holders
