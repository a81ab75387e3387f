"""NNX models. They stand apart because Flax's NNX does not always import on the newest JAX."""

import jax.numpy as jnp
import pytest
from flax import nnx

from tests.step.tools import LAYERS, WIDTH, adafactor, assert_all_in_backward, compare, weights

pytestmark = pytest.mark.slow


class Nnx(nnx.Module):
    def __init__(self, rngs):
        @nnx.split_rngs(splits=LAYERS)
        @nnx.vmap
        def make(rngs):
            return nnx.Sequential(nnx.Linear(WIDTH, WIDTH, rngs=rngs), nnx.Dropout(0.1, rngs=rngs))

        self.layers = make(rngs)

    def __call__(self, x):
        return nnx.scan(nnx.remat(lambda x, own: jnp.tanh(own(x))), out_axes=nnx.Carry)(x, self.layers)


def test_nnx_scan_with_dropout_state():
    graph, params, rest = nnx.split(Nnx(nnx.Rngs(0)), nnx.Param, ...)

    def loss(params, rest, x):
        model = nnx.merge(graph, params, rest, copy=True)
        return jnp.mean(model(x) ** 2), nnx.state(model, nnx.Not(nnx.Param))

    plan, _ = compare(loss, adafactor(), params, [(rest, weights((4, WIDTH)))] * 2, has_aux=True)
    assert_all_in_backward(plan, {"layers/layers/0/kernel", "layers/layers/0/bias"})
