"""DCP's storage reader. The library joins a tensor's pieces, so DCP sees one chunk of each."""

import dataclasses
import io
import os
from collections.abc import Iterator
from typing import Any

import torch  # type: ignore[import-not-found, unused-ignore]
import torch.distributed.checkpoint as dcp  # type: ignore[import-not-found, unused-ignore]
from torch.distributed.checkpoint.metadata import (  # type: ignore[import-not-found, unused-ignore]
    TensorProperties,
)
from torch.distributed.checkpoint.planner import (  # type: ignore[import-not-found, unused-ignore]
    LoadItemType,
)

from ... import _frameworks, _native, _views
from ..._errors import Error, InvalidError
from ..._frameworks.base import Form
from ..._load import read_leaves
from ..._source import Source, open_checkpoint
from ..._stored_tree import SAVE_ID_KEY, Node, Path, StoredTree, is_tagged, mapping_items
from ..._ties import Ties
from ..storage import is_ordinary
from .common import completed, in_elements, overrides, refuse_pytorchs_own


def _is_tensor(node: Node) -> bool:
    return is_tagged(node, "tensor") and node[1] == "torch"


def _is_flattened(node: Node) -> bool:
    """Whether DCP would look inside a list that holds this."""
    if is_tagged(node, "list"):
        return any(map(_is_flattened, node[1:]))
    return _is_tensor(node) or is_tagged(node, "item") or mapping_items(node) is not None


def _flatten(node: Node, path: Path) -> Iterator[tuple[Path, Node]]:
    """The items, by DCP's rule."""
    if (children := mapping_items(node)) is not None:
        for key, child in children:
            yield from _flatten(child, (*path, str(key)))
    elif is_tagged(node, "list") and _is_flattened(node):
        for index, child in enumerate(node[1:]):
            yield from _flatten(child, (*path, index))
    else:
        yield path, node


def _describe_tensor(dtype: str, shape: tuple[int, ...]) -> Any:
    (like,) = _frameworks.named("torch").allocate_each(Form("meta", dtype, shape, None, 0), 1)
    chunk = dcp.ChunkStorageMetadata(torch.Size([0] * like.ndim), like.shape)
    return dcp.TensorStorageMetadata(TensorProperties(like.dtype), like.shape, [chunk])


def _have_same_bits(a: Any, b: Any) -> bool:
    return bool(torch.equal(*(t.reshape(-1).contiguous().view(torch.uint8) for t in (a, b))))


class _Opened:
    """A checkpoint as DCP's items."""

    def __init__(self, source: Source) -> None:
        if isinstance(source, str | os.PathLike):
            refuse_pytorchs_own(source, "load it with FileSystemReader")
        self.checkpoint = open_checkpoint(source)
        self.tree = StoredTree(self.checkpoint)
        items = self.tree.by_name(_flatten(self.tree.root, ()))
        self._paths = {name: path for name, (path, _) in items.items()}
        self._nodes = {
            name: node
            for name, (_, node) in items.items()
            if not _is_tensor(node) or node[2] in self.tree.kinds
        }

    def metadata(self) -> Any:
        stored = {name: node[2] for name, node in self._nodes.items() if _is_tensor(node)}
        views = self.checkpoint.views(list(stored.values()))
        items = {name: dcp.BytesStorageMetadata() for name in self._nodes}
        items |= {name: _describe_tensor(*views.describe(at)) for at, name in enumerate(stored)}
        return dcp.Metadata(items, planner_data=self._paths)

    def read_values(self, items: list[Any], planner: Any) -> None:
        """A planner takes values only as pickles. It gets new ones, and never a file's bytes."""
        nodes = [self._nodes[item.storage_index.fqn] for item in items]
        tensors = read_leaves(self.checkpoint, self.tree.kinds_in(nodes))
        for item, node in zip(items, nodes, strict=True):
            pickled = io.BytesIO()
            torch.save(self.tree.build(node, tensors), pickled)
            pickled.seek(0)
            planner.load_bytes(item, pickled)

    def read_tensors(self, items: list[Any], planner: Any) -> None:
        resolved = [planner.resolve_tensor(item) for item in items]
        targets = {str(at): tensor.detach() for at, tensor in enumerate(resolved)}
        ties = Ties(targets)
        firsts = {key: keys[0] for keys in ties.aliases() for key in keys[1:]}
        # One transfer cannot write the same memory twice, nor reach into a tensor subclass.
        indirect = {key for keys in ties.overlaps() for key in keys} | firsts.keys()
        indirect |= {key for key, target in targets.items() if not is_ordinary(target)}
        direct = [key for key in targets if key not in indirect]
        self._fill([items[int(key)] for key in direct], [targets[key] for key in direct])
        for key in sorted(indirect, key=int):
            item, target = items[int(key)], targets[key]
            values = torch.empty(target.shape, dtype=target.dtype, device=target.device)
            self._fill([item], [values])
            if key not in firsts or not is_ordinary(target):
                target.copy_(values)
            elif not _have_same_bits(values, target):
                raise InvalidError(
                    f"{items[int(firsts[key])].dest_index.fqn!r} and {item.dest_index.fqn!r} share "
                    "memory, but the checkpoint has different values for them"
                )
        for item, tensor in zip(items, resolved, strict=True):
            planner.commit_tensor(item, tensor)

    def _fill(self, items: list[Any], targets: list[Any]) -> None:
        sources = self.checkpoint.views([self._nodes[item.storage_index.fqn][2] for item in items])
        for at, item in enumerate(items):
            dtype, _ = sources.describe(at)
            starts, sizes = (in_elements(i, dtype) for i in (item.storage_offsets, item.lengths))
            sources.narrow(at, tuple(slice(a, a + n) for a, n in zip(starts, sizes, strict=True)))
        destinations = _views.Destinations(targets, [item.dest_index.fqn for item in items])
        transfer = _native.Transfer()
        transfer.add(destinations.views, sources)
        destinations.fill(transfer)


class Reader(dcp.StorageReader):  # type: ignore[misc, unused-ignore]
    """Loads, at any world size, what `Writer` saved or anything else that `load` opens."""

    __module__ = "tensorferry.torch.dcp"

    def __init__(self, path: Source) -> None:
        super().__init__()
        self._source = path
        self._opened: _Opened | None = None  # from the metadata until the data has been read
        self._failure: Error | None = None

    def reset(self, checkpoint_id: Source | None = None) -> None:
        if checkpoint_id is not None:
            self._source = checkpoint_id
        self._opened = self._failure = None

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: Source) -> bool:
        return bool(checkpoint_id)

    def read_metadata(self, *args: Any, **kwargs: Any) -> Any:
        """`dcp.load` hides a failure here and asks again, by rank. The next step then raises it."""
        if "rank" in kwargs and self._failure is not None:
            return dcp.Metadata({})
        self.reset()
        try:
            self._opened = _Opened(self._source)
            return self._opened.metadata()
        except Error as error:
            self._failure = error
            raise

    def set_up_storage_reader(
        self, metadata: Any, is_coordinator: bool, *args: Any, **kwargs: Any
    ) -> None:
        if self._failure is not None:
            raise self._failure

    def prepare_local_plan(self, plan: Any) -> Any:
        assert self._opened is not None
        return dataclasses.replace(plan, storage_data=self._opened.tree.metadata.get(SAVE_ID_KEY))

    def prepare_global_plan(self, plans: list[Any]) -> list[Any]:
        if len({plan.storage_data for plan in plans}) > 1:
            raise InvalidError(
                "the ranks have opened different checkpoints, as when a save replaces one meanwhile"
            )
        return plans

    def read_data(self, plan: Any, planner: Any) -> Any:
        opened, self._opened = self._opened, None
        assert opened is not None
        opened.read_values([i for i in plan.items if i.type == LoadItemType.BYTE_IO], planner)
        items = [item for item in plan.items if item.type != LoadItemType.BYTE_IO]
        # Another planner may hand out one buffer for every item.
        is_default = not overrides(
            planner, dcp.DefaultLoadPlanner, "resolve_tensor", "transform_tensor", "commit_tensor"
        )
        for batch in [items] if is_default else [[item] for item in items]:
            opened.read_tensors(batch, planner)
        opened.checkpoint.check_unchanged()
        return completed(None)
