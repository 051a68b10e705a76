"""dcp_ranks.py BACKEND DEVICE: checks of saving that need several processes, or kill one.

This process only forks, so that PyTorch is imported once and each child can start CUDA.
"""

import contextlib
import gc
import inspect
import itertools
import multiprocessing
import os
import pathlib
import random
import runpy
import signal
import subprocess
import sys
import time
import uuid
from unittest import mock

import numpy as np
import pytest
import torch
import torch._dynamo  # which the first optimizer of each child would import
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from servers import Server
from support import assert_same, assert_same_dicts, assert_same_trees
from torch.distributed._shard import sharded_tensor
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh

import tensorferry as ferry
from tensorferry.torch.dcp import Reader, Stager, Writer

try:
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor import DTensor, Replicate, Shard

    HAS_FSDP_FOR_CPUS = True
except ImportError:  # PyTorch 2.4
    from torch.distributed._composable.fsdp import fully_shard
    from torch.distributed._tensor import DTensor, Replicate, Shard

    HAS_FSDP_FOR_CPUS = False

BACKEND, DEVICE = sys.argv[1:3]
IS_LONG = bool(os.environ.get("FERRY_LONG_TESTS"))
COMMAND = pathlib.Path(ferry.__file__).with_name("bin") / "tensorferry"
ROOT = pathlib.Path(__file__).parents[2]
FORKS = multiprocessing.get_context("fork")


def play(store, rank, ranks, function, arguments):
    os.environ["NCCL_SOCKET_IFNAME"] = os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    if DEVICE == "cuda":
        torch.cuda.set_device(0)
    if ranks > 0:
        backend = "gloo" if BACKEND == "gloo" else "cpu:gloo,cuda:nccl"
        dist.init_process_group(
            backend, store=dist.FileStore(store, ranks), rank=rank, world_size=ranks
        )
    function(*arguments)
    if ranks > 0:
        dist.all_reduce(torch.zeros(1))


@contextlib.contextmanager
def started(ranks, function, *arguments):
    """With 0 ranks, it is one process with no group."""
    store = f"store-{uuid.uuid4().hex}"
    players = [
        FORKS.Process(target=play, args=(store, rank, ranks, function, arguments))
        for rank in range(max(ranks, 1))
    ]
    for player in players:
        player.start()
    try:
        yield players
    finally:
        for player in players:
            player.kill()
            player.join()


def run(ranks, function, *arguments):
    with started(ranks, function, *arguments) as players:
        for player in players:
            player.join(120)
            assert player.exitcode == 0, function.__name__


def run_until_killed(ranks, function, *arguments):
    """The last rank kills itself."""
    with started(ranks, function, *arguments) as players:
        players[-1].join(120)
        assert players[-1].exitcode == -signal.SIGKILL


# ---- Training that is saved, killed and resumed ----


def build():
    torch.manual_seed(0)
    nn = torch.nn
    return nn.Sequential(nn.Linear(7, 33), nn.GELU(), nn.Dropout(), nn.Linear(33, 2)).to(DEVICE)


def random_state():
    on_gpu = torch.cuda.get_rng_state() if DEVICE == "cuda" else None
    return (random.getstate(), np.random.get_state(), torch.get_rng_state(), on_gpu)


def set_random_state(state):
    random.setstate(state[0])
    np.random.set_state(state[1])
    torch.set_rng_state(state[2])
    if DEVICE == "cuda":
        torch.cuda.set_rng_state(state[3])


def seed(number):
    random.seed(number)
    np.random.seed(number)
    torch.manual_seed(number)


def loss_of(model):
    x = torch.randn(5, 7, device=DEVICE) * random.random() + np.random.rand()
    return model(x).square().mean()


def train_plainly(path, steps, killed_at=None):
    model = build()
    optimizer = torch.optim.AdamW(model.parameters())
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=steps + 1)
    scaler = torch.amp.GradScaler(DEVICE, growth_interval=2)
    parts = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "scaler": scaler}
    seed(1)
    if os.path.exists(path):
        state = ferry.load(path, tree=True)
        for name, part in parts.items():
            part.load_state_dict(state[name])
        set_random_state(state["random"])
    ticket = None
    for step in range(scheduler.last_epoch, steps):
        optimizer.zero_grad()
        scaler.scale(loss_of(model)).backward()
        scaler.step(optimizer)
        scaler.update()
        scheduler.step()
        if ticket is not None:
            ticket.result()
        state = {name: part.state_dict() for name, part in parts.items()}
        ticket = ferry.save_async(state | {"random": random_state()}, path)
        if step == killed_at:
            os.kill(os.getpid(), signal.SIGKILL)
    ticket.result()
    torch.save(state, f"{path}.pt")


def expect_same_results(path, reference):
    assert_same_trees(*(torch.load(f"{p}.pt", weights_only=False) for p in (path, reference)))


def check_plain_training():
    steps = 200 if IS_LONG else 8
    run(0, train_plainly, "unbroken", steps)
    for killed_at in range(4, steps - 1, 7):
        run_until_killed(0, train_plainly, "broken", steps, killed_at)
    run(0, train_plainly, "broken", steps)
    run(0, expect_same_results, "broken", "unbroken")


class Trainer:
    def __init__(self):
        self.model, mesh = build(), init_device_mesh(DEVICE, (dist.get_world_size(),))
        for part in (self.model[0], self.model[3], self.model):
            fully_shard(part, mesh=mesh)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), 0.01)
        self.scheduler = torch.optim.lr_scheduler.ExponentialLR(self.optimizer, 0.99)
        self.rank = str(dist.get_rank())
        seed(dist.get_rank())

    def step(self):
        loss_of(self.model).backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.scheduler.step()

    def state_dict(self):
        model, optimizer = get_state_dict(self.model, self.optimizer)
        state = {"model": model, "optimizer": optimizer, "scheduler": self.scheduler.state_dict()}
        return state | {"random": {f"rank{self.rank}": random_state()}}

    def load_state_dict(self, state):
        parts = {"model_state_dict": state["model"], "optim_state_dict": state["optimizer"]}
        set_state_dict(self.model, self.optimizer, **parts)
        self.scheduler.load_state_dict(state["scheduler"])
        if "random" in state:
            set_random_state(state["random"][f"rank{self.rank}"])

    def resume(self, reader):
        """A rank that is new keeps its seed."""
        state = self.state_dict()
        if f"run.random.rank{self.rank}" not in reader.read_metadata().state_dict_metadata:
            del state["random"]
        dcp.load({"run": state}, storage_reader=reader)
        self.load_state_dict(state)


def train_unbroken(steps):
    """PyTorch's own files carry the state from one world size to the next."""
    trainer = Trainer()
    if os.path.exists("reference"):
        trainer.resume(dcp.FileSystemReader("reference"))
    while trainer.scheduler.last_epoch < steps:
        trainer.step()
    dcp.save({"run": trainer}, checkpoint_id="reference")


def train_sharded(steps, killed_at=None):
    trainer, future = Trainer(), None
    group = dist.new_group(backend="gloo")  # the save's collectives run beside the trainer's
    if os.path.exists("sharded"):
        trainer.resume(Reader("sharded"))
    while trainer.scheduler.last_epoch < steps:
        trainer.step()
        if future is not None:
            future.result()
        writer = Writer("sharded")
        future = dcp.async_save({"run": trainer}, storage_writer=writer, process_group=group)
        if (
            trainer.scheduler.last_epoch == killed_at
            and dist.get_rank() == dist.get_world_size() - 1
        ):
            os.kill(os.getpid(), signal.SIGKILL)
    future.result()


def expect_the_references_bits(steps):
    from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

    dcp_to_torch_save("reference", "reference.pt")
    wanted, got = torch.load("reference.pt", weights_only=False), ferry.load("sharded", tree=True)
    assert got["run"]["scheduler"]["last_epoch"] == steps
    assert_same_trees(in_order(got), in_order(wanted))


def in_order(tree):
    if isinstance(tree, dict):
        return {key: in_order(tree[key]) for key in sorted(tree)}
    return list(map(in_order, tree)) if isinstance(tree, list) else tree


def check_training_under_fsdp():
    if not HAS_FSDP_FOR_CPUS and DEVICE == "cpu":
        return
    stretch, done = 60 if IS_LONG else 4, 0
    for ranks in (2, 3) if BACKEND == "gloo" else (1,):
        run(ranks, train_unbroken, done + stretch)
        for killed_at in range(done + 2, done + stretch, 7):
            run_until_killed(ranks, train_sharded, done + stretch, killed_at)
        done += stretch
        run(ranks, train_sharded, done)
        run(0, expect_the_references_bits, done)


def train_and_park():
    results = []
    for parks in (False, True):
        trainer = Trainer()
        for _ in range(3):
            trainer.step()
            if parks:
                parked = ferry.park([trainer.model, trainer.optimizer], keep=True)
                with parked, pytest.raises(RuntimeError, match="is parked"):
                    trainer.model[0].weight.to_local().clone()
        results.append({name: x.to_local() for name, x in trainer.model.state_dict().items()})
    assert_same_dicts(*results)


def check_parking_under_fsdp():
    if HAS_FSDP_FOR_CPUS:
        run(2 if BACKEND == "gloo" else 1, train_and_park)


# ---- Placements ----


def wholes(step=0):
    generator = torch.Generator().manual_seed(step)
    shapes = {
        "matrix": (13, 10),
        "cube": (3, 5, 7),
        "short": (1, 3),
        "none": (0, 4),
        "wide": (2, 0),
    }
    return {name: torch.randn(shape, generator=generator) for name, shape in shapes.items()}


def distribute(whole, mesh, placements):
    """With no collective, since gloo has few for a GPU."""
    local = whole
    for size, index, placement in zip(mesh.shape, mesh.get_coordinate(), placements, strict=True):
        if placement.is_shard():
            length = local.shape[placement.dim]
            share = -(-length // size)
            start = min(index * share, length)
            local = local.narrow(placement.dim, start, min(share, length - start))
    shape = {"shape": whole.shape, "stride": whole.stride()}
    return DTensor.from_local(local.to(DEVICE, copy=True), mesh, placements, **shape)


def layouts():
    """Each way to place a tensor on these ranks."""
    ranks = dist.get_world_size()
    mesh = init_device_mesh(DEVICE, (2, 2) if ranks == 4 else (ranks,))
    return mesh, list(itertools.product([Shard(0), Shard(1), Replicate()], repeat=mesh.ndim))


def save_each_layout():
    mesh, ways = layouts()
    state = {
        f"{name}.{at}": distribute(whole, mesh, way)
        for name, whole in wholes().items()
        for at, way in enumerate(ways)
    }
    dcp.save(Stager().stage(state), storage_writer=Writer("layouts", durable=False))


def load_each_layout():
    mesh, ways = layouts()
    names = list(Reader("layouts").read_metadata().state_dict_metadata)
    assert len(names) == 9 * len(wholes())
    wanted = {name: wholes()[name.partition(".")[0]] for name in names}
    for way in ways:
        state = {name: distribute(whole + 1, mesh, way) for name, whole in wanted.items()}
        dcp.load(state, storage_reader=Reader("layouts"))
        for name, whole in wanted.items():
            assert_same(state[name].to_local(), distribute(whole, mesh, way).to_local())


def read_as_one_model():
    wanted = {f"{name}.{at}": whole for name, whole in wholes().items() for at in range(9)}
    assert_same_dicts(ferry.load("layouts", DEVICE), wanted)
    assert_same_dicts(dict(ferry.load_iter("layouts", DEVICE)), wanted)
    assert_same_dicts(ferry.offload_checkpoint("layouts").restore(), wanted)
    for key in (np.s_[2:9, 3:], np.s_[::3, 4], np.s_[7]):
        slices = {name: key for name in wanted if name.startswith("matrix")}
        got = ferry.load("layouts", DEVICE, names=slices, slices=slices, dtype=torch.bfloat16)
        assert_same_dicts(got, {name: wanted[name][key].bfloat16() for name in slices})
    with Server() as server:
        for file in pathlib.Path("layouts").iterdir():
            server.publish(file)
        url = f"{server.url}/model.safetensors.index.json"
        assert_same_dicts(ferry.load(url, DEVICE), wanted)
        slices = {name: np.s_[::3] for name in wanted if name.startswith("cube")}
        got = ferry.load(url, DEVICE, names=slices, slices=slices)
        assert_same_dicts(got, {name: wanted[name][::3] for name in slices})
    for arguments in (["convert", "layouts", "converted"], ["load", "--verify", "layouts"]):
        subprocess.run([COMMAND, *arguments], check=True, stdout=subprocess.DEVNULL)
    assert os.listdir("converted") == ["model.safetensors"]
    assert_same_dicts(ferry.load("converted", tree=True), wanted)


def check_each_layout_loads_as_each_other():
    if BACKEND == "gloo":
        run(4, save_each_layout)
        run(3, load_each_layout)
        run(0, read_as_one_model)


# ---- Two ranks that go through several cases ----


def as_rows(whole):
    return distribute(whole, init_device_mesh(DEVICE, (dist.get_world_size(),)), [Shard(0)])


def save_sharded_tensors():
    def make(whole):
        rank = dist.get_rank()
        shard = sharded_tensor.Shard.from_tensor_and_offsets(
            whole[rank, None].clone(), [rank, 0], rank
        )
        return sharded_tensor.init_from_local_shards([shard], *whole.shape)

    whole = torch.arange(6.0).view(2, 3)
    dcp.async_save({"w": make(whole)}, storage_writer=Writer("old_style")).result()
    target = make(-whole)
    dcp.load({"w": target}, storage_reader=Reader("old_style"))
    assert_same(target.local_tensor(), whole[dist.get_rank(), None])


def save_with_cached_plans():
    if "enable_plan_caching" in inspect.signature(dcp.DefaultSavePlanner).parameters:
        for step in range(3):
            planner = dcp.DefaultSavePlanner(enable_plan_caching=True)
            state = {"w": as_rows(wholes(step)["matrix"]), "step": step}
            dcp.save(state, storage_writer=Writer("cached"), planner=planner)
            assert_same_trees(
                ferry.load("cached", tree=True), state | {"w": wholes(step)["matrix"]}
            )


def save_quantized_weights():
    """Blocks of scales straddle the ranks' pieces, and the scales are in pieces too."""
    mesh, codes = init_device_mesh(DEVICE, (2,)), torch.arange(384 * 256).view(384, 256) % 119
    scales = torch.arange(1.0, 7).view(3, 2)
    state = {"weight": codes.byte().view(torch.float8_e4m3fn), "weight_scale_inv": scales}
    wanted = state["weight"].float() * scales.repeat_interleave(128, 0).repeat_interleave(128, 1)
    if hasattr(torch, "float4_e2m1fn_x2"):
        state["packed"] = codes.byte().view(torch.float4_e2m1fn_x2)
    for axis in (0, 1):
        saved = {name: distribute(whole, mesh, [Shard(axis)]) for name, whole in state.items()}
        dcp.save(saved, storage_writer=Writer("quantized"))
        assert_same_dicts(ferry.load("quantized"), state)
        assert_same(ferry.load("quantized", DEVICE, dtype="float32")["weight"], wanted)
        loaded = {
            n: distribute(torch.empty_like(x), mesh, [Shard(1 - axis)]) for n, x in state.items()
        }
        dcp.load(loaded, storage_reader=Reader("quantized"))
        for name, whole in state.items():
            assert_same(
                loaded[name].to_local(), distribute(whole, mesh, [Shard(1 - axis)]).to_local()
            )


def refuse_what_would_not_be_whole():
    rank, state = dist.get_rank(), {"w": as_rows(wholes()["matrix"])}
    short = as_rows(wholes()["short"])
    dcp.save(state, storage_writer=Writer("kept"))
    with pytest.raises(dcp.CheckpointException, match="of type set"):
        dcp.save(
            {"w": state["w"] + 1, str(rank): {1} if rank else 1}, storage_writer=Writer("kept")
        )
    with pytest.raises(dcp.CheckpointException, match="another folder or disk"):
        dcp.save({"w": state["w"] + 1}, storage_writer=Writer("elsewhere" if rank else "kept"))
    if "use_collectives" in inspect.signature(dcp.save).parameters:
        with pytest.raises(dcp.CheckpointException, match="a gap"):
            dcp.save({"w": state["w"] + 1}, storage_writer=Writer("kept"), no_dist=True)
        if rank == 1:  # which has no part of this one
            with pytest.raises(dcp.CheckpointException, match="any part of"):
                dcp.save({"w": short}, storage_writer=Writer("kept"), no_dist=True)
        with pytest.raises(ferry.Error, match="use_collectives"):
            dcp.save(state, storage_writer=Writer("kept"), use_collectives=False)
    with pytest.raises(ferry.Error, match=r"DTensor.*tensorferry\.torch\.dcp"):
        ferry.save(state, "kept")
    assert_same(ferry.load("kept")["w"], wholes()["matrix"])

    dcp.save(state, storage_writer=Writer("later"))
    with pytest.raises(dcp.CheckpointException, match="different checkpoints"):
        dcp.load(state, storage_reader=Reader("later" if rank else "kept"))


def go_through_cases():
    save_sharded_tensors()
    save_with_cached_plans()
    save_quantized_weights()
    refuse_what_would_not_be_whole()


def check_cases():
    if BACKEND == "gloo":
        run(2, go_through_cases)


# ---- Kills at random moments ----


def save_for_ever(first, finished):
    mesh = init_device_mesh(DEVICE, (dist.get_world_size(),))
    tensors = [distribute(torch.zeros(300, 300), mesh, [Shard(at % 2)]) for at in range(4)]
    with contextlib.suppress(RuntimeError):  # a peer has gone
        for step in itertools.count(first):
            for tensor in tensors:
                tensor.to_local().fill_(step)
            state = {"tensors": tensors, "steps": {f"rank{dist.get_rank()}": step}}
            dcp.save(state, storage_writer=Writer("killed", durable=step % 2 == 0))
            finished[dist.get_rank()] = step
    os._exit(0)


def expect_one_step(finished, ranks):
    state = ferry.load("killed", tree=True, framework="numpy")
    (step,) = {*np.unique(np.stack(state["tensors"])), *state["steps"].values()}
    assert len(state["steps"]) == ranks and step in (finished, finished + 1)


def save_once():
    dcp.save({"w": torch.ones(1)}, storage_writer=Writer("killed"))
    assert len(os.listdir("killed")) == 2, os.listdir("killed")


def check_kills_never_leave_a_mixture():
    dice = random.Random(0)
    for kill in range(500 if IS_LONG else 5 if DEVICE == "cpu" else 2):
        ranks = dice.choice([2, 3]) if BACKEND == "gloo" else 1
        finished = FORKS.RawArray("q", ranks)
        with started(ranks, save_for_ever, 10_000 * kill + 1, finished) as players:
            while not all(finished):
                assert all(player.is_alive() for player in players)
                time.sleep(0.002)
            time.sleep(dice.random() * 0.05)
            dice.choice(players).kill()
            time.sleep(dice.choice([0, 0.05]))  # the others may go on for a while
        run(0, expect_one_step, max(finished), ranks)
    run(0, save_once)


# ---- The example ----


def run_the_example(steps):
    os.environ |= {"LOCAL_RANK": "0", "LOCAL_WORLD_SIZE": str(dist.get_world_size())}
    sys.argv[1:] = ["example", str(steps)]
    with mock.patch.multiple(
        dist, init_process_group=mock.DEFAULT, destroy_process_group=mock.DEFAULT
    ):
        runpy.run_path(str(ROOT / "examples/resume_sharded.py"))
    state = ferry.load("example", tree=True)
    assert state["step"] == state["optimizer"]["state"]["0.weight"]["step"] == steps


def check_the_example():
    if HAS_FSDP_FOR_CPUS and (BACKEND, DEVICE) != ("gloo", "cuda"):
        run(2 if DEVICE == "cpu" else 1, run_the_example, 2)
        run(1, run_the_example, 3)


if __name__ == "__main__":
    gc.freeze()  # or each child would copy the pages of all objects, to collect them
    for name, check in list(globals().items()):
        if name.startswith("check_") and (len(sys.argv) == 3 or name in sys.argv):
            check()
