"""Damaged GGUF, PyTorch and NumPy files, and those past a limit, each get a clear error."""

import io
import pathlib
import struct
import zipfile

import numpy as np
import pytest
from support import run_python

import tensorferry as ferry


def refuses(content, cause):
    pathlib.Path("bad").write_bytes(content)
    with pytest.raises(ferry.SafetensorError, match=cause) as caught:
        ferry.load("bad", framework="numpy")
    assert "bad" in str(caught.value)


# ---- GGUF ----


def text(data):
    return struct.pack("<Q", len(data)) + data


def item(key, kind, value):
    return text(key) + struct.pack("<I", kind) + value


def tensor(name=b"w", axes=(8,), kind=0, offset=0):
    return text(name) + struct.pack(f"<I{len(axes)}QIQ", len(axes), *axes, kind, offset)


def gguf(items=(), tensors=(), version=3, counts=None):
    counts = counts or (len(tensors), len(items))
    return b"".join([b"GGUF", struct.pack("<IQQ", version, *counts), *items, *tensors, bytes(128)])


def array_of(kind, count):
    return struct.pack("<IQ", kind, count)


GGUF_FAULTS = {
    "version 1, and only 2 and 3": gguf(version=1),
    "over 300000 tensors": gguf(counts=(2**63, 0)),
    "over 300000 metadata items": gguf(counts=(0, 300_001)),
    '"k": the header has over 100000000 bytes': gguf([item(b"k", 9, array_of(10, 2**61))]),
    '"k": it is cut short': gguf([item(b"k", 9, array_of(8, 10**7))]),
    '"k": it has over 64 levels': gguf([item(b"k", 9, array_of(9, 1) * 100)]),
    '"k": the value type 13 is unknown': gguf([item(b"k", 13, b"")]),
    '"k": it occurs twice': gguf([item(b"k", 0, b"1")] * 2),
    "is not UTF-8": gguf([item(b"\xff", 0, b"1")]),
    "must be a power of two": gguf([item(b"general.alignment", 4, bytes(4))]),
    "must be an integer": gguf([item(b"split.count", 8, text(b"2"))]),
    "over 10000 shards": gguf([item(b"split.count", 2, b"\xff\xff")]),
    '"w": it has over 32 axes': gguf([], [tensor(axes=[1] * 33)]),
    '"w": .* overflows': gguf([], [tensor(axes=[2**40] * 2)]),
    '"w": the ggml type 4 is unknown': gguf([], [tensor(kind=4)]),
    '"w": its rows are not whole Q4_K blocks': gguf([], [tensor(axes=(128, 2), kind=12)]),
    '"w": its offset is not a multiple': gguf([], [tensor(offset=8)]),
    '"w" overlaps tensor "v"': gguf([], [tensor(b"v"), tensor()]),
    'two tensors have the name "w"': gguf([], [tensor(), tensor(offset=32)]),
    "cut short: .* bytes are missing": gguf([], [tensor(offset=2**40)]),
}


@pytest.mark.parametrize("cause", GGUF_FAULTS)
def test_gguf(cause):
    refuses(GGUF_FAULTS[cause], cause)


# ---- npy and zip ----


def npy(header, data=b""):
    return b"\x93NUMPY\2\0" + struct.pack("<I", len(header)) + header.encode() + data


def vector(length, data, shape=None):
    return npy(f"{{'descr':'u1','fortran_order':False,'shape':{shape or (length,)}}}", data)


def archive(members, compression=zipfile.ZIP_DEFLATED, change=lambda members: None):
    """`change` edits what the central directory will say."""
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w", compression) as written:
        for name, data in members.items():
            written.writestr(name, data)
        change(written.filelist)
    return content.getvalue()


def claiming(data, **fields):
    def change(members):
        for field, value in fields.items():
            setattr(members[0], field, value)

    return archive({"w.npy": data}, change=change).replace(b"\0\0\x08\0", b"\x08\0\x08\0", 1)


def overlapping(members):
    members[1].header_offset = members[0].header_offset


FOUR = vector(4, b"1234")
NUMPY_FAULTS = {
    "npy version 9": FOUR.replace(b"\2\0", b"\x09\0", 1),
    "over 1000000 bytes": npy(" " * 1_000_001),
    "not a dict of descr, fortran_order and shape": npy("__import__('os').getcwd()"),
    "over 32 axes": vector(0, b"1", (1,) * 33),
    "its size overflows": vector(0, b"", (2**40, 2**40)),
    "cut short: its dtype and shape make 5 bytes, but it has 4": vector(5, b"1234"),
    "make 4 bytes, but it has": FOUR + FOUR,
    "neither PyTorch's data.pkl nor an npy file": archive({"notes.txt": "hello"}),
    '"w.npy": it is not an npy file': archive({"w.npy": "hello, world"}),
    '"w.npy": its compression method is 12': archive({"w.npy": FOUR}, zipfile.ZIP_BZIP2),
    '"w.npy": it is encrypted': claiming(FOUR, flag_bits=1),
    "overlaps the next": archive({"a.npy": FOUR, "b.npy": FOUR}, change=overlapping),
    '"a.npy" occurs twice': archive({"a.npy": FOUR, "b.npy": FOUR}).replace(b"b.npy", b"a.npy"),
    "claims to hold 1099511627776 bytes": claiming(FOUR, file_size=2**40),
    "longer than the archive says": claiming(FOUR + bytes(10**6), file_size=len(FOUR)),
    "shorter than the archive says": claiming(vector(9, b"1234"), file_size=len(FOUR) + 5),
    "its CRC is wrong": claiming(FOUR, CRC=0),
}


@pytest.mark.parametrize("cause", NUMPY_FAULTS)
def test_numpy(cause):
    refuses(NUMPY_FAULTS[cause], cause)


@pytest.mark.parametrize(
    ("count", "comment", "cause"),
    [(300_001, 0, "over 300000 members"), (700, 60_000, "directory has over 40000000 bytes")],
)
def test_a_zip_directory_past_a_limit(count, comment, cause):
    directory = (b"PK\1\2" + struct.pack("<24x3H12x", 1, 0, comment) + b"a" * (1 + comment)) * count
    end = struct.pack("<4sQ12x4Q", b"PK\6\6", 44, count, count, len(directory), 4)
    end += struct.pack("<4s4xQI", b"PK\6\7", 4 + len(directory), 1)
    refuses(b"PK\3\4" + directory + end + b"PK\5\6" + bytes(4) + b"\xff" * 12 + bytes(2), cause)


# ---- Pickles ----


def pickled(opcodes):
    return archive({"m/data.pkl": b"\x80\2" + opcodes + b".", "m/data/0": b"1234"})


STORAGE = b"(U\7storagectorch\nByteStorage\nU\0010U\3cpuK\4tQ"


def rebuilt(offset=b"K\0", shape=b"K\4\x85", strides=b"K\1\x85"):
    return b"ctorch._utils\n_rebuild_tensor_v2\n(" + STORAGE + offset + shape + strides + b"\x89}tR"


def doubled(value, times):
    """A tuple that holds the same tuple twice, and so on."""
    return value + b"q\0h\0\x86" * times


def module(attributes):
    return b"cm\nM\n)\x81}(U\x0b_parameters}U\x08_modules}(" + attributes + b"uub"


PICKLE_FAULTS = {
    "over 500 levels of nesting": pickled(b"N" + b"\x85" * 100_000),
    "over 8000000 opcodes": pickled(b"(" * 8_000_001),
    "over 300000 tensors": pickled(doubled(rebuilt(), 100)),
    "over 300000 objects that are left out": pickled(doubled(b"(NN" + rebuilt() + b"t", 100)),
    "over 8000000 values once its references are followed": pickled(
        doubled(module(b"K\0N" * 1000 + b"K\1" + rebuilt()), 100)
    ),
    "a name in the pickle .* over 4096 bytes": pickled(
        (b"}U\xff" + b"k" * 255) * 20 + rebuilt() + b"s" * 20
    ),
    "a place in the memo is out of range": pickled(b"Nr\xff\xff\xff\xff"),
    "a place in the memo is empty": pickled(b"h\5"),
    "the stack has too few values": pickled(b"N(\x86"),
    "the pickle is cut short": pickled(b"\x8e" + b"\xff" * 8),
    "the opcode is not one": pickled(b"\x82\1"),
    "cut short: 1 bytes are missing": pickled(rebuilt(offset=b"K\1")),
    "cut short: 3 bytes are missing": pickled(rebuilt(strides=b"K\2\x85")),
    "shape or strides are damaged": pickled(rebuilt(strides=b"J\xff\xff\xff\xff\x85")),
    "over 32 axes": pickled(rebuilt(shape=b"(" + b"K\1" * 33 + b"t")),
    "its name is not UTF-8": pickled(b"}U\1\xff" + rebuilt() + b"s"),
}


@pytest.mark.parametrize("cause", PICKLE_FAULTS)
def test_pickle(cause):
    refuses(PICKLE_FAULTS[cause], cause)


def test_a_pickle_that_inflates_past_the_limit():
    content = archive(
        {"m/data.pkl": np.random.default_rng(0).bytes(100_000)},
        change=lambda members: setattr(members[0], "file_size", 100_000_001),
    )
    refuses(content.replace(b"\0\0\x08\0", b"\x08\0\x08\0", 1), "pickle has over 100000000 bytes")


def test_an_exponential_object_with_no_tensor_is_left_out_whole():
    pathlib.Path("m").write_bytes(pickled(doubled(b"N", 400) + rebuilt() + b"\x86"))
    opened = ferry.safe_open("m", "np")
    assert (opened.keys(), opened.left_out()) == (["1"], {"0": "tuple"})


def test_the_largest_pickle_takes_under_a_gibibyte():
    pathlib.Path("m").write_bytes(pickled(b"(" + b"N" * 7_999_990 + b"l"))
    run_python("""
        assert ferry.safe_open("m", "np").left_out() == {"(root)": "list"}
        peak = next(line for line in open("/proc/self/status") if line.startswith("VmHWM"))
        assert int(peak.split()[1]) < 2**20
    """)
