"""A step's real time against its limit, beside the policies that an expert writes by hand."""

import argparse
import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp

import optaxext as ox
from benchmarks.step.cases import MIB, Row, chosen
from benchmarks.step.small_models import MODELS, Model, steps_by_hand

ROUNDS = 3
Figures = dict[str, Any]


def policies(args: argparse.Namespace) -> Iterator[Row]:
    """Three models' real time against the limit, beside policies by hand, with the estimate and the planning time."""
    for name, make_model in chosen(args, MODELS):
        figures = _measured(make_model(args.quick), args.quick)
        yield Row(name, figures, _verdicts(figures["limited"]))


def _measured(model: Model, is_quick: bool) -> dict[str, dict[str, Figures]]:
    arguments = model.params, model.tx.init(model.params), model.frozen, model.batch
    by_hand, limited, runs = {}, {}, []
    for name, step in steps_by_hand(model).items():
        by_hand[name] = row = {}
        runs.append((row, _compiled(step, arguments, row)))

    # Each policy's own peak is a limit, and so are one just under the plain peak and one under them all.
    peaks = sorted(row["peak_mib"] for row in by_hand.values())
    fixed = sum(leaf.nbytes for leaf in jax.tree.leaves(arguments)) / MIB
    limits = sorted({*peaks, fixed + 0.9 * (by_hand["none"]["peak_mib"] - fixed), fixed + 0.7 * (peaks[0] - fixed)})
    for limit in limits[-2:-1] if is_quick else limits:
        step, row = (
            ox.train_step(model.with_policy(None), model.tx, memory_limit=int(limit * MIB)),
            {"limit_mib": limit},
        )
        try:
            runs.append((row, _compiled(step, arguments, row)))
        except ox.MemoryLimitError:
            if limit >= peaks[0]:  # a policy by hand meets it
                raise
            continue
        report = ox.describe_step(step, *arguments)
        limited[f"{limit:.1f} MiB"] = row
        row |= {"estimated_s": report.seconds, "measures": report.measures}

    rounds = [[run() for _, run in runs] for _ in range(1 if is_quick else ROUNDS)]
    for (row, _), seconds in zip(runs, zip(*rounds, strict=True), strict=True):
        row["step_s"] = statistics.median(seconds)
    for row in limited.values():
        fitting = [peer["step_s"] for peer in by_hand.values() if peer["peak_mib"] <= row["limit_mib"]]
        row["against_best_by_hand"] = row["step_s"] / min(fitting) if fitting else None
        row["compile_against_plain"] = row["compile_cpu_s"] / by_hand["none"]["compile_cpu_s"]
    return {"by hand": by_hand, "limited": limited}


def _compiled(step: Any, arguments: tuple[Any, ...], row: Figures) -> Callable[[], float]:
    """Adds the peak and the time of planning and compiling to `row`. Returns a function that times one step."""
    jax.clear_caches()
    start = time.process_time()
    program = step.lower(*arguments).compile()
    use = program.memory_analysis()
    peak = use.argument_size_in_bytes + use.temp_size_in_bytes + use.output_size_in_bytes - use.alias_size_in_bytes
    row |= {"peak_mib": peak / MIB, "compile_cpu_s": time.process_time() - start}
    stored = jax.tree.map(jnp.copy, arguments[:2])

    def run() -> float:
        nonlocal stored
        start = time.perf_counter()
        *stored, _ = jax.block_until_ready(program(*stored, *arguments[2:]))
        return time.perf_counter() - start

    return run


def _verdicts(rows: dict[str, Figures]) -> dict[str, bool]:
    slowest = max(row["against_best_by_hand"] or 0 for row in rows.values())
    errors = [row["estimated_s"] / row["step_s"] for row in rows.values()]
    compiling = max(row["compile_against_plain"] for row in rows.values())
    return {
        f"at most a tenth slower than any policy that fits ({slowest:.2f})": slowest <= 1.1,
        f"the estimate is within a third ({min(errors):.2f} to {max(errors):.2f})": all(
            abs(error - 1) <= 1 / 3 for error in errors
        ),
        f"planning and compiling take at most twice the plain compile ({compiling:.1f})": compiling <= 2,
    }


def picture(results: dict[str, Any]) -> Any:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9.6, 3.4), layout="constrained")
    for panel, (name, own) in zip(figure.subplots(1, len(results), squeeze=False)[0], results.items(), strict=True):
        limits = [row["limit_mib"] for row in own["limited"].values()]
        real, estimated = ([row[key] for row in own["limited"].values()] for key in ("step_s", "estimated_s"))
        panel.plot(limits, real, "o-", color="#1f6fb4", label="memory_limit")
        panel.plot(limits, estimated, ":", color="#1f6fb4", label="its estimate")
        for marker, (policy, row) in zip("s^Dv", own["by hand"].items(), strict=True):
            panel.plot(row["peak_mib"], row["step_s"], marker, color="#70757a", label=policy)
        panel.set(title=name, xlabel="The limit, or the peak by hand, in MiB", xlim=(0, None))
        panel.set_ylim(0, 1.15 * panel.get_ylim()[1])
        panel.spines[["top", "right"]].set_visible(False)
    figure.axes[0].set_ylabel("Seconds a step")
    figure.legend(
        *figure.axes[0].get_legend_handles_labels(), frameon=False, loc="outside lower center", ncols=6, fontsize=9
    )
    return figure
