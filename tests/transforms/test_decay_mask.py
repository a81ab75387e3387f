import functools
import re

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from flax.core import freeze

import optaxext as ox

PARAMS = {"dense": {"bias": jnp.ones(3), "kernel": jnp.ones((2, 3))}}


def decayed(params, mask):
    """Whether each leaf moves under a zero gradient."""
    tx = ox.adafactor(0.1, weight_decay=0.5, weight_decay_mask=mask)
    updates, _ = tx.update(jax.tree.map(jnp.zeros_like, params), tx.init(params), params)
    return {leaf.ndim: bool(leaf.any()) for leaf in jax.tree.leaves(updates)}


@pytest.mark.parametrize("container", [dict, freeze, lambda tree: nnx.State(jax.tree.map(nnx.Param, tree))])
@pytest.mark.parametrize(
    "mask",
    [
        "**/kernel",
        ["dense/k*"],
        re.compile("kernel$"),
        lambda path, leaf: leaf.ndim > 1,
        {"dense": {"bias": False, "kernel": True}},
        lambda params: jax.tree.map(lambda leaf: leaf.ndim > 1, params),
    ],
)
def test_every_form_of_mask_spares_the_bias_in_every_container(container, mask):
    assert decayed(container(PARAMS), mask) == {1: False, 2: True}


def test_an_equinox_module_of_booleans_is_a_tree_although_it_is_callable():
    model = eqx.nn.Linear(2, 3, key=jax.random.key(0))
    assert decayed(model, jax.tree.map(lambda leaf: leaf.ndim > 1, model)) == {1: False, 2: True}


def test_one_flag_covers_a_subtree():
    assert decayed(PARAMS, {"dense": False}) == {1: False, 2: False}


@pytest.mark.parametrize(
    ("mask", "message"),
    [("kernel", "Nearest paths: dense/kernel"), ({"dense": {"kernel": True}}, 'says nothing about "dense/bias"')],
)
def test_a_mask_that_does_not_fit_is_refused(mask, message):
    with pytest.raises(ValueError, match=message):
        decayed(PARAMS, mask)


FLAGS = [True, False, True]


@pytest.mark.parametrize("optimizer", [ox.adafactor, functools.partial(ox.sinkgd, matrices="**")])
@pytest.mark.parametrize(
    ("mask", "stack"),
    [
        ({"experts": np.array(FLAGS)}, 0),
        ({"experts": np.array(FLAGS)}, 2),
        ({"experts": FLAGS}, ()),
        ({"experts": np.array(FLAGS).reshape(3, 1, 1)}, 0),
        (lambda params: {"experts": jnp.arange(3) != 1}, 0),
    ],
)
def test_each_expert_of_a_stack_may_have_a_flag(optimizer, mask, stack):
    tx = optimizer(0.1, weight_decay=0.5, weight_decay_mask=mask, axes=ox.Axes(stack=stack))
    params = {"experts": jnp.ones((3, 3, 3))}
    updates, _ = jax.jit(tx.update)({"experts": jnp.zeros((3, 3, 3))}, tx.init(params), params)
    by_expert = np.moveaxis(updates["experts"], stack or 0, -1)
    np.testing.assert_allclose(by_expert, np.broadcast_to([-0.05, 0, -0.05], (3, 3, 3)), rtol=1e-6)


def test_flags_that_do_not_fit_their_leaf_are_refused():
    with pytest.raises(ValueError, match=r'flags of shape \(3,\) for "dense/kernel" of shape \(2, 3\)'):
        decayed(PARAMS, {"dense": {"bias": True, "kernel": np.array(FLAGS)}})
