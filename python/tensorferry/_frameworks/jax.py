"""JAX. Its arrays are immutable, so only new ones are written, before anyone else has them."""

import functools
from collections.abc import Sequence
from typing import Any

import jax  # type: ignore[import-not-found, unused-ignore]
import jax.experimental  # type: ignore[import-not-found, unused-ignore]

from .. import _native
from .base import Form, Framework
from .numpy import numpy_dtype

_enable_x64 = getattr(jax if hasattr(jax, "enable_x64") else jax.experimental, "enable_x64")  # noqa: B009


@functools.cache
def _find(device: str) -> Any:
    platform, _, index = device.partition(":")
    try:
        candidates = jax.local_devices(backend=platform)
    except RuntimeError:  # it has no such back end
        return None
    return next((d for d in candidates if not index or d.local_hardware_id == int(index)), None)


def _is_key(array: Any) -> bool:
    return bool(jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key))


class Jax(Framework):
    def why_unreadable(self, tensor: Any) -> str | None:
        if isinstance(tensor, jax.core.Tracer):
            return "JAX is tracing it: make this call outside jit, grad and vmap"
        if _is_key(tensor):
            return "it is a random key: give its jax.random.key_data"
        if tensor.is_deleted():
            return "it was deleted or donated"
        return "it is spread over several devices" if len(tensor.devices()) > 1 else None

    def why_unwritable(self) -> str | None:
        return "JAX arrays are immutable, so make a new one with to() or load()"

    def needing_framework(self, tensors: list[Any], cast_to: str | None) -> Sequence[int]:
        """A new array would not be weakly typed, and so would promote others differently."""
        weak = [at for at, array in enumerate(tensors) if getattr(array, "weak_type", False)]
        return [at for at in weak if self.why_unreadable(tensors[at]) is None]

    def move_itself(
        self, tensor: Any, device: str, dtype: str | None, copy: bool, non_blocking: bool
    ) -> Any:
        if dtype is not None or isinstance(tensor, jax.core.Tracer):
            return NotImplemented
        if not _is_key(tensor) and self.why_unreadable(tensor) is not None:
            return NotImplemented
        if not copy and tensor.devices() == {_find(device)}:
            return tensor
        return jax.device_put(tensor.copy() if copy else tensor, _find(device))

    def is_float(self, tensor: Any) -> bool:
        return bool(jax.dtypes.issubdtype(tensor.dtype, jax.numpy.floating))

    def can_hold(self, device: str) -> bool:
        return _find(device) is not None

    def allocate(self, form: Form, count: int, is_pooled: bool) -> list[Any]:
        dtype = numpy_dtype(form.dtype)
        with _enable_x64(True):  # or JAX would make 64 bits 32 without a word
            if form.device == "cpu" and form.nbytes > 0:
                (memory,) = _native.empty("cpu", form.dtype, form.shape, 1, is_pooled)
                return [jax.numpy.from_dlpack(memory)]
            return [jax.numpy.zeros(form.shape, dtype, device=_find(form.device))]


FRAMEWORK = Jax()
