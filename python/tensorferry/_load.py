"""`load` and `load_into`."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple, TypeAlias

from . import _frameworks, _native, _views
from ._conversion import Conversion, Fitter
from ._errors import InvalidError, abridge
from ._frameworks.base import Framework, Memory
from ._results import Destination, Results
from ._values import FilePath, read_device, read_float_dtype

Rename: TypeAlias = Mapping[str, str | None] | Callable[[str], str | None]


class LoadReport(NamedTuple):
    missing: list[str]
    """The tensors that got nothing."""
    unexpected: list[str]
    """The names in the file that went nowhere, and that `rename` did not drop."""


def _open_views(
    checkpoint: _native.Checkpoint, names: list[str], slices: Mapping[str, Any]
) -> _native.Views:
    views = checkpoint.views(names)
    for index, name in enumerate(names):
        if name in slices:
            views.narrow(index, slices[name])
    return views


def _check_slices(slices: Mapping[str, Any], known: Iterable[str]) -> None:
    if slices and (unknown := sorted(slices.keys() - known)):
        raise InvalidError(f"slices= has {abridge(unknown)}, which the checkpoint lacks")


def _device_for(name: str, devices: Mapping[str, Any]) -> Any:
    key = name
    while key and key not in devices:
        key = key.rpartition(".")[0]
    if key not in devices:
        raise InvalidError(f'no device is given for {name!r}, nor a default under the key ""')
    return devices[key]


def read_tensors(
    checkpoint: _native.Checkpoint,
    names: list[str],
    device: Any,
    framework: Framework,
    slices: Mapping[str, Any],
    dtype: str | None = None,
) -> dict[str, Any]:
    if isinstance(device, Mapping):
        devices = {key: read_device(value) for key, value in device.items()}
        groups: dict[str, list[str]] = {}
        for name in names:
            groups.setdefault(_device_for(name, devices), []).append(name)
    else:
        groups = {read_device(device): names}

    loaded: dict[str, Any] = dict.fromkeys(names)
    transfer = _native.Transfer()
    fitter = Fitter(is_singled_out=False)
    for place, group in groups.items():
        views = _open_views(checkpoint, group, slices)
        new = Results(views, group, Destination.choose(framework, place), Memory.OWN)
        for indexes, stored, shape, _, _ in views.kinds():
            new.place(indexes, stored, shape, None, fitter.fit(Conversion(dtype), stored, shape))
        new.add_to(transfer)
        loaded.update(zip(group, new.collect(group), strict=True))
    transfer.run()
    return loaded


def load(
    path: FilePath,
    device: Any = "cpu",
    *,
    dtype: Any = None,
    names: Iterable[str] | None = None,
    slices: Mapping[str, Any] | None = None,
    framework: str = "torch",
) -> dict[str, Any]:
    """Loads a safetensors file, a shard index or a model folder: all its tensors, or `names`.

    `device` may be a mapping from names, or their dotted prefixes, to devices. `dtype` applies to
    floats. `slices` maps a name to the part to load, as an index such as `numpy.s_[:, 0:512]`.
    """
    maker, cast = _frameworks.named(framework), read_float_dtype(dtype, "a checkpoint")
    checkpoint = _native.Checkpoint(path)
    stored = checkpoint.names()
    wanted = stored if names is None else [names] if isinstance(names, str) else names
    _check_slices(slices or {}, stored)
    return read_tensors(checkpoint, list(dict.fromkeys(wanted)), device, maker, slices or {}, cast)


def _apply_rename(stored: list[str], rename: Rename | None) -> dict[str, str]:
    """From each target's name to the stored one."""
    origins: dict[str, str] = {}
    for name in stored:
        new = rename(name) if callable(rename) else (rename or {}).get(name, name)
        if new is not None and origins.setdefault(new, name) != name:
            raise InvalidError(f"rename= gives {new!r} for both {origins[new]!r} and {name!r}")
    return origins


def find_ties(tensors: dict[str, Any]) -> list[list[str]]:
    """The names of each distinct tensor."""
    by_identity: dict[int, list[str]] = {}
    for name, tensor in tensors.items():
        by_identity.setdefault(id(tensor), []).append(name)
    real = [names for names in by_identity.values() if not _is_meta(tensors[names[0]])]
    views = _views.read([tensors[names[0]] for names in real], [names[0] for names in real])
    for index, first in views.twins():
        real[first] += real[index]
        real[index].clear()
    return [names for names in by_identity.values() if names]


def _is_meta(tensor: Any) -> bool:
    return getattr(tensor, "is_meta", False) is True


def _check_strictly(report: LoadReport, path: FilePath) -> None:
    faults = [f"it lacks {abridge(report.missing)}"] if report.missing else []
    faults += [f"nothing takes its {abridge(report.unexpected)}"] if report.unexpected else []
    if faults:
        raise InvalidError(
            f"{path!s} does not match: {', and '.join(faults)}. Missing and unexpected names "
            "need rename=, or strict=False"
        )


def load_into(
    tensors_or_module: Any,
    path: FilePath,
    *,
    strict: bool = True,
    rename: Rename | None = None,
    slices: Mapping[str, Any] | None = None,
    device: Any = "cpu",
) -> LoadReport:
    """Fills existing tensors from a checkpoint, casting to their dtypes. Nested keys join by dots.

    `rename` maps a name in the file to a tensor's name, or to None to drop it. `slices` goes by
    the names in the file. Of tied tensors, the file need hold only one. A module's tensors that
    are on the meta device are created on `device`. Names and shapes are checked before any write.
    """
    materialiser = None
    if _frameworks.is_module(tensors_or_module):
        from ._module import Materialiser, own_state

        targets = own_state(tensors_or_module)
        materialiser = Materialiser(tensors_or_module, read_device(device))
    else:
        targets = _views.named_tensors(tensors_or_module)
    checkpoint = _native.Checkpoint(path)
    stored = checkpoint.names()
    _check_slices(slices or {}, stored)
    origins = _apply_rename(stored, rename)

    filled, missing = [], []
    for tied in find_ties(targets):
        found = [name for name in tied if name in origins]
        filled += found[-1:]  # as with load_state_dict, the last counts
        missing += [] if found else tied
    report = LoadReport(missing, [name for new, name in origins.items() if new not in targets])
    if strict:
        _check_strictly(report, path)

    sources = _open_views(checkpoint, [origins[name] for name in filled], slices or {})
    tensors = [materialiser.real(targets[n]) if materialiser else targets[n] for n in filled]
    destinations = _views.Destinations(tensors, filled)
    transfer = _native.Transfer()
    transfer.add(destinations.views, sources)
    destinations.fill(transfer)
    if materialiser:
        materialiser.put_in(missing)
    return report
