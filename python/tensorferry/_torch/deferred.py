"""A stand-in for a stored tensor, which records what is done to it and reads nothing.

A library renames, casts, fuses and ties these as it would real tensors on the host. What ends up in
its model is then a recipe for each weight. An operator that needs values gets the true ones.
"""

import dataclasses
from typing import Any, NamedTuple

import torch  # type: ignore[import-not-found, unused-ignore]
from torch.utils import _pytree as pytree  # type: ignore[import-not-found, unused-ignore]

from .float8 import decoded_if_scaled
from .recipes import Computed, Recipe, empty_like, evaluate, have_same_bits
from .streaming.absent import forbid_memory_access, written_by
from .streaming.parameters import exchange, tensor_like

_aten = torch.ops.aten
_SAME = {_aten.detach.default, _aten.alias.default}
_REARRANGING = {_aten._to_copy, _aten._unsafe_view, _aten.cat, _aten.clone, _aten.stack}
_HOST = torch.device("cpu")


@dataclasses.dataclass(eq=False)
class _Memory:
    """What a tensor and its views share. From the first write on, it has real values."""

    recipe: Recipe
    values: Any = None


class _State(NamedTuple):
    memory: _Memory
    views: tuple[Computed, ...]  # the steps from the memory's tensor to this one

    @property
    def recipe(self) -> Recipe:
        return self.views[-1] if self.views else self.memory.recipe

    def values(self, is_written: bool = False) -> Any:
        memory = self.memory
        tensor = evaluate(memory.recipe) if memory.values is None else memory.values
        if is_written:
            memory.values = tensor
        for view in self.views:
            tensor = view.operator(tensor, *view.args[1:], **view.kwargs)
            tensor = tensor if view.index is None else tensor[view.index]
        return tensor


class Deferred(torch.Tensor):  # type: ignore[misc, unused-ignore]
    _state: _State
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment, unused-ignore]

    def __new__(cls, data: Any, requires_grad: bool = True) -> Any:
        """accelerate replaces a parameter by calling the class of the old one."""
        return torch.nn.Parameter(data, requires_grad)

    @staticmethod
    def of(recipe: Recipe) -> Any:
        return Deferred._with(_State(_Memory(recipe), ()))

    @staticmethod
    def _with(state: _State) -> Any:
        like = state.recipe.like
        made: Any = torch.Tensor._make_wrapper_subclass(
            Deferred,
            like.shape,
            like.stride(),
            like.storage_offset(),
            dtype=like.dtype,
            device=_HOST,
        )
        made._state = state
        forbid_memory_access(made, "this weight has not been read yet, so it has no memory")
        return made

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override, unused-ignore]
        if func in _SAME:
            return Deferred._with(args[0]._state)
        kwargs = kwargs or {}
        if func is _aten.equal.default and _are_stored_alike(*args):
            return True
        if _can_record(func, args, kwargs):
            return _record(func, args, kwargs)
        if torch.Tag.inplace_view in func.tags:
            raise NotImplementedError(f"{func} cannot be used on a weight while it is loading")
        return _run(func, args, kwargs)

    def __getitem__(self, key: Any) -> Any:
        """transformers takes `[...]` of every tensor, and an operator costs several times more."""
        return self if key is Ellipsis else super().__getitem__(key)

    def settle(self) -> Recipe | None:
        """Turns this object into a plain tensor: on the meta device if it gives a recipe."""
        state = self._state
        if state.memory.values is not None:
            self._become(state.values())
            return None
        self._become(empty_like(state.recipe.like, "meta"))
        return state.recipe

    def read(self) -> None:
        """Turns this object into a plain tensor on the host."""
        self._become(self._state.values())

    def _become(self, tensor: Any) -> None:
        kind = torch.nn.Parameter if isinstance(self, torch.nn.Parameter) else torch.Tensor
        plain = tensor_like(self, kind, tensor, self.requires_grad)
        del plain._state
        vars(plain).pop("_is_param", None)
        exchange(self, plain)

    # What PyTorch does without an operator

    @property
    def data(self) -> Any:  # type: ignore[override, unused-ignore]
        return self.detach()

    @data.setter
    def data(self, tensor: Any) -> None:
        if not isinstance(tensor, Deferred):
            self._become(tensor.detach())
            return
        other = Deferred._with(tensor._state).requires_grad_(self.requires_grad)
        other.__dict__ = vars(self) | vars(other)
        exchange(self, other)

    def data_ptr(self) -> int:
        return int(self._state.values(is_written=True).data_ptr())

    def numpy(self, *, force: bool = False) -> Any:
        return self._state.values(is_written=True).numpy(force=force)

    def tolist(self) -> Any:
        return self._state.values().tolist()

    def __deepcopy__(self, memo: Any) -> Any:
        copy = self.detach().clone()
        if isinstance(self, torch.nn.Parameter):
            copy = torch.nn.Parameter(copy, self.requires_grad)
        copy.__dict__ = {k: v for k, v in vars(self).items() if k != "_state"} | vars(copy)
        return copy

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._state.values().__reduce_ex__(protocol)

    def __repr__(self, *, tensor_contents: Any = None) -> str:
        return f"<unread weight of shape {tuple(self.shape)}>"


def _are_stored_alike(*tensors: Any) -> bool:
    """transformers compares the weights that it is to tie, which may be too large to read whole."""
    if not all(isinstance(x, Deferred) and x._state.memory.values is None for x in tensors):
        return False
    return have_same_bits(*(x._state.recipe for x in tensors))


def _can_record(func: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    if func._schema.is_mutable or kwargs.get("device") not in (None, _HOST):
        return False
    if func.is_view:
        return True
    tensors = [x for x in pytree.tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
    return (
        (func.overloadpacket in _REARRANGING or torch.Tag.pointwise in func.tags)
        and all(isinstance(x, Deferred) and x._state.memory.values is None for x in tensors)
        and all(isinstance(result.type, torch.TensorType) for result in func._schema.returns)
        and not kwargs.get("pin_memory")
    )


def _record(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    kwargs = {name: value for name, value in kwargs.items() if name != "device"}
    recipes = pytree.tree_map_only(Deferred, lambda x: x._state.recipe, (args, kwargs))
    likes = pytree.tree_map_only(Deferred, lambda x: x._state.recipe.like, (args, kwargs))

    def wrap(like: Any, index: int | None = None) -> Any:
        recipe = Computed(like, func, recipes[0], recipes[1], index)
        if not func.is_view:
            return Deferred.of(decoded_if_scaled(recipe))
        memory, views = args[0]._state
        return Deferred._with(_State(memory, (*views, recipe)))

    result = func(*likes[0], **likes[1])
    if isinstance(result, torch.Tensor):
        return wrap(result)
    return type(result)(wrap(like, index) for index, like in enumerate(result))


def _run(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    written = set(map(id, written_by(func, args, kwargs)))
    given = {id(x): x for x in pytree.tree_leaves((args, kwargs)) if isinstance(x, Deferred)}
    values = {key: x._state.values(key in written) for key, x in given.items()}
    args, kwargs = pytree.tree_map(lambda x: values.get(id(x), x), (args, kwargs))
    originals = {id(values[key]): given[key] for key in written & given.keys()}
    return pytree.tree_map(lambda x: originals.get(id(x), x), func(*args, **kwargs))
