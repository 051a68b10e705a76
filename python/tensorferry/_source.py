"""Opening a checkpoint from whatever the user has: a path, a URL, bytes or a file object."""

import io
import mmap
import os
import re
import threading
from typing import Any, Protocol, TypeAlias

from . import _native
from ._errors import InvalidError, UnsupportedError
from ._values import FilePath

_LONGEST_PATH = 4096


class Seekable(Protocol):
    def read(self, size: int, /) -> bytes: ...
    def seek(self, offset: int, whence: int = ..., /) -> object: ...
    def tell(self) -> int: ...


Source: TypeAlias = FilePath | bytearray | memoryview | Seekable


def open_checkpoint(source: Source) -> _native.Checkpoint:
    if isinstance(source, str | os.PathLike) or (isinstance(source, bytes) and _is_path(source)):
        return _native.Checkpoint(source)
    if isinstance(source, bytes | bytearray | memoryview | mmap.mmap):
        return _native.Checkpoint.from_bytes(source)
    if type(source) is io.BytesIO and not source.closed:
        return _native.Checkpoint.from_bytes(source.getvalue())  # which shares the memory
    if not all(hasattr(source, method) for method in ("read", "seek", "tell")):
        raise UnsupportedError(
            "a checkpoint comes from a path, a URL, bytes or a seekable binary file, not "
            + type(source).__name__
        )
    path = _path_of(source)
    return _native.Checkpoint(path) if path is not None else _open_file_object(source)


def _is_path(data: bytes) -> bool:
    """Every format has a NUL near its start. Text of several lines is a failed download."""
    if not 0 < len(data) < _LONGEST_PATH or b"\0" in data:
        return False
    return b"\n" not in data or os.path.lexists(data)


def _path_of(file: Any) -> FilePath | None:
    """The path of a plain file from `open`, which many threads can then read without Python."""
    raw = file.raw if type(file) is io.BufferedReader else file
    if type(raw) is not io.FileIO or raw.closed or not raw.readable() or isinstance(raw.name, int):
        return None
    try:
        is_same = os.path.samestat(os.stat(raw.name), os.fstat(raw.fileno()))
    except OSError:
        return None
    return raw.name if is_same and os.path.isfile(raw.name) else None


def _redact(text: str) -> bytes:
    """A remote file's name and errors may hold its URL, with a password or a signed query."""
    text = re.sub(r"(?<=://)[^/\s]*@", "", re.sub(r"(://[^\s?]*)\?\S*", r"\1", text))
    return text.replace("\0", "").encode(errors="replace")


def _open_file_object(file: Seekable) -> _native.Checkpoint:
    if isinstance(file, io.TextIOBase):
        raise InvalidError("the file object is in text mode: open it with 'rb'")
    try:
        file.seek(0, os.SEEK_END)
        size = file.tell()
    except (OSError, ValueError) as error:
        raise InvalidError(
            "the file object is closed or not seekable: pass its bytes, or a path or URL"
        ) from error
    name = getattr(file, "name", None)
    queue = _native.ReadQueue()
    try:
        threading.Thread(target=_serve, args=(file, queue), name="ferry-read", daemon=True).start()
        return _native.Checkpoint.from_queue(
            queue, size, _redact(name if isinstance(name, str) and name else "the file object")
        )
    except BaseException:
        queue.close()
        raise


def _read(file: Seekable, offset: int, size: int) -> bytes:
    file.seek(offset)
    parts, end = [], offset + size
    while size > 0:
        if not (part := file.read(size)):
            raise EOFError("it was cut short while in use")
        parts.append(part)
        size -= len(part)
    if size == 0 and file.tell() != end:  # the library reports a read that was too long
        raise OSError("its position was moved during a read: it is in use elsewhere")
    return b"".join(parts)


def _serve(file: Seekable, queue: _native.ReadQueue) -> None:
    """Answers the library's reads until the checkpoint is closed."""
    while (request := queue.take()) is not None:
        try:
            queue.give(_read(file, *request))
        except BaseException as error:  # noqa: BLE001
            queue.fail(_redact(f"{type(error).__name__}: {error}"))
