"""The arithmetic of `average_weights`: slow decays, and `debias`."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from hypothesis import given
from hypothesis import strategies as st

import optaxext as ox
from tests.helpers import assert_close, assert_equal, random_tree, train

SGD = optax.sgd(1.0)


def average_after(tx, start, end, steps):
    """The average, once the weights have jumped from `start` to `end` and stayed there."""
    zeros = jnp.zeros_like(start)
    state = jax.lax.fori_loop(0, steps, lambda _, state: tx.update(zeros, state, end)[1], tx.init(start))
    return ox.averaged_params(state, end)


@pytest.mark.parametrize(("decay", "steps"), [(0.9999, 50_000), (0.99999, 25_000), (1 - 1e-8, 50_000)])
def test_a_slow_average_follows_a_small_change_to_within_a_few_last_places(decay, steps):
    start = np.float32([1, 1, -1, -3, 1e-12, 2.0001, 7, 0, 1])
    end = np.float32([1.0005, 0.9995, -1.0005, -2.9999, 1.0002e-12, 1.9999, 7, 0, 2])
    expected = end + (np.float64(start) - end) * decay**steps
    actual = average_after(ox.average_weights(SGD, decay, debias=False), start, end, steps)
    assert_close(actual[:-1], expected[:-1], rtol=1e-6, atol=0)
    assert_close(actual[-1], expected[-1], rtol=1e-5)
    assert_equal(actual[6:8], end[6:8])


def test_a_slow_average_of_complex_weights_follows_in_both_parts():
    start, end = np.complex64([1 - 2j]), np.complex64([1.0005 - 2.0005j])
    expected = end + (np.complex128(start) - end) * 0.9999**20_000
    assert_close(average_after(ox.average_weights(SGD, 0.9999, debias=False), start, end, 20_000), expected, rtol=1e-6)


@pytest.mark.parametrize(("decay", "steps"), [(0.999, 1000), (0.9, 3)])
def test_by_default_the_initial_weights_get_no_share(decay, steps):
    assert_close(average_after(ox.average_weights(SGD, decay), jnp.zeros(2), jnp.ones(2), steps), np.ones(2))


def test_debias_leaves_no_trace_of_the_start():
    start, end = np.float32([1, 1e9]), np.float32([2, 1e-3])
    assert_equal(average_after(ox.average_weights(SGD, 0.99999, debias=True), start, end, 25_000), end)


@jax.jit
def debiased_average(decays, gradients, active):
    groups = ox.partition({"a": ox.Group(SGD, "a"), "b": ox.Group(SGD, "b")})
    tx = ox.average_weights(groups, lambda step: decays[step], debias=True)

    def step(run, inputs):
        updates, state = tx.update({"a": inputs[0], "b": inputs[0]}, run[1], run[0], active={"b": inputs[1]})
        return (optax.apply_updates(run[0], updates), state), None

    params = {"a": jnp.ones(3), "b": jnp.ones(3)}
    return ox.averaged_params(*jax.lax.scan(step, (params, tx.init(params)), (gradients, active))[0][::-1])


@given(st.lists(st.tuples(st.sampled_from([0, 0.5, 0.9, 0.999]), st.booleans()), min_size=6, max_size=6))
def test_debias_is_the_weighted_mean_of_each_groups_own_steps_under_any_schedule(steps):
    decays, active = np.float32([own for own, _ in steps]), np.array([own for _, own in steps])
    gradients = np.asarray(random_tree((6, 3)))

    def expected(taken):
        own, weights = np.float64(decays[taken]), 1 - np.cumsum(gradients[taken], 0, np.float64)
        shares = [(1 - own[step]) * own[step + 1 :].prod() for step in range(len(own))]
        return np.average(weights, 0, shares) if shares else np.ones(3)

    assert_close(debiased_average(decays, gradients, active), [expected(slice(None)), expected(active)], atol=1e-5)


def test_debias_can_be_turned_off_or_on_in_a_saved_run(tmp_path):
    plain, debiased = ox.average_weights(SGD, 0.5, debias=False), ox.average_weights(SGD, 0.5, debias=True)
    start, gradient = {"w": jnp.zeros(2)}, {"w": -jnp.ones(2)}
    params, state = train(debiased, start, [gradient] * 2)
    with ox.checkpoint.Checkpointer(tmp_path, save_interval=1) as checkpointer:
        checkpointer.save(1, state)
        with pytest.warns(UserWarning, match="total_share"):
            state = checkpointer.restore(plain.init(start))
        assert_close(state.average, np.full(2, 5 / 3))
        checkpointer.save(2, state)
        state = checkpointer.restore(debiased.init(start))
    assert_close(train(debiased, params, [gradient], state)[1].average, np.full(2, (5 / 3 + 3) / 2))


def test_debias_must_be_a_flag():
    with pytest.raises(ValueError, match="debias"):
        ox.average_weights(SGD, debias="no")


@pytest.mark.lenient
def test_the_manuals_nnx_recipe_gives_batch_norm_the_statistics_of_the_averaged_weights():
    rngs, batches = nnx.Rngs(0), random_tree((4, 256, 4)) + 1
    model = nnx.Sequential(nnx.Linear(4, 8, rngs=rngs), nnx.BatchNorm(8, momentum=0, rngs=rngs))
    optimizer = nnx.Optimizer(model, ox.average_weights(SGD, 0.5, debias=False), wrt=nnx.Param)
    optimizer.update(model, jax.tree.map(lambda weight: weight, nnx.state(model, nnx.Param)))
    model(batches)

    def distance_from_normalized(model):
        outputs = model.layers[1](model.layers[0](batches), use_running_average=True) / model.layers[1].scale[...]
        return max(np.abs(outputs.mean((0, 1))).max(), np.abs(outputs.std((0, 1)) - 1).max())

    clone = nnx.clone(model)
    nnx.update(clone, ox.averaged_params(optimizer.opt_state, nnx.state(model, nnx.Param)))
    assert distance_from_normalized(clone) > 0.2
    each = [(clone(batch), jax.tree.map(jnp.copy, nnx.state(clone, nnx.BatchStat)))[1] for batch in batches]
    nnx.update(clone, jax.tree.map(lambda *same: sum(same) / len(same), *each))
    assert distance_from_normalized(clone) < 0.01
