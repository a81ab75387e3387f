"""Fixed windows against the adaptive rules, on the demo's task, at equal micro-batches.

The model is a narrower configuration of the demo's, under the demo's optimizer. The schedule counts micro-batches,
since a rule's number of steps is not known beforehand. Each candidate's peak rate is tuned on a seed of its own, and
then run on three others. Times leave out compiling.
"""

import dataclasses
import functools
import math
import time
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
import optax
from matplotlib.figure import Figure

import optaxext as ox
from benchmarks import study
from optaxext.demo import training
from optaxext.demo.data import Corpus, load_corpus
from optaxext.demo.model import Size, init_model

PICTURE = Path(__file__).parents[1] / "docs" / "images" / "accumulation.png"

CANDIDATES: dict[str, Any] = {
    **{f"fixed {window}": window for window in (1, 2, 4, 8, 16)},
    "GradientDirection()": ox.GradientDirection(),
    "AngleThreshold()": ox.AngleThreshold(),
    "NoiseScale()": ox.NoiseScale(),
}


@dataclasses.dataclass(frozen=True)
class Settings:
    size: Size = dataclasses.field(default_factory=lambda: Size(width=64, context=32))
    batch_size: int = 4
    micro_batches: int = 1500
    rates: tuple[float, ...] = (0.01, 0.02, 0.04, 0.08, 0.16)
    tuning_seed: int = 3
    seeds: tuple[int, ...] = (0, 1, 2)
    candidates: tuple[str, ...] = tuple(CANDIDATES)


QUICK = Settings(
    Size(width=16, layers=1, context=16),
    micro_batches=60,
    rates=(0.02, 0.08, 0.32),
    seeds=(0, 1),
    candidates=("fixed 1", "fixed 4", "AngleThreshold()"),
)


class Outcome(NamedTuple):
    loss: float
    steps: int
    seconds: float


class Trial:
    """One candidate, compiled once."""

    def __init__(self, name: str, settings: Settings, corpus: Corpus) -> None:
        self.settings, self.corpus = settings, corpus
        self.graph, _ = init_model(settings.size)
        run = study.make_run(self.graph, functools.partial(_optimizer, CANDIDATES[name], settings.size))
        self.run = run.lower(*self._inputs(1.0, 0)).compile()

    def __call__(self, rate: float, seed: int) -> Outcome:
        inputs = jax.block_until_ready(self._inputs(rate, seed))
        start = time.perf_counter()
        params, state = jax.block_until_ready(self.run(*inputs))
        seconds = time.perf_counter() - start
        loss = float(training.loss(self.graph, params, self.corpus.held_out_batch(1024, self.settings.size.context)))
        return Outcome(loss if math.isfinite(loss) else math.inf, int(ox.metrics(state)["accumulate/steps"]), seconds)

    def _inputs(self, rate: float, seed: int) -> tuple[Any, np.ndarray, np.ndarray]:
        size, count = self.settings.size, self.settings.micro_batches
        batches = study.draw_batches(self.corpus, range(count), seed, self.settings.batch_size, size.context)
        return init_model(size, seed)[1], batches, study.warm_up_and_decay(rate, count)


def _optimizer(rule: Any, size: Size, rate: jax.Array) -> optax.GradientTransformation:
    adafactor = functools.partial(ox.adafactor, axes=ox.Axes(min_size=size.width))
    groups = {
        "embed": ox.Group(optax.adam, "**/embedding", learning_rate=rate / 2),
        "default": ox.Group(adafactor, learning_rate=rate),
    }
    return ox.accumulate(ox.partition(groups, clip_norm=1.0), rule)


def measure(settings: Settings) -> dict[str, dict[str, Any]]:
    corpus = load_corpus()
    trials = {name: Trial(name, settings, corpus) for name in settings.candidates}
    results = {name: _tune(name, trial, settings) for name, trial in trials.items()}
    # The candidates take turns, so that a change in the machine's load meets them all.
    for seed in settings.seeds:
        for name, trial in trials.items():
            for field, value in trial(results[name]["rate"], seed)._asdict().items():
                results[name].setdefault(field, []).append(value)
    return results


def _tune(name: str, trial: Trial, settings: Settings) -> dict[str, Any]:
    losses = [trial(rate, settings.tuning_seed).loss for rate in settings.rates]
    best = int(np.argmin(losses))
    print(f"{name}: " + ", ".join(f"{loss:.3f} at {rate}" for rate, loss in zip(settings.rates, losses, strict=True)))
    return {
        "rate": settings.rates[best],
        "rate_at_edge": best in (0, len(losses) - 1),
        "tuning_loss": [loss if math.isfinite(loss) else None for loss in losses],
    }


def print_results(results: dict[str, dict[str, Any]], settings: Settings) -> None:
    rows = [
        [
            name,
            f"{own['rate']}{' (edge)' if own['rate_at_edge'] else ''}",
            study.mean_and_deviation(own["loss"]),
            f"{np.mean(own['steps']):.0f}",
            f"{settings.micro_batches / np.mean(own['steps']):.1f}",
            f"{np.mean(own['seconds']):.2f}",
        ]
        for name, own in results.items()
    ]
    study.print_table(["Window", "Rate", "Held-out loss", "Optimizer steps", "Mean window", "Seconds"], rows)
    if at_edge := [name for name, own in results.items() if own["rate_at_edge"]]:
        print(f"The best rate lies at the edge of the grid for {', '.join(at_edge)}: a better one may lie beyond it.")


def draw(results: dict[str, dict[str, Any]], settings: Settings) -> Figure:
    figure = Figure(figsize=(10, 4), layout="constrained")
    by_steps, by_time = figure.subplots(1, 2, sharey=True)
    fixed = {CANDIDATES[name]: own for name, own in results.items() if isinstance(CANDIDATES[name], int)}
    rules = {name: own for name, own in results.items() if not isinstance(CANDIDATES[name], int)}
    series = {"fixed window": list(fixed.values())} | {name: [own] for name, own in rules.items()}
    for axes, field in [(by_steps, "steps"), (by_time, "seconds")]:
        for (label, points), style in zip(series.items(), ["o-", "s", "^", "D"], strict=False):
            x, losses = [np.mean(own[field]) for own in points], np.array([own["loss"] for own in points])
            axes.errorbar(x, losses.mean(1), losses.std(1, ddof=1), fmt=style, capsize=3, label=label)
        for window, own in fixed.items():
            axes.annotate(str(window), (np.mean(own[field]), np.mean(own["loss"])), (6, 5), textcoords="offset points")
        axes.grid(alpha=0.3)
    ticks = [math.ceil(settings.micro_batches / window) for window in fixed]
    by_steps.set(xscale="log", xlabel="Optimizer steps", ylabel="Held-out loss, nats a byte")
    by_steps.set_xticks(ticks, map(str, ticks))
    by_steps.minorticks_off()
    by_steps.legend()
    by_time.set(xlabel="Seconds, without compiling")
    figure.suptitle(f"{settings.micro_batches:,} micro-batches each; mean and deviation of {len(settings.seeds)} seeds")
    return figure


def main() -> None:
    args = study.study_parser(__doc__).parse_args()
    settings = QUICK if args.quick else Settings()
    print(settings, flush=True)
    results = measure(settings)
    print_results(results, settings)
    study.write_results(args, "accumulation_study", {"settings": dataclasses.asdict(settings), "candidates": results})
    if path := study.destination(args, PICTURE):
        draw(results, settings).savefig(path, dpi=120)
        print(f"Wrote {path}")


if __name__ == "__main__":
    main()
