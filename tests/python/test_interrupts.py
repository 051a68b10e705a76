"""Wherever Ctrl-C lands, it reaches the program and nothing is left running."""

import itertools
import os
import signal
import sys
import threading
import time

import numpy as np
import pytest

import tensorferry as ferry

pytestmark = pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning")
PACKAGE = os.path.dirname(ferry.__file__)


def interrupt_each_line(run):
    """Calls `run` with Ctrl-C at the first line run in the package, then the second, and so on.

    Gives how many there were.
    """
    for chosen in itertools.count():
        lines = itertools.count()

        def trace(frame, event, _, chosen=chosen, lines=lines):
            if not frame.f_code.co_filename.startswith(PACKAGE):
                return None
            if event == "line" and next(lines) == chosen:
                raise KeyboardInterrupt
            return trace

        previous = sys.gettrace()
        try:
            sys.settrace(trace)
            run()
        except KeyboardInterrupt:
            continue
        finally:
            sys.settrace(previous)
        assert next(lines) <= chosen, "the interrupt was swallowed"
        return chosen


def await_no_prefetch_thread():
    deadline = time.monotonic() + 60
    while any(thread.name == "tensorferry-prefetch" for thread in threading.enumerate()):
        assert time.monotonic() < deadline
        time.sleep(0.001)


def test_in_a_prefetch_loop_that_is_left_early():
    def run():
        for _ in ferry.prefetch(itertools.repeat(np.ones(1)), "cpu"):
            break
        time.sleep(0)  # an interrupt that came as the loop was dropped is raised by now

    assert interrupt_each_line(run) > 20
    await_no_prefetch_thread()


def test_just_after_the_prefetch_thread_has_started(monkeypatch):
    start = threading.Thread.start

    def start_and_interrupt(thread):
        start(thread)
        signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr(threading.Thread, "start", start_and_interrupt)
    with pytest.raises(KeyboardInterrupt) as kept:  # whose traceback keeps the loop alive
        next(ferry.prefetch(itertools.count(), "cpu"))
    await_no_prefetch_thread()
    assert kept.traceback


@pytest.mark.parametrize("is_claimed", [False, True])
def test_as_a_ticket_is_dropped(is_claimed):
    def run():
        ticket = ferry.to_async(np.ones(1), "cpu", copy=True)
        if is_claimed:
            ticket.result()

    run()
    assert interrupt_each_line(run) > 5
