"""One run of the demo: train, with checkpoints if asked, then report."""

import contextlib
import dataclasses
import functools
import hashlib
import json
import math
import sys
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
import optax
from tqdm import tqdm

import optaxext as ox
from optaxext.demo import training
from optaxext.demo._resume import claim_folder, deferred_signals
from optaxext.demo._terminal import complain, printable, say
from optaxext.demo.data import BATCH_SIZE, CONTEXT, Corpus
from optaxext.demo.model import Size, init_model

_SAVE_INTERVAL = 100
_SHOW_INTERVAL = 20

_ADAMW = optax.adamw(1e-3)
_metrics = jax.jit(ox.metrics)


@dataclasses.dataclass
class Trainer:
    """`step` counts the micro-batches that `params` and `state` have seen."""

    train_step: jax.stages.Wrapped
    batch_at: Callable[[int], np.ndarray]
    params: Any
    state: Any
    step: int = 0

    def peak_bytes(self) -> int:
        """Compiles the step, which the first real one reuses, and returns its peak. Refuses an optimizer that fails."""
        try:
            arguments = self.params, self.state, self.batch_at(0)
            return ox.describe_step(self.train_step, *arguments, **self._whole_batch).peak_bytes
        except (TypeError, ValueError) as error:
            raise ValueError(f"The config's optimizer cannot train the demo's model: {error}") from error

    def advance(self) -> float:
        loss = self._update(**self._whole_batch)
        self.step += 1
        return loss

    def close_window(self) -> None:
        """Applies what an open window holds. A micro-batch of weight 0 adds nothing to it."""
        if any(name.startswith("accumulate/stepped") and not value for name, value in self.metrics().items()):
            self._update(weight=0.0, flush=True)

    def metrics(self) -> dict[str, float]:
        return {name: value.item() for name, value in _metrics(self.state).items()}

    def tree(self) -> dict[str, Any]:
        return {"params": self.params, "optimizer": self.state}

    @functools.cached_property
    def _whole_batch(self) -> dict[str, Any]:
        """The keywords of an ordinary step. Only an accumulator takes any, and `close_window` gives it others."""
        has_accumulator = any(name.startswith("accumulate/") for name in self.metrics())
        return {"weight": 1.0, "flush": False} if has_accumulator else {}

    def _update(self, **extra: Any) -> float:
        self.params, self.state, loss = self.train_step(self.params, self.state, self.batch_at(self.step), **extra)
        return float(loss)


def run(
    corpus: Corpus,
    config: dict[str, Any],
    *,
    steps: int,
    seed: int,
    folder: str | None,
    as_json: bool,
    fit: bool = False,
) -> int:
    """Trains and reports, and returns the exit status. With `fit`, the schedule is made as long as the run."""
    with contextlib.ExitStack() as stack:
        saver = None
        if folder is not None:
            saver = stack.enter_context(ox.checkpoint.Checkpointer(folder, save_interval=_SAVE_INTERVAL))
            _check_folder(folder, saver.steps(), _settings(corpus, config, seed, fit), steps)

        graph, params = init_model(seed=seed)
        batch_at = functools.partial(corpus.batch, seed=seed)
        axes = ox.infer_axes(functools.partial(training.loss, graph), params, batch_at(0))
        tx = ox.config.build(_fitted(config, steps) if fit else config, axes=axes)
        trainer = Trainer(training.make_train_step(graph, tx), batch_at, params, tx.init(params))
        peaks = {"step_bytes": trainer.peak_bytes(), "adamw_step_bytes": _adamw_peak_bytes(graph, params, batch_at(0))}
        sizes = _sizes(config, axes, params) | peaks
        held_out = corpus.held_out_batch()
        initial_loss = float(training.loss(graph, params, held_out))
        say(f"Training {sizes['parameters']:,} parameters on {len(corpus.train):,} bytes of text.")

        first_step = 0 if saver is None else _resume(trainer, saver)
        signals = [] if saver is None else stack.enter_context(deferred_signals())
        _train(trainer, steps, saver, signals)
    if signals:
        complain(f"Interrupted. Step {trainer.step} is saved in {folder!r}: run the same command to resume.")
        return 128 + signals[0]

    # After the last save, so that a longer run can go on from there as if it had never stopped.
    trainer.close_window()
    final_loss = float(training.loss(graph, trainer.params, held_out))
    if not math.isfinite(final_loss):
        raise ValueError(f"Training diverged: the held-out loss is {final_loss}. Lower learning_rate.")
    sample = training.sample(graph, trainer.params, corpus.held_out[:CONTEXT].tobytes(), seed=seed)
    metrics = {name: value if math.isfinite(value) else None for name, value in trainer.metrics().items()}
    results = {"initial_loss": initial_loss, "final_loss": final_loss, "steps": steps, "resumed_from": first_step}
    _show(results | sizes | {"metrics": metrics, "sample": sample.decode(errors="replace")}, as_json)
    return 0


def _sizes(config: dict[str, Any], axes: Any, params: Any) -> dict[str, int]:
    """Counts the parameters and the state's bytes. The accumulator's are apart, since AdamW would need them too."""
    inner = {key: config[key] for key in config if key.lower() != "accumulate"}
    whole = ox.describe(ox.config.build(config, axes=axes), params)
    alone = ox.describe(ox.config.build(inner, axes=axes), params)
    return {
        "parameters": sum(leaf.size for leaf in jax.tree.leaves(params)),
        "state_bytes": alone.state_bytes,
        "adamw_state_bytes": alone.adamw_state_bytes,
        "accumulator_bytes": whole.state_bytes - alone.state_bytes,
    }


def _adamw_peak_bytes(graph: Any, params: Any, batch: np.ndarray) -> int:
    step = training.make_train_step(graph, _ADAMW, in_backward=False)
    return ox.describe_step(step, params, jax.eval_shape(_ADAMW.init, params), batch).peak_bytes


def _fitted(config: dict[str, Any], steps: int) -> dict[str, Any]:
    """Makes a schedule that counts micro-batches end at `steps`, or just after its warmup in a shorter run."""
    schedule = config.get("schedule")
    if config.get("clock") != "batch" or not isinstance(schedule, dict) or "total_steps" not in schedule:
        return config
    return config | {"schedule": schedule | {"total_steps": max(steps, (schedule.get("warmup_steps") or 0) + 1)}}


def _settings(corpus: Corpus, config: dict[str, Any], seed: int, fit: bool) -> dict[str, Any]:
    """Lists all that decides the result at a given step."""
    model = dataclasses.asdict(Size()) | {"batch_size": BATCH_SIZE}
    digest = hashlib.sha256(corpus.train.tobytes() + corpus.held_out.tobytes()).hexdigest()
    return {
        "data": digest,
        "seed": seed,
        "config": config,
        "schedule length": "--steps" if fit else "config",
        "model": model,
    }


def _check_folder(folder: str, saved: Sequence[int], settings: dict[str, Any], steps: int) -> None:
    claim_folder(folder, settings, has_steps=bool(saved))
    if saved and max(saved) > steps:
        raise ValueError(f"{folder!r} is at step {max(saved)}, past --steps {steps}. Pass more, or another folder.")


def _resume(trainer: Trainer, saver: "ox.checkpoint.Checkpointer") -> int:
    if saved := saver.steps():
        trainer.step = max(saved)
        tree = saver.restore(trainer.tree(), step=trainer.step)
        trainer.params, trainer.state = tree["params"], tree["optimizer"]
        say(f"Resuming from step {trainer.step}.")
    return trainer.step


def _train(trainer: Trainer, steps: int, saver: "ox.checkpoint.Checkpointer | None", signals: list[int]) -> None:
    # The default bar puts the figures last, where a narrow terminal cuts them off.
    layout = "{n_fmt}/{total_fmt} {desc} |{bar}| {remaining}"
    interval = 0.1 if sys.stderr.isatty() else 5.0
    losses = []
    with tqdm(total=steps, initial=trainer.step, bar_format=layout, mininterval=interval, miniters=1) as bar:
        while trainer.step < steps and not signals:
            losses.append(trainer.advance())
            if trainer.step % _SHOW_INTERVAL == 0 or trainer.step == steps:
                bar.set_description_str(_status(float(np.mean(losses)), trainer.metrics()), refresh=False)
                losses.clear()
            bar.update()
            if saver is not None:
                saver.save(trainer.step, trainer.tree())
    if saver is not None and trainer.step not in saver.steps():
        saver.save(trainer.step, trainer.tree(), force=True)


def _status(loss: float, metrics: dict[str, float]) -> str:
    prefix = "learning_rate/"
    rates = [f"{name.removeprefix(prefix)} {rate:.2g}" for name, rate in metrics.items() if name.startswith(prefix)]
    status = f"loss {loss:.2f}, rate {' '.join(rates) or '?'}, window {metrics.get('accumulate/window', 1)}"
    return printable(status)


def _show(results: dict[str, Any], as_json: bool) -> None:
    metrics = results["metrics"]
    say(f"Held-out loss: {results['initial_loss']:.3f} -> {results['final_loss']:.3f} nats a byte.")
    if "accumulate/steps" in metrics:
        say(f"Optimizer steps: {metrics['accumulate/steps']:,}, from {results['steps']:,} micro-batches.")
    say(f"Optimizer state: {results['state_bytes']:,} bytes, against AdamW's {results['adamw_state_bytes']:,}.")
    if results["accumulator_bytes"]:
        say(f"Accumulating takes {results['accumulator_bytes']:,} bytes more, around either.")
    peak, adamw = results["step_bytes"], results["adamw_step_bytes"]
    say(f"A step's memory: {peak:,} bytes, against {adamw:,} for a plain AdamW step.")
    say(f"\nSample:\n{results['sample']}\n")
    if as_json:
        say(json.dumps(results))
