"""What differs between frameworks. The defaults serve any DLPack or buffer object."""

import contextlib
import enum
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from .. import _native
from .._values import Shape

SMALLEST_POOLED = 1 << 20
ALIGNMENT = 256
_SMALL_GPU_SNAPSHOT = 1 << 20  # not worth asking the driver about
_LARGEST_HOST_SNAPSHOT = 256 << 20


class Memory(enum.Flag):
    """Where results may go, other than into an allocation each from their framework."""

    OWN = 0
    SLABS = enum.auto()
    POOL = enum.auto()
    ANY = SLABS | POOL


class Form(NamedTuple):
    """What a result is to be."""

    device: str
    dtype: str
    shape: Shape
    strides: Shape | None  # in elements; None for row-major
    nbytes: int

    @property
    def pitch(self) -> int:
        return -(-self.nbytes // ALIGNMENT) * ALIGNMENT


class Slab(NamedTuple):
    """Results whose objects take so long to make that the copy had better run meanwhile."""

    stack: Any  # a tensor with the results along its first axis
    carve: Callable[[], Sequence[Any]]


class Protection(NamedTuple):
    """How the sources of an asynchronous call are kept from later writes, by their positions."""

    snapshots: dict[int, Any]  # copies to read instead
    watched: Sequence[int]  # those whose version tells of a write
    must_wait: bool  # whether some are safe only if the call waits for its work


def has_room_for_snapshots(nbytes: int, free_gpu_bytes: Callable[[], int] | None) -> bool:
    """`free_gpu_bytes` is None for the host. Snapshots must not take what the program needs next."""
    if free_gpu_bytes is None:
        return nbytes <= _LARGEST_HOST_SNAPSHOT
    return nbytes <= _SMALL_GPU_SNAPSHOT or nbytes <= free_gpu_bytes() // 4


class PrefetchHooks:
    """How a prefetcher's thread makes results that another thread is to use."""

    def producing(self) -> contextlib.AbstractContextManager[object]:
        return contextlib.nullcontext()

    def moving_objects(self) -> contextlib.AbstractContextManager[object]:
        """For a batch with tensors that `hand_over` cannot reach, such as those of a module."""
        return contextlib.nullcontext()

    def finish(self) -> None:
        """On the prefetcher's thread, after each batch."""

    def hand_over(self, leaves: list[Any]) -> Callable[[], object] | None:
        """On the consumer's thread. May give a function that waits for its work so far."""
        return None


class Framework:
    # Reading and writing its tensors

    def expose(self, tensors: list[Any], is_async: bool) -> list[Any]:
        """Objects that `Views` can read, and that hold the tensors' values."""
        return tensors

    def unconjugated(self, tensor: Any) -> Any:
        """Asked only if there are complex tensors, since it takes time."""
        return tensor

    def expose_new(self, tensors: list[Any]) -> list[Any]:
        """The same for those from `allocate`, which need no checks."""
        return self.expose(tensors, False)

    def follow(self, views: _native.Views, tensors: list[Any]) -> None:
        """Adds the streams that `Views` cannot find by itself."""

    def why_opaque(self, kind: type) -> str | None:
        """Why the memory of a tensor of this type does not tell its value."""
        return None

    def why_unreadable(self, tensor: Any) -> str | None:
        """Asked once reading has failed."""
        return None

    def why_unwritable(self) -> str | None:
        return None

    def stand_ins(self, tensors: list[Any]) -> Iterator[tuple[int, Any, Callable[[], object]]]:
        """For each that cannot be written: its index, what to write instead, and what to do then."""
        yield from ()

    def note_written(self, tensors: list[Any]) -> None:
        pass

    def protect(self, tensors: list[Any], may_snapshot: bool) -> Protection:
        """For the sources of an asynchronous call."""
        return Protection({}, (), False)

    def version(self, tensor: Any) -> int:
        """A number that each write changes. Asked only of the tensors that `protect` watches."""
        raise NotImplementedError

    # What only the framework can do

    def without_numbers(self, tensors: list[Any]) -> Sequence[int]:
        """The indexes of those that pass through a tree, as its other leaves do."""
        return ()

    def beyond_library(self, tensors: list[Any], cast_to: str | None) -> Sequence[int]:
        """The indexes of those that can be read, but would not come out right."""
        return ()

    def move_itself(self, tensor: Any, device: str, dtype: str | None, copy: bool) -> Any:
        """NotImplemented if it cannot."""
        return NotImplemented

    def move_small(self, tensor: Any, device: Any) -> Any:
        """The short way for one small, ordinary tensor to or from a GPU. None for any other."""
        return None

    def is_float(self, tensor: Any) -> bool:
        return False

    def needing_grad(self, tensors: list[Any]) -> Sequence[int]:
        return ()

    def link_grad(self, source: Any, result: Any) -> Any:
        raise NotImplementedError

    def prefetch_hooks(self, device: str) -> PrefetchHooks:
        return PrefetchHooks()

    # Making results

    def can_hold(self, device: str) -> bool:
        return True

    def current_gpu(self) -> int:
        return 0

    def empty_cache(self) -> None:
        """Gives the driver back the GPU memory that the framework keeps for reuse."""

    def has_slabs(self, device: str) -> bool:
        """On the host, allocating is cheap, and a pickle of each result would hold its slab."""
        return False

    def memory_for(self, kind: type) -> Memory:
        return Memory.ANY

    def allocate_each(self, form: Form, count: int) -> list[Any]:
        return self._allocate_singly(form, count, is_pooled=False)

    def allocate_pooled(self, form: Form, count: int) -> list[Any]:
        """Large host tensors, whose memory is used again once they are dropped."""
        return self._allocate_singly(form, count, is_pooled=True)

    def count_pooled_bytes(self) -> tuple[int, int]:
        """The used and the idle bytes that `allocate_pooled` has outside the library's pool."""
        return 0, 0

    def trim(self) -> None:
        """Frees those idle bytes."""

    def _allocate_singly(self, form: Form, count: int, is_pooled: bool) -> list[Any]:
        made = [self.allocate(form, 1, is_pooled) for _ in range(count)]
        return [
            tensor for one in made for tensor in (one.carve() if isinstance(one, Slab) else one)
        ]

    def allocate(self, form: Form, count: int, is_pooled: bool) -> list[Any] | Slab:
        """Makes `count` tensors in one allocation. More than one is asked only if it has slabs."""
        return _native.empty(form.device, form.dtype, form.shape, count, is_pooled)


class Ferry(Framework):
    def has_slabs(self, device: str) -> bool:
        return device != "cpu"
