"""Copies into existing tensors, tickets, the pool and settings."""

import gc
import os
import sys
import threading
import time
import weakref

import numpy as np
import pytest
import torch
from support import FRAMEWORKS, IS_FREE_THREADED, as_numpy, assert_same, make, run_python

import tensorferry as ferry


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_trees_match_by_name_across_frameworks(framework, device):
    values = np.arange(6, dtype="f4").reshape(2, 3)
    src = {"a": make(framework, values, device), "b": [values + 1], "step": 1}
    dst = {"step": 2, "b": (torch.zeros(2, 3, device=device),), "a": np.zeros((3, 2), "i2").T}
    assert ferry.copy(dst, src) is dst
    assert np.array_equal(dst["a"], values) and np.array_equal(as_numpy(dst["b"][0]), values + 1)


def test_a_destination_view_leaves_its_neighbours_alone(device):
    whole = torch.zeros(7168, 1024, dtype=torch.bfloat16, device=device)
    ferry.copy(whole[:, :576], torch.ones(7168, 576, dtype=torch.bfloat16))
    assert whole[:, :576].eq(1).all() and whole[:, 576:].eq(0).all()


def test_offsets_past_32_bits(device):
    whole = torch.empty(2**31 + 64, dtype=torch.uint8, device=device)
    guarded = whole.as_strided((3, 48), (2**30, 1)).fill_(9)
    values = torch.arange(48, dtype=torch.uint8).view(3, 16)
    ferry.copy(guarded[:, 16:32], values)
    assert_same(
        ferry.to(guarded, "cpu", copy=True), torch.nn.functional.pad(values, (16, 16), value=9)
    )


def read_only():
    values = np.zeros(4)
    values.flags.writeable = False
    return values


@pytest.mark.parametrize(
    ("target", "source", "words"),
    [
        (np.zeros(4), np.ones(5), r'"x".*\[5\]'),
        (read_only(), np.ones(4), '"x".*read-only'),
        (torch.zeros(1).expand(4), np.ones(4), '"x"'),
        (np.zeros(4), [1, 2, 3, 4], "lacks 'x'"),
        (np.zeros(4), 1.0, '"x".*float'),
        (np.zeros((4, 2)), np.ones(4, complex), "cannot cast complex128"),
    ],
)
def test_a_refused_copy_writes_nothing(target, source, words):
    first = np.zeros(3)
    with pytest.raises(ferry.Error, match=words):
        ferry.copy({"first": first, "x": target}, {"first": np.ones(3), "x": source})
    assert not first.any()


def test_overlap_is_refused():
    values = np.arange(9)
    with pytest.raises(ValueError, match="overlap"):
        ferry.copy(values[1:], values[:-1])


def test_a_ticket_keeps_its_sources_and_then_lets_go(device):
    source = np.random.default_rng(0).random(4_000_000)
    wanted, alive = source.copy(), weakref.ref(source)
    ticket = ferry.to_async({"x": source}, device, copy=True)
    del source
    result = ticket.result()
    assert ticket.done() and ticket.result() is result and alive() is None
    np.testing.assert_array_equal(as_numpy(result["x"]), wanted)


def test_a_dropped_ticket_still_finishes_and_leaks_nothing():
    source, target = np.ones(8_000_000), np.zeros(8_000_000)
    alive = weakref.ref(source)
    ferry.copy_async(target, source)
    del source
    deadline = time.monotonic() + 60
    while alive() is not None and time.monotonic() < deadline:
        time.sleep(0.001)
    assert alive() is None and target.all()


def test_no_call_leaks_a_reference():
    tree = {"torch": torch.ones(3), "numpy": np.ones(3), "buffer": bytearray(3)}

    def use():
        ferry.copy(ferry.to_async(tree, "cpu", copy=True).result(), tree)
        ferry.save_async(tree, "m.safetensors", durable=False, metadata={"k": "v"}).result()
        ferry.load("m.safetensors", slices={"numpy": slice(1)}, framework="ferry")
        with pytest.raises(ferry.Error):
            ferry.to(tree, "cpu", scale=[1, 2], only="numpy")
        gc.collect(1)

    def count():
        gc.collect()
        return [sys.getrefcount(leaf) for leaf in tree.values()], sys.getallocatedblocks()

    for _ in range(50):
        use()
    references, blocks = count()
    for _ in range(300):
        use()
    assert count()[0] == references and count()[1] - blocks < 150


@pytest.mark.skipif(IS_FREE_THREADED, reason="with no GIL, no storage is reused")
def test_downloads_reuse_memory_that_nobody_holds(device):
    x = torch.randn(1 << 20, device=device)
    gc.collect()
    ferry.trim()
    used = ferry.stats()["pool_used_bytes"]
    survivor = ferry.to(x, "cpu", copy=True)[5:9]
    address = ferry.to(x + 1, "cpu", copy=True).data_ptr()
    assert ferry.to(x + 2, "cpu", copy=True).data_ptr() == address
    assert_same(survivor, x[5:9])
    del survivor
    assert ferry.stats()["pool_cached_bytes"] == 2 * x.nbytes
    ferry.trim()
    assert (ferry.stats()["pool_cached_bytes"], ferry.stats()["pool_used_bytes"]) == (0, used)


def test_settings_add_up_and_results_may_pass_the_cap(device):
    x = torch.randn(3, 1 << 20, device=device)
    try:
        ferry.configure(threads=3)
        ferry.configure(staging_bytes="4MiB", pinned_cap_bytes=5 << 20)
        assert_same(torch.stack(ferry.to(list(x), "cpu", copy=True)), x)
        stats = ferry.stats()
        assert stats["threads"] == 3 and stats["pool_cached_bytes"] <= 5 << 20
        with pytest.raises(ferry.Error, match="staging"):
            ferry.configure(staging_bytes=5)
    finally:
        ferry.configure(threads=0, staging_bytes=0, pinned_cap_bytes=0)


def test_threads_move_at_once(device):
    wrong = []

    def work(seed):
        for size in (10, 70_000, 900_000) * 3:
            x = torch.arange(size) * seed
            back = ferry.to_async(ferry.to(x, device, copy=True), "cpu", copy=True).result()
            wrong.append(not torch.equal(back, x))

    threads = [threading.Thread(target=work, args=(seed,)) for seed in range(1, 7)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert wrong == [False] * 54


def test_exit_with_transfers_in_flight(device):
    done = run_python(f"""
        tickets = [ferry.to_async(np.ones(20_000_000), {device!r}, copy=True) for _ in range(3)]
        batches = ferry.prefetch(iter(lambda: [np.ones(1_000_000)], None), {device!r})
        next(batches)
    """)
    assert done.stderr == ""


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_worker_loads_on_the_cpu_and_reads_its_parents_download(device):
    values = np.arange(1_000_000)
    ferry.save({"x": values}, "m", durable=False)
    there = ferry.to(values, device, framework="ferry")
    download = ferry.to(there, "cpu", framework="numpy")
    unclaimed = ferry.to_async(there, "cpu", copy=True)
    child = os.fork()
    if child == 0:
        is_right = False
        try:
            loaded = ferry.to_async(ferry.load("m", framework="numpy"), "cpu", copy=True).result()
            if device != "cpu":
                with pytest.raises(ferry.Error, match="fork"):
                    ferry.to(there, "cpu")
            del there, unclaimed
            is_right = np.array_equal(loaded["x"], values) and np.array_equal(download, values)
        finally:
            os._exit(0 if is_right else 1)
    assert os.waitpid(child, 0)[1] == 0
    assert np.array_equal(unclaimed.result(), values)
