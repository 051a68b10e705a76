"""A module's state as `load_state_dict` sees it. A "part" is the module or any module within it."""

import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

import torch  # type: ignore[import-not-found, unused-ignore]

from .._errors import InvalidError

EXTRA_STATE = "_extra_state"
# The metadata key under which a checkpoint has what `state_dict()._metadata` holds.
_VERSIONS_KEY = "module_versions"

_Module = torch.nn.Module
# These only adapt old checkpoints, and leave one that has exactly the module's names as it is.
_NORM_LOADERS = (
    torch.nn.BatchNorm1d._load_from_state_dict,
    torch.nn.InstanceNorm1d._load_from_state_dict,
)


def walk(module: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Each part with the prefix of its names. A shared part comes once for each of its prefixes."""
    yield prefix, module
    for name, child in module._modules.items():
        if child is not None:
            yield from walk(child, f"{prefix}{name}.")


def own_tensors(part: Any) -> dict[str, Any]:
    """The part's parameters and persistent buffers, without those of its children."""
    transient = part._non_persistent_buffers_set
    buffers = [(name, tensor) for name, tensor in part._buffers.items() if name not in transient]
    return {n: t for n, t in (*part._parameters.items(), *buffers) if t is not None}


def _function(part: Any, method: str) -> Any:
    return getattr(getattr(part, method), "__func__", None)


def overrides(part: Any, method: str) -> bool:
    return _function(part, method) is not getattr(_Module, method)


def takes_extra_state(part: Any) -> bool:
    return type(part).set_extra_state is not _Module.set_extra_state


def is_norm(part: Any) -> bool:
    return _function(part, "_load_from_state_dict") in _NORM_LOADERS


def edits_state(part: Any) -> bool:
    """Whether code other than PyTorch's usual sees the part's entries before they are loaded."""
    is_overridden = overrides(part, "_load_from_state_dict") and not is_norm(part)
    return is_overridden or bool(part._load_state_dict_pre_hooks)


def redundant_names(module: Any, state: Mapping[str, Any]) -> set[str]:
    """The names that transformers does not store, since it ties them again on loading."""
    patterns = [
        re.compile(f"{re.escape(prefix)}[.]{key}" if prefix else key)
        for prefix, part in module.named_modules()
        if getattr(part, "all_tied_weights_keys", True)  # empty if its config turns tying off
        for key in getattr(part, "_tied_weights_keys", None) or ()
    ]
    if not patterns:
        return set()
    ties: dict[int, list[str]] = {}
    for name, parameter in module.named_parameters(remove_duplicate=False):
        if name in state:
            ties.setdefault(id(parameter), []).append(name)
    redundant: set[str] = set()
    for names in ties.values():
        if len(names) > 1:
            declared = [name for name in sorted(names) if any(p.search(name) for p in patterns)]
            redundant.update(declared[: len(names) - 1])
    return redundant


def record_versions(module: Any, state: Any) -> dict[str, str]:
    """The checkpoint metadata that keeps the versions of the parts that may ask for them.

    A part that is told no version would take its own state for that of its oldest release.
    """
    known = getattr(state, "_metadata", {})
    paths = [prefix[:-1] for prefix, part in walk(module) if edits_state(part)]
    versions = {path: known[path] for path in paths if path in known}
    try:
        return {_VERSIONS_KEY: json.dumps(versions, separators=(",", ":"))} if versions else {}
    except TypeError as error:
        raise InvalidError(f"the state dict's _metadata cannot be saved: {error}") from None


def read_versions(metadata: dict[str, str], origins: dict[str, str]) -> dict[str, Any]:
    """Reads what `record_versions` stored. A part's entry follows its renamed tensors."""
    try:
        stored = json.loads(metadata.get(_VERSIONS_KEY, "{}"))
    except (ValueError, RecursionError):
        stored = None
    if not isinstance(stored, dict) or not all(isinstance(v, dict) for v in stored.values()):
        raise InvalidError(
            f"the checkpoint's metadata has a malformed {_VERSIONS_KEY!r}: expected a JSON object "
            "that holds an object for each submodule"
        )
    versions = dict(stored)
    for new, old in origins.items() if stored else ():
        while new != old and new and old:
            (new, _, new_leaf), (old, _, old_leaf) = new.rpartition("."), old.rpartition(".")
            if old in stored:
                versions[new] = stored[old]
            if new_leaf != old_leaf:
                break
    return versions
