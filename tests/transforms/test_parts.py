"""`Axes(parts=...)`: a fused leaf steps as its parts would as separate leaves."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.sharding import AxisType

import optaxext as ox
from tests.helpers import assert_close, assert_equal, gradients_like, random_tree, train
from tests.runs import temporary_bytes

RULES = {
    "adafactor": lambda axes: ox.adafactor(0.1, momentum=0.9, weight_decay=0.1, axes=axes),
    "adafactor-int8": lambda axes: ox.adafactor(0.1, momentum=0.9, dtype_momentum="int8", axes=axes),
    "came": lambda axes: ox.came(1e-3, axes=axes),
    "normuon": lambda axes: ox.normuon(0.1, matrices="**", axes=axes),
    "sinkgd": lambda axes: ox.sinkgd(0.1, matrices="**", axes=axes),
    "presets.torch": lambda axes: ox.presets.torch(axes=axes),
    "links": lambda axes: optax.chain(
        ox.clip_by_history(warmup_steps=1, axes=axes),
        ox.scale_by_factored_moments(axes=axes),
        ox.clip_by_rms(0.5, axes=axes),
        ox.scale_by_parameter_rms(axes=axes),
    ),
}
QKV = ox.Axes(rows=0, cols=1, parts=(32, 32, 32))


def problem(shape=(32, 96), axis=1, sizes=(32, 32, 32), steps=3):
    """The last part's gradient is 30 times the others'."""
    factor = np.repeat([1.0] * (len(sizes) - 1) + [30.0], sizes).astype(np.float32)
    factor = np.expand_dims(factor, [own for own in range(len(shape)) if own != axis])
    params = random_tree({"qkv": shape})
    return params, [{"qkv": own["qkv"] * factor} for own in gradients_like(params, steps)]


def separately(tx, params, gradients, axis=1, sizes=(32, 32, 32)):
    def apart(tree):
        return dict(zip("qkvo", np.split(np.asarray(tree["qkv"]), np.cumsum(sizes)[:-1], axis), strict=False))

    final = train(tx, apart(params), list(map(apart, gradients)))[0]
    return np.concatenate([final[name] for name in "qkvo"[: len(sizes)]], axis)


@pytest.mark.parametrize("name", RULES)
def test_a_fused_kernel_steps_as_three_matrices(name):
    params, gradients = problem()
    expected = separately(RULES[name](ox.Axes(rows=0, cols=1)), params, gradients)
    assert_close(train(RULES[name](QKV), params, gradients)[0], expected, atol=2e-6)


@pytest.mark.slow
@settings(max_examples=10)
@given(
    st.sampled_from(["adafactor", "normuon", "links"]),
    st.lists(st.integers(1, 6), min_size=2, max_size=4),
    st.sampled_from(
        [
            ((None,), {}),
            ((5, None), {"min_size": 4}),
            ((None, 5), {"rows": 1, "cols": 0}),
            ((2, 5, None), {"stack": 0, "min_size": 2}),
            ((5, None, 3), {"rows": 0, "cols": (1, 2)}),
            ((5, None, 2), {"stack": 2, "rows": 0, "cols": 1}),
        ]
    ),
)
def test_parts_of_any_size_and_along_any_axis_step_as_separate_leaves(name, sizes, case):
    shape, axis = tuple(size or sum(sizes) for size in case[0]), case[0].index(None)
    params, gradients = problem(shape, axis, sizes)
    expected = separately(RULES[name](ox.Axes(**case[1])), params, gradients, axis, sizes)
    assert_close(train(RULES[name](ox.Axes(**case[1], parts=sizes)), params, gradients)[0], expected, atol=1e-5)


def test_flags_of_decay_follow_their_columns():
    flags = np.arange(96)[None] < 40
    tx, params = (
        ox.sinkgd(1.0, matrices="**", weight_decay=0.5, weight_decay_mask={"qkv": flags}, axes=QKV),
        problem()[0],
    )
    assert_close(train(tx, params, [{"qkv": jnp.zeros((32, 96))}])[0], params["qkv"] * np.where(flags, 0.5, 1))


def test_a_report_shows_each_part_and_counts_its_state():
    params = {"qkv": linen.Partitioned(jnp.zeros((32, 48)), ("in", "out"))}
    tx = ox.adafactor(0.1, axes=ox.Axes(min_size=16, parts=(32, 8, 8)))
    leaf = ox.describe(tx, params).leaves["qkv"]
    assert (leaf.factoring, leaf.state_bytes) == ("32 x 32 + full + full", 4 * (32 + 32 + 2 * 32 * 8))
    assert tx.init(params).moments.cols["qkv/0"].names == ("out",)


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize(("sizes", "spec"), [((64, 16, 16), jax.P("y")), ((90, 3, 3), jax.P())])
def test_parts_are_sharded_as_their_leaf_is_if_the_devices_divide_them(kind, sizes, spec):
    tx, (params, gradients) = RULES["adafactor"](ox.Axes(rows=0, cols=1, parts=sizes)), problem(steps=1)
    sharding = jax.NamedSharding(jax.make_mesh((2, 4), ("x", "y"), (kind, kind)), jax.P("x", "y"))
    placed = jax.device_put((params, gradients), sharding)
    for state in (ox.state_shardings(tx, placed[0]), jax.tree.map(lambda leaf: leaf.sharding, tx.init(placed[0]))):
        assert state.moments.cols["qkv/1"].is_equivalent_to(sharding.update(spec=spec), 1)
        assert state.moments.rows["qkv/1"].is_equivalent_to(sharding.update(spec=jax.P("x")), 1)
    final = train(tx, *placed)[0]
    assert final["qkv"].sharding.is_equivalent_to(sharding, 2)
    assert_close(final, train(tx, params, gradients)[0], atol=1e-6)


def test_a_checkpoint_resumes_under_a_new_name_and_refuses_other_parts(tmp_path):
    tx, (params, gradients) = RULES["adafactor-int8"](QKV), problem(steps=1)
    state = train(tx, params, gradients)[1]
    with ox.checkpoint.Checkpointer(tmp_path) as checkpointer:
        checkpointer.save(1, state, force=True)
        assert_equal(checkpointer.restore(tx.init({"fused": params["qkv"]}), rename={"qkv": "fused"}), state)
        with pytest.raises(ValueError, match="qkv"):
            checkpointer.restore(RULES["adafactor-int8"](ox.Axes(rows=0, cols=1)).init(params))
    with pytest.raises(ValueError, match='does not fit "qkv/0"'):
        RULES["adafactor-int8"](ox.Axes(rows=0, cols=1, parts=(48, 48))).update(params, state, params)


def test_a_preconditioned_window_measures_each_part_by_its_own_moments():
    def angle(axes, arrange):
        tx = ox.accumulate(ox.adafactor(0.1, axes=axes), 2, precondition=True, measure=True)
        params, gradients = problem(steps=4)
        return ox.metrics(train(tx, arrange(params), list(map(arrange, gradients)))[1])["accumulate/angle"]

    expected = angle(ox.Axes(rows=0, cols=1), lambda tree: jnp.split(tree["qkv"], 3, 1))
    assert_close(angle(QKV, lambda tree: tree), expected)


@pytest.mark.slow
@pytest.mark.lenient
@pytest.mark.parametrize("name", ["adafactor", "normuon"])
def test_a_scanned_fused_kernel_steps_inside_the_backward_pass(name):
    def loss(params, x):
        def layer(x, kernel):
            q, k, v = jnp.split(x @ kernel, 3, -1)
            return x + jnp.tanh(q * k) * v, None

        return jnp.mean(jax.lax.scan(layer, x, params["qkv"])[0] ** 2)

    params, x = random_tree({"qkv": (16, 64, 192)}, scale=0.05), random_tree((4, 64), 1)
    tx = RULES[name](ox.Axes(stack=0, rows=1, cols=2, parts=(64, 64, 64)))
    expected = train(tx, params, [jax.grad(loss)(params, x)])[0]
    step = ox.train_step(loss, tx, in_backward=True)
    report = ox.describe_step(step, params, tx.init(params), x)
    assert report.in_backward == ("qkv",)
    assert report.temp_bytes < 0.6 * report.param_bytes
    assert_close(step(params, tx.init(params), x)[0], expected, atol=1e-4)


@pytest.mark.slow
def test_the_copies_of_parts_do_not_grow_with_the_number_of_leaves():
    params = {f"qkv{number}": jax.ShapeDtypeStruct((512, 1536), jnp.float32) for number in range(12)}
    assert temporary_bytes(ox.adafactor(0.1, axes=ox.Axes(parts=(512,) * 3)), params) < 7 * 4 * 512 * 1536


def test_a_part_never_shares_its_state_with_another_leaf():
    with pytest.raises(ValueError, match='share its state with the leaf "w/0"'):
        ox.adafactor(axes={"w": ox.Axes(parts=(2, 2))}).init({"w": jnp.ones(4), "w/0": jnp.ones(2)})


def test_fuse_changes_no_result_of_leaves_with_parts():
    params = random_tree(dict.fromkeys("abc", (32, 96)))
    tx, gradients = RULES["adafactor"](QKV), gradients_like(params, 1)
    assert ox.describe(ox.fuse(tx), params).buckets
    assert_close(train(ox.fuse(tx), params, gradients)[0], train(tx, params, gradients)[0], atol=1e-6)
