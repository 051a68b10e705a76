"""`from_pretrained`: the library builds the model, and we supply its weights."""

import contextlib
import sys
from typing import Any

import torch  # type: ignore[import-not-found, unused-ignore]

from ..._errors import InvalidError, UnsupportedError
from ..._source import Source
from ..._values import read_device, read_size
from ..deferred import Deferred
from ..module import torch_device
from ..recipes import Recipe
from ..streaming.blocks import natural_blocks
from ..streaming.checkpoint import Origin
from ..streaming.model import start_stream
from ..streaming.tiers import read_host_budget
from .read_ahead import ReadAhead, room_on
from .readers import deferring_reads
from .sources import call_for, library_of

_PLACING = ("device_map", "max_memory", "offload_folder", "tp_plan", "distributed_config")
# The parts of a pipeline that run at every step. The others run once.
_DENOISERS = ("unet", "transformer", "controlnet", "prior")


def _as_dtype(value: Any) -> Any:
    """Given a dtype's name, diffusers would load float32."""
    if isinstance(value, dict):
        return {part: _as_dtype(dtype) for part, dtype in value.items()}
    if not isinstance(value, str):
        return value
    if not isinstance(dtype := getattr(torch, value, None), torch.dtype):
        raise InvalidError(f"{value!r} is not a dtype of PyTorch")
    return dtype


def _checked(cls: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    for name in _PLACING:
        if kwargs.get(name) is not None:
            raise InvalidError(f"{name}= cannot be used: device= and budget= place the weights")
    if library_of(cls) == "diffusers":
        given = [kwargs.pop(name, None) for name in ("dtype", "torch_dtype")]
        if (dtype := given[0] or given[1]) is not None:
            release = tuple(map(int, sys.modules["diffusers"].__version__.split(".")[:2]))
            # Older releases may ignore the one name, and newer ones warn of the other.
            kwargs["dtype" if release >= (0, 40) else "torch_dtype"] = _as_dtype(dtype)
    return kwargs


def _set_name(model: Any, name: str) -> None:
    if hasattr(model, "register_to_config"):
        model.register_to_config(_name_or_path=name)
    else:
        model.name_or_path = model.config.name_or_path = name


def _parts_of(loaded: Any) -> dict[str, Any]:
    if isinstance(loaded, torch.nn.Module):
        return {"model": loaded}
    if not hasattr(loaded, "components"):
        raise UnsupportedError(f"a {type(loaded).__name__} is neither a model nor a pipeline")
    return {n: part for n, part in loaded.components.items() if isinstance(part, torch.nn.Module)}


def _take_recipes(whole: Any) -> dict[Any, Recipe]:
    """Leaves no deferred tensor in the module. Those that get a recipe are on the meta device."""
    recipes = {}
    for tensor in (*whole.parameters(), *whole.buffers()):
        if isinstance(tensor, Deferred) and (recipe := tensor.settle()) is not None:
            recipes[tensor] = recipe
    for module in whole.modules():
        for value in vars(module).values():
            if isinstance(value, Deferred):  # which `to` would leave on the host too
                value.read()
    return recipes


def from_pretrained(
    cls: Any,
    path: Source,
    *,
    device: Any,
    budget: int | str | None = None,
    host_budget: int | str | None = None,
    **kwargs: Any,
) -> Any:
    """Gives what `cls.from_pretrained(path, **kwargs).to(device)` does, reading into place.

    `cls` is a model or auto class of transformers, or a model or pipeline class of diffusers.
    `path` is a folder or a hub id. It may be anything else that `load` takes, with `config=` unless
    it is a local file that has a config.json beside it.

    With a `budget`, the weights are streamed as by `stream_layers`, and the result's `layer_stream`
    is the stream. The parts of a pipeline share both budgets.
    """
    place = torch.device(torch_device(read_device(device)))
    if budget is None and host_budget is not None:
        raise InvalidError("host_budget= needs budget=, without which no weight waits on the host")
    size = None if budget is None else read_size(budget, "the budget")
    host_size = read_host_budget(host_budget)

    ahead = ReadAhead(place, room_on(place) if size is None else 0)
    with torch.inference_mode(False), contextlib.closing(ahead):
        with (
            call_for(cls, path, _checked(cls, kwargs)) as call,
            deferring_reads(call.replacements, ahead),
        ):
            result = cls.from_pretrained(call.path, **call.kwargs)
        loaded = result[0] if isinstance(result, tuple) else result  # with output_loading_info
        if call.name is not None:
            _set_name(loaded, call.name)
        parts = _parts_of(loaded)
        whole = loaded if isinstance(loaded, torch.nn.Module) else torch.nn.ModuleDict(parts)
        recipes = _take_recipes(whole)
        if size is None:
            ahead.read_into(recipes)
            loaded.to(place)
            return result
        denoisers = [part for name, part in parts.items() if name.startswith(_DENOISERS)]
        stream = start_stream(
            whole,
            size,
            place,
            blocks=[block for part in parts.values() for block in natural_blocks(part)],
            origin=Origin.of(path, recipes, home=torch.device("cpu")),
            host_budget=host_size,
            preferred={module for part in denoisers for module in part.modules()},
        )
    stream._attach(loaded, "layer_stream")
    return result
