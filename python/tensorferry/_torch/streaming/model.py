"""Starting to stream a module, running its blocks, and undoing that."""

import functools
import weakref
from collections.abc import Callable, Container, Iterable
from typing import Any, Self

import torch  # type: ignore[import-not-found, unused-ignore]

from ... import _native
from ..._copy import copy
from ..._errors import InvalidError, UnsupportedError, abridge
from ..._source import Source
from ..._values import read_device, read_size
from ..module import torch_device
from ..recipes import Reads
from .absent import StreamedWeight, is_inside_forward
from .blocks import Block, Plan, Weight, divide, find_weights, make_blocks, natural_blocks, room_of
from .checkpoint import Origin, match, read_into
from .experts import choice_of
from .groups import CheckpointGroup, flat, lay_out
from .parameters import Original, is_taken, tensor_like
from .ring import BlockWeights, Ring, Run
from .running import run_block
from .store import WeightStore
from .tiers import HostTier, read_host_budget
from .unstreamed import Unstreamed

_streamed: weakref.WeakSet[Any] = weakref.WeakSet()  # modules with tensors, at any depth


def _tensors_of(module: Any) -> list[Any]:
    return [*module.parameters(), *module.buffers()]


def _flatten_recurrent(module: Any) -> None:
    """cuDNN wants a recurrent layer's weights in one piece again after they have moved."""
    if isinstance(module, torch.nn.RNNBase):
        parameters = list(module.parameters())
        if not any(isinstance(parameter, StreamedWeight) for parameter in parameters):
            with torch.inference_mode(any(parameter.is_inference() for parameter in parameters)):
                module._init_flat_weights()


def _save_pretrained(module: Any, save: Any, *args: Any, **kwargs: Any) -> Any:
    """The library would replace a folder's config before it failed to write a streamed weight."""
    is_adapter = type(module).__module__.startswith("peft.")
    if not (is_adapter or getattr(module, "_hf_peft_config_loaded", False)):
        state = kwargs.get("state_dict") or module.state_dict()
        if any(isinstance(tensor, StreamedWeight) for tensor in state.values()):
            raise UnsupportedError("a streamed model cannot be saved: undo the streaming first")
    return save(*args, **kwargs)


class LayerStream:
    """A module whose weights are streamed. It stays so until `undo`, or the end of a `with`."""

    __module__ = "tensorferry.torch"

    def __init__(self, model: Any, device: Any, unstreamed: Unstreamed, compress: bool) -> None:
        self.resident_bytes = 0
        """Of weights that stay on the device."""
        self.streamed_bytes = 0
        """Of weights that wait in host memory, as they are packed there."""
        self.checkpoint_bytes = 0
        """Of weights that are read from the checkpoint at each use."""
        self.device_bytes = 0
        """All that it holds on the device: resident weights, the module's buffers, and its own."""
        self._device, self._unstreamed = device, unstreamed
        self._store = WeightStore(device, compress)
        self._wrapped: list[tuple[Any, str, Any]] = []
        self._modules = [module for module in model.modules() if _tensors_of(module)]

    __reduce__ = WeightStore.__reduce__

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.undo()

    def undo(self) -> None:
        """Gives the module its own parameters back, on the devices that they came from."""
        with self._store.lock, torch.inference_mode(False):
            if self._store.depth > 0:
                raise InvalidError("streaming cannot be undone from inside a block")
            self._store.close()
            self._unstreamed.move_home()
            for module, name, method in reversed(self._wrapped):
                vars(module).pop(name, None)
                if method is not None:
                    vars(module)[name] = method
            for module in self._modules:
                _streamed.discard(module)
                _flatten_recurrent(module)
            self._wrapped, self._modules = [], []
            self.resident_bytes = self.streamed_bytes = self.device_bytes = 0
            self.checkpoint_bytes = 0

    # Starting

    def _attach(self, owner: Any, name: str) -> None:
        """Makes the stream an attribute of `owner`, until it is undone."""
        self._wrapped.append((owner, name, None))
        vars(owner)[name] = self

    def _begin(
        self, weights: list[Weight], blocks: list[Block], plan: Plan, tier: HostTier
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
        by_use = sorted(groups, key=lambda indexes: blocks[indexes[0]].priority(), reverse=True)
        was_on_device = any(weight.home == self._device for weight in weights)
        is_read = any(weight.recipe for group in groups.values() for weight in group)
        # A GPU packs faster than the host, and the budget has room for a buffer until `_allocate`.
        place = "cpu" if was_on_device else self._device
        self.streamed_bytes, self.checkpoint_bytes = tier.fill(
            self._store,
            [groups[indexes] for indexes in by_use],
            torch.empty(plan.buffer_bytes * is_read, dtype=torch.uint8, device=place),
        )
        self._allocate(staying, plan, was_on_device or is_read)

        needs: dict[int, list[Weight]] = {index: [] for index in range(len(blocks))}
        for indexes, group in groups.items():
            for index in indexes:
                needs[index] += group
        streamed = [
            (blocks[i].module, BlockWeights(own, blocks[i].is_experts))
            for i, own in needs.items()
            if own
        ]
        for (module, own), (_, after) in zip(streamed, streamed[1:] + streamed[:1], strict=True):
            own.successors[False], after.successors[True] = Run(after, False), Run(own, True)
            run = functools.partial(run_block, self._store, own)
            choose = functools.partial(choice_of, module) if own.is_fused else None
            self._wrap(module, "forward", functools.partial(run, choose))
            if module._forward_pre_hooks or module._forward_hooks:  # weight_norm's reads weights
                self._wrap(module, "_call_impl", functools.partial(run, None))
        for module in self._modules:
            _flatten_recurrent(module)
            self._wrap(module, "_apply", functools.partial(self._apply, module))
            if hasattr(type(module), "save_pretrained"):
                self._wrap(module, "save_pretrained", functools.partial(_save_pretrained, module))

    def _allocate(self, staying: list[Weight], plan: Plan, has_freed_memory: bool) -> None:
        """Makes the one allocation of the stream, and moves the resident weights into it."""
        originals = self._store.originals
        # This frees the device's memory first.
        on_host = {weight: weight.values().cpu() for weight in staying if not weight.recipe}
        for weight in staying:
            tensor = on_host.get(weight, weight.like)
            for parameter in weight.parameters():
                moved = tensor_like(parameter, type(parameter), tensor, parameter.requires_grad)
                originals[id(parameter)] = Original(weight, parameter, moved)
        if has_freed_memory and self._device.type == "cuda":
            _native.trim_scratch(str(self._device))
            torch.cuda.empty_cache()

        self.resident_bytes = room_of(staying)
        sizes = [self.resident_bytes, plan.workspace_bytes, *[plan.buffer_bytes] * plan.buffers]
        arena = torch.empty(sum(sizes), dtype=torch.uint8, device=self._device)
        memory, workspace, *buffers = arena.split(sizes)
        tensors = lay_out(staying, memory)
        copy([flat(tensors[weight]) for weight in on_host], list(map(flat, on_host.values())))
        Reads((weight.recipe, tensors[weight]) for weight in staying if weight.recipe).run()
        for weight, tensor in tensors.items():
            weight.keep_values()
            weight.recipe = None
            with torch.inference_mode(weight.is_inference):  # as it was, for the same kernels
                same = torch.empty(0, dtype=tensor.dtype, device=self._device).set_(tensor)
            for parameter in weight.parameters():
                originals[id(parameter)].make_resident(same)
        self._unstreamed.move_to(self._device)
        self.device_bytes = len(arena) + self._unstreamed.nbytes
        self._store.ring = Ring(buffers, workspace)

    # Running

    def _wrap(self, module: Any, name: str, around: Callable[..., Any]) -> None:
        """Unlike a hook, a wrapper sees direct calls of `forward`, and every exception."""
        method = getattr(module, name)
        self._wrapped.append((module, name, vars(module).get(name)))
        vars(module)[name] = functools.update_wrapper(functools.partial(around, method), method)

    def _apply(self, module: Any, apply: Any, change: Any, recurse: bool = True) -> Any:
        """Replaces `Module._apply`, through which `to` and its like would exceed the budget.

        A model or a pipeline may still cast a part of itself as it runs, as SDXL does its VAE.
        """
        for dtype, device, rank in {(x.dtype, x.device, x.ndim) for x in _tensors_of(module)}:
            sample = torch.empty((2,) * rank, dtype=dtype, device=device)
            if change(sample) is sample:
                continue
            if is_inside_forward():
                return apply(change) if recurse else apply(change, recurse)
            raise UnsupportedError("a streamed module cannot be moved or cast: undo the streaming")
        return module


def _named_resident(model: Any, weights: dict[int, Weight], resident: Iterable[str]) -> set[Weight]:
    named = list(model.named_parameters(remove_duplicate=False))
    found = {
        key: {id(p) for name, p in named if f"{name}.".startswith(f"{key}.")}
        for key in ([resident] if isinstance(resident, str) else resident)
    }
    if unknown := [key for key, chosen in found.items() if not chosen]:
        raise InvalidError(f"resident= has {abridge(unknown)}, which names no parameters")
    return {weights[key] for chosen in found.values() for key in chosen if key in weights}


def start_stream(
    model: Any,
    budget: int,
    device: Any,
    *,
    blocks: Iterable[Any],
    origin: Origin,
    host_budget: int | None,
    compress: bool = True,
    resident: Iterable[str] = (),
    trained: Container[Any] = (),
    preferred: Container[Any] = (),
) -> LayerStream:
    """The blocks in `preferred` get their share of both budgets before the others."""
    if not _streamed.isdisjoint(model.modules()) or any(map(is_taken, model.parameters())):
        raise UnsupportedError("the module, or a part of it, is streamed already")
    weights = find_weights(model, origin.recipes, trained)
    modules = list(dict.fromkeys(blocks))
    if not set(model.modules()).issuperset(modules):
        raise InvalidError("blocks= has a module that is no part of the model")
    parts = make_blocks(model, modules, weights, preferred)
    unstreamed = Unstreamed(model, weights)
    fixed = set(weights.values()).difference(*(part.weights for part in parts))
    fixed |= _named_resident(model, weights, resident)
    distinct = list(dict.fromkeys(weights.values()))
    unstored = {weight for weight in distinct if not weight.recipe}  # such as a new head
    if origin.recipes and host_budget is not None and room_of(unstored) > host_budget:
        fixed |= unstored
    plan = divide(parts, fixed, unstreamed.nbytes, budget, is_gpu=device.type == "cuda")
    tier = HostTier(host_budget, origin, [w for w in distinct if w not in plan.resident])
    for weight in distinct:
        weight.home = origin.home or weight.home

    stream = LayerStream(model, device, unstreamed, compress)
    try:
        with torch.inference_mode(False):
            read_into({x: r for x, r in origin.recipes.items() if id(x) not in weights}, "cpu")
            stream._begin(distinct, parts, plan, tier)
    except BaseException:
        for weight in distinct:
            if weight.recipe:  # they may be unreadable, or too large for the host
                weight.home = torch.device("meta")
        stream.undo()
        raise
    for weight in distinct:
        if not isinstance(weight.group, CheckpointGroup):
            weight.recipe = None  # so that a file closes once no weight is in it
    return stream


def stream_layers(
    model: Any,
    budget: int | str,
    device: Any = "cuda",
    *,
    compress: bool = True,
    blocks: Iterable[Any] | None = None,
    resident: Iterable[str] = (),
    checkpoint: Source | None = None,
    host_budget: int | str | None = None,
    train: bool = False,
) -> LayerStream:
    """Makes a module run on `device` in `budget` bytes, such as "2GB".

    What fits stays there. Each other block waits in pinned memory, and is brought in while the one
    before it runs. The blocks are the members of the outermost lists of layers and the other
    modules that have weights, or `blocks`. `resident` names parameters or modules that must stay.
    Weights may be read and written meanwhile, inside their blocks or not.

    With a `checkpoint`, which is anything that `load` takes, the module gets its values from there,
    and may be on the meta device. What does not fit in `host_budget` is then read at each use.

    With `train`, the parameters that require a gradient stay on the device, and get gradients.
    """
    return start_stream(
        model,
        read_size(budget, "the budget"),
        torch.device(torch_device(read_device(device))),
        blocks=natural_blocks(model) if blocks is None else blocks,
        origin=Origin({}) if checkpoint is None else match(model, checkpoint),
        host_budget=read_host_budget(host_budget),
        compress=compress,
        resident=resident,
        trained={p for p in model.parameters() if train and p.requires_grad},
    )
