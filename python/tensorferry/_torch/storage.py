"""Where PyTorch's tensors lie in their storage, and what writing overlapping ones would give."""

import functools
from collections.abc import Iterator
from typing import Any

import torch  # type: ignore[import-not-found, unused-ignore]

from .._errors import InvalidError, about
from .._ties import Span, conflict

_COPY_OVERRIDES = {"__torch_dispatch__", "__torch_function__", "copy_", "module_load"}
_SPARSE_PARTS = {
    torch.sparse_coo: ("_indices", "_values"),
    torch.sparse_csr: ("crow_indices", "col_indices", "values"),
    torch.sparse_bsr: ("crow_indices", "col_indices", "values"),
    torch.sparse_csc: ("ccol_indices", "row_indices", "values"),
    torch.sparse_bsc: ("ccol_indices", "row_indices", "values"),
}


@functools.lru_cache(maxsize=256)
def _copies_as_usual(kind: type) -> bool:
    added = set(kind.__mro__) - set(torch.nn.Parameter.__mro__)
    return not any(_COPY_OVERRIDES & vars(base).keys() for base in added)


def is_ordinary(tensor: Any) -> bool:
    """Whether the tensor's values are simply what its storage holds at its strides."""
    kind: type = type(tensor)
    return (
        _copies_as_usual(kind)
        and tensor.layout == torch.strided
        and (tensor.is_cpu or tensor.is_cuda or tensor.is_meta)
        and not (tensor.is_quantized or tensor.is_nested)
    )


def wrapped_tensors(tensor: Any) -> Iterator[Any]:
    """The innermost tensors of a wrapper, such as a DTensor or a quantized weight; or itself."""
    if not hasattr(tensor, "__tensor_flatten__"):
        yield tensor
        return
    for attribute in tensor.__tensor_flatten__()[0]:
        if isinstance(inner := getattr(tensor, attribute), torch.Tensor):
            yield from wrapped_tensors(inner)


def strided_parts(tensor: Any) -> Iterator[Any]:
    """The tensors that hold this one's values: itself, unless it is sparse or wraps others."""
    for inner in wrapped_tensors(tensor):
        if names := _SPARSE_PARTS.get(inner.layout):
            yield from (getattr(inner.detach(), name)() for name in names)
        else:
            yield inner


def form_of(tensor: Any) -> tuple[Any, ...]:
    return tensor.dtype, tensor.shape, tensor.stride()


def has_loadable_shape(values: Any, target: Any) -> bool:
    """`load_state_dict` needs equal shapes, but lets a scalar take a tensor of shape [1]."""
    return bool(values.shape == target.shape or (values.shape, target.shape) == ((1,), ()))


def span_of(name: str, tensor: Any) -> Span:
    reach, is_dense = 1, True
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        is_dense &= size == 1 or stride == reach
        reach += (size - 1) * stride
    begin = tensor.storage_offset() * tensor.itemsize
    return Span(begin, begin + reach * tensor.itemsize, is_dense, name)


def find_overlaps(tensors: dict[str, Any]) -> list[list[Span]]:
    """Groups of two or more ordinary tensors, each of which reaches into another's span."""
    by_storage: dict[Any, list[str]] = {}
    for name, tensor in tensors.items():
        if tensor.numel() > 0:
            by_storage.setdefault(tensor.untyped_storage(), []).append(name)
    groups: list[list[Span]] = []
    for names in filter(lambda names: len(names) > 1, by_storage.values()):
        end = 0
        for span in sorted(span_of(name, tensors[name]) for name in names):
            if span.begin >= end:
                groups.append([])
            groups[-1].append(span)
            end = max(end, span.end)
    return [spans for spans in groups if len(spans) > 1]


def _bits(tensor: Any) -> Any:
    return tensor.unsqueeze(-1).view(torch.uint8)


def _as_loaded(values: Any, target: Any) -> Any:
    plain = values.detach().to("cpu", target.dtype).reshape(target.shape)
    return (plain.conj() if target.is_conj() else plain).resolve_conj()


def check_agreement(targets: dict[str, Any], values: dict[str, Any]) -> None:
    """The targets overlap. Raises if writing the values of one would change those of another.

    The writes are tried in scratch memory on the host, so the targets do not change.
    """
    for name, target in targets.items():
        if not has_loadable_shape(values[name], target):
            shapes = f"{list(values[name].shape)}, but its destination has {list(target.shape)}"
            raise InvalidError(f"{about(name)} has the shape {shapes}")
    spans = {name: span_of(name, target) for name, target in targets.items()}
    begin = min(span.begin for span in spans.values()) // 16 * 16  # keeps every dtype aligned
    size = max(span.end for span in spans.values()) - begin
    scratch = torch.empty(size, dtype=torch.uint8, device="cpu").untyped_storage()

    def stand_in(name: str) -> Any:
        target = targets[name]
        offset = (spans[name].begin - begin) // target.itemsize
        empty = torch.empty(0, dtype=target.dtype, device="cpu")
        return _bits(empty.set_(scratch, offset, target.shape, target.stride()))

    def write(name: str) -> None:
        stand_in(name).copy_(_bits(_as_loaded(values[name], targets[name])))

    def is_intact(name: str) -> bool:
        return bool(torch.equal(stand_in(name), _bits(_as_loaded(values[name], targets[name]))))

    for name in targets:
        write(name)
    for spoilt in filter(lambda name: not is_intact(name), targets):
        write(spoilt)
        for other in targets:
            write(other)
            if not is_intact(spoilt):
                raise conflict(spoilt, other)
