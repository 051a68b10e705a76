"""`region`: a pool of PyTorch's allocator whose memory comes from one of the library's regions."""

import contextlib
import ctypes
import functools
import threading
import weakref
from typing import Any, NamedTuple, NoReturn, Self

import torch  # type: ignore[import-not-found, unused-ignore]

from ... import _native
from ..._errors import BusyError, Error, InvalidError, UnsupportedError, about
from ..._values import read_device
from . import gpus, search
from .storages import Slot, buffer_of, find_swap, owner_of, refusal

_PARKED = "is in a region that is parked: call resume() on the region first"

_regions: "weakref.WeakSet[Region]" = weakref.WeakSet()


class _Resident(NamedTuple):
    """A storage in the region."""

    slot: Slot
    dtype: Any


class _Search(NamedTuple):
    """The state of the region when its tensors and graphs were last looked for."""

    blocks: set[int]
    device_bytes: int
    graph_counts: tuple[int, int]


def _immortal(thing: Any) -> Any:
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(thing))
    return thing


@functools.cache
def _allocator(alloc: int, free: int) -> Any:
    """PyTorch does not keep a pool's allocator alive, and may call it even while Python exits."""
    return _immortal(torch._C._cuda_customAllocator(alloc, free))


def _pool_for(owner: object, native: _native.Region, gpu: int) -> Any:
    """A pool's destructor ends the process if it runs while another pool or a capture is active.

    So it never runs. The pool is released with its owner, and emptying the cache frees its memory.
    """
    with torch.cuda.device(gpu):
        pool = _immortal(torch.cuda.MemPool(_allocator(*native.functions())))
    weakref.finalize(owner, torch._C._cuda_releasePool, gpu, pool.id).atexit = False
    return pool


def _address_of(storage: Any) -> int:
    """0 for a storage with no memory of its own."""
    try:
        return 0 if owner_of(storage) is not None else int(storage.data_ptr())
    except RuntimeError:
        return 0


class Region:
    """GPU memory that keeps its addresses while parked. `with` makes new tensors live in it."""

    __module__ = "tensorferry.torch"

    def __init__(self, device: str) -> None:
        self._device = torch.device(device)
        try:
            self._native = _native.Region(device)
        except BusyError:
            torch.cuda.empty_cache()  # which ends the regions that have been dropped
            self._native = _native.Region(device)
        self._pool = _pool_for(self, self._native, self._device.index)
        self._lock = threading.RLock()
        self._routing = contextlib.ExitStack()
        self._depth = 0  # of the `with` blocks that are open, which are all on one thread
        self._thread = 0
        self._is_parked = False
        self._residents: dict[int, _Resident] = {}  # by address
        self._graphs: weakref.WeakSet[Any] = weakref.WeakSet()  # that were captured in the pool
        self._last_search = _Search(set(), 0, self._count_graphs())
        _regions.add(self)

    def __reduce__(self) -> NoReturn:
        raise UnsupportedError("a region cannot be pickled or copied")

    def __enter__(self) -> Self:
        with self._lock:
            self._refuse_if_parked()
            if self._depth == 0:
                self._routing.enter_context(torch.cuda.use_mem_pool(self._pool, self._device))
                self._thread = threading.get_ident()
            elif self._thread != threading.get_ident():
                raise BusyError("another thread is inside the region")
            self._depth += 1
        return self

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._depth -= 1
            if self._depth > 0:
                return
            self._routing.close()
            # Servers freeze the collector once they have loaded, which hides what is older.
            if (
                self.device_bytes > self._last_search.device_bytes
                and not torch.cuda.is_current_stream_capturing()
            ):
                self._search(self._blocks())

    @property
    def pool(self) -> tuple[int, int]:
        """For `torch.cuda.graph(graph, pool=...)`, which puts a graph's own tensors here."""
        self._refuse_if_parked()
        return self._pool.id  # type: ignore[no-any-return, unused-ignore]

    @property
    def is_parked(self) -> bool:
        return self._is_parked

    @property
    def device_bytes(self) -> int:
        """The GPU memory that the region takes when it is not parked."""
        return self._native.stats()["region"]

    @property
    def parked_bytes(self) -> int:
        """The part of `device_bytes` that the driver has back now."""
        return self._native.stats()["parked"]

    @property
    def nbytes(self) -> int:
        """The packed size of what the host holds."""
        return self._native.stats()["packed"]

    @property
    def unpacked_nbytes(self) -> int:
        return self._native.stats()["unpacked"]

    @property
    def copied_nbytes(self) -> int:
        """The part of `nbytes` that the last park had to copy."""
        return self._native.stats()["copied"]

    def park(self, *, keep: bool = False, discard: Any = None) -> None:
        """Gives the memory back to the driver. It does nothing if the region is parked.

        `keep` is as for `tensorferry.park`. `discard` is True for everything, or tensors and what
        holds them. What is discarded comes back as zeros.
        """
        with self._lock:
            if self._is_parked:
                return
            if self._depth > 0:
                raise BusyError("the region cannot be parked inside its `with` block")
            gpus.settle([self._device])
            blocks = self._blocks()
            storages = self._live_storages(blocks)
            discarded = self._discarded(discard, storages)
            kept = [
                buffer_of(storage, self._residents[address].dtype)
                for address, storage in storages.items()
                if address not in discarded
            ]
            # Nothing could guard memory that no tensor is known to have, such as cuBLAS's.
            staying = [address for address in blocks if address not in storages]
            self._is_parked = True
            try:
                for resident in self._residents.values():
                    resident.slot.take_memory(self, f"the tensor {_PARKED}")
                for graph in self._graphs:
                    graph.replay = refusal(f"the graph {_PARKED}")
                self._native.park(kept, staying, keep)
            except BaseException:
                self.resume()
                raise

    def resume(self) -> None:
        """Brings the memory back at the same addresses. It does nothing unless parked."""
        with self._lock:
            if not self._is_parked:
                return
            gpus.settle([self._device])
            try:
                self._native.resume()
            except MemoryError:
                torch.cuda.empty_cache()  # another user of the GPU has left its memory there
                self._native.resume()
            for resident in self._residents.values():
                resident.slot.undo()
            for graph in self._graphs:
                vars(graph).pop("replay", None)
            self._is_parked = False

    def _refuse_if_parked(self) -> None:
        if self._is_parked:
            raise InvalidError("the region is parked: call resume() first")

    def _segments(self) -> list[dict[str, Any]]:
        segments: list[dict[str, Any]] = self._pool.snapshot()
        if any(segment.get("is_expandable") for segment in segments):
            raise Error(
                "this release of PyTorch puts no tensors in a region while it has "
                "expandable_segments: take that out of PYTORCH_CUDA_ALLOC_CONF"
            )
        return segments

    def _blocks(self) -> set[int]:
        """The addresses of the blocks that are in use."""
        blocks = set()
        for segment in self._segments():
            address = segment["address"]
            for block in segment["blocks"]:
                if block["state"] == "active_allocated":
                    blocks.add(address)
                address += block["size"]
        return blocks

    def _count_graphs(self) -> tuple[int, int]:
        """PyTorch's count of the pool's users, and ours. A new graph changes one or the other."""
        return self._pool.use_count(), len(self._graphs)

    def _search(self, blocks: set[int]) -> None:
        """Finds each block's storage, and the pool's graphs. PyTorch's allocator knows neither."""
        with torch._C.DisableTorchFunction():
            for found in search.all_instances(torch.Tensor, torch.cuda.CUDAGraph):
                # A tracer's tensor has no storage to give, and an uncaptured graph no pool.
                with contextlib.suppress(RuntimeError):
                    if isinstance(found, torch.Tensor):
                        self._note_tensor(found, blocks)
                    elif found.pool() == self._pool.id:
                        self._graphs.add(found)
        self._last_search = _Search(blocks, self.device_bytes, self._count_graphs())

    def _note_tensor(self, tensor: Any, blocks: set[int]) -> None:
        storage = tensor.untyped_storage() if tensor.is_cuda else None
        if storage is not None and storage.device == self._device and storage.resizable():
            address = _address_of(storage)
            if address in blocks and self._storage_at(address) is None:
                self._residents[address] = _Resident(Slot(storage), tensor.dtype)

    def _storage_at(self, address: int) -> Any:
        storage = self._residents[address].slot.storage() if address in self._residents else None
        return storage if storage is not None and _address_of(storage) == address else None

    def _live_storages(self, blocks: set[int]) -> dict[int, Any]:
        """The known storages by address. This forgets those that have gone, and finds new ones."""
        gone = {address for address in self._residents if self._storage_at(address) is None}
        last = self._last_search
        if blocks - (last.blocks - gone) or last.graph_counts != self._count_graphs():
            self._search(blocks)
        known = {address: self._storage_at(address) for address in self._residents}
        storages = {address: storage for address, storage in known.items() if storage is not None}
        self._residents = {address: self._residents[address] for address in storages}
        return storages

    @staticmethod
    def _discarded(discard: Any, storages: dict[int, Any]) -> set[int]:
        if isinstance(discard, bool):
            return set(storages) if discard else set()
        addresses = set()
        for found in search.storages_of(None, discard):
            if (address := _address_of(found.storage)) not in storages:
                raise InvalidError(
                    f"{about(found.name)} is to be discarded, but is not in the region"
                )
            if found.is_discarded:
                addresses.add(address)
        return addresses


def blocks_in_use() -> set[int]:
    """The addresses of the storages in all regions."""
    return {address for each in list(_regions) for address in each._blocks()}


def trim() -> None:
    for each in list(_regions):
        each._native.trim()


def region(device: Any = "cuda") -> Region:
    """Makes an empty region on a GPU. Tensors that this thread makes under `with` it live there."""
    name = read_device(device)
    if name == "cpu":
        raise UnsupportedError("a region is GPU memory: on the CPU, use tensorferry.park")
    if torch.__version__ < (2, 8):
        raise UnsupportedError(
            f"regions need PyTorch 2.8 or later, and this is {torch.__version__}"
        )
    find_swap()
    if not torch.cuda.is_available():
        raise UnsupportedError("a region needs a GPU, and PyTorch has none")
    return Region(f"cuda:{torch.cuda.current_device()}" if name == "cuda" else name)
