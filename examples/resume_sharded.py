"""Trains under FSDP, and saves in the background. A later run resumes, on any number of ranks.

usage: torchrun --nproc-per-node RANKS resume_sharded.py FOLDER STEPS
"""

import contextlib
import os
import sys

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from tensorferry.torch.dcp import Reader, Writer

folder, steps = sys.argv[1], int(sys.argv[2])
device = "cuda" if torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"]) else "cpu"
if device == "cuda":
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
dist.init_process_group("cpu:gloo,cuda:nccl" if device == "cuda" else "gloo")
for_saves = dist.new_group(backend="gloo")  # a save's collectives run beside the trainer's

torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(16, 64), torch.nn.GELU(), torch.nn.Linear(64, 16))
fully_shard(model, mesh=init_device_mesh(device, (dist.get_world_size(),)))
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)


def state_at(step: int) -> dict:
    weights, moments = get_state_dict(model, optimizer)
    return {"model": weights, "optimizer": moments, "step": step}


done = 0
with contextlib.suppress(FileNotFoundError):
    Reader(folder).read_metadata()
    dcp.load(state := state_at(0), storage_reader=Reader(folder))
    parts = {"model_state_dict": state["model"], "optim_state_dict": state["optimizer"]}
    set_state_dict(model, optimizer, **parts)
    done = state["step"]

saving = None
for step in range(done + 1, steps + 1):
    torch.manual_seed(step * dist.get_world_size() + dist.get_rank())
    batch = torch.randn(32, 16, device=device)
    loss = (model(batch) - batch).square().mean()
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    if step % 10 == 0 or step == steps:
        if saving is not None:
            saving.result()
        writer = Writer(folder)
        saving = dcp.async_save(state_at(step), storage_writer=writer, process_group=for_saves)
        if dist.get_rank() == 0:
            print(f"step {step}: loss {loss.item():.3f}")
if saving is not None:
    saving.result()
dist.destroy_process_group()
