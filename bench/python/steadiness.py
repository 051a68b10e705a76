"""steadiness.py FOLDER: the slowest of many large copies, the tuner's trials, and CPU time.

No PyTorch operation runs on the CPU here, since its threads would hide slow wake-ups of ours.
"""

import os
import statistics
import sys
import tempfile
import time
from typing import Any

import torch  # type: ignore[import-not-found, unused-ignore]
from measure import LINK, OURS, Way, expect_equal, link, race, report, report_amount, seconds

import tensorferry as ferry

GIB = 1 << 30


def slowest(title: str, way: Way, wanted: Any, is_upload: bool) -> None:
    """Of 20 calls after the first. The pause before each lets all threads fall asleep."""
    seconds(way, expect_equal(wanted))
    taken = []
    for _ in range(20):
        time.sleep(0.02)
        taken.append(seconds(way))
    times = {OURS: max(taken), "our median": statistics.median(taken)}
    report(f"the slowest of 20, {title}", times | race({LINK: link(GIB, is_upload)}), GIB)


def trials(upload: Way, cores: int) -> None:
    """The tuner starts afresh, and so makes its trials among these uploads."""
    allowed = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, allowed[:cores])
    ferry.trim()
    taken = [seconds(upload) for _ in range(16)][1:]
    os.sched_setaffinity(0, allowed)
    ferry.trim()
    worst = max(b / max(a, c) for a, b, c in zip(taken, taken[1:], taken[2:], strict=False))
    report_amount(f"the tuner's slowest trial, cores: {cores}", worst, "of its neighbours' time")


def cost(upload: Way, threads: int) -> tuple[float, float]:
    """The medians of one upload's time and CPU time, once the tuner has settled."""
    ferry.configure(threads=threads)
    taken, used = [], []
    for _ in range(24):
        before = time.process_time()
        taken.append(seconds(upload))
        used.append(time.process_time() - before)
    return statistics.median(taken[15:]), statistics.median(used[15:])


def cpu_time(upload: Way) -> None:
    taken, used = cost(upload, 0)
    report_amount("1 GiB up, default threads", used / taken, "cores busy")
    for threads in range(2, ferry.stats()["threads"] + 1):
        fixed_taken, fixed_used = cost(upload, threads)
        if taken / fixed_taken >= 0.95:
            break
    report(
        "CPU time for 1 GiB up",
        {OURS: used, f"ours on {threads} threads, 0.95 as fast": fixed_used},
    )
    ferry.configure(threads=0)


def main() -> None:
    there = torch.rand(GIB // 4, device="cuda")
    slowest("1 GiB into a new host tensor", lambda: ferry.to(there, "cpu"), there, False)
    here = ferry.to(there, "cpu")

    def upload() -> Any:
        return ferry.to(here, "cuda")

    slowest("1 GiB up", upload, there, True)
    with tempfile.TemporaryDirectory(dir=sys.argv[1]) as folder:
        state = {f"part{at:02}": part for at, part in enumerate(there.chunk(30))}
        path = f"{folder}/model.safetensors"
        ferry.save(state, path, durable=False)
        slowest("1 GiB loaded from the page cache", lambda: ferry.load(path, "cuda"), state, True)
    for cores in (1, 2, 4):
        trials(upload, cores)
    cpu_time(upload)


if __name__ == "__main__":
    main()
