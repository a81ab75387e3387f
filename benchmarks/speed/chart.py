"""The picture of the headline comparisons."""

import pathlib
from collections.abc import Mapping
from typing import Any

from matplotlib.figure import Figure

from benchmarks.speed.comparisons import COMPARISONS

_SHOWN = ("adafactor", "accumulate", "adapters")
_PEERS = ("optax.", "torch.", "transformers.")


def draw(report: Mapping[str, Any], path: pathlib.Path) -> None:
    comparisons = {name: figures for name, figures in report["comparisons"].items() if name in _SHOWN}
    sizes = [len(figures) + 1 for figures in comparisons.values()]
    figure = Figure(figsize=(8, 0.8 + 0.3 * sum(sizes)), layout="constrained")
    panels = figure.subplots(len(comparisons), height_ratios=sizes, squeeze=False)[:, 0]
    for panel, (name, figures) in zip(panels, comparisons.items(), strict=True):
        colours = ["#a0a4a8" if contender.startswith(_PEERS) else "#1f6fb4" for contender in figures]
        bars = panel.barh(list(figures), [own["step_ms"] for own in figures.values()], color=colours)
        panel.bar_label(bars, fmt="%.3g ms", padding=3)
        panel.set_title(COMPARISONS[name].__doc__, loc="left", fontweight="bold")
        panel.set_xticks([])
        panel.margins(x=0.12)
        panel.invert_yaxis()
        panel.spines[["top", "right", "bottom"]].set_visible(False)
    figure.supxlabel(f"Time a step, on {report['machine']['device']}. Shorter is better.", fontsize="medium")
    figure.savefig(path, dpi=110)
