"""`quantize` and `unquantize`."""

import math
from typing import Any, NamedTuple, TypeAlias

from . import _frameworks, _native, _views
from ._errors import Error, InvalidError, UnsupportedError, blame
from ._guard import SourceGuard
from ._results import Destination, allocate_one
from ._ticket import Ticket
from ._tree import Tree
from ._values import read_device

# The values, the packed matrix, the residual and the new residual.
_Matrix: TypeAlias = tuple[_native.Views | None, ...]

_RANGE_RULES = {"auto": 0, "minmax": 2, "rms": 3}  # as in quantize.h
_RMS_MEAN_THRESHOLD = 1


class Coding(NamedTuple):
    bits: int
    range_rule: int
    block_size: int
    add: bool = False
    scale: float = 0.0


def read_coding(
    bits: int, block_size: int | None, zero_threshold: bool = True, range: str = "auto"
) -> Coding:
    if range not in _RANGE_RULES:
        raise InvalidError(f'range is {range!r}; it must be "auto", "rms" or "minmax"')
    if bits not in (1, 2, 4, 8, 16, 32, 64):
        raise InvalidError(f"bits is {bits!r}; it must be a power of two from 1 to 64")
    if block_size is not None and not 0 < block_size < 1 << 63:
        raise InvalidError(f"block_size is {block_size}; it must be positive, or None")
    splits_at_mean = bits == 1 and not zero_threshold and range != "minmax"
    rule = _RMS_MEAN_THRESHOLD if splits_at_mean else _RANGE_RULES[range]
    return Coding(bits, rule, block_size or 0)


class _Call:
    """The tensors of one call. Each of its other trees must have the same names as the values."""

    def __init__(self, values: Any, is_async: bool) -> None:
        self._values, self._is_async = values, is_async
        self._written: list[_views.Destinations] = []
        self._guarded: list[str] = []
        self._guard = SourceGuard(self._guarded.copy)
        self.tree = Tree(values)
        leaves = zip(self.tree.names(), self.tree.leaves, strict=True)
        self.tensors = {n: x for n, x in leaves if self.tree.is_leaf or _views.is_tensor(x)}

    def _beside_values(self, tree: Any, role: str) -> dict[str, Any]:
        if self.tree.is_leaf and _frameworks.of(tree) is not None:
            return {"": tree}
        _, tensors, names = _views.match(self._values, tree, ("values", role))
        return dict(zip(names, tensors, strict=True))

    def read(self, tree: Any, role: str) -> list[_native.Views]:
        tensors = self._beside_values(tree, role)
        return [self._read_source(tensors[name], name) for name in self.tensors]

    def _read_source(self, tensor: Any, name: str) -> _native.Views:
        views = _views.read([tensor], [name], self._is_async)
        ((*_, device),) = views.kinds()
        if not self._is_async or device != "cpu":  # a GPU reads it in the order of its stream
            return views
        self._guarded.append(name)
        snapshots = self._guard.protect([tensor], [len(self._guarded) - 1])
        return _views.read([snapshots[0]], [name], is_async=True) if snapshots else views

    def write(self, tree: Any, role: str) -> list[_native.Views]:
        tensors = self._beside_values(tree, role)
        _views.refuse_graphs(list(tensors.values()), list(tensors))
        made = [_views.Destinations([tensors[n]], [n], self._is_async) for n in self.tensors]
        if any(destination.follow_ups for destination in made):
            raise UnsupportedError(f"the {role} is a negated view: give its resolve_neg()")
        self._written += made
        return [destination.views for destination in made]

    def run(self, matrices: list[_Matrix], is_decoding: bool, how: Coding, result: Any) -> Any:
        for destination in self._written:
            destination.note_written()
        work = _native.code_matrices(tuple(matrices), is_decoding, how, self._is_async)
        what = "unquantizing" if is_decoding else "quantizing"
        return result if work is None else self._guard.ticket(work, what, result)


def _allocate_packed(
    tensor: Any, name: str, views: _native.Views, how: Coding, device: Any
) -> tuple[Any, _native.Views]:
    ((_, dtype, shape, _, own_device),) = views.kinds()
    try:
        shape = _native.packed_shape(dtype, shape, how.bits, how.block_size)
    except Error as error:
        raise blame(error, name) from None
    framework = _frameworks.of_tensor_type(type(tensor))
    to = Destination.choose(framework, own_device if device is None else read_device(device))
    return allocate_one(to, "uint8", shape, name)


def _quantize(
    x: Any, residual: Any, new_residual: Any, how: Coding, device: Any, out: Any, is_async: bool
) -> Any:
    if out is not None and device is not None:
        raise InvalidError("give out= or device=, not both")
    call = _Call(x, is_async)
    values = call.read(x, "values")
    absent = [None] * len(values)
    kept = residual if new_residual is None else new_residual
    after = absent if kept is None else call.write(kept, "residual")
    before = absent if residual is None else after
    if residual is not None and new_residual is not None:
        before = call.read(residual, "residual")
    if out is None:
        made = {
            name: _allocate_packed(tensor, name, views, how, device)
            for (name, tensor), views in zip(call.tensors.items(), values, strict=True)
        }
        leaves = zip(call.tree.names(), call.tree.leaves, strict=True)
        out = call.tree.rebuild([made[name][0] if name in made else leaf for name, leaf in leaves])
        packed = [views for _, views in made.values()]
    else:
        packed = call.write(out, "packed tree")
    return call.run(list(zip(values, packed, before, after, strict=True)), False, how, out)


def _unquantize(packed: Any, out: Any, how: Coding, add: bool, scale: float, is_async: bool) -> Any:
    if scale == 0 or not math.isfinite(scale):
        raise InvalidError(f"scale is {scale}; it must be finite, and not 0")
    call = _Call(out, is_async)
    pairs = zip(call.write(out, "output"), call.read(packed, "packed tree"), strict=True)
    matrices: list[_Matrix] = [(values, codes, None, None) for values, codes in pairs]
    return call.run(matrices, True, how._replace(add=add, scale=scale), out)


def quantize(
    x: Any,
    residual: Any = None,
    *,
    bits: int,
    zero_threshold: bool = True,
    range: str = "auto",
    block_size: int | None = None,
    device: Any = None,
    out: Any = None,
    new_residual: Any = None,
) -> Any:
    """Codes `x + residual`, and gives it packed: uint8 of shape (columns, column_bytes).

    A column is a run along the last axis, or `block_size` values of the flat tensor. What the codes
    miss replaces `residual`, or goes to `new_residual`. Both have the shape of `x`, and are float32
    unless it is float64. The result is on the device of `x`, on `device`, or in `out`. Trees of
    tensors are coded in one call.

    `range` is "minmax", CNTK's "rms", or "auto", which is "rms" at 1 bit and "minmax" at more.
    """
    how = read_coding(bits, block_size, zero_threshold, range)
    return _quantize(x, residual, new_residual, how, device, out, is_async=False)


def quantize_async(
    x: Any,
    residual: Any = None,
    *,
    bits: int,
    zero_threshold: bool = True,
    range: str = "auto",
    block_size: int | None = None,
    device: Any = None,
    out: Any = None,
    new_residual: Any = None,
) -> Ticket[Any]:
    """Starts `quantize` of contiguous tensors. On a GPU, later work on their stream follows it."""
    how = read_coding(bits, block_size, zero_threshold, range)
    ticket: Ticket[Any] = _quantize(x, residual, new_residual, how, device, out, is_async=True)
    return ticket


def unquantize(
    packed: Any,
    out: Any,
    *,
    bits: int,
    block_size: int | None = None,
    add: bool = False,
    scale: float = 1.0,
) -> Any:
    """Writes what `packed` stands for, times `scale`, to `out` or adds it there. Returns `out`."""
    return _unquantize(packed, out, read_coding(bits, block_size), add, scale, is_async=False)


def unquantize_async(
    packed: Any,
    out: Any,
    *,
    bits: int,
    block_size: int | None = None,
    add: bool = False,
    scale: float = 1.0,
) -> Ticket[Any]:
    """Starts `unquantize`, as `quantize_async` does."""
    how = read_coding(bits, block_size)
    ticket: Ticket[Any] = _unquantize(packed, out, how, add, scale, is_async=True)
    return ticket
