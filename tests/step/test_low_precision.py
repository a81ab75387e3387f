"""Half-precision weights learn under any optimizer, and Flax's FP8 scales are not trained."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax.training.train_state import TrainState
from hypothesis import given
from hypothesis import strategies as st

import optaxext as ox
from tests.helpers import assert_close, assert_equal
from tests.step.tools import plain_step, scan, slow_but

STEPS = 100


def total(params):
    """Every gradient is 1."""
    return scan(0.0, params, lambda x, own: x + jnp.sum(own.astype(jnp.float32)))


def trained(tx, dtype=jnp.bfloat16, make_step=ox.train_step, loss=total):
    w = jnp.ones((2, 32, 32), dtype)
    step, state = make_step(loss, tx), tx.init(w)
    for _ in range(STEPS):
        w, state, _ = step(w, state)
    assert w.dtype == dtype
    return np.asarray(w, np.float64)


def adafactor(**options):
    return ox.adafactor(1e-3, multiply_by_parameter_scale=False, axes=ox.Axes(stack=0), **options)


# Each steps by 1e-3, which is a quarter of the gap under 1 in bfloat16.
OPTIMIZERS = {
    "sgd": lambda: optax.sgd(1e-3),
    "lion": lambda: optax.lion(1e-3, weight_decay=0),
    "scaled afterwards": lambda: optax.chain(adafactor(), optax.scale(0.25), optax.scale(4.0)),
    "adamw": lambda: optax.adamw(1e-3, b2=0.9, weight_decay=0),
    "accumulate": lambda: ox.accumulate(optax.sgd(2e-3), 2),
    "rounding=None": lambda: adafactor(rounding=None),
    "counters that stand still": lambda: optax.apply_if_finite(optax.sgd(1e-3), 3),
}


@pytest.mark.parametrize("name", slow_but(OPTIMIZERS, "sgd", "lion"))
def test_bfloat16_weights_get_their_updates_on_average(name):
    w = trained(OPTIMIZERS[name]())
    assert w.mean() == pytest.approx(1 - STEPS * 1e-3, abs=3e-3)
    # As many independent coin tosses give 0.017. Noise that repeated would give 0.17.
    assert 0.01 < w.std() < 0.03


def test_an_optimizer_with_no_count_rounds_afresh_although_the_loss_is_coarse():
    w = trained(optax.sgd(1e-3), loss=lambda w: total(w).astype(jnp.bfloat16))
    assert w.mean() == pytest.approx(0.9, abs=0.01)
    assert w.std() < 0.06


def test_float16_weights_learn_too():
    assert trained(optax.sgd(1e-4), jnp.float16).mean() == pytest.approx(0.99, abs=3e-4)


SCALED_SGD = optax.inject_hyperparams(optax.sgd, hyperparam_dtype=jnp.float32)(1.0)
SCALED_STEP = ox.train_step(lambda w, slope: slope * jnp.sum(w.astype(jnp.float32)), SCALED_SGD)


@given(st.sampled_from([-300.0, -0.75, 0.0117, 1.0, 5.0]), st.floats(-1, 1))
def test_one_step_is_unbiased(start, share):
    w = jnp.full(16384, start, jnp.bfloat16)
    start = float(w[0])
    gap = abs(start) * 2.0**-7
    slope = float(jnp.bfloat16(share * gap))
    new = np.asarray(SCALED_STEP(w, SCALED_SGD.init(w), np.float32(slope))[0], np.float64)
    assert new.mean() == pytest.approx(start - slope, abs=0.02 * gap)
    assert np.ptp(new) <= gap


def test_a_chain_rounds_only_once():
    """Kahan's summation leaves no noise, so any would come from another rounding."""
    w = trained(optax.chain(adafactor(), ox.kahan_summation()))
    assert np.ptp(w) == 0
    assert w.mean() == pytest.approx(0.9, abs=2.0**-8)


@pytest.mark.parametrize(
    "tx", [adafactor(), pytest.param(optax.chain(optax.sgd(1e-3), ox.stochastic_rounding(3)), marks=pytest.mark.slow)]
)
def test_what_rounds_by_itself_gives_the_plain_loops_bits(tx):
    weights = trained(tx)
    assert_equal(weights, trained(tx, make_step=plain_step))
    assert (weights != 1).any()


def test_second_moments_in_float16_are_refused_and_the_remedy_learns():
    with pytest.raises(ValueError, match=r"float16.*ox.clip_globally\(tx, None\)"):
        trained(optax.adam(1e-4), jnp.float16)
    w = trained(ox.clip_globally(optax.adam(1e-4), None), jnp.float16, loss=lambda w: 1e-4 * total(w))
    assert w.mean() == pytest.approx(0.99, abs=3e-4)


@pytest.mark.lenient
@pytest.mark.parametrize("is_state_of_all", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_fp8_scales_are_replaced_by_their_gradients_as_in_flax(is_state_of_all):
    model, x = nn.Dense(16, dot_general_cls=nn.Fp8DirectDotGeneralOp), jnp.full((8, 16), 3.0)

    def loss(variables, x):
        return jnp.mean(model.apply(variables, x) ** 2)

    train = TrainState.create(apply_fn=model.apply, params=model.init(jax.random.key(0), x), tx=ox.adafactor(0.01))
    step, gradient = ox.train_step(loss, train.tx, donate=False), jax.jit(jax.grad(loss))
    variables, state = train.params, train.tx.init(train.params) if is_state_of_all else train.opt_state
    for _ in range(3):
        train = train.apply_gradients(grads=gradient(train.params, x))
        variables, state, _ = step(variables, state, x)
    assert_close(variables, train.params, atol=1e-6)
    (scales,) = variables["_overwrite_with_gradient"].values()
    assert scales["input_amax_history"].max() == 3
    assert_equal(step(variables, state, x * np.nan)[0], variables)
