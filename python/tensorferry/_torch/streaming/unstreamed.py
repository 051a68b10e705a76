"""What PyTorch itself moves to the device: buffers, and parameters that are not offloaded."""

from collections.abc import Container
from typing import Any

import torch  # type: ignore[import-not-found, unused-ignore]

from ..storage import is_ordinary, strided_parts
from .blocks import aligned, entry


def _nbytes(tensor: Any) -> int:
    return sum(aligned(part.numel() * part.element_size()) for part in strided_parts(tensor))


def _moved(tensor: Any, device: Any) -> Any:
    if tensor.device == device or not isinstance(tensor, torch.nn.Parameter):
        return tensor.to(device)
    if tensor.requires_grad and is_ordinary(tensor) and not tensor.is_inference():
        # It is being trained, so an optimizer may hold it.
        gradient, tensor.grad = tensor.grad, None
        tensor.data = tensor.data.to(device)
        tensor.grad = None if gradient is None else gradient.to(device)
        return tensor
    return torch.nn.Parameter(tensor.detach().to(device), tensor.requires_grad)


class Unstreamed:
    def __init__(self, model: Any, streamable: Container[int]) -> None:
        """`streamable` has the ids of the parameters to leave out."""
        self._homes = [
            (table, name, torch.device("cpu") if tensor.is_meta else tensor.device)
            for module in model.modules()
            for table in (module._buffers, module._parameters)
            for name, tensor in table.items()
            if tensor is not None and id(tensor) not in streamable
        ]
        tensors = {id(table[name]): table[name] for table, name, _ in self._homes}
        self.nbytes = sum(map(_nbytes, tensors.values()))

    def move_to(self, device: Any) -> None:
        self._move([(table, name, device) for table, name, _ in self._homes])

    def move_home(self) -> None:
        self._move(self._homes)
        self._homes = []

    @staticmethod
    def _move(places: list[tuple[Any, str, Any]]) -> None:
        tensors = [entry(table, name) for table, name, _ in places]
        moved: dict[int, Any] = {}  # so that ties last
        for (table, name, device), tensor in zip(places, tensors, strict=True):
            if tensor is not None:
                if id(tensor) not in moved:
                    moved[id(tensor)] = _moved(tensor, device)
                table[name] = moved[id(tensor)]
