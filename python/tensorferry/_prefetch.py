"""`prefetch`: a thread that moves the next items of an iterable while this one is used."""

import atexit
import contextlib
import contextvars
import functools
import os
import queue
import threading
import weakref
from collections.abc import Iterable, Iterator
from typing import Any, Self

from . import _frameworks, _native, _randomness
from ._conversion import read_conversion
from ._errors import InvalidError
from ._move import Choice, Move, Request, read_request
from ._results import Destination
from ._tree import Tree
from ._values import Layout

# The thread may be inside an iterable that never yields again, so the wait for it is limited.
_GRACE_SECONDS = 5.0

_epochs: "set[_Epoch]" = set()
os.register_at_fork(after_in_child=_epochs.clear)


class _Epoch:
    """One run through the iterable.

    If the iterable draws from a global random generator, the epoch is in lockstep: the consumer
    waits while the iterable runs, so the draws of the two always come in the same order. The moves
    still overlap with the consumer's work.
    """

    def __init__(self, iterable: Iterable[Any], request: Request, depth: int) -> None:
        frameworks = _frameworks.in_use()
        device = Destination.choose(
            request.framework or next(iter(frameworks), _frameworks.FERRY), request.device
        ).device
        self._iterable, self._request = iterable, request._replace(device=device)
        self._hooks = [framework.prefetch_hooks(device) for framework in frameworks]
        self._is_stopped = False
        self._pulling = threading.Lock()
        self._items: Iterator[Any] | None = self._begin(iterable)
        self._ready: queue.SimpleQueue[tuple[Any, list[Any]] | BaseException | None]
        self._ready = queue.SimpleQueue()
        # A permit lets one more item move. It is a list of functions that wait for the consumer.
        self._permits: queue.SimpleQueue[Any] = queue.SimpleQueue()
        for _ in range(depth):
            self._permits.put([])
        # None until the first item shows whether the iterable draws random numbers.
        self._is_lockstep: bool | None = _randomness.runs_transforms_here(iterable) or None
        # In lockstep: True for each item that was taken from the iterable, and False at the end.
        self._pulls: queue.SimpleQueue[bool] = queue.SimpleQueue()
        self._pulls_ahead = depth  # permitted, and not yet seen in `_pulls`
        self._loop_references: list[weakref.ref[Any]] = []
        self._thread = threading.Thread(
            target=contextvars.copy_context().run,
            args=(self._run,),
            name="tensorferry-prefetch",
            daemon=True,
        )

    def start(self, loop: object) -> None:
        """Runs until `stop`, or until `loop` is dropped."""
        # The first callback is C code, so it ends the thread even if a Ctrl-C cuts the other short.
        self._loop_references = [
            weakref.ref(loop, self._permits.put),
            weakref.ref(loop, functools.partial(_native.call_finalizer, self.stop)),
        ]
        _epochs.add(self)
        self._thread.start()

    @staticmethod
    def _begin(iterable: Iterable[Any]) -> Iterator[Any]:
        """A DataLoader with persistent workers has only one iterator, which this takes over."""
        others = [other for other in list(_epochs) if other._iterable is iterable]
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
                for hooks in self._hooks:
                    contexts.enter_context(hooks.producing())
                while self._move_next():
                    pass
            self._ready.put(None)
        except BaseException as error:  # noqa: BLE001 (the consumer raises it)
            self._ready.put(error)
        finally:
            self._pulls.put(False)
            self._release()

    def _release(self) -> None:
        _epochs.discard(self)
        self._items, self._loop_references = None, []

    def _is_wanted(self) -> bool:
        return not self._is_stopped and all(loop() for loop in self._loop_references)

    def _pull(self) -> Any:
        """The next item, or `self` at the end."""
        with self._pulling:
            if self._items is None:
                raise InvalidError(
                    "a later loop has taken over the iterable's only iterator: finish one loop "
                    "before the next, or give each a loader of its own"
                )
            if not self._is_wanted():
                return self
            if self._is_lockstep is None:  # the consumer is waiting for this first item
                before = _randomness.global_state()
                item = next(self._items, self)
                self._is_lockstep = _randomness.global_state() != before
            else:
                item = next(self._items, self)
        if self._is_lockstep:
            self._pulls.put(True)
        return item

    def _move_next(self) -> bool:
        waits = self._permits.get()
        item = self._pull()
        if item is self or not self._is_wanted():
            return False
        for wait in waits:  # or memory would fill up as far as the host runs ahead of the GPU
            wait()
        tree = Tree(item)
        with contextlib.ExitStack() as contexts:
            for hooks in self._hooks if any(map(_frameworks.has_own_to, tree.types)) else ():
                contexts.enter_context(hooks.moving_objects())
            move = Move(tree, self._request)
            move.run()
            result = move.result()
        for hooks in self._hooks:
            hooks.finish()
        self._ready.put((result, move.leaves))
        return True

    def take(self) -> list[Any]:
        """The next item in a list, which is empty at the end."""
        arrival = self._ready.get()
        if isinstance(arrival, BaseException):
            try:
                raise arrival
            finally:
                del arrival  # or its traceback would keep the iterable alive, in a cycle
        if arrival is None:
            return []
        waits = [hooks.hand_over(arrival[1]) for hooks in self._hooks]
        self._permits.put([wait for wait in waits if wait is not None])
        if self._is_lockstep:
            self._await_pulls()
        return [arrival[0]]

    def _await_pulls(self) -> None:
        self._pulls_ahead += 1
        while self._pulls_ahead > 0 and self._is_lockstep:
            self._is_lockstep = self._pulls.get()
            self._pulls_ahead -= 1

    def stop(self) -> None:
        self._is_stopped = True
        self._permits.put([])
        if not self._thread.is_alive():  # it may never have started
            self._release()
        elif self._thread is not threading.current_thread():  # the collector runs on any thread
            self._thread.join(_GRACE_SECONDS)


@atexit.register
def _stop_all() -> None:
    for running in list(_epochs):
        running.stop()


class _Loop:
    """The iterator of one epoch. A generator would swallow a Ctrl-C that came as it was dropped."""

    def __init__(self, iterable: Iterable[Any], request: Request, depth: int) -> None:
        self._arguments: tuple[Iterable[Any], Request, int] | None = (iterable, request, depth)
        self._epoch: _Epoch | None = None

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        try:
            if self._arguments is not None:
                self._epoch, self._arguments = _Epoch(*self._arguments), None
                self._epoch.start(self)
            if self._epoch is not None and (taken := self._epoch.take()):
                return taken[0]
            raise StopIteration
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        if (running := self._epoch) is not None:
            running.stop()
        self._epoch = self._arguments = None


class Prefetcher:
    """What `prefetch` gives. Each loop over it goes through the iterable anew."""

    __module__ = "tensorferry"

    def __init__(self, iterable: Iterable[Any], request: Request, depth: int) -> None:
        self._iterable, self._request, self._depth = iterable, request, depth
        self._loops: list[weakref.ref[_Loop]] = []  # a WeakSet's callback could swallow a Ctrl-C
        self._begun: Iterator[Any] | None = None  # by next()

    def __iter__(self) -> Iterator[Any]:
        if self._begun is not None:
            begun, self._begun = self._begun, None
            return begun
        loop = _Loop(self._iterable, self._request, self._depth)
        self._loops = [*(other for other in self._loops if other()), weakref.ref(loop)]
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
        for reference in self._loops:
            if loop := reference():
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

    Tensors are always copied, so the iterable may reuse its buffers, and the items may be kept. The
    iterable runs on another thread, and its exceptions are raised in order with its items. If it is
    a DataLoader without workers, or its first item draws from a global random generator, it runs
    only while the loop waits for an item, so a seeded run gives the same values each time.
    """
    if not isinstance(depth, int) or depth < 1:
        raise InvalidError(f"depth must be 1 or more, not {depth!r}")
    conversion = read_conversion(dtype, layout, scale, bias, channel_axis)
    request = read_request(device, conversion, only, slabs, framework, copy=True)
    return Prefetcher(iterable, request, depth)
