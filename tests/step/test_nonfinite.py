"""A batch whose loss or gradient is not finite costs one step."""

import functools
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st

import optaxext as ox
from optaxext._program.versions import equations_in
from tests.helpers import assert_close, assert_equal
from tests.step.tools import (
    LAYERS,
    adafactor,
    batches,
    layer,
    loss_of,
    plain_step,
    report_of,
    scan,
    scanned_loss,
    slow_but,
    stacked,
    weights,
)
from tests.transformations import TRANSFORMATIONS

TOKENS = batches(1)[0][0]
KEEPING_STEP = functools.partial(ox.train_step, donate=False)
OPTIMIZERS = {
    "adamw": lambda: optax.adamw(1e-2, weight_decay=0.1),
    "adafactor": lambda: adafactor(momentum=0.9, weight_decay=0.1),
    "clip, lion": lambda: optax.chain(optax.clip_by_global_norm(0.1), optax.lion(1e-2)),
    "lamb": lambda: optax.lamb(1e-2),
    "optax's adafactor": lambda: optax.adafactor(1e-2, min_dim_size_to_factor=4),
    "offload": lambda: ox.offload(optax.adam(1e-2), min_bytes=8),
    "fuse": lambda: ox.fuse(optax.adam(1e-2)),
    "prodigy": lambda: optax.contrib.prodigy(),
    "schedule-free": lambda: optax.contrib.schedule_free_adamw(1e-2),
}


@jax.custom_vjp
def spoil(leaf, term):
    return leaf


spoil.defvjp(lambda leaf, term: (leaf, term), lambda term, grad: (grad + term, None))


def spoiled_loss(params, to_loss, to_gradient):
    """Adds one number to the loss, and an array to the gradient of the stacked kernels."""

    def body(x, layers):
        rows = layers, to_gradient
        return scan(x, rows, lambda x, row: layer(x, row[0] | {"kernel": spoil(row[0]["kernel"], row[1])}))

    return loss_of(body)(params, TOKENS) + to_loss


def spoiling(loss=0.0, gradient=0.0, at=(1, 2, 3)):
    return jnp.float32(loss), jnp.zeros((LAYERS, 8, 8)).at[at].set(gradient)


def floats(tree):
    return [np.asarray(leaf) for leaf in jax.tree.leaves(tree) if jnp.issubdtype(leaf.dtype, jnp.inexact)]


def is_finite(tree):
    return all(np.isfinite(leaf.astype(np.float32)).all() for leaf in floats(tree))


@pytest.mark.parametrize("mode", ["auto", pytest.param(False, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", slow_but(OPTIMIZERS, "adamw", "adafactor", "clip, lion"))
def test_a_bad_batch_costs_one_step(name, mode):
    tx = OPTIMIZERS[name]()
    step = ox.train_step(spoiled_loss, tx, donate=False, in_backward=mode)
    params, state, _ = step(weights(), tx.init(weights()), *spoiling())
    for bad in (np.inf, -np.inf, np.nan):
        same, same_state, loss = step(params, state, *spoiling(loss=bad))
        np.testing.assert_equal(float(loss), bad)
        assert_equal(same, params)
        for new, old in zip(floats(same_state), floats(state), strict=True):
            assert new.ndim == 0 or np.array_equal(new, old)

        new, new_state, loss = step(params, state, *spoiling(gradient=bad))
        assert is_finite((new, new_state, loss))
        np.testing.assert_array_equal(new["layers"]["kernel"][1], params["layers"]["kernel"][1])
        expected = plain_step(spoiled_loss, tx)(new, new_state, *spoiling()) if np.isnan(bad) else None
    assert is_finite(expected)
    assert_close(step(new, new_state, *spoiling()), expected, rtol=2e-4, atol=2e-6)


SGD_STEP = ox.train_step(spoiled_loss, optax.sgd(0.5), donate=False)
SGD_STATE = optax.sgd(0.5).init(weights())


@pytest.mark.filterwarnings("ignore:train_step has skipped")
@given(st.sampled_from([np.nan, np.inf, -np.inf]), st.tuples(*(st.integers(0, size - 1) for size in (LAYERS, 8, 8))))
def test_only_the_layer_with_a_bad_entry_stands_still(bad, at):
    kernels = np.array(SGD_STEP(weights(), SGD_STATE, *spoiling())[0]["layers"]["kernel"])
    assert not np.array_equal(kernels[at[0]], weights()["layers"]["kernel"][at[0]])
    kernels[at[0]] = weights()["layers"]["kernel"][at[0]]
    np.testing.assert_array_equal(SGD_STEP(weights(), SGD_STATE, *spoiling(0, bad, at))[0]["layers"]["kernel"], kernels)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
@pytest.mark.parametrize("name", TRANSFORMATIONS)
def test_every_transformation_stays_finite(name, dtype):
    def loss(params, factor):
        return factor * sum(jnp.sum(jnp.sin(leaf.astype(jnp.float32))) for leaf in jax.tree.leaves(params))

    shapes = {"first": {"kernel": (10, 8), "bias": (8,)}, "second": {"kernel": (8, 8), "bias": (8,)}}
    params, tx = weights(shapes, dtype=dtype), TRANSFORMATIONS[name]()
    step, state = ox.train_step(loss, tx), tx.init(params)
    for factor in (1.0, np.inf, 1.0, np.nan, np.nan, 1.0, 1.0):
        params, state, _ = step(params, state, jnp.float32(factor))
    assert is_finite((params, state))


def test_large_leaves_are_skipped_too_under_vmap_and_differentiation():
    """They have forms of their own on a CPU."""
    tx, kernel = optax.adam(0.1), weights((128, 128))

    def loss(kernel, x):
        return jnp.sum(jnp.tanh(x @ kernel))

    def moments(make_step, x):
        new, state, _ = make_step(loss, tx)(kernel, tx.init(kernel), x)
        return new, state[0].mu, state[0].nu

    good = weights((2, 128), seed=1)
    bad = good.at[0, 0].set(np.inf)  # the loss stays finite
    still = kernel, jnp.zeros_like(kernel), jnp.zeros_like(kernel)
    assert_equal(moments(KEEPING_STEP, bad), still)
    both = jax.vmap(lambda x: moments(KEEPING_STEP, x))(jnp.stack([bad, good]))
    assert_close(both, jax.tree.map(lambda *own: jnp.stack(own), still, moments(plain_step, good)), atol=1e-5)
    slopes = [jax.grad(lambda x, own=own: moments(own, x)[1].sum())(good) for own in (KEEPING_STEP, plain_step)]
    assert_close(*slopes, atol=1e-4)


def test_propagate_is_the_plain_step():
    step = ox.train_step(spoiled_loss, optax.sgd(0.5), on_nonfinite="propagate")
    assert np.isnan(step(weights(), SGD_STATE, *spoiling(gradient=np.nan))[0]["layers"]["kernel"]).sum() == 1
    with pytest.raises(ValueError, match="on_nonfinite"):
        ox.train_step(spoiled_loss, optax.sgd(0.5), on_nonfinite="ignore")


GUARDS = {
    "skip_spikes": (ox.skip_spikes, lambda state: ox.metrics(state)["spikes/skipped"]),
    "apply_if_finite": (lambda tx: optax.apply_if_finite(tx, 5), lambda state: state.total_notfinite),
    "accumulate": (lambda tx: ox.accumulate(tx, 2), lambda state: ox.metrics(state)["accumulate/skipped"]),
}


@pytest.mark.parametrize("name", slow_but(GUARDS, "skip_spikes"))
def test_a_guard_inside_still_counts_the_bad_batches(name):
    guard, count = GUARDS[name]
    tx = guard(optax.sgd(0.1))
    step, params, state = ox.train_step(spoiled_loss, tx), weights(), tx.init(weights())
    for args in (spoiling(loss=np.inf), spoiling(gradient=np.nan)):
        params, state, _ = step(params, state, *args)
    assert count(state) == 2
    assert_equal(params, weights())


def test_monitor_shows_the_bad_gradient_and_zero_nans_drops_single_entries():
    def loss(w):
        return jnp.sum(spoil(w, jnp.array([np.nan, 0.0])))

    tx = ox.monitor(optax.sgd(1.0))
    found = ox.metrics(ox.train_step(loss, tx)(jnp.ones(2), tx.init(jnp.ones(2)))[1])
    assert not np.isfinite(found["health/grad_norm/default"])
    tx = optax.chain(optax.zero_nans(), optax.sgd(1.0))
    assert ox.train_step(loss, tx)(jnp.ones(2), tx.init(jnp.ones(2)))[0].tolist() == [1, 0]


def test_replicas_skip_together_when_one_has_a_bad_loss():
    tx, mesh = optax.sgd(1.0), jax.make_mesh((4,), ("data",), axis_types=(jax.sharding.AxisType.Auto,))
    step = ox.train_step(lambda w, term: jnp.sum(jax.lax.pcast(w, "data", to="varying")) + term[0], tx)
    mapped = jax.shard_map(
        lambda w, terms: step(w, tx.init(w), terms)[0], mesh=mesh, in_specs=(jax.P(), jax.P("data")), out_specs=jax.P()
    )
    assert jax.jit(mapped)(jnp.ones(2), jnp.zeros(4)).tolist() == [-3, -3]
    assert jax.jit(mapped)(jnp.ones(2), jnp.array([0, 0, np.inf, 0])).tolist() == [1, 1]


@pytest.mark.parametrize(
    ("rate", "loss", "gradient", "cause"),
    [
        (0.1, np.nan, 0.0, "the loss is not finite"),
        (0.1, 0.0, np.inf, 'the gradient of "b" is not finite'),
        (np.nan, 0.0, 0.0, "the optimizer's update is not finite"),
    ],
)
def test_a_run_that_keeps_skipping_says_so_and_why(rate, loss, gradient, cause):
    tx, params = optax.sgd(rate), {"a": jnp.ones(2), "b": jnp.ones(2)}
    step = ox.train_step(lambda own: jnp.sum(own["a"] + spoil(own["b"], jnp.float32(gradient))) + loss, tx)
    with warnings.catch_warnings(record=True, action="always") as caught:
        for _ in range(20):
            params, *_ = jax.block_until_ready(step(params, tx.init(params)))
    assert [str(own.message).partition(f", because {cause}")[0] for own in caught] == [
        "train_step has skipped 8 of the last 8 steps, and 8 in all",
        "train_step has skipped 16 of the last 16 steps, and 16 in all",
    ]
    assert (caught[0].category, caught[0].filename) == (RuntimeWarning, __file__)


def test_a_bad_batch_now_and_then_is_not_warned_of():
    tx, w = optax.sgd(0.1), jnp.ones(2)
    step = ox.train_step(lambda w, factor: factor * jnp.sum(w), tx)
    for index in range(60):
        w, *_ = step(w, tx.init(w), np.float32(np.nan if index % 3 == 0 else 1))
    np.testing.assert_allclose(w, 1 - 40 * 0.1, rtol=1e-5)


@pytest.mark.parametrize("name", slow_but(["adamw", "adafactor", "clip, lion"], "adamw"))
def test_the_guard_needs_no_memory_and_keeps_layers_in_their_loop(name):
    shapes = stacked(16) | {"embed": (1024, 128)}
    on, off = (report_of(scanned_loss, OPTIMIZERS[name](), shapes, on_nonfinite=own) for own in ("skip", "propagate"))
    assert (on.in_backward, on.backward_passes) == (off.in_backward, 1)
    assert on.temp_bytes <= off.temp_bytes + 0.02 * on.param_bytes


def test_the_guard_adds_no_transfer_of_offloaded_state():
    def transfers(mode):
        tx = OPTIMIZERS["offload"]()
        traced = ox.train_step(scanned_loss, tx, on_nonfinite=mode).trace(weights(), tx.init(weights()), TOKENS)
        return sum(equation.primitive.name == "device_put" for equation in equations_in(traced.jaxpr))

    assert transfers("skip") == transfers("propagate") > 0


@pytest.mark.parametrize("name", slow_but(["optax's adafactor", "adamw"], "optax's adafactor"))
def test_the_guard_takes_a_state_that_is_sharded_otherwise_than_its_next_value(name):
    def loss(kernel, x):
        return jnp.sum(jnp.sin(kernel) * x)

    tx, kernel = OPTIMIZERS[name](), weights((128, 128))
    expected, state = plain_step(loss, tx)(kernel, tx.init(kernel), 1.0)[0], tx.init(kernel)
    with jax.set_mesh(jax.make_mesh((4,), ("data",), axis_types=(jax.sharding.AxisType.Explicit,))):
        step, kernel = ox.train_step(loss, tx), jax.device_put(kernel, jax.P("data"))
        state = jax.device_put(state, jax.P())
        with warnings.catch_warnings(action="ignore"):  # such a state cannot be donated
            kernel, state, _ = step(kernel, state, 1.0)
            kernel, state, _ = step(kernel, state, np.inf)
    assert_close(kernel, expected, atol=1e-6)


def test_complex_and_weakly_typed_leaves_keep_their_types():
    tx, params = optax.sgd(0.1, momentum=0.5), {"complex": jnp.ones(2**13, jnp.complex64), "weak": jnp.asarray(1.0)}

    def loss(params, factor):
        return factor * (jnp.sum(jnp.abs(params["complex"])) + params["weak"])

    ours, plain = (make(loss, tx)(params, tx.init(params), np.nan) for make in (KEEPING_STEP, plain_step))
    assert jax.tree.map(jax.typeof, ours) == jax.tree.map(jax.typeof, plain)
    assert_equal(ours[0], params)
