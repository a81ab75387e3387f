import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st

import optaxext as ox
from tests.helpers import assert_close


def clipped(gradients, **options):
    tx = ox.clip_by_history(**options)
    gradients = jnp.asarray(gradients, jnp.float32)
    return jax.lax.scan(lambda state, grad: tx.update(grad, state)[::-1], tx.init(gradients[0]), gradients)[1]


clipped_by_default = jax.jit(clipped)


@given(st.integers(0, 2**31), st.sampled_from([1e-12, 1.0, 1e25]))
def test_each_layer_of_a_stack_follows_the_formula_in_float64(seed, size):
    rng = np.random.default_rng(seed)
    gradients = np.float32(size * rng.standard_normal((12, 2, 5)) * rng.lognormal(0, 1, (12, 2, 1)))
    expected, mean = np.float64(gradients), np.zeros(2)
    for step, grad in enumerate(expected):
        if step >= 3:
            grad *= np.minimum(1, 1.05 * mean / np.linalg.norm(grad, axis=1))[:, None]
        mean += max(0.2, 1 / (step + 1)) * (np.linalg.norm(grad, axis=1) - mean)
    assert_close(clipped(gradients, decay=0.8, warmup_steps=3, axes=ox.Axes(stack=0)), expected, atol=0)


@pytest.mark.parametrize("warmup_steps", [0, 2])
def test_zero_and_non_finite_gradients_pass_and_leave_no_trace(warmup_steps):
    gradients = [0, 0, 0, 2, 2, 0, np.nan, np.inf, 100]
    np.testing.assert_allclose(clipped(gradients, warmup_steps=warmup_steps), [*gradients[:-1], 2.1], rtol=1e-6)


def test_a_lora_pair_learns_although_one_half_starts_without_a_gradient():
    params, tx = {"a": jnp.full(4, 0.5), "b": jnp.zeros(4)}, optax.chain(ox.clip_by_history(), optax.sgd(0.05))

    def step(carry, _):
        grads = jax.grad(lambda p: jnp.sum((p["a"] * p["b"] - 2) ** 2))(carry[0])
        updates, state = tx.update(grads, carry[1])
        return (optax.apply_updates(carry[0], updates), state), None

    (final, _), _ = jax.lax.scan(step, (params, tx.init(params)), length=200)
    assert_close(final["a"] * final["b"], np.full(4, 2.0), rtol=1e-4)
    assert final["a"].min() > 1


@given(st.integers(0, 99), st.sampled_from([1e4, 1e6, 1e20]), st.sampled_from([1e-9, 1.0]))
def test_a_spike_in_the_warmup_is_clipped_and_hides_no_later_one(step, spike, size):
    gradients = np.full(201, size)
    gradients[step], gradients[200] = spike * size, 1000 * size
    found = clipped_by_default(gradients) / size
    assert found[1:].max() < 1.1
    assert found[1:].min() > 0.99


def test_a_lasting_rise_in_the_warmup_is_followed():
    assert clipped_by_default(np.repeat([1.0, 100.0], [20, 181]))[40:100].min() == pytest.approx(100)


@pytest.mark.parametrize("options", [{"threshold": 0.9}, {"decay": 1.0}, {"warmup_steps": 0.1}])
def test_a_bad_setting_is_refused_at_once(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        ox.clip_by_history(**options)
