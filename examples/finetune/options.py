"""The command line."""

import argparse
import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from examples.finetune.pretrained import DEFAULT_MODEL

FULL_RATE, LORA_RATE = 2e-4, 1e-3


def parse(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m examples.finetune",
        description="Fine-tunes a pretrained Llama, fully or with LoRA, with a step that fits a memory limit.",
    )
    count = _positive(int)

    def option(name: str, default: Any, help: str, **more: Any) -> None:
        if default is not None:
            help += " (default: %(default)s)"
        parser.add_argument(name, default=default, help=help, **more)

    option("--model", DEFAULT_MODEL, "a Llama on the Hugging Face hub, or a folder")
    text = "plain text, or conversations in a .jsonl file (default: Python's help topics)"
    option("--text", None, text, type=Path, metavar="FILE")
    option("--batches", "packed", "how a .jsonl file's examples fill a step", choices=["packed", "bucketed"])
    option("--lora", None, "train adapters of this rank, or of 16", type=count, nargs="?", const=16, metavar="RANK")
    option("--output", None, "write the model to this new folder, for Transformers", type=Path, metavar="DIR")
    option("--prompt", None, "show the model's answer to this before and after training")
    option("--answer-length", 48, "the most tokens in that answer", type=count, metavar="TOKENS")
    option("--memory-limit", "1.5GiB", 'what a step may use, weights included: a size, or "device"', metavar="SIZE")
    option("--length", 2048, "tokens a step", type=count)
    option("--steps", 10, "steps in the whole run", type=count)
    option("--rate", None, f"the peak rate (default: {FULL_RATE}, or {LORA_RATE} with --lora)", type=_positive(float))
    option("--clip", "global", "a global norm of 1, clip_by_history, or none", choices=["global", "history", "none"])
    held_out = "rows of text, or examples, to evaluate on (default: 2 rows, or a tenth of the examples, up to 32)"
    option("--held-out", None, held_out, type=count, metavar="COUNT")
    option("--seed", 0, "seeds the batches' order and the adapters", type=_seed)
    option("--checkpoints", None, "save here, and resume from here (default: nothing is saved)", metavar="DIR")
    option("--save-every", 5, "steps between saves", type=count, metavar="STEPS")

    options = parser.parse_args(arguments)
    options.rate = options.rate or (LORA_RATE if options.lora else FULL_RATE)
    return options


def _positive(kind: type) -> Callable[[str], Any]:
    def number(written: str) -> Any:
        if not 0 < (value := kind(written)) < math.inf:
            raise argparse.ArgumentTypeError(f"must be above 0, got {written}")
        return value

    return number


def _seed(written: str) -> int:
    if not written.isdecimal():
        raise argparse.ArgumentTypeError(f"must be a whole number from 0 up, got {written}")
    return int(written)
