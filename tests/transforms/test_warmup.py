import jax
import jax.numpy as jnp
import optax
import pytest

import optaxext as ox


@pytest.mark.parametrize(
    ("options", "factors", "first_complete"),
    [
        ({"steps": 4}, [0.25, 0.5, 0.75, 1, 1], 3),
        ({"steps": 2, "start": 0.5}, [0.5, 0.75, 1, 1], 2),
        ({"steps": 2, "shape": "exponential", "base": 0.04}, [0.2, 1, 1], 1),
        ({"steps": 0}, [1, 1], 0),
    ],
)
def test_the_ramp_scales_the_steps_of_any_optimizer(options, factors, first_complete):
    params, tx = jnp.ones(2), optax.chain(optax.sgd(2.0), ox.scale_by_warmup(**options))
    state, update = tx.init(params), jax.jit(tx.update)
    for step, factor in enumerate(factors):
        updates, state = update(params, state)
        assert updates.tolist() == pytest.approx([-2 * factor] * 2)
        assert (state[1].factor, state[1].complete) == (pytest.approx(factor), step >= first_complete)


def test_a_small_factor_does_not_flush_float16_updates():
    tx, updates = ox.scale_by_warmup(10**6), jnp.full(1, 2.0**-10, jnp.float16)
    assert tx.update(updates, tx.init(updates))[0].item() == pytest.approx(2.0**-10 * 1e-6, abs=0, rel=1e-6)
