"""The manual's charts, from the results of report.py."""

import re
from pathlib import Path
from typing import Any

OURS, LINK = "TensorFerry", "the link"
PANELS = {
    "1 GiB pageable to the GPU": "1 GiB of ordinary memory to the GPU",
    "1 GiB to a new host tensor, warm": "1 GiB from the GPU into a new tensor",
    "a cached checkpoint to the GPU": "A cached 4 GB checkpoint to the GPU",
    "1 GiB of bf16, restored": "1 GiB of offloaded bf16 weights back to the GPU",
}
LABELS = {
    "into new tensors": None,  # ours too
    "non_blocking, warm pinned cache": "non_blocking, warm",
}


def rates_of(result: dict[str, Any]) -> dict[str, float]:
    """In GB/s. A peer that was tried in several ways stands once, with its best."""
    rates: dict[str, float] = {}
    for way, seconds in result["seconds"].items():
        is_loader = way.startswith(("safetensors", "fastsafetensors", "instanttensor"))
        if name := LABELS.get(way, way.split()[0] if is_loader else way):
            rates[name] = max(rates.get(name, 0), result["bytes"] / seconds / 1e9)
    return dict(sorted(rates.items(), key=lambda item: (item[0] != OURS, -item[1])))


def draw(report: dict[str, Any], path: Path) -> bool:
    """False, with nothing drawn, if a panel has no result."""
    found = {row.get("work"): row for rows in report["results"].values() for row in rows}
    if not found.keys() >= PANELS.keys():
        return False
    from matplotlib.figure import Figure  # type: ignore[import-not-found, unused-ignore]

    panels = {title: rates_of(found[work]) for work, title in PANELS.items()}
    heights = [len(rates) for rates in panels.values()]
    figure = Figure(figsize=(7.5, 0.26 * sum(heights) + 2), layout="constrained")
    plots = figure.subplots(len(panels), sharex=True, height_ratios=heights)
    for plot, (title, rates) in zip(plots, panels.items(), strict=True):
        colours = [{OURS: "#0b6bcb", LINK: "#30363d"}.get(name, "#b6bdc5") for name in rates]
        bars = plot.barh(list(rates), list(rates.values()), color=colours)
        plot.bar_label(bars, fmt="%.1f", padding=3)
        plot.set_title(title, loc="left", fontsize=10, fontweight="bold")
        plot.invert_yaxis()
        plot.margins(x=0.08)
        plot.tick_params(left=False, bottom=plot is plots[-1])
        plot.spines[["top", "right", "bottom"]].set_visible(False)
    plots[-1].set_xlabel(f"GB/s with PyTorch tensors, {_gpu_of(report)}")
    _save(figure, path)
    return True


def draw_sizes(report: dict[str, Any], path: Path) -> bool:
    """One tensor's speed over PyTorch's, against its size. False if that was not measured."""
    curves: dict[str, dict[int, float]] = {}
    for row in report["results"].get("small_trees", ()):
        if match := re.fullmatch(r"one tensor of (\d+) bytes, (.*)", row["work"]):
            gain = row["seconds"][".to()"] / row["seconds"][OURS]
            curves.setdefault(match[2], {})[int(match[1])] = gain
    if not curves:
        return False
    from matplotlib.figure import Figure  # type: ignore[import-not-found, unused-ignore]

    figure = Figure(figsize=(7.5, 3.5), layout="constrained")
    plot = figure.subplots()
    for name, gains in curves.items():
        plot.loglog(list(gains), list(gains.values()), marker="o", markersize=3, label=name)
    plot.axhline(1, color="#30363d", linewidth=0.8)
    plot.set_xticks([8, 1 << 10, 1 << 15, 1 << 20, 1 << 25, 1 << 30])
    plot.set_xticklabels(["8 bytes", "1 KiB", "32 KiB", "1 MiB", "32 MiB", "1 GiB"])
    plot.set_yticks([0.5, 1, 2, 5, 10, 20], ["0.5", "1", "2", "5", "10", "20"])
    plot.minorticks_off()
    plot.set_xlabel(f"the size of one pageable tensor, {_gpu_of(report)}")
    plot.set_ylabel("times as fast as PyTorch's .to()")
    plot.spines[["top", "right"]].set_visible(False)
    plot.legend(frameon=False)
    _save(figure, path)
    return True


def _gpu_of(report: dict[str, Any]) -> str:
    return str(next(d["model"] for d in report["machine"]["devices"] if d["name"] != "cpu"))


def _save(figure: Any, path: Path) -> None:
    import matplotlib  # type: ignore[import-not-found, unused-ignore]

    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "tensorferry"}):
        figure.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else None)
