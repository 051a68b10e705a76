"""Each format from each kind of source, through each call, with names, slices and a cast."""

import io
import json
import pathlib
import types

import numpy as np
import pytest
import torch
from remote_support import command
from servers import Hub
from support import assert_same_dicts

import tensorferry as ferry

pytestmark = pytest.mark.usefixtures("isolated")

AWKWARD = "m é%41+#?&x"
SLICES = {"weight": np.s_[7:200, 33:100], "turned": np.s_[::2, 5]}


def sample():
    return {"weight": torch.randn(300, 256), "turned": torch.randn(64, 96).half().t()}


# Each writer fills a folder, and gives the file to open and the tensors' values.


def write_sharded_pickles(folder):
    values = sample()
    shards = {name: f"{AWKWARD}-0000{i}-of-00002.bin" for i, name in enumerate(values, 1)}
    for name, shard in shards.items():
        torch.save({name: torch.nn.Parameter(values[name])}, folder / shard)
    index = folder / "pytorch_model.bin.index.json"
    index.write_text(json.dumps({"weight_map": shards}))
    return index, values


def write_float8_pickle(folder):
    values, scale = sample(), torch.rand(300, 1)
    codes = values["weight"].to(torch.float8_e4m3fn)
    torch.save(values | {"weight": codes, "weight_scale": scale}, folder / f"{AWKWARD}.pt")
    return folder / f"{AWKWARD}.pt", values | {"weight": codes.float() * scale}


def write_deflated_npz(folder):
    values, path = sample(), folder / f"{AWKWARD}.npz"
    arrays = {name: tensor.numpy() for name, tensor in values.items()}
    np.savez_compressed(path, weight=arrays["weight"].astype(">f4"), turned=arrays["turned"])
    return path, values


def write_split_gguf(folder):
    gguf = pytest.importorskip("gguf")
    values, q8_0 = sample(), gguf.GGMLQuantizationType.Q8_0
    blocks = gguf.quantize(values["weight"].numpy(), q8_0)
    writer = gguf.GGUFWriter(folder / f"{AWKWARD}.gguf", "test", split_max_tensors=1)
    writer.add_tensor("weight", blocks, raw_dtype=q8_0)
    writer.add_tensor("turned", values["turned"].contiguous().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return max(folder.iterdir()), values | {"weight": torch.tensor(gguf.dequantize(blocks, q8_0))}


def as_bfloat16(values):
    return {name: tensor.bfloat16().contiguous() for name, tensor in values.items()}


def assert_each_call_reads(source, values, device):
    parts = as_bfloat16({name: values[name][index] for name, index in SLICES.items()})
    chosen = {"names": list(SLICES), "slices": SLICES, "dtype": torch.bfloat16}
    assert_same_dicts(ferry.load(source, device, **chosen), parts)
    assert_same_dicts(ferry.offload_checkpoint(source, **chosen).restore(device), parts)
    with ferry.safe_open(source, "pt", device, dtype=torch.bfloat16) as opened:
        assert_same_dicts({name: opened.get_slice(name)[SLICES[name]] for name in parts}, parts)
    targets = {name: torch.zeros_like(part, device=device) for name, part in parts.items()}
    ferry.load_into(targets, source, slices=SLICES)
    assert_same_dicts(targets, parts)


@pytest.mark.parametrize(
    "write", [write_sharded_pickles, write_float8_pickle, write_deflated_npz, write_split_gguf]
)
def test_from_a_server_and_the_hub(write, server, device, monkeypatch):
    folder = pathlib.Path("repo", AWKWARD)
    folder.mkdir(parents=True)
    file, values = write(folder)
    for path in folder.iterdir():
        server.publish(path)
    signed = f"{server.publish(file)}?key=a/b"
    with Hub(server) as hub:
        hub.commit("org/name", folder.parent)
        monkeypatch.setenv("HF_ENDPOINT", hub.url)
        for out, source in (("web", signed), ("hub", f"hf://org/name/{AWKWARD}")):
            assert_each_call_reads(source, values, device)
            assert command("convert", source, out, "--dtype", "bf16").returncode == 0
            assert_same_dicts(ferry.load(out), as_bfloat16(values))


@pytest.mark.parametrize("write", [write_float8_pickle, write_deflated_npz])
def test_from_bytes_and_a_file_object(write, device, tmp_path):
    file, values = write(tmp_path)
    stream = io.BytesIO(file.read_bytes())
    read_by_python = types.SimpleNamespace(read=stream.read, seek=stream.seek, tell=stream.tell)
    for source in (file.read_bytes(), read_by_python):
        assert_each_call_reads(source, values, device)


def test_the_bytes_of_an_index_are_named_for_what_they_are(tmp_path):
    index, _ = write_sharded_pickles(tmp_path)
    with pytest.raises(ferry.Error, match="a shard index opens only by a path or a URL"):
        ferry.load(io.BytesIO(index.read_bytes()))
