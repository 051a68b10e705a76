"""GGUF files, written by the `gguf` package and compared with what it reads."""

import os
import pathlib
import struct

import numpy as np
import pytest

import tensorferry as ferry

gguf = pytest.importorskip("gguf")
Type = gguf.GGMLQuantizationType
RNG = np.random.default_rng(0)
PLAIN = {
    name: RNG.integers(-99, 99, shape).astype(name)
    for name, shape in [
        ("float32", (3, 5)),
        ("float16", (7,)),
        ("float64", (2, 3, 4)),
        ("int8", (1, 2, 3, 4)),
        ("int16", (5,)),
        ("int32", (2, 2)),
        ("int64", (3,)),
    ]
}


def write(path, tensors=PLAIN, add=lambda writer: None, **options):
    writer = gguf.GGUFWriter(path, "test", **options)
    add(writer)
    for name, tensor in tensors.items():
        writer.add_tensor(name, tensor.copy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return pathlib.Path(path)


def assert_loads(path, expected):
    loaded = ferry.load(path, framework="numpy")
    assert list(loaded) == list(expected)
    for name, array in expected.items():
        np.testing.assert_array_equal(loaded[name], array, strict=True)


@pytest.mark.parametrize("endianess", list(gguf.GGUFEndian))
def test_plain_tensors_in_either_byte_order(endianess):
    assert_loads(write("model", endianess=endianess), PLAIN)
    part = ferry.load("model", slices={"float64": np.s_[1:, :, 1:3]}, dtype="float32")["float64"]
    np.testing.assert_array_equal(part, PLAIN["float64"][1:, :, 1:3].astype("float32"), strict=True)


def test_version_2_and_another_alignment():
    path = write("m.gguf", add=lambda writer: writer.add_custom_alignment(256))
    path.write_bytes(b"GGUF" + struct.pack("<I", 2) + path.read_bytes()[8:])
    assert_loads(path, PLAIN)


def test_every_block_type_comes_as_the_package_gives_it():
    def add(writer):
        for kind, (elements, size) in gguf.GGML_QUANT_SIZES.items():
            if (
                elements > 1 and kind != Type.Q8_1
            ):  # ggml never stores that, and differs in its size
                blocks = RNG.integers(0, 256, (2, 3, 2 * size), dtype=np.uint8)
                writer.add_tensor(kind.name, blocks, raw_dtype=kind)

    path = write("m.gguf", {}, add)
    assert_loads(path, {t.name: np.asarray(t.data) for t in gguf.GGUFReader(path).tensors})


def test_bfloat16_is_a_float():
    values = np.array([[1.5, -2, 1024]], dtype=np.float32)
    stored = gguf.quantize(values, Type.BF16)
    write("m.gguf", {}, lambda writer: writer.add_tensor("w", stored, raw_dtype=Type.BF16))
    assert ferry.safe_open("m.gguf", "np").get_slice("w").get_dtype() == "BF16"
    assert ferry.load("m.gguf", dtype="float32")["w"].tolist() == values.tolist()


@pytest.mark.parametrize("endianess", list(gguf.GGUFEndian))
def test_metadata_keeps_its_types(endianess):
    items = {
        "uint8": 255,
        "int8": -128,
        "uint16": 65535,
        "int16": -2,
        "uint32": 2**32 - 1,
        "int32": -(2**31),
        "uint64": 2**64 - 1,
        "int64": -(2**63),
        "float32": 0.15625,
        "float64": 1e-300,
        "bool": True,
        "string": "層\0é",
    }
    arrays = {"ints": [1, -2], "texts": ["a", "", b"\xff"], "nested": [[1.5], [2.5, 3.5]]}

    def add(writer):
        for kind, value in items.items():
            getattr(writer, f"add_{kind}")(kind, value)
        for key, values in arrays.items():
            writer.add_array(key, values)

    metadata = ferry.safe_open(write("m.gguf", add=add, endianess=endianess), "np").metadata()
    assert repr(metadata) == repr({"general.architecture": "test"} | items | arrays)


def split(folder):
    os.mkdir(folder)
    write(f"{folder}/m.gguf", split_max_tensors=3, small_first_shard=True)
    return sorted(pathlib.Path(folder).iterdir())


def test_any_file_of_a_split_model_or_its_folder_opens_it_all():
    files = split("m")
    assert len(files) == 4
    for path in [*files, "m"]:
        assert_loads(path, PLAIN)
        assert ferry.safe_open(path, "np").metadata()["general.architecture"] == "test"


def test_the_bytes_of_one_file_do_not_pass_for_a_split_model():
    data = split("m")[1].read_bytes()
    with pytest.raises(ferry.Error, match="one file of a split model"):
        ferry.load(data)
    assert ferry.load(data, names="float32")["float32"].tolist() == PLAIN["float32"].tolist()


def test_a_split_model_must_be_whole():
    files = split("m")
    files[2].write_bytes(files[1].read_bytes())
    for path in (files[0], "m"):
        with pytest.raises(ferry.Error, match=r"00003-of-00004\.gguf is not file 3 of the same"):
            ferry.load(path)
    files[2].unlink()
    with pytest.raises(FileNotFoundError, match="00003-of-00004"):
        ferry.load(files[0])
    with pytest.raises(FileNotFoundError, match="lacks shard 3 of 4"):
        ferry.load("m")
    with pytest.raises(ferry.Error, match=r"file 1 of a split model.*-00001-of-00004\.gguf"):
        ferry.load(files[0].rename("renamed.gguf"))


def test_a_folder_opens_if_it_has_one_model():
    os.mkdir("m")
    write("m/model-Q4.gguf")
    assert_loads("m", PLAIN)
    write("m/model-Q8.gguf")
    with pytest.raises(ferry.Error, match=r"both model-Q4\.gguf and model-Q8\.gguf"):
        ferry.load("m")
