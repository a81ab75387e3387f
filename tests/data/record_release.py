"""Wrote release_2a3bd98, which every release must go on from. Do not write it again: a release gets its own folder.

With that commit installed: python tests/data/record_release.py FOLDER
"""

import json
import pathlib
import pickle
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
from flax import serialization

import optaxext as ox

STEPS_BEFORE, STEPS_AFTER = 7, 6
SHAPES = {
    "frozen": ((3,), "float32"),
    "norm_a": ((4,), "bfloat16"),
    "norm_b": ((4,), "bfloat16"),
    "layers": ((2, 6, 4), "bfloat16"),
    "head": ((4, 6), "float32"),
    "noisy": ((6, 4), "float16"),
    "staged": ((6, 4), "float32"),
    "vision": ((6, 4), "float32"),
}


def optimizer():
    """A stack that holds every released type of state."""
    small = ox.Axes(min_size=4)
    body = ox.adafactor(1e-2, momentum=0.9, weight_decay=0.1, axes={"layers": ox.Axes(stack=0, min_size=4)})
    stages = optax.chain(
        ox.scale_by_factored_moments(axes=small), ox.clip_by_rms(), ox.scale_by_parameter_rms(), optax.scale(-0.01)
    )
    groups = {
        "frozen": ox.Group(None, "frozen"),
        "norms": ox.Group(
            lambda rate: optax.chain(ox.fuse(optax.adamw(rate, weight_decay=0.1)), ox.kahan_summation()),
            "norm_*",
            learning_rate=ox.schedules.warmup_polynomial(0.1, 2, 20),
            plateau=ox.Plateau(patience=0),
        ),
        "noisy": ox.Group(optax.chain(optax.sgd(1e-3, momentum=0.5), ox.stochastic_rounding(3)), "noisy"),
        "staged": ox.Group(ox.accumulate(stages, ox.AngleThreshold(80.0, max_batches=2)), "staged"),
        "vision": ox.Group(ox.accumulate(ox.presets.big_vision(1e-2), ox.NoiseScale(max_batches=2)), "vision"),
        "body": ox.Group(optax.chain(body, ox.scale_by_warmup(10), ox.kahan_summation())),
    }
    guarded = ox.skip_spikes(ox.partition(groups, clip_norm=5.0), window=16)
    return ox.accumulate(guarded, ox.GradientDirection(poll=2, max_batches=2), ignore="frozen")


def numbers(seed):
    # RandomState's stream is frozen, and a Generator's is not.
    rng = np.random.RandomState(seed)
    return {name: jnp.asarray(rng.standard_normal(shape), dtype) for name, (shape, dtype) in SHAPES.items()}


def fresh_run():
    params = numbers(0)
    return {"params": params, "opt_state": optimizer().init(params)}


@jax.jit
def step(run, grads):
    updates, state = optimizer().update(grads, run["opt_state"], run["params"], weight=3)
    return {"params": optax.apply_updates(run["params"], updates), "opt_state": state}


def next_steps(run):
    """The parameters and the metrics after each further step."""
    values = []
    for seed in range(STEPS_AFTER):
        run = step(run, numbers(100 + seed))
        named = run["params"] | ox.metrics(run["opt_state"])
        values.append({name: np.asarray(value, np.float64).tolist() for name, value in named.items()})
    return values


def main(folder):
    folder, run = pathlib.Path(folder).resolve(), fresh_run()
    for seed in range(STEPS_BEFORE):
        run = step(run, numbers(1 + seed))
        run["opt_state"] = ox.end_epoch(run["opt_state"], loss=1.0) if seed in (2, 4) else run["opt_state"]
    with ox.checkpoint.Checkpointer(folder / "checkpointer", save_interval=1) as checkpointer:
        checkpointer.save(STEPS_BEFORE, run)
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(folder / "orbax", run)
    (folder / "flax.msgpack").write_bytes(serialization.to_bytes(run))
    (folder / "run.pickle").write_bytes(pickle.dumps(jax.device_get(run)))
    (folder / "next_steps.json").write_text(json.dumps(next_steps(run)) + "\n")


if __name__ == "__main__":
    main(sys.argv[1])
