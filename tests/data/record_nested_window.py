"""Wrote nested_windows: the state of one accumulator inside another, stored with both of their windows open.

The first 0.1.0 gave each outer window a weight of 1, and 0.2.0 went on from such a state in a unit that it stored.
With the first 0.1.0 installed: python tests/data/record_nested_window.py FOLDER begin
Then with 0.2.0 installed: python tests/data/record_nested_window.py FOLDER continue
"""

import pathlib
import sys

import jax.numpy as jnp
import optax
from flax import serialization

import optaxext as ox

PARAMS = {"w": jnp.zeros(())}
TX = ox.accumulate(ox.accumulate(optax.sgd(1.0), 3), 2)
GRADIENTS = [1.0, 3.0, 5.0, 11.0, 13.0, 21.0]
WEIGHTS = [100, 100, 100, 100, 300, 500]
STORED_AFTER = {"begin": 3, "continue": 5}


def trained(state, start, stop):
    for grad, weight in zip(GRADIENTS[start:stop], WEIGHTS[start:stop], strict=True):
        updates, state = TX.update({"w": jnp.float32(grad)}, state, PARAMS, weight=weight)
    return updates, state


def main(folder, stage):
    folder, state, start = pathlib.Path(folder), TX.init(PARAMS), 0
    if stage == "continue":
        state, start = serialization.from_bytes(state, (folder / "begin.msgpack").read_bytes()), STORED_AFTER["begin"]
    (folder / f"{stage}.msgpack").write_bytes(serialization.to_bytes(trained(state, start, STORED_AFTER[stage])[1]))


if __name__ == "__main__":
    main(*sys.argv[1:])
