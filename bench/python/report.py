"""Runs every benchmark, writes the results as JSON, and draws the README's chart from them."""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from chart import draw, draw_sizes

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


class UnavailableError(Exception):
    """This machine cannot run the benchmark."""


def output_of(*command: object) -> Any:
    return json.loads(subprocess.check_output(list(map(str, command))))


class Benchmarks:
    def __init__(self, build: Path, folder: str, model: str | None) -> None:
        self._build, self._folder, self._model = build, folder, model
        self.machine = output_of(build / "tensorferry", "info", "--json")
        self._has_gpu = any(d["name"].startswith("cuda") for d in self.machine["devices"])
        self.by_name: dict[str, Callable[[], Any]] = {
            "library": self.library,
            "moves": lambda: self._script("moves"),
            "rows": lambda: self._script("rows"),
            "small_trees": lambda: self._script("small_trees"),
            "steadiness": lambda: self._script("steadiness", folder),
            "loading": lambda: self._script("checkpoints", folder, "load"),
            "formats": lambda: self._script("formats", folder),
            "blocks": lambda: self._script("blocks", folder, needs_gpu=False),
            "remote": lambda: self._script("remote", needs_gpu=False),
            "offloading": lambda: self._on_real_weights("offloading"),
            "models": lambda: self._script("models", folder),
            "conversions": lambda: self._script("conversions", needs_gpu=False),
            "saving": lambda: self._script("checkpoints", folder, "save"),
            "training_state": lambda: self._on_real_weights("training_state", folder),
            "quantizer": lambda: self._script("quantizer"),
            "training": lambda: self._script("training"),
            "allreduce": self._allreduce,
            "slow_allreduce": self._slow_allreduce,
        }

    def library(self, *names: str) -> Any:
        command = self._build / "tensorferry", "bench", "--json", "--dir", self._folder
        return output_of(*command, *names)["results"]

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
        return [output_of(mpirun, n, self._reducer(), d) for d in devices for n in (2, 4)]

    def _slow_allreduce(self) -> Any:
        if not (shutil.which("ip") and shutil.which("tc")):
            raise UnavailableError("it needs iproute2")
        slow_link = ROOT / "bench/slow_link.sh"
        return [output_of(slow_link, "1gbit", n, self._reducer()) for n in (2, 4)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="only these, or some of `tensorferry bench`'s")
    parser.add_argument("--build", type=Path, default=ROOT / "build")
    parser.add_argument("--dir", default="/var/tmp", help="for temporary checkpoints, up to 42 GB")
    parser.add_argument("--model", help=f"real weights to move; by default {MODEL}")
    parser.add_argument("--json", type=Path, default=ROOT / "build/benchmarks.json")
    parser.add_argument("--chart", type=Path, default=ROOT / "docs/speed.svg")
    options = parser.parse_args()

    benchmarks = Benchmarks(options.build.resolve(), options.dir, options.model)
    chosen = benchmarks.by_name
    if options.names:
        chosen = {name: run for name, run in chosen.items() if name in options.names}
        if others := [name for name in options.names if name not in chosen]:
            chosen = {"library": lambda: benchmarks.library(*others)} | chosen
    report = {"machine": benchmarks.machine, "results": {}, "skipped": {}, "failed": {}}
    for name, run in chosen.items():
        print(f"== {name}", flush=True)
        try:
            report["results"][name] = run()
        except UnavailableError as reason:
            report["skipped"][name] = str(reason)
            print(f"skipped: {reason}")
        except subprocess.CalledProcessError as failure:
            report["failed"][name] = str(failure)
        options.json.write_text(json.dumps(report, indent=1) + "\n")  # a run may be cut short

    print(f"Wrote {options.json}.")
    if draw(report, options.chart):
        print(f"Drew {options.chart}.")
    else:
        print("No chart: it needs moves, loading and offloading, on a GPU.")
    if draw_sizes(report, curve := options.chart.with_stem("sizes")):
        print(f"Drew {curve}.")
    if report["failed"]:
        sys.exit(f"These failed: {', '.join(report['failed'])}")


if __name__ == "__main__":
    main()
