"""`to` and `to_async`."""

from typing import Any

from . import _frameworks
from ._conversion import read_conversion
from ._move import Choice, Move, read_request
from ._ticket import Ticket
from ._tree import Tree
from ._values import Layout


def to(
    tree: Any,
    device: Any,
    *,
    dtype: Any = None,
    layout: str | Layout | None = None,
    scale: Any = None,
    bias: Any = None,
    channel_axis: int = 1,
    only: Choice | None = None,
    slabs: bool = False,
    framework: str | None = None,
    copy: bool = False,
    non_blocking: bool = False,
) -> Any:
    """Moves a tensor or a tree to `device` as one batch.

    PyTorch modules move in place, and any other leaf with a `to` method moves by that method.

    Each element becomes `x * scale + bias`, cast to `dtype` and stored in `layout`. For a single
    tensor, and for the leaves that `only` names, all of that applies. Elsewhere in a tree, `dtype`
    applies to floats, `scale` and `bias` to floats or uint8, and `layout` to the shapes it takes.

    A result is of its source's framework, or of `framework`, if that can hold the device, and
    otherwise a `Tensor`. A tensor that needs no change is returned itself, unless `copy` is set.
    Each result owns its storage. `slabs=True` is faster for many small GPU results: it gives views
    of shared allocations of a few MiB, which behave as the parts from `torch.split` do.

    With `non_blocking`, a move to a GPU is queued on the current stream of PyTorch or CuPy, and
    the call does not wait for that stream. A pageable source may be changed at once. A pinned one
    is kept alive, but is read only when the stream gets there. A move to the host still waits.
    """
    is_unconverted = dtype is layout is scale is bias is only is framework is None
    torch = _frameworks.loaded.get("torch") if is_unconverted else None
    if slabs and _frameworks.of(tree) is None:  # a lone tensor has no slab to share
        torch = None
    if torch is not None and type(tree) in torch.plain_roots:
        if (moved := torch.move_plain(tree, device, copy, non_blocking)) is not None:
            return moved
        torch = None
    conversion = read_conversion(dtype, layout, scale, bias, channel_axis)
    walked = Tree(tree)
    # The leaves of another container, such as a tokenizer's output, may still be a plain list.
    if (
        torch is not None
        and not (walked.is_leaf or walked.host_only)
        and (moved := torch.move_plain(walked.leaves, device, copy, non_blocking)) is not None
    ):
        return walked.rebuild(moved)
    move = Move(
        walked, read_request(device, conversion, only, slabs, framework, copy, non_blocking)
    )
    move.run()
    return move.result()


def to_async(
    tree: Any,
    device: Any,
    *,
    dtype: Any = None,
    layout: str | Layout | None = None,
    scale: Any = None,
    bias: Any = None,
    channel_axis: int = 1,
    only: Choice | None = None,
    slabs: bool = False,
    framework: str | None = None,
    copy: bool = False,
) -> Ticket[Any]:
    """Starts `to`. The sources may be dropped at once.

    If a source of PyTorch or CuPy is written before the ticket is done, the result has the old
    values, or `result` raises. Writes to NumPy arrays, to buffers and to views of part of a pinned
    tensor cannot be seen, so they have to wait for the ticket.

    A module changes when `result` returns, or `done` gives True.
    """
    conversion = read_conversion(dtype, layout, scale, bias, channel_axis)
    request = read_request(device, conversion, only, slabs, framework, copy)
    move = Move(Tree(tree), request, is_async=True)
    return Ticket(move.start(), f"a move to {request.device}", move.result, move.has_modules)
