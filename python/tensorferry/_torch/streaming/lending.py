"""Giving a block plain parameters for one run, and taking them back."""

import weakref
from typing import Any, NamedTuple

import torch  # type: ignore[import-not-found, unused-ignore]

from ..._tree import Tree
from .blocks import entry
from .gradients import freeze, without_graph
from .parameters import counting_writes, tensor_like
from .store import DeviceCopy, WeightStore


class _Lent(NamedTuple):
    copy: DeviceCopy
    original: Any
    parameter: Any
    places: list[tuple[Any, str]]

    def is_recurrent(self) -> bool:
        """Such a layer keeps a list of its weights, and has cuDNN move them, unchanged."""
        return isinstance(self.places[0][0], torch.nn.RNNBase)


def _is_held_by_graph(parameter: Any) -> bool:
    """Whether the only other owner is autograd's accumulator, which never reads the values."""
    parameter._fix_weakref()  # it was reached through a weak reference
    is_tracked = torch.is_grad_enabled() and parameter.requires_grad
    return bool(is_tracked and parameter._use_count() == 2)


class Loan:
    """The parameters of one run of a block. They are new each time, so a kept one is noticed."""

    def __init__(self, store: WeightStore, keeps_graph: bool) -> None:
        self._store, self._keeps_graph = store, keeps_graph
        self._lent: list[_Lent] = []
        self._clones: dict[DeviceCopy, Any] = {}

    def lend(self, copies: list[DeviceCopy]) -> None:
        """Skips the places that hold something else: an outer block's loan, or a user's tensor."""
        for copy in copies:
            weight = copy.weight
            for original in weight.parameters():
                if places := weight.places_holding(original):
                    kind = counting_writes(self._store.originals[id(original)].kind)
                    requires_grad = weight.lent_requires_grad(original)
                    parameter = tensor_like(original, kind, copy.tensor, requires_grad)
                    if torch.is_grad_enabled():
                        freeze(parameter)
                    self._lent.append(_Lent(copy, original, parameter, places))
                    for module, name in places:
                        module._parameters[name] = parameter

    def detach_output(self, output: Any) -> Any:
        """Frees a block's output from the buffer where that is easy to see, and from its graph."""
        if type(output) is torch.Tensor:
            return self._detach(output)
        tree = Tree(output)
        leaves = [self._detach(leaf) if torch.is_tensor(leaf) else leaf for leaf in tree.leaves]
        is_same = all(new is old for new, old in zip(leaves, tree.leaves, strict=True))
        return output if is_same else tree.rebuild(leaves)

    def _detach(self, tensor: Any) -> Any:
        base = tensor if tensor._base is None else tensor._base
        for copy, _, parameter, _ in self._lent:
            is_view = base is parameter and tensor.dtype == parameter.dtype
            if is_view and copy.buffer is not None and copy.is_same_as(parameter):
                # The same view of a clone, since later kernels are chosen by strides and alignment.
                with torch.inference_mode(False):
                    if copy not in self._clones:
                        self._clones[copy] = copy.tensor.clone()
                    whole = self._clones[copy].detach().requires_grad_(parameter.requires_grad)
                tensor = whole.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
                break
        return tensor if self._keeps_graph else without_graph(tensor)

    def take_back(self) -> None:
        for _, original, parameter, places in self._lent:
            for module, name in places:
                if entry(module._parameters, name) is parameter:
                    module._parameters[name] = original
        parameter = None
        torch.clear_autocast_cache()  # or it would come to hold the whole model
        while self._lent:
            weight, is_recurrent = self._lent[-1].copy.weight, self._lent[-1].is_recurrent()
            kept = self._pass_on_changes(self._lent.pop())()
            if kept is not None and (is_recurrent or _is_held_by_graph(kept)):
                self._store.turn_into_alias(weight, kept)
        for copy, clone in self._clones.items():
            self._store.move_out(copy, clone)

    def _pass_on_changes(self, lent: _Lent) -> "weakref.ref[Any]":
        """Copies the block's changes to the original. Gives a weak reference to the parameter."""
        copy, original, parameter, _ = lent
        vars(original).update(vars(parameter))
        if not copy.is_same_as(parameter) and not lent.is_recurrent():
            self._store.assign(copy.weight, original, parameter)
        return weakref.ref(parameter)
