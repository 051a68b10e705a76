"""headers.py FOLDER COMMAND: the command's CPU time and peak memory for files of many tensors."""

import os
import subprocess
import sys
import tempfile

import numpy as np
from measure import OURS, report, report_amount

import tensorferry as ferry

RUNS = 3

# A child's peak counts its parent's memory at the fork, so a small process starts the command.
MEASURE = """
import os, subprocess, sys
_, status, usage = os.wait4(subprocess.Popen(sys.argv[1:], stdout=subprocess.DEVNULL).pid, 0)
print(usage.ru_utime + usage.ru_stime, usage.ru_maxrss)
sys.exit(status != 0)
"""


def cost_of(command: list[str]) -> tuple[float, float]:
    """Seconds and MiB. With no GPU in sight, the driver's start is not counted."""
    environment = {**os.environ, "CUDA_VISIBLE_DEVICES": ""}
    output = subprocess.check_output([sys.executable, "-c", MEASURE, *command], env=environment)
    taken, kibibytes = map(float, output.split())
    return taken, kibibytes / 1024


def main() -> None:
    parent, program = sys.argv[1:]
    for count in (10_000, 100_000):
        rows = np.random.default_rng(0).random((count, 64), np.float32)
        with tempfile.TemporaryDirectory(dir=parent) as folder:
            path, copy = f"{folder}/a.safetensors", f"{folder}/b.safetensors"
            ferry.save({f"layers.{at}.weight": row for at, row in enumerate(rows)}, path)
            for verb, *rest in (["inspect"], ["load"], ["convert", copy]):
                runs = sorted(cost_of([program, verb, path, *rest]) for _ in range(RUNS))
                taken, peak = runs[RUNS // 2]
                title = f"{verb} {count:,} tensors of 256 bytes"
                report(f"{title}, CPU time", {OURS: taken})
                report_amount(f"{title}, peak memory", peak, "MiB")
            if not np.array_equal(ferry.load(copy)[f"layers.{count - 1}.weight"], rows[-1]):
                raise SystemExit("wrong result")


if __name__ == "__main__":
    main()
