"""Taking a module's weights away, lending them back block by block, and undoing that."""

import functools
import threading
import weakref
from collections.abc import Callable, Iterable
from typing import Any, NoReturn, Self

import torch  # type: ignore[import-not-found, unused-ignore]

from .. import _native
from .._copy import copy
from .._errors import InvalidError, UnsupportedError, abridge
from .._module import torch_device
from .._tree import Tree
from .._values import read_device, read_size
from .absent import Absent, present
from .blocks import ALIGNMENT, Block, Plan, Weight, divide, find_weights, natural_blocks, room_of
from .ring import Bundle, Cargo, Ring, flat, lay_out

_streamed: weakref.WeakSet[Any] = weakref.WeakSet()  # modules with tensors, at any depth


def _place(weight: Weight, tensor: Any) -> None:
    for module, name, _ in weight.places:
        module._parameters[name] = tensor


def _map_tensors(tree: Any, change: Callable[[Any], Any]) -> Any:
    whole = Tree(tree)
    leaves = [change(leaf) if torch.is_tensor(leaf) else leaf for leaf in whole.leaves]
    is_same = all(new is old for new, old in zip(leaves, whole.leaves, strict=True))
    return tree if is_same else whole.rebuild(leaves)


def _tensors_of(module: Any) -> list[Any]:
    return [*module.parameters(), *module.buffers()]


class LayerStream:
    """A module whose weights are streamed. It stays so until `undo`, or the end of a `with`."""

    __module__ = "tensorferry.torch"

    def __init__(self, model: Any, device: Any) -> None:
        self.resident_bytes = 0
        """Of weights that stay on the device."""
        self.streamed_bytes = 0
        """Of the others, packed in host memory."""
        self.device_bytes = 0
        """All that it holds on the device: resident weights, the module's buffers, and its own."""
        self._model, self._device = model, device
        self._lock = threading.RLock()
        self._ring: Ring | None = None
        self._bundles: list[Bundle] = []
        self._resident: dict[Weight, Any] = {}
        self._absent: dict[Weight, Any] = {}
        self._running: list[tuple[Cargo, dict[Weight, Any]]] = []
        self._buffer_homes: list[tuple[Any, str, Any]] = []
        self._wrapped: list[tuple[Any, str, Any]] = []
        self._modules = [module for module in model.modules() if _tensors_of(module)]

    def __reduce__(self) -> NoReturn:
        raise UnsupportedError("a streamed module cannot be copied or pickled: undo the streaming")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.undo()

    def undo(self) -> None:
        """Gives the module its own parameters back, on the devices that they came from."""
        with self._lock, torch.inference_mode(False):
            if self._running:
                raise InvalidError("streaming cannot be undone from inside a block")
            if self._ring is not None:
                self._ring.close()
                self._ring = None
            while self._bundles:  # one by one, so that it can be tried again if memory runs out
                self._bring_home(self._bundles[-1])
                del self._bundles.pop().stash  # its cargo is in a cycle, and so may linger
            for weight in list(self._resident):
                tensor = weight.new_at_home(weight.like)
                with torch.inference_mode(tensor.is_inference()):
                    tensor.copy_(self._resident[weight])
                self._settle(weight, tensor)
                del self._resident[weight]
            self._move_buffers(self._buffer_homes)
            for module, name, method in reversed(self._wrapped):
                vars(module).pop(name, None)
                if method is not None:
                    vars(module)[name] = method
            for module in self._modules:
                _streamed.discard(module)
                if isinstance(module, torch.nn.RNNBase):  # its list of weights holds the arena
                    names = module._flat_weights_names
                    module._flat_weights = [getattr(module, name, None) for name in names]
            self._wrapped, self._buffer_homes, self._modules = [], [], []
            self.resident_bytes = self.streamed_bytes = self.device_bytes = 0

    # Taking the weights, and giving them back

    def _stow(self, weights: list[Weight], compress: bool) -> Bundle:
        bundle = Bundle(weights, compress, self._device)
        self._bundles.append(bundle)
        for weight in weights:
            self._take_away(weight)
        return bundle

    def _take_away(self, weight: Weight) -> None:
        self._absent[weight] = Absent.of(weight, self._device)
        _place(weight, self._absent[weight])
        for _, _, parameter in weight.places:
            parameter.data = weight.new_at_home(weight.like.new_empty(0))

    def _settle(self, weight: Weight, tensor: Any) -> None:
        self._absent.pop(weight, None)
        for module, name, parameter in weight.places:
            parameter.data = tensor
            module._parameters[name] = parameter

    def _bring_home(self, bundle: Bundle) -> None:
        tensors = {w: w.new_at_home(w.like) for w in bundle.weights}
        bundle.stash.restore(bundle.lots(tensors), False)
        for weight, tensor in tensors.items():
            self._settle(weight, tensor)

    @staticmethod
    def _move_buffers(places: list[tuple[Any, str, Any]]) -> None:
        originals = [module._buffers.get(name) for module, name, _ in places]
        moved: dict[int, Any] = {}
        for (module, name, device), buffer in zip(places, originals, strict=True):
            if buffer is not None:
                if id(buffer) not in moved:
                    moved[id(buffer)] = buffer.to(device)
                module._buffers[name] = moved[id(buffer)]

    def _begin(
        self, weights: list[Weight], blocks: list[Block], plan: Plan, compress: bool
    ) -> None:
        _streamed.update(self._modules)
        groups: dict[tuple[int, ...], list[Weight]] = {}
        users: dict[Weight, list[int]] = {weight: [] for weight in weights}
        for index, block in enumerate(blocks):
            for weight in block.weights - plan.resident:
                users[weight].append(index)
        for weight in weights:
            groups.setdefault(tuple(users[weight]), []).append(weight)
        staying = groups.pop((), [])
        bundles = {indexes: self._stow(group, compress) for indexes, group in groups.items()}
        self.streamed_bytes = sum(bundle.stash.nbytes() for bundle in bundles.values())
        for weight in staying:  # by way of the host, since its old memory may be on the device
            self._resident[weight] = weight.values().cpu()
            self._take_away(weight)
        if any(weight.home == self._device for weight in weights) and self._device.type == "cuda":
            _native.trim_scratch(str(self._device))
            torch.cuda.empty_cache()

        self.resident_bytes = room_of(staying)
        sizes = [self.resident_bytes, plan.workspace_bytes, *[plan.buffer_bytes] * plan.buffers]
        arena = torch.empty(sum(sizes), dtype=torch.uint8, device=self._device)
        memory, workspace, *buffers = arena.split(sizes)
        tensors = lay_out(staying, memory)
        copy([flat(tensors[w]) for w in staying], [flat(self._resident[w]) for w in staying])
        self._resident = tensors
        for weight, tensor in tensors.items():
            _place(weight, present(weight, tensor))

        self._buffer_homes = [
            (module, name, buffer.device)
            for module in self._model.modules()
            for name, buffer in module._buffers.items()
            if buffer is not None
        ]
        self._move_buffers([(module, name, self._device) for module, name, _ in self._buffer_homes])
        self.device_bytes = len(arena) + _buffer_bytes(self._model)
        self._ring = Ring(buffers, workspace)

        cargoes = []
        for index, block in enumerate(blocks):
            if own := [bundle for indexes, bundle in bundles.items() if index in indexes]:
                cargoes.append(Cargo(own))
                run = functools.partial(self._run_block, cargoes[-1])
                self._wrap(block.module, "forward", run)
                if block.module._forward_pre_hooks or block.module._forward_hooks:
                    self._wrap(block.module, "_call_impl", run)  # weight_norm's reads weights
        for cargo, successor in zip(cargoes, cargoes[1:] + cargoes[:1], strict=True):
            cargo.successor = successor
        for module in self._modules:
            self._wrap(module, "_apply", functools.partial(self._apply, module))

    # Running

    def _wrap(self, module: Any, name: str, around: Callable[..., Any]) -> None:
        """Unlike a hook, this sees direct calls of `forward`, and every exception."""
        method = getattr(module, name)
        self._wrapped.append((module, name, vars(module).get(name)))
        vars(module)[name] = functools.update_wrapper(functools.partial(around, method), method)

    def _apply(
        self, module: Any, _: Any, change: Callable[[Any], Any], recurse: bool = True
    ) -> Any:
        """In place of the module's, which is behind `to` and its like, and would stop halfway."""
        for dtype, device, rank in {(x.dtype, x.device, x.ndim) for x in _tensors_of(module)}:
            sample = torch.empty((2,) * rank, dtype=dtype, device=device)
            if change(sample) is not sample:
                raise UnsupportedError(
                    "a streamed module cannot be moved or cast: undo the streaming"
                )
        return module

    def _run_block(
        self, cargo: Cargo, forward: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        with self._lock:
            ring = self._ring
            if ring is None:  # someone kept the wrapper
                return forward(*args, **kwargs)
            # A block that is part of a running one has been brought in with it.
            cargo = next((c for c, _ in self._running if {*cargo.bundles} <= {*c.bundles}), cargo)
            buffer = ring.take(cargo)
            try:
                self._running.append((cargo, buffer.parameters[cargo]))
                ring.look_ahead()
                for weight, parameter in buffer.parameters[cargo].items():
                    if parameter.requires_grad and not self._absent[weight].requires_grad:
                        parameter.requires_grad = False
                    _place(weight, parameter)
                output = _map_tensors(forward(*args, **kwargs), buffer.keep)
            finally:
                for weight in self._running.pop()[1]:
                    outer = (lent[weight] for _, lent in reversed(self._running) if weight in lent)
                    _place(weight, next(outer, self._absent[weight]))
                ring.give_back(buffer)
                torch.clear_autocast_cache()  # or it would come to hold the whole model
            ring.look_ahead()
            return output


def _buffer_bytes(model: Any) -> int:
    return sum(-(-int(buffer.nbytes) // ALIGNMENT) * ALIGNMENT for buffer in model.buffers())


def _pinned_down(model: Any, weights: dict[int, Weight], resident: Iterable[str]) -> set[Weight]:
    named = list(model.named_parameters(remove_duplicate=False))
    found = {
        key: {weights[id(p)] for name, p in named if f"{name}.".startswith(f"{key}.")}
        for key in ([resident] if isinstance(resident, str) else resident)
    }
    if unknown := [key for key, chosen in found.items() if not chosen]:
        raise InvalidError(f"resident= has {abridge(unknown)}, which names no parameters")
    return set().union(*found.values())


def stream_layers(
    model: Any,
    budget: int | str,
    device: Any = "cuda",
    *,
    compress: bool = True,
    blocks: Iterable[Any] | None = None,
    resident: Iterable[str] = (),
) -> LayerStream:
    """Makes a module run on `device` in `budget` bytes, such as "2GB", for inference.

    What fits stays there. Each other block waits in pinned memory, and is brought in while the one
    before it runs. The blocks are the members of the outermost lists of layers and the other
    modules that have weights, or `blocks`. `resident` names parameters or modules that must stay.
    """
    place = torch.device(torch_device(read_device(device)))
    if not _streamed.isdisjoint(model.modules()):
        raise UnsupportedError("the module, or a part of it, is streamed already")
    weights = find_weights(model)
    modules = list(dict.fromkeys(natural_blocks(model) if blocks is None else blocks))
    if not set(model.modules()).issuperset(modules):
        raise InvalidError("blocks= has a module that is no part of the model")
    parts = [Block(m, frozenset(weights[id(p)] for p in m.parameters())) for m in modules]
    fixed = set(weights.values()).difference(*(part.weights for part in parts))
    fixed |= _pinned_down(model, weights, resident)
    size = read_size(budget, "the budget")
    plan = divide(parts, fixed, _buffer_bytes(model), size, is_gpu=place.type == "cuda")

    stream = LayerStream(model, place)
    try:
        with torch.inference_mode(False):
            stream._begin(list(dict.fromkeys(weights.values())), parts, plan, compress)
    except BaseException:
        stream.undo()
        raise
    return stream
