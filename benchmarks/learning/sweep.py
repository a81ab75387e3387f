"""Whole runs as one compiled program each, several side by side where one would leave an accelerator idle."""

import math
import os
import statistics
import time
from collections.abc import Iterable, Mapping, Sequence
from concurrent import futures
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

from benchmarks.common.journal import Journal
from benchmarks.learning.lab import Candidate, Task, whole_schedule
from benchmarks.learning.text import fingerprint
from benchmarks.learning.tuning import Settings
from optaxext.demo import training
from optaxext.demo.data import Corpus
from optaxext.demo.model import LanguageModel, init_model

# A run's length is traced. A GPU waits for the host at each iteration of such a loop, so each takes several steps.
_STEPS_AN_ITERATION = 16
_TIMED_STEPS, _TIMED_TURNS = 4 * _STEPS_AN_ITERATION, 3
# Tuning a GPU's kernels for each program would take longer than the program's runs.
_COMPILER_OPTIONS = {"xla_gpu_autotune_level": 0, "xla_gpu_enable_triton_gemm": False}


class Run(NamedTuple):
    settings: Settings
    seed: int
    steps: int


class Sweep:
    """`widths` has the number of runs that each task trains side by side. `journal` holds the finished runs."""

    def __init__(
        self,
        candidates: Mapping[str, Candidate],
        widths: Mapping[Task, int],
        corpus: Corpus,
        journal: Path | None,
        held_out_rows: int,
    ) -> None:
        self.candidates, self.widths, self.text = candidates, widths, fingerprint(corpus)
        self._journal, self._rows = Journal(journal), held_out_rows
        train = jnp.asarray(corpus.train)
        self._data = {task: (train, corpus.held_out_batch(held_out_rows, task.size.context)) for task in widths}
        self._compilers = futures.ThreadPoolExecutor(max(1, (os.cpu_count() or 1) // 2))
        self._programs: dict[tuple[str, Task, int], futures.Future[Any]] = {}

    def compile_ahead(self, task: Task, names: Iterable[str], width: int) -> None:
        for name in names:
            self._program(name, task, width)

    def close(self) -> None:
        self._compilers.shutdown(cancel_futures=True)

    def losses(self, name: str, task: Task, runs: Sequence[Run], guesses: Iterable[Run] = ()) -> list[float]:
        """Returns the held-out loss of each run, which is infinite if it diverged.

        `guesses` are runs that may be wanted next. They fill any places that are left beside `runs`.
        """
        keys, width = [self._key(name, task, run) for run in runs], self.widths[task]
        keyed = dict(zip(keys, runs, strict=True)) | {self._key(name, task, run): run for run in guesses}
        while any(key not in self._journal for key in keys):
            chosen = [key for key in keyed if key not in self._journal][:width]
            for key, loss in zip(chosen, self._train(name, task, [keyed[key] for key in chosen], width), strict=True):
                self._journal.record(key, {"loss": loss if math.isfinite(loss) else math.inf})
        return [self._journal[key]["loss"] for key in keys]

    def step_seconds(self, task: Task, chosen: Mapping[str, Settings]) -> dict[str, float]:
        """Times a step of one run alone, less the time to start and evaluate it. The candidates take turns."""

        def seconds(name: str, steps: int) -> float:
            start = time.perf_counter()
            self._train(name, task, [Run(chosen[name], 0, steps)], 1)
            return time.perf_counter() - start

        def compare() -> dict[str, float]:
            self.compile_ahead(task, chosen, 1)
            futures.wait(self._programs.values())
            turns = [
                {name: seconds(name, 2 * _TIMED_STEPS) - seconds(name, _TIMED_STEPS) for name in chosen}
                for _ in range(_TIMED_TURNS)
            ]
            return {name: statistics.median(turn[name] for turn in turns) / _TIMED_STEPS for name in chosen}

        return self._journal.recall(f"{'; '.join(chosen)}; {task}; seconds on {jax.devices()[0].device_kind}", compare)

    def sizes(self, name: str, task: Task, settings: Settings) -> dict[str, float]:
        params = jax.eval_shape(lambda: init_model(task.size)[1])
        state = jax.eval_shape(self._optimizer(name, task, Run(settings, 0, task.batches)).init, params)
        count = sum(leaf.size for leaf in jax.tree.leaves(params))
        state_bytes = sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(state))
        return {"parameters": count, "state_per_weight": state_bytes / count}

    def _key(self, name: str, task: Task, run: Run) -> str:
        shown = ", ".join(f"{key}={value:.4g}" for key, value in sorted(run.settings.items()))
        trained = f"{task.size}; {run.steps} steps of {task.batch_tokens}; {shown}; seed {run.seed}"
        return f"{name}; {trained}; text {self.text}, {self._rows} rows"

    def _train(self, name: str, task: Task, runs: Sequence[Run], width: int) -> list[float]:
        stacked = _stacked([*runs, *runs[:1] * (width - len(runs))])
        return np.asarray(self._program(name, task, width).result()(stacked, *self._data[task]))[: len(runs)].tolist()

    def _program(self, name: str, task: Task, width: int) -> futures.Future[Any]:
        def side_by_side(runs: Run, text: jax.Array, held_out: jax.Array) -> jax.Array:
            def loss(run: Run) -> jax.Array:
                tx = self._optimizer(name, task, run)
                return training.loss(*_trained(tx, task, run.seed, jnp.max(runs.steps), text), held_out)

            return jax.vmap(loss)(runs) if width > 1 else loss(jax.tree.map(jnp.squeeze, runs))[None]

        if (kind := (name, task, width)) not in self._programs:
            like = _stacked([Run(dict.fromkeys(self.candidates[name].grids, 0.0), 0, 0)] * width)
            self._programs[kind] = self._compilers.submit(
                lambda: jax.jit(side_by_side).lower(like, *self._data[task]).compile(_COMPILER_OPTIONS)
            )
        return self._programs[kind]

    def _optimizer(self, name: str, task: Task, run: Run) -> optax.GradientTransformation:
        """After its last step, a run waits at a rate of zero for those beside it."""
        others = {key: value for key, value in run.settings.items() if key != "rate"}
        rate = whole_schedule(run.settings["rate"], run.steps)
        return self.candidates[name].build(lambda step: jnp.maximum(rate(step), 0), task.batch_tokens, **others)


def _stacked(runs: Sequence[Run]) -> Run:
    return jax.tree.map(lambda *values: np.array(values), *runs)


def _trained(
    tx: optax.GradientTransformation, task: Task, seed: Any, steps: jax.Array, text: jax.Array
) -> tuple[nnx.GraphDef, nnx.State]:
    """The first weights and the batches follow from the seed alone, so every candidate meets the same ones."""
    weights_key, batches_key = jax.random.split(jax.random.key(seed))
    graph, params = nnx.split(LanguageModel(task.size, nnx.Rngs(weights_key)))
    context = task.size.context

    def step(carry: Any, batch: jax.Array) -> tuple[Any, None]:
        params, state = carry
        updates, state = tx.update(jax.grad(training.loss, 1)(graph, params, batch), state, params)
        return (optax.apply_updates(params, updates), state), None

    def iteration(number: jax.Array, carry: Any) -> Any:
        shape = _STEPS_AN_ITERATION, task.batch_tokens // context, 1
        starts = jax.random.randint(jax.random.fold_in(batches_key, number), shape, 0, len(text) - context)
        return jax.lax.scan(step, carry, text[starts + jnp.arange(context + 1)].astype(jnp.int32))[0]

    return graph, jax.lax.fori_loop(0, -(-steps // _STEPS_AN_ITERATION), iteration, (params, tx.init(params)))[0]
