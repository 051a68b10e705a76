"""One run of a streamed block."""

import contextlib
from collections.abc import Callable, Iterator
from types import TracebackType
from typing import Any, Self, TypeAlias

import torch  # type: ignore[import-not-found, unused-ignore]

from ..._errors import UnsupportedError
from ..._frameworks.torch import is_tracing
from .backward import SavedWeights
from .experts import Choice
from .gradients import dropping_saved_tensors
from .lending import Loan
from .ring import BlockWeights, is_in_backward
from .store import WeightStore, outside_transforms
from .uncompiled import uncompiled

# What tells the experts that a call will use, from its arguments and its keywords.
Chooser: TypeAlias = Callable[[tuple[Any, ...], dict[str, Any]], Choice | None]


@contextlib.contextmanager
def _lending(
    store: WeightStore,
    block: BlockWeights,
    choose: Chooser | None,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> Iterator[Callable[[Any], Any]]:
    """Gives the function through which the block's output must pass."""
    with store.lock:
        if store.ring is None:  # someone kept the wrapper
            yield lambda output: output
            return
        keeps_graph = torch.is_grad_enabled() and not any(
            p.requires_grad for weight in block.weights for p in weight.parameters()
        )
        choice = choose(args, kwargs) if choose and not (keeps_graph or is_tracing()) else None
        loan, saved = Loan(store, keeps_graph), SavedWeights(store, block)
        store.depth += 1
        try:
            with outside_transforms():
                if is_tracing():  # the trace would hold the addresses of the buffers
                    raise UnsupportedError("a streamed module cannot be traced")
                if store.depth == 1:
                    store.begin_outermost_block()
                loan.lend(
                    store.bring_in_experts(block, choice)
                    if choice
                    else store.bring_in_to_run(block)
                )
                store.ring.look_ahead()
            with saved.recording() if keeps_graph else dropping_saved_tensors():
                yield loan.detach_output
        finally:
            store.depth -= 1
            with outside_transforms():
                loan.take_back()
                store.end_run(block)
                saved.note_versions()
        if not is_in_backward():  # where the block's gradients are next, so it must stay
            with outside_transforms():
                store.ring.look_ahead()


class _Lending:
    """`_lending`, in steps that `torch.compile` leaves alone."""

    @uncompiled
    def __init__(self, *arguments: Any) -> None:
        self._context = _lending(*arguments)

    @uncompiled
    def __enter__(self) -> Self:
        self._detach = self._context.__enter__()
        return self

    @uncompiled
    def detach(self, outputs: list[Any]) -> Any:
        """Empties the list, so that the caller keeps no view of a weight."""
        return self._detach(outputs.pop())

    @uncompiled
    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> Any:
        return self._context.__exit__(kind, error, traceback)


# Before 2.5, the compiler copies the modules that it meets, which streamed ones refuse.
@torch.compiler.disable(recursive=torch.__version__ < (2, 5))  # type: ignore[misc, untyped-decorator, unused-ignore]
def run_block(
    store: WeightStore,
    block: BlockWeights,
    choose: Chooser | None,
    forward: Callable[..., Any],
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """If the caller is being compiled, then so is `forward`, apart from the rest."""
    with _Lending(store, block, choose, args, kwargs) as lending:
        return lending.detach([forward(*args, **kwargs)])
