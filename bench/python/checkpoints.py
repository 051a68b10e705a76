"""Times loading and saving a 4 GB checkpoint, beside the peers that are installed.

usage: checkpoints.py FOLDER [load] [save]
"""

import functools
import importlib
import importlib.util
import itertools
import mmap
import os
import statistics
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import safetensors.torch  # type: ignore[import-not-found, unused-ignore]
import torch  # type: ignore[import-not-found, unused-ignore]
from measure import LINK, OURS, Way, expect_equal, link, llama_state, race, report, seconds

import tensorferry as ferry

MIB = 1 << 20


def by_prefetch(path: str, backend: str, threads: int) -> Any:
    """From safetensors 0.9."""
    with safetensors.safe_open(path, "pt", "cuda:0", backend=backend) as file:
        reader: Any = file
        with reader.prefetch(threads=threads) as loader:
            return dict(loader)


def by_fastsafetensors(path: str, threads: int, buffer_mib: int) -> Any:
    loader = importlib.import_module("fastsafetensors").SafeTensorsFileLoader(
        None, "cuda:0", bbuf_size_kb=buffer_mib << 10, max_threads=threads, nogds=True
    )
    loader.add_filenames({0: [path]})
    buffers = loader.copy_files_to_device(max_copy_block_size=256 * MIB)
    tensors = {name: buffers.get_tensor(name) for name in loader.get_keys()}
    buffers.close()
    loader.close()
    return tensors


def by_instanttensor(path: str, backend: str, threads: int | None, chunk_mib: int | None) -> Any:
    package = importlib.import_module("instanttensor")
    settings = {"concurrency": threads, "chunk_size": chunk_mib and chunk_mib * MIB}
    with package.safe_open(path, "pt", 0, backend=package.Backend[backend], **settings) as file:
        return dict(file.tensors())


def best_of(name: str, load: Any, path: str, settings: list[tuple[Any, ...]]) -> dict[str, Way]:
    if importlib.util.find_spec(name) is None:
        print(f"({name} is not installed)")
        return {}
    times = {}
    for setting in settings:
        way = functools.partial(load, path, *setting)
        try:
            times[setting] = min(seconds(way), seconds(way))
        except (RuntimeError, ValueError) as error:
            print(f"({name} cannot use {setting}: {error})")
    best = min(times, key=times.__getitem__)
    return {f"{name} {best}": functools.partial(load, path, *best)}


def loading(state: dict[str, Any], nbytes: int, path: str) -> None:
    ferry.save(state, path, durable=False)
    os.sync()
    ways: dict[str, Way] = {OURS: lambda: ferry.load(path, "cuda"), LINK: link(nbytes, True)}
    load_file = functools.partial(safetensors.torch.load_file, path, "cuda")
    slow = {f"safetensors {b}": functools.partial(load_file, backend=b) for b in ("mmap", "pread")}
    os.environ["FASTSAFETENSORS_ODIRECT"] = "0"  # or it would pass by the page cache
    fast = list(itertools.product((8, 16), (16, 64, 256)))
    instant: list[tuple[Any, ...]] = [
        ("MMAP", *s) for s in ((None, None), (8, 2), (16, 2), (12, 8))
    ]
    instant += itertools.product(("URING_BUFFERED", "AIO_BUFFERED"), [None], (None, 1, 2, 4))
    ways |= best_of("fastsafetensors", by_fastsafetensors, path, fast)
    ways |= best_of("instanttensor", by_instanttensor, path, instant)
    if hasattr(safetensors, "PrefetchLoader"):
        prefetching = list(itertools.product(("mmap", "pread"), (8, 16)))
        ways |= best_of("safetensors", by_prefetch, path, prefetching)
    check = expect_equal(state)
    report("a cached checkpoint to the GPU", race(ways, check) | race(slow, check, 1), nbytes)
    times = race(ways, check, 1, 3, before=torch.cuda.empty_cache)
    report("the same, with PyTorch's allocator emptied first", times, nbytes)


def write_plainly(path: str, nbytes: int, block: mmap.mmap, is_direct: bool) -> None:
    """The disk's rate: one block of host memory, over and over."""
    fd = os.open(path, os.O_WRONLY | os.O_CREAT | (os.O_DIRECT if is_direct else 0))
    os.posix_fallocate(fd, 0, nbytes)
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda at: os.pwrite(fd, block, at), range(0, nbytes, len(block))))
    os.fsync(fd)
    os.close(fd)


def saving(state: dict[str, Any], nbytes: int, path: str) -> None:
    def remove() -> None:
        Path(path).unlink(missing_ok=True)
        os.sync()

    def check(_: object) -> None:
        with open(path, "rb") as file:
            is_plain = file.read(64) == block[:64]
        if not is_plain:
            expect_equal(state)(ferry.load(path, "cuda"))

    block = mmap.mmap(-1, 4 * MIB)
    block.write(os.urandom(len(block)))
    ways: dict[str, Way] = {
        OURS: lambda: ferry.save(state, path),
        "the disk, direct": lambda: write_plainly(path, nbytes, block, True),
        "the disk, buffered": lambda: write_plainly(path, nbytes, block, False),
    }
    report("a durable save from the GPU", race(ways, check, 4, 1, before=remove), nbytes)
    ways = {
        OURS: lambda: ferry.save(state, path, durable=False),
        "safetensors": lambda: safetensors.torch.save_file(state, path),
    }
    report("a save from the GPU, not durable", race(ways, check, 3, 1, before=remove), nbytes)

    pauses = []
    for _ in range(6):
        remove()
        pauses.append(
            seconds(lambda: ferry.save_async(state, path, durable=False), ferry.Ticket.result)
        )
    check(None)
    wanted = race({LINK: link(nbytes, False)})
    report("the pause of save_async", {OURS: statistics.median(pauses[1:])} | wanted, nbytes)
    report("the pause of save_async, the first time", {OURS: pauses[0]} | wanted, nbytes)


def main() -> None:
    state = llama_state(8, "cuda")
    nbytes = sum(tensor.nbytes for tensor in state.values())
    with tempfile.TemporaryDirectory(dir=sys.argv[1]) as folder:
        for name in sys.argv[2:] or ["load", "save"]:
            {"load": loading, "save": saving}[name](state, nbytes, f"{folder}/model.safetensors")


if __name__ == "__main__":
    main()
