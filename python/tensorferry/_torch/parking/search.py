"""Finding the storages of modules, optimizers and trees, and those among them to discard."""

import dataclasses
import fnmatch
import gc
import types
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch  # type: ignore[import-not-found, unused-ignore]

from ... import _frameworks
from ..._errors import InvalidError, UnsupportedError, about, abridge
from ..._tree import Tree
from ..storage import span_of, strided_parts

_NOT_SEARCHED = (type, types.ModuleType, types.FunctionType, types.MethodType)
_MODELS = (torch.nn.Module, torch.optim.Optimizer)
_TENSOR_OR_MODEL = (torch.Tensor, *_MODELS)
_DLPACK_CPU = 1


class _Sighting(NamedTuple):
    """A tensor of any framework, at one of the places where it was found."""

    name: str
    tensor: Any
    holders: tuple[int, ...]  # the ids of the objects on the way to it, other than containers


@dataclasses.dataclass(slots=True)
class Found:
    """A storage, and the tensors that were found on it."""

    storage: Any
    name: str
    tensors: list[Any] = dataclasses.field(default_factory=list)
    is_discarded: bool = False

    @property
    def dtype(self) -> Any:
        return max(self.tensors, key=torch.Tensor.numel).dtype


def _joined(prefix: str, key: object) -> str:
    return f"{prefix}.{key}" if prefix and key != "" else f"{prefix}{key}"


def _grad_of(tensor: Any) -> Any:
    return tensor.grad if tensor.is_leaf or tensor.retains_grad else None


def _attributes(node: Any, kind: type) -> list[tuple[str, Any]]:
    return [(key, value) for key, value in vars(node).items() if isinstance(value, kind)]


def _members(node: Any) -> Iterable[tuple[object, Any]]:
    """What an object holds that no tree looks inside."""
    if isinstance(node, torch.nn.Module):
        plain = _attributes(node, torch.Tensor)
        return [*node._parameters.items(), *node._buffers.items(), *plain, *node._modules.items()]
    if isinstance(node, torch.optim.Optimizer):
        parameters = (p for group in node.param_groups for p in group["params"])
        states = ((f"state.{at}", node.state.get(p)) for at, p in enumerate(parameters))
        return [*states, *_attributes(node, torch.optim.Optimizer)]  # it may wrap the real one
    return () if isinstance(node, _NOT_SEARCHED) else getattr(node, "__dict__", {}).items()


class _Search:
    def __init__(self, objects: Any, follows_to_models: bool) -> None:
        """`follows_to_models` is whether a module or an optimizer counts as part of any other
        object that refers to it.
        """
        self.sightings: list[_Sighting] = []
        self.shared: set[int] = set()  # objects that were searched at only one of their places
        self._follows_to_models = follows_to_models
        self._searched: dict[int, Any] = {}
        self._visit(objects, "", ())

    def _visit(self, node: Any, name: str, holders: tuple[int, ...]) -> None:
        if isinstance(node, _TENSOR_OR_MODEL):
            self._visit_leaf(node, name, holders)
        elif node is not None:
            tree = Tree(node)
            for key, leaf in zip(tree.names(), tree.leaves, strict=True):
                self._visit_leaf(leaf, _joined(name, key), holders)

    def _visit_leaf(self, leaf: Any, name: str, holders: tuple[int, ...]) -> None:
        if _frameworks.of(leaf) is not None:
            self.sightings.append(_Sighting(name, leaf, holders))
            if isinstance(leaf, torch.Tensor) and (grad := _grad_of(leaf)) is not None:
                self.sightings.append(_Sighting(_joined(name, "grad"), grad, (*holders, id(leaf))))
        elif id(leaf) not in holders and self._enters(leaf, holders):
            self._searched[id(leaf)] = leaf
            for member, child in _members(leaf):
                self._visit(child, _joined(name, member), (*holders, id(leaf)))

    def _enters(self, leaf: Any, holders: tuple[int, ...]) -> bool:
        """A model is searched under each of its names, and any other object once."""
        if isinstance(leaf, _MODELS):
            return self._follows_to_models or all(
                isinstance(self._searched[holder], _MODELS) for holder in holders
            )
        if id(leaf) in self._searched:
            self.shared.add(id(leaf))
        return id(leaf) not in self._searched


def _is_on_host(tensor: Any) -> bool:
    if isinstance(tensor, torch.Tensor):
        return bool(tensor.is_cpu or tensor.is_meta)
    return not hasattr(tensor, "__dlpack_device__") or tensor.__dlpack_device__()[0] == _DLPACK_CPU


def _storage_of(name: str, tensor: Any) -> Any:
    """None if the tensor has no memory."""
    if not isinstance(tensor, torch.Tensor):
        kind = f"{type(tensor).__module__}.{type(tensor).__name__}"
        raise UnsupportedError(f"{about(name)} is a {kind}, and only PyTorch's can be parked")
    if tensor.is_meta:
        return None
    if not (tensor.is_cpu or tensor.is_cuda) or tensor.layout != torch.strided:
        raise UnsupportedError(
            f"{about(name)} has the layout {tensor.layout} on {tensor.device}, and cannot be parked"
        )
    storage = tensor.untyped_storage()
    return storage if storage.nbytes() > 0 else None


def _names_matching(pattern: str, names: list[str]) -> list[str]:
    below = fnmatch.filter(names, pattern) + fnmatch.filter(names, f"{pattern}.*")
    if not below and pattern not in names:
        known = abridge(names) or "none"
        raise InvalidError(f"discard names {pattern!r}, but the tensors are: {known}")
    return [pattern, *below]


def _sort_out(objects: Any, discard: Any) -> tuple[list[_Sighting], list[_Sighting]]:
    """The sightings that want their tensor kept, and those that do not."""
    search = _Search(objects, follows_to_models=True)
    if discard is None:
        return search.sightings, []
    dropped = _Search(discard, follows_to_models=False).sightings  # a cache may refer to its model
    leaves, names = Tree(discard).leaves, [each.name for each in search.sightings]
    given, inside_given = set(map(id, leaves)), {id(each.tensor) for each in dropped}
    named = {name for x in leaves if isinstance(x, str) for name in _names_matching(x, names)}
    kept: list[_Sighting] = []
    for each in search.sightings:
        way = {*each.holders, id(each.tensor)}
        is_given = id(each.tensor) in inside_given and not given.isdisjoint(way)
        has_other_names = bool(way & search.shared - given) and id(each.tensor) not in given
        is_dropped = (is_given or each.name in named) and not has_other_names
        (dropped if is_dropped else kept).append(each)
    return kept, dropped


def _covers(tensors: list[Any], storage: Any) -> bool:
    """Whether each byte of the storage is an element of one of the tensors."""
    end = 0
    for span in sorted(span_of("", t) for t in tensors if t.numel() > 0 and not t.is_nested):
        if span.is_dense and span.begin <= end:
            end = max(end, span.end)
    return bool(end >= storage.nbytes())


def storages_of(objects: Any, discard: Any) -> list[Found]:
    """If any tensor is on a GPU, those on the host are left out.

    A storage is discarded only if all of it is, under every name that it was found by. The
    discarded ones come last.
    """
    kept, dropped = _sort_out(objects, discard)
    if not all(_is_on_host(each.tensor) for each in kept + dropped):
        kept, dropped = ([x for x in some if not _is_on_host(x.tensor)] for some in (kept, dropped))
    found: dict[int, Found] = {}
    for at, (name, tensor, _) in enumerate(kept + dropped):
        for part in strided_parts(tensor) if isinstance(tensor, torch.Tensor) else [tensor]:
            if (storage := _storage_of(name, part)) is None:
                continue
            if storage._cdata not in found:
                found[storage._cdata] = Found(storage, name, is_discarded=at >= len(kept))
            found[storage._cdata].tensors.append(part)
    for each in found.values():
        each.is_discarded = each.is_discarded and _covers(each.tensors, each.storage)
    return sorted(found.values(), key=lambda each: each.is_discarded)


def all_instances(*bases: type) -> list[Any]:
    """Those that Python's collector knows of, and the gradients of tensors. This takes a while."""
    kinds, unsearched = set(), list(bases)
    while unsearched:
        kinds.add(kind := unsearched.pop())
        unsearched += type.__subclasses__(kind)
    found = [x for x in gc.get_objects() if type(x) in kinds]
    grads = (_grad_of(x) for x in found if isinstance(x, torch.Tensor))
    return found + [grad for grad in grads if grad is not None]
