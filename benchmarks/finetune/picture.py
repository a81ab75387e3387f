"""The fine-tune's pictures: speed against memory, and the loss along a longer run."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from matplotlib.figure import Figure


def draw(recorded: Mapping[str, Any]) -> Figure:
    plan, results = recorded["plan"], recorded["contenders"]
    figure = Figure(figsize=(7.5, 3.9), layout="constrained")
    panel = figure.subplots()
    leanest = min(own["net_bytes"] for own in results.values())  # its label has room on the left
    for name, own in results.items():
        point = own["net_bytes"] / 2**30, plan["length"] / own["seconds"]
        color = "C0" if name.startswith("optaxext") else "dimgray"
        panel.plot(*point, "o", color=color, markersize=8)
        offset, align = ((-7, 0), "right") if own["net_bytes"] == leanest else ((7, 0), "left")
        panel.annotate(name, point, offset, textcoords="offset points", ha=align, va="center", color=color, size=8.5)
    right, top = 1.25 * panel.get_xlim()[1], 1.1 * panel.get_ylim()[1]
    model = plan["model"].split("/")[-1]
    panel.set(xlim=(0, right), ylim=(0, top), xlabel="Net peak memory of the process, GiB", ylabel="Tokens a second")
    panel.set_title(f"Fine-tuning {model} on two CPU cores. Up and left is better.", fontsize="medium")
    panel.spines[["top", "right"]].set_visible(False)
    return figure


def draw_curves(recorded: Mapping[str, Any]) -> Figure:
    """Draws each optimizer's mean over the seeds, with their range."""
    figure = Figure(figsize=(7.5, 3.4), layout="constrained")
    panel = figure.subplots()
    for (name, own), color in zip(recorded["optimizers"].items(), ["C0", "dimgray"], strict=True):
        steps, losses = np.moveaxis(own["curves"], -1, 0)
        panel.plot(steps[0], losses.mean(0), "o-", color=color, label=f"{name}, rate {own['rate']:.0e}")
        panel.fill_between(steps[0], losses.min(0), losses.max(0), color=color, alpha=0.2, linewidth=0)
    panel.set(xlabel=f"Steps of {recorded['plan']['length']} tokens", ylabel="Held-out loss")
    panel.spines[["top", "right"]].set_visible(False)
    panel.legend(frameon=False)
    return figure
