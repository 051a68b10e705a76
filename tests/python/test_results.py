"""A result is an ordinary tensor, whichever call made it."""

import copy
import gc
import pickle
import threading

import numpy as np
import pytest
import torch
from support import assert_same

import tensorferry as ferry

LARGE = 1 << 19  # floats, so that a host result is one whose memory is reused


def from_file(read):
    def call(tree, device, framework):
        ferry.save(tree, "m.safetensors", durable=False)
        return read("m.safetensors", device, framework)

    return call


def opened(path, device, framework):
    with ferry.safe_open(path, framework, device) as file:
        return {"a": file.get_tensor("a"), "b": file.get_slice("b")[:]}


CALLS = {
    "to": lambda tree, to, of: ferry.to(tree, to, framework=of, copy=True),
    "to_async": lambda tree, to, of: ferry.to_async(tree, to, framework=of, copy=True).result(),
    "prefetch": lambda tree, to, of: next(ferry.prefetch([tree], to, framework=of)),
    "restore": lambda tree, to, of: ferry.offload(tree).restore(to, framework=of),
    "load": from_file(lambda path, to, of: ferry.load(path, to, framework=of)),
    "safe_open": from_file(opened),
}


@pytest.mark.parametrize("size", [1024, LARGE])
@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_a_tensor_owns_its_storage_and_can_grow(device, call, size):
    tree = {"a": torch.randn(size), "b": torch.randn(size)}
    results = call(tree, device, "torch")
    a = results["a"]
    assert type(a) is torch.Tensor and a._base is None and a._version == 0
    assert a.untyped_storage().nbytes() == a.nbytes
    assert len(pickle.dumps(a)) < 1.5 * a.nbytes + 1024
    assert_same(copy.deepcopy(a), tree["a"])
    a.resize_(3 * size)[size:] = -1
    assert_same(a[:size], tree["a"])
    assert_same(results["b"], tree["b"])
    assert results["b"].untyped_storage().resize_(0).nbytes() == 0


@pytest.mark.parametrize("size", [1024, LARGE])
@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_an_array_owns_its_data_and_can_grow(call, size):
    tree = {"a": np.arange(size, dtype="f4"), "b": np.ones(size, "f4")}
    results = call(tree, "cpu", "numpy")
    a = results.pop("a")
    assert a.flags.owndata and a.base is None
    for new_size in (3 * size, size):
        a.resize(new_size, refcheck=False)
        assert np.array_equal(a[:size], tree["a"]) and not a[size:].any()
    assert results["b"].all()


def test_packed_codes_can_grow():
    packed = ferry.quantize(torch.randn(512, 4096), bits=8)
    assert packed.resize_(2 * packed.numel()).untyped_storage().nbytes() > 4 << 20


def test_kept_results_hold_only_their_own_memory(gpu):
    tree = list(torch.ones(1024, 1024))
    gc.collect()
    before = torch.cuda.memory_allocated()
    kept = [ferry.to(tree, gpu)[0] for _ in range(10)]
    assert torch.cuda.memory_allocated() - before <= sum(t.nbytes for t in kept)


def test_arrays_reuse_the_pools_memory_and_leave_numpys_allocator_alone():
    x = np.ones((LARGE // 4, 4), "f4").T
    address = ferry.to(x, "cpu", copy=True).ctypes.data
    reuses = ferry.stats()["pool_reuses"]
    again = ferry.to(x, "cpu", copy=True)
    assert (again.ctypes.data, again.strides) == (address, x.strides)
    assert ferry.stats()["pool_reuses"] == reuses + 1
    used = ferry.stats()["pool_used_bytes"]
    other = np.empty_like(x)
    del again
    assert ferry.stats()["pool_used_bytes"] <= used - other.nbytes


@pytest.mark.parametrize(
    ("hold", "read"),
    [
        (lambda t: t[1:], lambda held: held),
        (torch.Tensor.untyped_storage, lambda held: torch.empty(0).set_(held)),
        (torch.Tensor.numpy, torch.from_numpy),
        (torch.to_dlpack, torch.from_dlpack),
        (torch._lazy_clone, lambda held: held),
        (lambda t: torch.ones_like(t).requires_grad_() * t, lambda held: held.grad_fn._saved_other),
    ],
)
def test_memory_is_not_reused_while_anything_holds_it(hold, read):
    ferry.trim()
    held = hold(ferry.to(torch.ones(LARGE), "cpu", copy=True))
    others = [ferry.to(torch.zeros(LARGE), "cpu", copy=True) for _ in range(2)]
    assert read(held).all() and not any(other.any() for other in others)


@pytest.mark.parametrize(
    "change", [torch.Tensor.numpy, torch.Tensor.share_memory_, lambda t: t.resize_(2 * LARGE)]
)
def test_what_was_done_to_a_dropped_result_does_not_show_in_the_next(change):
    ferry.trim()
    change(ferry.to(torch.ones(LARGE), "cpu", copy=True))
    storage = ferry.to(torch.ones(LARGE), "cpu", copy=True).untyped_storage()
    assert storage.resizable() and not storage.is_shared() and storage.nbytes() == 4 * LARGE


def test_threads_never_get_the_same_memory_and_leave_the_collector_alone(monkeypatch):
    calls, verdicts = [], []
    for name in ("enable", "disable"):
        monkeypatch.setattr(gc, name, lambda name=name: calls.append(name))

    def work(value):
        x = torch.full((LARGE // 2,), value)
        for _ in range(20):
            verdicts.append(torch.equal(ferry.to_async(x, "cpu", copy=True).result(), x))

    threads = [threading.Thread(target=work, args=(float(value),)) for value in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert verdicts == [True] * 80 and calls == []
