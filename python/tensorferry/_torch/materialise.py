"""Giving a module real tensors in place of those on the meta device."""

from collections import Counter
from collections.abc import Iterable
from typing import Any

import torch  # type: ignore[import-not-found, unused-ignore]

from .storage import form_of, is_ordinary


def _meta_storage(tensor: Any) -> Any:
    return tensor.untyped_storage() if tensor.is_meta and is_ordinary(tensor) else None


class Materialiser:
    """Makes real tensors for a module's meta ones. Ties and shared storages are kept."""

    def __init__(self, parts: Iterable[Any], device: str) -> None:
        self._device = device
        self._places: dict[Any, list[tuple[Any, str]]] = {}  # tensors are hashed by identity
        for part in parts:
            for name, tensor in (*part._parameters.items(), *part._buffers.items()):
                if tensor is not None and tensor.is_meta:
                    self._places.setdefault(tensor, []).append((part, name))
        self._users = Counter(map(_meta_storage, self._places))
        self._storages: dict[Any, Any] = {}
        self._real: dict[Any, Any] = {}

    def real(self, tensor: Any, spare: Any = None) -> Any:
        """The tensor that is to replace a meta tensor. Any other tensor is returned itself.

        `spare` is a tensor that nothing else uses. It is taken if its dtype, shape and strides fit.
        """
        if not tensor.is_meta:
            return tensor
        if tensor not in self._real:
            real = self._allocate(tensor, spare)
            if isinstance(tensor, torch.nn.Parameter):
                real = torch.Tensor._make_subclass(type(tensor), real, tensor.requires_grad)
            vars(real).update(vars(tensor))
            self._real[tensor] = real
        return self._real[tensor]

    def _allocate(self, tensor: Any, spare: Any) -> Any:
        storage = _meta_storage(tensor)
        if storage is not None and self._users[storage] > 1:
            if storage not in self._storages:
                self._storages[storage] = torch.UntypedStorage(storage.size(), device=self._device)
            empty = torch.empty(0, dtype=tensor.dtype, device=self._device)
            place = (tensor.storage_offset(), tensor.shape, tensor.stride())
            return empty.set_(self._storages[storage], *place)
        is_untied = len(self._places.get(tensor, ())) <= 1
        if spare is not None and is_untied and form_of(spare) == form_of(tensor):
            return spare.detach()
        return torch.empty_like(tensor.detach(), device=self._device)

    def put_in(self, tensor: Any) -> None:
        """Replaces `tensor` by its real one, everywhere in the module."""
        for part, name in self._places.get(tensor, ()):
            if part._parameters.get(name, part._buffers.get(name)) is tensor:
                setattr(part, name, self.real(tensor))
