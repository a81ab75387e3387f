"""`normuon` and `sinkgd`."""

import functools
import json
import pathlib
import re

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
from tests.data import record_optimizers as recording
from tests.helpers import assert_close, random_tree
from tests.runs import runner

RECORDED = json.loads(pathlib.Path(recording.__file__).with_name("optimizer_references.json").read_text())
RULES = {
    "normuon": functools.partial(ox.normuon, matrices="**"),
    "stateless": functools.partial(ox.normuon, matrices="**", momentum=None),
    "sinkgd": functools.partial(ox.sinkgd, matrices="**"),
}
UPDATE_RMS = {"normuon": 0.2, "stateless": 1.0, "sinkgd": 1.0}

each_rule = pytest.mark.parametrize("rule", RULES)


def moved(tx, grads):
    """From zero, after a step for each of `grads`."""
    return runner(tx)({"w": jnp.zeros(grads.shape[1:], grads.dtype)}, {"w": grads})[0]["w"]


@functools.cache
def first_step(rule):
    tx = RULES[rule](1.0)
    return jax.jit(lambda grad: tx.update({"w": grad}, tx.init({"w": grad}))[0]["w"])


@pytest.mark.parametrize("recorded", RECORDED["normuon"], ids=lambda recorded: str(recorded["options"]))
def test_normuon_follows_pytorch_optimizer(recorded):
    # Its updates have an RMS of 0.2 at a momentum of 0 too.
    factor = 0.2 / UPDATE_RMS["stateless" if recorded["options"] == {"momentum": None} else "normuon"]
    run = runner(ox.normuon(factor * recording.RATE, matrices="**", **recorded["options"]))
    for kind, expected in recorded["moved"].items():
        params, grads = recording.problem(kind, recording.MATRICES)
        for name, final in run(params, grads)[0].items():
            np.testing.assert_allclose((final - params[name]).ravel(), expected[name], atol=5e-7)


@pytest.mark.parametrize("recorded", RECORDED["sinkgd"], ids=lambda recorded: str(recorded["options"]))
def test_sinkgd_follows_axolotl(recorded):
    run = runner(ox.sinkgd(1 / UPDATE_RMS["sinkgd"], matrices="**", **recorded["options"]))
    for kind, expected in recorded["moved"].items():
        params, grads = recording.problem(kind, recording.MATRICES)
        for name, final in run(params, grads)[0].items():
            np.testing.assert_allclose((params[name] - final).ravel(), expected[name], atol=1e-4)


@pytest.mark.parametrize("is_traced", [False, True])
def test_sinkgd_balances_a_large_stack_as_numpy_does(is_traced):
    grads = np.random.default_rng(0).lognormal(size=(2, 512, 512))
    expected = grads
    for axis in (1, 2) * 3:
        expected = expected / np.sqrt(np.mean(expected**2, axis, keepdims=True))

    def update(params, iterations):
        tx = ox.sinkgd(1.0, matrices="**", iterations=iterations, axes=ox.Axes(stack=0))
        return tx.update(params, tx.init(params), params)[0]["up"]

    found = jax.jit(update, static_argnums=() if is_traced else 1)({"up": grads.astype(np.float32)}, 3)
    np.testing.assert_allclose(found, -expected, rtol=1e-4)


@each_rule
def test_stacked_and_split_kernels_step_as_plain_matrices(rule):
    grads = random_tree((3, 2, 6, 8)) * jnp.array([1e-3, 50.0]).reshape(1, 2, 1, 1)
    forms = {
        "first": (grads[:, 0], ox.Axes()),
        "second": (grads[:, 1], ox.Axes()),
        "stack": (grads, ox.Axes(stack=0)),
        "unnamed": (grads, ox.Axes()),
        "middle": (grads.swapaxes(1, 2), ox.Axes(stack=1)),
        "heads": (grads.reshape(3, 2, 6, 2, 4), ox.Axes(rows=1, cols=(2, 3), stack=0)),
        "merged": (grads.reshape(3, 2, 3, 2, 8), ox.Axes(rows=(1, 2), cols=3, stack=0)),
        "turned": (grads.mT, ox.Axes(rows=2, cols=1, stack=0)),
    }
    tx = RULES[rule](1.0, axes={name: axes for name, (_, axes) in forms.items()})
    steps = {name: own for name, (own, _) in forms.items()}
    final = runner(tx)({name: jnp.zeros(own.shape[1:]) for name, own in steps.items()}, steps)[0]
    apart = jnp.stack([final.pop("first"), final.pop("second")])
    final |= {"middle": final["middle"].swapaxes(0, 1), "turned": final["turned"].mT}
    for name, own in final.items():
        np.testing.assert_allclose(own.reshape(apart.shape), apart, atol=1e-4, err_msg=name)


@each_rule
def test_zeros_stay_zero_and_rank_one_stays_finite(rule):
    step, grad = first_step(rule), random_tree((6, 8))
    assert not step(0 * grad).any()
    holed = step(grad.at[2].set(0).at[:, 5].set(0))
    assert not holed[2].any()
    assert not holed[:, 5].any()
    assert np.count_nonzero(holed) == 5 * 7
    for narrow in (holed, step(jnp.outer(grad[:, 0], grad[0])), step((0 * grad).at[1, 1].set(3))):
        assert 0 < np.sqrt(np.mean(narrow**2)) < 1.01 * UPDATE_RMS[rule]
    assert np.isnan(step(grad.at[0, 0].set(jnp.inf))).any()


@each_rule
@given(st.integers(0, 1000), st.integers(-30, 30))
def test_the_step_has_a_fixed_rms_descends_and_ignores_the_gradients_size(rule, seed, exponent):
    grad = random_tree((6, 8), seed)
    step = first_step(rule)(grad * 10.0**exponent)
    assert np.sqrt(np.mean(step**2)) == pytest.approx(UPDATE_RMS[rule], rel=1e-4)
    assert np.vdot(step, grad) < 0
    assert_close(step, first_step(rule)(grad), atol=1e-3 * UPDATE_RMS[rule])


@each_rule
def test_other_leaves_step_as_under_adafactor(rule):
    shapes = {"embed": (8, 6), "head": (6, 8), "bias": (5,)}
    params, grads = recording.problem("spiky", shapes)
    options = {"axes": ox.Axes(min_size=4), "weight_decay": 0.1, "weight_decay_mask": "head"}
    expected = runner(ox.adafactor(1e-2, multiply_by_parameter_scale=False, **options))(params, grads)[0]
    assert_close(runner(RULES[rule](1e-2, matrices="bias", **options))(params, grads)[0], expected, atol=1e-6)


def matrices_under(tx, shapes):
    params = {path: jax.ShapeDtypeStruct(shape, jnp.float32) for path, shape in shapes.items()}
    return {path for path, leaf in ox.describe(tx, params).leaves.items() if leaf.matrix}


@pytest.mark.parametrize("optimizer", [ox.normuon, ox.sinkgd])
@pytest.mark.parametrize("path", ["tok/weight", "multi_head/query/kernel", "layers/norm/weight", "embed/embedding"])
@pytest.mark.parametrize("axes", [{}, {"axes": ox.Axes(rows=0, cols=1)}])
def test_no_role_is_guessed_from_a_name(optimizer, path, axes):
    with pytest.raises(ValueError, match=f'"{path}".*infer_axes.*matrices='):
        optimizer(1.0, **axes).init({path: jnp.ones((4, 6)), "gate": jnp.ones(4)})


def test_roles_come_from_the_model_whatever_the_names():
    def loss(params, tokens):
        return jnp.sum(jnp.tanh(params["up"][tokens] @ params["embed"]) @ params["w"])

    shapes = {"up": (9, 4), "embed": (4, 6), "w": (6, 9)}
    axes = ox.infer_axes(loss, random_tree(shapes), jnp.arange(3))
    assert matrices_under(ox.sinkgd(1.0, axes=axes), shapes) == {"embed"}


def test_a_selector_picks_the_matrices_and_stacked_vectors_are_no_matrices():
    shapes = {"layers/gain": (3, 6), "layers/up": (3, 4, 6), "head": (4, 6), "side": (4, 6)}
    tx = ox.normuon(1.0, matrices=["layers/**", "head"], axes={"layers/**": ox.Axes(stack=0)})
    assert matrices_under(tx, shapes) == {"layers/up", "head"}
    with pytest.raises(ValueError, match="matrices selects nothing"):
        matrices_under(ox.normuon(1.0, matrices="layer/**"), shapes)


def test_describe_shows_the_choice_and_the_state_of_a_matrix():
    params = {name: jax.ShapeDtypeStruct((128, 512), jnp.bfloat16) for name in ("up", "head")}
    sizes = {
        ox.sinkgd(1.0, matrices="up"): 0,
        ox.normuon(1.0, matrices="up", momentum=None): 4 * 512,
        ox.normuon(1.0, matrices="up", dtype_momentum="int8"): 4 * 512 + 1.125 * 128 * 512,
    }
    for tx, size in sizes.items():
        report = ox.describe(tx, params)
        assert (report.leaves["up"].state_bytes, report.leaves["head"].state_bytes) == (size, 4 * (128 + 512))
        assert re.search(r"head .* moments .*\n *up .* matrix ", str(report))


@each_rule
@pytest.mark.lenient
def test_injected_hyperparameters_change_nothing(rule):
    grads, options = random_tree((3, 6, 8)), {"momentum": None} if rule == "stateless" else {}
    injected = optax.inject_hyperparams(RULES[rule].func)(0.1, iterations=3, matrices="w", **options)
    assert_close(moved(injected, grads), moved(RULES[rule](0.1, iterations=3), grads), atol=1e-5)


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("layers", [8, 6])
def test_newton_schulz_gives_each_device_whole_matrices(kind, layers):
    mesh = jax.make_mesh((4, 2), ("data", "model"), (kind, kind))
    sharding, tx = NamedSharding(mesh, P(None, "data", "model")), ox.normuon(1.0, matrices="**", axes=ox.Axes(stack=0))
    grads = {"w": jax.device_put(random_tree((layers, 16, 48)), sharding)}
    text = jax.jit(tx.update).lower(grads, tx.init(grads)).compile().as_text()
    assert set(re.findall(r"= f32\[(?:1,)?([\d,]+)\]\S* dot\(", text)) == {"16,16", "16,48"}
    in_loop = [line for line in text.splitlines() if "while/body" in line]
    assert in_loop
    assert not [line for line in in_loop if re.search(r" all-\w+\(", line)]


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: ox.normuon(-1.0, matrices="**"), "learning_rate"),
        (lambda: ox.normuon(1.0, matrices="**", momentum=1.0), "momentum must lie in"),
        (lambda: ox.normuon(1.0, matrices="**", b2=1.0), "b2 must lie in"),
        (lambda: ox.normuon(1.0, matrices="**", nesterov="no"), "nesterov"),
        (lambda: ox.normuon(1.0, matrices="**", dtype_momentum="int16"), "dtype_momentum"),
        (lambda: ox.sinkgd(1.0, matrices="**", iterations=0), "iterations"),
        (lambda: ox.sinkgd(1.0, matrices=3), "matrices must be a selector"),
        (lambda: ox.sinkgd(1.0, matrices="**", weight_decay=-1), "weight_decay"),
    ],
)
def test_bad_settings_are_refused(build, message):
    with pytest.raises(ValueError, match=message):
        build()
