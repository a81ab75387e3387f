"""The README's picture: memory, loss and time of the fine-tune, side by side."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from matplotlib.figure import Figure


def draw(results: Mapping[str, Mapping[str, Any]]) -> Figure:
    panels = {
        "Peak memory, net, MiB": ([own["net_bytes"] / 2**20 for own in results.values()], "{:,.0f}"),
        "Held-out loss": ([np.mean(own["loss"]) for own in results.values()], "{:.3f}"),
        "Seconds a step": ([own["step_seconds"] for own in results.values()], "{:.2f}"),
    }
    figure = Figure(figsize=(10, 2.8), layout="constrained")
    figure.suptitle("Fine-tuning all of GPT-2 on two CPU cores. Less is better.")
    colors = ["C0" if name.startswith("ox.") else "darkgray" for name in results]
    for panel, (title, (values, form)) in zip(figure.subplots(1, 3, sharey=True), panels.items(), strict=True):
        panel.bar_label(panel.barh(list(results), values, color=colors), fmt=form, padding=3)
        panel.set(xlabel=title, xticks=[], xlim=(0, 1.25 * max(values)), ylim=(len(results) - 0.4, -0.6))
        panel.spines[["top", "right", "bottom"]].set_visible(False)
    return figure
