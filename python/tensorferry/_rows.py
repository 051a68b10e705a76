"""Gather and scatter: `copy` with `src_index` or `dst_index`."""

import array
from typing import Any

from . import _native, _views
from ._errors import InvalidError, UnsupportedError


def _read_index(index: Any, name: str) -> _native.Views | None:
    if index is None:
        return None
    if isinstance(index, list | tuple | range):
        if bool in map(type, index):  # NumPy and PyTorch would take it for a mask
            raise InvalidError(
                f"{name} must hold row numbers, not booleans: for a mask, give its nonzero rows"
            )
        try:
            index = array.array("q", index)
        except (TypeError, OverflowError) as error:
            raise InvalidError(f"{name} must hold integers that fit int64: {error}") from None
    return _views.read([index], [name])


def copy_rows(dst: Any, src: Any, dst_index: Any, src_index: Any) -> None:
    for tensor in (dst, src):
        if isinstance(tensor, dict | list | tuple):
            raise UnsupportedError("an index applies to one tensor, not to a tree: copy each leaf")
    target, source = _views.Destinations([dst], [""]), _views.read([src], [""])
    _views.refuse_graphs([dst, src], ["", ""])
    if target.follow_ups and dst_index is not None:  # the stand-in would replace every row
        raise UnsupportedError(
            "dst_index cannot be used on a big-endian, conjugated or negated view: give a plain "
            "tensor as dst"
        )
    indexes = _read_index(dst_index, "dst_index"), _read_index(src_index, "src_index")
    target.note_written()  # first, since a failure may come halfway
    _native.copy_rows(target.views, indexes[0], source, indexes[1])
    for follow_up in target.follow_ups:
        follow_up()
