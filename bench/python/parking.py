"""parking.py CHECKPOINT [LAYERS]: times `park`, regions and their rivals on its weights, repeated.

The default of 19 layers of Llama's shapes makes 8.8 GB.
"""

import functools
import mmap
import pathlib
import statistics
import sys
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch  # type: ignore[import-not-found, unused-ignore]
from measure import OURS, link_seconds, llama_state, report, report_amount, seconds

import tensorferry as ferry

ROUNDS = 5
PLAIN, KEPT, UNCHANGED = "a model", "keep=True and all changed", "keep=True and none changed"


def real_model(weights: Any, layers: int) -> Any:
    """Each tensor starts elsewhere in the weights, so that no two segments are the same."""
    model = torch.nn.ParameterList(llama_state(layers, "cuda").values()).requires_grad_(False)
    for number, parameter in enumerate(model):
        for part in parameter.view(-1).split(len(weights)):
            part.copy_(weights.roll(number * 4099)[: len(part)])
    return model


def fingerprint(model: Any) -> list[int]:
    words = [p.view(-1).view(torch.int64) for p in model]
    places = torch.arange(1, max(map(len, words)) + 1, device="cuda")
    return list(torch.stack([(x * places[: len(x)]).sum() for x in words]).tolist())


def change(model: Any, turn: int) -> None:
    """Flips low bits of every value, as a step of training would. Four turns undo it."""
    for parameter in model:
        parameter.view(torch.int16).bitwise_xor_(1 + turn % 2)


def resident_bytes() -> int:
    return int(pathlib.Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE


class Cycles:
    """Times a way off the GPU and back, and checks the result."""

    def __init__(self, model: Any) -> None:
        self.model = model
        self.nbytes = sum(p.nbytes for p in model)
        self.times: dict[tuple[str, str], list[float]] = defaultdict(list)
        self.amounts: dict[str, float] = {}  # of the last cycle

    def run(self, name: str, leave: Callable[[], Callable[[], Any]]) -> None:
        """`leave` gives the function that comes back."""
        wanted, ways_back = fingerprint(self.model), []
        torch.cuda.empty_cache()
        host, free = resident_bytes(), torch.cuda.mem_get_info()[0]
        self.times[name, "park"].append(seconds(lambda: ways_back.append(leave())))
        self.amounts["GPU memory freed"] = torch.cuda.mem_get_info()[0] - free
        self.amounts["host memory added while parked"] = resident_bytes() - host
        self.times[name, "resume"].append(seconds(ways_back.pop()))
        self.amounts["host memory added after the resume"] = resident_bytes() - host
        if fingerprint(self.model) != wanted:
            raise SystemExit("wrong result")

    def median(self, name: str, *legs: str) -> float:
        return sum(statistics.median(self.times[name, leg]) for leg in legs)

    def report(self, name: str) -> None:
        for leg in ("park", "resume"):
            times = {OURS: self.median(name, leg)} | link_seconds(self.nbytes, leg == "resume")
            report(f"{leg}, {name}", times, self.nbytes)

    def report_memory(self, name: str) -> None:
        for what, amount in self.amounts.items():
            report_amount(f"{what}, {name}", amount / self.nbytes, "of the weights")


def parking(cycles: Cycles) -> None:
    handles = []

    def park(keep: bool) -> Callable[[], None]:
        handles.append(ferry.park(cycles.model, keep=keep))
        return handles[-1].resume

    for _ in range(ROUNDS):
        cycles.run(PLAIN, functools.partial(park, keep=False))
    cycles.report(PLAIN)
    cycles.report_memory(PLAIN)
    park(keep=True)()
    for turn in range(ROUNDS):
        change(cycles.model, turn)
        cycles.run(KEPT, functools.partial(park, keep=True))
        assert handles[-1].copied_nbytes == handles[-1].nbytes
    cycles.report(KEPT)
    for _ in range(ROUNDS):
        cycles.run(UNCHANGED, functools.partial(park, keep=True))
    report_amount(f"copied by a park, {UNCHANGED}", handles[-1].copied_nbytes, "bytes")
    cycles.report(UNCHANGED)
    ferry.trim()


def in_small_tensors(state: list[Any], nbytes: int) -> None:
    cycles = Cycles([x.clone() for x in state * (nbytes // sum(x.nbytes for x in state))])
    name = f"as {len(cycles.model):,} tensors"
    for _ in range(ROUNDS):
        cycles.run(name, lambda: ferry.park(cycles.model).resume)
    cycles.report(name)


def rivals(cycles: Cycles) -> None:
    """Both give the memory back to the driver, as `park` does."""
    model = cycles.model

    def by_to() -> Callable[[], Any]:
        model.to("cpu")
        torch.cuda.empty_cache()
        return functools.partial(model.to, "cuda")

    def from_pinned() -> None:
        for parameter, copy in zip(model, pinned, strict=True):
            parameter.data = copy.to("cuda", non_blocking=True)

    def by_pinned() -> Callable[[], Any]:
        for parameter, copy in zip(model, pinned, strict=True):
            parameter.data = copy.copy_(parameter, non_blocking=True)
        torch.cuda.synchronize()
        torch.cuda.empty_cache()
        return from_pinned

    pinned = [torch.empty_like(p, device="cpu", pin_memory=True) for p in model]
    for _ in range(ROUNDS):
        cycles.run("pinned", by_pinned)
    cycles.run("to", by_to)
    for title, ours, theirs, name in (
        ("park and resume, a model", PLAIN, "to", "module.to"),
        (
            f"park and resume, {KEPT}",
            KEPT,
            "pinned",
            "non-blocking copies to warm pinned memory",
        ),
    ):
        legs = ("park", "resume")
        report(title, {OURS: cycles.median(ours, *legs), name: cycles.median(theirs, *legs)})


def in_a_region(model: Any) -> None:
    with ferry.torch.region() as region:
        cycles = Cycles(torch.nn.ParameterList(p.clone() for p in model).requires_grad_(False))

    def park(keep: bool) -> Callable[[], None]:
        region.park(keep=keep)
        return region.resume  # type: ignore[no-any-return, unused-ignore]

    for _ in range(ROUNDS):
        cycles.run("a region", functools.partial(park, keep=False))
    cycles.report("a region")
    cycles.report_memory("a region")
    park(keep=True)()
    for turn in range(ROUNDS):
        change(cycles.model, turn)
        cycles.run(f"a region, {KEPT}", functools.partial(park, keep=True))
    cycles.report(f"a region, {KEPT}")


def main() -> None:
    state = list(ferry.load(sys.argv[1], "cuda", dtype="bfloat16").values())
    layers = int(sys.argv[2]) if len(sys.argv) > 2 else 19
    cycles = Cycles(real_model(torch.cat([x.flatten() for x in state]), layers))
    parking(cycles)
    in_a_region(cycles.model)
    rivals(cycles)
    in_small_tensors(state, cycles.nbytes)


if __name__ == "__main__":
    main()
