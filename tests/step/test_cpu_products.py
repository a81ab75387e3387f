"""On a CPU the step writes products in the forms that XLA runs fast, with the same results."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optaxext as ox


def normal(*shape):
    return jnp.asarray(np.random.default_rng(shape).standard_normal(shape) / 4, jnp.float32)


def lowered_step(loss_fn, params, x):
    """Its text, after comparing it with the plain gradient."""
    tx = optax.sgd(1.0)
    step = ox.train_step(loss_fn, tx, donate=False)
    moved = params - step(params, tx.init(params), x)[0]
    np.testing.assert_allclose(moved, jax.jit(jax.grad(loss_fn))(params, x), rtol=1e-4, atol=1e-5)
    return step.lower(params, tx.init(params), x).as_text()


def test_a_weights_gradient_sums_over_one_axis():
    def loss_fn(kernels, x):
        return jax.lax.scan(jax.checkpoint(lambda x, kernel: (jnp.tanh(x @ kernel.T), None)), x, kernels)[0].sum()

    text = lowered_step(loss_fn, normal(3, 8, 8), normal(2, 5, 8))
    assert "contracting_dims = [0] x [0]" in text
    assert "contracting_dims = [0, 1]" not in text


@pytest.mark.parametrize("groups", [1, 2])
def test_a_convolution_in_a_loop_has_its_features_last(groups):
    def layer(x, kernel):  # NCHW and OIHW
        return jnp.tanh(
            jax.lax.conv_general_dilated(x, kernel, (1, 1), [(2, 0), (0, 1)], feature_group_count=groups)
        ), None

    def loss_fn(kernels, x):
        return jax.lax.scan(layer, x, kernels)[0].sum()

    text = lowered_step(loss_fn, normal(3, 4, 4 // groups, 3, 2), normal(2, 4, 6, 5))
    assert set(re.findall(r"dim_numbers = (.*?\]->\[.*?\])", text)) == {"[b, 0, 1, f]x[0, 1, i, o]->[b, 0, 1, f]"}
