"""The README's chart: TensorFerry, its peers and the link, from the results of report.py."""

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
    import matplotlib  # type: ignore[import-not-found, unused-ignore]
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
    gpu = next(d["model"] for d in report["machine"]["devices"] if d["name"] != "cpu")
    plots[-1].set_xlabel(f"GB/s with PyTorch tensors, {gpu}")
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "tensorferry"}):
        figure.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else None)
    return True
