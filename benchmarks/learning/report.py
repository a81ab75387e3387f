"""The study's tables and its picture."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from benchmarks import study
from benchmarks.learning.candidates import CANDIDATES, is_ours

Section = Mapping[str, Any]

_HEADER = ["Optimizer", "Rate", "Held-out loss", "At rate / 3", "At rate x 3", "State, bytes a weight", "Peak, MiB"]


def print_section(section: Section) -> None:
    print(f"\n{_title(section)}\n")
    rows = [[name, *_cells(own)] for name, own in section["candidates"].items()]
    study.print_table([*_HEADER, "Data to AdamW's loss", "Seconds to it"], rows)
    print()
    for name, own in section["candidates"].items():
        if others := [f"{key} {value:.3g}" for key, value in own["settings"].items() if key != "rate"]:
            print(f"{name} has {', '.join(others)}.")
    for verdict in section["verdicts"]:
        print("met   " if verdict["met"] else "MISSED", verdict["target"])


def draw(sections: Sequence[Section]) -> Figure:
    """Loss against peak memory, with the deviation over seeds."""
    figure = Figure(figsize=(4.2 * len(sections), 4.4), layout="constrained")
    lines = {}
    for panel, section in zip(figure.subplots(1, len(sections), squeeze=False)[0], sections, strict=True):
        for name, own in section["candidates"].items():
            point = own["peak_bytes"] / 2**20, np.mean(own["loss"]), np.std(own["loss"], ddof=1)
            style = {"fmt": "o" if is_ours(name) else "s", "color": f"C{list(CANDIDATES).index(name)}"}
            lines[name] = panel.errorbar(*point, capsize=3, **style)
        panel.set(xlabel="Peak memory of train_step, MiB", ylabel="Held-out loss, nats a byte")
        panel.set_title(_title(section), fontsize="medium")
        panel.grid(alpha=0.3)
    figure.legend(lines.values(), lines.keys(), loc="outside lower center", ncols=5)
    return figure


def _title(section: Section) -> str:
    parameters, task = next(iter(section["candidates"].values()))["parameters"], section["task"]
    return f"{parameters / 1e6:.2g}M weights, {task['tokens']:,} bytes in batches of {task['batch_tokens']:,}"


def _cells(own: Mapping[str, Any]) -> list[str]:
    reach = own["to_reach"]
    losses = (own[key] for key in ("loss", "loss_at_a_third", "loss_at_three_times"))
    return [
        f"{own['settings']['rate']:.2g}",
        *(study.mean_and_deviation(values) if np.isfinite(values).all() else "diverges" for values in losses),
        f"{own['state_per_weight']:.3f}",
        f"{own['peak_bytes'] / 2**20:.1f}",
        f"{reach['bound']}{reach['data']:.2f}",
        f"{reach['bound']}{reach['seconds']:.1f}",
    ]
