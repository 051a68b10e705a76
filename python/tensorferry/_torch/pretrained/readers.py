"""Having transformers and diffusers load deferred tensors in place of their files.

Neither library has a registry of readers, so a few private functions are wrapped for one call.
Other threads that use the libraries meanwhile get the original functions' behaviour.
"""

import contextlib
import functools
import gc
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
from .read_ahead import ReadAhead

# The tensors that the library is to find in the files with these paths.
Replacements: TypeAlias = dict[str, dict[str, Any]]

_lock = threading.RLock()  # wrappers must come off in the reverse order


def deferred_state(checkpoint: _native.Checkpoint) -> dict[str, Any]:
    recipes = stored_recipes(checkpoint, {name: Reading(name) for name in checkpoint.names()})
    return {name: Deferred.of(recipe) for name, recipe in recipes.items()}


def _keeps_plain_tensors(quantizer: Any) -> bool:
    """Other quantizers hand weights to native code, or to tensor classes of their own."""
    if quantizer is None:
        return True
    return bool(quantizer.pre_quantized and quantizer.quantization_config.quant_method == "fp8")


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


def _turn_off_threads(call: inspect.BoundArguments, proceed: Callable[[], Any]) -> Any:
    """With nothing to read, transformers' threads would only contend for the interpreter."""
    return call.args[0] == "HF_DEACTIVATE_ASYNC_LOAD" or proceed()


@contextlib.contextmanager
def _pausing_collection() -> Iterator[None]:
    """Deferred tensors are many small objects, which would set off a full garbage collection.

    With PyTorch imported, that takes longer than reading some gigabytes.
    """
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class _Readers:
    """What runs around the libraries' functions. Each method gets the call, and its continuation."""

    def __init__(self, replacements: Replacements, ahead: ReadAhead) -> None:
        self._replacements, self._ahead = replacements, ahead
        self._found: dict[str, _native.Checkpoint] = {}  # which the library is yet to load

    def _open(self, files: Any) -> list[_native.Checkpoint]:
        """Gives none if the library must read them. It then reports a bad file in its own way."""
        if not files or not all(isinstance(file, str | os.PathLike) for file in files):
            return []
        with contextlib.suppress(Error):
            for file in map(os.fspath, files):
                if file not in self._found:
                    checkpoint = _native.Checkpoint(file)
                    if checkpoint.left_out() or checkpoint.block_types():
                        return []
                    self._ahead.add(checkpoint)
                    self._found[file] = checkpoint
            return [self._found[os.fspath(file)] for file in files]
        return []

    def _defer(self, files: Any) -> list[dict[str, Any]]:
        checkpoints = self._open(files)
        self._found.clear()
        with contextlib.suppress(Error), _pausing_collection():
            return list(map(deferred_state, checkpoints))
        return []

    def _leave_to_library(self, state: dict[str, Any] | None) -> None:
        self._ahead.close()  # the library may need the GPU's memory
        self._found.clear()
        _read_all(state)

    def find_file(self, _: inspect.BoundArguments, proceed: Callable[[], Any]) -> Any:
        self._open([file := proceed()])
        return file

    def find_files(self, _: inspect.BoundArguments, proceed: Callable[[], Any]) -> Any:
        files_and_index = proceed()
        self._open(files_and_index[0])
        return files_and_index

    def load_transformers(self, call: inspect.BoundArguments, proceed: Callable[[], Any]) -> Any:
        given = call.arguments
        for file in given.get("checkpoint_files") or ():
            if file in self._replacements:
                given["state_dict"] = self._replacements.pop(file)
        how = given.get("load_config")
        if how is None or how.device_map is not None or not _keeps_plain_tensors(how.hf_quantizer):
            self._leave_to_library(given.get("state_dict"))
            return proceed()
        if given["state_dict"] is None:
            if not (shards := self._defer(given["checkpoint_files"])):
                return proceed()
            given["state_dict"] = {name: x for shard in shards for name, x in shard.items()}
        loading = importlib.import_module("transformers.core_model_loading")
        with _wrapping(loading, "is_env_variable_true", _turn_off_threads), _pausing_collection():
            return proceed()

    def read_diffusers(self, call: inspect.BoundArguments, proceed: Callable[[], Any]) -> Any:
        file = call.args[0]
        if isinstance(file, dict):  # a shard that is deferred already
            return proceed()
        if isinstance(file, str) and file in self._replacements:
            return self._replacements.pop(file)
        shards = self._defer([file])
        return shards[0] if shards else proceed()

    def load_diffusers(self, call: inspect.BoundArguments, proceed: Callable[[], Any]) -> Any:
        given = call.arguments
        is_plain = given.get("hf_quantizer") is None and given.get("device_map") is None
        if not is_plain or not given.get("low_cpu_mem_usage", True):
            self._leave_to_library(given["state_dict"])
        elif given["state_dict"] is None and (shards := self._defer(given["resolved_model_file"])):
            given["resolved_model_file"] = shards
        return proceed()


@contextlib.contextmanager
def deferring_reads(replacements: Replacements, ahead: ReadAhead) -> Iterator[None]:
    readers = _Readers(replacements, ahead)
    wrappers: list[tuple[Any, str, Callable[..., Any]]] = []
    if "diffusers" in sys.modules:
        module = importlib.import_module("diffusers.models.modeling_utils")
        wrappers += [
            (module, "_get_model_file", readers.find_file),
            (module, "_get_checkpoint_shard_files", readers.find_files),
            (module, "load_state_dict", readers.read_diffusers),
            (module.ModelMixin, "_load_pretrained_model", readers.load_diffusers),
        ]
    if importlib.util.find_spec("transformers"):  # a pipeline may import it only later
        module = importlib.import_module("transformers.modeling_utils")
        wrappers += [
            (module, "_get_resolved_checkpoint_files", readers.find_files),
            (module.PreTrainedModel, "_load_pretrained_model", readers.load_transformers),
        ]
    with _lock, contextlib.ExitStack() as stack:
        for wrapper in wrappers:
            stack.enter_context(_wrapping(*wrapper))
        yield
    if replacements:  # the model would have no weights of the source's
        raise UnsupportedError("with this class or release, the path must be a folder or a hub id")
