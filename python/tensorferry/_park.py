"""`park`, and the handle that resumes."""

import sys
import threading
from typing import TYPE_CHECKING, Any, NoReturn, Self

from . import _frameworks
from ._errors import InvalidError, UnsupportedError

if TYPE_CHECKING:
    from ._torch.parking.search import Found


class Parked:
    """Tensors whose bytes wait on the host. Leaving a `with` block resumes them."""

    __module__ = "tensorferry"

    def __init__(self, found: "list[Found]", keep: bool) -> None:
        from ._torch.parking.tensors import ParkedTensors

        self._lock = threading.RLock()
        self._tensors = ParkedTensors(found)
        self._tensors.park(found, keep, owner=self)

    def __reduce__(self) -> NoReturn:
        raise UnsupportedError("parked tensors cannot be pickled or copied: resume them first")

    def __enter__(self) -> Self:
        if not self.is_parked:
            raise InvalidError("the tensors have been resumed: call park() again")
        return self

    def __exit__(self, *_: object) -> None:
        self.resume()

    @property
    def is_parked(self) -> bool:
        return self._tensors.is_parked

    @property
    def nbytes(self) -> int:
        """The packed size."""
        return self._tensors.stats["packed"]

    @property
    def unpacked_nbytes(self) -> int:
        """The size of what was kept."""
        return self._tensors.stats["unpacked"]

    @property
    def copied_nbytes(self) -> int:
        """The part of `nbytes` that had to be copied, since `keep` had not held it."""
        return self._tensors.stats["copied"]

    def resume(self) -> None:
        """Brings the values back into the same tensors. After a failure all are still parked."""
        with self._lock:
            self._tensors.resume()


def park(objects: Any, *, keep: bool = False, discard: Any = None) -> Parked:
    """Frees the GPU memory of PyTorch modules, optimizers and trees, until the handle resumes them.

    With `keep`, the host memory is held after the resume, and the next park copies only what has
    changed. `discard` has the names, or the objects, whose values need not be kept. They come back
    as zeros. If nothing is on a GPU, the tensors on the host are packed.
    """
    _frameworks.named("torch")
    from ._torch.parking import search, storages

    found = search.storages_of(objects, discard)
    owners = {storages.owner_of(each.storage) for each in found}
    if len(owners) == 1 and isinstance(owner := owners.pop(), Parked):
        return owner  # so that a handle which was dropped can be had again
    return Parked(found, keep)


def trim() -> None:
    """Gives back the host memory that `keep` has held."""
    for name in ("kept", "region"):
        if module := sys.modules.get(f"{__package__}._torch.parking.{name}"):
            module.trim()
