"""The command that runs the benchmarks, and the tables and charts of their results."""

import json
import os
import pathlib
import runpy
import subprocess
import sys

import pytest

BENCH = pathlib.Path(__file__).parents[2] / "bench/python"
MACHINE = {"devices": [{"name": "cuda:0", "model": "NVIDIA X"}], "threads": 8}


def test_results_and_failures_reach_the_json():
    build = os.environ.get("FERRY_BUILD") or pytest.skip("FERRY_BUILD is not set")
    command = [sys.executable, BENCH / "report.py", f"--build={build}", "--json=j"]
    subprocess.run([*command, "startup"], check=True)
    report = json.loads(pathlib.Path("j").read_text())
    assert report["results"]["startup"][0]["unit"] == "ms"

    assert subprocess.run([*command, "nonsense"], check=False).returncode == 1
    assert list(json.loads(pathlib.Path("j").read_text())["failed"]) == ["library"]


def test_the_chart_shows_each_peer_at_its_best():
    pytest.importorskip("matplotlib")
    chart = runpy.run_path(BENCH / "chart.py")
    seconds = {"TensorFerry": 0.02, "the link": 0.025, "safetensors a": 0.5, "safetensors b": 0.3}
    rows = [{"work": work, "bytes": 10**9, "seconds": seconds} for work in chart["PANELS"]]
    assert chart["draw_peers"](
        {"machine": MACHINE, "results": {"any": rows}}, pathlib.Path("c.svg")
    )
    drawn = pathlib.Path("c.svg").read_text()
    assert [drawn.count(f">{text}<") for text in ("50.0", "40.0", "3.3", "2.0")] == [4, 4, 4, 0]


def test_a_run_replaces_only_its_own_rows_of_its_own_machine(monkeypatch):
    monkeypatch.syspath_prepend(BENCH)
    publish = runpy.run_path(BENCH / "publish.py")
    seconds = {"TensorFerry": 0.02, "the link": 0.018, "a | b": 0.5}
    timed = {"work": "up", "bytes": 10**9, "seconds": seconds}
    page = f"Before.\n\n{publish['END']}\n"
    for machine, results in [
        (MACHINE, {"idle": [{"work": "held", "value": 1, "unit": "MiB"}], "large": [timed]}),
        (MACHINE | {"threads": 2}, {"idle": [{"work": "held", "value": 2, "unit": "MiB"}]}),
        (MACHINE, {"idle": [{"work": "held", "value": 0.25, "unit": "MiB"}]}),
    ]:
        page = publish["with_results"](page, {"machine": machine, "results": results})
    assert [line for line in page.splitlines() if line and line not in publish["HEADER"]] == [
        "Before.",
        "### NVIDIA X, 8 cores",
        "| | **Copies from C** | | | |",
        r"| `large` | up | 20.0 ms, 50.0 GB/s | 0.90 | a \| b: 500 ms, 25.00x |",
        "| | **Other costs** | | | |",
        "| `idle` | held | 0.250 MiB |  |  |",
        "### NVIDIA X, 2 cores",
        "| | **Other costs** | | | |",
        "| `idle` | held | 2 MiB |  |  |",
        publish["END"],
    ]
