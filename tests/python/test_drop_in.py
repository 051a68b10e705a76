"""tensorferry.torch and tensorferry.numpy, beside the safetensors package and transformers."""

import errno
import inspect
import itertools
import os
import pathlib
import pickle

import numpy as np
import pytest
import safetensors.numpy
import safetensors.torch
import torch
from support import DTYPES, assert_same, assert_same_dicts, random_bits

import tensorferry as ferry
import tensorferry.numpy
import tensorferry.torch

PATH = "weights"  # a file, though it has no extension
TORCH = list(itertools.permutations([safetensors.torch, tensorferry.torch]))


@pytest.mark.parametrize(
    "name",
    [
        "torch.load",
        "torch.save",
        "numpy.save",
        "torch.storage_ptr",
        "torch.storage_size",
        "numpy.load",
        "torch.load_file",
        "torch.save_file",
        "torch.load_model",
        "torch.save_model",
        "numpy.load_file",
        "numpy.save_file",
    ],
)
def test_the_signatures_are_the_same(name):
    def parameters(package):
        module, function = name.split(".")
        signature = inspect.signature(getattr(getattr(package, module), function))
        return [(p.name, p.kind, p.default) for p in signature.parameters.values()]

    assert parameters(ferry) == parameters(safetensors)


@pytest.mark.parametrize(("writer", "reader"), TORCH)
def test_each_reads_the_others_torch_files(writer, reader, device):
    saved = {str(dtype): random_bits(dtype, 2, 6) for dtype in DTYPES}
    writer.save_file(saved, PATH)
    assert_same_dicts(reader.load_file(PATH, device=0 if device == "cuda" else device), saved)


@pytest.mark.parametrize(
    ("writer", "reader"), list(itertools.permutations([safetensors.numpy, tensorferry.numpy]))
)
def test_each_reads_the_others_numpy_files(writer, reader):
    saved = {dtype: np.arange(6).astype(dtype).reshape(2, 3) for dtype in ("?", "u2", "i8", "f2")}
    writer.save_file(saved, PATH)
    for name, loaded in reader.load_file(PATH).items():
        np.testing.assert_array_equal(loaded, saved.pop(name), strict=True)
    assert not saved


@pytest.mark.parametrize(("writer", "reader"), TORCH)
def test_each_reads_the_others_tied_models(writer, reader):
    def tied():
        model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Linear(2, 2))
        model[1].weight = model[0].weight
        return model

    saved, loaded = tied(), tied()
    writer.save_model(saved, PATH, metadata={"k": "v"})
    missing, unexpected = reader.load_model(loaded, PATH)
    assert not missing and not unexpected
    assert_same_dicts(loaded.state_dict(), saved.state_dict())
    assert ferry.safe_open(PATH, "pt").metadata() == {"1.weight": "0.weight", "k": "v"}
    with pytest.raises(RuntimeError):
        reader.load_model(loaded[0], PATH)


@pytest.mark.parametrize("framework", ["pt", "np"])
def test_safe_open_answers_as_theirs_does(framework):
    safetensors.torch.save_file({"b": torch.randn(4, 6), "a": torch.ones(2).half()}, PATH)
    with ferry.safe_open(PATH, framework) as ours, safetensors.safe_open(PATH, framework) as theirs:
        answers = [
            [
                f.keys(),
                f.offset_keys(),
                f.metadata(),
                f.get_tensor("b").tolist(),
                type(f.get_tensor("a")),
            ]
            + [f.get_slice("a").get_dtype(), f.get_slice("b").get_shape()]
            + [f.get_slice("b")[key].tolist() for key in (np.s_[1:3, 2:], 2, np.s_[..., :1])]
            for f in (ours, theirs)
        ]
        assert answers[0] == answers[1]
        with pytest.raises(ferry.Error, match='no tensor "c"'):
            ours.get_slice("c")
    with pytest.raises(ferry.Error, match="closed"):
        ours.keys()


@pytest.mark.parametrize("metadata", [None, {}, {"k": "v"}])
def test_the_bytes_are_safetensors_own_in_any_order(metadata, device):
    tensors = {f"{k}{dtype}": random_bits(dtype, 2, 6) for dtype in DTYPES for k in "ba"}
    wanted = safetensors.torch.save(tensors, metadata)
    for names in (tensors, reversed(tensors)):
        given = {name: tensors[name].to(device) for name in names}
        assert ferry.torch.save(given, metadata) == wanted
        ferry.torch.save_file(given, PATH, metadata)
        assert pathlib.Path(PATH).read_bytes() == wanted
        assert ferry.safe_open(PATH, "pt").metadata() == metadata
    arrays = {"b": np.arange(6).reshape(2, 3), "a": np.array(True), "none": np.ones((0, 2))}
    assert ferry.numpy.save(arrays, metadata) == safetensors.numpy.save(arrays, metadata)
    assert ferry.numpy.save({}) == safetensors.numpy.save({})


def test_tensors_by_address():
    tensors = {str(dtype): random_bits(dtype, 2, 6) for dtype in DTYPES} | {"none": torch.ones(0)}
    specs = {
        name: ferry.TensorSpec(
            dtype=str(t.dtype).removeprefix("torch."),
            shape=t.shape,
            data_ptr=t.data_ptr(),
            data_len=t.nbytes,
        )
        for name, t in tensors.items()
    }
    assert (specs["torch.bfloat16"].dtype, specs["torch.bfloat16"].shape) == ("BF16", [2, 6])
    data = safetensors.torch.save(tensors)
    ferry.serialize_file(specs, PATH)
    assert ferry.serialize(specs) == pathlib.Path(PATH).read_bytes() == data
    assert dict(ferry.deserialize(data)) == dict(safetensors.deserialize(data))
    with pytest.raises(ferry.SafetensorError, match="data_len is 3"):
        ferry.TensorSpec(dtype="float32", shape=[1], data_ptr=64, data_len=3)
    with pytest.raises(ferry.SafetensorError, match='"a"'):
        ferry.serialize({"a": ferry.TensorSpec(dtype="int8", shape=[1], data_ptr=0, data_len=1)})
    with pytest.raises(TypeError, match="not a TensorSpec"):
        ferry.serialize(tensors)


def test_loading_from_bytes():
    saved = {str(dtype): random_bits(dtype, 2, 6) for dtype in DTYPES} | {"none": torch.ones(2, 0)}
    data = bytearray(safetensors.torch.save(saved))
    loaded = ferry.torch.load(data)
    data.clear()
    assert_same_dicts(loaded, saved)
    data = safetensors.numpy.save({"a": np.arange(3)})
    np.testing.assert_array_equal(ferry.numpy.load(data)["a"], np.arange(3), strict=True)
    for bad in (b"", data[:20], data[:-1], data + b" "):
        with pytest.raises(ferry.SafetensorError, match="in memory"):
            ferry.numpy.load(bad)
    with pytest.raises(TypeError):
        ferry.torch.load(PATH)


def indexes(array):
    s, mask = np.s_, [True, False, True, False, True]
    return [
        *([], [1], [4, 0, -1, 0, 1], range(1, 3), array([1]), array(1), array([[0, 1], [3, 2]])),
        *(mask, array(mask), True, s[..., False], array(np.eye(5, 6, dtype=bool))),
        *(s[:, [5, 1]], s[1:4:2, array([2])], s[[0, 3], [1, 2]], s[[3, 0], :, [1, 2]]),
        *(s[-2, :, [0, 6]], s[0, [1]], s[None, [2]], s[..., (1, 2)], s[[2], 1:, None], s[:99]),
    ]


@pytest.mark.parametrize("framework", ["pt", "np"])
def test_a_slice_is_indexed_as_its_frameworks_tensors_are(framework, device):
    if (framework, device) == ("np", "cuda"):
        pytest.skip("NumPy has no GPU arrays")
    array = torch.tensor if framework == "pt" else np.array
    ferry.torch.save_file({"x": torch.randn(5, 6, 7)}, PATH)
    with ferry.safe_open(PATH, framework, device) as file:
        stored, whole = file.get_slice("x"), file.get_tensor("x")
    for key in indexes(array):
        got, wanted = stored[key], whole[key]
        assert (got.shape, got.device) == (wanted.shape, wanted.device), key
        assert got.tolist() == wanted.tolist(), key
    assert len(list(stored)) == 5
    if device == "cuda":
        assert_same(stored[:, array([5, 1], device=device)], whole[:, [5, 1]])
    for key in (5, -6, [5], array([-6]), (0, 6), (0, [6]), (5, [0]), (0, 0, 0, 0), [True], 1.0):
        with pytest.raises(IndexError, match='"x"') as caught:
            stored[key]
        assert isinstance(caught.value, ferry.SafetensorError)


def test_a_list_of_rows_reads_only_those():
    ferry.torch.save_file({"x": torch.arange(1 << 20).view(1024, -1)}, PATH)
    stored = ferry.safe_open(PATH, "pt").get_slice("x")
    os.truncate(PATH, 1 << 20)
    assert stored[[100, 2, 3]][:, 0].tolist() == [102400, 2048, 3072]


@pytest.mark.parametrize("key", [torch.tensor([1]), torch.tensor(True)])
def test_load_does_not_take_a_mask_or_a_list_of_one_for_an_integer(key):
    ferry.torch.save_file({"x": torch.ones(2, 2)}, PATH)
    with pytest.raises(IndexError, match="takes integers"):
        ferry.load(PATH, slices={"x": key})


@pytest.mark.parametrize("module", [ferry.torch, ferry.numpy])
@pytest.mark.parametrize(
    ("tensors", "words"),
    [
        ({"a": np.ones(1), "empty": {}}, 'expected a tensor for "empty", but.*dict'),
        ({"nested": {"a": np.ones(1)}}, 'expected a tensor for "nested"'),
        ({"a": 1.5}, 'expected a tensor for "a", but.*float'),
        ({"a": torch.ones(2).to_sparse()}, '"a".*sparse'),
        ({"a": np.array(["text"])}, '"a".*dtype'),
        ({1: np.ones(1)}, "must be a string"),
        ([np.ones(1)], "give a dict"),
    ],
)
def test_what_cannot_be_stored_is_a_value_error(module, tensors, words):
    with pytest.raises(ValueError, match=words):
        module.save_file(tensors, PATH)
    with pytest.raises(ValueError, match=words):
        module.save(tensors)
    assert not os.listdir()


def test_errors_have_the_types_that_safetensors_users_catch():
    with pytest.raises(FileNotFoundError) as caught:
        ferry.torch.load_file("absent")
    assert not isinstance(caught.value, ferry.SafetensorError)
    assert pickle.loads(pickle.dumps(caught.value)).errno == caught.value.errno == errno.ENOENT

    ferry.torch.save_file({}, PATH)
    with pytest.raises(ferry.SafetensorError) as caught:
        ferry.torch.save_file({}, f"{PATH}/below")
    assert caught.value.errno == errno.ENOTDIR
    with pytest.raises(ferry.SafetensorError, match="no backend 'other'"):
        ferry.safe_open(PATH, "pt", backend="other")
    os.truncate(PATH, 9)
    with pytest.raises(ferry.SafetensorError, match="cut short"):
        ferry.numpy.load_file(PATH)


def test_transformers_opens_our_shards(device):
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(n_layer=2, n_embd=32, n_head=2, vocab_size=99, n_positions=16)
    config.save_pretrained("model")
    for size in ("20KB", "20KB", None, "50KB"):  # the second gets names of its own
        model = transformers.GPT2LMHeadModel(config).to(device)
        ferry.save(model, "model", max_shard_size=size, metadata={"format": "pt"})
        opened = transformers.GPT2LMHeadModel.from_pretrained("model")
        assert_same_dicts(opened.state_dict(), model.state_dict())


def test_gpt2_gives_the_logits_that_transformers_own_loading_does(device):
    transformers = pytest.importorskip("transformers")
    hub = pytest.importorskip("huggingface_hub")
    try:
        folder = hub.snapshot_download(
            "openai-community/gpt2", allow_patterns=["config.json", "model.safetensors"]
        )
    except Exception as error:  # noqa: BLE001 (whatever the network's library raises)
        pytest.skip(f"cannot get GPT-2: {error}")
    theirs = transformers.GPT2LMHeadModel.from_pretrained(folder).to(device).eval()
    with torch.device("meta"):
        ours = transformers.GPT2LMHeadModel(theirs.config).eval()

    def rename(name):
        return None if name.endswith(".attn.bias") else f"transformer.{name}"

    assert ferry.load_into(ours, folder, rename=rename, device=device) == ([], [])
    ids = torch.randint(50_000, (2, 16), device=device)
    assert_same(ours(ids).logits, theirs(ids).logits)
