"""Our optimizers round half-precision weights by themselves, once and without bias."""

import functools

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import optaxext as ox
from optaxext._math.rounding import stream_key, unbiased_step
from optaxext._protocol.own_rounding import rounding_left_to_later
from tests.helpers import assert_equal, random_tree
from tests.runs import runner, temporary_bytes
from tests.transformations import TRANSFORMATIONS

OPTIMIZERS = {
    "adafactor": ox.adafactor,
    "came": ox.came,
    "normuon": functools.partial(ox.normuon, matrices="**"),
    "sinkgd": functools.partial(ox.sinkgd, matrices="**"),
}
ONES = {"w": jnp.ones((64, 64), jnp.bfloat16)}


def mean_after(tx, steps=200, dtype=jnp.bfloat16):
    """The mean of weights that start at 1 and always get a gradient of 1."""
    final = runner(tx)(optax.tree.cast(ONES, dtype), {"w": jnp.ones((steps, 64, 64), dtype)})[0]["w"]
    return np.mean(np.asarray(final, np.float64))


def in_group(tx):
    return ox.partition({"all": ox.Group(tx)})


def test_bfloat16_ones_shrink_by_the_rate_at_each_step():
    assert mean_after(ox.adafactor(1e-3)) == pytest.approx(0.999**200, abs=2e-3)
    assert mean_after(ox.adafactor(1e-3, rounding=None)) == mean_after(ox.presets.optax(1e-3)) == 1


@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_half_precision_weights_move_as_far_as_float32_ones(name, dtype):
    tx = OPTIMIZERS[name](1e-5 if name == "came" else 1e-4)
    assert 1 - mean_after(tx, dtype=dtype) == pytest.approx(1 - mean_after(tx, dtype=jnp.float32), rel=0.06)


@functools.partial(jax.jit, static_argnums=2)
def landings(weight, update, dtype):
    weights = jnp.full(16, weight, dtype)

    def land(count):
        return weights.astype(jnp.float32) + unbiased_step(jnp.full(16, update), weights, stream_key(count), dtype)

    return jax.vmap(land)(jnp.arange(2048, dtype=jnp.uint32))


@given(st.floats(0.01, 100), st.floats(-0.1, 0.1), st.sampled_from([-1, 1]), st.sampled_from(["bfloat16", "float16"]))
def test_a_step_lands_on_a_neighbour_of_the_sum_and_is_right_on_average(size, change, sign, name):
    dtype = jnp.dtype(name)
    weight = float(np.asarray(sign * size, dtype))
    found = np.float64(landings(weight, np.float32(change * weight), dtype))
    exact, gap = weight * (1 + change), 1.2 * size * float(jnp.finfo(dtype).eps)
    assert_equal(found.astype(dtype), found)
    assert np.abs(found - exact).max() < gap
    assert np.abs(found.mean(0) - exact).max() < 0.06 * gap


def test_zero_and_non_finite_updates_pass():
    # A GPU's NaN has all its bits set, so adding noise to them would overflow.
    updates = jnp.array([0, np.inf, -np.inf, np.nan, np.uint32(0x7FFFFFFF).view(np.float32)])
    steps = unbiased_step(updates, jnp.ones(5, jnp.bfloat16), jnp.uint32(7), jnp.dtype(jnp.bfloat16))
    np.testing.assert_array_equal(steps, updates)


def test_the_rounding_errors_of_a_matrix_have_no_favoured_direction():
    weight = jnp.ones((256, 256), jnp.bfloat16)
    errors = unbiased_step(jnp.full(weight.shape, 2.0**-8), weight, jnp.uint32(1), weight.dtype) * 2**8 - 1
    assert np.linalg.norm(errors, 2) < 1.2 * 2 * 256**0.5  # that of independent signs


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_rounding_changes_neither_the_state_nor_the_program_of_float32_weights(name):
    def traced(params, **options):
        tx = OPTIMIZERS[name](1e-3, **options)
        return jax.jit(tx.update).trace(params, jax.eval_shape(tx.init, params), params)

    wide = optax.tree.cast(ONES, jnp.float32)
    assert str(traced(wide).jaxpr) == str(traced(wide, rounding=None).jaxpr)
    assert traced(ONES).out_info[1] == traced(ONES, rounding=None).out_info[1]


def test_rounding_stores_nothing_of_a_weights_size():
    params = dict.fromkeys("abc", jax.ShapeDtypeStruct((1024, 1024), jnp.bfloat16))
    assert temporary_bytes(ox.adafactor(1e-3), params) < 2**19


@pytest.mark.parametrize("wrap", [in_group, ox.skip_spikes, lambda tx: ox.accumulate(tx, 1)])
def test_a_wrapped_chain_with_a_rounding_link_rounds_only_there(wrap):
    params, grads = random_tree({"w": (8, 8)}, dtype=jnp.bfloat16), random_tree({"w": (5, 8, 8)}, dtype=jnp.bfloat16)
    ours, once = (
        runner(wrap(optax.chain(ox.adafactor(1e-3, **options), ox.kahan_summation())))(params, grads)
        for options in ({}, {"rounding": None})
    )
    assert_equal(ours, once)


def test_a_caller_turns_rounding_off_through_a_jit_that_has_been_traced():
    tx = ox.adafactor(1e-3)
    update = functools.partial(jax.jit(tx.update), ONES, tx.init(ONES), ONES)
    assert np.unique(update()[0]["w"]).tolist() == [-(2.0**-8), 0]
    with rounding_left_to_later(["w"]):
        np.testing.assert_allclose(update()[0]["w"], -1e-3, rtol=1e-5)


@pytest.mark.parametrize(
    "build",
    [
        lambda: in_group(optax.chain(ox.adafactor(4e-3), optax.scale(0.25))),
        lambda: ox.skip_spikes(optax.chain(in_group(ox.adafactor(4e-3)), optax.scale(0.25))),
        lambda: ox.config.build(
            {"optimizer": ["adafactor", {"name": "scale", "step_size": 0.25}], "learning_rate": 4e-3}
        ),
    ],
)
def test_a_wrapper_rounds_after_the_links_that_follow_the_optimizer(build):
    assert mean_after(build()) == pytest.approx(0.999**200, abs=2e-3)


@pytest.mark.parametrize("wrap", [lambda tx: tx, ox.skip_spikes, lambda tx: optax.masked(tx, {"w": True})])
def test_a_groups_multiplier_comes_before_the_rounding(wrap):
    tx = in_group(wrap(ox.adafactor(4e-3)))
    scaled = optax.GradientTransformation(lambda params: ox.set_rate_scale(tx.init(params), {"all": 0.25}), tx.update)
    assert mean_after(scaled) == pytest.approx(0.999**200, abs=2e-3)


def test_fuse_still_stacks_half_precision_leaves():
    params, tx = random_tree(dict.fromkeys("abc", (4, 6)), dtype=jnp.bfloat16), ox.adafactor(1e-3)
    fused = ox.fuse(tx)
    assert len(jax.tree.leaves(fused.init(params))) < len(jax.tree.leaves(tx.init(params)))
    assert_equal(fused.update(params, fused.init(params), params)[0], tx.update(params, tx.init(params), params)[0])


def dtypes_after_equinox_applies(tx, params):
    new = jax.eval_shape(lambda own: eqx.apply_updates(own, tx.update(own, tx.init(own), own)[0]), params)
    return {leaf.dtype.name for leaf in jax.tree.leaves(new)}


@pytest.mark.parametrize(
    "wrap", [lambda tx: tx, in_group, ox.fuse, ox.average_weights, lambda tx: ox.accumulate(ox.skip_spikes(tx), 2)]
)
def test_adding_a_rounded_update_keeps_the_weights_dtype(wrap):
    assert dtypes_after_equinox_applies(wrap(ox.adafactor(1e-3)), ONES | {"v": ONES["w"]}) == {"bfloat16"}


class Layer(eqx.Module):
    bias: jax.Array
    kernel: jax.Array


@pytest.mark.parametrize("name", TRANSFORMATIONS)
def test_an_equinox_model_keeps_its_dtype_under_every_transformation(name):
    layer = Layer(jnp.ones(4, jnp.bfloat16), jnp.ones((6, 4), jnp.bfloat16))
    assert dtypes_after_equinox_applies(TRANSFORMATIONS[name](), {"first": layer, "second": layer}) == {"bfloat16"}


def test_rounding_needs_the_parameters_and_a_known_name():
    tx = ox.came(1e-3)
    with pytest.raises(ValueError, match=r'round "w".*update\(grads, state, params\)'):
        tx.update(ONES, tx.init(ONES))
    with pytest.raises(ValueError, match=r"rounding must be.*kahan_summation"):
        ox.adafactor(rounding="kahan")


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_sharding_changes_no_random_bit(kind):
    sharding = NamedSharding(jax.make_mesh((4, 2), ("a", "b"), (kind, kind)), P("a", "b"))
    tx, sharded = ox.adafactor(1e-3), jax.device_put(ONES, sharding)
    found = jax.jit(tx.update)(sharded, tx.init(sharded), sharded)[0]
    assert found["w"].sharding.is_equivalent_to(sharding, 2)
    assert_equal(found, jax.jit(tx.update)(ONES, tx.init(ONES), ONES)[0])


def test_replicas_under_shard_map_round_alike():
    tx, mesh = (
        ox.skip_spikes(ox.adafactor(1e-3)),
        jax.make_mesh((2,), ("a",), (AxisType.Auto,), devices=jax.devices()[:2]),
    )

    def update(params):
        return tx.update(params, tx.init(params), params)[0]

    assert_equal(jax.jit(jax.shard_map(update, mesh=mesh, in_specs=P(), out_specs=P()))(ONES), jax.jit(update)(ONES))


def test_the_derivative_of_a_rounded_update_is_that_of_its_expectation():
    def mean_update(rate):
        tx = ox.adafactor(rate)
        return tx.update(ONES, tx.init(ONES), ONES)[0]["w"].mean()

    assert jax.jit(jax.grad(mean_update))(1e-3) == pytest.approx(-1, rel=1e-4)


@pytest.mark.lenient
@pytest.mark.parametrize("scale", [0.0, 0.3])
def test_train_step_takes_the_plain_loops_steps_a_layer_at_a_time(scale):
    def loss(params, x):
        return jnp.mean(jax.lax.scan(lambda x, kernel: (x + jnp.tanh(x @ kernel), None), x, params)[0] ** 2)

    params, x = random_tree((3, 8, 8), scale=scale, dtype=jnp.bfloat16), random_tree((4, 8))
    tx = ox.adafactor(1e-3, axes=ox.Axes(stack=0))
    updates = jax.jit(tx.update)(jax.grad(loss)(params, x), tx.init(params), params)[0]
    step = ox.train_step(loss, tx, in_backward=True, donate=False)
    assert_equal(step(params, tx.init(params), x)[0], optax.apply_updates(params, updates))
