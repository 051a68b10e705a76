"""What takes a streamed weight's place, and what stops a gradient."""

from typing import Any

import torch  # type: ignore[import-not-found, unused-ignore]

from .._errors import InvalidError, UnsupportedError, about

_FROZEN = "streamed weights are frozen, so there are no gradients of them or through them"


class Absent(torch.Tensor):  # type: ignore[misc, unused-ignore]
    """It has the weight's shape, dtype and device, which models ask for at any time."""

    _name: str

    @staticmethod
    def of(name: str, like: Any, device: Any) -> Any:
        absent: Any = torch.Tensor._make_wrapper_subclass(
            Absent, like.shape, like.stride(), dtype=like.dtype, device=device
        )
        absent._name, absent._is_param = name, True
        return absent

    def __repr__(self, *, tensor_contents: Any = None) -> str:
        return f"<streamed weight {self._name!r} of shape {tuple(self.shape)}>"

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        sets_flag = func in (torch.Tensor.requires_grad_, torch.Tensor.requires_grad.__set__)  # type: ignore[attr-defined, unused-ignore]
        if sets_flag and (args[1] if len(args) > 1 else kwargs.get("requires_grad", True)):
            raise UnsupportedError(f"{about(args[0]._name)}: {_FROZEN}")
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override, unused-ignore]
        given = [*args, *(kwargs or {}).values()]
        given += [item for group in given if isinstance(group, list | tuple) for item in group]
        name = next(tensor._name for tensor in given if isinstance(tensor, Absent))
        raise InvalidError(  # an operator would swallow a TypeError
            f"{about(name)} is streamed, and has values only while its block runs. To use it "
            "elsewhere, name it in resident=, or undo the streaming"
        )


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
