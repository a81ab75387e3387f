"""`adafactor(b2=...)` and `half_life`."""

import numpy as np
import optax
import pytest

import optaxext as ox
from tests import reference
from tests.helpers import assert_close
from tests.runs import runner

PLAIN = {"multiply_by_parameter_scale": False, "clipping_threshold": None}


@pytest.mark.lenient
@pytest.mark.parametrize("b2", [0.0, 0.9, 0.999])
def test_an_unfactored_leaf_steps_as_under_adam_without_momentum(b2):
    params, grads = reference.problem("usual")
    expected = runner(optax.adam(1e-2, b1=0.0, b2=b2, eps=0.0))(params, grads)[0]
    assert_close(runner(ox.adafactor(1e-2, b2=b2, **PLAIN))(params, grads)[0], expected, atol=5e-6)


@pytest.mark.parametrize("b2", [0.9, ox.half_life(1e9, 16)])
def test_factors_are_debiased_averages_even_where_float32_cannot_hold_b2(b2):
    params, grads = reference.problem("usual", {"w": (5, 6)})
    state = runner(ox.adafactor(1e-2, b2=b2, axes=ox.Axes(min_size=2)))(params, grads)[1]
    weights = b2 ** np.arange(reference.STEPS)[::-1]
    squares = np.average(np.float64(grads["w"]) ** 2, axis=0, weights=weights)
    assert_close((state.moments.rows["w"], state.moments.cols["w"]), (squares.mean(1), squares.mean(0)))


def test_a_weight_halves_after_its_half_life():
    assert ox.half_life(1) == 0.5
    assert ox.half_life(10e6, per_step=4000) ** 2500 == pytest.approx(0.5)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: ox.half_life(0), "amount"),
        (lambda: ox.half_life(10, -1), "per_step"),
        (lambda: ox.adafactor(b2=1.0), "b2 must lie in"),
        (lambda: ox.adafactor(b2=0.99, decay_rate=0.5), "Pass one"),
    ],
)
def test_bad_settings_are_refused(build, message):
    with pytest.raises(ValueError, match=message):
        build()
