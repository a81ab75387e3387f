import jax
import jax.numpy as jnp
import optax
import pytest

import optaxext as ox
from tests.helpers import train

PARAMS = {"a": jnp.ones(2), "b": jnp.ones(2), "c": jnp.ones(2), "d": jnp.ones(2)}


def floats(values):
    return {name: float(value) for name, value in values.items()}


def test_every_layer_of_a_stack_reports_under_its_name():
    groups = {
        "frozen": ox.Group(None, "a"),
        "unknown": ox.Group(optax.chain(optax.sgd(1.0), ox.scale_by_warmup(4)), "b"),
        "ready": ox.Group(ox.skip_spikes(ox.adafactor(0.25)), "c"),
        "made": ox.Group(optax.sgd, learning_rate=ox.schedules.warmup(1.0, 8)),
    }
    tx = optax.chain(optax.clip(1.0), ox.accumulate(ox.partition(groups), ox.AngleThreshold()))
    _, state = train(tx, PARAMS, [PARAMS] * 5)
    assert floats(jax.jit(ox.metrics)(state)) == {
        "learning_rate/ready": 0.25,
        "learning_rate/made": 0.25,
        "warmup/factor/unknown": 0.5,
        "warmup/complete/unknown": 0,
        "spikes/skipped/ready": 0,
        "accumulate/steps": 2,
        "accumulate/batches": 5,
        "accumulate/skipped": 0,
        "accumulate/stepped": 0,
        "accumulate/window": 2,
        "accumulate/mean_window": 2,
        "accumulate/angle": 0,
    }


def test_adafactor_reports_the_rate_of_step_zero_and_then_of_its_latest_update():
    tx = optax.apply_if_finite(ox.adafactor(lambda step: 1 / (step.astype(float) + 1)), 3)
    assert floats(ox.learning_rates(tx.init(PARAMS))) == {"default": 1}
    with jax.numpy_dtype_promotion("standard"):
        assert floats(ox.metrics(train(tx, PARAMS, [PARAMS] * 2)[1])) == {"learning_rate/default": 0.5}


def test_a_repeated_name_is_numbered():
    state = optax.chain(ox.scale_by_warmup(2), ox.scale_by_warmup(4)).init(PARAMS)
    assert (ox.metrics(state)["warmup/factor"], ox.metrics(state)["warmup/factor_2"]) == (0.5, 0.25)


def test_metrics_outlive_a_donated_state():
    tx = ox.accumulate(optax.sgd(1.0), 2)
    state = tx.init(PARAMS)
    before = ox.metrics(state)
    jax.jit(tx.update, donate_argnums=1)(PARAMS, state)
    assert before["accumulate/batches"] == 0


def test_a_plain_optax_state_has_none_and_an_optimizer_is_no_state():
    assert ox.metrics(optax.adam(1.0).init(PARAMS)) == {}
    with pytest.raises(ValueError, match=r"Pass tx\.init"):
        ox.metrics(ox.adafactor())
