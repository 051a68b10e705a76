"""Dividing a module into blocks, and a budget among them."""

import dataclasses
import functools
from collections.abc import Container, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch  # type: ignore[import-not-found, unused-ignore]

from ... import _frameworks
from ..._errors import InvalidError, UnsupportedError, about
from ..recipes import Recipe, empty_like
from ..storage import form_of
from . import experts

ALIGNMENT = 512  # as PyTorch's allocator gives, since libraries choose kernels by it
_RESTORE_ALIGNMENT = 16  # below which a restore needs scratch memory
_SEGMENT_BYTES = 1 << 20  # see ferry_restore_options
_BEST_WORKSPACE_BYTES = 64 << 20
_COUNTS_TRIED = 64
_LISTS = (torch.nn.ModuleList, torch.nn.ModuleDict, torch.nn.Sequential)


def aligned(nbytes: int) -> int:
    return -(-nbytes // ALIGNMENT) * ALIGNMENT


def entry(table: Any, name: str) -> Any:
    """A module's parameter or buffer, or None. A TorchScript module's tables have no `get`."""
    return table[name] if name in table else None  # noqa: SIM401


@dataclasses.dataclass(eq=False)
class Weight:
    """One tensor of a model. `places` has the module, name and parameter of each use of it."""

    name: str
    like: Any  # on the meta device, with its axes in the same order and no gaps
    home: Any  # the device that it came from
    is_inference: bool  # whether its parameters were made in inference mode
    places: list[tuple[Any, str, Any]] = dataclasses.field(default_factory=list)
    was_assigned_inference: bool = False  # whether their `data` is now an inference tensor
    group: Any = None  # the OffloadedGroup or CheckpointGroup with its latest values, if streamed
    recipe: Recipe | None = None  # if it is read from a checkpoint, and not from its parameters
    experts: int = 0  # along its first axis, if they can come in one by one

    @functools.cached_property
    def room(self) -> int:
        return aligned(self.like.nbytes)

    def parameters(self) -> list[Any]:
        return list({id(parameter): parameter for _, _, parameter in self.places}.values())

    def lent_requires_grad(self, parameter: Any) -> bool:
        """`linear` chooses its kernel by whether a view of the weight requires a gradient.

        A view of an inference tensor never does. The device's copy has to imitate that: it cannot
        be an inference tensor itself, because those count no writes.
        """
        return parameter.requires_grad and not (self.is_inference or self.was_assigned_inference)

    def cut_into(self, experts: int) -> None:
        """Lets its experts come in one by one, if each is one aligned stretch of its memory."""
        like = self.like
        if like.shape[:1] == (experts,) and len(self.places) == 1 and like.numel() > 0:
            is_outermost = like.stride(0) * experts == like.numel()
            if is_outermost and like.nbytes // experts % _RESTORE_ALIGNMENT == 0:
                self.experts = experts

    def is_tied(self) -> bool:
        """Whether several parameter objects share it."""
        return len(self.parameters()) > 1

    def places_holding(self, parameter: Any) -> list[tuple[Any, str]]:
        return [(m, name) for m, name, _ in self.places if entry(m._parameters, name) is parameter]

    def fits(self, tensor: Any) -> bool:
        return form_of(tensor) == self._form

    @functools.cached_property
    def _form(self) -> tuple[Any, ...]:
        return form_of(self.like)

    def keep_values(self) -> None:
        """Its values may no longer be the checkpoint's, so `undo` must not drop them."""
        if self.home.type == "meta":
            self.home = torch.device("cpu")

    def new_at_home(self, like: Any = None) -> Any:
        """A tensor for the parameters' `data`, which must be an inference tensor if they are."""
        with torch.inference_mode(self.is_inference):
            return torch.empty_like(self.like if like is None else like, device=self.home)

    def values(self) -> Any:
        """What the parameters hold before streaming, laid out as `like` is."""
        held = self.places[0][2].detach()
        if held.stride() == self.like.stride():
            return held
        return torch.empty_like(self.like, device=held.device).copy_(held)


class Block(NamedTuple):
    module: Any
    weights: frozenset[Weight]
    is_preferred: bool = False  # it runs more often than the others, so it gets memory first
    is_experts: bool = False  # a pass may use only a part of it, or none, so it gets memory last

    def priority(self) -> tuple[bool, bool]:
        return self.is_preferred, not self.is_experts


def room_of(weights: Iterable[Weight]) -> int:
    return sum(weight.room for weight in weights)


def find_weights(
    model: Any, recipes: Mapping[Any, Recipe], trained: Container[Any]
) -> dict[int, Weight]:
    """The weight of each parameter, by its id.

    Those that are `trained`, or that only PyTorch can move, are left out.
    """
    framework = _frameworks.named("torch")
    by_memory: dict[object, Weight] = {}
    found = {}
    for prefix, module in model.named_modules():
        for name, p in module._parameters.items():
            if p is None:
                continue
            full = f"{prefix}.{name}".removeprefix(".")
            recipe = recipes.get(p)
            if p.is_meta and recipe is None:
                raise UnsupportedError(
                    f"{about(full)} cannot be streamed: it is on the meta device, and no "
                    "checkpoint gives its values"
                )
            is_movable = not (framework.why_opaque(type(p)) or framework.why_unreadable(p))
            if p in trained or not (is_movable or recipe):
                continue
            key = recipe or (p.device, p.data_ptr() or id(p), *form_of(p))
            if key not in by_memory:
                like = empty_like(p.detach(), "meta")
                by_memory[key] = Weight(full, like, p.device, p.is_inference(), recipe=recipe)
            found[id(p)] = by_memory[key]
            by_memory[key].places.append((module, name, p))
    return found


def natural_blocks(module: Any) -> Iterator[Any]:
    """The members of its outermost lists of layers, and the other modules that have weights.

    A layer that has experts is divided into those and its other parts.
    """
    return _blocks_of(module, experts.find(module))


def _blocks_of(module: Any, sparse: set[Any], is_layer: bool = False) -> Iterator[Any]:
    if module in sparse:
        yield module
    elif isinstance(module, _LISTS):
        for member in module.children():
            yield from _blocks_of(member, sparse, is_layer=True)
    elif not is_layer and isinstance(module, torch.nn.ParameterList | torch.nn.ParameterDict):
        return  # it has no forward pass to bring them in for
    elif not sparse.isdisjoint(module.modules()):
        for child in module.children():
            yield from _blocks_of(child, sparse, is_layer)
    elif not is_layer and _is_only_a_group(module):
        for child in module.children():
            yield from _blocks_of(child, sparse)
    else:  # it may use its children's weights without calling them
        yield module


def _is_only_a_group(module: Any) -> bool:
    has_layers = any(isinstance(m, _LISTS) for m in module.modules())
    return has_layers or next(module.parameters(recurse=False), None) is None


def make_blocks(
    model: Any, modules: list[Any], weights: Mapping[int, Weight], preferred: Container[Any]
) -> list[Block]:
    sparse, blocks = experts.find(model), []
    for module in modules:
        own = frozenset(weights[id(p)] for p in module.parameters() if id(p) in weights)
        blocks.append(Block(module, own, module in preferred, module in sparse))
        if count := experts.count_fused(module):
            for weight in own:
                if weight.places[0][0] is module and weight.places[0][1] in experts.MATRICES:
                    weight.cut_into(count)
    return blocks


class Plan(NamedTuple):
    resident: set[Weight]
    buffers: int
    buffer_bytes: int
    workspace_bytes: int


def _largest(blocks: list[Block], resident: set[Weight]) -> int:
    return max((room_of(block.weights - resident) for block in blocks), default=0)


def _fill(blocks: list[Block], resident: set[Weight], room: int) -> set[Weight]:
    """Makes more blocks resident in `room` bytes.

    Among those of one priority, the smallest go first, being the least worth a transfer of their own.
    """
    resident = set(resident)
    for block in sorted(blocks, key=Block.priority)[::-1]:
        if (more := room_of(block.weights - resident)) <= room:
            resident |= block.weights
            room -= more
    return resident


def _with_largest_resident(
    blocks: list[Block], fixed: set[Weight], room: int
) -> Iterator[set[Weight]]:
    """Keeping the first blocks resident, which are the largest, makes the buffers smaller.

    Each low count of them is tried, and after that those at which the size changes.
    """
    resident, taken, last_size = set(fixed), room_of(fixed), 0
    for count, block in enumerate(blocks):
        size = room_of(block.weights - fixed)
        if count < _COUNTS_TRIED or size != last_size:
            yield set(resident)
        taken, last_size = taken + room_of(block.weights - resident), size
        resident |= block.weights
        if taken > room:
            return


def divide(
    blocks: list[Block], fixed: set[Weight], other_bytes: int, budget: int, is_gpu: bool
) -> Plan:
    """Chooses the resident weights and the buffers. `fixed` and `other_bytes` must be resident.

    A sixteenth of the budget is left unused if possible.
    """
    everything = fixed.union(*(block.weights for block in blocks))
    largest = _largest(blocks, fixed)
    least_workspace = (
        min(max((w.room for w in everything - fixed), default=0), _SEGMENT_BYTES) * is_gpu
    )
    taken = other_bytes + room_of(fixed)
    minimum = min(taken + largest + least_workspace, other_bytes + room_of(everything))
    if budget < minimum:
        raise InvalidError(
            f"the budget is {budget} bytes, and the minimum is {minimum}: the largest block takes "
            f"{largest}, and what must stay resident {taken}"
        )
    room = budget - budget // 16 - other_bytes
    if room_of(everything) <= max(room, minimum - other_bytes):
        return Plan(everything, 0, 0, 0)

    blocks = sorted(blocks, key=lambda block: room_of(block.weights - fixed), reverse=True)
    plans = []
    for resident in _with_largest_resident(blocks, fixed, room):
        size = _largest(blocks, resident)
        spare = room - room_of(resident) - 2 * size
        wanted = min(max(size // 4, 4 * least_workspace), _BEST_WORKSPACE_BYTES, size) * is_gpu
        if spare >= least_workspace and size > 0:
            workspace = min(wanted, spare) // ALIGNMENT * ALIGNMENT
            plans.append(Plan(_fill(blocks, resident, spare - workspace), 2, size, workspace))
    spare = min(room - room_of(fixed) - largest, _BEST_WORKSPACE_BYTES, largest) * is_gpu
    workspace = max(spare // ALIGNMENT * ALIGNMENT, least_workspace)
    alone = Plan(
        _fill(blocks, fixed, room - room_of(fixed) - largest - workspace), 1, largest, workspace
    )
    preferred = {weight for block in blocks if block.is_preferred for weight in block.weights}
    dense = {weight for block in blocks if not block.is_experts for weight in block.weights}
    return max(
        plans,
        key=lambda plan: [room_of(plan.resident & kind) for kind in (preferred, dense, everything)],
        default=alone,
    )
