"""Turning anything that `load` takes into the arguments of a library's `from_pretrained`."""

import contextlib
import copy
import importlib
import json
import os
import re
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias
from urllib.parse import unquote

import torch  # type: ignore[import-not-found, unused-ignore]

from ..._drop_in import save
from ..._errors import InvalidError, UnsupportedError
from ..._source import Source, open_checkpoint
from .readers import Replacements, deferred_state

_HUB_URL = re.compile(r"hf://([^/@]+/[^/@]+)(?:@([^/]+))?(?:/(.*?))?/?")
_WEIGHTS_SUFFIXES = (".safetensors", ".json", ".bin", ".pt", ".pth", ".ckpt", ".gguf", ".npz")


# The path at which the library will look for weights, its keywords, and the model's name.
_Prepared: TypeAlias = tuple[Path, dict[str, Any], str]


class Call(NamedTuple):
    path: str
    kwargs: dict[str, Any]
    replacements: Replacements
    name: str | None = None  # for the model's config, if `path` is temporary


def library_of(cls: Any) -> str:
    packages = [base.__module__.partition(".")[0] for base in getattr(cls, "__mro__", ())]
    for library in ("diffusers", "transformers"):
        if library in packages and hasattr(cls, "from_pretrained"):
            return library
    raise UnsupportedError(
        f"{getattr(cls, '__name__', type(cls).__name__)} is not a model class of transformers or "
        "diffusers, nor a pipeline class: for other modules, use load_into or stream_layers"
    )


@contextlib.contextmanager
def call_for(cls: Any, source: Source, kwargs: dict[str, Any]) -> Iterator[Call]:
    """A folder or a hub id goes to the library as it is.

    Other sources hold only weights. They get a temporary folder with the config and a placeholder.
    """
    path = os.fsdecode(source) if isinstance(source, str | os.PathLike) else None
    beside = None
    if path is not None and (hub := _HUB_URL.fullmatch(path)):
        repository, revision, inside = hub.groups()
        if not (inside or "").endswith(_WEIGHTS_SUFFIXES):
            yield Call(repository, _with_location(kwargs, revision, inside), {})
            return
    elif path is not None and os.path.isfile(path):
        beside, name = os.path.split(os.path.abspath(path))
        if name.endswith(".gguf") and library_of(cls) == "transformers":
            yield Call(beside, {**kwargs, "gguf_file": name}, {})
            return
    elif path is not None and "://" not in path:
        yield Call(path, kwargs, {})
        return

    kwargs = dict(kwargs)
    config = kwargs.pop("config", None)
    if config is None and beside is not None and Path(beside, "config.json").is_file():
        config = beside
    if hasattr(cls, "components"):
        raise InvalidError("a pipeline comes from a local folder or from the hub")
    if config is None:
        raise InvalidError(
            "the source gives only weights: pass config=, as an object, a folder or a hub id"
        )
    checkpoint = open_checkpoint(source)
    if checkpoint.block_types() or "general.architecture" in (checkpoint.metadata() or {}):
        raise UnsupportedError(
            f"{checkpoint.name()} is GGUF, which only transformers converts, and only from a local "
            "file that is named .gguf, or with a hub id and gguf_file="
        )
    state = deferred_state(checkpoint)
    prepare = _for_transformers if library_of(cls) == "transformers" else _for_diffusers
    with tempfile.TemporaryDirectory() as folder:
        weights, kwargs, name = prepare(cls, config, kwargs, Path(folder))
        # With no dtype in its config, transformers takes that of the file's first float.
        floats = (x.dtype for x in state.values() if x.is_floating_point() and x.itemsize > 1)
        weights.write_bytes(save({"placeholder": torch.zeros(1, dtype=next(floats, None))}, None))
        yield Call(folder, kwargs, {str(weights): state}, name)


def _with_location(kwargs: dict[str, Any], revision: str | None, folder: str | None) -> Any:
    found = {"revision": revision and unquote(revision), "subfolder": folder}
    for name, value in found.items():
        if value and kwargs.get(name, value) != value:
            raise InvalidError(f"the URL has the {name} {value!r}, but {name}= is another")
    return kwargs | {name: value for name, value in found.items() if value}


def _for_diffusers(cls: Any, config: Any, kwargs: dict[str, Any], folder: Path) -> _Prepared:
    is_loaded = isinstance(config, Mapping)
    settings = dict(config if is_loaded else cls.load_config(config))
    (folder / "config.json").write_text(json.dumps(settings))
    name = settings.get("_name_or_path", "") if is_loaded else os.fspath(config)
    return folder / "diffusion_pytorch_model.safetensors", kwargs, name


def _for_transformers(cls: Any, config: Any, kwargs: dict[str, Any], folder: Path) -> _Prepared:
    if isinstance(config, str | os.PathLike):
        library, location = importlib.import_module("transformers"), os.fspath(config)
        with contextlib.suppress(OSError):  # a model need not have one
            library.GenerationConfig.from_pretrained(location).to_json_file(
                folder / "generation_config.json"
            )
        values, _ = library.PreTrainedConfig.get_config_dict(location)
        name = location
    else:
        values, name = json.loads(config.to_json_string()), config.name_or_path
        kwargs = {**kwargs, "config": copy.deepcopy(config)}
        vars(kwargs["config"]).pop("transformers_weights", None)
    values.pop("transformers_weights", None)  # which would name another file
    (folder / "config.json").write_text(json.dumps(values))
    return folder / "model.safetensors", kwargs, name
