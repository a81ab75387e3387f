"""Trains the demo's model, and remembers each run, so that a study that is started again goes on where it stopped."""

import dataclasses
import functools
import hashlib
import json
import math
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

import optaxext as ox
from benchmarks.learning.tuning import Grid, Settings
from benchmarks.study import draw_batches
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


class Outcome(NamedTuple):
    loss: float  # on held-out text, in nats a byte; infinite if the run diverged
    seconds: float  # without compiling and evaluating
    metrics: dict[str, float]  # `ox.metrics` of the final state


class Memory(NamedTuple):
    """The compiler's figures for `train_step`."""

    parameters: int
    state_per_weight: float
    peak_bytes: int


class Lab:
    """`journal` is the file that holds the finished runs. Without one, they are forgotten at exit."""

    def __init__(
        self, candidates: Mapping[str, Candidate], corpus: Corpus, journal: Path | None, held_out_rows: int = 2048
    ) -> None:
        self.candidates, self.corpus, self._journal, self._held_out_rows = candidates, corpus, journal, held_out_rows
        self.text = hashlib.sha256(corpus.train.tobytes() + corpus.held_out.tobytes()).hexdigest()[:12]
        self._known = json.loads(journal.read_text(encoding="utf-8")) if journal and journal.exists() else {}
        self._steps: dict[tuple[str, Size, int], Any] = {}

    def run(self, name: str, task: Task, settings: Settings, seed: int) -> Outcome:
        """One run with a whole schedule: a linear warmup, and then a linear decay to zero."""
        shown = ", ".join(f"{key}={value:.4g}" for key, value in sorted(settings.items()))
        key = f"{name}; {task}; {shown}; seed {seed}; text {self.text}, {self._held_out_rows} rows"
        if key not in self._known:
            self._remember(key, self._train(name, task, settings, seed)._asdict())
            print(f"{self._known[key]['loss']:.4f}  {key.rpartition(';')[0]}", flush=True)
        return Outcome(**self._known[key])

    def memory(self, name: str, task: Task, settings: Settings) -> Memory:
        key = f"{name}; {task}; memory"
        if key not in self._known:
            graph, params = init_model(task.size)
            tx = self._optimizer(name, task.batch_tokens, settings, task.tokens // task.batch_tokens)
            step = ox.train_step(functools.partial(training.loss, graph), tx)
            report = ox.describe_step(step, params, jax.eval_shape(tx.init, params), self._batches(task, 0, 1)[0])
            count = sum(leaf.size for leaf in jax.tree.leaves(params))
            self._remember(key, Memory(count, report.state_bytes / count, report.peak_bytes)._asdict())
        return Memory(**self._known[key])

    def _train(self, name: str, task: Task, settings: Settings, seed: int) -> Outcome:
        graph, params = init_model(task.size, seed)
        batches = self._batches(task, seed, task.tokens // task.batch_tokens)
        numbers = jax.tree.map(jnp.float32, (dict(settings), len(batches)))
        state = self._optimizer(name, task.batch_tokens, *numbers).init(params)
        if (kind := (name, task.size, task.batch_tokens)) not in self._steps:

            def step(params: Any, state: Any, batch: jax.Array, numbers: Any) -> Any:
                tx = self._optimizer(name, task.batch_tokens, *numbers)
                return ox.train_step(functools.partial(training.loss, graph), tx)(params, state, batch)

            self._steps[kind] = jax.jit(step, donate_argnums=(0, 1)).lower(params, state, batches[0], numbers).compile()
        start = time.perf_counter()
        for batch in batches:
            params, state, _ = self._steps[kind](params, state, batch, numbers)
        jax.block_until_ready(params)
        seconds = time.perf_counter() - start
        rows = self.corpus.held_out_batch(self._held_out_rows, task.size.context)
        parts = (rows[first : first + _EVALUATED_ROWS] for first in range(0, len(rows), _EVALUATED_ROWS))
        loss = sum(len(part) * float(training.loss(graph, params, part)) for part in parts) / len(rows)
        metrics = {key: float(value) for key, value in ox.metrics(state).items()}
        return Outcome(loss if math.isfinite(loss) else math.inf, seconds, metrics)

    def _optimizer(self, name: str, batch_tokens: int, settings: Settings, count: Any) -> Any:
        def rate(step: jax.Array) -> jax.Array:
            done = (jnp.asarray(step, jnp.float32) + 0.5) / count
            return settings["rate"] * jnp.minimum(done / WARMUP_FRACTION, (1 - done) / (1 - WARMUP_FRACTION))

        others = {key: value for key, value in settings.items() if key != "rate"}
        return self.candidates[name].build(rate, batch_tokens, **others)

    def _batches(self, task: Task, seed: int, count: int) -> Any:
        return draw_batches(self.corpus, range(count), seed, task.batch_tokens // task.size.context, task.size.context)

    def _remember(self, key: str, value: dict[str, Any]) -> None:
        self._known[key] = value
        if self._journal:
            # A rename is whole or not at all, wherever the study is interrupted.
            partial = self._journal.with_suffix(".partial")
            partial.write_text(json.dumps(self._known, indent=1) + "\n", encoding="utf-8")
            partial.replace(self._journal)
