"""Conversions, and which tensors of a tree they apply to."""

import contextlib
from typing import Any, NamedTuple, TypeAlias

from . import _frameworks, _native
from ._errors import Error, InvalidError
from ._values import Layout, Shape, read_dtype, read_layout, read_numbers

Scaling: TypeAlias = tuple[list[float], list[float], int]


class Conversion(NamedTuple):
    """The changes that are made to a tensor as it is copied."""

    dtype: str | None = None
    layout: Layout | None = None
    scaling: Scaling | None = None

    @property
    def is_only_a_cast(self) -> bool:
        return self.layout is None and self.scaling is None


UNCHANGED = Conversion()


def read_conversion(
    dtype: object, layout: object, scale: object, bias: object, channel_axis: int
) -> Conversion:
    scales = [] if scale is None else read_numbers(scale, "scale")
    biases = [] if bias is None else read_numbers(bias, "bias")
    scaling = (scales, biases, channel_axis) if scales or biases else None
    return Conversion(read_dtype(dtype), read_layout(layout), scaling)


def find_scales(leaves: list[Any], names: list[str]) -> set[int]:
    """The indexes of the scales of quantized weights, which a cast would round."""
    dtypes = [getattr(leaf, "dtype", None) if _frameworks.of(leaf) else None for leaf in leaves]
    known: dict[Any, str] = {}
    for dtype in set(dtypes):
        with contextlib.suppress(Error):  # such as strings, which are no weights
            if name := read_dtype(dtype):
                known[dtype] = name
    if all(_native.is_float(name) and not name.startswith("float8") for name in known.values()):
        return set()
    indexes = [index for index, dtype in enumerate(dtypes) if dtype in known]
    tensors = [
        (names[index], known[dtypes[index]], getattr(leaves[index], "ndim", 2)) for index in indexes
    ]
    return {indexes[at] for at in _native.find_scales(tensors)}


class ConversionPolicy:
    """Decides which parts of a conversion apply to each tensor.

    All apply to a tensor that was singled out, by being the whole tree or by `only=`. Any other
    tensor gets the parts that suit its dtype and shape.
    """

    def __init__(self, is_singled_out: bool) -> None:
        self.is_singled_out = is_singled_out
        self._scaled: set[str] = set()
        self._unscaled: set[str] = set()
        self._has_laid_out = False
        self._layout_error: Error | None = None

    def fit(self, asked: Conversion, dtype: str, shape: Shape) -> Conversion:
        if asked == UNCHANGED:
            return asked
        is_float = _native.is_float(dtype)
        scaling = asked.scaling if self.is_singled_out or is_float or dtype == "uint8" else None
        if asked.scaling is not None:
            (self._unscaled if scaling is None else self._scaled).add(dtype)
        wanted = asked.dtype if self.is_singled_out or is_float or scaling else None
        wanted = wanted or ("float32" if scaling and not is_float else dtype)
        layout = asked.layout if self._takes(asked.layout, wanted, shape) else None
        return Conversion(None if wanted == dtype else wanted, layout, scaling)

    def _takes(self, layout: Layout | None, dtype: str, shape: Shape) -> bool:
        if layout is None or self.is_singled_out:
            return True
        try:
            _native.stored_shape(layout, dtype, shape)
        except Error as error:
            self._layout_error = self._layout_error or error
            return False
        self._has_laid_out = True
        return True

    def check(self) -> None:
        """Refuses a conversion that applied to no tensor, or that is ambiguous."""
        if self._layout_error is not None and not self._has_laid_out:
            raise InvalidError(f"no tensor of the tree can take the layout: {self._layout_error}")
        if self._unscaled and not self._scaled:
            raise InvalidError("the tree has no float or uint8 tensor to scale: choose with only=")
        if not self.is_singled_out and "uint8" in self._scaled and len(self._scaled) > 1:
            raise InvalidError("the tree has both uint8 and floats to scale: choose with only=")
