"""PyTorch's tensors."""

import contextlib
import functools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch  # type: ignore[import-not-found, unused-ignore]

from .. import _held, _native
from .._errors import UnsupportedError
from .._values import Shape, gpu_index, read_device
from . import torch_legacy, torch_sources, torch_storages
from .base import Form, Framework, Memory, PrefetchHooks, Protection, Slab

_Tensor = torch.Tensor
_PLAIN_TYPES = (_Tensor, torch.nn.Parameter)
_DEVICE_TYPES = (str, int, torch.device)
_HOST = -1  # in place of a GPU's index
_HAS_EXCHANGE = hasattr(_Tensor, "__dlpack_c_exchange_api__")
_UNCASTABLE = ("complex", "float4", "float8_e8m0", "float8_e4m3fnuz", "float8_e5m2fnuz")
_PRE_DISPATCH = torch._C.DispatchKey.PreDispatch
_TRACING_MODES = [
    getattr(torch._C._TorchDispatchModeKey, name) for name in ("PROXY", "FAKE", "FUNCTIONAL")
]
_is_jit_tracing = getattr(torch._C, "_is_tracing", lambda: False)  # TorchScript is being removed
_has_transforms = torch._C._are_functorch_transforms_active
_has_dispatch_key = torch._C._dispatch_tls_is_dispatch_key_included
_count_dispatch_modes = torch._C._len_torch_dispatch_stack
_forward_ad = torch.autograd.forward_ad
_is_cuda_initialized: Callable[[], bool] = torch.cuda.is_initialized
_requires_grad = operator.attrgetter("requires_grad")
_device = functools.cache(torch.device)
_has_cuda: Callable[[], bool] = functools.cache(torch.cuda.is_available)


@functools.cache
def _dtype(name: str) -> Any:
    dtype = getattr(torch, "float4_e2m1fn_x2" if name == "float4_e2m1fn" else name, None)
    if dtype is None:
        raise UnsupportedError(f'this PyTorch has no {name}: upgrade it, or give framework="ferry"')
    return dtype


def _allocator(gpu: int, is_current: bool) -> Callable[[Shape, Shape, Any], Any]:
    """A function like `torch.empty_strided`, for one device.

    The one that compiled models call has the same allocator behind it, but skips the dispatcher.
    It knows only the host and the current GPU.
    """
    name = "_empty_strided_cpu" if gpu == _HOST else "_empty_strided_cuda"
    direct: Callable[..., Any] | None = getattr(torch._C._dynamo.guards, name, None)
    if direct is not None and is_current:
        return direct
    device = torch.device("cpu" if gpu == _HOST else f"cuda:{gpu}")
    return lambda shape, strides, dtype: torch.empty_strided(
        shape, strides, dtype=dtype, device=device
    )


def _allocate_pooled(shape: Shape, strides: Shape, dtype: Any) -> Any:
    (storage,) = torch_storages.CACHE.take(math.prod(shape) * dtype.itemsize, 1)
    return torch_storages.as_tensor(storage, dtype, shape, strides)


@functools.cache
def _plain_target(device: Any, current: int) -> "_native.PlainTarget | None":
    """What `_native.move_plain` needs to move tensors to `device`, or None if it cannot."""
    name = read_device(device)
    if not _HAS_EXCHANGE or (name != "cpu" and current == _HOST):
        return None
    gpu = _HOST if name == "cpu" else current if name == "cuda" else gpu_index(name)
    allocate = _allocator(gpu, gpu in (_HOST, current))
    return _Tensor, allocate, _allocate_pooled, _held.hold, gpu, current


def _shape(form: Form) -> Shape:
    """PyTorch counts float4 in pairs."""
    if form.dtype != "float4_e2m1fn":
        return form.shape
    if form.shape[-1] % 2 != 0:
        raise UnsupportedError(
            f"PyTorch holds float4 in pairs, but these rows have the odd length {form.shape[-1]}: "
            'give framework="ferry"'
        )
    return (*form.shape[:-1], form.shape[-1] // 2)


def _row_major(shape: Shape) -> Shape:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def _is_castable(tensor: Any) -> bool:
    return not str(tensor.dtype).removeprefix("torch.").startswith(_UNCASTABLE)


def _has_tangents() -> bool:
    return bool(_forward_ad._current_level >= 0)


def is_tracing() -> bool:
    """Whether PyTorch is recording or rewriting its operations, and so would miss our copies."""
    if _is_jit_tracing() or _has_transforms() or _has_dispatch_key(_PRE_DISPATCH):
        return True
    return _count_dispatch_modes() > 0 and any(
        torch._C._get_dispatch_mode(key) is not None for key in _TRACING_MODES
    )


def _refuse_tracing() -> None:
    if is_tracing():
        raise UnsupportedError(
            "PyTorch is tracing or transforming this code, and cannot record this call: "
            "only tensorferry.to with a device and a dtype can be traced"
        )


class _Moved(torch.autograd.Function):  # type: ignore[misc, unused-ignore]
    """Puts a result into the graph as a copy of its source."""

    @staticmethod
    def forward(ctx: Any, source: Any, boxed_result: list[Any]) -> Any:
        ctx.origin = (source.device, source.dtype)
        return boxed_result[0].detach()

    @staticmethod
    def backward(ctx: Any, gradient: Any) -> Any:
        return gradient.to(*ctx.origin), None


class _Hooks(PrefetchHooks):
    """Gives the prefetcher's thread the consumer's gradient mode and stream."""

    def __init__(self) -> None:
        self._has_grad = torch.is_grad_enabled()
        self._stream: Any = torch.cuda.current_stream() if torch.cuda.is_initialized() else None

    @contextlib.contextmanager
    def producing(self) -> Iterator[None]:
        with torch.set_grad_enabled(self._has_grad):
            if self._stream is not None:
                torch.cuda.set_stream(self._stream)
            yield


@functools.cache
def _side_stream(device: str) -> Any:
    """The one stream of all prefetchers, since the allocator keeps a cache for each stream.

    PyTorch's own streams come from a small pool, so one of those could be given to a graph capture.
    """
    return torch.cuda.ExternalStream(_native.lasting_stream(device), device)


class _GpuHooks(_Hooks):
    """Allocates on a stream of its own, so that an upload waits for none of the consumer's work."""

    def __init__(self, device: str) -> None:
        super().__init__()
        self._device = _device(device)
        self._stream = _side_stream(device)
        self._consumer_stream = torch.cuda.current_stream(self._device)
        self._stream.wait_stream(self._consumer_stream)

    @contextlib.contextmanager
    def moving_objects(self) -> Iterator[None]:
        with torch.cuda.stream(self._consumer_stream):  # whose memory needs no `record_stream`
            yield

    def finish(self) -> None:
        self._stream.synchronize()  # for what PyTorch moved itself

    def hand_over(self, leaves: list[Any]) -> Callable[[], object]:
        stream = torch.cuda.current_stream(self._device)
        for leaf in leaves:
            if isinstance(leaf, _Tensor) and leaf.is_cuda:
                try:
                    leaf.record_stream(stream)
                except NotImplementedError:  # sparse, say; then its next user must wait
                    self._stream.wait_stream(stream)
        event = torch.cuda.Event(blocking=True)
        event.record(stream)
        wait: Callable[[], object] = event.synchronize
        return wait


class Torch(Framework):
    plain_roots = frozenset([_Tensor, dict, list, tuple])
    as_strided = staticmethod(torch.as_strided)

    def expose(self, tensors: list[Any], is_async: bool) -> list[Any]:
        _refuse_tracing()
        if not _HAS_EXCHANGE:
            return list(map(torch_legacy.export, tensors))
        if is_async:  # an alias outlasts `tensor.data = ...`
            return list(map(_Tensor.detach, tensors))
        return tensors

    def unnegated(self, tensors: list[Any]) -> list[Any]:
        if not any(map(_Tensor.is_neg, tensors)):
            return tensors
        return list(map(_Tensor.resolve_neg, tensors))

    def unconjugated(self, tensor: Any) -> Any:
        return tensor.resolve_conj() if tensor.is_conj() else tensor

    def expose_new(self, tensors: list[Any]) -> list[Any]:
        return tensors if _HAS_EXCHANGE else list(map(torch_legacy.export, tensors))

    def follow(self, views: _native.Views, tensors: list[Any]) -> None:
        if not _HAS_EXCHANGE:
            torch_legacy.follow(views, tensors)
        if _is_cuda_initialized():  # a copy with non_blocking may be filling pinned memory
            gpu = torch._C._cuda_getDevice()
            views.follow(gpu, torch._C._cuda_getCurrentRawStream(gpu), True)

    def has_current_stream(self) -> bool:
        return True

    def note_queued(self, tensors: list[Any]) -> None:
        """A storage that is resized frees its memory, whatever references there are. PyTorch then
        keeps pinned memory only for streams on which it has copied from that memory itself.
        """
        for tensor in tensors if _is_cuda_initialized() else ():
            if tensor.numel() > 0 and tensor.is_pinned() and tensor.untyped_storage().resizable():
                first_byte = torch_storages.as_tensor(
                    tensor.untyped_storage(), torch.uint8, (1,), (1,)
                )
                first_byte.cuda(non_blocking=True)

    def why_opaque(self, kind: type) -> str | None:
        dispatch = getattr(kind, "__torch_dispatch__", None)
        if dispatch is _Tensor.__torch_dispatch__:
            return None
        is_streamed = kind.__name__ == "StreamedWeight"
        remedy = "undo the streaming first" if is_streamed else "give a plain tensor"
        return f"it is a {kind.__name__}, whose values only PyTorch can reach: {remedy}"

    def why_unreadable(self, tensor: Any) -> str | None:
        if tensor.is_meta:
            return "it is on the meta device, and so has no values: load them first"
        if tensor.is_quantized:
            return "it is quantized: give its dequantize() or int_repr()"
        if tensor.is_nested:
            return "it is nested: give its unbind()"
        if tensor.layout != torch.strided:
            return f"its layout is {tensor.layout}: give its to_dense()"
        return None

    def assign(self, tensor: Any, stand_in: Any) -> None:
        tensor.detach().copy_(stand_in.detach())

    def note_written(self, tensors: list[Any]) -> None:
        if _HAS_EXCHANGE:
            torch.autograd.graph.increment_version(tensors)  # which skips inference tensors
        else:
            torch_legacy.increment_versions(tensors)

    def protect(self, tensors: list[Any], may_snapshot: bool) -> Protection:
        return torch_sources.protect(tensors, may_snapshot)

    def version(self, tensor: Any) -> int:
        return int(tensor._version)

    def needing_framework(self, tensors: list[Any], cast_to: str | None) -> Sequence[int]:
        is_odd_cast = cast_to is not None and cast_to.startswith(_UNCASTABLE)
        if is_odd_cast or type(tensors[0]) not in _PLAIN_TYPES or _has_tangents() or is_tracing():
            return range(len(tensors))
        return [i for i, t in enumerate(tensors) if not _is_castable(t)] if cast_to else ()

    def move_itself(
        self, tensor: Any, device: str, dtype: str | None, copy: bool, non_blocking: bool
    ) -> Any:
        if tensor.is_meta:
            return NotImplemented
        # PyTorch's non-blocking copy to the host could be read before it has arrived.
        options = {"non_blocking": True} if non_blocking and device != "cpu" else {}
        cast_to = tensor.dtype if dtype is None else _dtype(dtype)
        return tensor.to(device, cast_to, copy=copy, **options)

    def move_plain(self, tree: Any, device: Any, copy: bool, non_blocking: bool) -> Any:
        # These are `is_tracing` and `_has_tangents` without their calls, which take a tenth of a
        # small copy's time. Any dispatch mode counts, since it would not see the allocations.
        if (
            _count_dispatch_modes()
            or _is_jit_tracing()
            or _has_transforms()
            or _has_dispatch_key(_PRE_DISPATCH)
            or _forward_ad._current_level >= 0
            or type(device) not in _DEVICE_TYPES
        ):
            return None
        current, stream = _HOST, 0
        if _is_cuda_initialized():
            current = torch._C._cuda_getDevice()
            stream = torch._C._cuda_getCurrentRawStream(current)
        target = _plain_target(device, current)
        return target and _native.move_plain(tree, target, stream, copy, non_blocking)

    def is_float(self, tensor: Any) -> bool:
        return bool(tensor.is_floating_point()) and _is_castable(tensor)

    def needing_grad(self, tensors: list[Any]) -> Sequence[int]:
        if not (torch.is_grad_enabled() and any(map(_requires_grad, tensors))):
            return ()
        return [index for index, tensor in enumerate(tensors) if tensor.requires_grad]

    def link_grad(self, source: Any, result: Any) -> Any:
        return _Moved.apply(source, [result])  # type: ignore[no-untyped-call, unused-ignore]

    def prefetch_hooks(self, device: str) -> PrefetchHooks:
        return _GpuHooks(device) if device != "cpu" and self.can_hold(device) else _Hooks()

    def can_hold(self, device: str) -> bool:
        return device == "cpu" or _has_cuda()

    def current_gpu(self) -> int:
        return int(torch.cuda.current_device()) if torch.cuda.is_initialized() else 0

    def empty_cache(self) -> None:
        if torch.cuda.is_initialized() and not torch.cuda.is_current_stream_capturing():
            torch.cuda.empty_cache()

    def has_slabs(self, device: str) -> bool:
        return device != "cpu"

    def memory_for(self, kind: type) -> Memory:
        return Memory.OWN if kind is torch.nn.Parameter else super().memory_for(kind)

    def allocate_each(self, form: Form, count: int) -> list[Any]:
        _refuse_tracing()
        dtype, shape, device = _dtype(form.dtype), _shape(form), _device(form.device)
        if form.strides is None:
            first = torch.empty(shape, dtype=dtype, device=device)
        else:
            first = torch.empty_strided(shape, form.strides, dtype=dtype, device=device)
        return [first, *map(torch.empty_like, [first] * (count - 1))]

    def allocate_pooled(self, form: Form, count: int) -> list[Any]:
        _refuse_tracing()
        dtype, shape = _dtype(form.dtype), _shape(form)
        strides = form.strides or _row_major(shape)
        storages = torch_storages.CACHE.take(form.nbytes, count)
        return [torch_storages.as_tensor(storage, dtype, shape, strides) for storage in storages]

    def count_pooled_bytes(self) -> tuple[int, int]:
        return torch_storages.CACHE.count_bytes()

    def trim(self) -> None:
        torch_storages.CACHE.trim()

    def allocate(self, form: Form, count: int, is_pooled: bool) -> Slab:
        _refuse_tracing()
        dtype, shape, device = _dtype(form.dtype), _shape(form), _device(form.device)
        pitch = (form.pitch if count > 1 else form.nbytes) // dtype.itemsize
        slab = torch.empty(count * pitch, dtype=dtype, device=device)
        stack = slab.as_strided((count, *shape), (pitch, *(form.strides or _row_major(shape))))
        # Unlike plain views, the unsafe ones and `.data` have their own version counters.
        if count > 1 and shape and form.strides is None and form.pitch == form.nbytes:
            rows = slab.view(-1, *shape[1:])
            return Slab(stack, lambda: rows.unsafe_split_with_sizes([shape[0]] * count))
        return Slab(stack, lambda: [part.data for part in stack.unbind()])


_native.allow_borrowing(_Tensor)
FRAMEWORK = Torch()
