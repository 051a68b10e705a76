"""The manual's charts, from the results of report.py."""

import re
from pathlib import Path
from typing import Any

OURS, LINK = "TensorFerry", "the link"
ONE_TENSOR = re.compile(r"one tensor of (\d+) bytes, (.*)")
PANELS = {
    "1 GiB pageable to the GPU": "1 GiB of ordinary memory to the GPU",
    "1 GiB to a new host tensor, warm": "1 GiB from the GPU into a new tensor",
    "a cached checkpoint to the GPU": "A cached 4 GB checkpoint to the GPU",
    "1 GiB of bf16, restored": "1 GiB of offloaded bf16 weights back to the GPU",
}
LABELS = {
    "our restore into new tensors": None,  # ours too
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


def draw_peers(report: dict[str, Any], path: Path) -> bool:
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
    plots[-1].set_xlabel(f"GB/s with PyTorch tensors; {machine_of(report)}")
    _save(figure, path)
    return True


def is_in_a_curve(name: str, result: dict[str, Any]) -> bool:
    return name == "sizes" or ONE_TENSOR.fullmatch(result["work"]) is not None


def _plot_curves(plot: Any, curves: dict[str, dict[int, float]]) -> None:
    for name, points in curves.items():
        plot.plot(*zip(*sorted(points.items()), strict=True), marker="o", markersize=3, label=name)
    plot.minorticks_off()
    plot.spines[["top", "right"]].set_visible(False)
    plot.legend(frameon=False, fontsize=9)


def draw_sizes(report: dict[str, Any], path: Path) -> bool:
    """One tensor's speed over that of the call it replaces. False if that was not measured."""
    from_python: dict[str, dict[int, float]] = {}
    from_c: dict[str, dict[int, float]] = {}
    for row in report["results"].get("small_trees", ()):
        if match := ONE_TENSOR.fullmatch(row["work"]):
            gain = row["seconds"][".to()"] / row["seconds"][OURS]
            from_python.setdefault(match[2], {})[int(match[1])] = gain
    for row in report["results"].get("sizes", ()):
        (driver,) = (taken for way, taken in row["seconds"].items() if way not in (OURS, LINK))
        curve = from_c.setdefault(row["work"].partition("pageable ")[2], {})
        curve[row["bytes"]] = driver / row["seconds"][OURS]
    if not (from_python and from_c):
        return False
    from matplotlib.figure import Figure  # type: ignore[import-not-found, unused-ignore]

    figure = Figure(figsize=(7.5, 6), layout="constrained")
    panels = {"PyTorch's .to()": from_python, "cudaMemcpyAsync": from_c}
    for plot, (peer, curves) in zip(figure.subplots(2, sharex=True), panels.items(), strict=True):
        plot.set(xscale="log", yscale="log", ylabel=f"times as fast as {peer}")
        plot.axhline(1, color="#30363d", linewidth=0.8)
        _plot_curves(plot, curves)
        plot.set_yticks([0.5, 1, 2, 5, 10, 20], ["0.5", "1", "2", "5", "10", "20"])
    plot.set_xticks([8, 1 << 10, 1 << 15, 1 << 20, 1 << 25, 1 << 30])
    plot.set_xticklabels(["8 bytes", "1 KiB", "32 KiB", "1 MiB", "32 MiB", "1 GiB"])
    plot.set_xlabel(f"the size of one pageable tensor; {machine_of(report)}")
    _save(figure, path)
    return True


def draw_cores(report: dict[str, Any], path: Path) -> bool:
    """A large copy's rate against the number of cores. False if that was not measured."""
    results = report["results"]
    if not results.keys() >= {"cores", "large"}:
        return False
    from matplotlib.figure import Figure  # type: ignore[import-not-found, unused-ignore]

    curves: dict[str, dict[int, float]] = {}
    for row in results["cores"] + results["large"]:
        if match := re.fullmatch(r"1 GiB pageable (\w+)(?:, (\d+) cores)?", row["work"]):
            cores = int(match[2] or report["machine"]["threads"])
            for way, rate in rates_of(row).items():
                curves.setdefault(f"{way}, {match[1]}", {})[cores] = rate
    figure = Figure(figsize=(7.5, 3.5), layout="constrained")
    plot = figure.subplots()
    _plot_curves(plot, dict(sorted(curves.items())))
    plot.set_xticks(sorted({cores for points in curves.values() for cores in points}))
    plot.set(xlabel=f"cores; {machine_of(report)}", ylabel="GB/s for 1 GiB of pageable memory")
    plot.set_ylim(bottom=0)
    _save(figure, path)
    return True


CHARTS = {"speed.svg": draw_peers, "sizes.svg": draw_sizes, "cores.svg": draw_cores}


def machine_of(report: dict[str, Any]) -> str:
    gpus = [d["model"] for d in report["machine"]["devices"] if d["name"] != "cpu"]
    return f"{gpus[0] if gpus else 'No GPU'}, {report['machine']['threads']} cores"


def _save(figure: Any, path: Path) -> None:
    import matplotlib  # type: ignore[import-not-found, unused-ignore]

    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "tensorferry"}):
        figure.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else None)
