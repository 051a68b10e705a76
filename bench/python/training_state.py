"""Times saving and loading a trainer's state: 8.4 GB of real bf16 weights, and Adam's in float32.

usage: training_state.py CHECKPOINT FOLDER [pause] [steps] [peers] [sharded]

The weights are the checkpoint's, repeated into 18 layers of Llama-like shapes. With Adam's two
moments the state is 42 GB, and the GPU, the host and the folder each need room for it.
"""

import contextlib
import functools
import mmap
import os
import shutil
import statistics
import sys
import tempfile
import time
import warnings
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch  # type: ignore[import-not-found, unused-ignore]
import torch.distributed as dist  # type: ignore[import-not-found, unused-ignore]
import torch.distributed.checkpoint as dcp  # type: ignore[import-not-found, unused-ignore]
from checkpoints import MIB, write_plainly
from measure import OURS, Way, expect_equal, link_seconds, llama_state, race, report, seconds
from offloading import repeated
from torch.distributed.checkpoint.staging import BlockingAsyncStager
from torch.distributed.tensor import DTensor, Shard, init_device_mesh

import tensorferry as ferry
from tensorferry.torch.dcp import Reader, Stager, Writer

LAYERS = 18
SAVES = 2
THREAD_COUNTS = (16, 4, 1)


class Trainer:
    def __init__(self, checkpoint: str) -> None:
        stored = ferry.load(checkpoint, "cuda", dtype=torch.bfloat16).values()
        real = torch.cat([tensor.flatten() for tensor in stored if tensor.ndim == 2])
        self.weights = llama_state(LAYERS, "cuda")
        for weight in self.weights.values():
            weight.copy_(repeated(real, weight.numel()).view_as(weight))
        self.mesh = init_device_mesh("cuda", (1,))

    @functools.cached_property
    def moments(self) -> dict[str, Any]:
        def first(weight: Any) -> dict[str, Any]:
            gradient = torch.randn_like(weight, dtype=torch.float32) * 1e-3
            return {"step": torch.tensor(1.0), "exp_avg": gradient, "exp_avg_sq": gradient**2}

        return {name: first(weight) for name, weight in self.weights.items()}

    def state(self, wrap: Callable[[Any], Any] = lambda tensor: tensor) -> dict[str, Any]:
        moments = {
            name: {key: wrap(tensor) if tensor.is_cuda else tensor for key, tensor in own.items()}
            for name, own in self.moments.items()
        }
        groups = [{"lr": 1e-5, "betas": (0.9, 0.95), "params": list(self.weights)}]
        model = {name: wrap(weight) for name, weight in self.weights.items()}
        return {"model": model, "optimizer": {"state": moments, "param_groups": groups}}

    def as_shard(self, tensor: Any) -> Any:
        return DTensor.from_local(tensor, self.mesh, [Shard(0)])

    def step(self, tokens: int, updates: bool) -> None:
        """Forward and backward through each layer's MLP, and then Adam on those weights."""
        names = [f"layers.{at}.{part}" for at in range(LAYERS) for part in ("gate", "up", "down")]
        used = [self.weights[name].detach().requires_grad_(updates) for name in names]
        x = torch.randn(tokens, 4096, dtype=torch.bfloat16, device="cuda", requires_grad=True)
        for gate, up, down in zip(used[::3], used[1::3], used[2::3], strict=True):
            y = torch.nn.functional.rms_norm(x, [4096])
            x = x + (torch.nn.functional.silu(y @ gate.T) * (y @ up.T)) @ down.T
        x.float().square().mean().backward()
        for name, weight in zip(names, used, strict=True) if updates else ():
            gradient, own = weight.grad.float(), self.moments[name]
            own["exp_avg"].lerp_(gradient, 0.1)
            own["exp_avg_sq"].lerp_(gradient.square(), 0.05)
            self.weights[name].addcdiv_(
                own["exp_avg"], own["exp_avg_sq"].sqrt() + 1e-8, value=-1e-5
            )


def count_bytes(tree: Any) -> int:
    if isinstance(tree, dict):
        return sum(map(count_bytes, tree.values()))
    return tree.nbytes if torch.is_tensor(tree) else 0


def clear(path: str) -> None:
    shutil.rmtree(path, ignore_errors=True)
    os.sync()


def time_steps(
    trainer: Trainer, goes_on: Callable[[], bool], times: dict[str, list[float]]
) -> None:
    """The short pass is mostly launches, and so shows any wait for the GIL or the CPU."""
    while goes_on():
        times["a step of 4096 tokens"].append(seconds(lambda: trainer.step(4096, True)))
        times["a pass of 8 tokens"] += [seconds(lambda: trainer.step(8, False)) for _ in range(30)]


def for_seconds(duration: float) -> Callable[[], bool]:
    end = time.monotonic() + duration
    return lambda: time.monotonic() < end


def cancel(ticket: Any) -> None:
    ticket.cancel()
    with contextlib.suppress(ferry.CancelledError):
        ticket.result()


def pause(trainer: Trainer, path: str) -> None:
    state = trainer.state()
    nbytes = count_bytes(state)
    pauses = [seconds(lambda: ferry.save_async(state, path), cancel) for _ in range(4)]
    wanted = link_seconds(nbytes, is_upload=False)
    title = f"the pause of save_async, {nbytes / 1e9:.0f} GB with Adam"
    report(title, {OURS: statistics.median(pauses[1:])} | wanted, nbytes)
    report(f"{title}, the first time", {OURS: pauses[0]} | wanted, nbytes)

    sharded = trainer.state(trainer.as_shard)
    Stager().stage(sharded)  # with the next line, does what an earlier save would have
    dcp.async_save({"step": torch.ones(1)}, storage_writer=Writer(path)).result()
    futures = []
    taken = seconds(lambda: futures.append(dcp.async_save(sharded, storage_writer=Writer(path))))
    report("the pause of DCP's async_save for the same", {OURS: taken} | wanted, nbytes)
    report("writing that state durably", {OURS: seconds(futures[0].result)}, nbytes)
    sample = {f"model.{name}": trainer.weights[name] for name in list(trainer.weights)[-4:]}
    expect_equal(sample)(ferry.load(path, "cuda", names=sample))


def steps(trainer: Trainer, path: str) -> None:
    """Stretches with and without a save take turns. The figures are means, so a stall counts."""
    state = trainer.state()
    weights = trainer.state(trainer.as_shard)["model"]  # DCP cannot cancel a save
    times: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    time_steps(trainer, for_seconds(1), times["warming up"])
    for _ in range(3):
        time_steps(trainer, for_seconds(1.5), times["no save"])
        ticket = ferry.save_async(state, path)
        time_steps(trainer, for_seconds(3), times["save_async"])
        cancel(ticket)
        time_steps(trainer, for_seconds(1.5), times["no save"])
        future = dcp.async_save(weights, storage_writer=Writer(path))
        time_steps(trainer, lambda saving=future: not saving.done(), times["DCP's async_save"])
        future.result()
    for save in ("save_async", "DCP's async_save"):
        for step, during in times[save].items():
            means = {
                OURS: statistics.mean(during),
                "no save": statistics.mean(times["no save"][step]),
            }
            report(f"{step} while {save} writes", means)


def peers(trainer: Trainer, path: str) -> None:
    """The pauses of PyTorch's ways. With Adam's state they would take minutes."""
    state = {name: trainer.as_shard(weight) for name, weight in trainer.weights.items()}
    nbytes = count_bytes(trainer.weights)
    times = race({OURS: lambda: Stager().stage(state)}, rounds=1)
    times |= link_seconds(nbytes, is_upload=False)
    os.mkdir(path)
    times["torch.save"] = seconds(lambda: torch.save(trainer.weights, f"{path}/weights.pt"))
    for name, is_kept in (("pinned and kept", True), ("by default", False)):
        stage = functools.partial(BlockingAsyncStager(is_kept).stage, state)
        times[f"DCP's stager, {name}"] = min(seconds(stage), seconds(stage))
    report(f"the pause to save {nbytes / 1e9:.1f} GB of weights", times, nbytes)


def sharded(trainer: Trainer, path: str) -> None:
    state = {name: trainer.as_shard(weight) for name, weight in trainer.weights.items()}
    targets = {name: torch.zeros_like(weight) for name, weight in trainer.weights.items()}
    into = {name: trainer.as_shard(target) for name, target in targets.items()}
    nbytes = count_bytes(trainer.weights)
    block = mmap.mmap(-1, 4 * MIB)
    block.write(os.urandom(len(block)))

    def time_save(way: Way) -> float:
        clear(path)
        os.mkdir(path)
        return seconds(way)

    def time_load(reader: Any, count: int) -> float:
        torch._foreach_zero_(list(targets.values()))
        load = functools.partial(dcp.load, into, storage_reader=reader)
        seconds(load, lambda _: expect_equal(trainer.weights)(targets))  # which fills the cache
        return statistics.median(seconds(load) for _ in range(count))

    ways: dict[str, Way] = {
        "the disk, direct": lambda: write_plainly(f"{path}/plain", nbytes, block, True),
        OURS: lambda: dcp.save(state, storage_writer=Writer(path)),
    }
    rounds = [{name: time_save(way) for name, way in ways.items()} for _ in range(SAVES)]
    saves = {name: statistics.mean(times[name] for times in rounds) for name in ways}
    loads = {OURS: time_load(Reader(path), 5)} | link_seconds(nbytes, is_upload=True)
    theirs = []
    for threads in THREAD_COUNTS:
        writer = dcp.FileSystemWriter(path, thread_count=threads)
        theirs.append(time_save(functools.partial(dcp.save, state, storage_writer=writer)))
        if threads == THREAD_COUNTS[0]:  # its reader has no threads
            loads["FileSystemReader"] = time_load(dcp.FileSystemReader(path), 1)
    saves["FileSystemWriter at its best"] = min(theirs)
    report(f"a durable DCP save of {nbytes / 1e9:.1f} GB", saves, nbytes)
    report("a cached DCP load of the same", loads, nbytes)


def main() -> None:
    checkpoint, parent, *names = sys.argv[1:]
    warnings.simplefilter("ignore", FutureWarning)
    torch.cuda.set_device(0)
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    trainer = Trainer(checkpoint)
    sections = {"pause": pause, "steps": steps, "peers": peers, "sharded": sharded}
    for name in names or sections:
        with tempfile.TemporaryDirectory(dir=parent) as folder:
            sections[name](trainer, f"{folder}/state")
        ferry.trim()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
