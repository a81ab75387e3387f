"""Inputs on which other Adafactors go wrong without a word."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from hypothesis import given, settings
from hypothesis import strategies as st

import optaxext as ox
from tests import reference
from tests.helpers import apply, assert_close, assert_equal, random_tree
from tests.reference import assert_follows, problem
from tests.runs import runner

SMALL = ox.Axes(min_size=2)
PAIR = {"vector": (7,), "matrix": (5, 6)}
FACTORED = {"rows": (0,), "cols": (1,)}
OPTIMIZERS = {
    "default": ox.adafactor(1e-2, axes=SMALL),
    "unclipped": ox.adafactor(1e-2, clipping_threshold=None, momentum=0.5, eps=0.0, axes=SMALL),
    "stages": optax.chain(
        ox.scale_by_factored_moments(axes=SMALL), ox.clip_by_rms(), ox.scale_by_parameter_rms(), optax.scale(-1e-2)
    ),
}


@functools.cache
def stepper(name):
    return jax.jit(OPTIMIZERS[name].update)


def is_finite(tree):
    return all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(tree))


def by_formula(params, grads, rate, **options):
    axes = {name: FACTORED if leaf.ndim == 2 else {} for name, leaf in params.items()}
    return {name: reference.adafactor(params[name], grads[name], rate, **axes[name], **options) for name in params}


def test_the_moment_of_a_bfloat16_parameter_follows_a_falling_gradient():
    grads = np.where(np.arange(20_000) < 5_000, 1.0, 0.1)[:, None].astype(jnp.bfloat16)
    state = runner(ox.adafactor(1e-3))({"w": jnp.ones(1, jnp.bfloat16)}, {"w": grads})[1]
    assert_close(state.moments.full["w"], [0.0102], rtol=1e-2)


@pytest.mark.parametrize("size", [1e-4, 1e-3, 1e4])
def test_float16_gets_the_updates_of_float32(size):
    params, grads = random_tree(PAIR, dtype=jnp.float16), random_tree(PAIR, 1, size, jnp.float16)
    wide_params, wide_grads = jax.tree.map(lambda leaf: leaf.astype(jnp.float32), (params, grads))
    tx = ox.adafactor(1e-2, axes=SMALL, rounding=None)
    updates, _ = jax.jit(tx.update)(grads, tx.init(params), params)
    theirs = optax.adafactor(1e-2, min_dim_size_to_factor=2)
    assert_close(updates, theirs.update(wide_grads, theirs.init(wide_params), wide_params)[0])
    assert {leaf.dtype for leaf in updates.values()} == {jnp.dtype("float32")}


def test_float64_parameters_get_float64_accuracy():
    params, grads = jax.tree.map(np.float64, problem("usual", PAIR))
    options = {"momentum": 0.9, "weight_decay": 0.1, "clipping_threshold": 0.9}
    with jax.enable_x64():
        ours = runner(ox.adafactor(ox.schedules.warmup(0.01, 7), axes=SMALL, **options))(params, grads)[0]
    assert_follows(ours, by_formula(params, grads, lambda t: 0.01 * min(t / 7, 1), **options), params, 1e-12)


@pytest.mark.parametrize("name", ["default", "stages"])
def test_a_zero_row_among_large_entries_gets_zero_and_the_rest_the_usual(name):
    params, grads = random_tree(PAIR), {"vector": np.ones(7, np.float32), "matrix": np.full((5, 6), 1e4, np.float32)}
    grads["matrix"][2] = 0
    updates, _ = stepper(name)(grads, OPTIMIZERS[name].init(params), params)
    expected = by_formula(params, {leaf: grad[None] for leaf, grad in grads.items()}, 1e-2)
    assert_close(updates, {leaf: expected[leaf] - np.asarray(params[leaf]) for leaf in params})
    assert not updates["matrix"][2].any()


@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.parametrize("when", [0, 3])
def test_learning_goes_on_after_an_entry_of_1e20(name, when):
    params = random_tree(PAIR)
    state = OPTIMIZERS[name].init(params)
    for step in range(10):
        grads = {leaf: np.ones(shape, np.float32) for leaf, shape in PAIR.items()}
        for grad in grads.values():
            grad.flat[0] = 1e20 if step == when else 1
        updates, state = stepper(name)(grads, state, params)
        assert is_finite((updates, state))
    for leaf, update in updates.items():
        np.testing.assert_allclose(update, -1e-2 * reference.rms(np.asarray(params[leaf])), rtol=0.1)


@pytest.mark.parametrize("name", OPTIMIZERS)
@settings(max_examples=60)
@given(st.lists(st.tuples(st.integers(-45, 38), st.integers(0, 80), st.booleans()), min_size=1, max_size=6))
def test_finite_gradients_of_any_size_give_finite_results(name, sizes):
    params, rng = random_tree(PAIR), np.random.default_rng(0)
    state = OPTIMIZERS[name].init(params)
    for largest, spread, sparse in sizes:
        grads = {}
        for leaf, shape in PAIR.items():
            grad = rng.uniform(-3.4, 3.4, shape) * 10.0 ** (largest - spread * rng.integers(0, 3, shape) / 2)
            grads[leaf] = np.float32(grad * (rng.random(shape) < (0.2 if sparse else 1)))
        updates, state = stepper(name)(grads, state, params)
        assert is_finite((updates, state))


def test_a_nan_gradient_is_not_hidden():
    params = random_tree(PAIR)
    grads = jax.tree.map(lambda leaf: leaf.at[0].set(jnp.nan), params)
    updates, _ = stepper("default")(grads, OPTIMIZERS["default"].init(params), params)
    assert all(np.isnan(leaf[0]).all() for leaf in updates.values())


def test_a_decay_offset_ahead_of_a_fresh_state_forgets_at_once():
    params, grads = problem("usual", PAIR)
    ours = runner(ox.adafactor(1e-2, decay_offset=100, axes=SMALL))(params, grads)[0]
    assert_follows(ours, by_formula(params, grads, 1e-2, decay_offset=100), params)


def test_the_count_saturates_and_a_late_new_leaf_steps_as_a_fresh_one():
    params = random_tree(PAIR)
    tx = ox.adafactor(1e-2, clipping_threshold=None, axes=SMALL)
    fresh = tx.init(params)
    updates, state = tx.update(
        params, fresh._replace(moments=fresh.moments._replace(count=jnp.int32(2**31 - 1))), params
    )
    assert state.moments.count == 2**31 - 1
    assert_close(updates, tx.update(params, fresh, params)[0])


@pytest.mark.parametrize("name", ["default", "stages"])
def test_derivatives_through_a_zero_row_are_finite_and_right_elsewhere(name):
    tx, params = OPTIMIZERS[name], {**random_tree(PAIR), "zero": jnp.zeros(3)}
    grads = jax.tree.map(lambda leaf: leaf.at[0].set(0), {**random_tree(PAIR, 1), "zero": jnp.zeros(3)})

    def moved(grads, params):
        return sum(jnp.sum(leaf**3) for leaf in tx.update(grads, tx.init(params), params)[0].values())

    def formula(matrix):
        start = np.asarray(params["matrix"])
        return np.sum((reference.adafactor(start, matrix[None], 1e-2, **FACTORED) - start) ** 3)

    slopes = jax.jit(jax.grad(moved, (0, 1)))(grads, params)
    assert is_finite(slopes)
    matrix, nudge = np.float64(grads["matrix"]), np.zeros((5, 6))
    nudge[2, 3] = 1e-5
    assert_close(slopes[0]["matrix"][2, 3], (formula(matrix + nudge) - formula(matrix - nudge)) / 2e-5, 1e-2, 0)


@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.parametrize("grad", [np.zeros(3, np.int32), np.zeros(3, np.float32), np.zeros(3, jax.dtypes.float0)])
@pytest.mark.lenient
def test_integer_empty_and_none_leaves_are_left_alone(name, grad):
    odd = {"ids": jnp.array([5, 7, 100]), "empty": jnp.zeros((0, 4)), "none": None}
    params, tx = {"w": jnp.ones(3), **odd}, OPTIMIZERS[name]
    updates, _ = tx.update({**params, "ids": grad}, tx.init(params), params)
    moved = apply(params, updates)
    assert (moved.pop("w") < 1).all()
    assert_equal(moved, odd)


def test_complex_leaves_keep_their_imaginary_part_under_momentum():
    params, grads = jax.tree.map(lambda x: np.complex64(x + 1j * np.flip(x)), problem("usual", PAIR))
    tx = ox.adafactor(1e-2, momentum=0.9, dtype_momentum="float32", weight_decay=0.1, axes=SMALL)
    assert_follows(
        runner(tx)(params, grads)[0], by_formula(params, grads, 1e-2, momentum=0.9, weight_decay=0.1), params
    )


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_a_misshapen_gradient_is_named_with_both_shapes(name):
    params, tx = {"dense": {"kernel": jnp.ones((4, 3))}}, OPTIMIZERS[name]
    with pytest.raises(ValueError, match=r'"dense/kernel" has shape \(3,\), but the parameter has \(4, 3\)'):
        tx.update({"dense": {"kernel": jnp.ones(3)}}, tx.init(params), params)


def test_unfactored_state_is_refused_by_a_factored_optimizer():
    params = random_tree(PAIR)
    with pytest.raises(ValueError, match='does not fit "matrix"'):
        OPTIMIZERS["default"].update(params, ox.adafactor(1e-2).init(params), params)


def test_missing_parameters_are_asked_for():
    params = random_tree(PAIR)
    with pytest.raises(ValueError, match="adafactor needs the parameters"):
        OPTIMIZERS["default"].update(params, OPTIMIZERS["default"].init(params))


def test_linen_partitioning_metadata_changes_no_result():
    bare, tx = {"kernel": random_tree((5, 6))}, OPTIMIZERS["unclipped"]
    boxed = {"kernel": nn.Partitioned(bare["kernel"], ("data", "model"))}
    updates, state = tx.update(boxed, tx.init(boxed), boxed)
    assert (state.moments.rows["kernel"].names, state.moments.cols["kernel"].names) == (("data",), ("model",))
    assert_equal(updates, tx.update(bare, tx.init(bare), bare)[0])


def test_nnx_partitioning_metadata_changes_no_result():
    tx = OPTIMIZERS["unclipped"]
    with jax.set_mesh(jax.make_mesh((2, 2), ("data", "model"), (jax.sharding.AxisType.Auto,) * 2)):
        kernel_init = nnx.with_partitioning(nnx.initializers.ones, ("data", "model"))
        model = nnx.Linear(4, 6, use_bias=False, kernel_init=kernel_init, rngs=nnx.Rngs(0))
        nnx.Optimizer(model, tx, wrt=nnx.Param).update(model, nnx.state(model, nnx.Param))
    assert_close(model.kernel[...], np.full((4, 6), 1 - 0.5 * 1e-2))


@pytest.mark.parametrize(
    ("factory", "options"),
    [
        (ox.adafactor, {"learning_rate": 1e-2, "momentum": 0.9, "decay_offset": 2, "axes": SMALL}),
        (ox.scale_by_factored_moments, {"axes": SMALL}),
        (ox.clip_by_rms, {"threshold": 0.5}),
        (ox.scale_by_parameter_rms, {"min_scale": 0.5}),
        (ox.scale_by_warmup, {"steps": 3, "start": 0.1, "shape": "exponential"}),
    ],
)
def test_inject_hyperparams_changes_no_result_under_jit(factory, options):
    params, injected, plain = random_tree((5, 6)), optax.inject_hyperparams(factory)(**options), factory(**options)
    updates, _ = jax.jit(lambda p: injected.update(p, injected.init(p), p))(params)
    assert_close(updates, jax.jit(lambda p: plain.update(p, plain.init(p), p))(params)[0])


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_a_weakly_typed_parameter_leaves_the_state_as_it_was_and_trips_no_nan_check(name):
    params, tx = {"w": jnp.asarray(1.0), "zero": jnp.zeros((3, 3))}, OPTIMIZERS[name]
    with jax.debug_nans():
        state = tx.init(params)
        assert jax.tree.map(jax.typeof, tx.update(params, state, params)[1]) == jax.tree.map(jax.typeof, state)
