"""Code of a user's between our wrappers and our optimizers sees plain states, and cuts off nothing that they need."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optaxext as ox
from tests.helpers import assert_close, assert_equal, gradients_like, random_tree, train
from tests.transforms.test_accumulate import feed

pytestmark = pytest.mark.lenient


class ResetState(NamedTuple):
    calls: jax.Array
    inner: Any


def resetting(inner, box=ResetState):
    """Starts `inner` afresh at its third call. Like most such wrappers, it drops extra arguments."""

    def update(grads, state, params):
        calls, old = state
        old = jax.tree.map(lambda fresh, own: jnp.where(calls == 2, fresh, own), inner.init(params), old)
        updates, new = inner.update(grads, old, params)
        return updates, box(calls + 1, new)

    return optax.GradientTransformation(lambda params: box(jnp.int32(0), inner.init(params)), update)


def jitted(inner):
    return optax.GradientTransformation(jax.jit(inner.init), jax.jit(inner.update))


def checking(inner):
    def update(grads, state, params):
        assert jax.tree.structure(state) == jax.tree.structure(inner.init(params))
        return inner.update(grads, state, params)

    return optax.GradientTransformation(inner.init, update)


OUTERS = {
    "clip": lambda tx: ox.clip_globally(tx, 1e6),
    "group": lambda tx: ox.partition({"all": ox.Group(tx)}, clip_norm=1e6),
    "guard": ox.skip_spikes,
    "window": lambda tx: ox.accumulate(tx, 1),
}


@pytest.mark.parametrize(
    ("outer", "dtype", "box"),
    [
        ("clip", "float32", ResetState),
        ("group", "bfloat16", lambda *fields: fields),
        ("guard", "bfloat16", ResetState),
        ("window", "float16", lambda *fields: list(fields)),
    ],
)
def test_a_wrapper_may_map_over_a_fresh_state_and_its_own(outer, dtype, box):
    params, inner = (
        random_tree({"w": (8, 4)}, dtype=dtype),
        optax.chain(ox.adafactor(1e-3, rounding=None), ox.kahan_summation()),
    )
    gradients = gradients_like(params, 4)
    expected = train(inner, train(inner, params, gradients[:2])[0], gradients[2:])[0]
    assert_close(train(OUTERS[outer](resetting(inner, box)), params, gradients)[0], expected)


@pytest.mark.parametrize("outer", OUTERS)
@pytest.mark.parametrize(
    "inner",
    [
        ox.normuon(0.1, matrices="**"),
        ox.skip_spikes(optax.chain(ox.came(0.1), ox.kahan_summation("int8"))),
        ox.accumulate(ox.partition({"all": ox.Group(optax.sgd, learning_rate=0.1, clock="token")}), 2),
    ],
)
def test_a_state_in_update_has_the_structure_that_init_gives(outer, inner):
    params, tx = {"w": jnp.ones((8, 4), jnp.bfloat16)}, OUTERS[outer](checking(inner))
    with jax.checking_leaks():
        jax.eval_shape(lambda params: tx.update(params, tx.init(params), params), params)


@pytest.mark.parametrize("jit", [False, True])
def test_a_jit_in_between_never_reuses_an_earlier_windows_weight(jit):
    tx = ox.accumulate(jitted(ox.accumulate(optax.sgd(1.0), 2)), 1)
    assert feed(tx, [1, 0], jit=jit, weight=[3, 1])[0] == pytest.approx([0, -0.75])
    assert feed(tx, [1, 0], jit=jit, weight=[1, 4])[0] == pytest.approx([0, -0.2])


def test_a_multiplier_passes_a_jit_to_act_before_the_rounding():
    tx = ox.partition({"a": ox.Group(jitted(optax.chain(optax.sgd(2.0**-6), ox.kahan_summation())))})
    params = jnp.ones(1, jnp.bfloat16)
    for scale in (2.0**-4, 2.0**-5, 2.0**-5):
        updates, state = tx.update(params, ox.set_rate_scale(tx.init(params), {"a": scale}), params)
        assert_equal((updates, state.groups["a"].inner[1]), ([0.0], [-(2.0**-6) * scale]))


def test_a_jit_in_between_hides_no_group_from_a_second_wrapper():
    params = {"a": jnp.ones(2), "b": jnp.ones(2)}
    inner = jitted(ox.partition({"frozen": ox.Group(None, "a"), "rest": ox.Group(optax.sgd(1.0))}))
    for _ in range(2):
        assert ox.monitor(inner).init(params).members == {"rest": {"b": None}}


def test_an_error_inside_a_wrapper_leaves_no_dtype_behind():
    def failing(grads, state, params):
        raise KeyError

    half, link = jnp.ones(64, jnp.bfloat16), ox.stochastic_rounding()
    tx = ox.skip_spikes(optax.GradientTransformation(link.init, failing))
    with pytest.raises(KeyError):
        tx.update(half, tx.init(half), half)
    small = jnp.full(64, 1e-4)
    np.testing.assert_array_equal(link.update(small, link.init(small), jnp.ones(64))[0], small)
