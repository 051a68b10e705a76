"""`load` and `load_into`, on files from the safetensors package."""

import json
import os
import pathlib

import numpy as np
import pytest
import safetensors.torch
import torch
from support import (
    DTYPES,
    FRAMEWORKS,
    as_numpy,
    assert_same,
    assert_same_dicts,
    make,
    random_bits,
    tensor_type,
)
from torch import nn

import tensorferry as ferry

PATH = "m.safetensors"


def write(tensors):
    safetensors.torch.save_file(tensors, PATH)
    return tensors


def write_raw(header, data):
    text = json.dumps(header).encode()
    text += b" " * (1 - len(text) % 2)
    pathlib.Path(PATH).write_bytes(len(text).to_bytes(8, "little") + text + data)


def test_every_dtype_and_shape(device):
    saved = {str(dtype): random_bits(dtype, 3, 10) for dtype in DTYPES}
    write(saved | {"none": torch.ones(0), "flat": torch.ones(2, 0), "one": torch.tensor(7)})
    loaded = ferry.load(pathlib.Path(PATH), device)
    assert all(t.device.type == device for t in loaded.values())
    assert all(t.untyped_storage().nbytes() == t.nbytes for t in loaded.values())
    assert [loaded.pop(name).tolist() for name in ("none", "flat", "one")] == [[], [[], []], 7]
    assert_same_dicts(loaded, saved)


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_each_framework(framework, device):
    make(framework, np.ones(1), device)
    write({"x": torch.tensor([1.5, 2.5]), "ids": torch.tensor([1 << 40])})
    loaded = ferry.load(PATH, device, framework=framework, dtype="float16")
    assert isinstance(loaded["x"], tensor_type(framework))
    np.testing.assert_array_equal(as_numpy(loaded["x"]), np.float16([1.5, 2.5]), strict=True)
    assert as_numpy(loaded["ids"]).tolist() == [1 << 40]


def test_names_and_a_map_of_devices(device):
    saved = write({name: torch.randn(2) for name in ("a.x", "a.y", "ab", "c")})
    loaded = ferry.load(PATH, {"a": device, "a.y": "cpu", "": "cpu"}, names=["ab", "a.y", "a.x"])
    assert [(n, t.device.type) for n, t in loaded.items()] == [
        ("ab", "cpu"),
        ("a.y", "cpu"),
        ("a.x", device),
    ]
    assert_same(loaded["a.x"], saved["a.x"])
    with pytest.raises(ferry.Error, match="no device is given for 'ab'"):
        ferry.load(PATH, {"a": "cpu"})
    with pytest.raises(ferry.Error, match='has no tensor "d"'):
        ferry.load(PATH, names="d")


def test_slices_mean_what_they_do_in_numpy(device):
    values = write({"x": torch.randn(5, 6, 7)})["x"].numpy()
    s = np.s_
    keys = [
        s[1],
        s[-1, 2, 3],
        s[:, 2:4],
        s[..., ::3],
        s[::-2, None, -3:],
        s[4:2],
        s[:99, ..., 0],
        (),
    ]
    for key in keys:
        loaded = ferry.load(PATH, device, slices={"x": key})["x"]
        np.testing.assert_array_equal(as_numpy(loaded), values[key], strict=True)
    for key, words in [(5, "outside axis 0"), (s[0, 0, 0, 0], "too long"), ([0], "takes integers")]:
        with pytest.raises(ferry.Error, match=f'"x".*{words}'):
            ferry.load(PATH, slices={"x": key})
    with pytest.raises(ferry.Error, match="slices= has 'y'"):
        ferry.load(PATH, slices={"y": 0})


def test_results_outlive_the_staging_and_the_file(device):
    saved = write({f"t{i}": torch.randn(1 << 18) for i in range(64)})
    ferry.configure(staging_bytes="4MiB")
    try:
        loaded = ferry.load(PATH, device)
    finally:
        ferry.configure(staging_bytes=0)
    os.truncate(PATH, 0)
    assert_same_dicts(loaded, saved)


def test_an_unaligned_file(device):
    a = {"dtype": "U8", "shape": [3], "data_offsets": [0, 3]}
    b = {"dtype": "F32", "shape": [4], "data_offsets": [3, 19]}
    write_raw({"a": a, "b": b}, b"abc" + np.float32([1, 2, 3, 4]).tobytes())
    loaded = ferry.load(PATH, device)["b"]
    assert loaded.tolist() == [1, 2, 3, 4] and loaded.data_ptr() % 16 == 0


def test_bad_files_name_their_fault():
    with pytest.raises(FileNotFoundError, match="absent"):
        ferry.load("absent")
    write({"x": torch.ones(9)})
    os.truncate(PATH, os.path.getsize(PATH) - 4)
    with pytest.raises(ferry.Error, match=r"m\.safetensors.* 4 "):
        ferry.load(PATH)
    write_raw({"x": {"dtype": "F4", "shape": [1, 3], "data_offsets": [0, 2]}}, b"ab")
    with pytest.raises(ferry.Error, match="whole number of bytes"):
        ferry.load(PATH)
    write_raw({"x": {"dtype": "F6_E2M3", "shape": [4], "data_offsets": [0, 3]}}, b"abc")
    with pytest.raises(ferry.Error, match=r'"x".*framework="ferry"'):
        ferry.load(PATH)
    ferry.save(ferry.load(PATH, framework="ferry"), PATH)
    assert pathlib.Path(PATH).read_bytes().endswith(b"abc")


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.norm = nn.Embedding(9, 4), nn.BatchNorm1d(4)
        self.head = nn.Linear(4, 9, bias=False)
        self.head.weight = self.embed.weight
        self.norm.bias.requires_grad_(False)


def write_model():
    state = {n: torch.randint_like(t, 99) for n, t in Model().state_dict().items()}
    del state["head.weight"]
    return write(state) | {"head.weight": state["embed.weight"]}


def test_a_module_is_filled_in_place_and_cast(device):
    saved = write_model()
    model = Model().to(device, torch.float16)
    address = model.head.weight.data_ptr()
    assert ferry.load_into(model, PATH) == ([], [])
    assert model.head.weight.data_ptr() == address
    assert_same_dicts(
        model.state_dict(), {n: t.to(model.state_dict()[n].dtype) for n, t in saved.items()}
    )

    write({name: torch.ones_like(tensor) for name, tensor in saved.items()})
    assert ferry.load_into(model.state_dict(), PATH) == ([], [])
    assert model.head.weight.eq(1).all()


def test_a_module_on_the_meta_device(device):
    saved = write_model()
    with torch.device("meta"):
        model = Model()
        model.register_buffer("cache", torch.ones(2), persistent=False)
    model.embed.weight.marked = True
    with pytest.warns(RuntimeWarning, match="'cache'"):
        ferry.load_into(model, PATH, device=device)
    assert_same_dicts(model.state_dict(), saved)
    assert all(t.device.type == device for t in model.state_dict().values())
    assert model.head.weight is model.embed.weight and model.head.weight.marked
    assert [p.requires_grad for p in model.parameters()] == [True, True, False]
    with pytest.raises(ferry.Error, match="meta device"):
        ferry.load_into({"embed.weight": torch.empty(9, 4, device="meta")}, PATH, strict=False)


def test_a_mismatch_is_found_before_anything_is_written():
    write({"a": torch.ones(2), "b": torch.ones(3), "extra": torch.ones(1)})
    targets = {"a": torch.zeros(2), "b": np.zeros(3), "more": torch.zeros(1)}
    with pytest.raises(ferry.Error, match="lacks 'more', and nothing takes its 'extra'"):
        ferry.load_into(targets, PATH)
    with pytest.raises(ferry.Error, match=r'"b".*\[3\]'):
        ferry.load_into(targets | {"b": np.zeros(4)}, PATH, strict=False)
    with pytest.raises(ferry.Error, match="for both"):
        ferry.load_into(targets, PATH, rename={"extra": "a"})
    assert not targets["a"].any()
    report = ferry.load_into(targets, PATH, strict=False)
    assert (report.missing, report.unexpected) == (["more"], ["extra"]) and targets["b"].all()


def test_renaming_and_slicing_into_parts_of_a_fused_tensor(device):
    saved = write({"q": torch.randn(4, 6), "k": torch.randn(4, 6), "mask": torch.ones(1)})
    fused = torch.zeros(4, 6, device=device)
    ferry.load_into(
        {"attention": {"q": fused[:, :3], "k": fused[:, 3:]}},
        PATH,
        rename=lambda name: None if name == "mask" else f"attention.{name}",
        slices={"q": np.s_[:, 3:], "k": np.s_[:, 3:]},
    )
    assert_same(fused, torch.cat([saved["q"][:, 3:], saved["k"][:, 3:]], 1))
