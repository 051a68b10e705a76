"""Gradient compression as a communication hook for DistributedDataParallel.

All collectives start on the thread that runs the hook, bucket by bucket, so every rank has them in
one order. A bucket's stripes travel while the next one's gradients are computed, and then its sums.

This module is not in `_torch/`, because the pickles of version 1.0 name `tensorferry._ddp._Bucket`.
"""

import contextlib
from collections.abc import Mapping
from typing import Any

import torch  # type: ignore[import-not-found, unused-ignore]
import torch.distributed as dist  # type: ignore[import-not-found, unused-ignore]

from ._errors import InvalidError, UnsupportedError, abridge
from ._quantize import read_coding
from ._torch.ddp_exchange import Exchange, PackedExchange, PlainExchange, Stripes
from ._torch.ddp_residuals import Bucket, Residuals, Unpickled, residual_dtype

_Bucket = Bucket


def _describe_group(group: Any) -> tuple[list[int], str]:
    return dist.get_process_group_ranks(group), str(dist.get_backend(group))


def _find_group(description: tuple[list[int], str]) -> Any:
    for group in dist.distributed_c10d._world.pg_map:  # PyTorch has no public list of groups
        if _describe_group(group) == description:
            return group
    ranks, backend = description
    raise InvalidError(
        f"the state was pickled with a {backend} group of the ranks {ranks}, and this process has "
        "no such group: set the state's `group`"
    )


class CompressionState:
    """The settings and residuals of `compression_hook`, for one model.

    The gradients of a bucket are cut into columns of `block_size`. The settings of the codes are
    those of `tensorferry.quantize`, and ranks that disagree on them get an error. The residuals are
    dropped after a step that overflowed. With `scaler`, a `torch.amp.GradScaler`, they also follow
    every change of the loss scale.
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
        scaler: Any = None,
    ) -> None:
        read_coding(bits, block_size or 0, zero_threshold, range)
        if scaler is not None and not callable(getattr(scaler, "scale", None)):
            raise InvalidError(
                f"scaler must be a GradScaler or None, not of type {type(scaler).__name__}"
            )
        self.bits, self.block_size, self.error_feedback = bits, block_size, error_feedback
        self.coding: dict[str, Any] = {
            "bits": bits,
            "block_size": block_size,
            "zero_threshold": zero_threshold,
            "range": range,
        }
        self.group, self.scaler = process_group, scaler
        self.rank, self.ranks = dist.get_rank(process_group), dist.get_world_size(process_group)
        self._pickled_group: tuple[list[int], str] | None = None
        self._begin()

    def _begin(self) -> None:
        self._has_joined = False
        self._residuals = Residuals()
        self._exchanges: list[Exchange] = []
        self._was_used: dict[Any, bool] = {}  # by parameter, since it was last reduced

    # ---- Saving and restoring ----

    def reset(self) -> None:
        """Sets this rank's residuals to zero."""
        self._residuals.reset()

    def state_dict(self, model: Any) -> dict[str, Any]:
        """This rank's residuals, flat, by the names of the model's parameters."""
        owed = self._residuals.by_parameter(self.scaler)
        if copies := self._residuals.unpickled.residuals:
            unclaimed = Unpickled({copy: owed.pop(copy) for copy in copies})
            owed |= unclaimed.claim(
                p for p in model.parameters() if p.requires_grad and p not in owed
            )
        return {name: owed[p] for name, p in model.named_parameters() if p in owed}

    def load_state_dict(self, model: Any, residuals: Mapping[str, Any]) -> None:
        """Replaces this rank's residuals. They suit any buckets and any settings."""
        parameters = dict(model.named_parameters())
        sizes = {name: (parameter.numel(),) for name, parameter in parameters.items()}
        if odd := [name for name, r in residuals.items() if sizes.get(name) != tuple(r.shape)]:
            raise InvalidError(
                f"the model has no parameter of the name and size of the residual {abridge(odd)}: "
                "give the model that the residuals were saved from"
            )
        self.reset()
        for name, residual in residuals.items():
            p = parameters[name]
            self._residuals.loose[p] = residual.to(p.device, residual_dtype(p), copy=True)

    def __getstate__(self) -> dict[str, Any]:
        kept = {name: value for name, value in vars(self).items() if not name.startswith("_")}
        group = self._pickled_group if self.group is None else _describe_group(self.group)
        owed = self._residuals.by_parameter(self.scaler)
        return kept | {"group": None, "_pickled_group": group, "_owed": owed}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.scaler, self._pickled_group = None, state.get("_pickled_group")
        vars(self).update({name: v for name, v in state.items() if not name.startswith("_")})
        self._begin()
        # Version 1.0 pickled its buckets, and `_was_used` in the order of the first step.
        owed = dict(state["_owed"])
        for bucket in state.get("_buckets", {}).values():
            owed.update(bucket.owed())
        order = (*state.get("_was_used", ()), *owed)
        self._residuals.unpickled = Unpickled({p: owed[p] for p in order if p in owed})

    # ---- Reducing ----

    def _join(self, device: Any) -> None:
        if self.group is None and self._pickled_group is not None:
            self.group = _find_group(self._pickled_group)
        rank, self.ranks = dist.get_rank(self.group), dist.get_world_size(self.group)
        if rank != self.rank:  # many ranks may unpickle one state, whose residuals are owed once
            self.rank, self._residuals.unpickled = rank, Unpickled({})
        own = torch.tensor([*read_coding(**self.coding)[:3], self.error_feedback], device=device)
        everyones = [torch.empty_like(own) for _ in range(self.ranks)]
        dist.all_gather(everyones, own, group=self.group)
        names = ("bits", "range or zero_threshold", "block_size", "error_feedback")
        for name, values in zip(names, torch.stack(everyones).T.tolist(), strict=True):
            if len(set(values)) > 1:
                raise InvalidError(
                    f"the ranks disagree on {name}: they have {values}. Give every rank's "
                    "CompressionState the same settings"
                )
        self._has_joined = True

    def _check(self, parameters: list[Any], gradients: Any) -> None:
        if gradients.is_sparse or any(p.is_complex() for p in parameters):
            raise UnsupportedError(
                "sparse and complex gradients cannot be compressed: make them dense and real, or "
                "do not register the hook"
            )
        if not self._has_joined:
            self._join(gradients.device)

    def _find_unused(self, parameters: list[Any]) -> list[int]:
        was_used = self._was_used
        for parameter in parameters:
            if parameter not in was_used:
                was_used[parameter] = parameter.grad is not None
                parameter.register_post_accumulate_grad_hook(lambda p: was_used.update({p: True}))
        unused = [index for index, parameter in enumerate(parameters) if not was_used[parameter]]
        was_used.update(dict.fromkeys(parameters, False))
        return unused

    def _start(self, parameters: list[Any], gradients: Any, unused: list[int] | None) -> Any:
        """`unused` is None if every rank is known to have used all the parameters."""
        self._residuals.follow_step(parameters, self.scaler)
        arguments = (self, self._residuals, parameters, gradients, unused or [])
        stripes = Stripes(gradients, self.coding, self.rank, self.ranks)
        exchange: PackedExchange | PlainExchange
        if stripes.saves_bytes(gradients, parameters):
            exchange = PackedExchange(*arguments)
            exchange.start(stripes, counts_users=unused is not None)
        else:
            exchange = PlainExchange(*arguments)
            exchange.start()
        self._exchanges.append(exchange)
        return exchange.future

    def _finish_all(self) -> None:
        exchanges, self._exchanges = self._exchanges, []
        if exchanges:
            exchanges[-1].send_sums()
        for exchange in exchanges:
            exchange.finish()

    def _reduce_bucket(self, bucket: Any) -> Any:
        parameters, gradients = bucket.parameters(), bucket.buffer()
        self._check(parameters, gradients)
        if self._exchanges:
            self._exchanges[-1].send_sums()
        else:  # in case DDP skips its last bucket. Under `join` there is no backward pass.
            with contextlib.suppress(RuntimeError):
                torch.autograd.Variable._execution_engine.queue_callback(self._finish_all)
        future = self._start(parameters, gradients, self._find_unused(parameters))
        if bucket.is_last():
            self._finish_all()
            if self._residuals.unpickled.residuals:
                raise InvalidError(
                    "the state was pickled with residuals for parameters that this model does not "
                    "train: reset() drops them"
                )
        return future

    @torch.compiler.disable  # type: ignore[misc, untyped-decorator, unused-ignore]
    def _reduce_parameter(self, gradient: Any, parameter: Any) -> Any:
        """DDP's Python reducer ignores the future, so the mean must be in place on return."""
        self._check([parameter], gradient)
        # In the order of the parameter's memory, as in a bucket.
        axes = sorted(range(parameter.dim()), key=parameter.stride, reverse=True)
        gradient = gradient.detach().permute(axes)
        dense = gradient.contiguous()
        future = self._start([parameter], dense.view(-1), None)
        self._finish_all()
        if dense is not gradient:
            gradient.copy_(dense)
        return future


def compression_hook(
    state: CompressionState, bucket: dist.GradBucket
) -> torch.futures.Future[torch.Tensor]:
    """Averages gradients at a few bits each: `ddp.register_comm_hook(state, compression_hook)`."""
    if isinstance(bucket, tuple):  # from optimize_ddp="python_reducer"
        return state._reduce_parameter(*bucket)
    return state._reduce_bucket(bucket)
