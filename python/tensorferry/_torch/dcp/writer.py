"""DCP's storage writer. Each rank writes one safetensors file, and the coordinator the index."""

import math
import os
import uuid
from collections.abc import Mapping
from typing import Any

import torch  # type: ignore[import-not-found, unused-ignore]
import torch.distributed.checkpoint as dcp  # type: ignore[import-not-found, unused-ignore]
from torch.distributed.checkpoint.storage import (  # type: ignore[import-not-found, unused-ignore]
    WriteResult,
)

from ... import _native, _views
from ..._errors import InvalidError, UnsupportedError, about
from ..._stored_tree import SAVE_ID_KEY, Describer, Node, as_metadata, torch_node
from ..._values import FilePath, loaded_class
from .common import completed, in_elements, overrides, refuse_pytorchs_own
from .stager import Stager, are_staged, note_written


def _value_of(item: Any, planner: Any) -> Any:
    """The object of an item that is not a tensor. A planner hands that over as a pickle."""
    if not overrides(planner, dcp.DefaultSavePlanner, "resolve_data", "transform_object"):
        return planner.lookup_object(item.index)
    pickled = planner.resolve_data(item)
    pickled.seek(0)
    try:
        return torch.load(pickled, weights_only=False)  # this process has just made it
    except Exception as error:
        raise UnsupportedError(
            f'the planner gives "{item.index.fqn}" in another form than that of torch.save'
        ) from error


def _write_shard(
    names: list[str], tensors: list[Any], places: list[Any], path: str, is_durable: bool
) -> tuple[int, int]:
    """Gives the shard's number, and the size of its tensors."""
    views = _views.read(tensors, names)
    on_host = (bytes, bytearray, loaded_class("numpy", "ndarray"))
    others = [tensor for tensor in tensors if not isinstance(tensor, on_host)]
    # A background thread would otherwise follow the default stream of GPU 0, on every rank.
    is_ready = all(isinstance(tensor, torch.Tensor) for tensor in others) and are_staged(others)
    shard = _native.write_shard(views, places, os.fsencode(path), is_durable, is_ready)
    if is_ready:
        note_written(others)
    return shard, sum(_native.count_bytes(*views.describe(at)) for at in range(len(names)))


def _has_stored_piece(stored: Any) -> bool:
    """The commit finds a gap between pieces, but cannot miss a tensor that has none."""
    if math.prod(stored.size) == 0:
        return any(not any(chunk.offsets) for chunk in stored.chunks)
    return any(math.prod(chunk.sizes) > 0 for chunk in stored.chunks)


def _nest(items: Mapping[str, Node], paths: Mapping[str, Any]) -> dict[Any, Any] | None:
    """Dicts around the items, as their paths say. None if the ranks' state dicts disagree."""
    root: dict[Any, Any] = {}
    for name in paths:
        level: Any = root
        for depth, key in enumerate(paths[name], 1):
            if not isinstance(level, dict) or type(next(iter(level), key)) is not type(key):
                return None
            level = level.setdefault(key, items[name] if depth == len(paths[name]) else {})
        if level is not items[name]:
            return None
    return root


def _as_node(nested: Any) -> Node:
    if not isinstance(nested, dict):
        return nested
    if any(isinstance(key, int) for key in nested):
        return ["list", *(_as_node(nested.get(index)) for index in range(max(nested) + 1))]
    return ["dict", *(node for key in nested for node in (key, _as_node(nested[key])))]


def _tree_of(items: Mapping[str, Node], planner_data: Any) -> Node:
    """The default planner records where in the state dict each item was."""
    recorded = planner_data if isinstance(planner_data, Mapping) else {}
    paths = {
        name: path
        for name, path in recorded.items()
        if name in items and isinstance(path, tuple) and ".".join(map(str, path)) == name
    }
    paths |= {name: (name,) for name in items if name not in paths}
    return _as_node(_nest(items, paths) or items)


class Writer(Stager, dcp.StorageWriter):  # type: ignore[misc, unused-ignore]
    """Saves to a folder that all ranks see, which then holds the old checkpoint or the new one.

    It is also the stager of an `async_save` that is given no other. Without `durable` it does not
    wait for the disk: a kill is still safe, but a power cut is not.
    """

    __module__ = "tensorferry.torch.dcp"

    def __init__(self, path: FilePath, *, durable: bool = True) -> None:
        super().__init__()
        self._is_durable = durable
        self._save: object | None = None  # the coordinator's, from its plan to its commit
        self.reset(path)

    def reset(self, checkpoint_id: FilePath | None = None) -> None:
        if checkpoint_id is not None:
            path = os.fsdecode(checkpoint_id)
            # The working directory may change before a background save writes.
            is_local = self.validate_checkpoint_id(path)
            self.checkpoint_id = os.path.join(os.getcwd(), path) if is_local else path

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: FilePath) -> bool:
        return bool(checkpoint_id) and "://" not in os.fsdecode(checkpoint_id)

    def set_up_storage_writer(self, is_coordinator: bool, *args: Any, **kwargs: Any) -> None:
        self._save = None
        has_peers = torch.distributed.is_initialized() and torch.distributed.get_world_size() > 1
        if has_peers and not kwargs.get("use_collectives", True):
            raise InvalidError(
                "with use_collectives=False, no rank would know that a save is whole"
            )

    def prepare_local_plan(self, plan: Any) -> Any:
        return plan

    def prepare_global_plan(self, plans: list[Any]) -> list[Any]:
        """The plans stay as they are, since a planner that caches them would drop any addition."""
        refuse_pytorchs_own(self.checkpoint_id, "remove it, or give another folder")
        self._save = _native.begin_shards(os.fsencode(self.checkpoint_id), self._is_durable)
        return plans

    def write_data(self, plan: Any, planner: Any) -> Any:
        if not plan.items:
            return completed([])
        describer, values = Describer(), {}
        names, tensors = [], []
        places: list[Any] = []
        for item in plan.items:
            name = item.index.fqn
            if item.tensor_data is None:
                values[name] = ["item", describer.describe(_value_of(item, planner), name)]
                continue
            tensor = planner.resolve_data(item)
            whole, start = item.tensor_data.size, item.tensor_data.chunk.offsets
            names.append(name)
            tensors.append(tensor)
            places.append((in_elements(whole, tensor.dtype), in_elements(start, tensor.dtype)))
        if describer.obstacle is not None:
            raise describer.obstacle
        names += describer.tensors
        tensors += describer.tensors.values()
        places += [None] * len(describer.tensors)
        shard, nbytes = _write_shard(names, tensors, places, self.checkpoint_id, self._is_durable)
        return completed([WriteResult(plan.items[0].index, nbytes, (shard, values))])

    def finish(self, metadata: Any, results: list[list[Any]]) -> None:
        save, self._save = self._save, None
        if save is None:
            raise InvalidError("a Writer does one save at a time: wait, or make another")
        written = [result.storage_data for of_rank in results for result in of_rank]
        items = {name: node for _, values in written for name, node in values.items()}
        for name, stored in metadata.state_dict_metadata.items():
            if isinstance(stored, dcp.TensorStorageMetadata):
                if not _has_stored_piece(stored):
                    raise InvalidError(f"no rank of the save has any part of {about(name)}")
                items[name] = torch_node(name)
        texts = as_metadata(_tree_of(items, metadata.planner_data))
        texts |= {"format": "pt", SAVE_ID_KEY: uuid.uuid4().hex}
        shards = [shard for shard, _ in written]
        _native.commit_shards(save, shards, tuple(texts.items()), self._is_durable)
