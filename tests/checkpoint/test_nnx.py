"""`nnx.Optimizer.step` resumes, however the run was saved."""

import jax
import jax.numpy as jnp
import optax
import pytest
from flax import nnx

import optaxext as ox
from tests.checkpoint.tools import assert_identical, saved

pytestmark = pytest.mark.lenient

OPTIMIZERS = {
    "adafactor": ox.adafactor(0.1),
    "adam": optax.adam(0.1),
    "accumulate": ox.accumulate(optax.adam(0.1), 2),
    "MultiSteps": optax.MultiSteps(optax.adam(0.1), 2),
    "momentum": optax.sgd(0.1, momentum=0.9),
}


def objects(name="adam", steps=0):
    model = nnx.Linear(2, 2, rngs=nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, OPTIMIZERS[name], wrt=nnx.Param)
    for _ in range(steps):
        optimizer.update(model, jax.tree.map(jnp.ones_like, nnx.state(model)))
    return model, optimizer


def without_step(model, optimizer):
    return {"params": nnx.state(model), "opt_state": optimizer.opt_state}


def test_the_objects_come_back_whole_and_fit_a_changed_chain(tmp_path):
    model, optimizer = objects(steps=3)
    checkpointer = saved(tmp_path, {"model": model, "optimizer": optimizer}, step=100)
    fresh = dict(zip(("model", "optimizer"), objects("accumulate"), strict=True))
    run = checkpointer.restore(fresh)
    assert (run["optimizer"].step[...], fresh["optimizer"].step[...]) == (3, 0)
    assert_identical(run["optimizer"].opt_state.inner, optimizer.opt_state)
    assert_identical(checkpointer.restore({"model": fresh["model"]})["model"], model)


@pytest.mark.parametrize("stored", [lambda optimizer: optimizer, nnx.state], ids=["object", "state"])
def test_the_model_alone_is_restored_in_silence(tmp_path, stored):
    model, optimizer = objects(steps=1)
    checkpointer = saved(tmp_path, {"net": model, "opt": stored(optimizer), "rng": jax.random.PRNGKey(0)})
    assert_identical(checkpointer.restore({"net": objects()[0]})["net"], model)


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_a_run_saved_without_its_step_gets_it_back(tmp_path, name):
    # Where the state counts the updates, the step's number may be anything, such as the epoch.
    checkpointer = saved(tmp_path, without_step(*objects(name, 3)), 3 if name in ("MultiSteps", "momentum") else 1)
    (model, optimizer), (_, bystander) = objects(name), objects(name)
    checkpointer.restore(without_step(model, optimizer))
    assert (optimizer.step[...], optimizer.step[...].dtype, bystander.step[...]) == (3, jnp.uint32, 0)


def test_reading_a_step_leaves_the_count_of_an_optimizer_that_is_training(tmp_path):
    model, optimizer = objects(steps=2)
    saved(tmp_path, without_step(*objects(steps=1)), 1).restore(without_step(model, optimizer))
    assert optimizer.step[...] == 2


def test_an_abstract_optimizer_gets_its_step_and_a_copied_state_must_ask_for_it(tmp_path):
    checkpointer = saved(tmp_path, without_step(*objects(steps=3)), 3)
    model, optimizer = nnx.eval_shape(objects)
    checkpointer.restore(without_step(model, optimizer))
    assert optimizer.step[...] == 3
    model, optimizer = objects()
    copy = jax.eval_shape(lambda: without_step(model, optimizer))
    with pytest.raises(ValueError, match=r'"step": optimizer\.step'):
        checkpointer.restore(copy)
    assert checkpointer.restore(copy | {"step": optimizer.step})["step"][...] == 3
