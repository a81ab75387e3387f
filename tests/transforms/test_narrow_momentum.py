"""Momentum in one byte a weight."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import optaxext as ox
from optaxext._math.blocks import block_of, decode, encode
from optaxext._math.rounding import uniform_noise
from tests.helpers import assert_close, random_tree
from tests.runs import runner, temporary_bytes

SMALL = ox.Axes(min_size=4)
OPTIMIZERS = {
    "adafactor": functools.partial(ox.adafactor, momentum=0.9, multiply_by_parameter_scale=False),
    "came": ox.came,
    "normuon": functools.partial(ox.normuon, matrices="**"),
}
INT8 = np.dtype("int8")


def moved(tx, grads):
    return runner(tx)({"w": jnp.zeros(grads.shape[1:])}, {"w": grads})[0]["w"]


def error(actual, expected):
    return np.linalg.norm(np.float64(actual) - expected) / np.linalg.norm(np.float64(expected))


def averaged(increments, decay):
    """Each step's moving average, kept in int8."""

    def step(stored, inputs):
        total = decay * decode(*stored) + inputs[0]
        stored = encode(total, (32,), INT8, uniform_noise(inputs[1], total.shape))
        return stored, decode(*stored)

    zeros = jnp.zeros(increments.shape[1], INT8), jnp.zeros(increments.shape[1] // 32)
    keys = np.random.default_rng(0).integers(2**32, size=len(increments), dtype=np.uint32)
    return np.asarray(jax.lax.scan(step, zeros, (jnp.asarray(increments, jnp.float32), keys))[1], np.float64)


@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.parametrize(("dtype", "tolerance"), [("int8", 0.03), ("float8_e4m3fn", 0.15)])
def test_twenty_steps_stay_near_those_of_float32(name, dtype, tolerance):
    grads = 1e-9 * random_tree((20, 12, 64))
    ours, wide = (moved(OPTIMIZERS[name](1e-4, dtype_momentum=own, axes=SMALL), grads) for own in (dtype, None))
    assert 0 < error(ours, wide) < tolerance


def test_float8_momentum_in_adafactor_needs_no_codes_or_scales():
    params = {"w": jnp.ones((4, 4))}
    narrow, wide = (ox.adafactor(momentum=0.9, dtype_momentum=own).init(params) for own in ("float8_e4m3fn", None))
    assert jax.tree.structure(narrow) == jax.tree.structure(wide)


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_a_stack_rounds_as_its_layers_do(name):
    grads = random_tree((3, 2, 10, 12)) * jnp.array([1e-3, 50.0]).reshape(1, 2, 1, 1)
    tx = OPTIMIZERS[name](1e-2, dtype_momentum="int8", axes={"stack": ox.Axes(stack=0, min_size=4), "**": SMALL})
    steps = {"first": grads[:, 0], "second": grads[:, 1], "stack": grads}
    final = runner(tx)({name: jnp.zeros(own.shape[1:]) for name, own in steps.items()}, steps)[0]
    assert_close(final["stack"], jnp.stack([final["first"], final["second"]]), atol=2e-6)


def test_a_rarely_hit_row_decays_exactly_and_reaches_zero():
    increments = np.zeros((1000, 64))
    increments[0, :32], increments[:, 32:] = 1e-9 * np.linspace(-1, 1, 32), 1.0
    rare = averaged(increments, 0.9)[:, :32]
    assert error(rare[0], increments[0, :32]) < 0.01
    assert error(rare[200], rare[0] * 0.9**200) < 1e-4
    assert not rare[-1].any()


def test_small_increments_arrive_under_a_decay_near_one():
    increments = np.full((1000, 4096), 1e-3 * 0.3)
    increments[:, ::32], increments[0, ::32] = 1e-3, 1.0
    final = averaged(increments, 0.999)[-1].reshape(-1, 32)
    assert final[:, 0] == pytest.approx(1, rel=1e-3)
    assert final[:, 1:].mean() == pytest.approx(0.3 * (1 - 0.999**1000), rel=0.02)


def test_entries_beside_one_a_million_times_larger_are_right_on_average():
    values = np.ones((2**15, 32), np.float32)
    values[:, 0] = 1e6
    decoded = decode(*encode(jnp.asarray(values), (1, 32), INT8, uniform_noise(np.uint32(1), values.shape)))
    assert np.asarray(decoded[:, 0]) == pytest.approx(1e6, rel=0.02)
    assert decoded[:, 1:].mean() == pytest.approx(1, rel=0.05)


@given(st.lists(st.integers(1, 300), min_size=1, max_size=4))
def test_blocks_tile_any_shape_keep_layers_apart_and_hold_32_entries(layer):
    block = block_of((3, *layer), tuple(range(1, len(layer) + 1)))
    assert block[0] == 1
    assert all(size % length == 0 for size, length in zip(layer, block[1:], strict=True))
    assert math.prod(block) >= min(32, math.prod(layer))


@pytest.mark.parametrize("name", ["adafactor", "came"])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_int8_takes_under_1_15_bytes_and_stores_no_float32_copy(name, dtype):
    params = {name: jax.ShapeDtypeStruct((2048, 1024), dtype) for name in "ab"}
    tx = OPTIMIZERS[name](1e-2, dtype_momentum="int8", weight_decay=0.1)
    assert ox.describe(tx, params).state_bytes < 1.15 * 2 * 2048 * 1024
    # XLA:CPU copies a bfloat16 gradient that CAME reads block by block.
    copied = 2 if (name, dtype) == ("came", "bfloat16") else 0
    assert temporary_bytes(tx, params) < (1 + copied) * 2 * 2048 * 1024


def test_a_state_of_another_format_is_refused():
    params = {"w": jnp.ones((4, 4))}
    with pytest.raises(ValueError, match='does not fit "w"'):
        OPTIMIZERS["adafactor"](dtype_momentum="int8").update(params, OPTIMIZERS["adafactor"]().init(params))


def test_a_jitted_init_leaves_the_compiler_no_maximum_of_zeros_to_fold():
    program = jax.jit(ox.normuon(1.0, matrices="**", dtype_momentum="int8").init).lower({"up": jnp.ones((64, 64))})
    assert "stablehlo.maximum" not in program.as_text()
