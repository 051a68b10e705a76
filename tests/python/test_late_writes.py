"""A source that is written while an asynchronous call reads it gives its old values, or an error."""

import time

import numpy as np
import pytest
import torch
from support import as_numpy, make, stall
from torch import nn

import tensorferry as ferry

SIZE = 1 << 21


def start(call, x):
    """Starts a copy of `x` to the host, and gives the function that finishes it."""
    if call == "offload":
        ticket = ferry.offload_async({"x": x})
        return lambda: ticket.result().restore("cpu")["x"]
    if call == "copy":
        ticket = ferry.copy_async({"x": np.empty(x.shape, "f4")}, {"x": x})
    else:
        ticket = ferry.to_async({"x": x}, "cpu", copy=True)
    return lambda: ticket.result()["x"]


@pytest.fixture(params=["to", "copy", "offload"])
def call(request):
    return request.param


@pytest.mark.parametrize("framework", ["torch", "cupy"])
@pytest.mark.parametrize("size", [100, SIZE])
def test_a_gpu_source_gives_its_old_values(gpu, call, framework, size):
    x = make(framework, np.zeros(size, "f4"), gpu)
    x += 1  # loading the kernel would wait
    stall(20)
    finish = start(call, x)
    x += 1
    assert (as_numpy(finish()) == 1).all()


def test_without_room_for_a_snapshot_a_write_is_still_not_missed(gpu, call, monkeypatch):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (0, 0))
    x = torch.ones(2, SIZE, device=gpu)
    stall(20)
    of_part, of_whole = start(call, x[0]), start(call, x)
    x.add_(1)
    assert (as_numpy(of_part()) == 1).all()
    with pytest.raises(ferry.Error, match="written before"):
        of_whole()


def test_a_write_to_a_host_source_is_reported(call):
    x = torch.ones(SIZE)
    finish = start(call, x)
    x[5:].add_(1)
    for _ in range(2):
        with pytest.raises(ferry.Error, match='"x" was written before its ticket was done'):
            finish()


@pytest.mark.parametrize("is_inference", [False, True])
def test_what_no_version_counter_covers_gives_its_old_values(device, call, is_inference):
    with torch.inference_mode(is_inference):
        halves = torch.ones(2, SIZE, device=device)
        finish = start(call, halves if is_inference else halves[0])
        halves.add_(1)
        assert (as_numpy(finish()) == 1).all()


def test_the_quantizer_does_not_miss_a_write(device):
    x = torch.ones(2, 64, 64, device=device)
    wanted = ferry.quantize(x[0], bits=8)
    ticket = ferry.quantize_async(x[0], bits=8)
    x.add_(1)
    assert torch.equal(ticket.result(), wanted)
    x = torch.ones(64, 64)
    ticket = ferry.quantize_async({"x": x}, bits=8)
    x.add_(1)
    with pytest.raises(ferry.Error, match='"x" was written'):
        ticket.result()


def test_a_write_that_nobody_asks_about_becomes_a_warning():
    x = torch.ones(9)
    tickets = [ferry.copy_async(np.empty(9), x)]
    x += 1
    while not tickets[0].done():
        pass

    def drop_until(seen):
        tickets.clear()
        deadline = time.monotonic() + 60
        while not seen and time.monotonic() < deadline:
            time.sleep(0.001)

    with pytest.warns(RuntimeWarning, match="its result: the tensor was written") as seen:
        drop_until(seen)


def test_a_source_may_be_written_once_its_ticket_is_done(device):
    x = torch.ones(9, device=device)
    ticket = ferry.to_async(x, "cpu", copy=True)
    while not ticket.done():
        pass
    x.add_(1)
    assert ticket.result().eq(1).all()


def test_a_tensor_that_is_not_copied_may_be_written():
    ids = torch.arange(3)
    ticket = ferry.to_async([ids, torch.ones(3)], "cpu", dtype="float16")
    ids.add_(1)
    assert ticket.result()[0] is ids


def test_a_module_that_is_written_during_its_move_keeps_the_write(device):
    model = nn.Linear(2, 2, device=device)
    ticket = ferry.to_async({"model": model}, "cpu", dtype="float16")
    nn.init.ones_(model.bias)
    with pytest.raises(ferry.Error, match=r'"model\.bias" was written'):
        ticket.result()
    assert model.bias.dtype == torch.float32 and model.bias.eq(1).all()
