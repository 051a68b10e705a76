"""Recognising the experts of a mixture, and telling which of them a call uses."""

import inspect
from typing import Any, NamedTuple

import torch  # type: ignore[import-not-found, unused-ignore]

MATRICES = ("gate_up_proj", "up_proj", "down_proj")
_FEWEST_LISTED = 8  # of fewer experts, a pass uses most
# With this many choices for each expert, nearly all are used, so reading ahead gains more.
_CHOICES_FOR_ALL = 2
# transformers' ways of running experts that only read the weights. Others may rearrange them.
_INDEXING = ("auto", "batched_mm", "grouped_mm")
_MODELS_OWN = ("eager", None)


class Choice(NamedTuple):
    """The experts that one call uses."""

    experts: list[int]
    needs_zeros: bool  # the call may compute the others too, and multiply their results by zero


def count_fused(module: Any) -> int:
    """How many experts lie along the first axis of its `MATRICES`, if transformers runs them."""
    forward = inspect.getattr_static(type(module), "forward", None)
    defined_in = getattr(forward, "__globals__", {}).get("__name__")
    if defined_in != "transformers.integrations.moe" or "forward" in vars(module):
        return 0
    count = getattr(module, "num_experts", None)
    is_quantized = any(p.element_size() < 2 for p in module.parameters())
    return count if isinstance(count, int) and not is_quantized else 0


def listed(module: Any) -> list[Any]:
    """The experts of a module that keeps each as a module of its own."""
    experts: Any = dict(module.named_children()).get("experts")
    is_list = isinstance(experts, torch.nn.ModuleList | torch.nn.ModuleDict)
    return list(experts.children()) if is_list and len(experts) >= _FEWEST_LISTED else []


def find(model: Any) -> set[Any]:
    """The modules of which a pass may use only some, or a part."""
    modules = list(model.modules())
    return {*filter(count_fused, modules), *(e for module in modules for e in listed(module))}


def choice_of(module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Choice | None:
    """What a call of fused experts uses, or None for all of them. It waits for the router."""
    way = getattr(module.config, "_experts_implementation", "")
    index: Any = args[1] if len(args) > 1 else kwargs.get("top_k_index")
    if way not in _INDEXING + _MODELS_OWN or type(index) is not torch.Tensor:
        return None
    if index.dtype not in (torch.int32, torch.int64):
        return None
    if not 0 < index.numel() <= _CHOICES_FOR_ALL * module.num_experts:
        return None
    experts = sorted(set(index.flatten().tolist()))
    is_valid = experts[0] >= 0 and experts[-1] < module.num_experts
    return Choice(experts, way in _MODELS_OWN) if is_valid else None
