"""Wrote checkpoint_v1, which every release must open. Do not write it again: a new format gets a folder of its own.

From the repository's root: python -m tests.data.record_checkpoint FOLDER
"""

import sys
import zlib

import jax
import jax.numpy as jnp
import numpy as np
import optax

import optaxext as ox
from optaxext._protocol.descriptions import repack as fuse_like
from optaxext._protocol.descriptions import unpack as unfuse


def fresh_run():
    """A state of every kind."""
    params = {name: jnp.zeros(2) for name in ("a", "b", "frozen")} | {"w": {"kernel": jnp.zeros((2, 3), jnp.bfloat16)}}
    adafactor = ox.adafactor(momentum=0.9, dtype_momentum="bfloat16", axes=ox.Axes(min_size=2))
    groups = {
        "frozen": ox.Group(None, "frozen"),
        "vectors": ox.Group(
            lambda rate: ox.fuse(optax.adam(rate)), ["a", "b"], learning_rate=0.1, plateau=ox.Plateau()
        ),
        "body": ox.Group(optax.chain(adafactor, ox.scale_by_warmup(10), ox.kahan_summation())),
    }
    tx = ox.accumulate(ox.skip_spikes(ox.partition(groups), window=4), ox.GradientDirection(poll=2), ignore="frozen")
    small = optax.chain(ox.scale_by_factored_moments(), ox.stochastic_rounding())
    rules = {"angle": ox.AngleThreshold(), "noise": ox.NoiseScale()}
    others = {name: ox.accumulate(small, rule).init({"a": params["a"]}) for name, rule in rules.items()}
    return {"params": params, "opt_state": tx.init(params), **others}


def trained_run():
    """Each leaf holds numbers that follow from its place in the tree."""

    def numbered(path, leaf):
        first = 1 + zlib.crc32(jax.tree_util.keystr(path).encode()) % 100
        return np.arange(first, first + leaf.size).reshape(leaf.shape).astype(leaf.dtype)

    like = fresh_run()
    # The places are those of the time, when neither wrapper around the partition had an extension.
    extension = like["opt_state"].inner
    guard = extension.inner
    plain = like | {"opt_state": like["opt_state"]._replace(inner=guard._replace(inner=guard.inner.inner))}
    run = fuse_like(plain, jax.tree_util.tree_map_with_path(numbered, unfuse(plain)))
    state = run["opt_state"]
    guard = state.inner._replace(inner=guard.inner._replace(inner=state.inner.inner))
    return jax.device_put(run | {"opt_state": state._replace(inner=extension._replace(inner=guard))})


def odd_leaves():
    return {"key": jax.random.key(3), "empty": np.zeros((0, 2)), "z": np.array([1j]), "python": [7, 0.1, "é", True]}


def main(folder):
    with ox.checkpoint.Checkpointer(folder, save_interval=1) as checkpointer:
        checkpointer.save(1, trained_run())
    with ox.checkpoint.Checkpointer(folder, save_interval=1, incremental=True, compress=False) as checkpointer:
        checkpointer.save(2, odd_leaves())
        checkpointer.save(3, odd_leaves() | {"z": np.array([2j])})


if __name__ == "__main__":
    main(sys.argv[1])
