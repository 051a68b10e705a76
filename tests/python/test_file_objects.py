"""Checkpoints as bytes, and in file objects."""

import gc
import gzip
import io
import mmap
import os
import pathlib
import signal
import threading
import zipfile

import numpy as np
import pytest
import torch
from remote_support import refused, sample
from support import assert_same, assert_same_dicts, run_python

import tensorferry as ferry

PATH = "m.safetensors"


class Plain:
    """Has only the three methods, gives little at a time, and counts."""

    def __init__(self, data):
        self.data, self.at, self.bytes_read = data, 0, 0

    def seek(self, offset, whence=0):
        self.at = offset + (len(self.data) if whence == os.SEEK_END else 0)

    def tell(self):
        return self.at

    def read(self, size):
        part = self.data[self.at : self.at + min(size, 100_000)]
        self.at += len(part)
        self.bytes_read += len(part)
        return part


@pytest.fixture
def tensors():
    return sample()


@pytest.fixture
def data(tensors):
    ferry.save(tensors, PATH)
    return pathlib.Path(PATH).read_bytes()


def mapped(data):
    memory = mmap.mmap(-1, len(data))
    memory.write(data)
    return memory


def in_zip(data):
    with zipfile.ZipFile("a.zip", "w") as archive:
        archive.writestr(PATH, data)
    return zipfile.ZipFile("a.zip").open(PATH)


def removed(_):
    file = open(PATH, "rb")  # noqa: SIM115
    os.remove(PATH)
    pathlib.Path(PATH).write_text("another file")
    return file


KINDS = {
    "bytes": bytes,
    "bytearray": bytearray,
    "memoryview": memoryview,
    "mmap": mapped,
    "BytesIO": io.BytesIO,
    "open file": lambda _: open(PATH, "rb"),  # noqa: SIM115
    "replaced file": removed,
    "gzip": lambda data: gzip.GzipFile(fileobj=io.BytesIO(gzip.compress(data, 0))),
    "zip member": in_zip,
    "plain": Plain,
    "path as bytes": lambda _: PATH.encode(),
}


@pytest.mark.parametrize("kind", KINDS)
def test_every_call_takes_it(data, tensors, device, kind):
    source = KINDS[kind](data)
    assert_same_dicts(ferry.load(source, device), tensors)
    target = torch.zeros(600, 24, dtype=torch.half, device=device)
    ferry.load_into(
        {"embedding": target}, source, strict=False, slices={"embedding": np.s_[:, 1000:]}
    )
    assert_same(target, tensors["embedding"][:, 1000:].half())
    with ferry.safe_open(source, "pt") as file:
        assert_same(file.get_tensor("bytes"), tensors["bytes"])
    assert_same_dicts(ferry.offload_checkpoint(source).restore(device), tensors)
    assert not getattr(source, "closed", False)


def test_results_do_not_share_the_bytes(data, tensors):
    memory = bytearray(data)
    loaded = ferry.load(memory)
    memory[:] = bytes(len(data) + 1)
    assert_same_dicts(loaded, tensors)


def test_only_the_chosen_bytes_are_read(data, tensors):
    file = Plain(data)
    ferry.load(file, names=["layer.weight"])
    assert file.bytes_read == (64 << 10) + tensors["layer.weight"].nbytes


def test_an_open_index_finds_its_shards_only_by_its_path(tensors):
    ferry.save(tensors, "model/", max_shard_size=300_000)
    with open("model/model.safetensors.index.json", "rb") as index:
        assert_same_dicts(ferry.load(index), tensors)
        with refused("opens only by a path or a URL", TypeError):
            ferry.load(Plain(index.read()))


def test_a_failing_read_is_reported_without_its_secrets(data):
    file = Plain(data)
    file.name = "https://user:SECRET@host/m?SECRET"
    with ferry.safe_open(file, "pt") as opened:
        file.data = data[:1000]
        with refused("cannot read https://host/m at byte .*cut short"):
            opened.get_tensor("bytes")

        def time_out(_):
            raise TimeoutError(f"no answer from {file.name}")

        file.read = time_out
        with refused("TimeoutError: no answer from https://host/m$"):
            opened.get_tensor("bytes")
        file.read = lambda size: bytes(size + 1)
        with refused("another number of bytes"):
            opened.get_tensor("bytes")


def test_a_file_object_that_is_moved_during_a_read_gives_no_wrong_bytes(data):
    file = Plain(data)
    with ferry.safe_open(file, "pt") as opened:
        file.seek = lambda _: Plain.seek(file, 0)  # as if another thread sought just afterwards
        with refused("in use elsewhere"):
            opened.get_tensor("bytes")


def test_what_cannot_be_read_is_named(data):
    with open(PATH) as text, refused("text mode", ValueError):
        ferry.load(text)
    ours, theirs = os.pipe()
    os.close(theirs)
    with open(ours, "rb") as pipe, refused("not seekable", ValueError):
        ferry.load(pipe)
    with refused("closed", ValueError):
        ferry.load(pipe)
    with refused("not int", TypeError):
        ferry.load(3)
    with refused("it is empty", ValueError):
        ferry.load(b"")
    with refused("Git LFS pointer", ValueError):
        ferry.load(b"version https://git-lfs.github.com/spec/v1\noid sha256:0\n")
    with refused("the checkpoint in memory does not match", ValueError):
        ferry.load_into({}, data)


def test_the_thread_ends_with_the_checkpoint(data):
    before = set(threading.enumerate())
    with ferry.safe_open(Plain(data), "pt") as file:
        file.get_tensors()
        (thread,) = set(threading.enumerate()) - before
    with refused("not a", ValueError):
        ferry.load(Plain(b"\xff" * 100))
    gc.collect()
    for left in set(threading.enumerate()) - before | {thread}:
        left.join(30)
        assert not left.is_alive()


@pytest.mark.parametrize("stuck_at", ["the header", "a tensor"])
def test_ctrl_c_does_not_wait_for_a_read_that_is_stuck(data, tensors, stuck_at):
    file, is_freed = Plain(data), threading.Event()
    read = file.read

    def stick(size):
        file.read = read
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        is_freed.wait()
        return bytes(size)

    opened = ferry.safe_open(file, "pt")
    file.read = stick
    with pytest.raises(KeyboardInterrupt):
        ferry.load(file) if stuck_at == "the header" else opened.get_tensors()
    is_freed.set()
    if stuck_at == "a tensor":  # the late answer is not taken for the next read's
        assert_same_dicts(opened.get_tensors(), tensors)


def test_a_forked_child_is_refused_and_exit_does_not_wait(data):
    run_python(f"""
        import io, os, warnings
        warnings.simplefilter("ignore")
        file = ferry.safe_open(io.BufferedReader(io.BytesIO(open({PATH!r}, "rb").read())), "np")
        if (child := os.fork()) == 0:
            try:
                file.get_tensor("bytes")
            except OSError as error:
                del file
                os._exit("forked from" not in str(error))
            os._exit(2)
        assert os.waitpid(child, 0)[1] == 0
        assert file.get_tensor("step") == 7
    """)
