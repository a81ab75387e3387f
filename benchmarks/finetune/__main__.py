"""Fine-tunes the pretrained distilgpt2, from the Hugging Face hub, on Python's help topics.

agreement: the losses of `presets.transformers` against those of Transformers' own model and Adafactor.
cost:      time a step and peak memory beside `optax.adafactor` and `optax.adamw`.
"""

import importlib.util
import sys

import jax

from benchmarks import study


def main() -> int:
    parser = study.study_parser(__doc__)
    parser.add_argument("part", nargs="?", choices=["agreement", "cost"], default="agreement")
    args = parser.parse_args()
    if missing := [name for name in ("torch", "transformers") if importlib.util.find_spec(name) is None]:
        parser.exit(1, f"This benchmark needs more packages: pip install {' '.join(missing)}\n")

    if args.part == "cost":
        from benchmarks.finetune import cost

        results = cost.measure(steps=1 if args.quick else 9)
        cost.print_results(results)
        study.write_results(args, "finetune_cost", results)
        return 0

    from benchmarks.finetune import agreement

    # Accelerators round the inputs of a float32 product unless told otherwise.
    with jax.default_matmul_precision("highest"):
        results = agreement.measure(steps=4 if args.quick else 20)
    agreement.print_results(results)
    study.write_results(args, "finetune_agreement", results, ("torch", "transformers"))
    return 0 if agreement.agrees(results) else 1


if __name__ == "__main__":
    sys.exit(main())
