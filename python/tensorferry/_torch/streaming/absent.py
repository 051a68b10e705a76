"""The tensor that a parameter is while its values are not on the device."""

import contextlib
import inspect
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn

import torch  # type: ignore[import-not-found, unused-ignore]
from torch.utils import _pytree as pytree  # type: ignore[import-not-found, unused-ignore]

from ..._errors import InvalidError, UnsupportedError, about
from .blocks import Weight
from .gradients import FROZEN
from .uncompiled import uncompiled

if TYPE_CHECKING:
    from .store import WeightStore

_OWN_ATTRIBUTES = ("_source", "_is_param", "_was_switched_off")


class _Source(NamedTuple):
    store: "WeightStore"
    weight: Weight


def is_inside_forward() -> bool:
    """Whether the caller is a module's forward pass or a pipeline. Reading the stack is slow."""
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_code.co_name in ("forward", "_call_impl", "__call__"):
            owner = frame.f_locals.get("self")
            if isinstance(owner, torch.nn.Module) or hasattr(type(owner), "components"):
                return True
        frame = frame.f_back
    return False


def attributes_of(tensor: Any) -> dict[str, Any]:
    """The attributes that the user's code has set on the tensor."""
    if not isinstance(tensor, StreamedWeight):
        return dict(vars(tensor))
    return {name: value for name, value in vars(tensor).items() if name not in _OWN_ATTRIBUTES}


def forbid_memory_access(tensor: Any, message: str) -> None:
    """Native code that bypasses the operators would otherwise read through a null pointer."""
    if explain := getattr(torch._C, "_set_storage_data_ptr_access_error_msg", None):
        explain(tensor.untyped_storage()._cdata, message)
    else:  # an older PyTorch can only take the whole storage away
        torch._C._set_storage_access_error_msg(tensor, message)  # type: ignore[attr-defined, unused-ignore]


class StreamedWeight(torch.Tensor):  # type: ignore[misc, unused-ignore]
    """Has a weight's shape, dtype and device, and brings in its values for each operator."""

    _source: _Source
    _was_switched_off = False  # if `requires_grad` was, it may go on again, as in peft
    # PyTorch's modules leave their fast paths, which give other bits, if this is overridden.
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment, unused-ignore]

    @staticmethod
    def of(store: "WeightStore", weight: Weight, parameter: Any = None) -> Any:
        """Makes a stand-in for `parameter`, or without one for a detached tensor."""
        with torch.inference_mode(False):
            made: Any = torch.Tensor._make_wrapper_subclass(
                StreamedWeight,
                weight.like.shape,
                weight.like.stride(),
                dtype=weight.like.dtype,
                device=store.device,
                requires_grad=parameter is not None and parameter.requires_grad,
            )
        if parameter is not None:
            vars(made).update(attributes_of(parameter), _is_param=True)
        made._source = _Source(store, weight)
        message = f"{about(weight.name)} is streamed, so it has no memory: undo the streaming first"
        forbid_memory_access(made, message)
        return made

    @classmethod
    @uncompiled
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override, unused-ignore]
        if func is torch.ops.aten.detach.default:  # so that `state_dict` moves nothing
            store, weight = args[0]._source
            return store.new_alias(weight)
        if func is torch.ops.aten.set_.source_Tensor and args[0] is args[1]:
            return args[0]  # as when a parametrization is registered
        given = [x for x in pytree.tree_leaves((args, kwargs)) if isinstance(x, StreamedWeight)]
        if torch.Tag.inplace_view in func.tags:
            given[0]._refuse(f"{func.overloadpacket.__name__} cannot be used on it")
        with contextlib.ExitStack() as stack:
            for store in sorted({x._source.store for x in given}, key=id):
                stack.enter_context(store.in_use())
            if _skipped_view_tracking(func):
                stack.enter_context(torch.overrides.enable_reentrant_dispatch())
            return _run_with_values(func, args, kwargs or {}, given)

    # What PyTorch does without an operator

    @property
    def data(self) -> Any:  # type: ignore[override, unused-ignore]
        store, weight = self._source
        return store.memory_of(weight)

    @data.setter
    def data(self, tensor: Any) -> None:
        store, weight = self._source
        if not store.is_parameter(self):
            self._refuse("the data of a tensor that was detached from it cannot be replaced")
        with store.in_use():
            store.assign(weight, self, tensor.data if isinstance(tensor, type(self)) else tensor)

    def data_ptr(self) -> int:
        """A forward pass may hand the address to a kernel. A saver would keep it for too long."""
        if not is_inside_forward():
            self.storage()
        store, weight = self._source
        return store.address_of(weight)

    def storage(self) -> NoReturn:
        self._refuse("it has no memory to read or share")

    def tolist(self) -> Any:
        return self.data.tolist()

    def numpy(self, *, force: bool = False) -> Any:
        array = self._on_host().numpy(force=force)
        array.flags.writeable = False  # a write would be lost
        return array

    def __dlpack__(self, *_: Any, **__: Any) -> NoReturn:
        self.storage()

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Pickling must not fail, since `torch.save` has emptied its file by now."""
        return self._on_host().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Any:
        return self._on_host()

    def __repr__(self, *, tensor_contents: Any = None) -> str:
        return f"<streamed weight {self._source.weight.name!r} of shape {tuple(self.shape)}>"

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "requires_grad":
            if value and not self._was_switched_off:
                raise UnsupportedError(f"{about(self._source.weight.name)}: {FROZEN}")
            self._was_switched_off |= self.requires_grad
        super().__setattr__(name, value)

    def requires_grad_(self, requires_grad: bool = True) -> Any:
        self.requires_grad = requires_grad
        return self

    def _on_host(self) -> Any:
        store, weight = self._source
        tensor = store.read(weight)
        if isinstance(self, torch.nn.Parameter):
            tensor = torch.nn.Parameter(tensor, self.requires_grad)
        vars(tensor).update(attributes_of(self))
        return tensor

    def _refuse(self, reason: str) -> NoReturn:
        name = self._source.weight.name
        # An operator would swallow a TypeError.
        raise InvalidError(f"{about(name)} is streamed, so {reason}: undo the streaming first")


def _skipped_view_tracking(func: Any) -> bool:
    """Inference mode passes on composite operators whole, so the views inside are yet to be made.

    Only a tracked view counts its writes, and has the `requires_grad` that chooses kernels.
    """
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    return torch.is_inference_mode_enabled() and not has_kernel(func.name(), "ADInplaceOrView")


def written_by(func: Any, args: Any, kwargs: dict[str, Any]) -> list[Any]:
    formals = func._schema.arguments
    actuals = dict(zip((formal.name for formal in formals), args, strict=False)) | kwargs
    names = [formal.name for formal in formals if formal.alias_info and formal.alias_info.is_write]
    return list(pytree.tree_leaves([actuals.get(name) for name in names]))


def _run_with_values(func: Any, args: Any, kwargs: dict[str, Any], given: list[Any]) -> Any:
    written = set(map(id, written_by(func, args, kwargs)))
    values: dict[int, Any] = {}
    copies = []
    for streamed in given:
        store, weight = streamed._source
        copies.append(copy := store.bring_in(weight))
        copy.watch(streamed)  # views of it count their writes on its version
        copy.is_dirty |= id(streamed) in written
        if func.namespace != "aten":  # a custom operator may not declare its writes
            copy.watch_memory()
        values[id(streamed)] = copy.tensor.detach().requires_grad_(
            weight.lent_requires_grad(streamed)
        )
    args, kwargs = pytree.tree_map(lambda x: values.get(id(x), x), (args, kwargs))
    result = func(*args, **kwargs)
    originals = {id(values[id(streamed)]): streamed for streamed in given}
    result = pytree.tree_map(lambda x: originals.get(id(x), x), result)
    for store in {streamed._source.store for streamed in given}:
        for tensor in filter(torch.is_tensor, pytree.tree_leaves(result)):
            if (viewed := store.copy_under(tensor)) in copies:
                viewed.watch_memory()
    return result
