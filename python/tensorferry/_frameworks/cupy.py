"""CuPy."""

import contextlib
from collections.abc import Iterator
from typing import Any

import cupy  # type: ignore[import-not-found, import-untyped, unused-ignore]

from .. import _native
from .._values import gpu_index
from .base import Form, Framework, PrefetchHooks, Protection, has_room_for_snapshots
from .numpy import byte_strides, numpy_dtype

_UNORDERED = -1


def _capsule(array: Any) -> Any:
    dtype = array.dtype
    if dtype.isbuiltin == 2:  # one of ml_dtypes'
        return _capsule(array.view(f"u{dtype.itemsize}")), dtype.name
    return array.__dlpack__(stream=_UNORDERED)


def _devices(arrays: list[Any]) -> Iterator[Any]:
    return map(cupy.cuda.Device, {array.device.id for array in arrays})


def _snapshot(array: Any) -> Any:
    with array.device:
        return array.copy()


class _Hooks(PrefetchHooks):
    """CuPy's pool reuses memory for the stream that allocated it, so that is the consumer's."""

    def __init__(self, gpu: int) -> None:
        self._gpu = gpu
        self._stream = cupy.cuda.get_current_stream(gpu)

    @contextlib.contextmanager
    def producing(self) -> Iterator[None]:
        with cupy.cuda.Device(self._gpu), self._stream:
            yield


class CuPy(Framework):
    def expose(self, tensors: list[Any], is_async: bool) -> list[Any]:
        return list(map(_capsule, tensors))

    def follow(self, views: _native.Views, tensors: list[Any]) -> None:
        for gpu in _devices(tensors):
            views.follow(gpu.id, cupy.cuda.get_current_stream(gpu.id).ptr)

    def has_current_stream(self) -> bool:
        return True

    def protect(self, tensors: list[Any], may_snapshot: bool) -> Protection:
        """CuPy counts no writes, so without room for snapshots the call has to wait."""
        nbytes = sum(array.nbytes for array in tensors)
        if has_room_for_snapshots(nbytes, lambda: min(d.mem_info[0] for d in _devices(tensors))):
            with contextlib.suppress(cupy.cuda.memory.OutOfMemoryError):
                return Protection(dict(enumerate(map(_snapshot, tensors))), (), False)
        return Protection({}, (), True)

    def prefetch_hooks(self, device: str) -> PrefetchHooks:
        if device != "cpu":
            return _Hooks(gpu_index(device))
        with contextlib.suppress(RuntimeError):  # it has no GPU, and so no arrays
            return _Hooks(self.current_gpu())
        return PrefetchHooks()

    def can_hold(self, device: str) -> bool:
        return device != "cpu"

    def current_gpu(self) -> int:
        return int(cupy.cuda.runtime.getDevice())

    def empty_cache(self) -> None:
        with contextlib.suppress(RuntimeError):  # it has no GPU
            cupy.get_default_memory_pool().free_all_blocks()

    def allocate(self, form: Form, count: int, is_pooled: bool) -> list[Any]:
        with cupy.cuda.Device(gpu_index(form.device)):
            memory = cupy.cuda.alloc(form.nbytes)
            return [cupy.ndarray(form.shape, numpy_dtype(form.dtype), memory, byte_strides(form))]


FRAMEWORK = CuPy()
