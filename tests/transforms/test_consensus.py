"""Accumulation across devices, each with gradients of its own."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType, PartitionSpec

import optaxext as ox
from tests.helpers import assert_close, random_tree

DEVICES, BATCHES = 4, 6
SHAPE = (9, 7)


def inner():
    return ox.adafactor(0.1, axes=ox.Axes(min_size=2), momentum=0.5)


def on_devices(launcher, tx, params, grads, weights):
    """Each device's final parameters and its metrics. `grads` and `weights` lead with device, then micro-batch."""

    def run(grads, weights):
        def step(carry, batch):
            updates, state = tx.update(batch[0], carry[1], carry[0], weight=batch[1])
            return (optax.apply_updates(carry[0], updates), state), ox.metrics(state)

        (result, _), metrics = jax.lax.scan(step, (params, tx.init(params)), (grads, weights))
        return result, metrics

    if launcher in ("pmap", "vmap"):
        return getattr(jax, launcher)(run, axis_name="data")(grads, weights)
    mesh = jax.make_mesh((DEVICES,), ("data",), (AxisType.Auto,), devices=jax.devices()[:DEVICES])

    def shard(*arguments):
        return jax.tree.map(lambda leaf: leaf[None], run(*jax.tree.map(lambda leaf: leaf[0], arguments)))

    each = PartitionSpec("data")
    mapped = jax.shard_map(shard, mesh=mesh, in_specs=each, out_specs=each, check_vma=launcher == "shard_map")
    return jax.jit(mapped)(grads, weights)


def assert_identical_replicas(tree):
    for leaf in map(np.asarray, jax.tree.leaves(tree)):
        assert (leaf == leaf[0]).all()


@pytest.mark.parametrize("launcher", ["pmap", "vmap", "shard_map", "unchecked shard_map"])
def test_replicas_stay_identical_and_equal_the_large_batch(launcher):
    rng = np.random.default_rng(0)
    params, grads = random_tree({"w": SHAPE}), rng.standard_normal((DEVICES, BATCHES, *SHAPE)).astype(np.float32)
    weights = rng.integers(1, 9, (DEVICES, BATCHES)).astype(np.float32)
    grads[2, 1, 0, 0] = np.nan  # drops micro-batch 1 everywhere
    weights[0, 3:], grads[0, 3:] = 0, np.nan  # device 0 has run out of data
    result, metrics = on_devices(launcher, ox.accumulate(inner(), 2, axis_name="data"), params, {"w": grads}, weights)

    state = inner().init(params)
    for window in ([0, 2], [3, 4]):
        total = np.einsum("db,dbij->ij", weights[:, window], np.nan_to_num(grads[:, window]))
        updates, state = inner().update({"w": jnp.asarray(total / weights[:, window].sum())}, state, params)
        params = optax.apply_updates(params, updates)
    assert_identical_replicas((result, metrics))
    assert_close(np.asarray(result["w"])[0], params["w"], atol=1e-6)
    assert np.asarray(metrics["accumulate/stepped"])[0].tolist() == [0, 0, 1, 0, 1, 0]
    assert np.asarray(metrics["accumulate/skipped"])[0, -1] == 1


@pytest.mark.parametrize("launcher", ["pmap", "shard_map"])
@pytest.mark.parametrize(
    ("rule", "stepped"),
    [
        (ox.AngleThreshold(1.0, max_batches=4), [0, 0, 0, 1, 0, 0]),
        (ox.GradientDirection(poll=1, stop="falling", max_batches=4), [0, 0, 0, 1, 0, 0]),
        (ox.NoiseScale(1.0, max_batches=4), [0, 1, 0, 0, 0, 1]),
    ],
)
def test_the_window_stays_open_while_one_device_wants_more(launcher, rule, stepped):
    grads = np.ones((DEVICES, BATCHES, *SHAPE), np.float32)
    grads[3] = np.random.default_rng(0).standard_normal((BATCHES, *SHAPE))
    tx = ox.accumulate(optax.sgd(0.1), rule, axis_name="data")
    params = random_tree({"v": SHAPE, "w": SHAPE})
    result, metrics = on_devices(
        launcher, tx, params, {"v": grads, "w": grads}, np.ones((DEVICES, BATCHES), np.float32)
    )
    assert_identical_replicas((result, metrics))
    assert np.asarray(metrics["accumulate/stepped"])[0].tolist() == stepped


def test_gradients_cross_the_network_only_in_the_closing_branch():
    tx = ox.accumulate(inner(), ox.AngleThreshold(), axis_name="data")
    params = random_tree({"w": (DEVICES, *SHAPE)})
    text = jax.pmap(tx.update, "data").lower(params, jax.pmap(tx.init)(params), params).compile().as_text()
    others, entry = text.split("\nENTRY ")
    sends_gradient = re.compile(r"= \S*9,7\].* all-reduce(-start)?\(")
    assert len(sends_gradient.findall(others)) == 1
    assert "all-reduce" in entry
    assert not sends_gradient.search(entry)
