"""How each of PyTorch's tensors is protected while an asynchronous call reads it."""

from collections import Counter
from typing import Any

import torch  # type: ignore[import-not-found, unused-ignore]

from .base import Protection, has_room_for_snapshots


def protect(tensors: list[Any], may_snapshot: bool) -> Protection:
    """A snapshot on a GPU is cheap, and in stream order. On the host it costs as much as the
    transfer, so there it is taken only where the version counter cannot tell of a write.
    """
    if not may_snapshot:
        return Protection({}, [at for at, t in enumerate(tensors) if not t.is_inference()], False)
    is_tracked = _find_tracked(tensors)
    by_device: dict[Any, list[int]] = {}
    for at, tensor in enumerate(tensors):
        # A copy may still be filling pinned memory, so a snapshot of that would be too early.
        if tensor.is_cuda or not (is_tracked[at] or _is_pinned(tensor)):
            by_device.setdefault(tensor.device, []).append(at)
    snapshots: dict[int, Any] = {}
    must_wait = False
    for device, positions in by_device.items():
        if clones := _clone([tensors[at] for at in positions], device):
            snapshots.update(zip(positions, clones, strict=True))
        else:
            must_wait |= not all(is_tracked[at] for at in positions)
    watched = [at for at in range(len(tensors)) if is_tracked[at] and at not in snapshots]
    return Protection(snapshots, watched, must_wait)


def _find_tracked(tensors: list[Any]) -> list[bool]:
    """For each tensor, whether a change of its version means that a source was written.

    Views share a counter, so that holds only if the sources cover their storage.
    """
    storages = [tensor.untyped_storage() for tensor in tensors]
    covered: Counter[int] = Counter()
    for tensor, storage in zip(tensors, storages, strict=True):
        covered[id(storage)] += tensor.nbytes
    return [
        not tensor.is_inference() and covered[id(storage)] >= storage.nbytes()
        for tensor, storage in zip(tensors, storages, strict=True)
    ]


def _is_pinned(tensor: Any) -> bool:
    return bool(torch.cuda.is_initialized() and tensor.is_pinned())


def _clone(tensors: list[Any], device: Any) -> list[Any]:
    """Gives an empty list if there is no room for the clones."""
    free_bytes = None if device.type == "cpu" else lambda: torch.cuda.mem_get_info(device)[0]
    if not has_room_for_snapshots(sum(tensor.nbytes for tensor in tensors), free_bytes):
        return []
    try:
        return [tensor.detach().clone() for tensor in tensors]
    except torch.cuda.OutOfMemoryError:
        return []
