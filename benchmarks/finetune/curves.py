"""The held-out loss along a longer fine-tune: the example's recipe beside AdamW, with the same data and tuning."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import optax

import optaxext as ox
from benchmarks.common.journal import Journal
from benchmarks.learning.tuning import Grid, tune
from examples.finetune import data, training
from examples.finetune.chat import Chat
from examples.finetune.pretrained import DEFAULT_MODEL, Pretrained

RECIPE, ADAMW = "The example's Adafactor", "AdamW"
OPTIMIZERS: dict[str, Callable[[optax.Schedule, Any], optax.GradientTransformation]] = {
    RECIPE: lambda rate, axes: training.optimizer(rate, axes, clip="global"),
    ADAMW: lambda rate, _: optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(rate, weight_decay=0.0)),
}


@dataclasses.dataclass(frozen=True)
class Plan:
    """Rates are tuned on one order of the batches and one half of the held-out rows. Curves use others of both."""

    model: str = DEFAULT_MODEL
    length: int = 128
    steps: int = 200
    evaluate_every: int = 40
    held_out_rows: int = 48
    tuning_seed: int = 3
    seeds: tuple[int, ...] = (0, 1, 2)


QUICK = Plan(length=16, steps=2, evaluate_every=1, held_out_rows=2, seeds=(0, 1))


class Study:
    def __init__(self, plan: Plan, journal: Journal) -> None:
        self._plan, self._journal, self._model = plan, journal, Pretrained(plan.model)
        self._data = data.load(None, Chat(self._model), plan.length, plan.held_out_rows)
        self._loss_fn = functools.partial(training.loss_and_accuracy, config=self._model.config)
        self._axes = ox.infer_axes(self._loss_fn, training.abstract_params(self._model), None, self._data.train[0])
        self._evaluate = jax.jit(self._loss_fn)

    def measure(self) -> dict[str, Any]:
        plan = self._plan
        tuned = {}
        for name in OPTIMIZERS:
            tuned[name] = tune(functools.partial(self._tuning_loss, name), {"rate": Grid(2e-4, 2.0)})
        results = {name: {"rate": own.settings["rate"], "tried": own.tried["rate"]} for name, own in tuned.items()}
        for seed in plan.seeds:
            for name, result in results.items():
                result.setdefault("curves", []).append(self._run(name, result["rate"], seed)["curve"])
        return {"plan": dataclasses.asdict(plan), "optimizers": results}

    def _tuning_loss(self, name: str, settings: dict[str, float]) -> float:
        return self._run(name, settings["rate"], self._plan.tuning_seed)["loss"]

    def _run(self, name: str, rate: float, seed: int) -> dict[str, Any]:
        plan = self._plan
        key = f"{name}; {plan.model}; {plan.steps} steps of {plan.length}; rate {rate:.4g}; seed {seed}"
        return self._journal.recall(key, functools.partial(self._train, name, rate, seed))

    def _train(self, name: str, rate: float, seed: int) -> dict[str, Any]:
        plan, is_tuning = self._plan, seed == self._plan.tuning_seed
        rows = self._data.held_out[::2] if is_tuning else self._data.held_out[1::2]
        held_out = jax.tree.map(lambda *parts: np.concatenate(parts), *rows)
        tx = OPTIMIZERS[name](training.schedule(rate, plan.steps), self._axes)
        step = ox.train_step(self._loss_fn, tx, has_aux=True, in_backward=False)  # the plain step, for both
        params = training.load_params(self._model)
        state, curve = tx.init(params), []
        for done in range(plan.steps + 1):
            if done == plan.steps or (done % plan.evaluate_every == 0 and not is_tuning):
                curve.append([done, float(self._evaluate(params, None, held_out)[0])])
            if done < plan.steps:
                params, state, _ = step(params, state, None, self._data.batch(done, seed))
        loss = curve[-1][1]
        return {"loss": loss if math.isfinite(loss) else math.inf, "curve": curve}
