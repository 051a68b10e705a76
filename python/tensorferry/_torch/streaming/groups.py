"""Where the values of streamed weights wait, and planning the transfers that bring them in."""

import itertools
from collections import defaultdict
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch  # type: ignore[import-not-found, unused-ignore]

from ... import _native, _views
from ..recipes import Piece, Reads, pieces_by_row, pieces_of
from .blocks import Weight


def flat(tensor: Any) -> Any:
    """A tensor with no gaps, in the order of its memory."""
    return tensor.as_strided((tensor.numel(),), (1,))


def lay_out(weights: list[Weight], memory: Any) -> dict[Weight, Any]:
    """Each tensor has a storage of its own, so its users can be counted, and it is saved alone."""
    tensors, storage, offset = {}, memory.untyped_storage(), memory.storage_offset()
    for weight in weights:
        like = weight.like
        tensor = torch.empty(0, dtype=like.dtype, device=memory.device)
        part = storage[offset : offset + like.nbytes] if like.nbytes else tensor.untyped_storage()
        tensors[weight] = tensor.set_(part, 0, like.shape, like.stride())
        offset += weight.room
    return tensors


def _rows_of(weight: Weight, tensor: Any) -> list[tuple[int | None, Any]]:
    """The memory of each expert with its number, or the whole with None."""
    if not weight.experts:
        return [(None, flat(tensor))]
    return list(enumerate(flat(tensor).view(weight.experts, -1)))


class OffloadedGroup:
    """Weights that were offloaded together. It becomes the `group` of each."""

    def __init__(self, tensors: dict[Weight, Any], compress: bool, device: Any) -> None:
        rows = [
            (w, expert, x) for w, tensor in tensors.items() for expert, x in _rows_of(w, tensor)
        ]
        rows.sort(key=lambda row: -1 if row[1] is None else row[1])  # so an expert is one stretch
        views = _views.read([x for _, _, x in rows], [weight.name for weight, _, _ in rows])
        is_all_on_host = device.type == "cpu" and all(x.is_cpu for x in tensors.values())
        self.stash = _native.offload(views, compress, "cpu" if is_all_on_host else None, False)[0]
        self.indexes = {(weight, expert): index for index, (weight, expert, _) in enumerate(rows)}
        for weight in tensors:
            weight.group = self


class CheckpointGroup:
    """Weights that are read by their recipes. It becomes the `group` of each."""

    def __init__(self, weights: list[Weight]) -> None:
        for weight in weights:
            weight.group = self


class _Restore(NamedTuple):
    stash: _native.Stash
    destinations: tuple[tuple[_native.Views, list[int]]]


class Upload(NamedTuple):
    restores: list[_Restore]
    reads: Reads


class Destinations:
    """Tensors that are to get the values of weights, or of some of their experts."""

    def __init__(self, tensors: dict[Weight, Any]) -> None:
        self._tensors = tensors
        # Both are by expert, with None for what every upload includes.
        self._packed: dict[int | None, list[tuple[OffloadedGroup, int, Any]]] = defaultdict(list)
        self._pieces: dict[int | None, list[Piece]] = defaultdict(list)
        for weight, tensor in tensors.items():
            group = weight.group
            if isinstance(group, OffloadedGroup):
                for expert, row in _rows_of(weight, tensor):
                    self._packed[expert].append((group, group.indexes[weight, expert], row))
            elif weight.recipe and weight.experts:
                for expert, piece in pieces_by_row(weight.recipe, tensor.detach()):
                    self._pieces[expert].append(piece)
            elif weight.recipe:
                self._pieces[None] += pieces_of(weight.recipe, tensor.detach())

    def zero_experts(self) -> None:
        for weight, tensor in self._tensors.items():
            if weight.experts:
                tensor.zero_()

    def plan(self, experts: Iterable[int] | None = None) -> Upload:
        """By default for all the experts."""
        keys = [*self._packed | self._pieces] if experts is None else [None, *experts]
        packed: dict[OffloadedGroup, dict[int, Any]] = defaultdict(dict)
        for key in keys:
            for group, index, tensor in self._packed.get(key, ()):
                packed[group][index] = tensor
        restores = [
            _Restore(group.stash, ((_views.read([tensors[i] for i in run], None), run),))
            for group, tensors in packed.items()
            for run in _consecutive(sorted(tensors))
        ]
        return Upload(restores, Reads((), (p for key in keys for p in self._pieces.get(key, ()))))


def _consecutive(indexes: list[int]) -> list[list[int]]:
    runs = itertools.groupby(enumerate(indexes), lambda item: item[1] - item[0])
    return [[index for _, index in run] for _, run in runs]


def restore(tensors: dict[Weight, Any], options: tuple[int, int, int] = (0, 0, 0)) -> None:
    """Fills each weight's tensor, and waits. `options` are a stream, a workspace and its size."""
    restores, reads = Destinations(tensors).plan()
    for stash, destinations in restores:
        stash.restore(destinations, False, options)
    reads.run()
