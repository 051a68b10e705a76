"""safetensors' `safe_open`."""

from typing import Any, Self

from . import _frameworks
from ._casts import Casts
from ._drop_in import check_backend
from ._errors import InvalidError
from ._slice import Reader, Slice
from ._source import Source, open_checkpoint
from ._values import read_device, read_float_dtype

_FRAMEWORKS = {"pt": "torch", "pytorch": "torch", "np": "numpy", "flax": "jax"}


class safe_open:
    """Opens a safetensors file, and also any other checkpoint that `load` takes.

    With `dtype`, the keys, shapes and tensors are those that `load` gives for it.
    """

    def __init__(
        self,
        filename: Source,
        framework: str,
        device: Any = "cpu",
        *,
        backend: str = "mmap",
        dtype: Any = None,
    ) -> None:
        check_backend(backend)
        maker = _frameworks.named(_FRAMEWORKS.get(framework, framework))
        place = read_device("cpu" if device is None else device)
        cast = read_float_dtype(dtype, "a checkpoint")
        casts = Casts(open_checkpoint(filename), cast)
        self._open_reader: Reader | None = Reader(casts, maker, place)

    @property
    def _reader(self) -> Reader:
        if self._open_reader is None:
            raise InvalidError("the file is closed: read it inside its `with` block")
        return self._open_reader

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._open_reader = None

    def keys(self) -> list[str]:
        return sorted(self.offset_keys())

    def offset_keys(self) -> list[str]:
        return self._reader.casts.names()

    def metadata(self) -> dict[str, Any] | None:
        """The values are strings, except in GGUF, which also has numbers and lists."""
        return self._reader.checkpoint.metadata()

    def block_types(self) -> dict[str, str]:
        """The type, such as "Q4_K", of each tensor that is the bytes of GGUF blocks."""
        return self._reader.checkpoint.block_types()

    def left_out(self) -> dict[str, str]:
        """The type of each object in a PyTorch or NumPy file that cannot be loaded, by its name."""
        return self._reader.checkpoint.left_out()

    def get_tensor(self, name: str) -> Any:
        return self._reader.read_one(name, {})

    def get_tensors(self) -> dict[str, Any]:
        return self._reader.read(self.offset_keys(), {})

    def get_slice(self, name: str) -> Slice:
        return Slice(self._reader, name)
