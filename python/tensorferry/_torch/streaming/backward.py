"""Gradients through a block whose weights are frozen.

Where autograd would keep a view of a weight, it keeps a description of that view. The backward pass
then brings the block in again.
"""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import torch  # type: ignore[import-not-found, unused-ignore]

from ..._errors import InvalidError, about
from .blocks import Weight
from .ring import BlockWeights
from .store import WeightStore
from .uncompiled import uncompiled


@dataclasses.dataclass(eq=False)
class _SavedView:
    weight: Weight
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int
    tensor: Any  # until the block ends, for a block that takes gradients itself
    group: Any = None  # the weight's when the block ended; a write gives it another


def _keep(tensor: Any) -> tuple[Any, int]:
    return tensor.detach(), tensor._version


def _check_kept(kept: tuple[Any, int]) -> Any:
    """Autograd leaves this check to any hooks."""
    tensor, version = kept
    if tensor._version != version:
        raise InvalidError(
            f"a tensor of shape {tuple(tensor.shape)} that the backward pass needs has been "
            "modified by an inplace operation"
        )
    return tensor


def _outer_hooks() -> tuple[Callable[[Any], Any], Callable[[Any], Any]]:
    """Only the innermost hooks run, so ours must call those of gradient checkpointing."""
    find = getattr(torch._C._autograd, "_top_saved_tensors_default_hooks", None)
    return (find and find(False)) or (_keep, _check_kept)


class SavedWeights:
    """What autograd saves of the weights during one run of a block."""

    def __init__(self, store: WeightStore, block: BlockWeights) -> None:
        self._store, self._block = store, block
        self._views: list[_SavedView] = []

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        pack_other, unpack_other = _outer_hooks()

        def pack(tensor: Any) -> tuple[_SavedView | None, Any]:
            view = self._describe(tensor)
            return view, None if view else pack_other(tensor)

        def unpack(packed: tuple[_SavedView | None, Any]) -> Any:
            view, other = packed
            return self._bring_back(view) if view else unpack_other(other)

        try:
            with torch.autograd.graph.saved_tensors_hooks(uncompiled(pack), uncompiled(unpack)):
                yield
        finally:
            for view in self._views:
                view.tensor = None

    def note_versions(self) -> None:
        """To be called once the block's own writes have been offloaded."""
        for view in self._views:
            view.group = view.weight.group

    def _describe(self, tensor: Any) -> _SavedView | None:
        copy = self._store.copy_under(tensor)
        if copy is None or tensor.dtype != copy.tensor.dtype or tensor.is_conj() or tensor.is_neg():
            return None
        offset = tensor.storage_offset() - copy.tensor.storage_offset()
        self._views.append(
            _SavedView(copy.weight, tensor.shape, tensor.stride(), offset, tensor.detach())
        )
        return self._views[-1]

    def _bring_back(self, view: _SavedView) -> Any:
        if view.tensor is not None:
            return view.tensor
        store, weight = self._store, view.weight
        with store.in_use():
            if store.ring is None:
                raise InvalidError("the streaming was undone before the backward pass")
            if weight in self._block.weights:
                copy = store.bring_in_block(self._block)[self._block.weights.index(weight)]
            else:
                copy = store.bring_in(weight)
            if weight.group is not view.group or copy.was_written():
                raise InvalidError(
                    f"{about(weight.name)} was written between the forward and backward passes"
                )
            store.ring.look_ahead()
            offset = copy.tensor.storage_offset() + view.offset
            return copy.tensor.detach().as_strided(view.shape, view.strides, offset)
