"""Making a clear error of every gradient that a streamed weight would need."""

import contextlib
from collections.abc import Iterator
from typing import Any, NoReturn

import torch  # type: ignore[import-not-found, unused-ignore]

from ..._errors import UnsupportedError
from .uncompiled import uncompiled

FROZEN = (
    "streamed weights are frozen, so there are no gradients of them, and none through them unless "
    "their requires_grad is False. To train an adapter, add it after streaming has begun, or pass "
    "train=True to stream_layers"
)


def _refuse(_: Any) -> NoReturn:
    raise UnsupportedError(FROZEN)


def freeze(parameter: Any) -> Any:
    """`requires_grad` stays as it is, since PyTorch chooses kernels by it even under `no_grad`."""
    if parameter.requires_grad:
        parameter.register_hook(_refuse)
    return parameter


class _Barrier(torch.autograd.Function):  # type: ignore[misc, unused-ignore]
    @staticmethod
    def forward(ctx: Any, tensor: Any, needs_grad: Any) -> Any:
        return tensor.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Any) -> Any:
        _refuse(gradient)


def without_graph(tensor: Any) -> Any:
    """The same values and `requires_grad`, with a gradient that raises."""
    if not tensor.requires_grad:
        return tensor
    needs_grad = torch.empty(0, requires_grad=True)
    return _Barrier.apply(tensor, needs_grad)  # type: ignore[no-untyped-call, unused-ignore]


@contextlib.contextmanager
def dropping_saved_tensors() -> Iterator[None]:
    """On exit, frees what autograd saved meanwhile.

    A graph that outlives its block, as that of a key-value cache does, would otherwise keep the
    block's weights on the device.
    """
    if not torch.is_grad_enabled():
        yield
        return
    saved: list[Any] = []

    def pack(tensor: Any) -> int:
        saved.append(tensor.detach())
        return len(saved) - 1

    def unpack(index: int) -> Any:
        return saved[index] if saved else _refuse(index)

    try:
        with torch.autograd.graph.saved_tensors_hooks(uncompiled(pack), unpack):
            yield
    finally:
        saved.clear()
