"""safetensors' `safe_open`."""

from typing import Any, Self

from . import _frameworks, _native
from ._errors import InvalidError
from ._frameworks.base import Framework
from ._load import read_tensors
from ._values import FilePath, read_device

_FRAMEWORKS = {"pt": "torch", "pytorch": "torch", "np": "numpy", "flax": "jax"}


class _Reader:
    def __init__(self, path: FilePath, framework: Framework, device: str) -> None:
        self.checkpoint = _native.Checkpoint(path)
        self._framework, self._device = framework, device

    def read(self, names: list[str], slices: dict[str, Any]) -> dict[str, Any]:
        return read_tensors(self.checkpoint, names, self._device, self._framework, slices)


class Slice:
    """A stored tensor. Indexing it reads only that part."""

    def __init__(self, reader: _Reader, name: str) -> None:
        self._reader, self._name = reader, name
        self._dtype, self._shape = reader.checkpoint.views([name]).describe(0)

    def get_shape(self) -> list[int]:
        return list(self._shape)

    def get_dtype(self) -> str:
        return _native.stored_dtype_name(self._dtype)

    def __getitem__(self, key: Any) -> Any:
        return self._reader.read([self._name], {self._name: key})[self._name]


class safe_open:
    """Opens a safetensors file, and also a shard index or a model folder. `backend` is ignored."""

    def __init__(
        self, filename: FilePath, framework: str, device: Any = "cpu", *, backend: str = "mmap"
    ) -> None:
        maker = _frameworks.named(_FRAMEWORKS.get(framework, framework))
        place = read_device("cpu" if device is None else device)
        self._open_reader: _Reader | None = _Reader(filename, maker, place)

    @property
    def _reader(self) -> _Reader:
        if self._open_reader is None:
            raise InvalidError("the file is closed")
        return self._open_reader

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._open_reader = None

    def keys(self) -> list[str]:
        return sorted(self.offset_keys())

    def offset_keys(self) -> list[str]:
        return self._reader.checkpoint.names()

    def metadata(self) -> dict[str, str] | None:
        return self._reader.checkpoint.metadata() or None

    def get_tensor(self, name: str) -> Any:
        return self._reader.read([name], {})[name]

    def get_tensors(self) -> dict[str, Any]:
        return self._reader.read(self.offset_keys(), {})

    def get_slice(self, name: str) -> Slice:
        return Slice(self._reader, name)
