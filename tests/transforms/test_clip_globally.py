import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import optaxext as ox
from tests.helpers import assert_close, assert_equal, gradients_like, random_tree, train

PARAMS = random_tree({"a": (8, 4), "b": (4,)})
GRADIENTS = gradients_like(PARAMS, 3)


@pytest.mark.lenient
@pytest.mark.parametrize("tx", [optax.sgd(0.1, 0.9), ox.adafactor(0.1, axes=ox.Axes(min_size=4))])
@pytest.mark.parametrize("max_norm", [0.01, 1e3])
def test_it_trains_as_optaxs_clip_does(tx, max_norm):
    expected = train(optax.chain(optax.clip_by_global_norm(max_norm), tx), PARAMS, GRADIENTS)[0]
    assert_close(train(ox.clip_globally(tx, max_norm), PARAMS, GRADIENTS)[0], expected)


@jax.jit
def clipped(grads, max_norm):
    tx = ox.clip_globally(optax.identity(), max_norm)
    return tx.update(grads, tx.init(grads))[0]


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.integers(-10, 30), st.integers(-5, 5))
def test_the_formula_holds_where_squares_overflow(size, limit):
    grads = np.array([3.0, -4.0]) * 10.0**size
    expected = grads * min(1, 10.0**limit / np.linalg.norm(grads))
    np.testing.assert_allclose(clipped(jnp.float32(grads), jnp.float32(10.0**limit)), expected, rtol=1e-5)


def test_frozen_and_inactive_groups_do_not_count():
    groups = {"frozen": ox.Group(None, "a"), "idle": ox.Group(optax.sgd(1.0), "b"), "rest": ox.Group(optax.sgd(1.0))}
    tx, grads = ox.clip_globally(ox.partition(groups), 1.0), {"a": jnp.nan, "b": 100.0, "c": 2.0}
    params = dict.fromkeys(grads, jnp.zeros(()))
    assert_close(tx.update(grads, tx.init(params), params, active={"idle": False})[0], {"a": 0, "b": 0, "c": -1})


@pytest.mark.lenient
def test_without_a_limit_it_only_keeps_the_moments_in_float32():
    params, tx = {"w": jnp.ones(2, jnp.float16)}, ox.clip_globally(optax.scale_by_adam(), None)
    _, state = tx.update({"w": jnp.full(2, 1000, jnp.float16)}, tx.init(params), params)
    assert state.inner.nu["w"].dtype == jnp.float32
    np.testing.assert_allclose(state.inner.nu["w"], 1000, rtol=1e-4)


def test_a_monitor_counts_the_clipped_steps():
    gradients = [jax.tree.map(lambda grad, size=size: grad * size, GRADIENTS[0]) for size in (1e3, 1e-3, 1e3)]
    _, state = train(ox.monitor(ox.clip_globally(optax.sgd(0.1), 1.0)), PARAMS, gradients)
    assert ox.metrics(state)["clip/count"] == 2


def test_it_takes_the_place_of_a_partition_that_only_clipped():
    _, old = train(ox.partition({"all": ox.Group(ox.adafactor(0.1))}, clip_norm=1.0), PARAMS, GRADIENTS)
    with pytest.warns(UserWarning, match="no use for some state.*GroupState.count"):
        new = ox.checkpoint.upgrade(old, ox.clip_globally(ox.adafactor(0.1), 1.0).init(PARAMS))
    assert_equal(new.inner, old.groups["all"].inner)


@pytest.mark.parametrize("max_norm", [0, -1.0, float("nan"), "1"])
def test_a_bad_limit_is_refused(max_norm):
    with pytest.raises(ValueError, match="max_norm"):
        ox.clip_globally(optax.sgd(0.1), max_norm)
