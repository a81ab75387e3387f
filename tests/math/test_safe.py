import jax
import jax.numpy as jnp
import pytest
from jax.test_util import check_grads

from optaxext._math import safe


@pytest.mark.parametrize("function", [safe.sqrt, safe.rsqrt, lambda x: safe.divide(x * x, 1 + x)])
def test_derivatives_equal_finite_differences(function):
    check_grads(function, (jnp.float32(0.7),), order=2)


def test_a_zero_gradient_over_eps_has_finite_derivatives():
    def normalized(g):
        return g * safe.rsqrt(g * g + 1e-30) + safe.divide(g * g, g * g + 1e-30) + safe.sqrt(g * g)

    assert jax.grad(normalized)(0.0) == pytest.approx(1e15)
