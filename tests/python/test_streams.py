"""Order with the frameworks' streams, which takes a real GPU."""

import contextlib
import signal
import threading

import numpy as np
import pytest
import torch
from support import as_numpy, make, stall

import tensorferry as ferry

pytestmark = pytest.mark.usefixtures("gpu")
SIZES = [100, 5_000_000]


@pytest.fixture(params=["default", "side"])
def stream(request):
    chosen = torch.cuda.Stream() if request.param == "side" else torch.cuda.default_stream()
    with torch.cuda.stream(chosen):
        torch.ones(9, device="cuda").fill_(2).add_(1).eq(3).all()  # loading kernels would wait
        yield chosen


def written_late(size, value):
    x = torch.zeros(size, device="cuda")
    stall()
    return x.fill_(value)


@pytest.mark.parametrize("size", SIZES)
def test_a_source_is_read_after_the_current_stream(stream, size):
    assert ferry.to(written_late(size, 1), "cpu").eq(1).all()
    assert ferry.to_async([written_late(size, 2)], "cpu").result()[0].eq(2).all()
    assert (ferry.copy(np.zeros(size), written_late(size, 3)) == 3).all()
    ferry.save_async({"x": written_late(size, 4)}, "m", durable=False).result()
    assert ferry.load("m")["x"].eq(4).all()


@pytest.mark.parametrize("size", SIZES)
def test_pinned_memory_is_read_after_the_copy_that_fills_it(stream, size):
    for value, move in enumerate(
        [
            lambda x: ferry.to(x, "cuda"),
            lambda x: ferry.to(x, "cpu", copy=True),
            lambda x: ferry.to(x, "cuda", framework="ferry"),
        ]
    ):
        pinned = torch.zeros(size).pin_memory()
        pinned.copy_(written_late(size, value + 1), non_blocking=True)
        assert (as_numpy(move(pinned)) == value + 1).all()


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="it takes two GPUs")
@pytest.mark.parametrize("size", SIZES)
def test_pinned_memory_that_one_gpu_is_filling_goes_to_another(stream, size):
    pinned = torch.zeros(size).pin_memory()
    ferry.to(pinned, "cuda:1")
    pinned.copy_(written_late(size, 1), non_blocking=True)
    assert ferry.to(pinned, "cuda:1").eq(1).all()


@pytest.mark.parametrize("size", SIZES)
def test_a_result_may_get_memory_that_the_stream_still_uses(stream, size):
    ones = torch.ones(size)
    for move in (ferry.to, lambda x, device: ferry.to_async(x, device).result()):
        torch.cuda.synchronize()
        address = written_late(size, -1).data_ptr()
        result = move(ones, "cuda")
        assert result.data_ptr() == address and result.eq(1).all()
        del result


def test_record_stream_holds_for_a_result():
    side = torch.cuda.Stream()
    for count in (1, 50):
        results = ferry.to(list(torch.ones(count, 4096)), "cuda", slabs=True)
        with torch.cuda.stream(side):
            stall()
            seen = results[-1].clone()
        results[-1].record_stream(side)
        del results
        others = [ferry.to(list(torch.zeros(count, 4096)), "cuda", slabs=True) for _ in range(3)]
        side.synchronize()
        assert seen.eq(1).all() and not others[0][0].any()


def test_cupy_and_pytorch_on_streams_of_their_own():
    cupy = pytest.importorskip("cupy")
    theirs, ours = cupy.cuda.Stream(non_blocking=True), torch.cuda.Stream()
    for late in ("cupy", "torch"):
        with theirs, torch.cuda.stream(ours):
            tree = {"cupy": cupy.zeros(1000), "torch": torch.zeros(1000, device="cuda")}
            with torch.cuda.stream(
                torch.cuda.ExternalStream(theirs.ptr) if late == "cupy" else ours
            ):
                stall()
            tree["cupy"] += 1
            tree["torch"] += 1
            moved = ferry.to(tree, "cpu")
        assert all((as_numpy(result) == 1).all() for result in moved.values())


def test_a_jax_array_is_read_once_it_is_computed():
    x = make("jax", np.eye(4096, dtype="f4"), "cuda")
    for _ in range(50):
        x = x @ x
    assert ferry.to(x + 1, "cpu", framework="numpy").sum() == 4096 * 4097


def test_a_pending_ticket_times_out_can_be_cancelled_and_outlives_its_source():
    x = written_late(SIZES[1], 1)
    stall(300)
    kept, cancelled = ferry.to_async(x, "cpu"), ferry.to_async(x, "cpu")
    assert not kept.done()
    with pytest.raises(TimeoutError):
        kept.result(timeout=0.001)
    cancelled.cancel()
    with pytest.raises(ferry.Error, match="cancel"):
        cancelled.result()
    address, x.data = x.data_ptr(), torch.empty(0, device="cuda")
    assert torch.zeros(SIZES[1], device="cuda").data_ptr() != address
    assert kept.result().eq(1).all()


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("is_async", [False, True])
def test_ctrl_c_interrupts_a_wait_while_other_threads_run(size, is_async):
    x = torch.ones(size, device="cuda")
    ferry.to(x, "cpu")
    stall(1500)
    threading.Timer(0.05, signal.raise_signal, [signal.SIGINT]).start()
    with pytest.raises(KeyboardInterrupt):
        ferry.to_async(x, "cpu").result() if is_async else ferry.to(x, "cpu")
    assert not torch.cuda.current_stream().query()
    assert ferry.to(x, "cpu").eq(1).all()


def test_a_move_inside_a_graph_capture_is_refused():
    x = torch.ones(9, device="cuda")
    with contextlib.ExitStack() as capture:
        capture.enter_context(torch.cuda.graph(torch.cuda.CUDAGraph()))
        x.add_(1)
        with pytest.raises(ferry.Error, match="captur"):
            ferry.to(x, "cpu")
