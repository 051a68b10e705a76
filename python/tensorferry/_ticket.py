"""Tickets, and a thread that finishes the work of those that are dropped."""

import atexit
import contextlib
import contextvars
import functools
import math
import os
import queue
import threading
import time
import traceback
import warnings
import weakref
from collections.abc import Callable
from typing import Any, Generic, TypeAlias, TypeVar

from . import _native
from ._errors import CancelledError, Error, TimedOutError

T = TypeVar("T")


class JointWork:
    """Any number of the library's tickets, which are waited for and cancelled as one."""

    def __init__(self, parts: list[_native.Ticket]) -> None:
        self._parts = parts

    def wait(self, seconds: float) -> bool:
        """False if any part is under way. The first failure is raised only once all have ended."""
        deadline = time.monotonic() + seconds
        for part in self._parts:
            with contextlib.suppress(Error):
                if not part.wait(deadline - time.monotonic()):
                    return False
        return all(part.wait(0) for part in self._parts)

    def cancel(self) -> None:
        for part in self._parts:
            part.cancel()


Work: TypeAlias = _native.Ticket | JointWork


class _Claim(weakref.ref[Any]):
    """A weak reference to a ticket whose outcome nobody has asked for yet."""

    work: Work
    what: str
    failure: str | None = None  # of the ticket's last step, which `work` does not know of
    warning: weakref.ref[Any] | None = None  # whose callback warns if the ticket is dropped


class _Reaper:
    """Holds work until its outcome is claimed. If it never is, a failure becomes a warning."""

    def __init__(self) -> None:
        self.unclaimed: dict[Work, _Claim] = {}
        self._dropped: queue.SimpleQueue[_Claim] = queue.SimpleQueue()
        self._has_thread = False
        self._lock = threading.Lock()

    def add(self, ticket: object, work: Work, what: str) -> _Claim:
        # The callback is C code. In Python code, as in a __del__, a Ctrl-C would be swallowed.
        claim = _Claim(ticket, self._dropped.put)
        claim.work, claim.what = work, what
        self.unclaimed[work] = claim
        if not self._has_thread:
            self._has_thread = _start_thread(self._settle_dropped, daemon=True)
        return claim

    def _settle_dropped(self) -> None:
        """Polls, so that a slow save does not hold the memory of the copies dropped after it."""
        pending: list[Work] = []
        while True:
            if pending:
                time.sleep(0.005)
            while not pending or not self._dropped.empty():
                pending.append(self._dropped.get().work)
            pending = [work for work in pending if not self._settle_if_ended(work)]

    def _settle_if_ended(self, work: Work) -> bool:
        with contextlib.suppress(Error):
            if not work.wait(0):
                return False
        self._settle(work)
        return True

    def _settle(self, work: Work) -> None:
        error = _await_failure(work)
        with self._lock:  # so that exit waits for a warning that the other thread has begun
            claim = self.unclaimed.get(work)
            if (
                claim
                and not isinstance(error, CancelledError)
                and (failure := error or claim.failure)
            ):
                message = f"{claim.what} failed, and nobody asked for its result: {failure}"
                try:
                    warnings.warn(message, RuntimeWarning, stacklevel=1)
                except RuntimeWarning as warning:  # a filter made it an error, with no caller
                    traceback.print_exception(warning)
            self.unclaimed.pop(work, None)

    def settle_all(self) -> None:
        for work in list(self.unclaimed):
            self._settle(work)


def _await_failure(work: Work) -> Error | None:
    try:
        work.wait(math.inf)
    except Error as error:
        return error.with_traceback(None)
    return None


def _start_thread(run: Callable[[], object], daemon: bool) -> bool:
    # Free-threaded Python would give the thread this caller's context, with its warning filters.
    in_new_context = functools.partial(contextvars.Context().run, run)
    try:
        threading.Thread(target=in_new_context, name="tensorferry-reaper", daemon=daemon).start()
    except RuntimeError:  # at exit there are no new threads, and none is needed
        return False
    return True


# The last one is this process's. A forked child must neither wait for nor free its parent's work.
_reapers = [_Reaper()]
os.register_at_fork(after_in_child=lambda: _reapers.append(_Reaper()))
atexit.register(lambda: _reapers[-1].settle_all())


def hold_up_exit(work: Work) -> None:
    """Waits on a thread, since a child of multiprocessing joins threads but skips exit handlers."""
    _start_thread(lambda: _await_failure(work), daemon=False)


class Ticket(Generic[T]):
    """Work that is under way. It goes on, and keeps its tensors alive, even if this is dropped."""

    __module__ = "tensorferry"

    def __init__(
        self, work: Work, what: str, finish: Callable[[], T], must_finish: bool = False
    ) -> None:
        self._work, self._what, self._reaper = work, what, _reapers[-1]
        self._finish: Callable[[], T] | None = finish
        self._lock = threading.Lock()
        claim = self._reaper.add(self, work, what)
        if must_finish:
            message = f"{what} has no effect, since its ticket was dropped unfinished"
            claim.warning = weakref.ref(self, lambda _: warnings.warn(message, RuntimeWarning, 1))

    def done(self) -> bool:
        """Whether it has ended, well or not. It never blocks."""
        try:
            if not self._work.wait(0):
                return False
            self._complete()
        except Error as error:
            if claim := self._reaper.unclaimed.get(self._work):
                claim.failure = str(error)
        else:
            self._claim()
        return True

    def result(self, timeout: float | None = None) -> T:
        """Waits, and gives the result or raises the failure. After a TimeoutError it goes on."""
        try:
            has_ended = self._work.wait(math.inf if timeout is None else timeout)
        except Error:
            self._claim()
            raise
        if not has_ended:
            raise TimedOutError(f"{self._what} is still under way after {timeout} s")
        self._claim()
        return self._complete()

    def cancel(self) -> None:
        """Asks it to stop, without waiting. If that was in time, `result` raises CancelledError."""
        self._work.cancel()

    def _claim(self) -> None:
        if claim := self._reaper.unclaimed.pop(self._work, None):
            claim.warning = None

    def _complete(self) -> T:
        with self._lock:
            if self._finish is not None:
                self._result = self._finish()
                self._finish = None  # which also releases the sources
        return self._result
