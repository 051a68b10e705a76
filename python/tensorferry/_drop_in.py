"""What `tensorferry.torch` and `tensorferry.numpy` share."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

from . import _frameworks, _native
from ._casts import Casts
from ._errors import (
    FileError,
    InvalidError,
    NotFoundError,
    NotStorableError,
    SaveError,
    SaveNotFoundError,
    UnsupportedError,
    expected_tensor,
)
from ._load import read_tensors
from ._save import save_one_file, save_to_bytes
from ._values import FilePath

_BACKENDS = ("mmap", "pread")


def check_backend(backend: str) -> None:
    """Either gives the same tensors, so the library always reads in its own way."""
    if backend not in _BACKENDS:
        raise InvalidError(f"there is no backend {backend!r}: give {' or '.join(_BACKENDS)}")


def _check_flat(tensors: Any) -> None:
    """A tree's containers would be flattened, and its empty ones lost."""
    if not isinstance(tensors, Mapping):
        raise NotStorableError(f"give a dict of tensors by name, not a {type(tensors).__name__}")
    for name, tensor in tensors.items():
        if not isinstance(name, str):
            raise NotStorableError(f"a tensor's name must be a string, not {name!r}")
        if _frameworks.of(tensor) is None:
            raise NotStorableError(
                f"{expected_tensor(name, tensor)}: to save other values, use tensorferry.save"
            )


@contextlib.contextmanager
def as_safetensors_errors() -> Iterator[None]:
    """Gives a save's failures the types that callers of safetensors catch."""
    try:
        yield
    except UnsupportedError as error:
        raise NotStorableError(*error.args) from None
    except NotFoundError as error:
        raise SaveNotFoundError(*error.args) from None
    except FileError as error:
        raise SaveError(*error.args) from None


def save(tensors: Any, metadata: Mapping[str, str] | None) -> bytes:
    _check_flat(tensors)
    with as_safetensors_errors():
        return save_to_bytes(tensors, metadata)


def save_file(tensors: Any, filename: FilePath, metadata: Mapping[str, str] | None) -> None:
    _check_flat(tensors)
    with as_safetensors_errors():
        save_one_file(tensors, filename, metadata)


def load(data: bytes, framework: str) -> dict[str, Any]:
    checkpoint = _native.Checkpoint.from_bytes(data)
    readings = Casts(checkpoint).plan(checkpoint.names())
    return read_tensors(checkpoint, readings, "cpu", _frameworks.named(framework), {})
