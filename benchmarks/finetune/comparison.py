"""Each contender's time a step and its process's peak memory."""

import dataclasses
import functools
import multiprocessing
import os
import statistics
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any
from unittest import mock

from benchmarks.common import study
from benchmarks.common.journal import Journal
from benchmarks.finetune import resume, worker
from benchmarks.finetune.contenders import CLIPPED, CONTENDERS, EXPERT, MALLOC, TIGHT, TORCH, UNCLIPPED
from examples.finetune import data, training
from examples.finetune.chat import Chat
from examples.finetune.options import FULL_RATE, LORA_RATE
from examples.finetune.pretrained import DEFAULT_MODEL, Pretrained

MIB = 2**20


@dataclasses.dataclass(frozen=True)
class Plan:
    model: str = DEFAULT_MODEL
    length: int = 2048
    steps: int = 3


QUICK = Plan(length=64, steps=2)


class Comparison:
    def __init__(self, plan: Plan, journal: Journal) -> None:
        self._plan, self._journal = plan, journal
        self._data = data.load(None, Chat(Pretrained(plan.model)), plan.length, held_out=1)

    def contenders(self) -> dict[str, dict[str, Any]]:
        results = {name: self._run(name, "default") for name in CONTENDERS}
        for name, run in results.items():
            if abs((first := run["training_losses"][0]) - results[EXPERT]["training_losses"][0]) > 1e-3:
                raise RuntimeError(f"{name} trains another model than {EXPERT}: its first loss is {first}.")
        return results

    def malloc(self) -> dict[str, dict[str, Any]]:
        """Runs the best of each framework under glibc's other settings."""
        others = [setting for setting in MALLOC if setting != "default"]
        return {setting: {name: self._run(name, setting) for name in (UNCLIPPED, EXPERT, TORCH)} for setting in others}

    def export(self) -> dict[str, dict[str, float]]:
        """Compares the example's logits with those that Transformers computes from its export."""
        results = {}
        for name, rank in {"full": None, "LoRA": 16}.items():
            compare = functools.partial(worker.export_to_transformers, self._plan.model, rank, self._data.held_out[0])
            key = f"export; {name}; {self._plan}"
            results[name] = self._journal.recall(key, functools.partial(_in_new_process, compare))
        return results

    def resuming(self) -> dict[str, int]:
        options = ["--model", self._plan.model, "--length", str(self._plan.length)]
        options += ["--memory-limit", CONTENDERS[UNCLIPPED].limit, "--clip", "none"]
        return self._journal.recall(f"resume; {' '.join(options)}", functools.partial(resume.kill_and_resume, options))

    def _run(self, name: str, malloc: str) -> dict[str, Any]:
        plan = self._plan
        schedule = training.schedule(LORA_RATE if CONTENDERS[name].lora_rank else FULL_RATE, plan.steps)
        rates = [float(schedule(step)) for step in range(plan.steps)]
        batches = [self._data.batch(step, seed=0) for step in range(plan.steps)]
        train = functools.partial(worker.train, plan.model, name, rates, batches, self._data.held_out[0])
        with mock.patch.dict(os.environ, MALLOC[malloc]):
            run = self._journal.recall(f"{name}; {plan}; malloc {malloc}", lambda: _in_new_process(train))
        net_bytes = run["peak_bytes"] - run["idle_bytes"]
        return run | {"net_bytes": net_bytes, "seconds": statistics.median(run["step_seconds"])}


def verdicts(parts: dict[str, Any]) -> dict[str, bool]:
    results = parts["contenders"]

    def ratio(figure: str, name: str, peer: str) -> float:
        return results[name][figure] / results[peer][figure]

    difference = max(own["largest_difference"] for own in parts["export"].values())
    figures = {
        "no clip: time over Optax's": (ratio("seconds", UNCLIPPED, EXPERT), 0.5),
        "no clip: net memory over Optax's": (ratio("net_bytes", UNCLIPPED, EXPERT), 0.6),
        "no clip: time over PyTorch's (an aim)": (ratio("seconds", UNCLIPPED, TORCH), 0.5),
        "a clip at 1.5 GiB: time over Optax's": (ratio("seconds", CLIPPED, EXPERT), 0.5),
        "a clip at 1.5 GiB: time over PyTorch's": (ratio("seconds", CLIPPED, TORCH), 1 / 1.7),
        "a clip at 1 GiB: time over Optax's": (ratio("seconds", TIGHT, EXPERT), 0.75),
        "distance of the held-out loss from Optax's": (abs(results[CLIPPED]["loss"] - results[EXPERT]["loss"]), 2e-3),
        "distance of an export's logits from the example's": (difference, 1e-2),
    }
    return {f"{what}: {value:.3g}, at most {most:.3g}": value <= most for what, (value, most) in figures.items()}


def print_results(results: dict[str, dict[str, Any]]) -> None:
    rows = []
    for name, own in results.items():
        sizes = [f"{own[size] / MIB:,.0f}" for size in ("peak_bytes", "net_bytes")]
        rows.append([name, f"{own['seconds']:.1f}", *sizes, f"{own['setup_seconds']:.0f}", f"{own['loss']:.4f}"])
    study.print_table(["", "Step, s", "Peak, MiB", "Net, MiB", "Set-up, s", "Held-out loss"], rows)


def _in_new_process(function: Callable[[], dict[str, Any]]) -> dict[str, Any]:
    """A process's peak never falls, so each run needs one of its own."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(function).result()
