"""npy and npz files, written by NumPy and compared with what was saved."""

import io
import pathlib
import zipfile

import numpy as np
import pytest
from support import run_python

import tensorferry as ferry

RNG = np.random.default_rng(0)
CODES = ["b1", "u1", "i1", "u2", "i2", "u4", "i4", "u8", "i8", "f2", "f4", "f8", "c8"]
SAVERS = [np.savez, np.savez_compressed]


def load(path, **options):
    return ferry.load(path, framework="numpy", **options)


def assert_equal(got, wanted):
    np.testing.assert_array_equal(got, wanted.astype(wanted.dtype.newbyteorder("<")), strict=True)


def arrays():
    values = RNG.integers(0, 100, (3, 4, 5))
    every = {
        f"{end}{code}{order}": (values * (1 + 2j if code == "c8" else 1)).astype(end + code, order)
        for code in CODES
        for end in "<>"
        for order in "CF"
    }
    return every | {
        "scalar": np.array(2.5, ">f8"),
        "empty": np.empty((0, 3), order="F"),
        "many axes/層": np.ones((1,) * 28 + (2, 2)),
    }


def test_npy_in_every_dtype_order_and_version():
    for index, array in enumerate(arrays().values()):
        with open("a.npy", "wb") as file:
            np.lib.format.write_array(file, array, version=(index % 3 + 1, 0))
        assert_equal(load("a.npy")["arr_0"], array)


@pytest.mark.parametrize("savez", SAVERS)
def test_npz_whole_sliced_and_cast(savez):
    saved = arrays()
    savez("a.npz", **saved)
    loaded = load("a.npz")
    assert list(loaded) == list(saved)
    for name, array in saved.items():
        assert_equal(loaded[name], array)
        assert loaded[name].flags.f_contiguous == array.flags.f_contiguous
    key = np.s_[1:, ::-2, 1:4]
    floats = [name for name in saved if name[1] == "f"]
    for name, part in load(
        "a.npz", names=floats, slices=dict.fromkeys(floats, key), dtype="float32"
    ).items():
        assert_equal(part, saved[name][key].astype("f4"))


def write_deflated(array):
    archive = zipfile.ZipFile("a.npz", "w", zipfile.ZIP_DEFLATED, compresslevel=1)
    with archive, archive.open("w.npy", "w") as member:
        np.save(member, array)


@pytest.mark.parametrize("order", "CF")
def test_a_large_deflated_member_is_read_in_any_order(order, device):
    array = np.arange(3000 * 1001, dtype=">u4").reshape(3000, 1001).copy(order)
    write_deflated(array)
    opened = ferry.safe_open("a.npz", "pt", device)
    for key in (np.s_[2900:], np.s_[:], np.s_[7:9], np.s_[:, 500:503], np.s_[1500, 1000]):
        assert_equal(opened.get_slice("w")[key].cpu().numpy(), np.asarray(array[key]))


def test_inflating_takes_little_memory():
    write_deflated(np.full(150_000_000, 7, np.uint8))
    run_python("""
        import re, pathlib
        def peak():
            return int(re.search(r"VmHWM:\\s*(\\d+)", pathlib.Path("/proc/self/status").read_text())[1])
        before = peak()
        assert ferry.load("a.npz", slices={"w": np.s_[-2:]}, framework="numpy")["w"].tolist() == [7, 7]
        assert peak() - before < 75_000
    """)


@pytest.mark.parametrize("savez", SAVERS)
def test_arrays_that_are_not_numbers_are_left_out(savez):
    fields = [(f"field [{i}'", "f4", (2,)) for i in range(40)]
    savez(
        "a.npz",
        np.ones(2),
        words=np.array(["a"]),
        objects=np.array([{}]),
        records=np.zeros(2, fields),
        days=np.array(["2020-01-01"], "M8[D]"),
    )
    with zipfile.ZipFile("a.npz", "a") as archive:
        archive.writestr("notes.txt", "")
        archive.writestr("__MACOSX/._arr_0.npy", "\0\5\26\7 resource fork")
    assert list(load("a.npz")) == ["arr_0"]
    assert ferry.safe_open("a.npz", "np").left_out() == {
        "words": "array of strings",
        "objects": "array of objects",
        "records": "structured array",
        "days": "array of times",
        "notes.txt": "file",
        "__MACOSX/._arr_0.npy": "file",
    }


def test_an_npz_with_no_arrays():
    np.savez("a.npz")
    assert load("a.npz") == {}


def test_numbers_that_cannot_be_read_are_refused():
    np.savez("a.npz", w=np.ones(2, "c16"), b=np.arange(2))
    with pytest.raises(ferry.Error, match='"w": the NumPy dtype "<c16"'):
        load("a.npz")
    assert ferry.load("a.npz", names="b")["b"].tolist() == [0, 1]
    np.save("a.npy", np.array([{}]))
    with pytest.raises(ferry.Error, match="array of objects is not a tensor"):
        load("a.npy")


def test_a_header_from_python_2_or_another_writer():
    header = b'{"shape":(2L,1L),"fortran_order":False,"descr":"<i2"}\n'
    pathlib.Path("a").write_bytes(b"\x93NUMPY\1\0" + bytes([len(header), 0]) + header + b"\1\0\2\0")
    assert load("a")["arr_0"].tolist() == [[1], [2]]


def test_an_npz_that_was_written_as_a_stream():
    class Pipe(io.BytesIO):
        def tell(self):
            raise OSError

    pipe = Pipe()
    np.savez_compressed(pipe, a=np.arange(5), b=np.arange(3))
    pathlib.Path("a").write_bytes(pipe.getvalue())
    assert {name: a.tolist() for name, a in load("a").items()} == {"a": [*range(5)], "b": [0, 1, 2]}
