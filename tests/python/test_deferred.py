"""Whatever is done to a deferred tensor gives what it would on a real one."""

import random

import pytest
import torch
from support import assert_same

import tensorferry as ferry
from tensorferry._source import open_checkpoint
from tensorferry._torch.pretrained.readers import deferred_state
from tensorferry._torch.recipes import Reads

STEPS = [
    lambda x: x.transpose(0, -1),
    lambda x: x.permute(*range(1, x.ndim), 0),
    lambda x: x.contiguous(),
    lambda x: x.reshape(-1, x.shape[0]),
    lambda x: x.flatten()[None],
    lambda x: x[..., ::2],
    lambda x: x[-3:],
    lambda x: x[None, -1],
    lambda x: x.chunk(2, -1)[-1],
    lambda x: x.split([0, len(x)])[1],
    lambda x: torch.cat([x, x[:1], x[:0]]),
    lambda x: torch.cat([x, x.float()], -1),
    lambda x: torch.stack([x, x.flip(0)], -1),
    lambda x: torch.stack([x, x], 1).squeeze(0),
    lambda x: x[:1].expand(2, *x.shape[1:]),
    lambda x: x.half(),
    lambda x: x.bfloat16(),
    lambda x: x.float(),
    lambda x: x.double(),
    lambda x: x * 3,
]


@pytest.fixture
def stored():
    tensors = {"a": torch.randn(4, 6), "b": torch.randn(5, 2, 3).bfloat16().permute(2, 0, 1)}
    torch.save(tensors, "m.bin")
    return tensors


def read(tensor, device):
    if (recipe := tensor.settle()) is None:
        return tensor.contiguous()
    target = torch.empty(tensor.shape, dtype=tensor.dtype, device=device)
    Reads([(recipe, target)]).run()
    return target


def test_random_chains_of_operators(stored, device):
    state, chooser = deferred_state(open_checkpoint("m.bin")), random.Random(0)
    for _ in range(400):
        name = chooser.choice("ab")
        got, wanted = state[name], stored[name]
        for step in chooser.choices(STEPS, k=chooser.randint(1, 4)):
            got, wanted = step(got), step(wanted)
        values = read(got.detach(), device) if hasattr(got, "settle") else got.contiguous()
        assert_same(values, wanted.contiguous())


def test_a_write_reaches_views_and_not_copies(stored, device):
    def change(x):
        view, copy = x.T[1:], x.clone()
        x[2].mul_(2)
        view[0] = 7
        return x, view, copy, x + 1

    state = deferred_state(open_checkpoint("m.bin"))
    for got, wanted in zip(change(state["a"]), change(stored["a"]), strict=True):
        assert_same(read(got, device) if hasattr(got, "settle") else got, wanted.contiguous())
    assert_same(ferry.load("m.bin")["b"].contiguous(), read(state["b"], device))
