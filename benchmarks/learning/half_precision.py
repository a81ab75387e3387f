"""What bfloat16 weights lose at a fine-tuning rate, and what rounding wins back.

For each seed the demo's model is trained briefly in float32 and rounded to bfloat16. Four copies then go on from those
same weights, on the same batches, with Adafactor at a low constant rate. The arithmetic is float32 in all of them, so
they differ in how weights and gradients are stored alone.
"""

import dataclasses
import functools
from typing import Any

import jax.numpy as jnp
import numpy as np
import optax

import optaxext as ox
from benchmarks.common import study
from optaxext.demo import training
from optaxext.demo.data import BATCH_SIZE, load_corpus
from optaxext.demo.model import Size, init_model

_unrounded = functools.partial(ox.adafactor, rounding=None)

VARIANTS = {
    "float32": (jnp.float32, ox.adafactor),
    "bfloat16, rounding=None": (jnp.bfloat16, _unrounded),
    "bfloat16 + kahan_summation": (jnp.bfloat16, lambda rate: optax.chain(_unrounded(rate), ox.kahan_summation())),
    "bfloat16": (jnp.bfloat16, ox.adafactor),
}


@dataclasses.dataclass(frozen=True)
class Settings:
    size: Size = dataclasses.field(default_factory=Size)
    seeds: tuple[int, ...] = (0, 1, 2)
    pretraining_steps: int = 100
    pretraining_rate: float = 2e-2
    steps: int = 500
    # Adafactor's rate is relative to the weights, and bfloat16 drops a relative change under 0.002 to 0.004.
    rate: float = 1e-3


QUICK = Settings(Size(width=16, layers=1), seeds=(0, 1), pretraining_steps=20, steps=50)


def measure(settings: Settings) -> dict[str, list[float]]:
    """The held-out loss for each seed, before fine-tuning and after each variant of it."""
    corpus = load_corpus()
    graph, _ = init_model(settings.size)
    held_out = corpus.held_out_batch()
    runs = {name: study.make_run(graph, optimizer) for name, (_, optimizer) in VARIANTS.items()}
    losses: dict[str, list[float]] = {name: [] for name in ["before fine-tuning", *VARIANTS]}

    def record(name: str, params: Any) -> None:
        losses[name].append(float(training.loss(graph, params, held_out)))

    for seed in settings.seeds:
        first = settings.pretraining_steps
        batches = study.draw_batches(corpus, range(first + settings.steps), seed, BATCH_SIZE)
        warm_rates = study.warm_up_and_decay(settings.pretraining_rate, first)
        params, _ = runs["float32"](init_model(settings.size, seed)[1], batches[:first], warm_rates)
        start = optax.tree.cast(params, jnp.bfloat16)
        record("before fine-tuning", start)
        rates = np.full(settings.steps, settings.rate, np.float32)
        for name, (dtype, _) in VARIANTS.items():
            record(name, runs[name](optax.tree.cast(start, dtype), batches[first:], rates)[0])
        print(f"Seed {seed} is done.", flush=True)
    return losses


def main() -> None:
    args = study.study_parser(__doc__).parse_args()
    settings = QUICK if args.quick else Settings()
    print(settings, flush=True)
    losses = measure(settings)
    header = ["Weights", *(f"Seed {seed}" for seed in settings.seeds), "Held-out loss, mean +- deviation"]
    rows = [[name, *(f"{loss:.3f}" for loss in own), study.mean_and_deviation(own)] for name, own in losses.items()]
    study.print_table(header, rows)
    study.write_results(args, "half_precision", {"settings": dataclasses.asdict(settings), "held_out_loss": losses})


if __name__ == "__main__":
    main()
