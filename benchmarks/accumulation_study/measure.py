"""Tunes each window's rate on one seed, runs it on fresh ones, and sets the rules against the fixed windows' curve."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from benchmarks.accumulation_study.candidates import FIXED, MEASURING, OPTIMIZERS, RULES
from benchmarks.learning.lab import Lab, Task
from benchmarks.learning.tuning import Settings, tune
from optaxext.demo.model import Size

SAVING, LOSS_MARGIN = 0.25, 0.02

Runs = Mapping[str, Any]  # of one window: "loss" and "steps" have an entry for each seed


@dataclasses.dataclass(frozen=True)
class Plan:
    tasks: tuple[Task, ...] = tuple(Task(Size(width, context=32), 64, 3 * 2**16) for width in (64, 128))
    optimizers: tuple[str, ...] = tuple(OPTIMIZERS)
    windows: tuple[int, ...] = (1, 2, 4, 8)
    rules: tuple[str, ...] = tuple(RULES)
    tuning_seed: int = 3
    seeds: tuple[int, ...] = (0, 1, 2)
    held_out_rows: int = 1024


QUICK = Plan(
    (Task(Size(16, 1, 2, 16), 32, 3200),), ("adafactor",), (1, 8), MEASURING[:1], seeds=(0, 1), held_out_rows=64
)


def measure_case(lab: Lab, plan: Plan, optimizer: str, task: Task) -> dict[str, Any]:
    fixed = {size: _runs(lab, plan, f"{optimizer}, {FIXED}", task, {"window": size}) for size in plan.windows}
    rules = {name: _runs(lab, plan, f"{optimizer}, {name}", task, {}) for name in plan.rules}
    rules = {name: own | against_curve(own, list(fixed.values())) for name, own in rules.items()}
    return {"optimizer": optimizer, "width": task.size.width, "fixed": fixed, "rules": rules}


def against_curve(rule: Runs, fixed: Sequence[Runs]) -> dict[str, Any]:
    """`fixed` starts with window 1. Between its points, the loss is linear in the logarithm of the steps.

    `saving` is the share of steps saved at equal loss, or None if the loss lies beyond the curve. A rule `wins` if the
    curve is still worse at the steps that a `SAVING` allows it, by two standard errors over the paired seeds.
    """
    log_steps, losses = np.log([own["steps"][0] for own in fixed]), np.array([own["loss"] for own in fixed])
    loss, steps = np.mean(rule["loss"]), np.mean(rule["steps"])
    # The best loss within so many steps, which unlike the means themselves never rises with them.
    best = np.minimum.accumulate(losses.mean(1)[::-1])[::-1]
    saving = 1 - steps / np.exp(np.interp(loss, best, log_steps)) if best[0] <= loss <= best[-1] else None
    allowed = np.log(rule["steps"]) - np.log(1 - SAVING)
    curve = [np.interp(at, log_steps[::-1], own[::-1]) for at, own in zip(allowed, losses.T, strict=True)]
    leads = np.subtract(curve, rule["loss"])
    behind = float(loss - losses[0].mean())
    is_beyond_noise = leads.mean() > 2 * leads.std(ddof=1) / len(leads) ** 0.5
    return {"saving": saving, "above_window_1": behind, "wins": bool(is_beyond_noise and behind <= LOSS_MARGIN)}


def verdicts(cases: Sequence[Mapping[str, Any]]) -> dict[str, bool]:
    names = [name for name in cases[0]["rules"] if name in MEASURING]
    target = f"one rule saves {SAVING:.0%} of the steps in every case, within {LOSS_MARGIN} of window 1's loss"
    return {target: any(all(case["rules"][name]["wins"] for case in cases) for name in names)}


def _runs(lab: Lab, plan: Plan, name: str, task: Task, given: Settings) -> dict[str, Any]:
    tuned = tune(lambda own: lab.run(name, task, {**own, **given}, plan.tuning_seed).loss, lab.candidates[name].grids)
    runs = [lab.run(name, task, {**tuned.settings, **given}, seed) for seed in plan.seeds]
    return {
        "rate": tuned.settings["rate"],
        "tried": tuned.tried["rate"],
        "loss": [run.loss for run in runs],
        "steps": [run.metrics["accumulate/steps"] for run in runs],
    }
