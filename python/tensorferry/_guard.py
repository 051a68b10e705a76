"""Keeping a later write to a source out of the result of an asynchronous call."""

import math
from collections.abc import Callable
from typing import Any, TypeVar

from . import _frameworks, _native, _views
from ._errors import InvalidError, about
from ._frameworks.base import Framework
from ._ticket import Ticket
from ._views import Indexes

T = TypeVar("T")


class SourceGuard:
    """Call `protect` for the sources, `watch` once the work has started, and `check` at its end.

    `names` gives the name of each source. It is called only to report a write.
    """

    def __init__(self, names: Callable[[], list[str]], may_snapshot: bool = True) -> None:
        self._names, self._may_snapshot = names, may_snapshot
        self._watched: list[tuple[Framework, Any, int]] = []  # each with its index in `names()`
        self._versions: list[int] = []
        self._must_wait = False

    def protect(self, sources: list[Any], indexes: Indexes | None = None) -> dict[int, Any]:
        """Gives the snapshots to read instead of some sources, by their position in `sources`.

        `indexes` are those of the sources' names, if `sources` is only a part of them.
        """
        snapshots: dict[int, Any] = {}
        for kind, alike in _views.group_by_type(sources).items():
            framework, tensors = _frameworks.of_tensor_type(kind), _views.pick(sources, alike)
            protection = framework.protect(tensors, self._may_snapshot)
            snapshots |= {alike[at]: snapshot for at, snapshot in protection.snapshots.items()}
            for at in protection.watched:
                index = indexes[alike[at]] if indexes else alike[at]
                self._watched.append((framework, tensors[at], index))
            self._must_wait |= protection.must_wait
        return snapshots

    def read(self, sources: list[Any], views: _native.Views) -> _native.Views:
        """Protects all `sources`, which `views` describes, and gives the views to read."""
        if not (snapshots := self.protect(sources)):
            return views
        protected = _views.replaced(sources, list(snapshots), list(snapshots.values()))
        return _views.read(protected, self._names(), is_async=True)

    def ticket(self, work: _native.Ticket, what: str, result: T) -> Ticket[T]:
        """Watches `work`, and gives a ticket for `result` that makes the check."""

        def finish() -> T:
            self.check()
            return result

        self.watch(work)
        return Ticket(work, what, finish)

    def watch(self, work: _native.Ticket) -> None:
        if self._must_wait:
            work.wait(math.inf)
        else:
            self._versions = [framework.version(tensor) for framework, tensor, _ in self._watched]

    def check(self) -> None:
        for (framework, tensor, index), version in zip(self._watched, self._versions, strict=False):
            if framework.version(tensor) != version:
                raise InvalidError(
                    f"{about(self._names()[index])} was written before its ticket was done, so the "
                    "copy may hold some of the new values: call result() before the write"
                )
