"""Wrote the folder configs of each release: what it made of the files in handwritten_configs, and what they trained to.

With that release installed: python tests/data/record_configs.py FOLDER
"""

import json
import pathlib
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import serialization

import optaxext as ox

HANDWRITTEN = pathlib.Path(__file__).parent / "handwritten_configs"
STEPS_BEFORE, STEPS_AFTER = 5, 3
SHAPES = {"embed": {"embedding": (6, 4)}, "encoder": {"kernel": (4, 4)}, "mlp": {"kernel": (4, 6), "bias": (6,)}}


def numbers(seed):
    # RandomState's stream is frozen, and a Generator's is not.
    rng = np.random.RandomState(seed)
    return jax.tree.map(
        lambda shape: jnp.asarray(rng.standard_normal(shape), "float32"), SHAPES, is_leaf=lambda own: type(own) is tuple
    )


def fresh_run(tx):
    return {"params": numbers(0), "opt_state": tx.init(numbers(0))}


def stepper(tx):
    @jax.jit
    def step(run, grads):
        updates, state = tx.update(grads, run["opt_state"], run["params"])
        return {"params": optax.apply_updates(run["params"], updates), "opt_state": state}

    def trained(run, first, count):
        for seed in range(first, first + count):
            run = step(run, numbers(1 + seed))
        return run

    return trained


def main(folder):
    folder, expected = pathlib.Path(folder), {}
    folder.mkdir()
    for file in sorted(HANDWRITTEN.iterdir()):
        if file.stem.endswith("_later") and not hasattr(ox, "normuon"):
            continue
        config = ox.config.load(file)
        for suffix in ("yaml", "toml", "json"):
            ox.config.dump(config, folder / f"{file.stem}.{suffix}")
        tx = ox.config.build(config)
        trained = stepper(tx)
        run = trained(fresh_run(tx), 0, STEPS_BEFORE)
        (folder / f"{file.stem}.msgpack").write_bytes(serialization.to_bytes(run))
        params = trained(run, STEPS_BEFORE, STEPS_AFTER)["params"]
        expected[file.stem] = jax.tree.map(lambda leaf: leaf.tolist(), params)
    (folder / "trained.json").write_text(json.dumps(expected) + "\n")


if __name__ == "__main__":
    main(sys.argv[1])
