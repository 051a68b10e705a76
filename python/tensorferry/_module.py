"""PyTorch's modules: moving one in place, and giving one on the meta device its tensors."""

import itertools
import warnings
from collections.abc import Callable
from typing import Any

import torch  # type: ignore[import-not-found, unused-ignore]

from . import _frameworks
from ._errors import InvalidError, UnsupportedError, about, abridge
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


def own_state(module: Any) -> dict[str, Any]:
    """The state dict's tensors, which must be the module's own if writing them is to change it."""
    own = _named_tensors(module).values()
    identities = set(map(id, own))
    state = {n: t for n, t in module.state_dict(keep_vars=True).items() if torch.is_tensor(t)}
    for name, tensor in state.items():
        if id(tensor) not in identities and not any(_is_part_of(tensor, whole) for whole in own):
            raise UnsupportedError(
                f"{about(name)} is made by the module's state_dict(), so it cannot be filled in "
                "place: use load_state_dict(tensorferry.load(...))"
            )
    return state


def _is_part_of(tensor: Any, whole: Any) -> bool:
    is_plain = type(tensor) is torch.Tensor and tensor.layout == whole.layout == torch.strided
    is_alias = torch._C._is_alias_of  # type: ignore[attr-defined, unused-ignore]
    return is_plain and not tensor.is_meta and bool(is_alias(tensor, whole))


class Materialiser:
    """Makes real tensors for a module's meta ones, and puts them in once they are filled."""

    def __init__(self, module: Any, device: str) -> None:
        self._module = module
        self._device = torch_device(device)
        self._real: dict[int, Any] = {}

    def real(self, tensor: Any) -> Any:
        if not tensor.is_meta:
            return tensor
        if id(tensor) not in self._real:
            real = torch.empty_like(tensor.detach(), device=self._device)
            if isinstance(tensor, torch.nn.Parameter):
                real = torch.Tensor._make_subclass(type(tensor), real, tensor.requires_grad)
            vars(real).update(vars(tensor))
            self._real[id(tensor)] = real
        return self._real[id(tensor)]

    def put_in(self, reported: list[str]) -> None:
        if not self._real:
            return
        places = [
            (part, name, self._real[id(tensor)])
            for part in self._module.modules()
            for name, tensor in (part._parameters | part._buffers).items()
            if id(tensor) in self._real
        ]
        for part, name, real in places:
            setattr(part, name, real)
        left = [name for name, tensor in _named_tensors(self._module).items() if tensor.is_meta]
        if left := [name for name in left if name not in reported]:
            message = f"no checkpoint holds {abridge(left)}, which stay on the meta device"
            warnings.warn(message, RuntimeWarning, stacklevel=3)
