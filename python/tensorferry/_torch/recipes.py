"""Recipes, which say how a tensor is made from a checkpoint's, and reading them into memory.

Casts, slices, transposes, reshapes and concatenations only change where a stored value goes, so
they become the pairs of one transfer. PyTorch computes anything else, on the host.
"""

import contextlib
import dataclasses
import itertools
import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple, TypeAlias

import torch  # type: ignore[import-not-found, unused-ignore]
from torch.utils import _pytree as pytree  # type: ignore[import-not-found, unused-ignore]

from .. import _native, _views
from .._casts import Reading, open_views
from .._errors import Error, UnsupportedError, about
from .._values import Shape, read_dtype

_aten = torch.ops.aten
_COPIES = {_aten.clone.default, _aten._to_copy.default}
RESHAPES = {
    _aten.view.default,
    _aten._unsafe_view.default,
    _aten.squeeze.default,
    _aten.squeeze.dim,
    _aten.unsqueeze.default,
}
_SPLITS = {_aten.split.Tensor, _aten.split_with_sizes.default}
# The library's casts among these give PyTorch's bits.
_CASTABLE = {torch.float32, torch.float16, torch.bfloat16}


@dataclasses.dataclass(eq=False)
class Stored:
    like: Any  # on the meta device
    checkpoint: _native.Checkpoint  # for which an extract may stand in
    reading: Reading


@dataclasses.dataclass(eq=False, frozen=True)
class Computed:
    """The result of an operator whose tensor arguments are recipes."""

    like: Any
    operator: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    index: int | None = None  # among the results, if the operator gives a list

    def argument(self, position: int, default: Any = 0) -> Any:
        if position < len(self.args):
            return self.args[position]
        return self.kwargs.get(self.operator._schema.arguments[position].name, default)


Recipe: TypeAlias = Stored | Computed
_Keys: TypeAlias = tuple[tuple[Any, ...], ...]  # indexes, which apply one after another


def stored_recipes(
    checkpoint: _native.Checkpoint, readings: Mapping[str, Reading]
) -> dict[str, Stored]:
    names, recipes = list(readings), {}
    for indexes, stored, shape, strides, _ in open_views(checkpoint, readings, {}).kinds():
        likes = {}
        for name in map(names.__getitem__, indexes):
            reading = readings[name]
            if (form := (reading.dtype or stored, reading.is_decoded)) not in likes:
                likes[form] = _like(name, form[0], shape, None if reading.is_decoded else strides)
            recipes[name] = Stored(likes[form], checkpoint, reading)
    return {name: recipes[name] for name in names}


def _like(name: str, dtype: str, shape: Shape, strides: Shape | None) -> Any:
    if not hasattr(torch, dtype):
        raise UnsupportedError(f"{about(name)} is {dtype}, which PyTorch does not have")
    like = torch.empty(shape, dtype=getattr(torch, dtype), device="meta")
    return like if strides is None else like.as_strided(shape, strides)


def empty_like(like: Any, device: Any) -> Any:
    """For a meta tensor PyTorch's own function is written in Python, and takes 20 times as long."""
    if like.is_contiguous():
        return torch.empty_strided(like.shape, like.stride(), dtype=like.dtype, device=device)
    return torch.empty_like(like, device=device)


def stored_sizes(checkpoint: _native.Checkpoint, names: list[str]) -> dict[str, int]:
    sizes = dict.fromkeys(names, 0)
    for indexes, dtype, shape, _, _ in checkpoint.views(names).kinds():
        sizes |= dict.fromkeys(map(names.__getitem__, indexes), _native.count_bytes(dtype, shape))
    return sizes


def cast(recipe: Recipe, dtype: Any) -> Recipe:
    if recipe.like.dtype == dtype:
        return recipe
    return Computed(recipe.like.to(dtype), _aten._to_copy.default, (recipe,), {"dtype": dtype})


def sources_of(recipe: Recipe) -> Iterator[Stored]:
    if isinstance(recipe, Stored):
        yield recipe
        return
    for argument in (*recipe.args, *recipe.kwargs.values()):
        for item in argument if isinstance(argument, list | tuple) else [argument]:
            if isinstance(item, Stored | Computed):
                yield from sources_of(item)


def have_same_bits(a: Recipe, b: Recipe) -> bool:
    """Compares two tensors of one file in bounded memory. It is False for any other recipes."""
    if a.like.dtype != b.like.dtype or a.like.dtype not in _CASTABLE:
        return False
    dtype = str(read_dtype(a.like.dtype))
    a, b = (x.args[0] if isinstance(x, Computed) and x.operator in _COPIES else x for x in (a, b))
    if not (isinstance(a, Stored) and isinstance(b, Stored) and a.checkpoint is b.checkpoint):
        return False
    return a.checkpoint.views([a.reading.stored, b.reading.stored]).are_equal(dtype)


def evaluate(recipe: Recipe) -> Any:
    """The values, in a new tensor on the host."""
    with torch.inference_mode(False), torch.no_grad(), torch.autocast("cpu", enabled=False):
        if isinstance(recipe, Stored):
            tensor = empty_like(recipe.like, "cpu")
            Reads([(recipe, tensor)]).run()
            return tensor
        args, kwargs = pytree.tree_map_only(
            (Stored, Computed), evaluate, (recipe.args, recipe.kwargs)
        )
        result = recipe.operator(*args, **kwargs)
        return result if recipe.index is None else result[recipe.index]


def _key_of(recipe: Computed) -> tuple[Any, ...] | None:
    """The index that takes the recipe's result from its first argument, if there is one."""
    operator, argument = recipe.operator, recipe.argument
    item: Any
    if operator is _aten.slice.Tensor:
        axis, item = argument(1), slice(argument(2, None), argument(3, None), argument(4, 1))
    elif operator is _aten.select.int:
        axis, item = argument(1), argument(2)
    elif operator in _SPLITS and recipe.index is not None:
        axis, sizes = argument(2), argument(1)
        start = sizes * recipe.index if isinstance(sizes, int) else sum(sizes[: recipe.index])
        item = slice(start, start + recipe.like.shape[axis])
    else:
        return None
    return (*[slice(None)] * (axis % recipe.args[0].like.ndim), item)


def _parts_of(recipe: Computed, target: Any) -> list[tuple[Recipe, Any]] | None:
    """The recipe's arguments, each with the view of `target` that gets its values, or None."""
    operator, argument, first = recipe.operator, recipe.argument, recipe.args[0]
    if operator is _aten.t.default:
        return [(first, target.t())]
    if operator is _aten.transpose.int:
        return [(first, target.transpose(argument(1), argument(2)))]
    if operator is _aten.permute.default:
        return [(first, target.movedim(tuple(range(target.ndim)), tuple(argument(1))))]
    if operator in RESHAPES:
        with contextlib.suppress(RuntimeError):  # the target's strides may not allow it
            return [(first, target.view(first.like.shape))]
    if operator in (_aten.cat.default, _aten.stack.default):
        parts, axis = [part for part in first if part.like.numel() > 0], argument(1)
        if any(part.like.dtype != recipe.like.dtype for part in parts):
            return None
        if operator is _aten.stack.default:
            return list(zip(parts, target.unbind(axis), strict=True))
        sizes = [part.like.shape[axis] for part in parts]
        return list(zip(parts, target.split(sizes, axis), strict=True))
    return None


def _rounds_once(recipe: Computed, target: Any) -> bool:
    """Whether a cast from a copy's argument straight to `target` gives the same values."""
    before, after = recipe.args[0].like.dtype, recipe.like.dtype
    return bool(
        before == after or ({before, after} <= _CASTABLE and after in (target.dtype, torch.float32))
    )


class Piece(NamedTuple):
    """A view of a tensor, and what fills it: `source` after each of the `keys`."""

    source: Recipe
    keys: _Keys
    target: Any


def pieces_of(recipe: Recipe, target: Any, keys: _Keys = ()) -> Iterator[Piece]:
    if target.numel() == 0:
        return
    if isinstance(recipe, Stored):
        yield Piece(recipe, keys, target)
    elif recipe.operator in _COPIES and _rounds_once(recipe, target):
        yield from pieces_of(recipe.args[0], target, keys)
    elif (key := _key_of(recipe)) is not None:
        yield from pieces_of(recipe.args[0], target, (key, *keys))
    elif not keys and (parts := _parts_of(recipe, target)) is not None:
        for part, view in parts:
            yield from pieces_of(part, view)
    else:
        yield Piece(recipe, keys, target)


def pieces_by_row(recipe: Recipe, target: Any) -> Iterator[tuple[int | None, Piece]]:
    """Cuts the pieces at the rows of `target`, whose first axis is outermost in its memory.

    The row is None for a piece that lies in several, and cannot be cut.
    """
    pitch = target.stride(0)
    for piece in pieces_of(recipe, target):
        view = piece.target
        row, first = divmod(view.storage_offset() - target.storage_offset(), pitch)
        spans = [
            (size - 1) * stride for size, stride in zip(view.shape, view.stride(), strict=True)
        ]
        axis = next((i for i, span in enumerate(spans) if span and view.stride(i) == pitch), None)
        if first + sum(spans) < pitch:
            yield row, piece
        elif (
            axis is not None
            and first + sum(spans) - spans[axis] < pitch
            and isinstance(piece.source, Stored)
        ):
            for index, part in enumerate(view.unbind(axis)):
                keys = (*piece.keys, (*[slice(None)] * axis, index))
                yield row + index, Piece(piece.source, keys, part)
        else:
            yield None, piece


class Reads:
    """Fills tensors by their recipes, and any further `pieces`, any number of times.

    On a GPU, each time follows the work on the stream that was current when this was made.
    """

    def __init__(self, pairs: Iterable[tuple[Recipe, Any]], pieces: Iterable[Piece] = ()) -> None:
        self._stored: dict[_native.Checkpoint, list[tuple[Reading, _Keys, Any]]] = {}
        self._computed: list[tuple[Recipe, _Keys, _native.Views]] = []
        self._running: list[_native.Ticket] = []
        wholes = (pieces_of(recipe, target.detach()) for recipe, target in pairs)
        for source, keys, target in itertools.chain(*wholes, pieces):
            if isinstance(source, Stored):
                alike = self._stored.setdefault(source.checkpoint, [])
                alike.append((source.reading, keys, target))
            else:
                self._computed.append((source, keys, _views.read([target], None)))
        self._transfers = [self._plan(*item) for item in self._stored.items()]

    @staticmethod
    def _plan(
        checkpoint: _native.Checkpoint, pairs: list[tuple[Reading, _Keys, Any]]
    ) -> _native.Transfer:
        transfer = _native.Transfer()
        for is_decoded in (False, True):
            alike = [pair for pair in pairs if pair[0].is_decoded == is_decoded]
            names = [reading.stored for reading, _, _ in alike]
            sources = checkpoint.views(names, set(names if is_decoded else ()))
            for index, (_, keys, _) in enumerate(alike):
                for key in keys:
                    sources.narrow(index, key)
            if alike:
                transfer.add(_views.read([target for _, _, target in alike], names), sources)
        return transfer

    def start(self) -> None:
        """`finish` or `abandon` must follow, before the tensors' memory has another use."""
        try:
            for transfer in self._transfers:
                self._running.append(transfer.start())
            for recipe, keys, target in self._computed:  # one by one, to bound host memory
                values = evaluate(recipe)
                for key in keys:
                    values = values[key]
                transfer = _native.Transfer()
                transfer.add(target, _views.read([values], None))
                transfer.run()
        except BaseException:
            self.abandon()
            raise

    def finish(self) -> None:
        """Waits until the tensors are filled. Raises if a file has changed since it was opened."""
        if not self._running:
            return
        try:
            for work in self._running:
                work.wait(math.inf)
            for checkpoint in self._stored:
                checkpoint.check_unchanged()
        except BaseException:
            self.abandon()
            raise
        self._running = []

    def abandon(self) -> None:
        for work in self._running:
            work.cancel()
        for work in self._running:
            with contextlib.suppress(Error):
                work.wait(math.inf)
        self._running = []

    def run(self) -> None:
        self.start()
        self.finish()
