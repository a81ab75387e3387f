"""The fine-tune's model as it is written, beside Optax and PyTorch with remat, a chunked loss and a clip by hand."""

import functools
import statistics
import time
from collections.abc import Callable

import jax
import numpy as np
import optax

import optaxext as ox
from benchmarks.common.study import Measured
from benchmarks.finetune import optax_trainer, torch_trainer
from benchmarks.finetune.contenders import CONTENDERS, EXPERT, TORCH
from examples.finetune import llama, training
from examples.finetune.pretrained import DEFAULT_MODEL, Pretrained

RATE, TURNS = 1e-5, 2
OURS, CLIPPED, TIGHT = "optaxext, 1 GiB", "optaxext, a global clip, 1.5 GiB", "optaxext, a global clip, 1 GiB"
Step = Callable[[], float]


def _ours(model: Pretrained, batch: np.ndarray, limit: str, has_clip: bool) -> Step:
    loss_fn, params = functools.partial(llama.loss, config=model.config), training.load_params(model)
    tx = ox.adafactor(RATE, axes=ox.infer_axes(loss_fn, params, batch), multiply_by_parameter_scale=False)
    if has_clip:
        tx = optax.chain(optax.clip_by_global_norm(1.0), tx)
    step, state = ox.train_step(loss_fn, tx, memory_limit=limit), tx.init(params)
    print(ox.describe_step(step, params, state, batch), flush=True)

    def run() -> float:
        nonlocal params, state
        params, state, loss = jax.block_until_ready(step(params, state, batch))
        return float(loss)

    return run


def measure(is_quick: bool) -> Measured:
    model = Pretrained(DEFAULT_MODEL)
    batch = np.random.default_rng(0).integers(model.settings["vocab_size"], size=(1, 257 if is_quick else 2049))
    batch = batch.astype(np.int32)
    steps = {
        OURS: _ours(model, batch, "1GiB", has_clip=False),
        CLIPPED: _ours(model, batch, "1.5GiB", has_clip=True),
        TIGHT: _ours(model, batch, "1GiB", has_clip=True),
    }
    for name, peer in {EXPERT: optax_trainer, TORCH: torch_trainer}.items():
        trainer = peer.Trainer(model, CONTENDERS[name], batch)
        trainer.start([RATE] * (1 + TURNS))
        steps[name] = functools.partial(trainer.step, batch)

    first_losses = {name: step() for name, step in steps.items()}
    turns: dict[str, list[float]] = {name: [] for name in steps}
    for _ in range(TURNS):
        for name, step in steps.items():
            start = time.perf_counter()
            step()
            turns[name].append(time.perf_counter() - start)
    seconds = {name: statistics.median(own) for name, own in turns.items()}
    figures = {
        name: {"seconds": round(own, 2), "first loss": round(first_losses[name], 5)} for name, own in seconds.items()
    }
    return figures, {
        "at 1 GiB, twice Optax's speed": seconds[EXPERT] >= 2 * seconds[OURS],
        "at 1 GiB, twice PyTorch's speed (an aim)": seconds[TORCH] >= 2 * seconds[OURS],
        "with a clip at 1.5 GiB, twice Optax's speed": seconds[EXPERT] >= 2 * seconds[CLIPPED],
        "with a clip at 1.5 GiB, 1.7 times PyTorch's speed": seconds[TORCH] >= 1.7 * seconds[CLIPPED],
        "with a clip at 1 GiB, at most 0.75 of Optax's time": seconds[TIGHT] <= 0.75 * seconds[EXPERT],
    }
