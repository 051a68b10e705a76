"""`load` and `load_into`."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal, NamedTuple, TypeAlias, overload

from . import _frameworks, _native, _views
from ._casts import Casts, Reading, check_slices, open_views
from ._conversion import Conversion
from ._errors import InvalidError, UnsupportedError, abridge
from ._frameworks.base import Framework, Memory
from ._results import Destination, Results
from ._source import Source, open_checkpoint
from ._stored_tree import BYTE_TYPES, TREE_KEY, StoredTree, find_nodes
from ._ties import Ties, conflict
from ._values import read_device, read_float_dtype

Rename: TypeAlias = Mapping[str, str | None] | Callable[[str], str | None]


class LoadReport(NamedTuple):
    missing: list[str]
    """The tensors that got nothing."""
    unexpected: list[str]
    """The names in the file that went nowhere, and that `rename` did not drop."""


def device_for(name: str, devices: Mapping[str, Any]) -> Any:
    key = name
    while key and key not in devices:
        key = key.rpartition(".")[0]
    if key not in devices:
        raise InvalidError(
            f"no device is given for {name!r}: add that name or a prefix of it to device=, or a "
            'default under the key ""'
        )
    return devices[key]


def plan_reads(
    checkpoint: _native.Checkpoint,
    readings: Mapping[str, Reading],
    device: Any,
    framework: Framework,
    slices: Mapping[str, Any],
    keeps_views: bool = True,
) -> tuple[dict[str, Any], _native.Transfer]:
    """Gives new tensors, and the transfer that fills them.

    With `keeps_views`, whole tensors have their stored strides and share what they share there.
    A decoded weight is always row-major, in memory of its own.
    """
    is_spread = isinstance(device, Mapping)
    devices = {key: read_device(d) for key, d in (device if is_spread else {"": device}).items()}
    groups: dict[tuple[str, str | None], list[str]] = {}
    for name, reading in readings.items():
        place = device_for(name, devices) if is_spread else devices[""]
        groups.setdefault((place, reading.dtype), []).append(name)

    loaded: dict[str, Any] = dict.fromkeys(readings)
    apart = {*slices, *(reading.stored for reading in readings.values() if reading.is_decoded)}
    transfer = _native.Transfer()
    for (place, cast), group in groups.items():
        views = open_views(checkpoint, {name: readings[name] for name in group}, slices)
        to = Destination.choose(framework, place)
        as_strided = to.framework.as_strided if keeps_views else None
        parts = views.merge_overlaps(apart, cast) if as_strided else []
        new = Results(views, group, to, Memory.OWN)
        for indexes, stored, shape, _, _ in views.kinds():
            new.place(indexes, stored, shape, None, Conversion(cast))
        new.add_to(transfer)
        results = new.collect(group)
        loaded.update(zip(group, results, strict=True))
        if as_strided:
            for index, vector, shape, strides, offset in parts:
                loaded[group[index]] = as_strided(results[vector], shape, strides, offset)
    return loaded, transfer


def read_tensors(
    checkpoint: _native.Checkpoint,
    readings: Mapping[str, Reading],
    device: Any,
    framework: Framework,
    slices: Mapping[str, Any],
    keeps_views: bool = True,
) -> dict[str, Any]:
    loaded, transfer = plan_reads(checkpoint, readings, device, framework, slices, keeps_views)
    transfer.run()
    return loaded


def read_leaves(
    checkpoint: _native.Checkpoint,
    kinds: Mapping[str, str],
    device: Any = "cpu",
    cast: str | None = None,
    slices: Mapping[str, Any] | None = None,
    framework: str | None = None,
) -> dict[str, Any]:
    """Reads a tree's tensors, each as the kind of object that was saved. Gives them by name."""
    groups: dict[str, dict[str, Reading]] = {}
    for name, reading in Casts(checkpoint, cast).choose(kinds, slices or {}).items():
        kind = kinds[reading.stored]
        groups.setdefault(kind if kind in BYTE_TYPES else framework or kind, {})[name] = reading
    leaves = {}
    for kind, readings in groups.items():
        stays_on_host = kind in BYTE_TYPES or (kind == "numpy" and framework is None)
        maker = _frameworks.named("ferry" if kind in BYTE_TYPES else kind)
        place = "cpu" if stays_on_host else device
        for name, tensor in read_tensors(checkpoint, readings, place, maker, slices or {}).items():
            leaves[readings[name].stored] = (
                BYTE_TYPES[kind](tensor) if kind in BYTE_TYPES else tensor
            )
    return leaves


def _load_tree(checkpoint: _native.Checkpoint, *how: Any) -> Any:
    if left_out := list(checkpoint.left_out()):
        raise UnsupportedError(
            f"{checkpoint.name()} is not safetensors, so its tree would lack {abridge(left_out)}: "
            "load its tensors without tree=True"
        )
    stored = StoredTree(checkpoint)
    stored.refuse_lost_keys()
    return stored.build(stored.root, read_leaves(checkpoint, stored.kinds, *how))


@overload
def load(
    path: Source,
    device: Any = ...,
    *,
    dtype: Any = ...,
    names: Iterable[str] | None = ...,
    slices: Mapping[str, Any] | None = ...,
    framework: str | None = ...,
    tree: Literal[False] = ...,
) -> dict[str, Any]: ...


@overload
def load(
    path: Source,
    device: Any = ...,
    *,
    dtype: Any = ...,
    names: None = ...,
    slices: Mapping[str, Any] | None = ...,
    framework: str | None = ...,
    tree: bool,
) -> Any: ...


def load(
    path: Source,
    device: Any = "cpu",
    *,
    dtype: Any = None,
    names: Iterable[str] | None = None,
    slices: Mapping[str, Any] | None = None,
    framework: str | None = None,
    tree: bool = False,
) -> Any:
    """Loads a checkpoint's tensors: all of them, or `names`.

    `path` is a safetensors, PyTorch, GGUF or NumPy file, a shard index or a model folder. It may
    also be a URL (http, https, s3 or hf), a file's bytes, or a seekable binary file.

    `device` may be a mapping from names, or their dotted prefixes, to devices. `slices` maps a
    name to the part to load, as an index such as `numpy.s_[:, 0:512]`.

    `dtype` applies to floats other than scales. It decodes quantized weights: GGUF's blocks,
    float8, MXFP4 and NVFP4. Their scales are then left out, and their slices count values. A weight
    that is quantized in another way loads only with no `dtype`.

    The result is a flat dict of PyTorch's tensors, or those of `framework`. With `tree` it is the
    whole tree that was saved, whose tensors are by default of the frameworks that they were of.
    """
    cast = read_float_dtype(dtype, "a checkpoint")
    if tree:
        if names is not None:
            raise InvalidError("a tree is loaded whole: give names= or tree=True, not both")
        return _load_tree(open_checkpoint(path), device, cast, slices, framework)
    maker = _frameworks.named(framework or "torch")
    checkpoint = open_checkpoint(path)
    readings = Casts(checkpoint, cast).choose(names, slices or {})
    return read_tensors(checkpoint, readings, device, maker, slices or {})


def _apply_rename(stored: list[str], rename: Rename | None) -> dict[str, str]:
    """From each target's name to the stored one."""
    if not (rename is None or callable(rename) or isinstance(rename, Mapping)):
        raise UnsupportedError(f"rename= must be a dict or a function, not {rename!r}")
    origins: dict[str, str] = {}
    for name in stored:
        new = rename(name) if callable(rename) else (rename or {}).get(name, name)
        if new is not None and origins.setdefault(new, name) != name:
            raise InvalidError(
                f"rename= gives {new!r} for both {origins[new]!r} and {name!r}: give one of them "
                "another name, or None to skip it"
            )
    return origins


class Sources:
    """A checkpoint's tensors, sliced as asked, under the names that their targets have."""

    def __init__(self, path: Source, rename: Rename | None, slices: Mapping[str, Any]) -> None:
        self.checkpoint = open_checkpoint(path)
        stored = self.checkpoint.names()
        # The weights whose codes are not floats, and so are decoded whenever they are cast.
        self._packed = {
            name: decodable
            for name, decodable in self.checkpoint.decodable().items()
            if not _native.is_float(decodable[1])
        }
        self._decoded: dict[str, str | None] = {}  # the dtype of each of those that is cast
        check_slices(slices, [*stored, *(name for name, _ in self._packed.values())])
        self._slices, self._rename = slices, rename
        self.origins = _apply_rename(stored, rename)
        self._weights = self.checkpoint.scales()

    def quantized(self) -> dict[str, str]:
        """From the name of each quantized weight, and of each of its scales, to the weight's."""
        weights = self._weights | {name: name for name in self._packed}
        new_names = {stored: name for name, stored in self.origins.items()} if weights else {}
        return {
            new_names[stored]: new_names[weight]
            for scale, weight in weights.items()
            for stored in (scale, weight)
            if stored in new_names and weight in new_names
        }

    def is_packed(self, name: str) -> bool:
        return self.origins.get(name) in self._packed

    def match_packed(self, targets: Mapping[str, Any]) -> None:
        """Pairs packed weights with the targets of their values, and forgets their scales."""
        for name in [n for n in self.origins if self.is_packed(n) and n not in targets]:
            new = self._name_of_values(name)
            if new is not None and new in targets and new not in self.origins:
                self.origins[new] = self.origins.pop(name)
        self._choose_decoded(targets)
        for name, stored in list(self.origins.items() if self._decoded else ()):
            if name not in targets and self._weights.get(stored) in self._decoded:
                del self.origins[name]

    def _name_of_values(self, name: str) -> str | None:
        stored = self.origins[name]
        decoded, _ = self._packed[stored]
        if isinstance(self._rename, Mapping) and decoded in self._rename:
            return self._rename[decoded]
        return name.removesuffix(stored.removeprefix(decoded))

    def _choose_decoded(self, targets: Mapping[str, Any]) -> None:
        for name in filter(self.is_packed, targets if self._packed else ()):
            stored, dtype = self.origins[name], _views.dtype_of(targets[name], name)
            if dtype != self._packed[stored][1]:
                self._decoded[stored] = dtype
            else:
                self._decoded.pop(stored, None)

    def _readings(self, names: list[str]) -> dict[str, Reading]:
        """By the names that `slices` knows."""
        return {
            self._packed[stored][0] if stored in self._decoded else stored: Reading(
                stored, self._decoded.get(stored), stored in self._decoded
            )
            for stored in map(self.origins.__getitem__, names)
        }

    def drop_applied_scales(self, targets: Mapping[str, Any]) -> None:
        """Forgets each scale that has no target, if `fill` is to multiply it into its weight."""
        for name, weight in self.quantized().items():
            if name not in targets and weight in targets:
                stored, _ = self.checkpoint.views([self.origins[weight]]).describe(0)
                if _views.dtype_of(targets[weight], weight) != stored:
                    del self.origins[name]

    def _views(self, names: list[str]) -> _native.Views:
        return open_views(self.checkpoint, self._readings(names), self._slices)

    def read(self, names: list[str], device: str) -> dict[str, Any]:
        """Reads the tensors into new ones of PyTorch."""
        read = read_tensors(
            self.checkpoint,
            self._readings(names),
            device,
            _frameworks.named("torch"),
            self._slices,
            keeps_views=False,
        )
        return dict(zip(names, read.values(), strict=True))

    def read_subtrees(self, ending: str, device: str) -> dict[str, tuple[Any, list[str]]]:
        """Each part of the stored tree whose name has this ending, with its tensors' names."""
        if TREE_KEY not in (self.checkpoint.metadata() or {}):
            return {}
        tree, subtrees = StoredTree(self.checkpoint), {}
        found = tree.by_name(find_nodes(tree.root, ending))
        for name, stored in _apply_rename(list(found), self._rename).items():
            _, node = found[stored]
            kinds = tree.kinds_in([node])
            value = tree.build(node, read_leaves(self.checkpoint, kinds, device))
            subtrees[name] = value, list(_apply_rename(list(kinds), self._rename))
        return subtrees

    def fill(self, targets: dict[str, Any], ties: Ties, unwraps_scalars: bool = False) -> None:
        """Writes each target that the checkpoint has. Memory that several share is written once.

        With `unwraps_scalars`, a scalar takes a stored tensor of shape [1].
        """
        self._choose_decoded(targets)
        holders = ties.holders(self.origins)
        self._check_ties(targets, ties, holders)
        names = [name for name in targets if name in self.origins and name not in holders]
        sources = self._views(names)
        for index, name in enumerate(names if unwraps_scalars else ()):
            if targets[name].ndim == 0 and sources.describe(index)[1] == (1,):
                sources.narrow(index, 0)
        destinations = _views.Destinations([targets[name] for name in names], names)
        transfer = _native.Transfer()
        transfer.add(destinations.views, sources)
        destinations.fill(transfer)

    def _check_ties(self, targets: dict[str, Any], ties: Ties, holders: dict[str, str]) -> None:
        """Refuses values that would be lost because another name's go to the same memory."""
        parts: dict[str, list[str]] = {}
        for name, holder in holders.items():
            if name not in self.origins or name not in targets:
                continue
            if ties.are_aliases(name, holder):
                dtype, _ = _views.read([targets[name]], [name]).describe(0)
                if not self._views([holder, name]).are_equal(dtype):
                    raise conflict(holder, name)
            else:
                parts.setdefault(holder, [holder]).append(name)
        for names in parts.values():
            from ._torch.storage import check_agreement

            check_agreement({name: targets[name] for name in names}, self.read(names, "cpu"))

    def report(self, missing: Iterable[str], unexpected: Iterable[str]) -> LoadReport:
        """Gives the unexpected names as the checkpoint has them."""
        return LoadReport(list(missing), [self.origins.get(name, name) for name in unexpected])

    def require_match(self, report: LoadReport) -> None:
        faults = [f"it lacks {abridge(report.missing)}"] if report.missing else []
        faults += [f"nothing takes its {abridge(report.unexpected)}"] if report.unexpected else []
        if faults:
            raise InvalidError(
                f"{self.checkpoint.name()} does not match: {', and '.join(faults)}. Missing and "
                "unexpected names need rename=, or strict=False"
            )


def load_into(
    tensors_or_module: Any,
    path: Source,
    *,
    strict: bool = True,
    rename: Rename | None = None,
    slices: Mapping[str, Any] | None = None,
    device: Any = "cpu",
) -> LoadReport:
    """Fills existing tensors from a checkpoint, casting to their dtypes. Nested keys join by dots.

    `rename` maps a name in the file to a tensor's name, or to None to drop it. `slices` goes by
    the names in the file. Of tied tensors the file need hold only one, and if it holds several
    they must be equal. Names, shapes and ties are checked before any write.

    A quantized weight that goes to a float of 16 bits or more is decoded, as by `load`, unless it
    is float8 and its scale has a target too. Any other cast of a quantized weight is refused, as
    is one that rounds a scale.

    A module is loaded as by `load_state_dict`: its hooks and overrides run, and the entries that
    they see are checked only then. Those entries are read onto `device`, which is also where the
    module's meta tensors are created.
    """
    if _frameworks.is_module(tensors_or_module):
        from ._torch.load_module import load_into_module

        sources = Sources(path, rename, slices or {})
        return load_into_module(tensors_or_module, sources, strict, read_device(device))

    targets = _views.named_tensors(tensors_or_module)
    sources, ties = Sources(path, rename, slices or {}), Ties(targets)
    sources.match_packed(targets)
    sources.drop_applied_scales(targets)
    holders = ties.holders(sources.origins)
    report = sources.report(
        [name for name in targets if name not in sources.origins and name not in holders],
        [name for name in sources.origins if name not in targets],
    )
    if strict:
        sources.require_match(report)
    sources.fill(targets, ties)
    return report
