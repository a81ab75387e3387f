"""A bias that is looked up in a small table is computed block by block, and so is the table's gradient."""

import jax
import jax.numpy as jnp
import pytest

import optaxext as ox
from tests.attention.tools import T, assert_close, check, normal, operands, with_gradients
from tests.step.tools import slow_but

QKV = operands(2, T, 8)


def distances(length=T):
    return jnp.arange(length)[:, None] - jnp.arange(length)


def t5_buckets(length=T):
    distance = jnp.abs(distances(length))
    far = 4 + (jnp.log(jnp.maximum(distance, 4) / 4) * 1.1).astype(jnp.int32)
    return 8 * (distances(length) < 0) + jnp.where(distance < 4, distance, jnp.minimum(far, 7))


def with_bias(bias_of):
    def function(x):
        scores = x[0] @ x[1].mT / 3 + bias_of(x[3])
        return jax.nn.softmax(jnp.where(distances(scores.shape[-1]) > -99, scores, -1e9)) @ x[2]

    return function


BIASES = {
    "T5": (lambda table: table[t5_buckets()].transpose(2, 0, 1), (16, 2)),
    "heads first": (lambda table: table[:, t5_buckets()], (2, 16)),
    "shared by the heads": (lambda table: table[jnp.clip(distances(), -3, 3)], (7,)),
    "more entries than a block has keys": (lambda table: table[:, distances() + T - 1], (2, 2 * T - 1)),
    "flattened": (lambda table: table[t5_buckets().ravel()].reshape(T, T, 2).transpose(2, 0, 1), (16, 2)),
    "filled out of bounds": (lambda table: jnp.take(table, jnp.abs(distances()), 1, fill_value=-2.0), (2, 9)),
    "clipped out of bounds": (lambda table: jnp.take(table, distances(), 1, mode="clip"), (2, 9)),
    "a part of a larger one": (lambda table: table[:, t5_buckets(T + 9)][1:, 9:, :T], (3, 16)),
}


@pytest.mark.parametrize("name", slow_but(BIASES, "T5", "more entries than a block has keys"))
def test_the_bias_is_never_made_and_its_table_gets_its_gradient(name):
    bias_of, shape = BIASES[name]
    function, x = with_bias(bias_of), (*QKV, normal(*shape))
    check(function, x, tolerance=1e-4)
    assert f"{T},{T}" not in str(jax.make_jaxpr(jax.grad(lambda x: ox.fuse_attention(function)(x).sum()))(x))


@pytest.mark.slow
def test_a_table_in_bfloat16_keeps_the_small_terms_of_its_gradient():
    function, x = with_bias(BIASES["T5"][0]), (*QKV, normal(16, 2, dtype=jnp.bfloat16))
    found = with_gradients(ox.fuse_attention(function), x)[1][0][3]
    exact = with_gradients(function, (*QKV, x[3].astype(jnp.float32)))[1][0][3]
    assert_close(found.astype(jnp.float32), exact, 0.02)


def test_a_bias_that_scanned_layers_share_never_exists_whole():
    def loss(params, x):
        bias = params["table"][t5_buckets(len(x))].transpose(2, 0, 1)[None]

        def layer(x, kernel):
            return jax.nn.dot_product_attention(x @ kernel, x, x, bias), None

        return jax.lax.scan(layer, x, params["kernels"])[0].sum()

    params, x = {"table": normal(16, 2), "kernels": normal(2, 8, 8)}, jax.ShapeDtypeStruct((8192, 2, 8), jnp.float32)
    compiled = jax.jit(jax.grad(ox.fuse_attention(loss))).lower(params, x).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 2 * 8192**2 * 4 / 5
