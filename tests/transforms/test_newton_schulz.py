"""NorMuon's rounds, in each way that they can be computed, and its step where there is no gradient."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st

import optaxext as ox
from tests.helpers import assert_close, random_tree
from tests.runs import runner

# From appendix A of arXiv 2505.16932, to six digits.
PUBLISHED = [
    *((8.28721, -23.5959, 17.3004), (4.10706, -2.94785, 0.544843), (3.94869, -2.90890, 0.551819)),
    *((3.31842, -2.48849, 0.510049), (2.30065, -1.66890, 0.418807), (1.89130, -1.26800, 0.376804)),
    (1.87500, -1.25000, 0.375000),
]


def by_svd(grad, coefficients="muon", iterations=5):
    """The first update at a rate of 1 without momentum, in float64, from the polynomials of each singular value."""
    grad = np.asarray(grad).astype(np.result_type(grad.dtype, np.float64))
    left, values, right = np.linalg.svd(grad / np.linalg.norm(grad), full_matrices=False)
    values /= 1.0 if coefficients == "muon" else 1.01
    for at in range(iterations):
        if coefficients == "muon":
            a, b, c = 3.4445, -4.7750, 2.0315
        else:
            (a, b, c), values = (PUBLISHED[at], values / 1.01) if at < 7 else ((1.875, -1.25, 0.375), values)
        values = a * values + b * values**3 + c * values**5
    orthogonal = (left * values) @ right
    return -orthogonal / np.sqrt(np.mean(np.abs(orthogonal) ** 2, 0))


def first_update(grad, **options):
    tx = ox.normuon(1.0, matrices="**", momentum=None, **options)
    return tx.update({"w": grad}, tx.init({"w": grad}))[0]["w"]


@functools.cache
def jitted(**options):
    return jax.jit(functools.partial(first_update, **options))


def with_spectrum(shape, exponent, seed=0):
    """The kth singular value is k to the minus `exponent`."""
    left, values, right = np.linalg.svd(np.random.default_rng(seed).standard_normal(shape), full_matrices=False)
    return ((left * np.arange(1.0, len(values) + 1) ** -exponent) @ right).astype(np.float32)


def distance(found, expected):
    return np.linalg.norm(found - expected) / np.linalg.norm(expected)


@pytest.mark.parametrize(("coefficients", "iterations"), [("muon", 5), ("polar_express", 5), ("polar_express", 4)])
@given(st.integers(0, 1000), st.floats(0, 3))
def test_rounds_on_the_gram_matrix_follow_the_polynomials_for_any_spectrum(coefficients, iterations, seed, exponent):
    grad = with_spectrum((12, 40), exponent, seed)
    found = jitted(coefficients=coefficients, iterations=iterations)(grad)
    assert distance(found, by_svd(grad, coefficients, iterations)) < 1e-3


@pytest.mark.slow
@pytest.mark.parametrize(
    ("shape", "iterations"),
    [((8, 8), 4), ((40, 12), 1), ((40, 12), 4), ((12, 40), 10), ((257, 257), 5), ((600, 259), 5)],
)
def test_any_shape_and_number_of_rounds_follows_the_polynomials(shape, iterations):
    grad = with_spectrum(shape, 1)
    assert distance(jitted(iterations=iterations)(grad), by_svd(grad, "muon", iterations)) < 1e-4


@pytest.mark.slow
@pytest.mark.parametrize("coefficients", ["muon", "polar_express"])
@pytest.mark.parametrize("exponent", [0, 2, 6])
def test_products_by_blocks_follow_the_polynomials_for_flat_and_steep_spectra(coefficients, exponent):
    grad = with_spectrum((256, 400), exponent)
    assert distance(jitted(coefficients=coefficients)(grad), by_svd(grad, coefficients)) < 1e-3


@pytest.mark.slow
def test_a_large_complex_matrix_follows_the_polynomials_whatever_dtype_compute_is():
    grad = with_spectrum((256, 400), 1) + 1j * with_spectrum((256, 400), 0.5, seed=1)
    assert distance(jitted(dtype_compute="bfloat16")(grad), by_svd(grad)) < 1e-4


@pytest.mark.parametrize("iterations", [3, 10])
def test_a_traced_number_of_rounds_takes_each_rounds_own_coefficients(iterations):
    grad = with_spectrum((12, 40), 1)
    found = jitted(coefficients="polar_express")(grad, iterations=iterations)
    assert distance(found, by_svd(grad, "polar_express", iterations)) < 1e-3


@pytest.mark.parametrize("coefficients", ["muon", "polar_express"])
@given(st.integers(0, 1000), st.floats(0, 8))
def test_bfloat16_rounds_stay_near_and_never_diverge(coefficients, seed, exponent):
    grad = with_spectrum((24, 96), exponent, seed)
    found = jitted(coefficients=coefficients, dtype_compute="bfloat16")(grad)
    assert found.dtype == jnp.float32
    assert distance(found, by_svd(grad, coefficients)) < 0.2


@pytest.mark.parametrize(
    ("platform", "dtype", "operands", "long_products"),
    [("cuda", None, "f32", 4), ("cuda", "bfloat16", "bf16", 2), ("tpu", None, "f32", 2)],
)
def test_only_precise_products_take_several_rounds_on_the_gram_matrix(platform, dtype, operands, long_products):
    # Two products touch the long side in each run of rounds. Single rounds share one body.
    traced = jitted(dtype_compute=dtype).trace(jnp.zeros((12, 40)))
    dots = re.findall(r"dot_general .*: \((.*)\) ->", traced.lower(lowering_platforms=(platform,)).as_text())
    assert set(re.findall(r"x([a-z]+\d+)>", " ".join(dots))) == {operands}
    assert sum("40" in dot for dot in dots) == long_products


@pytest.mark.parametrize("dtype", [None, pytest.param("int8", marks=pytest.mark.slow)])
@pytest.mark.lenient
def test_an_idle_expert_travels_no_further_than_under_optaxs_muon_while_a_busy_one_goes_on(dtype):
    sizes = np.array([1e-3, 1.0, 30.0, 1e-12], np.float32)
    steps = np.zeros((1500, 4, 1, 1), np.float32)
    steps[0] = steps[:, 3] = 1
    grads = {"experts": steps * sizes[:, None, None] * random_tree((4, 8, 8))}

    def travelled(tx):
        return np.sqrt(np.mean(runner(tx)({"experts": jnp.zeros((4, 8, 8))}, grads)[0]["experts"] ** 2, (1, 2)))

    stacked = optax.contrib.MuonDimensionNumbers(1, 2)
    theirs = travelled(optax.contrib.muon(1e-3, consistent_rms=0.2, muon_weight_dimension_numbers={"experts": stacked}))
    ours = travelled(ox.normuon(1e-3, matrices="**", dtype_momentum=dtype))
    assert (ours[:3] < np.minimum(theirs[:3], 0.06)).all()
    assert ours[3] == pytest.approx(1500 * 0.2 * 1e-3, rel=0.02)


def test_a_short_pause_coasts_on_the_momentum_in_full_steps():
    grad, run = 1e-2 * random_tree((6, 8)), runner(ox.normuon(1.0, matrices="**"))
    paused = jnp.stack([grad, *[0 * grad] * 9])
    assert_close(run({"w": 0 * grad}, {"w": paused})[0]["w"], 10 * 0.2 * by_svd(grad), atol=1e-3)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"b1": 0.9, "mask": "up"}, TypeError, "momentum for b1, and weight_decay_mask for mask"),
        ({"ns_steps": 3}, TypeError, "iterations for ns_steps"),
        ({"muon_weight_dimension_numbers": None}, TypeError, "axes for muon_weight_dimension_numbers"),
        ({"coefficients": "polar-express"}, ValueError, "Did you mean 'polar_express'"),
        ({"coefficients": (3.4, -4.8, 2.0)}, ValueError, "coefficients must be one of"),
        ({"dtype_compute": "int8"}, ValueError, "dtype_compute must be a floating-point dtype"),
        ({"dtype_compute": "float8_e4m3fn"}, ValueError, "dtype_compute needs at least 16 bits"),
    ],
)
def test_a_wrong_option_is_told_the_right_one(options, error, message):
    with pytest.raises(error, match=message):
        ox.normuon(1.0, matrices="**", **options)
