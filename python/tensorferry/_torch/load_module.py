"""Loading into a PyTorch module, with the meaning of `load_state_dict`.

Tensors that no hook or override can see are read straight into place. If any code customises the
load, `load_state_dict` then runs: on new tensors for the entries that such code sees, and for the
rest on the module's own tensors, which PyTorch does not copy onto themselves.
"""

import contextlib
import functools
import warnings
from collections import OrderedDict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch  # type: ignore[import-not-found, unused-ignore]

from .._conversion import find_scales
from .._errors import InvalidError, abridge
from .._load import LoadReport, Sources
from .._ties import Ties, conflict
from .._tree import Tree
from .materialise import Materialiser
from .module import torch_device
from .state import (
    EXTRA_STATE,
    edits_state,
    is_norm,
    overrides,
    own_tensors,
    read_versions,
    takes_extra_state,
    walk,
)
from .storage import check_agreement, has_loadable_shape, is_ordinary

_REFUSAL = "Error(s) in loading state_dict"


def _tensors_of(parts: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    return {p + name: t for p, part in parts for name, t in own_tensors(part).items()}


def _prefixes(name: str) -> Iterator[str]:
    """The prefix of each part that contains the name, starting with the root's."""
    yield ""
    at = 0
    while at := name.find(".", at) + 1:
        yield name[:at]


def _fits(values: Any, tensor: Any) -> bool:
    """Whether `load_state_dict` will copy `values` into `tensor`."""
    if not torch.is_tensor(values) or torch.nn.parameter.is_lazy(tensor) or values.is_meta:
        return False
    return has_loadable_shape(values, tensor)


def _nest_extra_state(state: dict[str, Any], key: str, part: Any) -> None:
    """Rebuilds extra state that is a tree of tensors, from a checkpoint that has only those."""
    leaves = {n.removeprefix(f"{key}."): t for n, t in state.items() if n.startswith(f"{key}.")}
    if not leaves:
        return
    current = part.get_extra_state()
    tree = Tree(current)
    if sorted(tree.names()) == sorted(leaves):
        state[key] = tree.rebuild([leaves[name] for name in tree.names()])
    elif isinstance(current, Mapping) and not any("." in name for name in leaves):
        state[key] = leaves
    else:
        return  # its form is unknown, so its names are reported
    for name in leaves:
        del state[f"{key}.{name}"]


class _Load:
    def __init__(self, module: Any, sources: Sources, device: str) -> None:
        self._module, self._sources, self._device = module, sources, torch_device(device)
        self._parts = list(walk(module))
        self._tensors = _tensors_of(self._parts)
        sources.match_packed(self._tensors)
        self._has_meta = any(tensor.is_meta for tensor in self._tensors.values())
        self._materialiser = Materialiser(module.modules() if self._has_meta else (), self._device)
        self._ties = Ties(self._tensors)
        self._has_post_hooks = any(part._load_state_dict_post_hooks for _, part in self._parts)
        self._custom_prefixes = self._find_custom_prefixes()
        self._indirect = self._find_indirect()
        # What `load_state_dict` copied: by name, the tensor and its values.
        self._copied: dict[str, tuple[Any, Any]] = {}
        # The tensors read for `load_state_dict` that no meta tensor has taken over yet.
        self._spares: set[Any] = set()
        # The quantized weights and scales among those, each with its name and its weight's.
        self._quantized: dict[Any, tuple[str, str]] = {}

    def _find_custom_prefixes(self) -> set[str]:
        """The prefixes of the parts whose own code may read or change any entry under them."""
        if overrides(self._module, "load_state_dict"):
            return {""}
        norms = {prefix for prefix, part in self._parts if is_norm(part)}
        mismatched = self._sources.origins.keys() ^ self._tensors.keys() if norms else set()
        outdated = {
            name[: name.rfind(".") + 1]
            for name in mismatched
            if name.endswith("num_batches_tracked") or name not in self._tensors
        }
        return (norms & outdated) | {
            prefix for prefix, part in self._parts if edits_state(part) or takes_extra_state(part)
        }

    def _is_custom(self, name: str) -> bool:
        return bool(self._custom_prefixes) and not self._custom_prefixes.isdisjoint(_prefixes(name))

    def _find_indirect(self) -> set[str]:
        """The names, of the module or the checkpoint, that are left to `load_state_dict`."""
        stored = self._sources.origins
        indirect = set(filter(self._is_custom, self._tensors.keys() | stored.keys()))
        indirect |= {name for name, tensor in self._tensors.items() if not is_ordinary(tensor)}
        holders = self._ties.holders(stored)
        for names in self._ties.overlaps():  # one transfer cannot write the same memory twice
            if sum(name in stored and name not in holders for name in names) > 1:
                indirect.update(names)
        for names in (*self._ties.aliases(), *self._ties.overlaps()):
            if not indirect.isdisjoint(names):
                indirect.update(names)
        return indirect

    def run(self, strict: bool) -> LoadReport:
        stored = self._sources.origins
        direct = {n: t for n, t in self._tensors.items() if n not in self._indirect}
        self._sources.drop_applied_scales(direct)
        holders = self._ties.holders(stored)
        supplied = {n: t for n, t in direct.items() if n in stored or n in holders}
        report = self._sources.report(
            [name for name in direct if name not in supplied],
            [name for name in stored if name not in direct and name not in self._indirect],
        )
        if strict and not self._has_post_hooks:  # a post-hook may excuse any name
            self._sources.require_match(report)

        real = {name: self._materialiser.real(tensor) for name, tensor in supplied.items()}
        self._sources.fill(real, self._ties, unwraps_scalars=True)
        for tensor in supplied.values():
            self._materialiser.put_in(tensor)

        if self._custom_prefixes or self._indirect or self._has_post_hooks:
            report = self._load_state_dict(real)
            if strict:
                self._sources.require_match(report)
        if self._has_meta:
            self._warn_of_meta(set(report.missing))
        return report

    def _load_state_dict(self, filled: dict[str, Any]) -> LoadReport:
        state = self._read_state(filled)
        with self._observing() as outcomes:
            try:
                returned = self._module.load_state_dict(state, strict=False)
            except RuntimeError as error:
                if type(error) is RuntimeError and str(error).startswith(_REFUSAL):
                    raise InvalidError(f"{self._sources.checkpoint.name()}: {error}") from None
                raise
        # An override of load_state_dict may return nothing.
        missing, unexpected = returned or (outcomes[-1] if outcomes else ([], []))
        self._check_ties()
        for name in self._ties.holders(self._copied):
            self._materialiser.put_in(self._tensors[name])
        if missing:  # the ties are found again, since a hook may have made or undone some
            held = Ties(_tensors_of(walk(self._module))).holders(self._copied)
            missing = [name for name in missing if name not in held]
        return self._sources.report(missing, unexpected)

    def _read_state(self, filled: dict[str, Any]) -> dict[str, Any]:
        stored = self._sources.origins
        read = self._sources.read([name for name in stored if name in self._indirect], self._device)
        self._spares = set(read.values())
        self._quantized = {
            read[name]: (name, weight)
            for name, weight in self._sources.quantized().items()
            if name in read
        }
        # An unexpected entry that no custom code sees is only there to be reported.
        state: Any = OrderedDict((name, read.get(name, filled.get(name))) for name in stored)
        state._metadata = read_versions(self._sources.checkpoint.metadata() or {}, stored)
        nested = {n.partition(f"{EXTRA_STATE}.")[0] for n in read}
        takers = {prefix: part for prefix, part in self._parts if takes_extra_state(part)}
        subtrees = self._sources.read_subtrees(EXTRA_STATE, self._device) if takers else {}
        for prefix, part in takers.items():
            if (key := prefix + EXTRA_STATE) in subtrees:
                value, names = subtrees[key]
                for name in names:
                    state.pop(name, None)
                state[key] = value
            elif prefix in nested:
                _nest_extra_state(state, key, part)
        return state  # type: ignore[no-any-return]

    @contextlib.contextmanager
    def _observing(self) -> Iterator[list[Any]]:
        """Adds hooks that run after the module's own. Gives a list that receives the outcome."""
        outcomes: list[Any] = []
        hooks: list[tuple[Any, Any]] = [
            (part._load_state_dict_pre_hooks, functools.partial(self._before_copies, part))
            for _, part in self._parts
        ]
        hooks.append((self._module._load_state_dict_post_hooks, lambda _, o: outcomes.append(o)))
        try:
            for registered, hook in hooks:
                registered[self] = hook
            yield outcomes
        finally:
            for registered, _ in hooks:
                registered.pop(self, None)

    def _before_copies(self, part: Any, state: dict[str, Any], prefix: str, *_: Any) -> None:
        """Notes what PyTorch is about to copy into a part, and gives its meta tensors memory."""
        if self._quantized:
            self._cast_quantized(part, state, prefix)
        for name, tensor in own_tensors(part).items():
            values = state.get(prefix + name)
            if not _fits(values, tensor):
                continue
            if tensor.is_meta:
                real = self._materialiser.real(tensor, values if values in self._spares else None)
                self._spares.discard(values)
                self._materialiser.put_in(tensor)
                setattr(part, name, tensor := real)  # a hook may have made the meta tensor
            self._copied[prefix + name] = (tensor, values)

    def _cast_quantized(self, part: Any, state: dict[str, Any], prefix: str) -> None:
        """Does the casts of a part's weights and scales, in which PyTorch would ignore the scales.

        A hook may have renamed the entries, so they are known by their identity.
        """
        own = {prefix + name: tensor for name, tensor in own_tensors(part).items()}
        entries = {
            key: values
            for key, values in state.items()
            if "." not in key.removeprefix(prefix) and torch.is_tensor(values)
        }
        found = {key: self._quantized[t] for key, t in entries.items() if t in self._quantized}
        keys = list(entries)
        scales = {keys[at] for at in find_scales(list(entries.values()), keys)}
        if any(key in own and key not in found for key in scales):
            return  # a hook has made the module a scale of its own, which goes with the codes
        dtypes = {key: own[key].dtype for key in found if key in own}
        cast = {found[key][0] for key, dtype in dtypes.items() if dtype != state[key].dtype}
        if not cast:
            return
        targets = {}
        for key, dtype in dtypes.items():
            name, _ = found[key]
            shape = (own if self._sources.is_packed(name) else state)[key].shape
            targets[name] = state[key].new_empty(shape, dtype=dtype)
        self._sources.fill(targets, Ties(targets))
        for key, (name, weight) in found.items():
            if name in cast:
                state[key] = targets[name]
            elif name not in targets and weight in cast:
                del state[key]

    def _check_ties(self) -> None:
        """Refuses ties that got different values. A hook may change those, so this is last."""
        copied = {n: pair for n, pair in self._copied.items() if pair[0] is not pair[1]}
        ties = Ties({name: tensor for name, (tensor, _) in copied.items()})
        for names in (*ties.aliases(), *ties.overlaps()):
            targets, values = ({n: copied[n][side] for n in names} for side in (0, 1))
            if not is_ordinary(targets[names[0]]):
                for name in names[1:]:
                    if not torch.equal(values[name], values[names[0]]):
                        raise conflict(names[0], name)
            elif targets[names[0]].numel() > 0:
                check_agreement(targets, values)

    def _warn_of_meta(self, reported: set[str]) -> None:
        named = (*self._module.named_parameters(), *self._module.named_buffers())
        if left := [name for name, tensor in named if tensor.is_meta and name not in reported]:
            message = f"no checkpoint holds {abridge(left)}, which stay on the meta device"
            warnings.warn(message, RuntimeWarning, stacklevel=5)


def load_into_module(module: Any, sources: Sources, strict: bool, device: str) -> LoadReport:
    return _Load(module, sources, device).run(strict)
