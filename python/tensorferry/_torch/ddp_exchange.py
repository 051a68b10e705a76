"""Averaging one bucket of gradients over the ranks, in steps that the DDP hook interleaves.

On a GPU the stream keeps the steps in order, and the host waits for none of them.
"""

from typing import Any

import torch  # type: ignore[import-not-found, unused-ignore]
import torch.distributed as dist  # type: ignore[import-not-found, unused-ignore]

from .. import _native
from .._quantize import quantize, quantize_async, unquantize, unquantize_async
from .._values import read_dtype
from .ddp_residuals import Residuals, split

USER_COUNT = torch.int32


class Stripes:
    """How a bucket is packed. Rank k sums the k-th run of `width` columns."""

    def __init__(self, gradients: Any, coding: dict[str, Any], rank: int, ranks: int) -> None:
        dtype, block_size = read_dtype(gradients.dtype) or "", coding["block_size"]
        self.columns, column_bytes = _native.packed_shape(
            dtype, gradients.shape, coding["bits"], block_size
        )
        self.width = -(-self.columns // ranks)
        self.shape = (ranks * self.width, column_bytes)
        self.own = slice(rank * self.width * block_size, (rank + 1) * self.width * block_size)
        self.own_columns = max(0, min(self.width, self.columns - rank * self.width))

    def saves_bytes(self, gradients: Any, parameters: list[Any]) -> bool:
        packed_bytes = self.shape[0] * self.shape[1] + USER_COUNT.itemsize * len(parameters)
        return bool(packed_bytes < gradients.nbytes)


class Exchange:
    """One bucket in one step. `unused` indexes the parameters that got no gradient on this rank."""

    def __init__(
        self,
        state: Any,
        residuals: Residuals,
        parameters: list[Any],
        gradients: Any,
        unused: list[int],
    ) -> None:
        self._state, self._residuals = state, residuals
        self._parameters, self._gradients, self._unused = parameters, gradients, unused
        self.future = torch.futures.Future(devices=[gradients.device] if gradients.is_cuda else [])

    def send_sums(self) -> None:
        """Starts the second stage, if there is one."""

    def finish(self) -> None:
        self._residuals.note_result(self._gradients)
        self.future.set_result(self._gradients)


class PlainExchange(Exchange):
    """DDP's own all-reduce, for a bucket that packing would not shrink."""

    def start(self) -> None:
        self._residuals.loosen(self._parameters)
        if self._residuals.loose and self._state.error_feedback:
            self._add_residuals()
        self._gradients.div_(self._state.ranks)
        self._work = dist.all_reduce(self._gradients, group=self._state.group, async_op=True)

    def _add_residuals(self) -> None:
        """An unused parameter keeps its residual, since DDP may drop its result."""
        unused, loose = set(self._unused), self._residuals.loose
        for index, gradient in enumerate(split(self._gradients, self._parameters)):
            if index not in unused and self._parameters[index] in loose:
                gradient += loose.pop(self._parameters[index]).to(gradient.device)

    def finish(self) -> None:
        self._work.wait()
        super().finish()


class PackedExchange(Exchange):
    """The two-stage striped all-reduce."""

    def start(self, stripes: Stripes, counts_users: bool) -> None:
        state, gradients = self._state, self._gradients
        self._stripes = stripes
        self._bucket = self._residuals.bucket_for(self._parameters, gradients, stripes.own)
        self._counting = self._work = None
        if counts_users:
            self._count_users()
        self._packed = gradients.new_zeros(stripes.shape, dtype=torch.uint8)
        self._quantize(gradients, self._bucket.residual, self._packed[: stripes.columns])
        if state.ranks > 1:
            self._arrivals = torch.empty_like(self._packed)
            self._work = dist.all_to_all_single(
                self._arrivals, self._packed, group=state.group, async_op=True
            )

    def _count_users(self) -> None:
        parts = split(self._gradients, self._parameters) if self._unused else []
        self._given = {index: parts[index].clone() for index in self._unused}
        self._users = self._gradients.new_ones(len(self._parameters), dtype=USER_COUNT)
        for index in self._unused:
            self._users[index].zero_()
        if self._state.ranks > 1:
            self._counting = dist.all_reduce(self._users, group=self._state.group, async_op=True)

    def _quantize(self, x: Any, residual: Any, out: Any) -> None:
        start = quantize_async if x.is_cuda else quantize
        start(x, residual if self._state.error_feedback else None, out=out, **self._state.coding)

    def _unquantize(self, packed: Any, out: Any, add: bool = False, scale: float = 1.0) -> None:
        start = unquantize_async if out.is_cuda else unquantize
        bits, block_size = self._state.bits, self._state.block_size
        start(packed, out, bits=bits, block_size=block_size, add=add, scale=scale)

    def send_sums(self) -> None:
        if self._work is None:
            return
        self._work.wait()
        arrivals, columns = self._arrivals.chunk(self._state.ranks), self._stripes.own_columns
        total = torch.empty_like(self._bucket.own_residual)
        for rank, stripe in enumerate(arrivals):
            self._unquantize(stripe[:columns], total, add=rank > 0)
        self._quantize(total, self._bucket.own_residual, arrivals[0][:columns])
        self._work = dist.all_gather_into_tensor(
            self._packed, arrivals[0], group=self._state.group, async_op=True
        )

    def _keep_unused(self) -> None:
        """DDP drops the result for a parameter that no rank used, so the residual keeps it."""
        results = split(self._gradients, self._parameters)
        residuals = split(self._bucket.residual, self._parameters)
        for index, given in self._given.items():
            result, residual = results[index], residuals[index]
            kept = torch.where(self._users[index] > 0, result, given)
            if self._state.error_feedback:
                residual += (result.to(residual.dtype) - kept).nan_to_num(0, 0, 0)
            result.copy_(kept)

    def finish(self) -> None:
        for work in (self._counting, self._work):
            if work is not None:
                work.wait()
        packed = self._packed[: self._stripes.columns]
        self._unquantize(packed, self._gradients, scale=1 / self._state.ranks)
        if self._gradients.dtype == torch.float16:
            # A mean fits, though its codes may overshoot. A true overflow has decoded to NaN.
            greatest = torch.finfo(torch.float16).max
            self._gradients.clamp_(-greatest, greatest)
        if self._unused:
            self._keep_unused()
        super().finish()
