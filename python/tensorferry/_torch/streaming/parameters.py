"""Changing what a parameter is without changing which object it is.

Optimizers, other modules and the user's own lists hold parameters too, and must never find an
empty or outdated tensor there.
"""

import contextlib
import functools
import weakref
from typing import Any

import torch  # type: ignore[import-not-found, unused-ignore]

from .absent import attributes_of
from .blocks import Weight, entry
from .gradients import freeze

_taken: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()  # by any stream


def is_taken(parameter: Any) -> bool:
    return id(parameter) in _taken


def exchange(a: Any, b: Any) -> None:
    """Makes each object the tensor that the other was.

    `torch.utils.swap_tensors` would refuse a tensor that has a view or a weak reference.
    """
    torch.clear_autocast_cache()  # its references would stop the swap
    a.__class__, b.__class__ = type(b), type(a)
    try:
        torch._C._swap_tensor_impl(a, b)  # type: ignore[attr-defined, unused-ignore]
    except RuntimeError:
        a.__class__, b.__class__ = type(b), type(a)
        raise
    a.__dict__, b.__dict__ = b.__dict__, a.__dict__


def hollow_out(tensor: Any, replacement: Any) -> Any:
    """Turns `tensor` into `replacement`. Gives what `tensor` was, with its memory freed."""
    exchange(tensor, replacement)
    with torch.inference_mode(replacement.is_inference()):
        replacement.data = torch.empty(0, dtype=replacement.dtype, device=replacement.device)
    return replacement


def tensor_like(like: Any, kind: type, memory: Any, requires_grad: bool) -> Any:
    """A tensor of class `kind` that shares `memory`, with the attributes of `like`."""
    with torch.inference_mode() if memory.is_inference() else contextlib.nullcontext():
        made = torch.Tensor._make_subclass(kind, memory, requires_grad)
    made.__dict__ = attributes_of(like)
    return made


@functools.cache
def counting_writes(kind: type) -> type:
    """A subclass on which a write through `.data` raises the version, as other writes do."""
    data = property(torch.Tensor.detach, torch.Tensor.data.__set__)  # type: ignore[attr-defined, unused-ignore]
    return type(kind.__name__, (kind,), {"data": data})


class Original:
    """A parameter of the streamed module, and what it was before."""

    def __init__(self, weight: Weight, parameter: Any, replacement: Any) -> None:
        self.weight, self.parameter = weight, parameter
        self.kind: type = type(parameter)
        self._hollow = hollow_out(parameter, replacement)  # it has the gradient and the hooks
        self._places = [(module._parameters, name) for module, name, _ in weight.places]
        self._take_places_of(self._hollow)
        _taken[id(parameter)] = parameter

    def make_resident(self, tensor: Any) -> None:
        resident = tensor_like(self.parameter, self.kind, tensor, self.parameter.requires_grad)
        exchange(self.parameter, freeze(resident))
        self._take_places_of(resident)

    def restore(self, tensor: Any) -> None:
        if self._hollow.is_meta != tensor.is_meta:  # `data` cannot go to or from that device
            self._hollow = tensor_like(self._hollow, self.kind, tensor, False)
        with torch.inference_mode(self._hollow.is_inference()):
            self._hollow.data = tensor
            self._hollow.requires_grad = self.parameter.requires_grad
        self._hollow.__dict__ = attributes_of(self.parameter)
        exchange(self.parameter, self._hollow)
        self._take_places_of(self._hollow)
        del _taken[id(self.parameter)]

    def _take_places_of(self, former: Any) -> None:
        """A TorchScript module holds the native tensor, which an exchange gives to `former`."""
        for table, name in self._places:
            if entry(table, name) is former:
                table[name] = self.parameter
