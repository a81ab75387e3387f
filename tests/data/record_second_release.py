"""Wrote release_d8cdbe4, with the states that 2a3bd98 lacked. Do not write it again: a release gets its own folder.

With that commit installed: python tests/data/record_second_release.py FOLDER
"""

import functools
import json
import pathlib
import pickle
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
from flax import nnx, serialization

import optaxext as ox

STEPS_BEFORE, STEPS_AFTER = 7, 6
SHAPES = {
    "frozen": ((3,), "float32"),
    "adafactor": ((2, 8, 4), "bfloat16"),
    "came": ((8, 4), "float32"),
    "critic": ((4,), "float32"),
    "normuon": ((4, 8), "float32"),
    "normuon_bias": ((8,), "float32"),
    "sinkgd": ((6, 4), "float32"),
    "sinkgd_bias": ((4,), "float32"),
}


def optimizer():
    small, rate = ox.Axes(min_size=4), ox.schedules.warmup_polynomial(2e-2, 2, 60)
    coded = ox.adafactor(rate, momentum=0.9, dtype_momentum="int8", axes=ox.Axes(stack=0, min_size=4))
    came = functools.partial(ox.came, dtype_momentum="int8", axes=small)
    normuon = ox.normuon(1e-2, weight_decay=0.1, weight_decay_mask=nnx.PathContains("normuon"))
    groups = {
        "frozen": ox.Group(None, "frozen"),
        "adafactor": ox.Group(optax.chain(coded, ox.kahan_summation("int8")), "adafactor"),
        "came": ox.Group(came, "came", learning_rate=rate, clock="token", window_power=0.5),
        "critic": ox.Group(ox.accumulate(optax.sgd(0.1), 2), "critic"),
        "normuon": ox.Group(optax.chain(ox.clip_by_history(warmup_steps=1), normuon), "normuon*"),
        "sinkgd": ox.Group(ox.sinkgd(1e-2)),
    }
    guarded = ox.skip_spikes(ox.partition(groups, clip_norm=5.0), window=16)
    window = ox.Seesaw(rate, base=3, max_batches=3)
    return ox.monitor(ox.average_weights(ox.accumulate(guarded, window, measure=True, average="value"), 0.5))


def numbers(seed):
    # RandomState's stream is frozen, and a Generator's is not.
    rng = np.random.RandomState(seed)
    return {name: jnp.asarray(rng.standard_normal(shape), dtype) for name, (shape, dtype) in SHAPES.items()}


def fresh_run():
    """A restart adds a field, which plain Orbax and Flax must find in the tree that they restore into."""
    params = numbers(0)
    return {"params": params, "opt_state": ox.restart_schedules(optimizer().init(params), "adafactor")}


@jax.jit
def step(run, grads, is_active):
    extra = {"weight": 3, "value": grads["critic"][0], "active": {"sinkgd": is_active}}
    updates, state = optimizer().update(grads, run["opt_state"], run["params"], **extra)
    return {"params": optax.apply_updates(run["params"], updates), "opt_state": state}


def next_steps(run):
    """The parameters, their averages and the metrics after each further step."""
    values = []
    for seed in range(STEPS_AFTER):
        run = step(run, numbers(100 + seed), True)
        averages = ox.averaged_params(run["opt_state"], run["params"])
        named = run["params"] | {f"average/{name}": own for name, own in averages.items()}
        named |= ox.metrics(run["opt_state"])
        values.append({name: np.asarray(value, np.float64).tolist() for name, value in named.items()})
    return values


def main(folder):
    folder, run = pathlib.Path(folder).resolve(), fresh_run()
    # It is stored in mid-window, after a micro-batch that one group has missed.
    for seed in range(STEPS_BEFORE + 1):
        run = step(run, numbers(1 + seed), seed != STEPS_BEFORE)
        run["opt_state"] = ox.restart_schedules(run["opt_state"], "adafactor") if seed == 2 else run["opt_state"]
    with ox.checkpoint.Checkpointer(folder / "checkpointer", save_interval=1) as checkpointer:
        checkpointer.save(STEPS_BEFORE + 1, run)
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(folder / "orbax", run)
    (folder / "flax.msgpack").write_bytes(serialization.to_bytes(run))
    (folder / "run.pickle").write_bytes(pickle.dumps(jax.device_get(run)))
    (folder / "axes.pickle").write_bytes(pickle.dumps(ox.Axes(rows=1, cols=(2, 3), stack=0)))
    (folder / "next_steps.json").write_text(json.dumps(next_steps(run)) + "\n")


if __name__ == "__main__":
    main(sys.argv[1])
