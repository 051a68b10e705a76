"""Having transformers and diffusers load deferred tensors in place of their files.

Neither library has a registry of readers, so a few private functions are wrapped for one call.
Other threads that use the libraries meanwhile get the original functions' behaviour.
"""

import contextlib
import functools
import importlib.util
import inspect
import os
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

from ... import _native
from ..._casts import Reading
from ..._errors import Error, UnsupportedError
from ..deferred import Deferred
from ..recipes import stored_recipes

# The tensors that the library is to find in the files with these paths.
Replacements: TypeAlias = dict[str, dict[str, Any]]

_lock = threading.RLock()  # wrappers must come off in the reverse order


def deferred_state(checkpoint: _native.Checkpoint) -> dict[str, Any]:
    recipes = stored_recipes(checkpoint, {name: Reading(name) for name in checkpoint.names()})
    return {name: Deferred.of(recipe) for name, recipe in recipes.items()}


def _defer_files(files: Any) -> list[dict[str, Any]] | None:
    """None if the library must read them itself. It then also reports a bad file in its own way."""
    if not files or not all(isinstance(file, str | os.PathLike) for file in files):
        return None
    try:
        checkpoints = [_native.Checkpoint(file) for file in files]
        if any(checkpoint.left_out() or checkpoint.block_types() for checkpoint in checkpoints):
            return None
        return list(map(deferred_state, checkpoints))
    except Error:
        return None


def _keeps_plain_tensors(quantizer: Any) -> bool:
    """Other quantizers hand weights to native code, or to tensor classes of their own."""
    if quantizer is None:
        return True
    return bool(quantizer.pre_quantized and quantizer.quantization_config.quant_method == "fp8")


def _load_transformers_model(
    replacements: Replacements, call: inspect.BoundArguments, proceed: Callable[[], Any]
) -> Any:
    given = call.arguments
    for file in given.get("checkpoint_files") or ():
        if file in replacements:
            given["state_dict"] = replacements.pop(file)
    how = given.get("load_config")
    if how is None or how.device_map is not None or not _keeps_plain_tensors(how.hf_quantizer):
        _read_all(given.get("state_dict"))
    elif given["state_dict"] is None and (shards := _defer_files(given["checkpoint_files"])):
        given["state_dict"] = {name: x for shard in shards for name, x in shard.items()}
    return proceed()


def _skip_thread_pool(call: inspect.BoundArguments, proceed: Callable[[], Any]) -> Any:
    """With nothing to read, transformers' threads would only contend for the interpreter."""
    if isinstance(call.arguments.get("tensor"), Deferred) and "thread_pool" in call.arguments:
        call.arguments["thread_pool"] = None
    return proceed()


def _read_diffusers_file(
    replacements: Replacements, call: inspect.BoundArguments, proceed: Callable[[], Any]
) -> Any:
    file = call.args[0]
    if isinstance(file, str) and file in replacements:
        return replacements.pop(file)
    shards = _defer_files([file])
    return shards[0] if shards else proceed()


def _load_diffusers_model(call: inspect.BoundArguments, proceed: Callable[[], Any]) -> Any:
    given = call.arguments
    is_plain = given.get("hf_quantizer") is None and given.get("device_map") is None
    if not is_plain or not given.get("low_cpu_mem_usage", True):
        _read_all(given["state_dict"])
    elif given["state_dict"] is None and (shards := _defer_files(given["resolved_model_file"])):
        given["resolved_model_file"] = shards
    return proceed()


def _read_all(state: dict[str, Any] | None) -> None:
    for tensor in (state or {}).values():
        if isinstance(tensor, Deferred):
            tensor.read()


@contextlib.contextmanager
def _wrapping(owner: Any, name: str, around: Callable[..., Any]) -> Iterator[None]:
    """A release that lacks the function is left to load in its own way."""
    original = vars(owner).get(name)
    if original is None:
        yield
        return
    function = getattr(original, "__func__", original)
    signature, thread = inspect.signature(function), threading.get_ident()

    @functools.wraps(function)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if threading.get_ident() != thread:
            return function(*args, **kwargs)
        call = signature.bind(*args, **kwargs)
        return around(call, lambda: function(*call.args, **call.kwargs))

    setattr(owner, name, wrapper if function is original else type(original)(wrapper))
    try:
        yield
    finally:
        setattr(owner, name, original)


@contextlib.contextmanager
def deferring_reads(replacements: Replacements) -> Iterator[None]:
    read_file = functools.partial(_read_diffusers_file, replacements)
    load_model = functools.partial(_load_transformers_model, replacements)
    with _lock, contextlib.ExitStack() as stack:
        if "diffusers" in sys.modules:
            module = importlib.import_module("diffusers.models.modeling_utils")
            stack.enter_context(_wrapping(module, "load_state_dict", read_file))
            stack.enter_context(
                _wrapping(module.ModelMixin, "_load_pretrained_model", _load_diffusers_model)
            )
        if importlib.util.find_spec("transformers"):  # a pipeline may import it only later
            base = importlib.import_module("transformers.modeling_utils").PreTrainedModel
            stack.enter_context(_wrapping(base, "_load_pretrained_model", load_model))
            if loading := sys.modules.get("transformers.core_model_loading"):
                stack.enter_context(_wrapping(loading, "spawn_materialize", _skip_thread_pool))
        yield
    if replacements:  # the model would have no weights of the source's
        raise UnsupportedError("with this class or release, the path must be a folder or a hub id")
