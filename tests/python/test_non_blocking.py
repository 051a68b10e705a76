"""`non_blocking=True`. All that is about order takes a real GPU."""

import time

import numpy as np
import pytest
import torch
from support import as_numpy, assert_same, stall
from torch.multiprocessing.reductions import StorageWeakRef

import tensorferry as ferry


def by_copy(tensors):
    targets = [torch.empty_like(tensor, device="cuda") for tensor in tensors]
    return ferry.copy(targets, tensors, non_blocking=True)


UPLOADS = {
    "list": lambda tensors: ferry.to(tensors, "cuda", copy=True, non_blocking=True),
    "not plain": lambda tensors: ferry.to(
        [*tensors, object()], "cuda", copy=True, non_blocking=True
    )[:-1],
    "copy": by_copy,
}


@pytest.fixture(params=["default", "side"])
def stream(request, gpu):
    chosen = torch.cuda.Stream() if request.param == "side" else torch.cuda.default_stream()
    with torch.cuda.stream(chosen):
        torch.ones(9, device=gpu).fill_(2).eq(3).all()  # loading kernels would wait
        yield chosen


@pytest.fixture(params=UPLOADS)
def upload(request, stream):
    chosen = UPLOADS[request.param]
    for tensor in (torch.ones(99), torch.ones(99).pin_memory(), torch.ones(99, device="cuda")):
        chosen([tensor, tensor.clone(), tensor.clone()])
    torch.cuda.synchronize()
    return chosen


def test_the_values_are_those_of_a_blocking_call(device):
    tree = {"ids": torch.arange(12).view(3, 4).t(), "x": torch.rand(2_000_000), "n": 3}
    for options in ({"copy": True}, {"dtype": "float16"}, {"scale": 2.0}, {"slabs": True}):
        got = ferry.to(tree, device, non_blocking=True, **options)
        wanted = ferry.to(tree, device, **options)
        assert got["n"] == 3
        for name in ("ids", "x"):
            assert_same(got[name], wanted[name])
    target = torch.zeros(4, 3, dtype=torch.float64, device=device)
    assert ferry.copy(target, tree["ids"], non_blocking=True) is target
    assert_same(target, tree["ids"].double())
    assert target._version == 1
    with pytest.raises(ferry.Error, match="but the source is"):
        ferry.copy(target, torch.ones(5), non_blocking=True)


def test_modules_gradients_and_other_frameworks(device):
    module, learned = torch.nn.Linear(3, 2), torch.rand(3, requires_grad=True)
    wanted = module(learned).detach()
    ferry.to(module, device, dtype="float64", non_blocking=True)
    output = module(ferry.to(learned, device, dtype="float64", non_blocking=True))
    output.sum().backward()
    assert torch.allclose(output.float().cpu(), wanted, atol=1e-6) and learned.grad is not None
    array = np.arange(9.0)
    assert (as_numpy(ferry.to(array, device, copy=True, non_blocking=True)) == array).all()


def test_a_pageable_source_may_change_at_once(stream, upload):
    sources = [torch.ones(size) for size in (1, 500, 4096)]
    stall(300)
    results = upload(sources)
    assert not stream.query()
    for source in sources:
        source.fill_(2)
    assert all(result.eq(1).all() for result in results)


@pytest.mark.parametrize("size", [100, 4 << 20])
def test_a_pinned_source_is_read_in_the_streams_order(stream, upload, size):
    pinned, ones = torch.zeros(size).pin_memory(), torch.ones(size, device="cuda")
    upload([pinned])
    stream.synchronize()
    stall(300)
    pinned.copy_(ones, non_blocking=True)
    (result,) = upload([pinned])
    assert not stream.query()
    assert result.eq(1).all()


@pytest.mark.parametrize("view", [lambda x: x, torch.Tensor.t, lambda x: x[:, :20]])
@pytest.mark.parametrize("is_resized", [False, True])
def test_pinned_memory_is_not_reused_before_it_is_read(stream, upload, view, is_resized):
    # The storage that `pin_memory` makes cannot be resized.
    source = torch.ones(30, 40, pin_memory=True) if is_resized else torch.ones(30, 40).pin_memory()
    spares = [torch.ones(count).pin_memory() for count in (1200, 1200, 1200, 9000)]
    del spares  # pinning more memory might wait for the stream
    stall(300)
    (result,) = upload([view(source)])
    if is_resized:
        source.resize_(9000)
    else:
        del source
    others = [torch.zeros(1200).pin_memory() for _ in range(3)]
    assert not stream.query()
    assert result.eq(1).all() and len(others) == 3


def resizable_and_pinned(tensor):
    return torch.empty(tensor.shape, pin_memory=True).copy_(tensor)


@pytest.mark.parametrize(
    "place", [resizable_and_pinned, torch.Tensor.pin_memory, torch.Tensor.cuda]
)
def test_a_source_lives_until_the_stream_has_read_it_and_no_longer(stream, upload, place):
    source = place(torch.ones(1000))
    storage = StorageWeakRef(source.untyped_storage())
    stall(300)
    (result,) = upload([source])
    source.data = source.new_empty(0)
    del source
    time.sleep(0.06)
    assert not storage.expired() and not stream.query()
    assert result.eq(1).all()
    deadline = time.monotonic() + 10
    while not storage.expired() and time.monotonic() < deadline:
        time.sleep(0.01)
    assert storage.expired()


def test_a_copy_to_the_host_has_arrived(stream):
    pinned = torch.zeros(100).pin_memory()
    for download in (
        lambda x: ferry.to(x, "cpu", non_blocking=True),
        lambda x: ferry.to([x, object()], "cpu", non_blocking=True)[0],
        lambda x: ferry.copy(pinned, x, non_blocking=True),
    ):
        x = torch.zeros(100, device="cuda")
        stall(50)
        assert download(x.fill_(1)).eq(1).all()


def test_a_result_with_no_current_stream_has_arrived(stream):
    stall(50)
    result = ferry.to(torch.ones(99).pin_memory(), "cuda", framework="ferry", non_blocking=True)
    assert stream.query() and (as_numpy(result) == 1).all()


def test_cupy_gets_its_result_on_its_own_stream(gpu):
    cupy = pytest.importorskip("cupy")
    with cupy.cuda.Stream(non_blocking=True) as theirs:
        source = np.ones(1000)
        ferry.to(source, gpu, framework="cupy", non_blocking=True)
        with torch.cuda.stream(torch.cuda.ExternalStream(theirs.ptr)):
            stall(300)
        result = ferry.to(source, gpu, framework="cupy", non_blocking=True)
        assert not theirs.done
        source[:] = 2
        assert (result.get() == 1).all()


def test_a_copy_from_pinned_memory_can_be_captured(gpu):
    pinned, target = torch.zeros(100).pin_memory(), torch.zeros(100, device=gpu)
    ferry.copy(target, pinned, non_blocking=True)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        ferry.copy(target, pinned, non_blocking=True)
        with pytest.raises(ferry.Error, match="captur"):
            ferry.copy(target, torch.ones(100), non_blocking=True)
    pinned.fill_(3)
    graph.replay()
    assert target.eq(3).all()
