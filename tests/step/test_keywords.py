"""A keyword reaches whoever names it."""

import functools

import jax
import jax.numpy as jnp
import optax
import pytest

import optaxext as ox

X, MASK, SGD = jnp.array([1.0, 10000.0]), jnp.array([1.0, 0.0]), optax.sgd(1.0)


def named(w, x, mask=None):
    return jnp.sum(w * (x if mask is None else x * mask))


def keyword_only(w, x, *, mask):
    return named(w, x, mask)


def forwarding(w, x, **kwargs):
    return named(w, x, **kwargs)


def run(loss, tx=SGD, options=None, **keywords):
    """The weights after one step from 1, and the loss."""
    w, _, value = ox.train_step(loss, tx, **options or {})(jnp.ones(2), tx.init(jnp.ones(2)), X, **keywords)
    return w.tolist(), float(value)


def scaled_by(name):
    def update(updates, state, params=None, **extra):
        return jax.tree.map(lambda update: -extra[name] * update, updates), state

    return optax.chain(optax.identity(), optax.GradientTransformationExtraArgs(lambda params: (), update))


@pytest.mark.parametrize("loss", [named, keyword_only, forwarding, functools.partial(named, mask=None)])
def test_a_keyword_reaches_the_loss(loss):
    assert run(loss, mask=MASK) == ([0, 1], 1)


def test_a_keyword_reaches_the_loss_in_the_plain_step():
    assert run(named, options={"in_backward": False}, mask=MASK) == ([0, 1], 1)


def test_a_keyword_reaches_the_loss_under_a_plan_that_changes_the_step():
    def loss(w, x, mask=1.0):
        return jnp.sum(jnp.sin(x[:, None] @ w[None]) * mask)

    w, x, mask = jnp.zeros(512), jnp.ones(512), jnp.arange(512.0) % 2
    step = ox.train_step(loss, SGD, memory_limit="512KiB")
    assert ox.describe_step(step, w, SGD.init(w), x, mask=mask).measures
    assert (step(w, SGD.init(w), x, mask=mask)[0] == -512 * mask).all()


@pytest.mark.parametrize("tx", [SGD, ox.adafactor(0.1), ox.accumulate(SGD, 2)], ids=["sgd", "adafactor", "accumulate"])
def test_a_keyword_for_nobody_is_an_error_that_loses_nothing(tx):
    w, step = jnp.ones(2), ox.train_step(named, tx)
    state = tx.init(w)
    for _ in range(2):  # as the first call, and after a good one
        with pytest.raises(TypeError, match=r"got masks=.*Did you mean mask="):
            step(w, state, X, masks=MASK)
        w, state, _ = step(w, state, X, mask=MASK)


def test_a_keyword_reaches_the_optimizer_or_both():
    assert run(forwarding, scaled_by("rate"), mask=MASK, rate=0.5) == ([0.5, 1], 1)
    assert run(named, scaled_by("mask"), mask=2 * MASK) == ([-3, 1], 2)
    assert run(lambda w, rate: named(w, rate, MASK), scaled_by("rate"), rate=0.5) == ([0.5, 1], 1)


def test_loss_argnames_keeps_a_keyword_from_the_optimizer():
    def loss(w, x, flush):
        return named(w, x, MASK) * flush

    tx = ox.accumulate(SGD, 2)
    assert run(loss, tx, flush=1) == ([0, 1], 1)
    assert run(loss, tx, {"loss_argnames": "flush"}, flush=1) == ([1, 1], 1)


def test_an_optimizer_need_not_accept_the_keywords_of_the_loss():
    def update(updates, state, params=None, *, rate):
        return -rate * updates, state

    def loss(w, x, weights):
        return named(w, x, weights)

    strict = optax.GradientTransformationExtraArgs(lambda params: (), update)
    assert run(loss, strict, weights=MASK, rate=0.5) == ([0.5, 1], 1)
    assert run(loss, ox.accumulate(SGD, 2), weights=MASK, weight=3.0, flush=True) == ([0, 1], 1)


def test_a_static_argument_that_the_loss_does_not_have_is_refused():
    with pytest.raises(ValueError, match="static_argnums has 9, but loss_fn takes 2"):
        run(named, options={"static_argnums": 9})
    assert run(named, options={"static_argnums": 2})[1] == 10001  # it has a default
