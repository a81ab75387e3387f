"""`restore(resize=True)`: parameters and all of their state follow a change of shape."""

import logging

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen
from hypothesis import given
from hypothesis import strategies as st
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import optaxext as ox
from tests.checkpoint.tools import abstract, assert_identical, saved, scrambled
from tests.helpers import assert_close, assert_equal, random_tree

pytestmark = pytest.mark.lenient

SMALL = ox.Axes(min_size=4)


def run_of(tx, shape, seed=0):
    params = random_tree({"embed": shape}, seed)
    return {"params": params, "opt_state": jax.jit(tx.init)(params)}


def stepped(tx, run, gradients):
    """The run after these steps, and each step's update."""

    def step(run, gradient):
        updates, state = tx.update({"embed": gradient}, run["opt_state"], run["params"])
        return {"params": optax.apply_updates(run["params"], updates), "opt_state": state}, updates["embed"]

    return jax.lax.scan(step, run, gradients)


def rms(array):
    return np.sqrt(np.mean(np.square(array), (-2, -1)))


SHAPE_PAIRS = st.lists(st.tuples(st.integers(0, 4), st.integers(0, 4)), min_size=1, max_size=3)


@given(SHAPE_PAIRS, st.sampled_from([np.float32, np.int32, jnp.bfloat16]))
def test_the_overlap_is_restored_and_the_rest_is_as_in_like(tmp_path_factory, sizes, dtype):
    before, after = zip(*sizes, strict=True)
    old, like = np.arange(np.prod(before)).reshape(before).astype(dtype), np.full(after, -1, dtype)
    restored = saved(tmp_path_factory.mktemp("run"), old).restore(like, resize=True)
    assert (restored.shape, restored.dtype) == (after, dtype)
    assert (like == -1).all()
    for index in np.ndindex(after):
        assert restored[index] == (old[index] if np.less(index, before).all() else -1)


def test_nothing_is_resized_unasked_and_the_error_names_the_remedy_that_works(tmp_path, caplog):
    tx = ox.adafactor(0.1, axes=SMALL)
    checkpointer, like = saved(tmp_path, run_of(tx, (3, 4))), run_of(tx, (6, 4))
    with pytest.raises(ValueError, match=r"(?s)has shape \(3, 4\).*Pass resize=True[^\n]*$"):
        checkpointer.restore(like)
    with pytest.raises(ValueError, match="Pass resize=True"):
        checkpointer.restore(like, missing="init")
    with pytest.raises(ValueError, match="resize"):
        checkpointer.restore(like, resize="yes")
    checkpointer.restore(like, resize=True)
    assert [record.levelno for record in caplog.records] == [logging.WARNING] * 3
    assert 'Resized "params/embed" from (3, 4) to (6, 4)' in caplog.text


@pytest.mark.parametrize(
    ("like", "message"),
    [
        (np.ones(12, np.float32), r"has shape \(3, 4\) in the checkpoint, but \(12,\) here$"),
        (np.ones((4, 4), np.float16), "which float16 cannot hold"),
        (jax.ShapeDtypeStruct((4, 4), np.float32), "has grown, and is abstract in like"),
    ],
)
def test_what_a_resize_cannot_mend_is_refused(tmp_path, like, message):
    with pytest.raises(ValueError, match=message):
        saved(tmp_path, np.ones((3, 4), np.float32)).restore(like, resize=True)


def test_moments_an_average_and_an_open_window_follow_through_fuse_and_a_rename(tmp_path):
    tx = ox.average_weights(ox.accumulate(ox.fuse(optax.adam(0.1)), 4), debias=True)
    old, new = (random_tree({name: (rows, 2), "other": (3, 2)}, rows) for name, rows in (("old", 3), ("new", 5)))
    state = scrambled(tx.init(old))
    plain = ox.average_weights(ox.accumulate(optax.adam(0.1), 4), debias=True)
    checkpointer = saved(tmp_path, state)
    before = checkpointer.restore(plain.init(old))
    fused = checkpointer.restore(tx.init(new), resize=True, rename={"old": "new"})
    after = saved(tmp_path / "again", fused).restore(plain.init(new))
    assert_equal(after.average["new"], np.r_[state.average["old"], new["new"][3:]])
    state, before, after = (own.inner for own in (state, before, after))  # the extension, which holds the accumulator
    for part in (lambda own: own.buffer, lambda own: own.inner[0].mu):
        assert_equal(part(after.inner)["new"], np.pad(part(before.inner)["old"], [(0, 2), (0, 0)]))
        assert_equal(part(after.inner)["other"], part(before.inner)["other"])
    assert_identical(after.inner.window, state.inner.window)
    nu = before.inner.inner[0].nu["old"]
    assert_close(after.inner.inner[0].nu["new"], np.r_[nu, [np.mean(nu, 0)] * 2])
    restarted = checkpointer.restore(plain.init(new), resize=True, rename={"old": "new"}, restart_corrections=True)
    assert (after.inner.inner[0].count, restarted.inner.inner.inner[0].count) == (7, 0)


@pytest.mark.parametrize("factory", [optax.adamw, optax.amsgrad, optax.rmsprop, optax.adagrad])
@pytest.mark.parametrize("shape", [(6, 3), (4, 5)])
def test_new_rows_and_columns_step_as_far_as_old_ones_under_optaxs_moments(tmp_path, factory, shape):
    tx = factory(1e-3)
    run, _ = stepped(tx, run_of(tx, (4, 3)), np.full((5000, 4, 3), 3, np.float32))
    run = saved(tmp_path, run).restore(run_of(tx, shape), resize=True)
    updates = np.abs(stepped(tx, run, np.full((100, *shape), 3, np.float32))[1])
    assert_close(updates[:, -1, -1].max(), updates[:, 0, 0].max(), rtol=0.01)


def test_boxes_shardings_and_keys_are_kept_and_an_abstract_state_serves(tmp_path):
    sharding = NamedSharding(Mesh(jax.devices()[:2], "x"), PartitionSpec("x"))
    tx, keys = ox.came(0.1, axes=SMALL), jax.random.split(jax.random.key(0), 5)
    old, new = (
        {"w": linen.Partitioned(jax.device_put(np.ones((n, 4), np.float32), sharding), ("x", None))} for n in (4, 6)
    )
    checkpointer = saved(tmp_path, [old, tx.init(old), keys[:2]])
    params, state, grown = checkpointer.restore([new, jax.eval_shape(tx.init, new), keys[2:]], resize=True)
    assert params["w"].value.sharding == sharding
    assert jax.tree.structure(state) == jax.tree.structure(jax.eval_shape(tx.init, new))
    assert_identical(grown, keys[np.array([0, 1, 4])])
    assert_identical(checkpointer.restore([old, tx.init(old), abstract(keys[:1])], resize=True)[2], keys[:1])


FACTORED = {
    "ours": lambda: ox.adafactor(0.1, axes=SMALL, multiply_by_parameter_scale=False, clipping_threshold=None),
    "optax": lambda: optax.adafactor(0.1, 4, multiply_by_parameter_scale=False, clipping_threshold=None),
}
RESHAPINGS = [
    ((4, 4), (6, 4)),
    ((4, 4), (4, 6)),
    ((6, 5), (4, 5)),
    ((3, 5), (6, 5)),
    ((6, 5), (3, 5)),
    ((6, 4, 5), (6, 7, 5)),
    ((4, 4, 4), (5, 4, 4)),
]


@pytest.mark.slow
@pytest.mark.parametrize("name", FACTORED)
@pytest.mark.parametrize(("before", "after"), RESHAPINGS)
def test_factors_keep_their_meaning_where_the_new_shape_is_factored_otherwise(tmp_path, name, before, after):
    """A constant gradient that is an outer product is its own root mean square, however it is factored."""
    tx, gradient = FACTORED[name](), np.ones((), np.float32)
    for axis, size in enumerate(map(max, before, after)):
        gradient = np.multiply.outer(gradient, np.float32(1 + 0.5 * np.sin((axis + 1) * np.arange(size))))
    old, new, both = (tuple(map(slice, shape)) for shape in (before, after, map(min, before, after)))
    run, _ = stepped(tx, run_of(tx, before), np.stack([gradient[old]] * 300))
    run = saved(tmp_path, run).restore(run_of(tx, after), resize=True)
    update = stepped(tx, run, gradient[new][None])[1][0][both]
    # Rows that come or go change the mean of the row factor, which scales a whole matrix.
    assert_close(update, np.full(update.shape, -0.1), rtol=0.25)
    assert np.ptp(update) < 2e-3


def test_optaxs_factors_without_their_parameter_are_refused_if_either_axis_could_have_grown(tmp_path):
    tx = FACTORED["optax"]()
    checkpointer = saved(tmp_path, run_of(tx, (4, 4))["opt_state"])
    with pytest.raises(ValueError, match="does not show which axis was resized"):
        checkpointer.restore(run_of(tx, (6, 4))["opt_state"], resize=True)


@pytest.mark.parametrize("shape", [(7, 32), (4, 35), (3, 20)])
def test_int8_momentum_keeps_its_values_in_the_same_or_other_blocks(tmp_path, shape):
    tx = ox.adafactor(0.1, momentum=0.9, dtype_momentum="int8")

    def momentum(state):
        codes, scales = np.float64(state.momentum_codes["embed"]), np.float64(state.momentum_scales["embed"])
        return codes * np.abs(codes) * np.kron(scales, np.ones(np.floor_divide(codes.shape, scales.shape)))

    state = scrambled(run_of(tx, (4, 32))["opt_state"])
    state.momentum_codes["embed"] = np.random.default_rng(0).integers(-127, 128, (4, 32), np.int8)
    restored = saved(tmp_path, state).restore(run_of(tx, shape)["opt_state"], resize=True)
    expected = np.pad(momentum(state), [(0, 9)] * 2)[: shape[0], : shape[1]]
    assert_close(momentum(restored), expected, rtol=1e-6, atol=0 if shape[1] == 32 else np.abs(expected).max() / 126)


@pytest.mark.slow
@pytest.mark.parametrize("rows", [32, 8])
@pytest.mark.parametrize(
    "make",
    [
        lambda axes: ox.adafactor(1e-3, axes=axes, momentum=0.9, dtype_momentum="int8"),
        lambda axes: ox.came(1e-3, axes=axes, b3=0.999),
        lambda axes: ox.normuon(1e-3, axes=axes, matrices="embed", dtype_momentum="int8"),
        lambda axes: optax.adafactor(1e-3, axes.min_size),
    ],
    ids=["adafactor", "came", "normuon", "optax"],
)
def test_late_in_a_run_new_rows_step_about_as_far_as_old_ones(tmp_path, make, rows):
    tx = make(ox.Axes(min_size=16))
    run, _ = stepped(tx, run_of(tx, (rows, 32)), random_tree((2000, rows, 32)))
    run = saved(tmp_path, run).restore(run_of(tx, (rows + 9, 32)), resize=True)
    updates = np.asarray(stepped(tx, run, random_tree((20, rows + 9, 32), 5))[1])
    old, new = rms(updates[:, :rows]), rms(updates[:, rows:])
    assert new.max() < 1.5 * old.max()
    assert new[-1] > old[-1] / 2
    assert old.max() < 1.5e-3


@pytest.mark.parametrize("axes", [ox.Axes(stack=0, min_size=4), ox.Axes(rows=0, cols=(1, 2)), ox.Axes(rows=0, cols=1)])
def test_named_axes_keep_their_factors_at_any_size(tmp_path, axes):
    tx = ox.adafactor(0.1, axes=axes)
    old = scrambled(run_of(tx, (4, 5, 6)))
    new = saved(tmp_path, old).restore(run_of(tx, (7, 5, 6)), resize=True)
    for before, after in zip(*(jax.tree.leaves(run["opt_state"]) for run in (old, new)), strict=True):
        assert_equal(after[tuple(map(slice, before.shape))], before)
