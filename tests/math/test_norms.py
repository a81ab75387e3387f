import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from optaxext._math.norms import all_finite, global_norm, limit_factors, limit_norm, rms, sum_squares
from optaxext._math.reads import Gradient
from tests.helpers import assert_close

jitted_norm, jitted_finite = jax.jit(global_norm), jax.jit(all_finite)


@given(st.integers(-15, 35), st.integers(-15, 35))
def test_norms_are_right_although_squares_overflow(first, second):
    rng = np.random.default_rng(0)
    small = np.complex64(10.0**first * (rng.standard_normal(5) + 1j))
    large = (10.0**second * rng.standard_normal((128, 64))).astype(jnp.bfloat16)
    squares = np.float64(large) ** 2
    assert_close(
        jitted_norm([small, large]), np.sqrt(np.sum(np.abs(np.complex128(small)) ** 2) + squares.sum()), atol=0
    )
    assert_close(rms(jnp.asarray(large), (1,)), np.sqrt(squares.mean(1)), atol=0)


@pytest.mark.parametrize(("entry", "finite"), [(3e38, True), (np.nan, False), (np.inf, False), (-np.inf, False)])
def test_only_a_non_finite_entry_makes_a_tree_non_finite(entry, finite):
    arrays = [np.full(2**13, 3e38, np.float32), np.float32([1, entry])]
    assert (jitted_finite(arrays), np.isfinite(jitted_norm(arrays))) == (finite, finite)


@pytest.mark.parametrize(("norm", "limit", "expected"), [(0.5, 1, 0.5), (4, 2, 2), (3e38, 1e-3, 1e-3), (0, 1, 0)])
def test_limit_norm_shrinks_only_what_is_over(norm, limit, expected):
    assert_close(limit_norm(jnp.float32(norm), jnp.float32(norm), jnp.float32(limit)), expected, atol=0)


@pytest.mark.parametrize("function", [global_norm, all_finite])
def test_leaves_of_one_shape_are_reduced_in_place(function):
    compiled = jax.jit(function).lower([jax.ShapeDtypeStruct((1024, 1024), jnp.bfloat16)] * 2).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 2**16


@pytest.mark.parametrize("shape", [(), (1, 1)])
def test_the_norm_of_one_huge_number_is_that_number(shape):
    assert jax.jit(global_norm)([jnp.full(shape, 3e30, jnp.float32)]) == pytest.approx(3e30, rel=1e-6)


@pytest.mark.parametrize("size", [1e-3, 1.0, 1e25, 3e37])
def test_an_accelerators_way_to_clip_gives_the_same_sums(size, monkeypatch):
    monkeypatch.setattr(jax.lax, "platform_dependent", lambda *arrays, cpu, default: default(*arrays))
    grad = np.float32(size * np.random.default_rng(0).uniform(-1, 1, (4, 6)))
    factors = limit_factors(global_norm([jnp.asarray(grad)]), jnp.float32(0.5))
    clipped = np.float64(grad) * min(1, 0.5 / np.linalg.norm(np.float64(grad)))
    assert_close(sum_squares(Gradient(jnp.asarray(grad), factors), (1,), 0), np.sum(clipped**2, 1), atol=0)
