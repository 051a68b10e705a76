"""The command that runs the benchmarks, and its chart."""

import json
import os
import pathlib
import runpy
import subprocess
import sys

import pytest

BENCH = pathlib.Path(__file__).parents[2] / "bench/python"


def test_results_and_failures_reach_the_json():
    build = os.environ.get("FERRY_BUILD") or pytest.skip("FERRY_BUILD is not set")
    command = [sys.executable, BENCH / "report.py", f"--build={build}", "--json=j", "--chart=c.svg"]
    subprocess.run([*command, "startup"], check=True)
    report = json.loads(pathlib.Path("j").read_text())
    assert report["results"]["library"][0]["unit"] == "ms"
    assert not pathlib.Path("c.svg").exists()

    assert subprocess.run([*command, "nonsense"], check=False).returncode == 1
    assert list(json.loads(pathlib.Path("j").read_text())["failed"]) == ["library"]


def test_the_chart_shows_each_peer_at_its_best():
    pytest.importorskip("matplotlib")
    chart = runpy.run_path(BENCH / "chart.py")
    seconds = {"TensorFerry": 0.02, "the link": 0.025, "safetensors a": 0.5, "safetensors b": 0.3}
    rows = [{"work": work, "bytes": 10**9, "seconds": seconds} for work in chart["PANELS"]]
    machine = {"devices": [{"name": "cuda:0", "model": "NVIDIA X"}]}
    assert chart["draw"]({"machine": machine, "results": {"any": rows}}, pathlib.Path("c.svg"))
    drawn = pathlib.Path("c.svg").read_text()
    assert [drawn.count(f">{text}<") for text in ("50.0", "40.0", "3.3", "2.0")] == [4, 4, 4, 0]
