"""What differs between frameworks. The defaults serve any DLPack or buffer object."""

import contextlib
import enum
from collections.abc import Callable, Sequence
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
    """The device, dtype, shape and strides of a result that is to be allocated."""

    device: str
    dtype: str
    shape: Shape
    strides: Shape | None  # in elements; None for row-major
    nbytes: int

    @property
    def pitch(self) -> int:
        return -(-self.nbytes // ALIGNMENT) * ALIGNMENT


class Slab(NamedTuple):
    """One allocation that holds several results.

    `carve()` makes their tensor objects. It is slow, so call it after starting the copy.
    """

    stack: Any  # a tensor with the results along its first axis
    carve: Callable[[], Sequence[Any]]


class Protection(NamedTuple):
    """How the sources of an asynchronous call are kept from later writes, by their positions."""

    snapshots: dict[int, Any]  # copies to read instead
    watched: Sequence[int]  # the sources whose version counter would show a write
    must_wait: bool  # whether some are safe only if the call waits for its work


def has_room_for_snapshots(nbytes: int, free_gpu_bytes: Callable[[], int] | None) -> bool:
    """`free_gpu_bytes` is None for the host. Snapshots must leave room for the program."""
    if free_gpu_bytes is None:
        return nbytes <= _LARGEST_HOST_SNAPSHOT
    return nbytes <= _SMALL_GPU_SNAPSHOT or nbytes <= free_gpu_bytes() // 4


class PrefetchHooks:
    """How a prefetcher's thread makes results that another thread is to use."""

    def producing(self) -> contextlib.AbstractContextManager[object]:
        return contextlib.nullcontext()

    def moving_objects(self) -> contextlib.AbstractContextManager[object]:
        """The context for moving tensors that `hand_over` cannot reach, such as a module's."""
        return contextlib.nullcontext()

    def finish(self) -> None:
        """Called on the prefetcher's thread after each batch."""

    def hand_over(self, leaves: list[Any]) -> Callable[[], object] | None:
        """Called on the consumer's thread. May give a function that waits for its work so far."""
        return None


class Framework:
    plain_roots: frozenset[type] = frozenset()  # the types of tree that `move_plain` may take

    # Makes a view of a vector from a shape, strides and an offset, which all count elements.
    as_strided: Callable[[Any, Shape, Shape, int], Any] | None = None

    # Reading and writing its tensors

    def expose(self, tensors: list[Any], is_async: bool) -> list[Any]:
        """Objects that `Views` can read, and that hold the tensors' values."""
        return tensors

    def unnegated(self, tensors: list[Any]) -> list[Any]:
        """Resolves the negative views. With none, it gives `tensors` itself."""
        return tensors

    def unconjugated(self, tensor: Any) -> Any:
        """Resolves a conjugate view. It is slow, so it is called only if any tensor is complex."""
        return tensor

    def expose_new(self, tensors: list[Any]) -> list[Any]:
        """`expose` for tensors from `allocate`, which need no checks."""
        return self.expose(tensors, False)

    def follow(self, views: _native.Views, tensors: list[Any]) -> None:
        """Adds the streams that `Views` cannot find by itself."""

    def has_current_stream(self) -> bool:
        """Whether its next use of a GPU tensor follows what is queued on a stream that we know."""
        return False

    def note_queued(self, tensors: list[Any]) -> None:
        """Tells the framework that its current stream may read these tensors after the call."""

    def why_opaque(self, kind: type) -> str | None:
        """Why the memory of a tensor of this type does not tell its value."""
        return None

    def why_unreadable(self, tensor: Any) -> str | None:
        """Why the library cannot read this tensor. It is called once reading has failed."""
        return None

    def why_unwritable(self) -> str | None:
        return None

    def stand_ins(self, tensors: list[Any]) -> list[Any]:
        """The tensors, with a copy in place of each that the library can read but not write."""
        return tensors

    def assign(self, tensor: Any, stand_in: Any) -> None:
        """Copies back what `stand_ins`, `unnegated` or `unconjugated` gave for `tensor`."""
        raise NotImplementedError

    def note_written(self, tensors: list[Any]) -> None:
        pass

    def protect(self, tensors: list[Any], may_snapshot: bool) -> Protection:
        """Keeps later writes to the sources of an asynchronous call out of its result."""
        return Protection({}, (), False)

    def version(self, tensor: Any) -> int:
        """A number that each write changes. Asked only of the tensors that `protect` watches."""
        raise NotImplementedError

    # What only the framework can do

    def non_numeric(self, tensors: list[Any]) -> Sequence[int]:
        """The indexes of arrays of strings and the like, which are treated as plain leaves."""
        return ()

    def needing_framework(self, tensors: list[Any], cast_to: str | None) -> Sequence[int]:
        """The indexes of the tensors that the library can read, but would not move correctly."""
        return ()

    def move_itself(
        self, tensor: Any, device: str, dtype: str | None, copy: bool, non_blocking: bool
    ) -> Any:
        """Moves a tensor by the framework's own means. Gives NotImplemented if it cannot."""
        return NotImplemented

    def move_plain(self, tree: Any, device: Any, copy: bool, non_blocking: bool) -> Any:
        """Moves dicts, lists and tuples of ordinary tensors in one native call.

        Gives None for any other tree, which it leaves to `Move`.
        """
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
        """Makes `count` tensors in one allocation. `count` is 1 unless `has_slabs` is true."""
        return _native.empty(form.device, form.dtype, form.shape, count, is_pooled)


class Ferry(Framework):
    def has_slabs(self, device: str) -> bool:
        return device != "cpu"
