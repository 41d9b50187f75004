"""A report as a picture: a dot for each contender on each row, by its distance from the floor."""

import itertools
from pathlib import Path
from typing import Any

from .devices import need
from .registry import is_ours
from .report import Report, by_pass, label, mean_ratio, ratios

_OURS = {"poolkit": ("#d62728", "o"), "poolkit.cudnn": ("#ff9896", "o")}
_PEERS = ("#1f77b4", "s"), ("#2ca02c", "^"), ("#9467bd", "D"), ("#7f7f7f", "v"), ("#17becf", "P")


def new_figure(path: Path, purpose: str) -> Any:
    """An empty figure, once it is known that one can be saved under such a name."""
    figure = need("matplotlib.figure", "bench", purpose).Figure(layout="constrained")
    if path.suffix[1:].lower() not in figure.canvas.get_supported_filetypes():
        raise ValueError(f"{purpose} is {path}, but must end in .png, .svg, .pdf or the like")
    return figure


def draw(report: Report, path: Path) -> None:
    figure, passes = new_figure(path, "--chart"), by_pass(report)
    if not passes:
        raise ValueError(f"--chart needs rows, but this run of {report['suite']} has none")
    labels = ["geometric mean", *dict.fromkeys(map(label, report["results"]))]
    figure.set_size_inches(3 + 4 * len(passes), 1.8 + 0.19 * len(labels))
    panels = figure.subplots(1, len(passes), sharey=True, squeeze=False)[0]
    peers = itertools.cycle(_PEERS)
    styles = {name: _OURS.get(name) or next(peers) for name in report["contenders"]}
    legend = {}
    for panel, (title, results) in zip(panels, passes.items(), strict=True):
        for name, (colour, marker) in styles.items():
            dots = [(ratio, labels.index(row)) for ratio, row in ratios(results, name, "floor")]
            # A mean of only a few rows could not be compared with the others.
            if len(dots) > 0.8 * len(results):
                dots.append((mean_ratio(results, name, "floor") or 0, 0))
            if dots:
                xs, ys = zip(*dots, strict=True)
                legend[name] = panel.scatter(
                    xs, ys, 24, colour, marker=marker, zorder=3 + is_ours(name)
                )
        panel.axvline(1, color="black", linewidth=0.8)
        panel.axhspan(-0.5, 0.5, color="#eeeeee")
        panel.set(title=title, xlabel="time / time of a copy (lower is better)")
        panel.set_xscale("log", base=2)
        panel.xaxis.set_major_formatter("{x:g}")
        panel.grid(linewidth=0.3)
    panels[0].set_yticks(range(len(labels)), labels, fontsize=8)
    panels[0].set_ylim(len(labels) - 0.5, -0.5)
    machine = report["machine"]
    figure.suptitle(machine.get("cuda:0" if report["device"] == "cuda" else "cpu", ""))
    figure.legend(legend.values(), legend, loc="outside lower center", ncols=6, frameon=False)
    figure.savefig(path, dpi=110)
