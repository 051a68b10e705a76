"""Files written by `torch.save`, compared with what was saved."""

import argparse
import collections
import dataclasses
import json
import os
import pathlib
import random
import struct
import warnings
import zipfile

import numpy as np
import pytest
import torch
from remote_support import command
from support import DTYPES, assert_same, assert_same_dicts, random_bits, run_python

import tensorferry as ferry

Pair = collections.namedtuple("Pair", "first second")


@dataclasses.dataclass
class Holder:
    weight: torch.Tensor
    note: str


class Subclass(torch.Tensor):
    pass


@pytest.fixture(params=["zip", "legacy"])
def save(request):
    def write(saved, path="model.bin", **options):
        torch.save(saved, path, _use_new_zipfile_serialization=request.param == "zip", **options)
        return path

    return write


def left_out(path):
    return ferry.safe_open(path, "pt").left_out()


def rezip(path, change=lambda name, data: data, compression=zipfile.ZIP_STORED):
    with zipfile.ZipFile(path) as old:
        members = {name: change(name, old.read(name)) for name in old.namelist()}
    with zipfile.ZipFile(path, "w", compression) as new:
        for name, data in members.items():
            if data is not None:
                new.writestr(name, data)
    return path


@pytest.mark.skipif(torch.__version__ < (2, 5), reason="this torch.save cannot store them all")
def test_every_dtype(save, device):
    saved = {str(dtype): random_bits(dtype, 3, 4) for dtype in DTYPES}
    saved |= {"scalar": torch.tensor(1.5), "empty": torch.empty(0, 3)}
    loaded = ferry.load(save(saved), device)
    assert list(loaded) == list(saved)
    assert_same_dicts(loaded, saved)


@pytest.mark.parametrize("protocol", [1, 2, 3, 4, 5])
def test_nested_objects_give_dotted_names_and_the_rest_is_listed(save, protocol):
    t = [torch.randn(i + 1) for i in range(9)]
    marked = t[7].as_subclass(Subclass)
    marked.scale = t[8]
    saved = {
        "model": collections.OrderedDict({"層.0": torch.nn.Parameter(t[0])}),
        "optimizer": {"state": {0: {"mean": t[1], "step": 2**70}}, "groups": [{"lr": 0.1}]},
        "list": [None, (t[2], True)],
        "pair": Pair(t[3], b"x"),
        "holder": Holder(t[4], "x" * 5000),
        "default": collections.defaultdict(list, {-(2**40): t[5], (1, 2): t[6]}),
        "marked": marked,
        "arguments": argparse.Namespace(sizes={1, 2}),
        "array": np.arange(3),
        "meta": torch.nn.Parameter(torch.empty(2, device="meta")),
    }
    saved["cycle"] = saved
    path = save(saved, pickle_protocol=protocol)
    names = "model.層.0 optimizer.state.0.mean list.1.0 pair.0 holder.weight"
    names += " default.-1099511627776 default.#1 marked marked.scale"
    if protocol == 1:  # which pickles a named tuple as (class, tuple, items)
        names = names.replace("pair.0", "pair.2.0")
    assert_same_dicts(ferry.load(path), dict(zip(names.split(), t, strict=True)))
    assert left_out(path).items() >= {
        ("optimizer.state.0.step", "int"),
        ("optimizer.groups", "list"),
        ("list.0", "None"),
        ("list.1.1", "bool"),
        ("holder.note", "str"),
        ("arguments", "argparse.Namespace"),
        ("meta", "meta tensor"),
        ("cycle", "dict"),
    }
    assert "array" in left_out(path)


def test_a_tensor_or_another_object_by_itself(save):
    assert ferry.load(save(torch.arange(3)))["tensor"].tolist() == [0, 1, 2]
    assert ferry.load(save([torch.arange(3)]))["0"].tolist() == [0, 1, 2]
    assert ferry.load(save(argparse.Namespace())) == {}
    assert left_out("model.bin") == {"(root)": "argparse.Namespace"}


def small_network():
    net = torch.nn.Sequential(torch.nn.Conv2d(2, 3, 2, bias=False), torch.nn.BatchNorm2d(3))
    return torch.nn.Sequential(net, torch.nn.ReLU(), torch.nn.Linear(2, 2))


def test_a_whole_module_gives_its_state_dict(save):
    net = small_network()
    net[0].register_buffer("cache", torch.ones(2), persistent=False)
    net[0].masks = [torch.ones(2)]
    assert_same_dicts(ferry.load(save(net)), net.state_dict())
    assert_same_dicts(ferry.load(save({"ema": net})), net.state_dict(prefix="ema."))
    assert left_out("model.bin") == {
        "ema": "torch.nn.modules.container.Sequential",
        "ema.0.cache": "not in the state dict",
        "ema.0.masks": "not in the state dict",
    }


def views():
    base = torch.randn(6, 8, 10)
    return {
        "base": base,
        "tied": base,
        "turned": base.permute(2, 0, 1),
        "stepped": base[1:5:2, 3:, ::3],
        "element": base[2, 3, 4],
        "repeated": torch.randn(4, 1).expand(4, 5),
        "windows": torch.randn(9).unfold(0, 3, 2),
        "column": torch.randn(50, 50)[:, 7],
        "last": torch.randn(2, 3, 4, 5).contiguous(memory_format=torch.channels_last),
    }


def test_views_have_their_values_whole_sliced_and_cast(save, device):
    saved = views()
    path = save(saved)
    assert_same_dicts(ferry.load(path, device), saved)
    for name, tensor in saved.items():
        key = np.s_[1:, ...] if tensor.ndim > 0 else ()
        part = ferry.load(path, device, names=[name], slices={name: key}, dtype="bfloat16")
        assert_same(part[name], tensor[key].to(torch.bfloat16))
    targets = {name: torch.empty(t.shape, device=device) for name, t in saved.items()}
    ferry.load_into(targets, path)
    assert_same_dicts(targets, saved)


@pytest.mark.parametrize("dtype", [None, torch.float16])
def test_results_keep_their_strides_and_share_memory(save, device, dtype):
    saved = views()
    loaded = ferry.load(save(saved), device, dtype=dtype)
    assert_same_dicts(loaded, {name: tensor.to(dtype) for name, tensor in saved.items()})
    column = loaded.pop("column")  # which is copied, so that the rest of its matrix is not read
    assert column.untyped_storage().nbytes() == column.nbytes
    for name, tensor in loaded.items():
        assert tensor.stride() == saved[name].stride(), name
        assert tensor.storage_offset() == saved[name].storage_offset(), name
    loaded["base"].zero_()
    changed = [name for name, tensor in loaded.items() if not tensor.any()]
    assert changed == ["base", "tied", "turned", "stepped", "element"]


def test_random_views_of_one_storage(save, device):
    draw = random.Random(0).randrange
    for _ in range(30):
        storage = torch.randn(400)
        saved = {}
        for name in "abcde"[: draw(1, 6)]:
            rank = draw(4)
            shape, strides = ([draw(most) for _ in range(rank)] for most in (6, 20))
            saved[name] = storage.as_strided(shape, strides, draw(100))
        assert_same_dicts(ferry.load(save(saved), device), saved)


def test_numpy_results_do_too_and_other_frameworks_get_copies(save):
    saved = views()
    path = save(saved)
    arrays = ferry.load(path, framework="numpy", dtype="bfloat16")
    assert np.shares_memory(arrays["base"], arrays["stepped"])
    for name, copy in ferry.load(path, framework="ferry").items():
        assert_same(torch.from_dlpack(copy), saved[name])
        assert arrays[name].tolist() == saved[name].bfloat16().tolist()


def test_nothing_in_the_pickle_runs_and_pytorch_is_not_needed(save):
    class Command:
        def __reduce__(self):
            return os.mkdir, ("ran",)

    save({"command": Command(), "w": torch.arange(3)})
    run_python("""
        import sys
        opened = ferry.safe_open("model.bin", "np")
        assert opened.get_tensor("w").tolist() == [0, 1, 2]
        assert opened.left_out() == {"command": "posix.mkdir"}
        assert "torch" not in sys.modules
    """)
    assert not os.path.exists("ran")


def test_an_archive_that_was_deflated_or_written_on_a_big_endian_machine():
    saved = views()
    torch.save(saved, "m.pt")
    assert_same_dicts(ferry.load(rezip("m.pt", compression=zipfile.ZIP_DEFLATED)), saved)

    def swap(name, data):
        if "/data/" in name:
            return np.frombuffer(data, "<f4").astype(">f4").tobytes()
        return b"big" if name.endswith("byteorder") else data

    assert_same_dicts(torch.load(rezip("m.pt", swap)), saved)
    assert_same_dicts(ferry.load("m.pt"), saved)


def test_more_members_than_are_located_at_once():
    saved = {f"t{i}": torch.full((i % 700,), i) for i in range(2100)}
    torch.save(saved, "m.pt")
    assert_same_dicts(ferry.load("m.pt"), saved)


@pytest.mark.skipif(not hasattr(torch.serialization, "skip_data"), reason="PyTorch is too old")
def test_sizes_and_offsets_past_4_gib():
    saved = {"large": torch.empty(2**32 + 64, dtype=torch.uint8), "after": torch.empty(3)}
    with torch.serialization.skip_data():  # which makes a sparse file
        torch.save(saved, "m.pt")
    with zipfile.ZipFile("m.pt") as archive, open("m.pt", "r+b") as file:
        header = archive.getinfo("m/data/1").header_offset
        file.seek(header - 1024)
        file.write(b"\7")
        file.seek(header + 26)
        file.seek(sum(struct.unpack("<HH", file.read(4))), os.SEEK_CUR)
        file.write(struct.pack("<3f", 1, 2, 3))
    opened = ferry.safe_open("m.pt", "pt")
    assert opened.get_slice("large").get_shape() == [2**32 + 64]
    assert opened.get_slice("large")[-2000:].sum() == 7
    assert opened.get_tensor("after").tolist() == [1, 2, 3]


def quantized():
    with warnings.catch_warnings(action="ignore"):
        return torch.quantize_per_tensor(torch.ones(2), 0.1, 0, torch.qint8)


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: torch.eye(2).to_sparse(), "_rebuild_sparse_tensor"),
        (quantized, "_rebuild_qtensor|QInt8Storage"),
        (lambda: torch.ones(2, dtype=torch.complex128), "ComplexDoubleStorage"),
        (lambda: torch.ones(2, dtype=torch.complex64).conj(), "conjugated"),
    ],
)
def test_a_tensor_that_cannot_be_read_is_refused_by_its_kind(save, make, cause):
    others = {"before": torch.randn(3), "after": torch.randn(5)}
    path = save({"before": others["before"], "w": make(), "after": others["after"]})
    for whole_or_w in (
        lambda: ferry.load(path),
        lambda: ferry.load(path, names=["w"]),
        lambda: ferry.load(path, names=["w"], dtype=torch.float16),
        lambda: ferry.load_into({"after": torch.zeros(5)}, path, strict=False),
        lambda: ferry.offload_checkpoint(path),
        lambda: ferry.safe_open(path, "pt").keys(),
    ):
        with pytest.raises(ferry.Error, match=rf'model\.bin: tensor "w": .*({cause})'):
            whole_or_w()
    assert_same_dicts(ferry.load(path, names=others), others)
    assert_same(ferry.safe_open(path, "pt").get_tensor("after"), others["after"])
    assert left_out(path) == {"w": "unreadable tensor"}


def test_the_command_only_inspects_a_file_with_an_unreadable_tensor(save):
    path = save({"w": torch.eye(2).to_sparse(), "b": torch.ones(1)})
    assert "left out w: unreadable tensor" in command("inspect", path).stdout
    for done in (command("load", path, "--device", "cpu"), command("convert", path, "out/")):
        assert done.returncode == 1 and "_rebuild_sparse_tensor" in done.stderr
    assert not os.path.exists("out")


def test_the_command_lists_what_a_load_leaves_out(save):
    load = ("load", save({"w": torch.ones(1), "epoch": 3}), "--device", "cpu")
    assert "left out epoch: int" in command(*load).stdout
    assert json.loads(command(*load, "--json").stdout)["left_out"] == {"epoch": "int"}


def test_a_quantized_module_does_not_load_without_its_weights(save):
    net = small_network()
    net[0].packed = (quantized(), torch.ones(2))  # as PyTorch's quantized layers keep theirs
    with pytest.raises(ferry.Error, match=r'"0\.packed\.0": .*_rebuild_qtensor'):
        ferry.load(save(net))


def test_the_constants_of_torchscript_are_not_lost_silently():
    for path, saved in (("traced.pt", {"w": torch.ones(1)}), ("frozen.pt", {})):
        torch.save(saved, path)
        with zipfile.ZipFile(path, "a") as archive:
            archive.writestr(f"{pathlib.Path(path).stem}/constants/0", bytes(4))
    assert list(ferry.load("traced.pt")) == ["w"]
    assert list(left_out("traced.pt")) == ["(constants)"]
    with pytest.raises(ferry.Error, match="frozen TorchScript"):
        ferry.load("frozen.pt")


@pytest.mark.parametrize("other", ["adapter_model", "value_head", "model.fp16"])
def test_a_librarys_pickle_wins_over_another_safetensors_file(save, other):
    os.mkdir("m")
    save({"w": torch.ones(1)}, "m/pytorch_model.bin")
    ferry.save({"other": torch.ones(1)}, f"m/{other}.safetensors")
    assert list(ferry.load("m")) == ["w"]
    assert command("convert", "m", "out/").returncode == 0
    assert list(ferry.load("out/model.safetensors")) == ["w"]
    assert os.path.exists(f"out/{other}.safetensors") == (other == "adapter_model")


def test_two_tensors_may_not_get_one_name(save):
    with pytest.raises(ferry.Error, match=r'two tensors have the name "a\.b"'):
        ferry.load(save({"a": {"b": torch.ones(1)}, "a.b": torch.zeros(1)}))


@pytest.mark.parametrize(
    ("data", "cause"), [(None, 'lacks its storage, "data/0"'), (b"1234", "has 4 bytes, where 8")]
)
def test_a_storage_must_be_whole(data, cause):
    torch.save({"w": torch.ones(2)}, "m.pt")
    rezip("m.pt", lambda name, old: data if name.endswith("data/0") else old)
    with pytest.raises(ferry.Error, match=f'tensor "w": .*{cause}'):
        ferry.load("m.pt")


def test_shards_open_by_their_index_or_their_folder(save):
    os.mkdir("m")
    saved = {"a": torch.randn(2), "b": torch.randn(3)}
    shards = {name: f"pytorch_model-0000{i + 1}-of-00002.bin" for i, name in enumerate(saved)}
    for name, shard in shards.items():
        save({name: saved[name], f"{name}._extra_state": None}, f"m/{shard}")
    save(argparse.Namespace(), "m/training_args.bin")
    save({"state": torch.ones(1)}, "m/optimizer.pt")
    assert_same_dicts(ferry.load("m"), saved)

    save({"old": torch.ones(1)}, "m/backup.pth")
    with pytest.raises(ferry.Error, match=r"ambiguous: it holds both backup\.pth"):
        ferry.load("m")
    index = pathlib.Path("m/pytorch_model.bin.index.json")
    shards["b._extra_state"] = shards["b"]
    index.write_text(json.dumps({"metadata": {}, "weight_map": shards}))
    assert_same_dicts(ferry.load("m"), saved)
    assert_same_dicts(ferry.load(index), saved)

    save({"single": torch.ones(1)}, "m/pytorch_model.bin")
    assert list(ferry.load("m")) == ["single"]
    ferry.save({"safe": torch.ones(1)}, "m")
    assert list(ferry.load("m")) == ["safe"]
