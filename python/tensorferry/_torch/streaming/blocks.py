"""Dividing a module into blocks, and a budget among them."""

import dataclasses
import functools
from collections.abc import Container, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch  # type: ignore[import-not-found, unused-ignore]

from ... import _frameworks
from ..._errors import InvalidError, UnsupportedError, about
from ..recipes import Recipe
from ..storage import form_of

ALIGNMENT = 512  # as PyTorch's allocator gives, since libraries choose kernels by it
_SEGMENT_BYTES = 1 << 20  # see ferry_restore_options
_BEST_WORKSPACE_BYTES = 64 << 20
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

    @property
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
                like = torch.empty_like(p.detach(), device="meta")
                by_memory[key] = Weight(full, like, p.device, p.is_inference(), recipe=recipe)
            found[id(p)] = by_memory[key]
            by_memory[key].places.append((module, name, p))
    return found


def natural_blocks(module: Any) -> Iterator[Any]:
    """The members of its outermost lists of layers, and the other modules that have weights."""
    has_layers = any(isinstance(m, _LISTS) for m in module.modules())
    if isinstance(module, _LISTS):
        for member in module.children():
            is_group = isinstance(member, _LISTS)
            yield from natural_blocks(member) if is_group else [member]
    elif isinstance(module, torch.nn.ParameterList | torch.nn.ParameterDict):
        return  # it has no forward pass to bring them in for
    elif has_layers or next(module.parameters(recurse=False), None) is None:
        for child in module.children():
            yield from natural_blocks(child)
    else:  # it may use its children's weights without calling them
        yield module


class Plan(NamedTuple):
    resident: set[Weight]
    buffers: int
    buffer_bytes: int
    workspace_bytes: int


def _largest(blocks: list[Block], resident: set[Weight]) -> int:
    return max((room_of(block.weights - resident) for block in blocks), default=0)


def _fill(blocks: list[Block], resident: set[Weight], room: int) -> set[Weight]:
    """Makes more blocks resident in `room` bytes.

    After the preferred ones, the smallest go first, being the least worth a transfer of their own.
    """
    resident = set(resident)
    for block in sorted(blocks, key=lambda block: block.is_preferred)[::-1]:
        if (more := room_of(block.weights - resident)) <= room:
            resident |= block.weights
            room -= more
    return resident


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

    # Keeping the largest blocks resident makes the buffers smaller, so every count is tried.
    blocks = sorted(blocks, key=lambda block: room_of(block.weights - fixed), reverse=True)
    plans, resident = [], set(fixed)
    for block in blocks:
        size = _largest(blocks, resident)
        spare = room - room_of(resident) - 2 * size
        wanted = min(max(size // 4, 4 * least_workspace), _BEST_WORKSPACE_BYTES, size) * is_gpu
        if spare >= least_workspace and size > 0:
            workspace = min(wanted, spare) // ALIGNMENT * ALIGNMENT
            plans.append(Plan(_fill(blocks, resident, spare - workspace), 2, size, workspace))
        resident = resident | block.weights
        if room_of(resident) > room:
            break
    spare = min(room - room_of(fixed) - largest, _BEST_WORKSPACE_BYTES, largest) * is_gpu
    workspace = max(spare // ALIGNMENT * ALIGNMENT, least_workspace)
    alone = Plan(
        _fill(blocks, fixed, room - room_of(fixed) - largest - workspace), 1, largest, workspace
    )
    preferred = {weight for block in blocks if block.is_preferred for weight in block.weights}
    return max(
        plans,
        key=lambda plan: (room_of(plan.resident & preferred), room_of(plan.resident)),
        default=alone,
    )
