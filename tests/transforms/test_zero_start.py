"""Under `adafactor`, a matrix that starts at zero learns."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optaxext as ox
from tests.helpers import assert_close, random_tree
from tests.runs import runner, temporary_bytes


@pytest.mark.parametrize("rate", [1e-3, optax.linear_schedule(0, 1e-3, 10)])
def test_a_lora_pair_learns(rate):
    x, down, up = random_tree([(256, 64), (64, 4), (4, 64)])
    params, target = {"a": down / 8, "b": jnp.zeros((4, 64))}, x @ (down / 8) @ (0.1 * up)

    def loss(params):
        return jnp.mean((x @ params["a"] @ params["b"] - target) ** 2)

    def step(_, run):
        updates, state = tx.update(jax.grad(loss)(run[0]), run[1], run[0])
        return optax.apply_updates(run[0], updates), state

    tx = ox.adafactor(rate)
    assert loss(jax.lax.fori_loop(0, 300, step, (params, jax.jit(tx.init)(params)))[0]) < 0.05 * loss(params)


@pytest.mark.parametrize(("shape", "scale"), [((4, 64), 1), ((64, 200), 0.5), ((256, 400), 0.25)])
def test_its_steps_are_those_of_optax_at_a_fixed_scale(shape, scale):
    params, grads = {"w": jnp.zeros(shape)}, random_tree({"w": (4, *shape)})
    expected = runner(optax.adafactor(1e-3 * scale, multiply_by_parameter_scale=False))(params, grads)[0]
    assert_close(runner(ox.adafactor(1e-3))(params, grads)[0], expected)


def test_zero_vectors_small_matrices_and_other_layers_of_a_stack_step_as_in_optax():
    params = {"bias": jnp.zeros(8), "token": jnp.zeros((1, 1, 8)), "small": jnp.full((4, 8), 1e-5)}
    grads = random_tree({path: (4, *leaf.shape) for path, leaf in params.items()})
    expected = runner(optax.adafactor(1e-3))(params, grads)[0]
    params["stack"] = jnp.stack([params["small"], 0 * params["small"]])
    grads["stack"] = jnp.stack([grads["small"]] * 2, 1)
    found = runner(ox.adafactor(1e-3, axes={"stack": ox.Axes(stack=0)}))(params, grads)[0]
    assert_close(found.pop("stack")[0], expected["small"], atol=1e-10)
    assert_close(found, expected, atol=1e-10)


@pytest.mark.lenient
def test_a_bias_that_the_model_splits_into_heads_stays_a_vector():
    params = {"bias": jnp.zeros((2, 4)), "kernel": jnp.ones((8, 2, 4))}
    axes = ox.infer_axes(
        lambda own, x: jnp.sum(jnp.tensordot(x, own["kernel"], 1) + own["bias"]), params, jnp.ones((3, 8))
    )
    tx = ox.adafactor(1e-3, axes=axes)
    np.testing.assert_allclose(
        tx.update(jax.tree.map(jnp.ones_like, params), tx.init(params), params)[0]["bias"], -1e-6, rtol=1e-5
    )


def test_reading_the_flag_of_a_full_moment_stores_nothing_more():
    params, axes = {"w": jax.ShapeDtypeStruct((1024, 1024), jnp.float32)}, ox.Axes(factored=False)
    plain = temporary_bytes(ox.presets.optax(1e-3, factored=False), params)
    assert temporary_bytes(ox.adafactor(1e-3, axes=axes), params) < plain + 2**18
