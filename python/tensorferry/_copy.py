"""`copy` and `copy_async`."""

from typing import Any

from . import _native, _rows, _views
from ._errors import InvalidError, UnsupportedError
from ._guard import SourceGuard
from ._ticket import Ticket
from ._values import Layout, Shape, read_layout


def _logical_shape(sides: list[tuple[_native.Views, Layout | None]], index: int) -> Shape:
    for views, layout in sorted(sides, key=lambda side: side[1] is not None):
        dtype, stored = views.describe(index)
        shape = stored if layout is None else _native.logical_shape(layout, dtype, stored)
        if shape is not None:
            return shape
    raise InvalidError(
        "neither layout tells the logical shape, which is the shape before any layout: give it as "
        "shape="
    )


def _plan(
    dst: Any,
    src: Any,
    layouts: tuple[object, object],
    shape: Shape | None,
    is_async: bool,
    non_blocking: bool = False,
) -> tuple[_views.Destinations, _native.Transfer, SourceGuard]:
    targets, sources, names = _views.match(dst, src, ("destination", "source"))
    _views.refuse_graphs(targets, names)
    _views.refuse_graphs(sources, names)
    to = _views.Destinations(targets, names, is_async)
    of = _views.read(sources, names, is_async or non_blocking)
    if non_blocking:
        _views.note_queued(sources)
    guard = SourceGuard(lambda: names)
    if is_async and not to.follow_ups:
        of = guard.read(sources, of)
    sides = [(to.views, read_layout(layouts[0])), (of, read_layout(layouts[1]))]
    for index in range(len(names) if any(layouts) else 0):
        logical = _logical_shape(sides, index) if shape is None else tuple(shape)
        for views, layout in sides:
            if layout is not None:
                views.lay_out(index, layout, logical)
    transfer = _native.Transfer()
    transfer.add(to.views, of)
    return to, transfer, guard


def copy(
    dst: Any,
    src: Any,
    *,
    src_layout: str | Layout | None = None,
    dst_layout: str | Layout | None = None,
    shape: Shape | None = None,
    non_blocking: bool = False,
    src_index: Any = None,
    dst_index: Any = None,
) -> Any:
    """Copies a tensor or a tree into existing tensors as one batch, and returns `dst`.

    Shapes must match; devices, frameworks, dtypes and strides may differ. A tensor in a layout has
    that layout's physical shape. If both have one, the logical `shape` may be needed.

    With `non_blocking`, a copy into GPU tensors of PyTorch or CuPy is queued on their current
    stream, as for `to`. Any other copy, and one with an index, still waits.

    With an index, `dst` and `src` are single tensors, and row `src_index[i]` of the first axis goes
    to row `dst_index[i]`. An index that is left out means all rows in order. An index holds int32
    or int64, on any device. One that is out of range, or names a row of `dst` twice, is an error.
    """
    if src_index is not None or dst_index is not None:
        if any(given is not None for given in (src_layout, dst_layout, shape)):
            raise UnsupportedError(
                "an index cannot be used with a layout or a shape: copy the rows in one call, and "
                "change the layout in another"
            )
        _rows.copy_rows(dst, src, dst_index, src_index)
        return dst
    layouts = (dst_layout, src_layout)
    destinations, transfer, _ = _plan(dst, src, layouts, shape, False, non_blocking)
    destinations.fill(transfer, non_blocking)
    return dst


def copy_async(
    dst: Any,
    src: Any,
    *,
    src_layout: str | Layout | None = None,
    dst_layout: str | Layout | None = None,
    shape: Shape | None = None,
) -> Ticket[Any]:
    """Starts `copy`. `dst` has its values once the ticket is done. `src` is as for `to_async`."""
    destinations, transfer, guard = _plan(dst, src, (dst_layout, src_layout), shape, is_async=True)
    if destinations.follow_ups:  # they would never run if the ticket were dropped
        destinations.fill(transfer)
        transfer = _native.Transfer()
    else:
        destinations.note_written()
    return guard.ticket(transfer.start(), "a copy", dst)
