"""Kahan summation in place: the float32 residue with its tag, and the one-byte residue."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st

import optaxext as ox
from optaxext._math.residues import step_with_float
from tests.runs import runner, temporary_bytes

HALVES = pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
jitted_step = jax.jit(step_with_float, static_argnums=3)


@given(seed=st.integers(0, 2**31))
def test_the_tag_gives_the_weight_that_numpy_does_however_far_it_falls(seed):
    rng, dtype = np.random.default_rng(seed), jnp.bfloat16
    weight = np.float32((rng.standard_normal(4096) * 10.0 ** rng.uniform(-7, 3, 4096)).astype(dtype))
    update = np.float32(
        weight * (rng.choice([-1, 0], 4096) + rng.standard_normal(4096) * 10 ** rng.uniform(-6, 0, 4096))
    )
    owed = np.float32(weight * rng.uniform(-0.25, 0.25, 4096) * float(jnp.finfo(dtype).eps))
    step, left = jitted_step(weight, update, owed, np.dtype(dtype))
    landed = np.float32((weight + (update + owed)).astype(dtype))
    np.testing.assert_array_equal(np.float32((weight + np.asarray(step)).astype(dtype)), landed)
    exact = np.float64(weight) + update + owed
    assert np.all(np.abs(landed + np.float64(left) - exact) <= 2.0**-17 * np.abs(update) + 2.0**-22 * np.abs(weight))


@HALVES
@pytest.mark.parametrize("update", [-1e-4, -3e-6, 1e-4])
def test_one_byte_ends_within_one_step_of_the_sum(dtype, update):
    final, state = runner(ox.kahan_summation("int8"))(jnp.ones(4096, dtype), np.full((1000, 4096), np.float32(update)))
    gap = float(jnp.finfo(dtype).eps) * (1 if update > 0 else 0.5)
    assert np.abs(np.float64(final) - (1 + 1000 * update)).max() < 0.75 * gap
    assert sum(leaf.nbytes for leaf in jax.tree.leaves(state)) == 4096 + 4


def test_one_byte_follows_random_updates_through_zero():
    updates = np.float32(np.random.default_rng(0).normal(-2e-3, 5e-3, (1000, 512)))
    final = runner(ox.kahan_summation(jnp.int8))(jnp.ones(512, jnp.bfloat16), updates)[0]
    assert np.abs(np.float64(final) - 1 - np.float64(updates).sum(0)).max() < 2.0**-7


def test_one_byte_changes_nothing_for_zero_and_lets_bad_updates_show():
    start = np.array([1.0, -np.inf, 1.0, 1.0, jnp.finfo(jnp.bfloat16).max], jnp.bfloat16)
    final = runner(ox.kahan_summation("int8"))(start, np.float32([[0, 1, np.nan, np.inf, 3e38]] * 2))[0]
    np.testing.assert_array_equal(np.float32(final), np.float32([1, -np.inf, np.nan, np.inf, start[-1]]))


@pytest.mark.parametrize("link", [ox.stochastic_rounding(), ox.kahan_summation("int8")], ids=["stochastic", "int8"])
def test_rounding_stays_unbiased_past_the_largest_count(link):
    params = jnp.ones(256, jnp.bfloat16)
    state = link.init(params)._replace(count=jnp.int32(2**31 - 1))
    final = runner(link)(params, np.full((1000, 256), np.float32(-1e-4)), state)[0]
    assert np.float64(final).mean() == pytest.approx(0.9, abs=5e-3)


@pytest.mark.parametrize("dtype", [None, "int8"])
@pytest.mark.parametrize("wrap", [lambda tx: tx, lambda tx: ox.partition({"all": ox.Group(tx)})], ids=["bare", "group"])
def test_kahan_copies_neither_weights_nor_residues(dtype, wrap):
    params = {"kernel": jax.ShapeDtypeStruct((2048, 1024), jnp.bfloat16)}
    assert temporary_bytes(wrap(optax.chain(ox.adafactor(1e-2), ox.kahan_summation(dtype))), params) < 2**18


def test_another_dtype_is_refused():
    with pytest.raises(ValueError, match="dtype must be one of 'float32', 'int8'"):
        ox.kahan_summation(jnp.bfloat16)
