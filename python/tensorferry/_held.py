"""Keeping the sources of non-blocking copies alive until their streams have read them."""

import contextlib
import os
import queue
import threading
import time
from collections import deque

from . import _native

_SWEEP_SECONDS = 0.02
_IDLE_SWEEPS = 100  # before the thread sleeps, since waking it takes longer than queueing a copy


class _Holder:
    """Each call releases the sources of earlier ones, and a thread releases those of the last.

    The reaper of dropped tickets would not do: it takes the GIL for each, so a loop outruns it.
    """

    def __init__(self) -> None:
        self._tickets: deque[_native.Ticket] = deque()  # oldest first
        self._sweeping = threading.Lock()
        self._wake_ups: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._has_thread = False
        self._is_awake = False

    def add(self, ticket: _native.Ticket) -> None:
        self._tickets.append(ticket)
        self._release_oldest()
        self._start_thread()
        if not self._is_awake:
            self._wake_ups.put(None)

    def _release_oldest(self) -> None:
        if self._sweeping.locked():  # perhaps by the code that a signal handler has interrupted
            return
        with self._sweeping:
            while len(self._tickets) > 1 and self._tickets[0].has_ended():
                self._tickets.popleft()

    def _release_all_ended(self) -> None:
        """Looks past the oldest, so that a slow stream does not hold the sources of another."""
        with self._sweeping:
            for _ in range(len(self._tickets)):
                if self._tickets[0].has_ended():
                    self._tickets.popleft()
                else:
                    self._tickets.rotate(-1)

    def _start_thread(self) -> None:
        if not self._has_thread:
            with contextlib.suppress(RuntimeError):  # at exit there are no new threads
                threading.Thread(target=self._sweep, name="tensorferry-holder", daemon=True).start()
                self._has_thread = True

    def _sweep(self) -> None:
        while True:
            self._wake_ups.get()
            self._is_awake = True  # only this thread sets it, so no interrupt can leave it wrong
            idle_sweeps = 0
            while idle_sweeps < _IDLE_SWEEPS:
                time.sleep(_SWEEP_SECONDS)
                idle_sweeps = 0 if self._tickets else idle_sweeps + 1
                self._release_all_ended()
            while not self._wake_ups.empty():
                self._wake_ups.get()
            self._is_awake = False  # before the check, so that no `add` goes unseen
            if self._tickets:
                self._wake_ups.put(None)


# The last one is this process's. A forked child must neither wait for nor free its parent's work.
_holders = [_Holder()]
os.register_at_fork(after_in_child=lambda: _holders.append(_Holder()))


def hold(ticket: _native.Ticket) -> None:
    """Keeps a ticket from `Transfer.queue`, and so its sources, until it has ended."""
    _holders[-1].add(ticket)
