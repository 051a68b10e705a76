"""What takes a weight's place, and what stops a gradient."""

from typing import Any, NoReturn

import torch  # type: ignore[import-not-found, unused-ignore]

from .._errors import InvalidError, UnsupportedError, about
from .blocks import Weight

_FROZEN = "streamed weights are frozen, so there are no gradients of them or through them"


class Absent(torch.Tensor):  # type: ignore[misc, unused-ignore]
    """It has the weight's shape, dtype and device, which models ask for at any time."""

    _name: str
    # PyTorch's modules leave their fast paths, which give other bits, on seeing one of these.
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment, unused-ignore]

    @staticmethod
    def of(weight: Weight, device: Any) -> Any:
        like, original = weight.like, weight.original
        absent: Any = torch.Tensor._make_wrapper_subclass(
            Absent,
            like.shape,
            like.stride(),
            dtype=like.dtype,
            device=device,
            requires_grad=original.requires_grad,
        )
        vars(absent).update(vars(original), _name=weight.name, _is_param=True)
        return absent

    def __repr__(self, *, tensor_contents: Any = None) -> str:
        return f"<streamed weight {self._name!r} of shape {tuple(self.shape)}>"

    def __reduce_ex__(self, protocol: Any) -> NoReturn:
        raise _without_values(self._name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "requires_grad" and value:
            raise UnsupportedError(f"{about(self._name)}: {_FROZEN}")
        super().__setattr__(name, value)

    def requires_grad_(self, requires_grad: bool = True) -> Any:
        self.requires_grad = requires_grad
        return self

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override, unused-ignore]
        given = [*args, *(kwargs or {}).values()]
        given += [item for group in given if isinstance(group, list | tuple) for item in group]
        raise _without_values(next(x._name for x in given if isinstance(x, Absent)))


def _without_values(name: str) -> InvalidError:
    return InvalidError(  # an operator would swallow a TypeError
        f"{about(name)} is streamed, and has values only while its block runs. To use it "
        "elsewhere, name it in resident=, or undo the streaming"
    )


def _refuse_gradient(gradient: Any) -> NoReturn:
    raise UnsupportedError(_FROZEN)


def present(weight: Weight, tensor: Any) -> Any:
    """A parameter like the weight's own, whose values are `tensor` and whose gradient is an error.

    It keeps `requires_grad`, by which PyTorch chooses kernels even under `no_grad`.
    """
    original = weight.original
    parameter = torch.Tensor._make_subclass(type(original), tensor, original.requires_grad)
    vars(parameter).update(vars(original))
    if parameter.requires_grad:
        parameter.register_hook(_refuse_gradient)  # type: ignore[no-untyped-call, unused-ignore]
    return parameter


class _Barrier(torch.autograd.Function):  # type: ignore[misc, unused-ignore]
    @staticmethod
    def forward(ctx: Any, tensor: Any, lure: Any) -> Any:
        return tensor.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Any) -> Any:
        raise UnsupportedError(_FROZEN)


def barred(tensor: Any) -> Any:
    """The same values, whose gradient is an error that says why."""
    lure = torch.empty(0, requires_grad=True)
    return _Barrier.apply(tensor, lure)  # type: ignore[no-untyped-call, unused-ignore]
