"""`load_iter`."""

import os
import pathlib

import numpy as np
import pytest
import torch
from support import assert_same, assert_same_dicts

import tensorferry as ferry
from tensorferry import _load_iter

PATH = "m.safetensors"
ROW_BYTES = 4 * 1024


@pytest.fixture
def stored():
    tensors = {f"w{i:02}": torch.randn(1 + i % 5, 1024) for i in range(30)}
    tensors |= {"empty": torch.empty(0, 3), "step": torch.tensor(7)}
    ferry.save(tensors, PATH)
    return tensors


@pytest.mark.parametrize("budget", [None, 1, "30kB", "1MB"])
def test_kept_tensors_are_those_of_load(stored, device, budget):
    got = list(ferry.load_iter(PATH, device, budget=budget))
    assert [name for name, _ in got] == list(ferry.load(PATH))
    assert {tensor.device.type for _, tensor in got} == {device}
    assert_same_dicts(dict(got), stored)


def test_it_takes_the_keywords_of_load(stored, device):
    how = {"names": ["w09", "step", "w03"], "slices": {"w03": np.s_[1:, 5:9]}, "dtype": "bfloat16"}
    devices = {"": device, "step": "cpu"}
    got = dict(ferry.load_iter(pathlib.Path(PATH).read_bytes(), devices, **how))
    assert list(got) == how["names"]
    assert_same_dicts(got, ferry.load(PATH, **how))
    assert (got["w09"].device.type, got["step"].device.type) == (device, "cpu")
    [(_, array)] = ferry.load_iter(PATH, names=["w01"], framework="numpy")
    np.testing.assert_array_equal(array, stored["w01"].numpy())


def test_quantized_weights_are_decoded(device):
    codes, scale = torch.randn(8, 32).to(torch.float8_e4m3fn), torch.tensor(0.5)
    ferry.save({"a.weight": codes, "a.weight_scale": scale}, PATH)
    got = dict(ferry.load_iter(PATH, device, dtype="float32", budget=1))
    assert_same_dicts(got, {"a.weight": codes.float() * scale})


def test_tensors_that_share_a_storage_get_their_own(device):
    whole = torch.randn(6, 4)
    torch.save({"whole": whole, "part": whole[2:].T}, "m.bin")
    got = dict(ferry.load_iter("m.bin", device))
    got["whole"].zero_()
    assert_same(got["part"], whole[2:].T.contiguous())


@pytest.mark.parametrize("rows", [2, 12, 64])
def test_it_reads_ahead_within_the_budget(stored, device, monkeypatch, rows):
    ahead, plan_reads, most = {}, _load_iter.plan_reads, 0

    def counting(*args, **kwargs):
        tensors, transfer = plan_reads(*args, **kwargs)
        ahead.update({name: tensor.nbytes for name, tensor in tensors.items()})
        return tensors, transfer

    monkeypatch.setattr(_load_iter, "plan_reads", counting)
    for name, _ in ferry.load_iter(PATH, device, budget=rows * ROW_BYTES):
        assert sum(ahead.values()) <= rows * ROW_BYTES or len(ahead) == 1
        most = max(most, sum(ahead.values()))
        del ahead[name]
    assert most > rows * ROW_BYTES / 2


def test_bad_arguments_are_refused_by_the_call(stored, device):
    with pytest.raises(ferry.Error, match="nothing"):
        ferry.load_iter(PATH, device, names=["nothing"])
    with pytest.raises(ferry.Error, match="positive size"):
        ferry.load_iter(PATH, device, budget=0)
    with pytest.raises(ferry.Error, match="no device is given"):
        ferry.load_iter(PATH, {"w00": device})
    with pytest.raises(FileNotFoundError):
        ferry.load_iter("absent.safetensors", device)


def test_stopping_early_closes_the_file(stored, device):
    dict(ferry.load_iter(PATH, device))
    before = len(os.listdir("/proc/self/fd"))
    tensors = ferry.load_iter(PATH, device, budget="100kB", names=["w04", "w05", "w09", "w14"])
    name, tensor = next(tensors)
    tensors.close()
    assert_same(tensor, stored[name])
    assert len(os.listdir("/proc/self/fd")) <= before


def test_two_checkpoints_are_never_mixed(stored, device):
    tensors = ferry.load_iter(PATH, device, budget=1)
    ferry.save({name: torch.zeros_like(x) for name, x in stored.items()}, PATH)
    assert_same_dicts(dict(tensors), stored)

    os.utime(PATH, (1, 1))
    tensors = ferry.load_iter(PATH, device, budget=1)
    next(tensors)
    with open(PATH, "r+b") as file:
        file.seek(-4, os.SEEK_END)
        file.write(b"else")
    with pytest.raises(OSError, match="has changed since it was opened"):
        list(tensors)
