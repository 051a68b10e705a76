"""Moving a PyTorch module in place."""

import itertools
from collections.abc import Callable
from typing import Any

import torch  # type: ignore[import-not-found, unused-ignore]

from . import _frameworks
from ._errors import InvalidError, UnsupportedError
from ._frameworks.base import Memory
from ._move import Move, Request
from ._results import Destination
from ._values import read_float_dtype


def _named_tensors(module: Any) -> dict[str, Any]:
    return dict(itertools.chain(module.named_parameters(), module.named_buffers()))


def torch_device(device: str) -> str:
    to = Destination.choose(_frameworks.named("torch"), device)
    if to.framework is _frameworks.FERRY:
        raise UnsupportedError(f"this PyTorch cannot use {to.device}")
    return to.device


def plan_move(module: Any, request: Request, is_async: bool) -> tuple[Move, Callable[[], Any]]:
    """The module changes only at the end, so a failure leaves it whole."""
    if not request.conversion.is_only_a_cast or request.only or request.framework:
        raise InvalidError("a module takes a device and a dtype only")
    dtype = read_float_dtype(request.conversion.dtype, "a module")
    device = torch_device(request.device)
    tensors = _named_tensors(module)
    tensors |= {f"{n}.grad": p.grad for n, p in module.named_parameters() if p.grad is not None}
    with torch.no_grad():
        move = Move(tensors, request._replace(device=device, memory=Memory.OWN), is_async)

    def finish() -> Any:
        moved = dict(zip(map(id, tensors.values()), move.leaves, strict=True))

        def convert(tensor: Any) -> Any:
            if id(tensor) in moved:
                return moved[id(tensor)]
            is_cast = dtype is not None and tensor.is_floating_point()  # one that the module hid
            return tensor.to(device, getattr(torch, str(dtype)) if is_cast else tensor.dtype)

        module._apply(convert)  # as Module.to does, so overrides such as an RNN's run
        return module

    return move, finish
