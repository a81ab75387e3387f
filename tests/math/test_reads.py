"""Leaves large enough for the calls that the core makes on a CPU. The other suites use small ones, to stay quick."""

import re

import jax
import jax.numpy as jnp
import optax
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import optaxext as ox
from tests.helpers import assert_close, random_tree
from tests.runs import compiled_step
from tests.transformations import TRANSFORMATIONS

SHAPE = (2048, 128)
REDUCING = [name for name in TRANSFORMATIONS if re.search("adafactor|moments|_rms|presets|stack", name)]


@pytest.fixture(scope="module")
def problem():
    return random_tree(SHAPE), random_tree((2, *SHAPE), seed=1)


def second_update(optimizer, params, gradients):
    tx = optimizer(1e-2)
    _, state = tx.update(gradients[0], tx.init(params), params)
    return tx.update(gradients[1], state, params)[0]


def mapped(optimizer, params, gradients):
    both_orders = jnp.stack([gradients, gradients[::-1]])
    return jax.vmap(lambda each: second_update(optimizer, params, each))(both_orders)


def differentiated(optimizer, params, gradients):
    return jax.grad(lambda each: jnp.sum(second_update(optimizer, params, each) * params))(gradients)


@pytest.mark.lenient
@pytest.mark.parametrize("use", [second_update, mapped, differentiated])
def test_a_large_leaf_follows_optax(problem, use):
    ours, theirs = (jax.jit(use, static_argnums=0)(each, *problem) for each in (ox.adafactor, optax.adafactor))
    assert_close(ours, theirs, rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("optimizer", [ox.adafactor, ox.presets.torch])
def test_a_large_sharded_leaf_is_never_gathered(problem, optimizer, kind):
    step = jax.jit(second_update, static_argnums=0)
    expected = step(optimizer, *problem)
    mesh = jax.make_mesh((4, 2), ("data", "model"), axis_types=(kind, kind))
    specs = (P("data", "model"), P(None, "data", "model"))
    sharded = jax.device_put(problem, tuple(NamedSharding(mesh, spec) for spec in specs))
    with jax.set_mesh(mesh):
        program = step.lower(optimizer, *sharded).compile()
    assert_close(program(*sharded), expected)
    assert "all-reduce" in program.as_text()
    assert not re.search("all-gather|all-to-all", program.as_text())


@pytest.mark.parametrize("name", REDUCING)
def test_no_kernel_reduces_a_tall_matrix_and_then_its_result(name):
    tall = {"kernel": jax.ShapeDtypeStruct((8192, 128), jnp.float32), "bias": jax.ShapeDtypeStruct((8,), jnp.float32)}
    text = compiled_step(TRANSFORMATIONS[name](), {"first": tall, "second": tall}).as_text()
    kernels = [part for part in text.split("\n\n") if part.startswith("%fused") and "[8192,128]" in part]
    assert kernels
    assert max(kernel.count(" reduce(") for kernel in kernels) == 1
