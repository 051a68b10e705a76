"""Taking the memory out of a PyTorch storage, and putting other memory in.

Every view of a tensor shares its storage, also the views that nobody shows us. So exchanging the
storage's memory keeps them all intact, and an error that is set on the storage guards them all.
"""

import ctypes
import functools
import struct
from collections.abc import Callable
from typing import Any, NoReturn

import torch  # type: ignore[import-not-found, unused-ignore]

from ..._errors import InvalidError, UnsupportedError

_C: Any = torch._C
_OWNER = "_tensorferry_parked_by"
# PyTorch ends the process in these, where its other functions raise the storage's error.
_UNGUARDED = ("is_shared", "new")
# The words of a c10::StorageImpl after its reference counts: four of a DataPtr, the size, the flags
# and the allocator.
_FIELDS = struct.Struct("7Q")
_FIELDS_OFFSET = 16
_RawFields = ctypes.c_char * _FIELDS.size
_PACKED_AS = {
    torch.bfloat16: "bfloat16",
    torch.float16: "float16",
    torch.float32: "float32",
    torch.complex64: "float32",
}

Buffer = tuple[int, int, str]  # an address, a size, and the dtype to pack it as
_Swap = Callable[[Any, Any], object]


def _without_memory(like: Any) -> Any:
    """The size stays, or PyTorch would take the storage for empty and copy nothing in silence."""
    return _C._construct_storage_from_data_pointer(0, like.device, like.nbytes())


def _fields(storage: Any) -> Any:
    return _RawFields.from_address(storage._cdata + _FIELDS_OFFSET)


def _swap_fields(a: Any, b: Any) -> None:
    """What `_swap_data_ptr_` does, for the releases of PyTorch that lack it."""
    ours, theirs = _fields(a), _fields(b)
    ours.raw, theirs.raw = theirs.raw, ours.raw  # no thread or signal comes between the two


def _has_known_fields() -> bool:
    one, other = (torch.UntypedStorage(size, device="cpu") for size in (100, 200))
    address, plain = one.data_ptr(), _FIELDS.unpack(_fields(one))
    _C._set_storage_data_ptr_access_error_msg(one._cdata, "")
    changed = [at for at, word in enumerate(_FIELDS.unpack(_fields(one))) if word != plain[at]]
    allocators = [_FIELDS.unpack(_fields(s))[6] for s in (other, _without_memory(other))]
    return (plain[0], plain[4], changed, allocators) == (address, 100, [5], [plain[6], 0]) and (
        plain[6] != 0
    )


def _lifts_errors(swap: _Swap) -> bool:
    storage, fresh = (torch.UntypedStorage(100, device="cpu") for _ in range(2))
    address = fresh.data_ptr()
    try:
        swap(storage, _without_memory(storage))
        _C._set_storage_data_ptr_access_error_msg(storage._cdata, "")
        swap(storage, fresh)
        return bool(storage.data_ptr() == address and storage.resizable())
    except RuntimeError:
        return False


@functools.cache
def find_swap() -> _Swap:
    """A function that exchanges two storages' memory, and their errors. It has been tried."""
    if hasattr(_C, "_set_storage_data_ptr_access_error_msg"):
        own: _Swap | None = getattr(torch.UntypedStorage, "_swap_data_ptr_", None)
        if own is not None and _lifts_errors(own):
            return own
        if _has_known_fields() and _lifts_errors(_swap_fields):
            return _swap_fields
    raise UnsupportedError(
        f"PyTorch {torch.__version__} cannot guard a parked tensor: parking needs 2.6 or later"
    )


def refusal(message: str) -> Callable[..., NoReturn]:
    """A function to put in place of an object's method."""

    def refuse(*_: Any, **__: Any) -> NoReturn:
        raise InvalidError(message)

    return refuse


_REFUSALS = dict.fromkeys(_UNGUARDED, refusal("the storage is parked: resume it first"))


class Slot:
    """A storage that is being parked. It is held weakly, so its tensors can still be dropped."""

    __slots__ = ("_reference", "device", "is_empty", "nbytes", "taken")
    _lock = staticmethod(torch.UntypedStorage._new_with_weak_ptr)
    _free = staticmethod(torch.UntypedStorage._free_weak_ref)

    def __init__(self, storage: Any) -> None:
        self._reference = storage._weak_ref()
        self.device, self.nbytes = storage.device, storage.nbytes()
        self.is_empty = False
        self.taken: Any = None  # a storage that has the memory which was taken out

    def __del__(self) -> None:
        self._free(self._reference)

    def storage(self) -> Any:
        """None once its tensors have gone."""
        return self._lock(self._reference)

    def take_memory(self, owner: object, message: str) -> None:
        """Any use of the storage then raises `message`. The storage keeps `owner` alive."""
        storage = self.storage()
        self.taken = _without_memory(storage)
        find_swap()(storage, self.taken)
        self.is_empty = True
        _C._set_storage_data_ptr_access_error_msg(storage._cdata, message)
        vars(storage).update(_REFUSALS, **{_OWNER: owner})

    def undo(self) -> None:
        """Puts back what was taken. `take_memory` may have been interrupted, or never called."""
        if self.taken is not None and self.taken.resizable():
            self.put_memory(self.taken)
        self.taken = None

    def put_memory(self, donor: Any) -> None:
        if (storage := self.storage()) is not None:
            attributes = vars(storage)
            for name in (*_UNGUARDED, _OWNER):
                attributes.pop(name, None)
            find_swap()(storage, donor)
        self.is_empty = False


def owner_of(storage: Any) -> object:
    """The handle or the region that has parked the storage, or None."""
    return vars(storage).get(_OWNER)


def buffer_of(storage: Any, dtype: Any) -> Buffer:
    return storage.data_ptr(), storage.nbytes(), _PACKED_AS.get(dtype, "uint8")
