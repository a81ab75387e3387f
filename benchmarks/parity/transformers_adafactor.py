"""Whether `presets.transformers` follows Transformers' Adafactor: from the start, and from the middle of its run.

Both fine-tune distilgpt2, from the Hugging Face hub, on Python's help topics. It needs the `peers` extra.
"""

import functools
import math
import sys
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

import optaxext as ox
from benchmarks.common import study
from benchmarks.parity import gpt2, hub, task
from benchmarks.parity.reference import Reference
from optaxext.demo import training

MODEL = "distilbert/distilgpt2"
# Both libraries get these very arguments.
RECIPE: dict[str, Any] = {"lr": 1e-4, "scale_parameter": False, "relative_step": False}
TOLERANCE = 1e-3
# The same move without the optimizer's state. It shows what a failure would look like.
CONTROL = "moved, weights only"

Weights = Mapping[str, np.ndarray]


def measure(steps: int) -> dict[str, Any]:
    tokens, config = task.load_tokens(MODEL), hub.config(MODEL)
    batches, held_out = task.batches(tokens, steps), tokens.held_out_batch(8, task.LENGTH)
    move = steps // 2

    theirs = Reference(MODEL, RECIPE)
    start, initial_loss = theirs.snapshot(), theirs.evaluate(held_out)
    expected = theirs.train(batches[:move])
    middle = theirs.snapshot()
    expected += theirs.train(batches[move:])
    end = theirs.snapshot()

    tx = ox.presets.transformers(**RECIPE)
    graph, params = gpt2.load(config, functools.partial(hub.tensor, hub.file(MODEL, "model.safetensors")))
    train_step, paths = training.make_train_step(graph, tx), gpt2.paths_by_name(params)

    def follow(params: Any, state: Any, first: int, origin: Weights) -> dict[str, Any]:
        losses = []
        for batch in batches[first:]:
            params, state, loss = train_step(params, state, batch)
            losses.append(float(loss))
        weights = dict(zip(paths, map(np.asarray, jax.tree.leaves(params)), strict=True))
        return {
            "first_step": first,
            "losses": losses,
            "largest_difference": float(np.max(np.abs(np.subtract(losses, expected[first:])))),
            "held_out_loss": float(training.loss(graph, params, held_out)),
            "weight_error": _distance(weights, end.weights) / _distance(origin, end.weights),
        }

    runs = {"from the start": follow(params, tx.init(params), 0, start.weights)}
    _, params = gpt2.load(config, middle.weights.__getitem__)
    ordered = [paths[name] for name in middle.weights]
    # GPT-2 keeps its kernels as Flax does.
    state = ox.interop.from_torch(middle.optimizer, ordered, tx.init(params), transpose=[])
    runs["moved with from_torch"] = follow(params, state, move, middle.weights)
    _, params = gpt2.load(config, middle.weights.__getitem__)
    runs[CONTROL] = follow(params, tx.init(params), move, middle.weights)

    reference = {"losses": expected, "initial_held_out_loss": initial_loss, "held_out_loss": theirs.evaluate(held_out)}
    described = task.describe(MODEL) | {"recipe": RECIPE}
    return {"task": described, "tolerance": TOLERANCE, "pytorch": reference, "jax": runs}


def agrees(results: dict[str, Any]) -> bool:
    return all(run["largest_difference"] <= TOLERANCE for name, run in results["jax"].items() if name != CONTROL)


def print_results(results: dict[str, Any]) -> None:
    theirs = results["pytorch"]
    last = len(theirs["losses"]) - 1
    rows = [["PyTorch", f"0 to {last}", "", f"{theirs['held_out_loss']:.5f}", ""]]
    for name, run in results["jax"].items():
        figures = [f"{run['largest_difference']:.1e}", f"{run['held_out_loss']:.5f}", f"{run['weight_error']:.1e}"]
        rows.append([f"JAX, {name}", f"{run['first_step']} to {last}", *figures])
    study.print_table(["Run", "Steps", "Largest loss difference", "Held-out loss", "Weight error"], rows)
    print(f"The held-out loss began at {theirs['initial_held_out_loss']:.5f}.")
    print(f"The losses {'agree' if agrees(results) else 'DO NOT agree'} within {TOLERANCE}.")


def _distance(first: Weights, second: Weights) -> float:
    return math.sqrt(sum(np.sum(np.square(first[name] - second[name]), dtype=np.float64) for name in second))


def main() -> int:
    args = study.study_parser(__doc__).parse_args()
    # Accelerators round the inputs of a float32 product unless told otherwise.
    with jax.default_matmul_precision("highest"):
        results = measure(steps=4 if args.quick else 20)
    print_results(results)
    study.write_results(args, "finetune_agreement", results, ("torch", "transformers"))
    return int(not agrees(results))


if __name__ == "__main__":
    sys.exit(main())
