"""Recipes, which say how a tensor is made from a checkpoint's, and reading them into memory.

Casts, slices, transposes, reshapes and concatenations only change where a stored value goes, so
they become the pairs of one transfer. PyTorch computes anything else, on the host.
"""

import contextlib
import dataclasses
import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, TypeAlias

import torch  # type: ignore[import-not-found, unused-ignore]
from torch.utils import _pytree as pytree  # type: ignore[import-not-found, unused-ignore]

from .. import _native, _views
from .._casts import Reading, open_views
from .._errors import Error, UnsupportedError, about
from .._values import read_dtype

_aten = torch.ops.aten
_COPIES = {_aten.clone.default, _aten._to_copy.default}
_RESHAPES = {
    _aten.view.default,
    _aten._unsafe_view.default,
    _aten.squeeze.default,
    _aten.squeeze.dim,
    _aten.unsqueeze.default,
}
_SPLITS = {_aten.split.Tensor, _aten.split_with_sizes.default}
# The library's casts among these give PyTorch's bits.
_CASTABLE = {torch.float32, torch.float16, torch.bfloat16}


@dataclasses.dataclass(eq=False, frozen=True)
class Stored:
    like: Any  # on the meta device
    checkpoint: _native.Checkpoint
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
        for name in map(names.__getitem__, indexes):
            reading = readings[name]
            dtype = getattr(torch, reading.dtype or stored, None)
            if dtype is None:
                raise UnsupportedError(f"{about(name)} is {stored}, which PyTorch does not have")
            like = torch.empty(shape, dtype=dtype, device="meta")
            if strides is not None and not reading.is_decoded:
                like = like.as_strided(shape, strides)
            recipes[name] = Stored(like, checkpoint, reading)
    return {name: recipes[name] for name in names}


def cast(recipe: Recipe, dtype: Any) -> Recipe:
    if recipe.like.dtype == dtype:
        return recipe
    return Computed(recipe.like.to(dtype), _aten._to_copy.default, (recipe,), {"dtype": dtype})


def sources_of(recipe: Recipe) -> Iterator[Stored]:
    if isinstance(recipe, Stored):
        yield recipe
        return
    for argument in pytree.tree_leaves((recipe.args, recipe.kwargs)):
        if isinstance(argument, Stored | Computed):
            yield from sources_of(argument)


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
            tensor = torch.empty_like(recipe.like, device="cpu")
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
    if operator in _RESHAPES:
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


class Reads:
    """Fills tensors by their recipes, any number of times.

    On a GPU, each time follows the work on the stream that was current when this was made.
    """

    def __init__(self, pairs: Iterable[tuple[Recipe, Any]]) -> None:
        self._stored: dict[_native.Checkpoint, list[tuple[Reading, _Keys, Any]]] = {}
        self._computed: list[tuple[Recipe, _Keys, _native.Views]] = []
        self._running: list[_native.Ticket] = []
        for recipe, target in pairs:
            self._add(recipe, (), target.detach())
        self._transfers = [self._plan(*item) for item in self._stored.items()]

    def _add(self, recipe: Recipe, keys: _Keys, target: Any) -> None:
        if target.numel() == 0:
            return
        if isinstance(recipe, Stored):
            self._stored.setdefault(recipe.checkpoint, []).append((recipe.reading, keys, target))
        elif recipe.operator in _COPIES and _rounds_once(recipe, target):
            self._add(recipe.args[0], keys, target)
        elif (key := _key_of(recipe)) is not None:
            self._add(recipe.args[0], (key, *keys), target)
        elif not keys and (parts := _parts_of(recipe, target)) is not None:
            for part, view in parts:
                self._add(part, (), view)
        else:
            self._computed.append((recipe, keys, _views.read([target], None)))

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
