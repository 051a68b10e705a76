"""Finding the storages of modules, optimizers and trees, and those among them to discard."""

import dataclasses
import fnmatch
import gc
import types
from collections.abc import Iterable, Iterator
from typing import Any

import torch  # type: ignore[import-not-found, unused-ignore]

from ... import _frameworks
from ..._errors import InvalidError, UnsupportedError, about, abridge
from ..._tree import Tree
from ..storage import span_of

_NOT_SEARCHED = (type, types.ModuleType, types.FunctionType, types.MethodType)
_MODELS = (torch.nn.Module, torch.optim.Optimizer)
_SPARSE_PARTS = {
    torch.sparse_coo: ("_indices", "_values"),
    torch.sparse_csr: ("crow_indices", "col_indices", "values"),
    torch.sparse_bsr: ("crow_indices", "col_indices", "values"),
    torch.sparse_csc: ("ccol_indices", "row_indices", "values"),
    torch.sparse_bsc: ("ccol_indices", "row_indices", "values"),
}
_DLPACK_CPU = 1

Named = list[tuple[str, Any]]


@dataclasses.dataclass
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


def _attributes(node: Any, kind: type) -> Named:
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
    """Lists the tensors of any framework, with their names."""

    def __init__(self, objects: Any, follows_to_models: bool) -> None:
        """`follows_to_models` is whether a module or an optimizer counts as part of any other
        object that refers to it.
        """
        self.named: Named = []
        self._follows_to_models = follows_to_models
        self._seen: dict[int, Any] = {}
        self._visit(objects, "", ())

    def _visit(self, node: Any, name: str, holders: tuple[Any, ...]) -> None:
        tree = Tree(node)
        for key, leaf in zip(tree.names(), tree.leaves, strict=True):
            path = _joined(name, key)
            if _frameworks.of(leaf) is not None:
                self.named.append((path, leaf))
                if isinstance(leaf, torch.Tensor) and (grad := _grad_of(leaf)) is not None:
                    self.named.append((_joined(path, "grad"), grad))
            elif self._enters(leaf, holders):
                self._seen[id(leaf)] = leaf
                for member, child in _members(leaf):
                    self._visit(child, _joined(path, member), (*holders, leaf))

    def _enters(self, leaf: Any, holders: tuple[Any, ...]) -> bool:
        """A module that is shared is searched under each of its names."""
        if not isinstance(leaf, _MODELS):
            return id(leaf) not in self._seen
        is_held = self._follows_to_models or all(isinstance(x, _MODELS) for x in holders)
        return is_held and not any(leaf is holder for holder in holders)


def _plain_parts(tensor: Any) -> Iterator[Any]:
    """The tensors that hold this one's values: itself, unless it is sparse or wraps others."""
    if hasattr(tensor, "__tensor_flatten__"):
        for attribute in tensor.__tensor_flatten__()[0]:
            if isinstance(inner := getattr(tensor, attribute), torch.Tensor):
                yield from _plain_parts(inner)
    elif tensor.layout in _SPARSE_PARTS:
        yield from (getattr(tensor.detach(), part)() for part in _SPARSE_PARTS[tensor.layout])
    else:
        yield tensor


def _is_on_host(tensor: Any) -> bool:
    if isinstance(tensor, torch.Tensor):
        return bool(tensor.is_cpu or tensor.is_meta)
    return not hasattr(tensor, "__dlpack_device__") or tensor.__dlpack_device__()[0] == _DLPACK_CPU


def _storage_of(name: str, tensor: Any) -> Any:
    if not isinstance(tensor, torch.Tensor):
        kind = f"{type(tensor).__module__}.{type(tensor).__name__}"
        raise UnsupportedError(f"{about(name)} is a {kind}, and only PyTorch's can be parked")
    if not (tensor.is_cpu or tensor.is_cuda) or tensor.layout != torch.strided:
        raise UnsupportedError(
            f"{about(name)} has the layout {tensor.layout} on {tensor.device}, and cannot be parked"
        )
    return tensor.untyped_storage()


def _matching(named: Named, discard: Any) -> Named:
    """The tensors that the strings in `discard` name."""
    chosen = []
    for pattern in (leaf for leaf in Tree(discard).leaves if isinstance(leaf, str)):
        matching = [
            (name, tensor)
            for name, tensor in named
            if name == pattern
            or any(fnmatch.fnmatchcase(name, form) for form in (pattern, f"{pattern}.*"))
        ]
        if not matching:
            known = abridge([name for name, _ in named]) or "none"
            raise InvalidError(f"discard names {pattern!r}, but the tensors are: {known}")
        chosen += matching
    return chosen


def covers(tensors: list[Any], storage: Any) -> bool:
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
    named = _Search(objects, follows_to_models=True).named
    chosen = _Search(discard, follows_to_models=False).named  # a cache may refer to its model
    given = {id(tensor) for _, tensor in chosen}
    chosen += _matching(named, discard)
    chosen_names = {(name, id(tensor)) for name, tensor in chosen}
    if not all(_is_on_host(tensor) for _, tensor in named + chosen):
        named, chosen = ([x for x in some if not _is_on_host(x[1])] for some in (named, chosen))
    found: dict[int, Found] = {}
    kept: set[int] = set()
    for name, tensor in named + chosen:
        for part in _plain_parts(tensor) if isinstance(tensor, torch.Tensor) else [tensor]:
            if (
                getattr(part, "is_meta", False)
                or (storage := _storage_of(name, part)).nbytes() == 0
            ):
                continue
            found.setdefault(storage._cdata, Found(storage, name)).tensors.append(part)
            if id(tensor) not in given and (name, id(tensor)) not in chosen_names:
                kept.add(storage._cdata)
    for key, each in found.items():
        each.is_discarded = key not in kept and covers(each.tensors, each.storage)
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
