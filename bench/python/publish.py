"""Writes the results of report.py into docs/performance.md, and draws the manual's charts.

Each machine has one table. The rows of the benchmarks that were run replace their earlier rows, and
the other rows stay.
"""

import argparse
import json
import re
from pathlib import Path
from typing import Any

import chart

ROOT = Path(__file__).resolve().parents[2]
END = "<!-- The tables above are written by bench/python/publish.py. -->"
HEADER = [
    "| benchmark | work | TensorFerry | in L | others, and their time over ours |",
    "| --- | --- | --- | --- | --- |",
]
TOPICS = {
    "Copies from Python": "moves small_trees rows conversions steadiness training",
    "Checkpoints from Python": "loading formats blocks remote saving",
    "Models": "models offloading parking",
    "Training state": "async_saves steps pytorch_saves sharded",
    "Gradients": "quantizer allreduce slow_allreduce fetch quantize hostquant",
    "Copies from C": "large medium pinned cores many stream casts strides layouts",
    "Overlap from C": "prefetch lanes latency plans",
    "Checkpoints from C and the command": "cached parts cold headers",
}
OTHER_TOPIC = "Other costs"


def three_digits(value: float) -> str:
    return f"{value:,.0f}" if value >= 99.95 or isinstance(value, int) else f"{value:#.3g}"


def duration(seconds: float) -> str:
    scale, unit = (1, "s") if seconds >= 1 else (1e3, "ms") if seconds >= 1e-3 else (1e6, "us")
    return f"{three_digits(seconds * scale)} {unit}"


def cells_of(result: dict[str, Any]) -> list[str]:
    if "value" in result:
        return [result["work"], f"{three_digits(result['value'])} {result['unit']}".strip(), "", ""]
    others = dict(result["seconds"])
    ours, link = others.pop(chart.OURS), others.pop(chart.LINK, None)
    rate = f", {three_digits(result['bytes'] / ours / 1e9)} GB/s" if result["bytes"] else ""
    compared = (f"{way}: {duration(taken)}, {taken / ours:.2f}x" for way, taken in others.items())
    of_link = f"{link / ours:.2f}" if link else ""
    return [result["work"], duration(ours) + rate, of_link, "<br>".join(compared)]


def rows_of(name: str, results: list[dict[str, Any]]) -> list[str]:
    listed = (result for result in results if not chart.is_in_a_curve(name, result))
    return [
        "| " + " | ".join(cell.replace("|", r"\|") for cell in [f"`{name}`", *cells]) + " |"
        for cells in map(cells_of, listed)
    ]


def by_topic(rows: dict[str, list[str]]) -> list[str]:
    """All the benchmarks' rows, with a row that names each topic before its own."""
    rest, table = dict(rows), []
    for topic, names in [*TOPICS.items(), (OTHER_TOPIC, " ".join(rows))]:
        if own := [row for name in names.split() for row in rest.pop(name, ())]:
            table += [f"| | **{topic}** | | | |", *own]
    return table


def with_results(page: str, report: dict[str, Any]) -> str:
    """A machine that has no table yet gets one after the others."""
    heading = f"### {chart.machine_of(report)}\n\n"
    found = re.search(rf"^{re.escape(heading)}((?:\|.*\n)+)\n", page, re.MULTILINE)
    rows: dict[str, list[str]] = {}
    for row in found[1].splitlines()[len(HEADER) :] if found else ():
        if row.startswith("| `"):
            rows.setdefault(row.split("`")[1], []).append(row)
    rows |= {name: rows_of(name, results) for name, results in report["results"].items()}
    table = "\n".join([*HEADER, *by_topic(rows)])
    begin, end = found.span() if found else (page.index(END),) * 2
    return f"{page[:begin]}{heading}{table}\n\n{page[end:]}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("json", type=Path, help="what report.py wrote")
    parser.add_argument("--docs", type=Path, default=ROOT / "docs")
    options = parser.parse_args()
    report = json.loads(options.json.read_text(encoding="utf-8"))
    page = options.docs / "performance.md"
    page.write_text(with_results(page.read_text(encoding="utf-8"), report), encoding="utf-8")
    print(f"Wrote {page}.")
    for name, draw in chart.CHARTS.items():
        if draw(report, options.docs / name):
            print(f"Drew {options.docs / name}.")


if __name__ == "__main__":
    main()
