"""ddp_ranks.py BACKEND DEVICE RANKS: what each rank checks of the communication hook."""

import gc
import multiprocessing
import os
import sys

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

import tensorferry as ferry
from tensorferry.torch import CompressionState, compression_hook


class Weighing(torch.nn.Module):
    """Each parameter's gradient is the input that it is given."""

    def __init__(self, sizes=(3000, 7, 900, 1, 5000)):
        super().__init__()
        self.checkpoints = False
        self.weights = torch.nn.ParameterList(torch.ones(size) for size in sizes)

    def forward(self, inputs):
        return sum(self.weigh(i, inputs[i]) for i in (2, 4, 0, 3, 1) if i < len(inputs))

    def weigh(self, index, x):
        if not self.checkpoints:
            return (self.weights[index] * x).sum()
        return checkpoint(
            lambda y: (self.weights[index] * y).sum(),
            x.clone().requires_grad_(),
            use_reentrant=True,
        )


class Trial:
    def __init__(self, device, dtype=torch.float32, ddp=None, **settings):
        self.model = Weighing().to(device, dtype)
        self.ddp = DistributedDataParallel(self.model, bucket_cap_mb=0.003, **ddp or {})
        self.state = CompressionState(**settings)
        self.layouts = set()
        self.ddp.register_comm_hook(self.state, self.hook)
        self.balance = 0

    def hook(self, state, bucket):
        self.layouts.add((bucket.index(), *map(id, bucket.parameters())))
        return compression_hook(state, bucket)

    def step(self, used=5, spoil=False, set_to_none=True):
        inputs = [torch.randn_like(weight) for weight in self.model.weights]
        inputs[0][5] *= float("inf") if spoil else 1
        self.model.zero_grad(set_to_none)
        self.ddp(inputs[:used]).backward()
        got = [w.grad if w.grad is not None else torch.zeros_like(w) for w in self.model.weights]
        given = [x if i < used else torch.zeros_like(x) for i, x in enumerate(inputs)]
        self.given, self.got = torch.cat(given).double(), torch.cat(got).double()
        self.balance += self.given - self.got

    def owed(self):
        residuals = self.state.state_dict(self.model)
        return torch.cat([residuals[name] for name, _ in self.model.named_parameters()])


def gather(tensor):
    parts = [torch.empty_like(tensor) for _ in range(dist.get_world_size())]
    dist.all_gather(parts, tensor)
    return torch.stack(parts)


def check_nothing_is_lost_when_buckets_are_rebuilt(device):
    for ddp in ({}, {"gradient_as_bucket_view": True, "static_graph": True}):
        trial = Trial(device, ddp=ddp, block_size=100)
        for _ in range(6):
            trial.step()
            assert (gather(trial.got) == trial.got).all()
            assert gather(trial.balance - trial.owed()).sum(0).abs().max() < 1e-4
        assert trial.owed().abs().mean() > 0.1
        assert sum(layout[0] == 0 for layout in trial.layouts) == 2
        assert max(layout[0] for layout in trial.layouts) > 0


def check_many_bits_give_the_mean(device):
    for dtype, bits, allowed in ((torch.float64, 64, 1e-12), (torch.bfloat16, 8, 0.05)):
        trial = Trial(device, dtype, {"find_unused_parameters": True}, bits=bits, range="minmax")
        for used in (5, 3):
            trial.step(used)
            assert (gather(trial.given).mean(0) - trial.got).abs().max() < allowed


def check_nothing_is_lost_or_invented_for_unused_parameters(device):
    for has_views in (False, True):
        ddp = {"find_unused_parameters": True, "gradient_as_bucket_view": has_views}
        trial = Trial(device, ddp=ddp)
        for used in (5, 3, 5, 3, 3 + dist.get_rank() % 2, 5):
            trial.step(used, set_to_none=not has_views)
            assert gather(trial.balance - trial.owed()).sum(0).abs().max() < 1e-4
            assert used == 5 or not trial.got[-5000:].any()


def check_residuals_are_restored_and_reset(device):
    first, second = Trial(device), Trial(device, bits=4, block_size=64)
    first.step()
    second.state.load_state_dict(second.model, ferry.to(first.state.state_dict(first.model), "cpu"))
    second.balance = first.balance
    second.step()
    assert gather(second.balance - second.owed()).sum(0).abs().max() < 1e-4
    second.state.reset()
    assert second.state.state_dict(second.model) == {}
    with pytest.raises(ferry.Error, match=r"no parameter of that size for 'weights\.0'"):
        second.state.load_state_dict(second.model, {"weights.0": torch.zeros(2)})


def check_an_infinity_reaches_all_once(device):
    trial = Trial(device)
    for spoil in (False, True, False):
        trial.step(spoil=spoil and dist.get_rank() == 0)
        assert trial.got.isfinite().all() != spoil
        assert trial.owed().isfinite().all()


def check_a_rank_may_run_out_of_data(device):
    trial = Trial(device)
    trial.model.checkpoints = True  # each weight then has a backward pass of its own
    with trial.ddp.join():
        for _ in range(2 + dist.get_rank()):
            trial.step()
    assert trial.got.abs().mean() > 0


def check_ranks_must_agree(device):
    if dist.get_world_size() > 1:
        with pytest.raises(RuntimeError, match=r"disagree on bits: they have \[1, 2"):
            Trial(device, bits=1 << dist.get_rank()).step()


def play(backend, device, rank, ranks):
    os.environ["NCCL_HOSTID"] = f"rank{rank}"  # or NCCL refuses ranks that share a GPU
    os.environ["NCCL_SOCKET_IFNAME"] = os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    store = dist.FileStore("store", ranks)
    dist.init_process_group(backend, store=store, rank=rank, world_size=ranks)
    torch.manual_seed(rank)
    torch.set_num_threads(1)
    for name, check in list(globals().items()):
        if name.startswith("check_"):
            check(device)
    gc.collect()
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    backend, device, ranks = sys.argv[1], sys.argv[2], int(sys.argv[3])
    forks = multiprocessing.get_context("fork")  # so that PyTorch is imported only once
    players = [
        forks.Process(target=play, args=(backend, device, rank, ranks), daemon=True)
        for rank in range(ranks)
    ]
    for player in players:
        player.start()
    for player in players:
        player.join(90)
        assert player.exitcode == 0
