"""What the studies on the demo's task share: whole runs as one compiled program, and their output."""

import argparse
import json
import os
import platform
from collections.abc import Callable, Mapping, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

import jax
import numpy as np
import optax
from flax import nnx

from optaxext.demo import training
from optaxext.demo.data import CONTEXT, Corpus

RESULTS = Path(__file__).parents[1] / "results"
JOURNALS = Path(__file__).parents[2] / "build" / "journals"  # which git ignores


def make_run(graph: nnx.GraphDef, optimizer_at: Callable[[Any], optax.GradientTransformation]) -> Any:
    """A jitted `(params, batches, rates) -> (params, state)`, with one rate a batch.

    The rates are traced, so one compile serves every rate and seed. It is the plain step, which adds no rounding.
    """

    def step(carry: tuple[Any, Any], inputs: tuple[jax.Array, jax.Array]) -> tuple[tuple[Any, Any], None]:
        (params, state), (batch, rate) = carry, inputs
        updates, state = optimizer_at(rate).update(jax.grad(training.loss, 1)(graph, params, batch), state, params)
        return (optax.apply_updates(params, updates), state), None

    def run(params: Any, batches: jax.Array, rates: jax.Array) -> tuple[Any, Any]:
        return jax.lax.scan(step, (params, optimizer_at(rates[0]).init(params)), (batches, rates))[0]

    return jax.jit(run)


def draw_batches(corpus: Corpus, steps: range, seed: int, size: int, context: int = CONTEXT) -> np.ndarray:
    return np.stack([corpus.batch(step, seed, size, context) for step in steps])


def warm_up_and_decay(peak: float, count: int) -> np.ndarray:
    """Rates that rise over the first tenth of `count` micro-batches, then fall linearly to a tenth of the peak."""
    return np.interp(np.arange(1, count + 1), [0, count / 10, count], [0, peak, peak / 10]).astype(np.float32)


def study_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--quick", action="store_true", help="a smoke run, which writes only where --output says")
    parser.add_argument("--output", type=Path, metavar="DIR", help="write here, and leave the recorded results alone")
    return parser


def destination(args: argparse.Namespace, recorded: Path) -> Path | None:
    """Where a run writes what the repository keeps at `recorded`. A smoke run never overwrites that."""
    path = args.output / recorded.name if args.output else None if args.quick else recorded
    if path is not None:
        path.parent.mkdir(parents=True, exist_ok=True)
    return path


def journal_path(args: argparse.Namespace, name: str) -> Path | None:
    """Where a study notes its finished runs, to go on after an interruption. Delete that file to start afresh."""
    return destination(args, JOURNALS / f"{name}_runs.json")


def write_results(args: argparse.Namespace, name: str, results: dict[str, Any], packages: Sequence[str] = ()) -> None:
    if path := destination(args, RESULTS / f"{name}.json"):
        machine = {"device": jax.devices()[0].device_kind, "cores": os.cpu_count(), "python": platform.python_version()}
        machine |= {package: version(package) for package in ("jax", "optax", "flax", *packages)}
        path.write_text(json.dumps(results | {"machine": machine}, indent=2) + "\n", encoding="utf-8")
        print(f"Wrote {path}")


def write_picture(args: argparse.Namespace, recorded: Path, figure: Any) -> None:
    if path := destination(args, recorded):
        figure.savefig(path, dpi=120)
        print(f"Wrote {path}")


def print_verdicts(met: Mapping[str, bool]) -> None:
    print("\n".join(f"{'met   ' if is_met else 'MISSED'}  {target}" for target, is_met in met.items()))


def mean_and_deviation(values: Sequence[float]) -> str:
    return f"{np.mean(values):.3f} +- {np.std(values, ddof=1):.3f}"


def print_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    """In Markdown, to be pasted into the docs."""
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    for row in [header, ["-" * width for width in widths], *rows]:
        print("| " + " | ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)) + " |")
