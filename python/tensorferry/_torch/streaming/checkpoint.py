"""A checkpoint as the origin of a module's tensors."""

import functools
import os
from typing import Any, NamedTuple

import torch  # type: ignore[import-not-found, unused-ignore]

from ... import _native
from ..._casts import Casts, Reading
from ..._errors import InvalidError, UnsupportedError, about, abridge
from ..._source import Source, open_checkpoint
from ..._ties import conflict
from ..._values import read_dtype
from ..recipes import Reads, Recipe, cast, empty_like, stored_recipes
from ..state import edits_state, takes_extra_state
from ..storage import form_of, is_ordinary
from .parameters import exchange, tensor_like

_DECODED_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


class Origin(NamedTuple):
    recipes: dict[Any, Recipe]  # by parameter or buffer; tensors are hashed by identity
    home: Any = None  # where `undo` puts the weights, if not where they are now
    is_watched: bool = True  # whether a change to the source would be noticed

    @staticmethod
    def of(source: Source, recipes: dict[Any, Recipe], home: Any = None) -> "Origin":
        return Origin(recipes, home, isinstance(source, str | bytes | os.PathLike))


def read_into(recipes: dict[Any, Recipe], device: Any) -> None:
    """Fills the tensors, in one transfer. A meta tensor becomes a real one on `device`."""
    likes = {recipe: x.detach() for x, recipe in recipes.items() if x.is_meta}
    new = {recipe: empty_like(like, device) for recipe, like in likes.items()}
    existing = {recipe: x for x, recipe in recipes.items() if not x.is_meta}
    Reads([*new.items(), *existing.items()]).run()
    for tensor, recipe in recipes.items():
        if tensor.is_meta:
            exchange(tensor, tensor_like(tensor, type(tensor), new[recipe], tensor.requires_grad))


def _names_by_memory(model: Any) -> tuple[dict[str, Any], list[list[str]]]:
    """The tensors of the module's state, and the names of each set of tied ones."""
    tensors = {
        f"{prefix}.{name}".removeprefix("."): tensor
        for prefix, module in model.named_modules(remove_duplicate=False)
        for name, tensor in (*module._parameters.items(), *module._buffers.items())
        if tensor is not None and name not in module._non_persistent_buffers_set
    }
    tied: dict[object, list[str]] = {}
    for name, x in tensors.items():
        if not is_ordinary(x) or torch.nn.parameter.is_lazy(x):
            raise UnsupportedError(f"{about(name)} is not a plain one, so load it before streaming")
        tied.setdefault((x.device, x.data_ptr() or id(x), *form_of(x)), []).append(name)
    return tensors, list(tied.values())


def _refuse_custom_loading(model: Any) -> None:
    """Such code may change the values, and a streamed weight goes straight into place."""
    for name, part in model.named_modules():
        if edits_state(part) or takes_extra_state(part) or part._load_state_dict_post_hooks:
            raise UnsupportedError(
                f"{name or 'the module'} has a hook, an override or extra state for "
                "load_state_dict, which checkpoint= cannot run: load it with load_into first"
            )


def match(model: Any, source: Source) -> Origin:
    """Finds each tensor of the module in the checkpoint, by name. Nothing is changed."""
    _refuse_custom_loading(model)
    checkpoint = open_checkpoint(source)
    tensors, ties = _names_by_memory(model)
    stored = set(checkpoint.names())
    known = stored | {name for name, _ in checkpoint.decodable().values()}
    if missing := [names[0] for names in ties if known.isdisjoint(names)]:
        raise InvalidError(f"{checkpoint.name()} does not match: it lacks {abridge(missing)}")
    state = set(tensors.values())
    if unset := [name for name, x in model.named_buffers() if x.is_meta and x not in state]:
        raise InvalidError(
            f"no checkpoint holds the buffers {abridge(unset)}, which are on the meta device: "
            "build them on the CPU"
        )

    casts = functools.cache(lambda dtype: Casts(checkpoint, dtype))
    # A float8 weight whose module has the scale too is scaled by that module.
    scaled = {weight for scale, weight in checkpoint.scales().items() if scale in tensors}
    readings, tied_to = {}, {}
    for names in ties:
        name, *others = [name for name in names if name in known]
        dtype = str(read_dtype(tensors[name].dtype))
        for other in others:
            if {name, other} <= stored and not checkpoint.views([name, other]).are_equal(dtype):
                raise conflict(name, other)
        if tensors[name].dtype in _DECODED_DTYPES and name not in scaled:
            [readings[name]] = casts(dtype).plan([name]).values()
        else:
            readings[name] = Reading(name)
        tied_to[name] = names
    return Origin.of(source, _fit(checkpoint, readings, tensors, tied_to))


def _fit(
    checkpoint: _native.Checkpoint,
    readings: dict[str, Reading],
    tensors: dict[str, Any],
    tied_to: dict[str, list[str]],
) -> dict[Any, Recipe]:
    recipes: dict[Any, Recipe] = {}
    for name, stored in stored_recipes(checkpoint, readings).items():
        tensor = tensors[name]
        if stored.like.shape != tensor.shape:
            raise InvalidError(
                f"{about(name)} has the shape {tuple(tensor.shape)}, but in {checkpoint.name()} "
                f"it has {tuple(stored.like.shape)}"
            )
        recipes |= dict.fromkeys(map(tensors.get, tied_to[name]), cast(stored, tensor.dtype))
    return recipes
