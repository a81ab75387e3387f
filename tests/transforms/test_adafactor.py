"""Adafactor's results: against Optax, against its own stages, and against the formulas in float64."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import optaxext as ox
from tests import reference
from tests.helpers import assert_close, random_tree
from tests.reference import GRADIENT_KINDS, assert_follows, problem
from tests.runs import runner, temporary_bytes

SMALL = ox.Axes(min_size=2)


def test_defaults_equal_optax():
    shapes = {"scalar": (), "narrow": (127, 130), "matrix": (130, 128), "kernel": (128, 2, 128)}
    params, grads = problem("usual", {name: shape or (1,) for name, shape in shapes.items()})
    params["scalar"], grads["scalar"] = params["scalar"][0], grads["scalar"][:, 0]
    ours, state = runner(ox.adafactor(1e-2))(params, grads)
    assert_follows(ours, runner(optax.adafactor(1e-2))(params, grads)[0], params, 2e-5)
    assert set(state.moments.rows) == {"matrix", "kernel"}


def test_the_chain_of_stages_equals_the_whole():
    axes = {"kernel": ox.Axes(rows=1, cols=(2, 3), stack=0), "**": SMALL}
    stages = optax.chain(
        ox.scale_by_factored_moments(decay_rate=0.6, axes=axes),
        ox.clip_by_rms(0.8, axes=axes),
        ox.scale_by_parameter_rms(0.3, axes=axes),
        optax.scale_by_learning_rate(1e-2),
    )
    whole = ox.adafactor(1e-2, decay_rate=0.6, clipping_threshold=0.8, min_parameter_scale=0.3, axes=axes)
    run_stages, run_whole = runner(stages), runner(whole)
    for kind in GRADIENT_KINDS:
        params, grads = problem(kind)
        assert_follows(run_stages(params, grads)[0], run_whole(params, grads)[0], params, 2e-5)


@st.composite
def layouts(draw):
    shape = tuple(draw(st.lists(st.integers(1, 5), min_size=1, max_size=4)))
    roles = [draw(st.sampled_from(["stack", "none", "rows", "cols"])) for _ in shape]
    if len(shape) > 1 and draw(st.integers(0, 3)) != 3:
        roles = draw(st.permutations(["rows", "cols", *roles[2:]]))
    axes = {name: tuple(i for i, role in enumerate(roles) if role == name) for name in ("rows", "cols", "stack")}
    return shape, axes if axes["rows"] and axes["cols"] else {"stack": axes["stack"]}


OPTIONS = st.fixed_dictionaries(
    {
        "decay_rate": st.floats(0.1, 1.0),
        "decay_offset": st.integers(0, 5),
        "max_decay": st.floats(0.5, 1.0),
        "eps": st.sampled_from([1e-30, 1e-8]),
        "clipping_threshold": st.floats(0.3, 3.0) | st.none(),
        "multiply_by_parameter_scale": st.booleans(),
        "min_parameter_scale": st.sampled_from([1e-3, 0.5]),
        "momentum": st.none() | st.floats(0.0, 0.95),
        "momentum_before_rate": st.booleans(),
        "weight_decay": st.sampled_from([0.1, 0.0]),
    }
)


@settings(max_examples=25)
@given(layouts(), OPTIONS, st.sampled_from(GRADIENT_KINDS))
def test_any_shape_axes_and_options_follow_the_formulas(layout, options, kind):
    shape, roles = layout
    params, grads = problem(kind, {"w": shape})
    axes = ox.Axes(**roles, factored="rows" in roles)
    ours = runner(ox.adafactor(ox.schedules.inverse_sqrt(0.1, 4), axes=axes, **options))(params, grads)[0]
    expected = reference.adafactor(
        params["w"], grads["w"], lambda t: 0.1 * min(t / 4, (4 / t) ** 0.5), **roles, **options
    )
    scale = np.abs(expected - params["w"]).max()
    np.testing.assert_allclose(ours["w"], expected, rtol=3e-6, atol=1e-4 * scale)


def test_no_rate_means_the_relative_step():
    params, tx = {"w": jnp.full(3, 2.0)}, ox.adafactor()
    state = tx.init(params)
    late = state._replace(moments=state.moments._replace(count=jnp.int32(39_999)))
    for start, rate in ((state, 1e-2), (late, 5e-3)):
        updates, after = tx.update(params, start, params)
        assert_close((updates["w"], after.learning_rate), (np.full(3, -2 * rate), rate))


def test_stacked_layers_step_as_separate_leaves():
    params, grads = problem("spiky", {"0": (6, 5), "1": (6, 5)})
    params["0"] *= 0.01
    apart = runner(optax.adafactor(1e-2, min_dim_size_to_factor=2))(params, grads)[0]
    run = runner(ox.adafactor(1e-2, axes=ox.Axes(stack=0, min_size=2)))
    stacked = run(np.stack(list(params.values())), np.stack(list(grads.values()), axis=1))[0]
    assert_follows(dict(zip(params, stacked, strict=True)), apart, params, 2e-5)


def test_a_kernel_split_into_heads_steps_as_the_flat_matrix():
    params, grads = problem("usual", {"w": (6, 12)})
    flat = runner(optax.adafactor(1e-2, min_dim_size_to_factor=2))(params, grads)[0]
    run = runner(ox.adafactor(1e-2, axes=ox.Axes(rows=0, cols=(1, 2))))
    split = run(params["w"].reshape(6, 3, 4), grads["w"].reshape(-1, 6, 3, 4))[0]
    assert_follows({"w": split.reshape(6, 12)}, flat, params, 2e-5)


def test_the_first_matching_rule_sets_a_leafs_axes():
    params = random_tree({"query": {"kernel": (6, 3, 4)}, "mlp": {"kernel": (6, 3, 4)}, "other": (6, 3, 4)})
    axes = {"query/*": ox.Axes(rows=0, cols=(1, 2)), re.compile("kernel$"): ox.Axes(stack=0, min_size=2)}
    shapes = jax.tree.map(jnp.shape, ox.adafactor(axes=axes).init(params).moments)
    assert shapes.rows == {"query/kernel": (6,), "mlp/kernel": (6, 3)}
    assert shapes.cols == {"query/kernel": (3, 4), "mlp/kernel": (6, 4)}
    assert shapes.full == {"other": (6, 3, 4)}


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(
    "options",
    [{}, {"multiply_by_parameter_scale": False}, {"momentum": 0.9, "dtype_momentum": "bfloat16", "weight_decay": 0.1}],
    ids=["default", "unscaled", "momentum"],
)
def test_a_step_stores_nothing_of_a_parameters_size(options, dtype):
    params = {name: jax.ShapeDtypeStruct((2048, 1024), dtype) for name in "ab"}
    assert temporary_bytes(ox.adafactor(1e-2, **options), params) < 2**20


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"decay_rate": -0.8}, "pass 0.8, or use presets.transformers"),
        ({"clipping_threshold": 0}, "clipping_threshold must lie in (0, inf), got 0"),
        ({"momentum": 1.5}, "momentum must lie in [0, 1), got 1.5"),
        ({"learning_rate": "1e-3"}, "learning_rate must be a number, got '1e-3'"),
        ({"learning_rate": float("nan")}, "learning_rate"),
        ({"decay_offset": 0.5}, "decay_offset"),
        ({"max_decay": 1.1}, "max_decay"),
        ({"eps": (1e-30, 1e-3)}, "eps must be a number"),
        ({"min_parameter_scale": -1}, "min_parameter_scale"),
        ({"multiply_by_parameter_scale": "no"}, "multiply_by_parameter_scale"),
        ({"dtype_momentum": "bf16"}, "dtype_momentum"),
        ({"weight_decay": -0.1}, "weight_decay"),
        ({"weight_decay_mask": 3}, "weight_decay_mask"),
        ({"axes": (0, 1)}, "axes must be an Axes"),
        ({"backend": "palas"}, "Did you mean 'pallas'?"),
    ],
)
def test_a_bad_setting_is_refused_at_once(options, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        ox.adafactor(**options)


def test_a_mask_that_takes_the_tree_for_a_path_is_refused():
    tx = ox.adafactor(1.0, weight_decay=0.1, weight_decay_mask=lambda path: "bias" not in path)
    with pytest.raises(ValueError, match="lambda path, leaf"):
        tx.init({"dense": {"bias": jnp.ones(2)}})
