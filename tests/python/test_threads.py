"""Threads that share the package's objects. `make test-free-threaded` runs this with no GIL."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from support import IS_FREE_THREADED, assert_same, assert_same_dicts, run_python

import tensorferry as ferry
from tensorferry import _native

THREADS = 6
ROUNDS = 300 if IS_FREE_THREADED else 10


def in_threads(work, rounds=ROUNDS):
    """Calls `work(thread, round)`, with the threads starting each round together."""
    barrier = threading.Barrier(THREADS)

    def run(thread):
        try:
            for number in range(rounds):
                barrier.wait()
                work(thread, number)
        except threading.BrokenBarrierError:  # the thread that broke it reports why
            pass
        except BaseException:
            barrier.abort()
            raise

    with ThreadPoolExecutor(THREADS) as pool:
        list(pool.map(run, range(THREADS)))


@pytest.mark.skipif(not IS_FREE_THREADED, reason="this Python has a GIL")
def test_importing_leaves_the_gil_off():
    done = run_python("import sys; print(sys._is_gil_enabled())")
    assert (done.stdout, done.stderr) == ("False\n", "")


def test_the_first_callers_warning_filters_do_not_outlast_it():
    done = run_python("""
        import time, warnings
        from tensorferry._ticket import Ticket
        class Failed:
            def wait(self, seconds):
                raise ferry.Error("it broke")
        with warnings.catch_warnings(action="ignore"):
            ferry.to_async(np.ones(9), "cpu", copy=True).result()
        seen = []
        warnings.showwarning = lambda message, *_: seen.append(message)
        Ticket(Failed(), "a copy", list)
        while ferry._ticket._reapers[-1].unclaimed:
            time.sleep(0.001)
        print(*seen)
    """)
    assert "a copy failed" in done.stdout


def test_each_thread_moves_another_type_of_tensor():
    values = np.arange(100, dtype="u1")
    sources = [values, torch.from_numpy(values), bytearray(values)]

    def work(thread, _):
        for _ in range(20):
            moved = ferry.to(sources[thread % 3], "cpu", dtype="int32", framework="numpy")
            assert moved.tolist() == values.tolist()

    in_threads(work)


def test_all_threads_wait_for_one_ticket(device):
    sources = [torch.full((70_000,), number) for number in range(ROUNDS)]
    tickets = [ferry.to_async(x, device, copy=True) for x in sources]
    results = [set() for _ in sources]

    def work(_, number):
        results[number].add(tickets[number].result())
        assert tickets[number].done()

    in_threads(work)
    for (result,), source in zip(results, sources, strict=True):
        assert_same(result, source)


def test_tickets_come_and_go_while_they_are_listed():
    def work(thread, number):
        source = np.full(1000, number)
        for _ in range(10):
            if thread == 0:
                assert all(ticket.wait(60) for ticket in _native.unfinished_copies())
            else:
                assert (ferry.to_async(source, "cpu", copy=True).result() == number).all()

    in_threads(work)
    assert _native.unfinished_copies() == []


def test_no_two_results_share_memory():
    def work(thread, number):
        x = torch.full((300_000,), thread * 1000.0 + number)
        storage = ferry.to(x, "cpu", copy=True).untyped_storage()
        assert_same(ferry.to(-x, "cpu", copy=True), -x)
        assert_same(torch.empty(0).set_(storage), x)

    in_threads(work, ROUNDS // 5)


def test_one_checkpoint_and_one_stash_serve_all_threads(device):
    state = {f"w{thread}": torch.randn(40, 50).bfloat16() for thread in range(THREADS)}
    ferry.save(state, "m.safetensors")
    stash = ferry.offload(ferry.to(state, device))
    with ferry.safe_open("m.safetensors", "pt", device=device) as opened:

        def work(thread, number):
            name, row = f"w{(thread + number) % THREADS}", number % 40
            assert_same(opened.get_tensor(name), state[name])
            assert_same(opened.get_slice(name)[row:, :7], state[name][row:, :7])
            assert_same_dicts(stash.restore(), state)

        in_threads(work, ROUNDS // 2)


def test_saves_to_one_path_leave_one_whole_checkpoint():
    def work(thread, _):
        x = torch.full((5000,), thread)
        ferry.save_async({"a": x, "b": x + 1}, "m.safetensors").result()
        loaded = ferry.load("m.safetensors")
        assert_same(loaded["a"] + 1, loaded["b"])

    in_threads(work, max(ROUNDS // 20, 2))
