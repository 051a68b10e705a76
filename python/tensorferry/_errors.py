"""The exceptions. Each is a ferry.Error, and also the built-in one that fits its cause."""


class Error(RuntimeError):
    """Any failure that TensorFerry reports."""

    __module__ = "tensorferry"


class InvalidError(Error, ValueError):
    pass


class UnsupportedError(Error, TypeError):
    pass


class OutOfMemoryError(Error, MemoryError):
    pass


class FileError(Error, OSError):
    pass


class NotFoundError(FileError, FileNotFoundError):
    pass


class TimedOutError(Error, TimeoutError):
    pass


class BusyError(Error):
    """Not now: a transfer is in flight."""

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
}


def class_for(status: str) -> type[Error]:
    return _BY_STATUS.get(status, Error)


def about(name: str) -> str:
    """How a message names a tensor. One that is not in a tree has no name."""
    return f'tensor "{name}"' if name else "the tensor"


def abridge(names: list[str], most: int = 8) -> str:
    shown = ", ".join(map(repr, names[:most]))
    return shown if len(names) <= most else f"{shown} and {len(names) - most} more"
