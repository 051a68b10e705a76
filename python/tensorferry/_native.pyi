from collections.abc import Callable, Container, Sequence
from mmap import mmap
from os import PathLike
from typing import Any, TypeAlias, final

from ._values import Layout

_Shape: TypeAlias = tuple[int, ...]
# The indexes of its tensors, dtype, shape, the strides that keep their order of axes, and device.
_Kind: TypeAlias = tuple[list[int], str, _Shape, _Shape | None, str]
# Scale, bias and channel axis.
_Scaling: TypeAlias = tuple[list[float], list[float], int]

VERSION: str

@final
class Tensor:
    @property
    def shape(self) -> _Shape: ...
    @property
    def dtype(self) -> str: ...
    @property
    def device(self) -> str: ...
    @property
    def nbytes(self) -> int: ...
    @property
    def __cuda_array_interface__(self) -> dict[str, Any]: ...
    def __buffer__(self, flags: int, /) -> memoryview: ...
    def __dlpack__(
        self,
        *,
        stream: Any = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any: ...
    def __dlpack_device__(self) -> tuple[int, int]: ...

@final
class Views:
    """Describes tensors to the library, and keeps their memory alive."""

    def __new__(cls, objects: list[Any], names: Sequence[str] | None = None, /) -> Views: ...
    def describe(self, index: int, /) -> tuple[str, _Shape]: ...
    def are_equal(self, dtype: str, /) -> bool:
        """Whether the two stored tensors have one shape, and equal bits when cast to `dtype`."""

    def has_complex(self) -> bool: ...
    def unstack(self) -> Views:
        """The parts of each tensor along its first axis."""

    def kinds(self) -> list[_Kind]: ...
    def aliases(self) -> list[tuple[int, int]]:
        """Pairs of indexes: a tensor, and an earlier one with the same view of the same memory."""

    def follow(self, gpu: int, stream: int, if_pinned: bool = False, /) -> None: ...
    def lay_out(self, index: int, layout: Layout, logical_shape: _Shape, /) -> None: ...
    def merge_overlaps(
        self, sliced: Container[str], cast: str | None, /
    ) -> list[tuple[int, int, _Shape, _Shape, int]]:
        """Makes one vector of stored tensors that overlap, or of one that has strides.

        Gives each such tensor's index, its vector's index, and its shape, strides and offset there.
        """

    def narrow(self, index: int, key: object, /) -> None: ...
    def prefault(self) -> None:
        """Faults in the pages of dense host tensors."""

    def treat_as_new(self) -> None:
        """Declares that the tensors are dense and not yet shared, so they may be written."""

@final
class Ticket:
    def wait(self, seconds: float, /) -> bool:
        """False if the work is still under way. Raises if the work has failed."""

    def has_ended(self) -> bool:
        """Whether the work has ended, well or not. It neither waits nor releases the GIL."""

    def cancel(self) -> None: ...

@final
class Transfer:
    def add(
        self, dst: Views, src: Views, order: list[int] | None = None, how: _Scaling | None = None, /
    ) -> None:
        """Destination i is to get source `order[i]`."""

    def run(self) -> None: ...
    def start(self) -> Ticket: ...
    def queue(self, hold: Callable[[Ticket], object], /) -> None:
        """Queues the copies on the one stream of their tensors, or if it cannot, waits for them.

        If the stream reads any source in place, `hold` gets a ticket that keeps the sources.
        """

def unfinished_copies() -> list[Ticket]: ...

@final
class Parking:
    def park(self, buffers: list[tuple[int, int, str]], keep: bool, stream: int, /) -> None: ...
    def resume(
        self, count: int, provide: Callable[[int, int], list[int]], stream: int, /
    ) -> None: ...
    def stats(self) -> dict[str, int]: ...

@final
class Region:
    def __init__(self, device: str, /) -> None: ...
    def functions(self) -> tuple[int, int]: ...
    def park(self, kept: list[tuple[int, int, str]], staying: list[int], keep: bool, /) -> None: ...
    def resume(self) -> None: ...
    def stats(self) -> dict[str, int]: ...
    def trim(self) -> None: ...

@final
class Stash:
    def nbytes(self) -> int: ...
    def restore(
        self,
        groups: tuple[tuple[Views, list[int]], ...],
        is_async: bool,
        options: tuple[int, int, int] = ...,
        /,
    ) -> list[Ticket]:
        """Fills each group's views from the stored tensors at its indexes; -1 leaves a view out.

        If it is asynchronous, it gives a ticket for each range of consecutive indexes.
        `options` are a stream to use instead of the views' own, and a workspace's address and size.
        """

@final
class ReadQueue:
    def take(self) -> tuple[int, int] | None:
        """Waits for a read, and gives its offset and size; or None once the queue is closed."""

    def give(self, data: bytes, /) -> None: ...
    def fail(self, message: bytes, /) -> None: ...
    def close(self) -> None: ...

@final
class Checkpoint:
    def __new__(cls, path: str | bytes | PathLike[Any], /) -> Checkpoint: ...
    @classmethod
    def from_bytes(cls, data: bytes | bytearray | memoryview | mmap, /) -> Checkpoint: ...
    @classmethod
    def from_queue(cls, queue: ReadQueue, size: int, name: bytes, /) -> Checkpoint:
        """Another thread must answer the queue, until the checkpoint closes it."""

    def name(self) -> str:
        """For messages: it holds no password or query."""

    def extract(self, names: list[str], device: str, /) -> Checkpoint:
        """Copies of the stored tensors, and of their scales, in the device's memory."""

    def check_unchanged(self) -> None: ...
    def names(self) -> list[str]: ...
    def plan_cast(self, names: list[str], float_dtype: str, /) -> list[str | None]:
        """Each tensor's dtype after the cast, or None for a scale that its weight absorbs."""

    def scales(self) -> dict[str, str]:
        """From the name of each scale or zero point to that of its quantized weight."""

    def readable_names(self) -> list[str]:
        """As `names`, which fails if the checkpoint also has a tensor that cannot be read."""

    def block_types(self) -> dict[str, str]: ...
    def left_out(self) -> dict[str, str]: ...
    def metadata(self) -> dict[str, Any] | None: ...
    def decodable(self) -> dict[str, tuple[str, str]]:
        """For each weight that can be decoded: the name of its values, and its stored dtype."""

    def views(self, names: list[str], decoded: set[str] = ..., /) -> Views:
        """The tensors as stored, or for the names in `decoded`, their true values in float32."""

def exports_buffers(kind: type, /) -> bool: ...
def allow_borrowing(tensor_type: type, /) -> None: ...
def call_finalizer(function: Callable[[], object], reference: object, /) -> None:
    """A weak reference's callback. What a signal handler raises in `function` is raised later."""

def pooled_array(numpy_api: object, nbytes: int, create: Callable[[], Any], /) -> Any:
    """Gives memory from the pool to the array that `create` makes. Run it in a copied context."""

def borrow(address: int, dtype: str, shape: _Shape, /) -> Tensor:
    """A tensor over host memory that the caller keeps alive."""

def find_scales(tensors: list[tuple[str, str, int]], /) -> list[int]:
    """Takes each tensor's name, dtype and rank. Gives the indexes of quantized weights' scales."""

# The type of tensor, two functions that allocate (the second from the pool), `hold` as for
# `Transfer.queue`, the destination's GPU and the current GPU. A GPU of -1 is none.
PlainTarget: TypeAlias = tuple[
    type,
    Callable[[_Shape, _Shape, Any], object],
    Callable[[_Shape, _Shape, Any], object],
    Callable[[Ticket], object],
    int,
    int,
]

def move_plain(
    tree: object, target: PlainTarget, current_stream: int, copy: bool, non_blocking: bool, /
) -> Any:
    """The moved tree, or None if it is not plain."""

def copy_rows(
    dst: Views, dst_index: Views | None, src: Views, src_index: Views | None, /
) -> None: ...
def count_bytes(dtype: str, shape: _Shape, /) -> int: ...
def empty(device: str, dtype: str, shape: _Shape, count: int, is_pooled: bool, /) -> list[Tensor]:
    """Tensors that share one allocation."""

def stored_shape(layout: Layout, dtype: str, logical_shape: _Shape, /) -> _Shape: ...
def logical_shape(layout: Layout, dtype: str, stored_shape: _Shape, /) -> _Shape | None:
    """None unless the layout only reorders axes."""

def save(
    tensors: Views,
    path: bytes,
    metadata: tuple[tuple[str, str], ...] | None,
    max_shard_bytes: int,
    float_dtype: str | None,
    is_durable: bool,
    is_one_file: bool,
    is_async: bool,
    /,
) -> Ticket | None: ...
def serialize(tensors: Views, metadata: tuple[tuple[str, str], ...] | None, /) -> bytes: ...
def snapshot(tensors: Views, /) -> tuple[object, list[int]]:
    """Copies them to the host. Gives the memory's owner, and the address of each dense copy."""

def begin_shards(path: bytes, is_durable: bool, /) -> object:
    """The save ends when the result is dropped."""

def write_shard(
    tensors: Views,
    places: list[tuple[_Shape, _Shape] | None],
    path: bytes,
    is_durable: bool,
    is_ready: bool,
    /,
) -> int:
    """A piece's place is its tensor's shape and its start. Tensors that are ready need no stream."""

def commit_shards(
    save: object, shards: list[int], metadata: tuple[tuple[str, str], ...], is_durable: bool, /
) -> None: ...
def offload(
    tensors: Views, packs: bool, pin_for: str | None, is_async: bool, dtypes: list[str] = ..., /
) -> tuple[Stash, Ticket | None]: ...
def packed_shape(dtype: str, shape: _Shape, bits: int, block_size: int, /) -> _Shape: ...
def code_matrices(
    matrices: tuple[tuple[Views | None, ...], ...],
    is_decoding: bool,
    how: tuple[int, int, int, bool, float],
    is_async: bool,
    /,
) -> Ticket | None:
    """A matrix is values, packed, residual and new residual. `how` is a `Coding`."""

def configure(threads: int, staging_bytes: int, pinned_cap_bytes: int, /) -> None: ...
def device_name(name: str, /) -> str: ...
def dtype_name(name: str, /) -> str: ...
def stored_dtype_name(name: str, /) -> str: ...
def is_float(dtype: str, /) -> bool: ...
def parse_size(text: str, /) -> int: ...
def stats() -> dict[str, int]: ...
def trim_pool() -> None: ...
def trim_scratch(device: str, /) -> None: ...
def lasting_stream(device: str, /) -> int: ...
def relax_capture_mode(device: str, /) -> None: ...
def warm_up(device: str, /) -> None: ...
