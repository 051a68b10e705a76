"""The exceptions. Each is a ferry.Error, and also the built-in one that fits its cause."""

import errno
import os


class Error(RuntimeError):
    """Any failure that TensorFerry reports."""

    __module__ = "tensorferry"


class SafetensorError(Error):
    """A bad file, name, index or argument: what the safetensors package raises by this name."""

    __module__ = "tensorferry"


class InvalidError(SafetensorError, ValueError):
    pass


class BadIndexError(InvalidError, IndexError):
    pass


class UnsupportedError(SafetensorError, TypeError):
    pass


class NotStorableError(InvalidError, UnsupportedError):
    pass


class OutOfMemoryError(Error, MemoryError):
    pass


class FileError(Error, OSError):
    _usual_errno = errno.EIO

    def __init__(self, *args: object) -> None:
        """The library ends the message of a failed system call with what its errno means."""
        super().__init__(*args)
        cause = str(self).rpartition(": ")[2]
        codes = (code for code in errno.errorcode if os.strerror(code) == cause)
        self.errno = next(codes, self._usual_errno)


class NotFoundError(FileError, FileNotFoundError):
    _usual_errno = errno.ENOENT


class SaveError(FileError, SafetensorError):
    """safetensors raises its own error when it cannot write, though not when it cannot open."""


class SaveNotFoundError(NotFoundError, SaveError):
    pass


class TimedOutError(Error, TimeoutError):
    pass


class BusyError(Error):
    """The call cannot be made while a transfer is in flight."""

    __module__ = "tensorferry"


class CancelledError(Error):
    """The work was cancelled in time."""

    __module__ = "tensorferry"


_BY_STATUS: dict[str, type[Error]] = {
    "FERRY_E_INVALID": InvalidError,
    "FERRY_E_FORMAT": InvalidError,
    "FERRY_E_UNSUPPORTED": UnsupportedError,
    "FERRY_E_NOMEM": OutOfMemoryError,
    "FERRY_E_IO": FileError,
    "FERRY_E_NOT_FOUND": NotFoundError,
    "FERRY_E_BUSY": BusyError,
    "FERRY_E_CANCELLED": CancelledError,
    "index": BadIndexError,  # not a status, since only Python indexes tensors
}


def class_for(status: str) -> type[Error]:
    return _BY_STATUS.get(status, Error)


def about(name: str) -> str:
    """How a message names a tensor. One that is not in a tree has no name."""
    return f'tensor "{name}"' if name else "the tensor"


def expected_tensor(name: str, leaf: object) -> str:
    where = f' for "{name}"' if name else ""
    return f"expected a tensor{where}, but got an object of type {type(leaf).__name__}"


def blame(error: Error, name: str) -> Error:
    """A copy of the error whose message starts with the tensor's name, if it has one."""
    return type(error)(f"{about(name)}: {error}" if name else str(error))


def abridge(names: list[str], most: int = 8) -> str:
    shown = ", ".join(map(repr, names[:most]))
    return shown if len(names) <= most else f"{shown} and {len(names) - most} more"


def name_clash(names: list[str]) -> InvalidError:
    return InvalidError(
        f"several leaves of the tree have the name {abridge(names)}, since keys are joined by "
        "dots: rename one"
    )
