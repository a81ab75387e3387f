import json
import pathlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import optaxext as ox
from tests import reference
from tests.data import record_optimizers as recording
from tests.helpers import assert_close, random_tree
from tests.runs import runner, temporary_bytes

RECORDED = json.loads(pathlib.Path(recording.__file__).with_name("optimizer_references.json").read_text())
LAST_TWO = ox.Axes(rows=-2, cols=-1)


@pytest.mark.parametrize("recorded", RECORDED["came"], ids=["default", "changed"])
def test_follows_came_pytorch(recorded):
    run = runner(ox.came(recording.RATE, axes=LAST_TWO, **recorded["options"]))
    for kind, expected in recorded["moved"].items():
        params, grads = recording.problem(kind, reference.SHAPES)
        for name, final in run(params, grads)[0].items():
            np.testing.assert_allclose((final - params[name]).ravel(), expected[name], rtol=1e-4, atol=5e-7)


def test_stacked_and_split_kernels_step_as_plain_matrices():
    grads = random_tree((3, 2, 6, 8)) * jnp.array([1e-3, 50.0]).reshape(1, 2, 1, 1)
    steps = {"first": grads[:, 0], "second": grads[:, 1], "stack": grads.reshape(3, 2, 6, 2, 4)}
    tx = ox.came(1e-3, axes={"stack": ox.Axes(rows=1, cols=(2, 3), stack=0), "**": LAST_TWO})
    final = runner(tx)({name: jnp.zeros(own.shape[1:]) for name, own in steps.items()}, steps)[0]
    assert_close(final["stack"].reshape(2, 6, 8), jnp.stack([final["first"], final["second"]]), atol=1e-6)


def test_zeros_stay_zero_and_an_overflowing_gradient_takes_a_usual_step():
    run, params = runner(ox.came(1e-3, axes=LAST_TWO)), {"w": jnp.zeros((6, 8))}
    grads = random_tree((2, 6, 8))
    assert not run(params, {"w": 0 * grads})[0]["w"].any()
    holed = run(params, {"w": grads.at[:, 2].set(0)})[0]["w"]
    assert np.count_nonzero(holed, axis=1).tolist() == [8, 8, 0, 8, 8, 8]
    usual, huge = (np.linalg.norm(run(params, {"w": size * grads})[0]["w"]) for size in (1, 1e25))
    assert usual / 2 < huge < 2 * usual


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_step_stores_nothing_of_a_parameters_size(dtype):
    params = {name: jax.ShapeDtypeStruct((2048, 1024), dtype) for name in "ab"}
    assert temporary_bytes(ox.came(1e-3, weight_decay=0.1), params) < 2**20
    assert temporary_bytes(ox.sinkgd(1e-3, matrices="**", weight_decay=0.1), params) < 2**20


@pytest.mark.parametrize(
    ("options", "message"),
    [({"b3": 1.0}, "b3 must lie in"), ({"eps": 1e-30}, "eps must be a pair"), ({"eps": (0, -1)}, r"eps\[1\]")],
)
def test_bad_settings_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        ox.came(1e-3, **options)


@pytest.mark.parametrize("shape", [(512, 16), (3, 200), (5, 7)])
@pytest.mark.parametrize("axes", [{}, {"axes": {"w": ox.Axes(stack=())}}])
def test_a_narrow_matrix_takes_the_papers_first_step(shape, axes):
    def factored(squares):
        return np.outer(squares.mean(1), squares.mean(0)) / squares.mean()

    grad = np.random.default_rng(0).normal(size=shape)
    direction = grad / np.sqrt(factored(1e-3 * grad**2))
    direction /= np.sqrt(np.mean(direction**2))
    expected = -0.1 * direction / np.sqrt(factored(1e-4 * (0.9 * direction) ** 2))
    tx, params = ox.came(1.0, **axes), {"w": jnp.asarray(grad, jnp.float32)}
    np.testing.assert_allclose(tx.update(params, tx.init(params), params)[0]["w"], expected, rtol=1e-3)


def test_a_given_min_size_is_obeyed_and_its_state_goes_on_under_the_default():
    params, old = {"w": jnp.ones((512, 16))}, ox.came(1.0, axes=ox.Axes(min_size=128))
    state = old.init(params)
    assert list(state.moments.full) == ["w"]
    np.testing.assert_allclose(ox.came(1.0).update(params, state, params)[0]["w"], -0.1, rtol=1e-5)
