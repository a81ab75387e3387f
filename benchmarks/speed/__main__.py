"""Runs the comparisons on JAX's default device, and prints tables and then one line of JSON."""

import argparse
import json
import os
import pathlib
import platform
import re
import sys
from collections.abc import Mapping
from typing import Any

import jax
import optax
import tabulate

from benchmarks.speed.comparisons import COMPARISONS, Figures
from benchmarks.speed.targets import verdicts

_COLUMNS = {
    "step_ms": "step, ms",
    "speed": "speed",
    "compile_s": "compile, s",
    "trace_s": "trace, s",
    "temporary_mib": "temporary, MiB",
    "state_mib": "state, MiB",
}


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.speed", description=__doc__)
    parser.add_argument(
        "comparisons", nargs="*", metavar="COMPARISON", help=f"any of {', '.join(COMPARISONS)}; by default all"
    )
    parser.add_argument("--rounds", type=int, default=15, help="turns for each contender (default: 15)")
    parser.add_argument("--json", type=pathlib.Path, metavar="FILE", help="also write the JSON here")
    parser.add_argument("--chart", type=pathlib.Path, metavar="FILE", help="draw a chart; needs Matplotlib")
    parser.add_argument("--check", action="store_true", help="exit with 1 if a target is missed")
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.comparisons if name not in COMPARISONS]:
        parser.error(f"there is no comparison {unknown[0]!r}; choose from {', '.join(COMPARISONS)}")
    if arguments.rounds < 1:
        parser.error("--rounds must be at least 1")

    results = {}
    for name in arguments.comparisons or COMPARISONS:
        results[name] = COMPARISONS[name](arguments.rounds)
        print(f"\n{name}: {COMPARISONS[name].__doc__}\n\n{table(results[name])}", flush=True)
    report = {"machine": machine(), "comparisons": results, "targets": verdicts(results)}
    print("", *map(_verdict_line, report["targets"]), "", json.dumps(report), sep="\n")
    if arguments.json:
        arguments.json.write_text(json.dumps(report, indent=1) + "\n")
    if arguments.chart:
        from benchmarks.speed.chart import draw

        draw(report, arguments.chart)
    return int(arguments.check and not all(target["met"] for target in report["targets"]))


def table(figures: Figures) -> str:
    """Lays out one row for each contender. Its speed is relative to that of the first."""
    baseline = next(iter(figures.values())).get("step_ms")
    rows = {name: dict(own) for name, own in figures.items()}
    if baseline:
        for row in rows.values():
            row["speed"] = baseline / row["step_ms"]
    keys = [key for key in _COLUMNS if any(key in row for row in rows.values())]
    lines = [[name, *(_number(row[key]) for key in keys)] for name, row in rows.items()]
    headings, sides = ["", *(_COLUMNS[key] for key in keys)], ["left"] + ["right"] * len(keys)
    return tabulate.tabulate(lines, headings, "plain", colalign=sides, disable_numparse=True)


def _number(value: float | None) -> str:
    if value is None:
        return ""
    if value >= 100:
        return f"{value:.0f}"
    return f"{value:.1f}" if value >= 10 else f"{value:.2f}"


def _verdict_line(target: Mapping[str, Any]) -> str:
    unit = f" of {target['peer']}'s" if target["peer"] else ""
    return (
        f"{'met   ' if target['met'] else 'MISSED'} {target['comparison']}, {target['contender']}: "
        f"{target['figure']} is {target['measured']:.3g}{unit} (at most {target['limit']:.3g})"
    )


def machine() -> dict[str, str]:
    device = jax.devices()[0].device_kind
    if jax.default_backend() == "cpu":
        info = pathlib.Path("/proc/cpuinfo")
        model = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
        device = f"{cores} cores of {model[1] if model else platform.machine()}"
    return {"device": device, "python": platform.python_version(), "jax": jax.__version__, "optax": optax.__version__}


if __name__ == "__main__":
    sys.exit(main())
