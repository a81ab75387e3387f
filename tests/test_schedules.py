import json
import math
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st

from optaxext import schedules
from tests.helpers import assert_close

ONE_CYCLE = json.loads((Path(__file__).parent / "data/pytorch_references.json").read_text())["one_cycle"]
STEPS = np.arange(64, dtype=np.int32)
T = STEPS + 1.0
OF_A_RATE = {
    "warmup": lambda rate: schedules.warmup(rate, 10, shape="cosine"),
    "cooldown": lambda rate: schedules.cooldown(rate, 30, 10),
    "warmup_polynomial": lambda rate: schedules.warmup_polynomial(rate, 10, 30, power=0.5, min_ratio=0.0),
    "one_cycle": lambda rate: schedules.one_cycle(rate, 30),
    "inverse_sqrt": lambda rate: schedules.inverse_sqrt(rate, 10),
    "relative_step": lambda rate: schedules.relative_step(max_rate=rate),
}
RAMPS = {
    "linear": lambda x: x,
    "cosine": lambda x: (1 - np.cos(np.pi * x)) / 2,
    "exponential": lambda x: 0.05 ** (1 - x),
    jnp.square: np.square,
}


@pytest.mark.parametrize("shape", RAMPS)
@given(st.integers(1, 70), st.none() | st.sampled_from([0.0, 0.1, 0.9]))
def test_warmup_follows_its_formula(shape, steps, start):
    x, low = (T / steps, 0) if start is None else (STEPS / steps, start)
    expected = np.where(x < 1, low + (0.5 - low) * RAMPS[shape](x), 0.5)
    assert_close(schedules.warmup(0.5, steps, start=start, shape=shape, base=0.05)(STEPS), expected)


@given(st.integers(0, 30), st.integers(1, 40), st.sampled_from([0.5, 1.0, 2.0]), st.sampled_from([0.0, 0.1, 1.0]))
def test_warmup_polynomial_follows_its_formula(warmup, decay, power, ratio):
    decayed = np.maximum(ratio, (1 - np.minimum(1, (T - warmup) / decay)) ** power)
    schedule = schedules.warmup_polynomial(0.5, warmup, warmup + decay, power=power, min_ratio=ratio)
    assert_close(schedule(STEPS), 0.5 * np.where(warmup > T, T / max(warmup, 1), decayed))


@pytest.mark.parametrize(
    ("schedule", "expected"),
    [
        (schedules.warmup_polynomial(0.5, 10), 0.5 * np.minimum(T / 10, 1)),
        (schedules.cooldown(0.5, 40, 8), 0.5 * np.clip((40 - STEPS) / 8, 0, 1)),
        (schedules.cooldown(0.5, 40, 0), 0.5 * (STEPS < 40)),
        (schedules.inverse_sqrt(0.5, 9), 0.5 * np.minimum(T / 9, np.sqrt(9 / T))),
        (schedules.relative_step(), np.full(64, 1e-2)),
        (schedules.relative_step(max_rate=0.3), np.minimum(0.3, T**-0.5)),
        (schedules.relative_step(warmup_rate=0.01), np.minimum(0.01 * T, T**-0.5)),
    ],
)
def test_other_schedules_follow_their_formulas(schedule, expected):
    assert_close(schedule(STEPS), expected)


@pytest.mark.parametrize("recorded", ONE_CYCLE, ids=lambda recorded: str(recorded["options"]))
def test_one_cycle_equals_pytorchs_and_then_holds(recorded):
    expected = np.pad(recorded["rates"], (0, 64 - len(recorded["rates"])), mode="edge")
    assert_close(schedules.one_cycle(recorded["peak"], **recorded["options"])(STEPS), expected, atol=0)


@pytest.mark.parametrize(
    "schedule",
    [
        schedules.warmup(0.5, 0),
        schedules.warmup(0.5, 0, start=0.1, shape="exponential"),
        schedules.warmup_polynomial(0.5, 0),
        schedules.warmup_polynomial(0.5, 0, 10**8),
        schedules.inverse_sqrt(0.5, 0),
    ],
)
def test_a_warmup_of_no_steps_starts_at_the_target(schedule):
    assert schedule(0) == pytest.approx(0.5)


@pytest.mark.parametrize("name", OF_A_RATE)
def test_python_traced_and_swept_steps_agree(name):
    rates = [0.01, 0.2]
    swept = jax.jit(jax.vmap(lambda rate, step: OF_A_RATE[name](rate)(step), (0, None)))
    for step in (0, 9, 25, 2**31 - 1):
        assert_close(swept(jnp.array(rates), step), np.array([OF_A_RATE[name](rate)(step) for rate in rates]), atol=0)
    assert 0 <= OF_A_RATE[name](0.2)(3 * 10**9) <= 0.2


@pytest.mark.parametrize("name", OF_A_RATE)
def test_the_derivative_by_the_rate_is_the_schedules_shape(name):
    slopes = jax.jit(jax.jacfwd(lambda rate: OF_A_RATE[name](rate)(STEPS)))(0.01)
    assert_close(slopes, OF_A_RATE[name](0.01)(STEPS) / 0.01)


def test_the_last_steps_of_the_longest_run_are_told_apart():
    total = 2**31 - 1
    assert_close(schedules.cooldown(1.0, total, 4)(jnp.int32(total - 1)), 0.25)
    assert_close(schedules.warmup_polynomial(1.0, total - 4, total)(jnp.int32(total - 3)), 0.5)


@pytest.mark.lenient
def test_schedules_compose_with_those_of_optax():
    cosine = 0.5 * (1 + np.cos(np.pi * STEPS / 64))
    assert_close(schedules.warmup(optax.cosine_decay_schedule(1.0, 64), 8)(STEPS), np.minimum(T / 8, 1) * cosine)
    joined = optax.join_schedules([schedules.warmup(1.0, 8), schedules.inverse_sqrt(1.0, 0)], [8])
    assert [joined(step) for step in (3, 8, 11)] == pytest.approx([0.5, 1, 0.5])


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: schedules.warmup_polynomial(0.1, 100, 100), "total_steps (100) must exceed warmup_steps (100)"),
        (lambda: schedules.cooldown(0.1, 10, 20), "steps (20) must not exceed total_steps (10)"),
        (lambda: schedules.one_cycle(0.1, 100, warmup_fraction=30), "warmup_fraction must lie in [0, 1], got 30"),
        (lambda: schedules.warmup_polynomial(0.1, 10, 3 * 10**9), "total_steps must be at most 2147483647"),
        (lambda: schedules.one_cycle(0.1, 3e9), "total_steps must be at most 2147483647"),
        (lambda: schedules.warmup(0.1, 0.1), "not a fraction"),
        (lambda: schedules.warmup("1e-3", 10), "target must be a number"),
        (lambda: schedules.warmup(0.1, 10, shape="cosin"), "Did you mean 'cosine'?"),
        (lambda: schedules.warmup(0.1, 10, shape="exponential", base=1), "base must lie in (0, 1)"),
        (lambda: schedules.inverse_sqrt(math.inf, 10), "peak"),
        (lambda: schedules.relative_step(warmup_rate=0), "warmup_rate"),
    ],
)
def test_a_bad_setting_is_refused_by_name(build, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        build()


@pytest.mark.parametrize(
    ("shape", "falling"),
    [("linear", [1, 0.75, 0.5, 0.25]), ("cosine", [1, 0.85355, 0.5, 0.14645]), ("sqrt", [1, 0.5, 0.29289, 0.13397])],
)
def test_warmup_stable_decay_takes_steps_or_fractions(shape, falling):
    expected = 2 * np.array([0.5, 1, 1, 1, 1, 1, *(0.1 + 0.9 * np.array(falling)), 0.1, 0.1])
    for lengths in ({"warmup_steps": 2, "decay_fraction": 0.4}, {"warmup_fraction": 0.2, "decay_steps": 4}):
        rate = schedules.warmup_stable_decay(2.0, 10, min_ratio=0.1, shape=shape, **lengths)
        np.testing.assert_allclose(rate(jnp.arange(12)), expected, rtol=1e-4)


def test_a_polynomials_warmup_may_be_a_fraction():
    rate = schedules.warmup_polynomial(1.0, total_steps=8, warmup_fraction=0.5, min_ratio=0.0)
    np.testing.assert_allclose(rate(jnp.arange(8)), [0.25, 0.5, 0.75, 1, 0.75, 0.5, 0.25, 0])


@pytest.mark.parametrize(
    ("lengths", "message"),
    [
        ({}, "needs decay_steps or"),
        ({"decay_steps": 2, "decay_fraction": 0.2}, "both given"),
        ({"decay_steps": 8, "warmup_steps": 3}, "do not fit"),
        ({"decay_fraction": 20}, "decay_fraction must lie"),
    ],
)
def test_lengths_that_do_not_fit_are_refused(lengths, message):
    with pytest.raises(ValueError, match=message):
        schedules.warmup_stable_decay(1.0, 10, **lengths)
