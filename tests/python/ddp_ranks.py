"""ddp_ranks.py BACKEND DEVICE RANKS: what each rank checks of the communication hook."""

import gc
import multiprocessing
import os
import pickle
import sys
from unittest import mock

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
    def __init__(self, device, dtype=torch.float32, ddp=None, model=None, state=None, **settings):
        self.model = (model or Weighing()).to(device, dtype)
        self.ddp = DistributedDataParallel(self.model, bucket_cap_mb=0.003, **ddp or {})
        self.state = state or CompressionState(**settings)
        self.layouts = set()
        self.ddp.register_comm_hook(self.state, self.hook)
        self.balance = 0

    def hook(self, state, bucket):
        self.layouts.add((bucket.index(), *map(id, bucket.parameters())))
        return compression_hook(state, bucket)

    def step(self, used=5, spoil=False, set_to_none=True):
        inputs = [torch.randn_like(weight) for weight in self.model.weights]
        inputs[0][-1] *= float("inf") if spoil else 1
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
    with pytest.raises(ferry.Error, match=r"size of the residual 'weights\.0'"):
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


def check_the_default_range_loses_no_column(device):
    for bits in (1, 2, 4, 8, 16):
        trial = Trial(device, torch.float16, bits=bits)
        for _ in range(2):
            trial.model.zero_grad()
            trial.ddp([torch.full_like(w, 40000) for w in trial.model.weights]).backward()
            assert all((weight.grad == 40000).all() for weight in trial.model.weights)


def check_a_float16_mean_overflows_only_if_a_gradient_does(device):
    trial = Trial(device, torch.float16, bits=2)
    inputs = [torch.linspace(-6e4, 6e4, len(w)).to(w) for w in trial.model.weights]
    for overflows in (False, False, False, False, True):
        inputs[0][0] *= 2 if overflows and dist.get_rank() == 0 else 1
        trial.model.zero_grad()
        trial.ddp(inputs).backward()
        assert all(w.grad.isfinite().all() for w in trial.model.weights) != overflows


def check_no_more_is_sent_than_the_plain_gradient(device):
    def watch(name):
        return mock.patch.object(dist, name, wraps=getattr(dist, name))

    for size, dtype, bits in (1, torch.float32, 1), (3000, torch.bfloat16, 16):
        trial = Trial(device, dtype, model=Weighing([size] * 5), bits=bits)
        with watch("all_reduce") as reduce, watch("all_to_all_single") as scatter:
            trial.step()
        calls = reduce.call_args_list + scatter.call_args_list
        assert 0 < sum(call.args[0].nbytes for call in calls) <= 5 * size * dtype.itemsize
        assert (gather(trial.given).mean(0) - trial.got).abs().max() < 0.05
        assert not trial.owed().any()


def check_a_plain_bucket_sends_loaded_residuals(device):
    trial = Trial(device, ddp={"find_unused_parameters": True}, model=Weighing([2] * 5))
    trial.state.load_state_dict(trial.model, {f"weights.{i}": torch.ones(2) for i in range(5)})
    trial.balance = 1
    for used in (3, 5):
        trial.step(used)
        assert gather(trial.balance - trial.owed()).sum(0).abs().max() < 1e-4
    assert not trial.owed().any()


def check_residuals_are_dropped_after_an_overflow(device):
    trial = Trial(device)
    trial.step()
    trial.step()
    assert trial.owed().any()
    trial.step(spoil=dist.get_rank() == 0)
    assert not trial.owed().any()
    trial.balance = 0
    trial.step()
    assert gather(trial.balance - trial.owed()).sum(0).abs().max() < 1e-4


def check_residuals_follow_the_loss_scale(device):
    scaler = torch.amp.GradScaler(device, init_scale=4.0, growth_interval=1)
    plain, scaled = Trial(device), Trial(device, scaler=scaler)
    optimizer = torch.optim.SGD(scaled.model.parameters(), lr=0)
    for new_scale in (None, None, 0.5, None):
        inputs = [torch.randn_like(weight) for weight in plain.model.weights]
        plain.model.zero_grad()
        plain.ddp(inputs).backward()
        optimizer.zero_grad()
        scaler.scale(scaled.ddp(inputs)).backward()
        scaler.step(optimizer)
        scaler.update(new_scale)
        for wanted, got in zip(plain.model.weights, scaled.model.weights, strict=True):
            assert torch.equal(got.grad, wanted.grad)
        assert torch.equal(scaled.owed(), plain.owed() * scaler.get_scale())
    with pytest.raises(ferry.Error, match="must be a GradScaler"):
        CompressionState(scaler=1024.0)


def check_the_python_reducer(device):
    with torch._dynamo.config.patch(optimize_ddp="python_reducer"):
        model = Weighing([(50, 60), 7, 900, (), 5000])
        model.weights[0] = torch.nn.Parameter(torch.ones(60, 50).T)
        ddp = DistributedDataParallel(model.to(device))
    state = CompressionState()
    ddp.register_comm_hook(state, compression_hook)
    balance = 0
    for _ in range(3):
        inputs = [torch.randn_like(weight) for weight in model.weights]
        model.zero_grad()
        ddp(inputs).backward()
        got = torch.cat([weight.grad.t().flatten() for weight in model.weights])
        balance += torch.cat([x.t().flatten() for x in inputs]) - got
        owed = torch.cat(list(state.state_dict(model).values()))
        assert (gather(got) == got).all()
        assert gather(balance - owed).sum(0).abs().max() < 1e-4
    assert owed.abs().mean() > 0.1


def check_a_state_with_a_group_is_pickled(device):
    members = list(range(min(2, dist.get_world_size())))
    group = dist.new_group(members)
    if dist.get_rank() not in members:
        return
    alike = {"device": device, "ddp": {"process_group": group}}
    first = Trial(**alike, model=Weighing([2000] * 5), process_group=group, bits=2)
    first.step()
    first.step()
    state = pickle.loads(pickle.dumps(first.state))
    second = Trial(**alike, model=Weighing([2000] * 5), state=state)
    assert state.bits == 2 and first.owed().any() and torch.equal(second.owed(), first.owed())
    second.balance = first.balance
    second.step()
    lost = second.balance - second.owed()
    dist.all_reduce(lost, group=group)
    assert lost.abs().max() < 1e-4
    with pytest.raises(RuntimeError, match="parameters that this model does not train"):
        Trial(**alike, state=pickle.loads(pickle.dumps(first.state))).step()


def check_all_ranks_may_unpickle_the_first_ones_state(device):
    first = Trial(device)
    first.step()
    pickles = [pickle.dumps(first.state)]
    dist.broadcast_object_list(pickles, src=0)
    second = Trial(device, state=pickle.loads(pickles[0]))
    second.balance = first.owed() * (dist.get_rank() == 0)
    second.step()
    assert gather(second.balance - second.owed()).sum(0).abs().max() < 1e-4


class OldState:
    pass


class OldBucket:
    pass


def pickle_as_version_1_0(parameters, residual, own, own_residual):
    state, bucket = OldState(), OldBucket()
    vars(bucket).update(
        parameters=parameters, residual=residual, own=own, own_residual=own_residual
    )
    vars(state).update(
        bits=4,
        block_size=1024,
        error_feedback=True,
        coding={"bits": 4, "block_size": 1024, "zero_threshold": True, "range": "rms"},
        group=None,
        rank=dist.get_rank(),
        ranks=dist.get_world_size(),
        _settings=(4, 0, 1024),
        _has_compared_ranks=True,
        _buckets={tuple(map(id, parameters)): bucket},
        _owed={},
        _flights=[],
        _was_used=dict.fromkeys(parameters, False),
    )
    data = pickle.dumps(state, protocol=2)
    data = data.replace(b"__main__\nOldState", b"tensorferry.torch\nCompressionState")
    return data.replace(b"__main__\nOldBucket", b"tensorferry._ddp\n_Bucket")


def check_what_version_1_0_stored(device):
    parameters = list(Weighing().parameters())
    residual, own_residual = torch.randn(8908), torch.randn(1024)
    owed = residual + torch.nn.functional.pad(own_residual, (0, 8908 - 1024))
    data = pickle_as_version_1_0(parameters, residual, slice(0, 1024), own_residual)
    unpickled, loaded = Trial(device, state=pickle.loads(data)), Trial(device, bits=4)
    parts = owed.split([parameter.numel() for parameter in parameters])
    loaded.state.load_state_dict(loaded.model, {f"weights.{i}": r for i, r in enumerate(parts)})
    for trial in (unpickled, loaded):
        trial.balance = owed.to(device, torch.float64)
        assert torch.equal(trial.owed().cpu(), owed)
        trial.step()
        assert gather(trial.balance - trial.owed()).sum(0).abs().max() < 1e-4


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
