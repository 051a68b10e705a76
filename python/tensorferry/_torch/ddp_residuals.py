"""What a rank of the DDP hook has yet to send, kept by parameter across steps."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch  # type: ignore[import-not-found, unused-ignore]

SAMPLE_SIZE = 16


def residual_dtype(tensor: Any) -> Any:
    return torch.promote_types(tensor.dtype, torch.float32)


class Bucket:
    """The residuals of one list of parameters. `own` is the stripe that this rank sums."""

    def __init__(self, parameters: list[Any], gradients: Any, own: slice) -> None:
        self.parameters, self.own = parameters, own
        self.residual = torch.zeros_like(gradients, dtype=residual_dtype(gradients))
        self.own_residual = torch.zeros_like(self.residual[own])

    def owed(self) -> dict[Any, Any]:
        """A copy of each parameter's residual, whichever stage held it back."""
        total = self.residual.clone()
        total[self.own] += self.own_residual
        return dict(zip(self.parameters, split(total, self.parameters), strict=True))


def split(flat: Any, parameters: list[Any]) -> list[Any]:
    return list(flat.split([parameter.numel() for parameter in parameters]))


def _sample(parameter: Any) -> list[float]:
    step = max(1, parameter.numel() // SAMPLE_SIZE)
    return list(parameter.detach().flatten()[::step].tolist())


class Unpickled:
    """Residuals that are keyed by a pickle's copies of the parameters.

    The hook never learns a parameter's name. So a parameter gets the residual of a copy with its
    shape and dtype. That is the parameter itself or a copy with its values if there is one, and
    otherwise the first such copy.
    """

    def __init__(self, residuals: dict[Any, Any]) -> None:
        self.residuals = dict(residuals)
        self._samples: defaultdict[Any, dict[Any, list[float]]] = defaultdict(dict)
        for copy in residuals:
            self._samples[copy.shape, copy.dtype][copy] = _sample(copy)

    def claim(self, parameters: Iterable[Any]) -> dict[Any, Any]:
        claimed = {}
        for parameter in parameters:
            if samples := self._samples.get((parameter.shape, parameter.dtype)):
                match = parameter
                if parameter not in samples:
                    wanted = _sample(parameter)
                    match = next((c for c in samples if samples[c] == wanted), next(iter(samples)))
                del samples[match]
                claimed[parameter] = self.residuals.pop(match).to(parameter.device)
        return claimed


class Residuals:
    """A rank's residuals. They are in the units of the loss scale of the step that made them."""

    def __init__(self) -> None:
        self._step = 0
        self._last_steps: dict[Any, int] = {}  # by parameter, in the order of the first step
        self.reset()

    def reset(self) -> None:
        self.loose: dict[Any, Any] = {}  # by parameter, for those that are in no bucket
        self.unpickled = Unpickled({})
        self._buckets: dict[Any, Bucket | None] = {}  # by parameter; None if it is sent plain
        self._scale: Any = None
        self._are_finite: list[Any] = []  # a flag for each result of this step

    # ---- From step to step. On a GPU the host waits for none of this. ----

    def note_result(self, gradients: Any) -> None:
        if gradients.numel() > 0:
            self._are_finite.append(torch.stack(torch.aminmax(gradients)).isfinite().all())

    def _factor(self, scale: Any) -> Any:
        """The factor that converts the residuals to `scale`. It is 0 if their step overflowed."""
        if not self._are_finite:
            return None
        device = self._are_finite[0].device
        factor = torch.stack([flag.to(device) for flag in self._are_finite]).all().double()
        if scale is not None and self._scale is not None:
            factor *= (scale / self._scale).nan_to_num(0, 0, 0).to(device)
        return None if factor.is_cpu and factor == 1 else factor

    def _read_scale(self, scaler: Any, device: Any) -> Any:
        if scaler is None:
            return None
        return scaler.scale(torch.ones((), dtype=torch.float64, device=device))

    def follow_step(self, parameters: list[Any], scaler: Any) -> None:
        """A step begins when a parameter comes again: DDP's Python reducer marks no last one."""
        if self._step == 0 or any(self._last_steps.get(p) == self._step for p in parameters):
            self._step += 1
            self._begin_step(self._read_scale(scaler, parameters[0].device))
        self._last_steps.update(dict.fromkeys(parameters, self._step))

    def _begin_step(self, scale: Any) -> None:
        if (factor := self._factor(scale)) is not None:
            residuals = [*self.loose.values(), *self.unpickled.residuals.values()]
            for bucket in self._distinct_buckets():
                residuals += [bucket.residual, bucket.own_residual]
            for residual in residuals:
                residual.mul_(factor.to(residual.device))
        self._scale, self._are_finite = scale, []

    # ---- Buckets. DDP regroups the parameters after the first step. ----

    def _distinct_buckets(self) -> set[Bucket]:
        return {bucket for bucket in self._buckets.values() if bucket is not None}

    def loosen(self, parameters: list[Any]) -> None:
        """Moves these parameters' residuals to `loose`, with all that share a bucket with them."""
        for parameter in parameters:
            if (bucket := self._buckets.get(parameter)) is not None:
                self.loose.update(bucket.owed())
                self._buckets.update(dict.fromkeys(bucket.parameters))
        self.loose.update(self.unpickled.claim(p for p in parameters if p not in self._buckets))
        self._buckets.update(dict.fromkeys(parameters))

    def bucket_for(self, parameters: list[Any], gradients: Any, own: slice) -> Bucket:
        bucket = self._buckets.get(parameters[0])
        if bucket is not None and list(map(id, bucket.parameters)) == list(map(id, parameters)):
            return bucket
        self.loosen(parameters)
        bucket = Bucket(parameters, gradients, own)
        for parameter, residual in zip(parameters, split(bucket.residual, parameters), strict=True):
            if parameter in self.loose:
                residual.copy_(self.loose.pop(parameter))
        self._buckets.update(dict.fromkeys(parameters, bucket))
        return bucket

    def by_parameter(self, scaler: Any) -> dict[Any, Any]:
        """Copies of the residuals as the next step would use them, in the first step's order."""
        owed = {p: r.clone() for p, r in (self.loose | self.unpickled.residuals).items()}
        for bucket in self._distinct_buckets():
            owed.update(bucket.owed())
        for parameter in self._buckets.keys() - owed.keys():
            owed[parameter] = parameter.new_zeros(
                parameter.numel(), dtype=residual_dtype(parameter)
            )
        scale = None if self._scale is None else self._read_scale(scaler, self._scale.device)
        if (factor := self._factor(scale)) is not None:
            for residual in owed.values():
                residual.mul_(factor.to(residual.device))
        return {p: owed[p] for p in (*self._last_steps, *owed) if p in owed}
