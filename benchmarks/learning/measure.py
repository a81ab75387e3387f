"""What the study asks of each optimizer: tune on one seed, and then measure on fresh ones."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from benchmarks.learning.candidates import BASELINE, CANDIDATES, FLOAT32_TWINS, is_ours
from benchmarks.learning.lab import Lab, Task
from benchmarks.learning.tuning import tune
from optaxext.demo.model import Size

# Runs are this much longer or shorter than the last, so the second target is read off a run and not interpolated.
DATA_FACTOR = 1.3
# By the most bytes of state a weight: the share of AdamW's data on which the best of ours must reach its loss.
TARGETS = {0.1: 1.0, 1.15: 1 / DATA_FACTOR}
INT8_TOLERANCE = 0.01
TOKENS = 3 * 2**16

Results = dict[str, dict[str, Any]]  # by candidate


@dataclasses.dataclass(frozen=True)
class Plan:
    """Every candidate meets the `small` tasks. AdamW and our best in each class of state meet the `large` one."""

    small: tuple[Task, ...] = (Task(Size(), 128, TOKENS), Task(Size(), 1024, TOKENS))
    large: Task = dataclasses.field(default=Task(Size(width=192, layers=4), 512, 2**17))
    candidates: tuple[str, ...] = tuple(CANDIDATES)
    tuning_seed: int = 3
    seeds: tuple[int, ...] = (0, 1, 2)
    most_lengths: int = 4  # of runs shorter or longer than AdamW's
    held_out_rows: int = 512


_TINY = Size(width=32, layers=1, heads=2, context=16)
QUICK = Plan(
    (Task(_TINY, 64, 2560),),
    Task(_TINY, 64, 3840),
    (BASELINE, "ox.normuon, int8"),
    seeds=(0, 1),
    most_lengths=2,
    held_out_rows=64,
)


def measure(lab: Lab, plan: Plan) -> list[dict[str, Any]]:
    """For each task, its description, each candidate's results and the verdicts."""
    small = [_compare(lab, plan, task, plan.candidates) for task in plan.small]
    chosen = [best for limit in TARGETS if (best := _best_within(limit, small))]
    large = _compare(lab, plan, plan.large, list(dict.fromkeys([BASELINE, *chosen])))
    for name in FLOAT32_TWINS.keys() & small[0].keys():
        own = small[0][name]
        own["float32_loss"] = [lab.run(twin(name), plan.small[0], own["settings"], seed).loss for seed in plan.seeds]
    return [
        {"task": dataclasses.asdict(task), "candidates": results, "verdicts": _verdicts(results)}
        for task, results in zip((*plan.small, plan.large), (*small, large), strict=True)
    ]


def twin(name: str) -> str:
    return name.replace("int8", "float32")


def to_reach(goal: float, loss_at: Callable[[float], float], most_lengths: int) -> dict[str, Any]:
    """The share of the data at which the loss is `goal`. `bound` says if that lies beyond the lengths tried.

    `loss_at(share)` is that of runs with a whole schedule of that length. The two around the goal are interpolated.
    """
    last = loss_at(1.0), 0
    is_ahead = last[0] <= goal
    for steps in range(1, most_lengths + 1):
        power = -steps if is_ahead else steps
        before, last = last, (loss_at(DATA_FACTOR**power), power)
        if (last[0] <= goal) != is_ahead:
            losses, powers = zip(*sorted([before, last]), strict=True)
            return {"data": DATA_FACTOR ** float(np.interp(goal, losses, powers)), "bound": ""}
    return {"data": DATA_FACTOR ** last[1], "bound": "<" if is_ahead else ">"}


def _compare(lab: Lab, plan: Plan, task: Task, names: Sequence[str]) -> Results:
    results = {name: _tuned_and_tried(lab, plan, task, name) for name in names}
    goal = float(np.mean(results[BASELINE]["loss"]))
    step_seconds = lab.step_seconds(task, {name: own["settings"] for name, own in results.items()})
    for name, own in results.items():

        def loss_at(share: float, name: str = name, settings: Any = own["settings"]) -> float:
            shortened = dataclasses.replace(task, tokens=round(share * task.tokens))
            return float(np.mean([lab.run(name, shortened, settings, seed).loss for seed in plan.seeds]))

        reach = {"data": 1.0, "bound": ""} if name == BASELINE else to_reach(goal, loss_at, plan.most_lengths)
        own["to_reach"] = reach | {"seconds": reach["data"] * task.batches * step_seconds[name]}
    return results


def _tuned_and_tried(lab: Lab, plan: Plan, task: Task, name: str) -> dict[str, Any]:
    tuned = tune(lambda settings: lab.run(name, task, settings, plan.tuning_seed).loss, lab.candidates[name].grids)

    def losses(factor: float) -> list[float]:
        settings = tuned.settings | {"rate": factor * tuned.settings["rate"]}
        return [lab.run(name, task, settings, seed).loss for seed in plan.seeds]

    return {
        "settings": tuned.settings,
        "tuning_loss": tuned.loss,
        "tried": tuned.tried,
        "loss": losses(1),
        "loss_at_a_third": losses(1 / 3),
        "loss_at_three_times": losses(3),
        **lab.memory(name, task, tuned.settings)._asdict(),
    }


def _best_within(limit: float, tasks: Sequence[Results]) -> str | None:
    """Ours in the class of state that ends at `limit`. The tuning seed chooses, so that the others stay fresh."""
    least = max((other for other in TARGETS if other < limit), default=-math.inf)
    names = [name for name, own in tasks[0].items() if is_ours(name) and least < own["state_per_weight"] <= limit]
    return min(names, key=lambda name: sum(results[name]["tuning_loss"] for results in tasks), default=None)


def _verdicts(results: Results) -> list[dict[str, Any]]:
    verdicts = []
    for limit, share in TARGETS.items():
        if name := _best_within(limit, [results]):
            reach = results[name]["to_reach"]
            text = (
                f"{name} reaches AdamW's loss on {reach['bound']}{reach['data']:.2f} of its data, at most {share:.2f}"
            )
            verdicts.append({"target": text, "met": reach["bound"] != ">" and reach["data"] <= share})
    for name, own in results.items():
        if "float32_loss" in own:
            gap = float(np.mean(own["loss"]) - np.mean(own["float32_loss"]))
            text = f"{name} ends {gap:+.4f} from float32 momentum, at most {INT8_TOLERANCE}"
            verdicts.append({"target": text, "met": gap <= INT8_TOLERANCE})
    return verdicts
