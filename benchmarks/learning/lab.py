"""Trains the demo's model under the candidates of a study, and remembers each run."""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

import optaxext as ox
from benchmarks.common.journal import Journal
from benchmarks.common.study import draw_batches
from benchmarks.learning.text import fingerprint
from benchmarks.learning.tuning import Grid, Settings
from optaxext.demo import training
from optaxext.demo.data import Corpus
from optaxext.demo.model import Size, init_model

WARMUP_FRACTION = 0.05
_EVALUATED_ROWS = 128


class Candidate(NamedTuple):
    """`build(rate, batch_tokens, **settings)` gets a schedule over batches, and each other setting as a traced number.

    So one compiled step serves every setting, seed and length of run.
    """

    build: Callable[..., optax.GradientTransformation]
    grids: Mapping[str, Grid]


@dataclasses.dataclass(frozen=True)
class Task:
    """A model, and the bytes in one batch and in a whole run."""

    size: Size
    batch_tokens: int
    tokens: int

    @property
    def batches(self) -> int:
        return self.tokens // self.batch_tokens


class Outcome(NamedTuple):
    loss: float  # on held-out text, in nats a byte; infinite if the run diverged
    metrics: dict[str, float]  # `ox.metrics` of the final state


def whole_schedule(peak: Any, count: Any) -> optax.Schedule:
    """Over `count` batches: a linear warmup, and then a linear decay to zero."""

    def rate(batch: jax.Array) -> jax.Array:
        done = (jnp.asarray(batch, jnp.float32) + 0.5) / count
        return peak * jnp.minimum(done / WARMUP_FRACTION, (1 - done) / (1 - WARMUP_FRACTION))

    return rate


def held_out_loss(corpus: Corpus, size: Size, params: Any, row_count: int) -> float:
    graph, rows = init_model(size)[0], corpus.held_out_batch(row_count, size.context)
    parts = (rows[first : first + _EVALUATED_ROWS] for first in range(0, len(rows), _EVALUATED_ROWS))
    loss = sum(len(part) * float(training.loss(graph, params, part)) for part in parts) / len(rows)
    return loss if math.isfinite(loss) else math.inf


class Lab:
    """`journal` is the file that holds the finished runs. Without one, they are forgotten at exit."""

    def __init__(
        self, candidates: Mapping[str, Candidate], corpus: Corpus, journal: Path | None, held_out_rows: int
    ) -> None:
        self.candidates, self.corpus, self._held_out_rows = candidates, corpus, held_out_rows
        self.text = fingerprint(corpus)
        self._journal = Journal(journal)
        self._steps: dict[tuple[str, Size, int], Any] = {}

    def run(self, name: str, task: Task, settings: Settings, seed: int) -> Outcome:
        """One run with a whole schedule. Its last batch closes any open window."""
        shown = ", ".join(f"{key}={value:.4g}" for key, value in sorted(settings.items()))
        key = f"{name}; {task}; {shown}; seed {seed}; text {self.text}, {self._held_out_rows} rows"
        return Outcome(**self._journal.recall(key, lambda: self._train(name, task, settings, seed)._asdict()))

    def _train(self, name: str, task: Task, settings: Settings, seed: int) -> Outcome:
        step, arrays, structure = self._start(name, task, settings, seed)
        for number, batch in enumerate(self._batches(task, seed, task.batches), 1):
            arrays = step(arrays, batch, np.bool_(number == task.batches))
        params, state = jax.tree.unflatten(structure, arrays)
        metrics = {key: float(value) for key, value in ox.metrics(state).items()}
        return Outcome(held_out_loss(self.corpus, task.size, params, self._held_out_rows), metrics)

    def _start(self, name: str, task: Task, settings: Settings, seed: int) -> tuple[Any, list[jax.Array], Any]:
        """A `step(arrays, batch, is_last)`, and the first arrays and the structure of the parameters and the state.

        The step takes a flat list, since walking the trees would take as long as a small model's step.
        """
        graph, params = init_model(task.size, seed)
        numbers = jax.tree.map(jnp.float32, (dict(settings), task.batches))
        arrays, structure = jax.tree.flatten((params, self._optimizer(name, task.batch_tokens, *numbers).init(params)))
        if (kind := (name, task.size, task.batch_tokens)) not in self._steps:

            def step(numbers: Any, arrays: list[jax.Array], batch: jax.Array, is_last: jax.Array) -> list[jax.Array]:
                train_step = training.make_train_step(graph, self._optimizer(name, task.batch_tokens, *numbers))
                params, state = jax.tree.unflatten(structure, arrays)
                extra = {"flush": is_last} if "accumulate/steps" in ox.metrics(state) else {}
                return jax.tree.leaves(train_step(params, state, batch, **extra)[:2])

            arguments = numbers, arrays, self._batches(task, seed, 1)[0], np.False_
            self._steps[kind] = jax.jit(step, donate_argnums=1).lower(*arguments).compile()
        return functools.partial(self._steps[kind], numbers), arrays, structure

    def _optimizer(self, name: str, batch_tokens: int, settings: Settings, count: Any) -> Any:
        others = {key: value for key, value in settings.items() if key != "rate"}
        return self.candidates[name].build(whole_schedule(settings["rate"], count), batch_tokens, **others)

    def _batches(self, task: Task, seed: int, count: int) -> Any:
        return draw_batches(self.corpus, range(count), seed, task.batch_tokens // task.size.context, task.size.context)
