"""Wrote release_321ffe8, of version 0.2.0. Do not write it again: a release gets its own folder.

It holds one small run for each state or layout that this release added, and for each default that 0.3.0 changed.
With that commit installed: python tests/data/record_third_release.py FOLDER
"""

import json
import pathlib
import pickle
import sys
import zlib

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
from flax import nnx, serialization

import optaxext as ox

STEPS_BEFORE, STEPS_AFTER = 7, 3
PAIR = {"a": (3,), "b": (2, 2)}
# Their names misled the release about the first three.
NAMED = {
    "tok/weight": (6, 4),
    "multi_head/query/kernel": (4, 8),
    "layers/norm/weight": (3, 4),
    "embed/embedding": (6, 4),
    "mlp/kernel": (4, 8),
    "mlp/bias": (8,),
    "head/kernel": (8, 2),
}
NARROW = {"kernel": (32, 4), "bias": (4,)}
STACKED = {"layers": (2, 4, 6), "bias": (6,)}
SMALL = ox.Axes(min_size=4)
FUSED = {"layers": ox.Axes(rows=1, cols=2, stack=0, parts=(4, 2))}


def groups():
    return ox.partition({"a": ox.Group(optax.sgd(0.1, momentum=0.5), "a"), "b": ox.Group(optax.adam(0.1))})


def with_frozen():
    parts = {"frozen": ox.Group(None, "c"), "a": ox.Group(ox.accumulate(optax.sgd(0.1), 2), "a")}
    return ox.partition(parts | {"b": ox.Group(optax.adam(0.1))})


# The shapes of each run, and its optimizer as that release took it. A name says what is special about the run.
RUNS = {
    "average": (PAIR, lambda: ox.average_weights(optax.sgd(0.1), 0.9)),
    "average_of_groups": (PAIR, lambda: ox.average_weights(groups(), lambda step: 0.9 - 0.4 / (1 + step))),
    "average_debiased": (PAIR, lambda: ox.average_weights(optax.sgd(0.1), 0.9, debias=True)),
    "normuon_by_name": (NAMED, lambda: ox.normuon(1e-2)),
    "normuon_by_name_int8": (NAMED, lambda: ox.normuon(1e-2, dtype_momentum="int8", axes=SMALL)),
    "normuon_in_parts": (STACKED, lambda: ox.normuon(1e-2, matrices="layers", axes=FUSED)),
    "sinkgd_by_name": (NAMED, lambda: ox.sinkgd(1e-2)),
    "came_narrow": (NARROW, lambda: ox.came(1e-3)),
    "came_narrow_int8": (NARROW, lambda: ox.came(1e-3, dtype_momentum="int8")),
    "adafactor_in_parts": (STACKED, lambda: ox.adafactor(1e-2, momentum=0.9, axes=FUSED)),
    "bfloat16": (NARROW, lambda: ox.adafactor(1e-2)),
    "bfloat16_stochastic": (NARROW, lambda: optax.chain(ox.adafactor(1e-2), ox.stochastic_rounding(3))),
    "bfloat16_kahan": (NARROW, lambda: optax.chain(ox.adafactor(1e-2), ox.kahan_summation())),
    "clip_warming_up": (PAIR, lambda: optax.chain(ox.clip_by_history(), optax.sgd(0.1))),
    "clip_warm": (STACKED, lambda: optax.chain(ox.clip_by_history(warmup_steps=2, axes=FUSED), optax.sgd(0.1))),
    "accumulate_groups": (PAIR, lambda: ox.accumulate(groups(), 4)),
    "accumulate_frozen_groups": (PAIR | {"c": (2,)}, lambda: ox.accumulate(with_frozen(), 4)),
    "monitor_layers": (STACKED, lambda: ox.monitor(optax.sgd(0.1), per_layer={"layers": ox.Axes(stack=0)})),
}


def numbers(name, seed):
    # RandomState's stream is frozen, and a Generator's is not.
    rng = np.random.RandomState(zlib.crc32(name.encode()) // 2 + seed)
    dtype = "bfloat16" if name.startswith("bfloat16") else "float32"
    return {path: jnp.asarray(rng.standard_normal(shape), dtype) for path, shape in RUNS[name][0].items()}


def fresh_run(name, tx):
    params = numbers(name, 0)
    return {"params": params, "opt_state": tx.init(params)}


def trained(name, tx, run, seeds):
    """Group "a" misses the sixth micro-batch, which is in the window that is open when the run is stored."""

    @jax.jit
    def step(run, grads, is_active):
        extra = {"active": {"a": is_active}} if name.endswith("groups") else {}
        updates, state = tx.update(grads, run["opt_state"], run["params"], **extra)
        return {"params": optax.apply_updates(run["params"], updates), "opt_state": state}

    for seed in seeds:
        run = step(run, numbers(name, seed), seed != 6)
    return run


def next_steps(name, tx, run):
    """The parameters, any averages and the metrics after the further steps."""
    run = trained(name, tx, run, range(100, 100 + STEPS_AFTER))
    named = run["params"] | ox.metrics(run["opt_state"])
    if name.startswith("average"):
        named |= {f"average/{path}": own for path, own in ox.averaged_params(run["opt_state"], run["params"]).items()}
    return {path: np.asarray(value, np.float64).tolist() for path, value in named.items()}


def nnx_objects():
    model = nnx.Linear(4, 2, rngs=nnx.Rngs(0))
    model.kernel[...] = jnp.linspace(-1, 1, 8).reshape(4, 2)
    return model, nnx.Optimizer(model, ox.adafactor(ox.schedules.warmup(1e-1, 10)), wrt=nnx.Param)


def nnx_step(model, optimizer):
    optimizer.update(model, nnx.grad(lambda model: jnp.sum((model(jnp.eye(4)) - 1) ** 2))(model))


def record_nnx(folder):
    """As the manual said: the model's state and `optimizer.opt_state`, but not `optimizer.step`."""
    model, optimizer = nnx_objects()
    for _ in range(3):
        nnx_step(model, optimizer)
    with ox.checkpoint.Checkpointer(folder / "nnx", save_interval=1) as checkpointer:
        checkpointer.save(3, {"params": nnx.state(model), "opt_state": optimizer.opt_state})
    nnx_step(model, optimizer)
    return {"kernel": model.kernel[...].tolist(), "bias": model.bias[...].tolist()}


def main(folder):
    folder, runs, expected = pathlib.Path(folder).resolve(), {}, {}
    for name, (_, build) in RUNS.items():
        tx = build()
        runs[name] = trained(name, tx, fresh_run(name, tx), range(1, 1 + STEPS_BEFORE))
        expected[name] = next_steps(name, tx, runs[name])
    with ox.checkpoint.Checkpointer(folder / "checkpointer", save_interval=1) as checkpointer:
        checkpointer.save(STEPS_BEFORE, runs)
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(folder / "orbax", jax.device_get(runs))
    (folder / "flax.msgpack").write_bytes(serialization.to_bytes(runs))
    (folder / "run.pickle").write_bytes(pickle.dumps(jax.device_get(runs)))
    (folder / "next_steps.json").write_text(json.dumps(expected | {"nnx": record_nnx(folder)}) + "\n")


if __name__ == "__main__":
    main(sys.argv[1])
