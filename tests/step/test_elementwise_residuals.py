"""With no limit, an unrolled model stores its products' results, and not each step of what is made of them."""

import functools

import jax
import jax.numpy as jnp
import optax
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import optaxext as ox
from optaxext._rewrite import elementwise_residuals
from tests.step.tools import compare, weights

ROWS, WIDTH, HIDDEN, LAYERS = 256, 16, 512, 8
STEPS = {
    "gelu": lambda z, _: jax.nn.gelu(z),
    "exact gelu": lambda z, _: jax.nn.gelu(z, approximate=False),
    "gated": lambda z, first: jax.nn.silu(z) * first,
    "relu": lambda z, _: jax.nn.relu(z),
    "centred": lambda z, _: z - z.mean(-1, keepdims=True),
    "over the largest": lambda z, first: z / (1 + first.max(-1, keepdims=True) ** 2),
    "softmax": lambda z, first: jax.nn.softmax(z) * first,
}


def loss_of(names):
    def block(x, own):
        first = x @ own["up"]
        return x + functools.reduce(lambda z, name: STEPS[name](z, first), names, first) @ own["down"] / 8

    return lambda layers, x: jnp.mean(functools.reduce(block, layers, x) ** 2)


@pytest.mark.parametrize("name", ["gelu", "gated"])
def test_a_layer_stores_one_wide_array(name):
    layers, tx = weights([{"up": (WIDTH, HIDDEN), "down": (HIDDEN, WIDTH)}] * LAYERS), optax.sgd(0.1)
    report = ox.describe_step(ox.train_step(loss_of([name]), tx), layers, tx.init(layers), weights((ROWS, WIDTH)))
    assert report.temp_bytes < 2 * LAYERS * 4 * ROWS * HIDDEN  # the plain step stores four or five


@settings(max_examples=8, deadline=None, derandomize=True, database=None)
@given(st.lists(st.sampled_from(sorted(STEPS)), min_size=1, max_size=4), st.booleans())
def test_any_chain_gives_the_plain_step(names, has_second_pass):
    tx = ox.clip_globally(optax.sgd(1.0), 0.01) if has_second_pass else optax.sgd(1.0)
    layers = weights([{"up": (4, 8), "down": (8, 4)}] * 2)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(elementwise_residuals, "_LEAST_BYTES", 8)
        compare(loss_of(names), tx, layers, [(weights((6, 4)),)], in_backward=True)
