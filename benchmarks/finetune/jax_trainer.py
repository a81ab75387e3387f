"""The fine-tune of a scanned GPT-2 in Flax."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import optax

import optaxext as ox
from benchmarks.finetune import gpt2, hub
from benchmarks.finetune.task import BATCH_SIZE, LENGTH
from optaxext.demo import training

_STACKED = {"layers/**": ox.Axes(stack=0)}

# Adafactor's rate is absolute here, as is usual in fine-tuning.
OPTIMIZERS: dict[str, Callable[[Any], optax.GradientTransformation]] = {
    "optax.adamw": optax.adamw,
    "optax.adafactor": functools.partial(optax.adafactor, multiply_by_parameter_scale=False),
    "ox.adafactor": functools.partial(ox.adafactor, multiply_by_parameter_scale=False, axes=_STACKED),
    # What the learning study recommends for few tokens a step. Its rate is relative, as in that study.
    "ox.adafactor, b2": functools.partial(ox.adafactor, b2=ox.half_life(1e4, BATCH_SIZE * LENGTH), axes=_STACKED),
}


class Trainer:
    """Optax's optimizers get the plain step."""

    def __init__(self, model: str, name: str) -> None:
        self._config, self._weights = hub.config(model), hub.file(model, "model.safetensors")
        self._graph, self._optimizer = gpt2.abstract(self._config, scanned=True)[0], OPTIMIZERS[name]
        in_backward = name.startswith("ox.")

        def step(params: Any, state: Any, batch: jax.Array, rate: jax.Array) -> Any:
            return training.make_train_step(self._graph, self._optimizer(rate), in_backward)(params, state, batch)

        self._step = jax.jit(step, donate_argnums=(0, 1))

    def start(self) -> None:
        self._params = self._state = None
        self._params = gpt2.load(self._config, functools.partial(hub.tensor, self._weights), scanned=True)[1]
        self._state = jax.jit(self._optimizer(1.0).init)(self._params)

    def step(self, batch: np.ndarray, rate: float) -> float:
        results = self._step(self._params, self._state, batch, np.float32(rate))
        self._params, self._state, loss = jax.block_until_ready(results)
        return float(loss)

    def evaluate(self, batch: np.ndarray) -> float:
        return float(training.loss(self._graph, self._params, batch))
