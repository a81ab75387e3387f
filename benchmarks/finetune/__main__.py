"""Fine-tunes a pretrained Llama under optaxext, Optax and PyTorch: time a step, peak memory and held-out loss.

`speed` takes about 25 minutes, on the CPU under Linux, and needs the `peers` extra. `curves` trains the example's
recipe and a tuned AdamW for longer, in about an hour. Both download the model, and go on where they were interrupted.
"""

import argparse
import dataclasses
import importlib.util
import os
import statistics
import sys
from pathlib import Path

from benchmarks.common import study
from benchmarks.common.journal import Journal

IMAGES = Path(__file__).parents[2] / "docs" / "images"


def run_speed(args: argparse.Namespace) -> dict[str, bool]:
    from benchmarks.finetune import comparison, picture

    os.environ["JAX_PLATFORMS"] = "cpu"  # for the contenders' processes, whose own memory is what is measured
    plan = comparison.QUICK if args.quick else comparison.Plan()
    runs = comparison.Comparison(plan, Journal(study.journal_path(args, "finetune")))
    results = {"plan": dataclasses.asdict(plan), "contenders": runs.contenders(), "malloc": runs.malloc()}
    results |= {"export": runs.export(), "resuming": runs.resuming()}
    for setting, table in {"default": results["contenders"], **results["malloc"]}.items():
        print(f"\nmalloc: {setting}\n")
        comparison.print_results(table)
    met = comparison.verdicts(results)
    study.write_results(args, "finetune", results | {"targets": met}, ("torch", "transformers"))
    study.write_picture(args, IMAGES / "finetune.png", picture.draw(results))
    return met


def run_curves(args: argparse.Namespace) -> dict[str, bool]:
    from benchmarks.finetune import curves, picture

    plan = curves.QUICK if args.quick else curves.Plan()
    results = curves.Study(plan, Journal(study.journal_path(args, "curves"))).measure()
    final = {name: [curve[-1][1] for curve in own["curves"]] for name, own in results["optimizers"].items()}
    rows = [[name, f"{results['optimizers'][name]['rate']:g}", study.mean_and_deviation(final[name])] for name in final]
    study.print_table(["", "Rate", "Held-out loss"], rows)
    behind = statistics.fmean(final[curves.RECIPE]) - statistics.fmean(final[curves.ADAMW])
    met = {f"the recipe is within a deviation of AdamW: {behind:+.4f}": behind <= statistics.stdev(final[curves.ADAMW])}
    study.write_results(args, "finetune_curves", results | {"targets": met})
    study.write_picture(args, IMAGES / "finetune-loss.png", picture.draw_curves(results))
    return met


def main() -> int:
    parser = study.study_parser(__doc__)
    parser.add_argument("part", nargs="?", default="speed", choices=["speed", "curves"])
    args = parser.parse_args()
    needed = ["matplotlib", "torch", "transformers"] if args.part == "speed" else ["matplotlib"]
    if missing := [name for name in needed if not importlib.util.find_spec(name)]:
        parser.exit(1, f'This benchmark needs {" and ".join(missing)}: pip install -e ".[peers]"\n')
    met = run_speed(args) if args.part == "speed" else run_curves(args)
    study.print_verdicts(met)
    return int(not (args.quick or all(met.values())))


if __name__ == "__main__":
    sys.exit(main())
