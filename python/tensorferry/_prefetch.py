"""`prefetch`: a thread that moves the next items of an iterable while this one is used."""

import atexit
import contextlib
import contextvars
import os
import queue
import threading
import weakref
from collections.abc import Callable, Generator, Iterable, Iterator
from typing import Any, Self

from . import _frameworks, _native
from ._conversion import read_conversion
from ._errors import InvalidError
from ._move import Choice, Move, Request, read_request
from ._results import Destination
from ._tree import Tree
from ._values import Layout

# The thread may be inside an iterable that never yields again, so nobody waits for it for good.
_GRACE_SECONDS = 5.0

_passes: "set[_Pass]" = set()
os.register_at_fork(after_in_child=_passes.clear)


class _Pass:
    """One run through the iterable."""

    def __init__(self, iterable: Iterable[Any], request: Request, depth: int) -> None:
        frameworks = _frameworks.in_use()
        device = Destination.choose(
            request.framework or next(iter(frameworks), _frameworks.FERRY), request.device
        ).device
        self._iterable, self._request = iterable, request._replace(device=device)
        self._feeders = [framework.feeder(device) for framework in frameworks]
        self._is_stopped = False
        self._pulling = threading.Lock()
        self._items: Iterator[Any] | None = self._begin(iterable)
        self._ready: queue.SimpleQueue[tuple[Any, list[Any]] | BaseException | None]
        self._ready = queue.SimpleQueue()
        # Each lets one more item move, after the work that its functions wait for.
        self._permits: queue.SimpleQueue[list[Callable[[], object]]] = queue.SimpleQueue()
        for _ in range(depth):
            self._permits.put([])
        self._thread = threading.Thread(
            target=contextvars.copy_context().run,
            args=(self._run,),
            name="tensorferry-prefetch",
            daemon=True,
        )
        _passes.add(self)
        self._thread.start()

    @staticmethod
    def _begin(iterable: Iterable[Any]) -> Iterator[Any]:
        """A DataLoader with persistent workers has only one iterator, which this takes over."""
        others = [other for other in list(_passes) if other._iterable is iterable]
        with contextlib.ExitStack() as locks:
            for other in sorted(others, key=id):
                locks.enter_context(other._pulling)
            items = iter(iterable)
            for other in others:
                other._items = None if other._items is items else other._items
        return items

    def _run(self) -> None:
        try:
            if self._request.device != "cpu":  # or allocating would break the consumer's capture
                _native.relax_capture_mode(self._request.device)
            with contextlib.ExitStack() as contexts:
                for feeder in self._feeders:
                    contexts.enter_context(feeder.producing())
                while self._move_next():
                    pass
            self._ready.put(None)
        except BaseException as error:  # noqa: BLE001 (the consumer raises it)
            self._ready.put(error)
        finally:
            _passes.discard(self)
            self._items = None

    def _move_next(self) -> bool:
        waits = self._permits.get()
        with self._pulling:
            if self._items is None:
                raise InvalidError("a later loop has taken over the iterable's only iterator")
            item = self if self._is_stopped else next(self._items, self)
        if item is self or self._is_stopped:
            return False
        for wait in waits:  # or memory would fill up as far as the host runs ahead of the GPU
            wait()
        tree = Tree(item)
        with contextlib.ExitStack() as contexts:
            for feeder in self._feeders if any(map(_frameworks.has_own_to, tree.types)) else ():
                contexts.enter_context(feeder.moving_objects())
            move = Move(tree, self._request)
            move.run()
            result = move.result()
        for feeder in self._feeders:
            feeder.finish()
        self._ready.put((result, move.leaves))
        return True

    def take(self) -> list[Any]:
        """The next item in a list, which is empty at the end."""
        arrival = self._ready.get()
        if isinstance(arrival, BaseException):
            raise arrival
        if arrival is None:
            return []
        waits = [feeder.hand_over(arrival[1]) for feeder in self._feeders]
        self._permits.put([wait for wait in waits if wait is not None])
        return [arrival[0]]

    def stop(self) -> None:
        self._is_stopped = True
        self._permits.put([])
        if self._thread is not threading.current_thread():  # the collector runs on any thread
            self._thread.join(_GRACE_SECONDS)


@atexit.register
def _stop_all() -> None:
    for running in list(_passes):
        running.stop()


def _iterate(iterable: Iterable[Any], request: Request, depth: int) -> Generator[Any, None, None]:
    running = _Pass(iterable, request, depth)
    try:
        while taken := running.take():
            yield taken.pop()  # so that only the consumer keeps it alive
    finally:
        running.stop()


class Prefetcher:
    """What `prefetch` gives. Each loop over it goes through the iterable anew."""

    __module__ = "tensorferry"

    def __init__(self, iterable: Iterable[Any], request: Request, depth: int) -> None:
        self._iterable, self._request, self._depth = iterable, request, depth
        self._loops: weakref.WeakSet[Generator[Any, None, None]] = weakref.WeakSet()
        self._begun: Iterator[Any] | None = None  # by next()

    def __iter__(self) -> Iterator[Any]:
        if self._begun is not None:
            begun, self._begun = self._begun, None
            return begun
        loop = _iterate(self._iterable, self._request, self._depth)
        self._loops.add(loop)
        return loop

    def __next__(self) -> Any:
        loop = iter(self)
        item = next(loop)
        self._begun = loop
        return item

    def __len__(self) -> int:
        return len(self._iterable)  # type: ignore[arg-type]

    def __bool__(self) -> bool:
        return True

    def close(self) -> None:
        """Stops the loops that are under way. Leaving a loop does that too."""
        self._begun = None
        for loop in list(self._loops):
            loop.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def prefetch(
    iterable: Iterable[Any],
    device: Any,
    *,
    depth: int = 2,
    dtype: Any = None,
    layout: str | Layout | None = None,
    scale: Any = None,
    bias: Any = None,
    channel_axis: int = 1,
    only: Choice | None = None,
    slabs: bool = False,
    framework: str | None = None,
) -> Prefetcher:
    """Gives `to(item, device, ...)` for each item, with up to `depth` moved ahead of their use.

    Tensors are always copied, so the iterable may reuse its buffers, and the items may be kept. It
    runs on another thread, so it must not share state with the loop, such as a global random
    generator. Its exceptions come out in their turn.
    """
    if not isinstance(depth, int) or depth < 1:
        raise InvalidError(f"depth must be 1 or more, not {depth!r}")
    conversion = read_conversion(dtype, layout, scale, bias, channel_axis)
    request = read_request(device, conversion, only, slabs, framework, copy=True)
    return Prefetcher(iterable, request, depth)
