"""Runs the benchmarks, and writes their results as JSON for publish.py.

A result is an amount, with a `value` and a `unit`, or the `seconds` of each way to move `bytes`.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from chart import LINK, OURS

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


class UnavailableError(Exception):
    """This machine cannot run the benchmark."""


def output_of(*command: object) -> Any:
    return json.loads(subprocess.check_output(list(map(str, command))))


def from_library(row: dict[str, Any]) -> dict[str, Any]:
    """A row of `tensorferry bench`, in the form of the scripts' results."""
    if "seconds" not in row:
        return {key: row[key] for key in ("benchmark", "work", "value", "unit")}
    ways = {
        OURS: row["seconds"],
        row["baseline"]: row["baseline_seconds"],
        LINK: row.get("link_seconds"),
    }
    seconds = {way: taken for way, taken in ways.items() if taken}
    return {key: row[key] for key in ("benchmark", "work", "bytes")} | {"seconds": seconds}


def from_reducer(row: dict[str, Any]) -> dict[str, Any]:
    sent = f"{row['bytes_sent'] / 1e6:.2f} MB sent for {row['bytes_as_floats'] / 1e6:.0f} of floats"
    return {
        "work": f"64 MiB on {row['device']} over {row['ranks']} ranks, {sent}",
        "bytes": 0,
        "seconds": {OURS: row["seconds"], "MPI_Allreduce": row["mpi_seconds"]},
    }


def break_even(row: dict[str, Any]) -> dict[str, Any]:
    """The speed of a rank's link at which the bytes saved take as long as our whole step."""
    saved = row["bytes_as_floats"] - row["bytes_sent"]
    work = f"the break-even speed on {row['device']} over {row['ranks']} ranks"
    return {"work": work, "value": 8 * saved / row["seconds"] / 1e9, "unit": "Gbit/s"}


class Benchmarks:
    def __init__(self, build: Path, folder: str, model: str | None) -> None:
        self._build, self._folder, self._model = build, folder, model
        self._tool = tool = str(build / "tensorferry")
        self.machine = output_of(tool, "info", "--json")
        self._has_gpu = any(d["name"].startswith("cuda") for d in self.machine["devices"])
        self.by_name: dict[str, Callable[[], Any]] = {
            "library": self.library,
            "moves": lambda: self._script("moves"),
            "rows": lambda: self._script("rows"),
            "small_trees": lambda: self._script("small_trees"),
            "steadiness": lambda: self._script("steadiness", folder),
            "loading": lambda: self._script("checkpoints", folder, "load"),
            "headers": lambda: self._script("headers", folder, tool, needs_gpu=False),
            "formats": lambda: self._script("formats", folder),
            "blocks": lambda: self._script("blocks", folder, needs_gpu=False),
            "remote": lambda: self._script("remote", needs_gpu=False),
            "offloading": lambda: self._on_real_weights("offloading"),
            "models": lambda: self._script("models", folder),
            "conversions": lambda: self._script("conversions", needs_gpu=False),
            "saving": lambda: self._script("checkpoints", folder, "save"),
            "async_saves": lambda: self._on_real_weights("training_state", folder, "pause"),
            "steps": lambda: self._on_real_weights("training_state", folder, "steps"),
            "pytorch_saves": lambda: self._on_real_weights("training_state", folder, "peers"),
            "sharded": lambda: self._on_real_weights("training_state", folder, "sharded"),
            "parking": lambda: self._on_real_weights("parking"),
            "quantizer": lambda: self._script("quantizer"),
            "training": lambda: self._script("training"),
            "allreduce": self._allreduce,
            "slow_allreduce": self._slow_allreduce,
        }

    def library(self, *names: str) -> Any:
        command = self._tool, "bench", "--json", "--dir", self._folder
        return list(map(from_library, output_of(*command, *names)["results"]))

    def _require_gpu(self) -> None:
        if not self._has_gpu:
            raise UnavailableError("it needs a GPU")

    def _script(self, name: str, *arguments: str, needs_gpu: bool = True) -> Any:
        if needs_gpu:
            self._require_gpu()
        with tempfile.NamedTemporaryFile("r", encoding="utf-8") as record:
            environment = {**os.environ, "FERRY_BENCH_RECORD": record.name}
            command = [sys.executable, str(HERE / f"{name}.py"), *arguments]
            subprocess.run(command, env=environment, check=True)
            return [json.loads(line) for line in record]

    def _on_real_weights(self, name: str, *arguments: str) -> Any:
        self._require_gpu()
        if self._model is None:
            import huggingface_hub  # type: ignore[import-not-found, unused-ignore]

            self._model = huggingface_hub.hf_hub_download(MODEL, "model.safetensors")
        return self._script(name, self._model, *arguments)

    def _reducer(self) -> Path:
        if not (program := self._build / "bench_allreduce").exists():
            raise UnavailableError("the build has no MPI")
        return program

    def _allreduce(self) -> Any:
        devices = ["cpu", "cuda"] if self._has_gpu else ["cpu"]
        mpirun = ROOT / "scripts/mpirun.sh"
        rows = [output_of(mpirun, n, self._reducer(), d) for d in devices for n in (2, 4)]
        return [*map(from_reducer, rows), *map(break_even, rows)]

    def _slow_allreduce(self) -> Any:
        if not (shutil.which("ip") and shutil.which("tc")):
            raise UnavailableError("it needs iproute2")
        slow_link = ROOT / "bench/slow_link.sh"
        return [from_reducer(output_of(slow_link, "1gbit", n, self._reducer())) for n in (2, 4)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="only these, or some of `tensorferry bench`'s")
    parser.add_argument("--build", type=Path, default=ROOT / "build")
    parser.add_argument("--dir", default="/var/tmp", help="for temporary checkpoints, up to 42 GB")
    parser.add_argument("--model", help=f"real weights to move; by default {MODEL}")
    parser.add_argument("--json", type=Path, default=ROOT / "build/benchmarks.json")
    options = parser.parse_args()

    benchmarks = Benchmarks(options.build.resolve(), options.dir, options.model)
    chosen = benchmarks.by_name
    if options.names:
        chosen = {name: run for name, run in chosen.items() if name in options.names}
        if others := [name for name in options.names if name not in chosen]:
            chosen = {"library": lambda: benchmarks.library(*others)} | chosen
    report = {"machine": benchmarks.machine, "results": {}, "skipped": {}, "failed": {}}
    began = time.monotonic()
    for name, run in chosen.items():
        print(f"== {name}, at {time.monotonic() - began:.0f} s", flush=True)
        try:
            for result in run():
                report["results"].setdefault(result.pop("benchmark", name), []).append(result)
        except UnavailableError as reason:
            report["skipped"][name] = str(reason)
            print(f"skipped: {reason}")
        except subprocess.CalledProcessError as failure:
            report["failed"][name] = str(failure)
        options.json.write_text(json.dumps(report, indent=1) + "\n")  # a run may be cut short

    print(f"Wrote {options.json}.")
    if report["failed"]:
        sys.exit(f"These failed: {', '.join(report['failed'])}")


if __name__ == "__main__":
    main()
