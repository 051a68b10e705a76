"""The two-stage striped all-reduce as a communication hook for DistributedDataParallel.

All collectives start on the thread that runs the hook, bucket by bucket, so every rank has them in
one order. A bucket's stripes travel while the next one's gradients are computed, and then its sums.
"""

import contextlib
from collections.abc import Mapping
from typing import Any

import torch  # type: ignore[import-not-found, unused-ignore]
import torch.distributed as dist  # type: ignore[import-not-found, unused-ignore]

from . import _native
from ._errors import InvalidError, UnsupportedError, abridge
from ._quantize import quantize, quantize_async, read_coding, unquantize, unquantize_async
from ._values import read_dtype


class _Bucket:
    """The residuals for one layout of gradients. Rank k sums the k-th run of `width` columns."""

    def __init__(self, state: "CompressionState", parameters: list[Any], gradients: Any) -> None:
        self.parameters = parameters
        dtype = read_dtype(gradients.dtype) or ""
        columns, self.column_bytes = _native.packed_shape(
            dtype, gradients.shape, state.bits, state.block_size
        )
        self.columns, self.width = columns, -(-columns // state.ranks)
        step = self.width * state.block_size
        self.own = slice(state.rank * step, (state.rank + 1) * step)
        real = torch.promote_types(gradients.dtype, torch.float32)
        self.residual = torch.zeros_like(gradients, dtype=real)
        self.own_residual = torch.zeros_like(self.residual[self.own])
        self.own_columns = -(-len(self.own_residual) // state.block_size)

    def split(self, flat: Any) -> list[tuple[Any, Any]]:
        parts = flat.split([parameter.numel() for parameter in self.parameters])
        return list(zip(self.parameters, parts, strict=True))

    def owed(self) -> list[tuple[Any, Any]]:
        """What this rank has yet to send for each parameter, whichever stage held it back."""
        total = self.residual.clone()
        total[self.own] += self.own_residual
        return self.split(total)


class _Flight:
    """One bucket in one step."""

    def __init__(
        self, state: "CompressionState", bucket: _Bucket, gradients: Any, unused: list[int]
    ) -> None:
        self._state, self._bucket, self._gradients = state, bucket, gradients
        parts = bucket.split(gradients) if unused else []
        self._unused = {index: parts[index][1].clone() for index in unused}
        self._users = gradients.new_ones(len(bucket.parameters), dtype=torch.int32)
        for index in unused:
            self._users[index].zero_()
        self.future = torch.futures.Future(devices=[gradients.device] if gradients.is_cuda else [])
        shape = (state.ranks * bucket.width, bucket.column_bytes)
        self._packed = gradients.new_zeros(shape, dtype=torch.uint8)
        self._quantize(gradients, bucket.residual, self._packed[: bucket.columns])
        self._work = None
        if state.ranks > 1:
            self._counting = dist.all_reduce(self._users, group=state.group, async_op=True)
            self._arrivals = torch.empty_like(self._packed)
            self._work = dist.all_to_all_single(
                self._arrivals, self._packed, group=state.group, async_op=True
            )

    # On a GPU the stream keeps all this in order, and the host waits for none of it.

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
        bucket, stripes = self._bucket, self._arrivals.chunk(self._state.ranks)
        total = torch.empty_like(bucket.own_residual)
        for rank, stripe in enumerate(stripes):
            self._unquantize(stripe[: bucket.own_columns], total, add=rank > 0)
        self._quantize(total, bucket.own_residual, stripes[0][: bucket.own_columns])
        self._work = dist.all_gather_into_tensor(
            self._packed, stripes[0], group=self._state.group, async_op=True
        )

    def _spare_unused(self) -> None:
        """DDP drops the result for a parameter that no rank used, so that must stay owed."""
        results = self._bucket.split(self._gradients)
        residuals = self._bucket.split(self._bucket.residual)
        for index, given in self._unused.items():
            result, residual = results[index][1], residuals[index][1]
            kept = torch.where(self._users[index] > 0, result, given)
            if self._state.error_feedback:
                residual += (result.to(residual.dtype) - kept).nan_to_num(0, 0, 0)
            result.copy_(kept)

    def land(self) -> None:
        if self._work is not None:
            self._counting.wait()
            self._work.wait()
        packed = self._packed[: self._bucket.columns]
        self._unquantize(packed, self._gradients, scale=1 / self._state.ranks)
        if self._unused:
            self._spare_unused()
        self.future.set_result(self._gradients)


class CompressionState:
    """The settings and residuals of `compression_hook`, for one model.

    The gradients of a bucket are cut into columns of `block_size`. The other settings are those of
    `tensorferry.quantize`, and must be the same on all ranks.
    """

    __module__ = "tensorferry.torch"

    def __init__(
        self,
        process_group: Any = None,
        *,
        bits: int = 1,
        block_size: int = 1024,
        zero_threshold: bool = True,
        range: str = "auto",
        error_feedback: bool = True,
    ) -> None:
        self._settings = read_coding(bits, block_size or 0, zero_threshold, range)[:3]
        self.bits, self.block_size, self.error_feedback = bits, block_size, error_feedback
        self.coding: dict[str, Any] = {
            "bits": bits,
            "block_size": block_size,
            "zero_threshold": zero_threshold,
            "range": range,
        }
        self.group = process_group
        self.rank, self.ranks = dist.get_rank(process_group), dist.get_world_size(process_group)
        self._has_compared_ranks = False
        self._buckets: dict[tuple[int, ...], _Bucket] = {}
        self._owed: dict[Any, Any] = {}  # by parameter, for those that are in no bucket
        self._flights: list[_Flight] = []
        self._was_used: dict[Any, bool] = {}  # by parameter, since it was last reduced

    def reset(self) -> None:
        """Sets this rank's residuals to zero."""
        self._buckets.clear()
        self._owed.clear()

    def state_dict(self, model: Any) -> dict[str, Any]:
        """This rank's residuals, flat, by the names of the model's parameters."""
        owed = self._owed | dict(pair for b in self._buckets.values() for pair in b.owed())
        return {name: owed[p] for name, p in model.named_parameters() if p in owed}

    def load_state_dict(self, model: Any, residuals: Mapping[str, Any]) -> None:
        """Replaces this rank's residuals. They suit any buckets and any settings."""
        parameters = dict(model.named_parameters())
        sizes = {name: (parameter.numel(),) for name, parameter in parameters.items()}
        if odd := [name for name, r in residuals.items() if sizes.get(name) != tuple(r.shape)]:
            raise InvalidError(f"the model has no parameter of that size for {abridge(odd)}")
        self.reset()
        self._owed = {parameters[name]: r.clone() for name, r in residuals.items()}

    def _compare_ranks(self, device: Any) -> None:
        own = torch.tensor([*self._settings, self.error_feedback], device=device)
        everyones = [torch.empty_like(own) for _ in range(self.ranks)]
        dist.all_gather(everyones, own, group=self.group)
        names = ("bits", "range or zero_threshold", "block_size", "error_feedback")
        for name, values in zip(names, torch.stack(everyones).T.tolist(), strict=True):
            if len(set(values)) > 1:
                raise InvalidError(f"the ranks disagree on {name}: they have {values}")
        self._has_compared_ranks = True

    def _bucket_for(self, parameters: list[Any], gradients: Any) -> _Bucket:
        """DDP regroups the parameters after the first step, and their residuals go with them."""
        key = tuple(map(id, parameters))
        if key not in self._buckets:
            for outdated in [other for other in self._buckets if not set(other).isdisjoint(key)]:
                self._owed.update(self._buckets.pop(outdated).owed())
            bucket = self._buckets[key] = _Bucket(self, parameters, gradients)
            for parameter, residual in bucket.split(bucket.residual):
                if parameter in self._owed:
                    residual.copy_(self._owed.pop(parameter))
        return self._buckets[key]

    def _find_unused(self, parameters: list[Any]) -> list[int]:
        was_used = self._was_used
        for parameter in parameters:
            if parameter not in was_used:
                was_used[parameter] = parameter.grad is not None
                parameter.register_post_accumulate_grad_hook(lambda p: was_used.update({p: True}))
        unused = [index for index, parameter in enumerate(parameters) if not was_used[parameter]]
        was_used.update(dict.fromkeys(parameters, False))
        return unused

    def _land_all(self) -> None:
        flights, self._flights = self._flights, []
        if flights:
            flights[-1].send_sums()
        for flight in flights:
            flight.land()

    def _reduce(self, bucket: Any) -> Any:
        parameters, gradients = bucket.parameters(), bucket.buffer()
        if gradients.is_sparse or any(p.is_complex() for p in parameters):
            raise UnsupportedError("sparse and complex gradients cannot be compressed")
        if not self._has_compared_ranks:
            self._compare_ranks(gradients.device)
        if self._flights:
            self._flights[-1].send_sums()
        else:  # in case DDP skips its last bucket. Under `join` there is no backward pass.
            with contextlib.suppress(RuntimeError):
                torch.autograd.Variable._execution_engine.queue_callback(self._land_all)
        residuals = self._bucket_for(parameters, gradients)
        flight = _Flight(self, residuals, gradients, self._find_unused(parameters))
        self._flights.append(flight)
        if bucket.is_last():
            self._land_all()
        return flight.future


def compression_hook(
    state: CompressionState, bucket: dist.GradBucket
) -> torch.futures.Future[torch.Tensor]:
    """Averages gradients at a few bits each: `model.register_comm_hook(state, compression_hook)`."""
    return state._reduce(bucket)
