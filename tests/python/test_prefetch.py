"""`prefetch`."""

import itertools
import random
import threading
import time

import numpy as np
import pytest
import torch
from support import as_numpy, assert_same, make, stall
from torch.utils.data import DataLoader, TensorDataset

import tensorferry as ferry


def is_running():
    return any(thread.name == "tensorferry-prefetch" for thread in threading.enumerate())


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("persistent", [False, True])
def test_a_data_loader_with_workers_over_several_epochs(device, persistent):
    images, labels = torch.randint(256, (50, 3, 8, 8), dtype=torch.uint8), torch.arange(50)
    loader = DataLoader(
        TensorDataset(images, labels), batch_size=8, num_workers=2, persistent_workers=persistent
    )
    batches = ferry.prefetch(loader, device, dtype="float16", scale=0.5)
    assert len(batches) == 7
    for _ in batches:
        break
    unfinished = iter(batches)
    next(unfinished)
    for _ in range(2):
        xs, ys = zip(*batches, strict=True)
        assert xs[0].device.type == ys[0].device.type == device
        assert_same(torch.cat(xs), images.half() / 2)
        assert_same(torch.cat(ys), labels)
    if persistent:
        with pytest.raises(ferry.Error, match="taken over"):
            list(unfinished)
    else:
        assert len(list(unfinished)) == 6


def test_a_loop_starts_anew_after_next_has_reached_the_end():
    items = ferry.prefetch([1, 2], "cpu")
    assert [next(items), *items] == [1, 2]
    assert [next(items, None) for _ in range(3)] == [1, 2, None]
    assert list(items) == [1, 2]


@pytest.mark.parametrize("framework", ["torch", "numpy", "cupy", "jax"])
def test_the_iterable_may_reuse_its_buffer(device, framework):
    buffer = np.zeros(300_000, "f4")
    make(framework, buffer, device)

    def refill():
        for value in range(9):
            buffer[:] = value
            yield {"x": buffer, "step": value}

    batches = list(ferry.prefetch(refill(), device, framework=framework))
    assert [batch["step"] for batch in batches] == list(range(9))
    assert all((as_numpy(batch["x"]) == batch["step"]).all() for batch in batches)


@pytest.mark.parametrize("depth", [1, 3])
def test_it_runs_ahead_by_its_depth_and_no_further(depth):
    asked = threading.Semaphore(0)

    def count():
        for value in itertools.count():
            asked.release()
            yield value

    for _ in ferry.prefetch(itertools.count(), "cpu", depth=depth):
        break
    assert not is_running()
    with ferry.prefetch(count(), "cpu", depth=depth) as batches:
        assert [next(batches), next(batches)] == [0, 1]
        assert all(asked.acquire(timeout=60) for _ in range(2 + depth))
        assert not asked.acquire(timeout=0.05)
    assert not is_running()


class Noisy(torch.utils.data.Dataset):
    def __init__(self, draw, first_noisy, pause):
        self.draw, self.first_noisy, self.pause = draw, first_noisy, pause

    def __len__(self):
        return 8

    def __getitem__(self, index):
        if index >= len(self):
            raise IndexError(index)
        time.sleep(self.pause)
        return torch.tensor(self.draw() if index >= self.first_noisy else 0.0)


@pytest.mark.parametrize(
    "draw", [lambda: torch.rand(()).item(), np.random.rand, random.random], ids=["pt", "np", "py"]
)
@pytest.mark.parametrize("is_loader", [True, False])
def test_a_seeded_run_gives_the_same_values_whichever_side_is_slower(device, draw, is_loader):
    def run(loading, stepping):
        for seed in (torch.manual_seed, np.random.seed, random.seed):
            seed(1)
        dataset = Noisy(draw, first_noisy=2 if is_loader else 0, pause=loading)
        seen = []
        for x in ferry.prefetch(DataLoader(dataset) if is_loader else dataset, device):
            seen.append((x.item(), draw()))
            time.sleep(stepping)
        return seen

    slow_loading = run(0.003, 0)
    assert len(slow_loading) == 8 and slow_loading == run(0, 0.003)


def test_an_iterable_that_draws_nothing_runs_beside_the_loop():
    is_stepping = threading.Event()

    def wait_for_the_step():
        yield True
        yield is_stepping.wait(60)

    for is_in_time in ferry.prefetch(wait_for_the_step(), "cpu"):
        is_stepping.set()
        assert is_in_time
    assert not is_running()


def test_an_exception_comes_out_in_its_turn():
    def fail():
        yield from (None, [])
        raise KeyError("no such sample")

    seen = []
    with pytest.raises(KeyError, match="no such sample"):
        seen.extend(ferry.prefetch(fail(), "cpu"))
    assert seen == [None, []] and not is_running()
    with pytest.raises(ferry.Error, match="meta"):
        list(ferry.prefetch([torch.empty(1, device="meta")], "cpu"))
    with pytest.raises(ferry.Error, match="depth"):
        ferry.prefetch([], "cpu", depth=0)


def test_the_iterable_has_the_consumers_gradient_mode():
    with torch.no_grad():
        assert list(ferry.prefetch((torch.is_grad_enabled() for _ in "a"), "cpu")) == [False]


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("form", ["dense", "slabs", "sparse", "side stream"])
def test_a_batch_is_not_reused_while_a_kernel_still_reads_it(gpu, form):
    def make_batch(value):
        x = torch.full((4, 4096), value + 1.0)
        return [x.to_sparse()] if form == "sparse" else list(x) if form == "slabs" else [x]

    stream = torch.cuda.Stream() if form == "side stream" else torch.cuda.default_stream()
    seen = []
    with torch.cuda.stream(stream):
        for batch in ferry.prefetch(map(make_batch, range(16)), gpu, slabs=form == "slabs"):
            stall(10)
            seen.append((batch[-1]._values() if form == "sparse" else batch[-1]).mean())
        assert torch.stack(seen).tolist() == list(range(1, 17))


def test_uploads_pass_the_consumers_kernels_and_memory_stays_bounded(gpu):
    items = [torch.ones(4 << 20).pin_memory()] * 40
    batches = iter(ferry.prefetch(items, gpu, depth=2))
    next(batches)
    stall(1000)
    next(batches)
    next(batches)
    assert not torch.cuda.current_stream().query()
    reserved = torch.cuda.memory_reserved()
    for _ in batches:
        stall(5)
    assert torch.cuda.memory_reserved() - reserved <= 4 * items[0].nbytes


def test_downloads_follow_the_consumers_stream(gpu):
    with torch.cuda.stream(torch.cuda.Stream()):
        x = torch.zeros(9, device=gpu).fill_(0)
        stall()
        assert next(ferry.prefetch([x.fill_(1)], "cpu")).all()
