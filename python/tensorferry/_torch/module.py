"""Moving PyTorch modules in place."""

import itertools
from typing import Any

import torch  # type: ignore[import-not-found, unused-ignore]

from .. import _frameworks
from .._conversion import Conversion
from .._errors import InvalidError, UnsupportedError
from .._results import Destination
from .._values import read_float_dtype


def torch_device(device: str) -> str:
    to = Destination.choose(_frameworks.named("torch"), device)
    if to.framework is _frameworks.FERRY:
        raise UnsupportedError(
            f"this PyTorch cannot use {to.device}: install a build of it that has CUDA"
        )
    return to.device


class ModuleGroup:
    """Modules that move together. Only `install` changes them, so a failure changes nothing."""

    def __init__(self, modules: list[tuple[str, Any]], device: str, conversion: Conversion) -> None:
        if not conversion.is_only_a_cast:
            raise InvalidError(
                "a module takes a device and a dtype only: for a layout, scale or bias, give its "
                "state_dict()"
            )
        self._dtype = read_float_dtype(conversion.dtype, "a module")
        self._modules = [module for _, module in modules]
        self.device = torch_device(device)
        self.parameter_ids = {id(p) for module in self._modules for p in module.parameters()}
        self.tensors: dict[str, Any] = {}
        for prefix, module in modules:
            parameters = list(module.named_parameters(prefix))
            gradients = [(f"{name}.grad", p.grad) for name, p in parameters if p.grad is not None]
            self.tensors.update(
                itertools.chain(parameters, module.named_buffers(prefix), gradients)
            )

    def planning(self) -> Any:
        """The context in which to plan the move of `tensors`, whose results join no graph."""
        return torch.no_grad()

    def install(self, results: list[Any]) -> None:
        """`results` has the new value of each of `tensors`."""
        moved = dict(zip(map(id, self.tensors.values()), results, strict=True))

        def convert(tensor: Any) -> Any:
            if id(tensor) in moved:
                return moved[id(tensor)]
            is_cast = (
                self._dtype and tensor.is_floating_point()
            )  # a tensor that the module did not list
            return tensor.to(
                self.device, getattr(torch, str(self._dtype)) if is_cast else tensor.dtype
            )

        for module in self._modules:
            module._apply(convert)  # as Module.to does, so overrides such as an RNN's run
