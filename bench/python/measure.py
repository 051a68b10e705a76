"""What the Python benchmarks share: timing rivals in turns, and the link's rate."""

import json
import os
import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any

import torch  # type: ignore[import-not-found, unused-ignore]

Way = Callable[[], Any]
OURS, LINK = "TensorFerry", "the link"
_LINK_SAMPLE_BYTES = 1 << 30


def seconds(way: Way, check: Callable[[Any], object] | None = None) -> float:
    """The time until the GPU is done too. Freeing the result is not counted."""
    synchronize = torch.cuda.current_stream().synchronize if torch.cuda.is_available() else int
    synchronize()
    began = time.perf_counter()
    result = way()
    synchronize()
    taken = time.perf_counter() - began
    if check is not None:
        check(result)
    return taken


def race(
    ways: Mapping[str, Way],
    check: Callable[[Any], object] | None = None,
    rounds: int = 3,
    burst: int = 3,
    before: Way = int,
) -> dict[str, float]:
    """Medians. In each round every way has `burst` runs; before its first, one that is checked."""
    times: dict[str, list[float]] = {name: [] for name in ways}
    for turn in range(rounds):
        for name, way in ways.items():
            if turn == 0:
                before()
                seconds(way, check)
            time.sleep(0.03)  # lets the last one's threads stop spinning
            for _ in range(burst):
                before()
                times[name].append(seconds(way))
    return {name: statistics.median(taken) for name, taken in times.items()}


def link(nbytes: int, is_upload: bool) -> Way:
    """One pinned copy, whose rate is L."""
    host = torch.empty(nbytes, dtype=torch.uint8, pin_memory=True)
    there = torch.empty(nbytes, dtype=torch.uint8, device="cuda")
    dst, src = (there, host) if is_upload else (host, there)
    return lambda: dst.copy_(src, non_blocking=True) is None


def link_seconds(nbytes: int, is_upload: bool) -> dict[str, float]:
    """The time that L gives for `nbytes`, which may be more than is worth pinning."""
    (taken,) = race({LINK: link(_LINK_SAMPLE_BYTES, is_upload)}).values()
    return {LINK: taken * nbytes / _LINK_SAMPLE_BYTES}


def llama_state(layers: int, device: str) -> dict[str, Any]:
    """Random bfloat16 weights of Llama-like shapes. Eight layers make 4 GB."""
    wide, inner, narrow = 4096, 14336, 1024
    layer = {"q": (wide, wide), "k": (narrow, wide), "v": (narrow, wide), "o": (wide, wide)}
    layer |= {"gate": (inner, wide), "up": (inner, wide), "down": (wide, inner)}
    shapes: dict[str, tuple[int, ...]] = {"embed": (32000, wide), "head": (32000, wide)}
    for number in range(layers):
        shapes |= {f"layers.{number}.{name}": shape for name, shape in layer.items()}
        shapes |= {f"layers.{number}.norm{i}": (wide,) for i in range(2)}
    return {n: torch.randn(s, dtype=torch.bfloat16, device=device) for n, s in shapes.items()}


def expect_equal(wanted: Any) -> Callable[[Any], None]:
    """Checks a tensor, a list or a dict. The link's way gives no tensors."""

    def flat(tree: Any) -> list[Any]:
        if isinstance(tree, dict):
            return [tree[name] for name in sorted(tree)]
        return [tree] if torch.is_tensor(tree) else list(tree)

    def check(got: Any) -> None:
        for a, b in zip(flat(got), flat(wanted), strict=True) if got is not False else ():
            if not torch.equal(a.to(b.device), b):
                raise SystemExit("wrong result")

    return check


def _record(result: Mapping[str, object]) -> None:
    """For report.py, which names a file to add lines to."""
    if path := os.environ.get("FERRY_BENCH_RECORD"):
        with open(path, "a", encoding="utf-8") as file:
            print(json.dumps(result), file=file)


def report_amount(title: str, value: float, unit: str) -> None:
    _record({"work": title, "value": value, "unit": unit})
    print(f"{title}: {value:.4f} {unit}", flush=True)


def report(title: str, times: Mapping[str, float], nbytes: int = 0) -> None:
    _record({"work": title, "bytes": nbytes, "seconds": dict(times)})
    print(title)
    for name, taken in times.items():
        rate = f"{nbytes / taken / 1e9:7.2f} GB/s" if nbytes else ""
        ratio = "" if name == OURS else f"  ours is {taken / times[OURS]:.2f}x"
        print(f"  {name:44}{taken * 1e3:10.4f} ms{rate}{ratio}", flush=True)
