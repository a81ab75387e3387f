"""average_weights, scale_by_depth, offload and monitor."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st

import optaxext as ox
from tests.helpers import assert_close, assert_equal, gradients_like, random_tree, train
from tests.runs import runner, temporary_bytes

SGD = optax.sgd(1.0)
PAIR = {"a": jnp.zeros(()), "b": jnp.zeros(())}
ONES = {"a": jnp.ones(()), "b": jnp.ones(())}


@pytest.mark.parametrize(
    "tx",
    [
        ox.accumulate(ox.average_weights(SGD, 0.5, debias=False), 4),
        ox.average_weights(ox.accumulate(SGD, 4), 0.5, debias=False),
    ],
)
def test_an_average_moves_once_a_window_inside_or_outside(tx):
    assert_equal(ox.averaged_params(tx.init(ONES), ONES), ONES)
    params, state = train(tx, PAIR, [ONES] * 8)
    assert_close(ox.averaged_params(state, params), [-1.25, -1.25])


def test_an_average_waits_for_an_inactive_group_and_keeps_nothing_for_a_frozen_one():
    tx = ox.average_weights(
        ox.partition({"a": ox.Group(SGD, "a"), "b": ox.Group(SGD, "b"), "c": ox.Group(None)}), 0.5, debias=False
    )
    extras = [{"active": {"b": step == 0}} for step in range(3)]
    params, state = train(tx, PAIR | {"c": jnp.ones(9)}, [ONES | {"c": jnp.ones(9)}] * 3, extras=extras)
    assert_close(ox.averaged_params(state, params), [-2.125, -0.5, np.ones(9)])
    assert state.average.keys() == {"a", "b"}


def test_an_average_of_bfloat16_weights_keeps_moving_and_may_follow_a_schedule():
    tx = ox.average_weights(SGD, lambda step: jnp.where(step < 1, 1.0, 0.9999), debias=False)
    gradients = np.float32([-1] + [0] * 2000)[:, None]
    params, state = runner(tx)(jnp.ones(1, jnp.bfloat16), gradients)
    average = ox.averaged_params(state, params)
    assert average.dtype == jnp.bfloat16
    assert_close(average, np.array([2 - 0.9999**2000]), rtol=5e-3)


@pytest.mark.lenient
def test_a_schedule_free_optimizer_is_found_inside_wrappers():
    params, free = random_tree({"a": (3,), "b": (3,), "c": (3,)}), optax.contrib.schedule_free_adamw(0.1)
    gradients = gradients_like(params, 3)
    tx = ox.skip_spikes(ox.partition({"c": ox.Group(None, "c"), "rest": ox.Group(ox.fuse(free))}))
    expected = optax.contrib.schedule_free_eval_params(*train(free, params, gradients)[::-1]) | {"c": params["c"]}
    assert_close(ox.averaged_params(*train(tx, params, gradients)[::-1]), expected, atol=1e-6)


def test_a_state_without_an_average_or_for_other_parameters_is_refused():
    with pytest.raises(ValueError, match="keeps no average"):
        ox.averaged_params(SGD.init(PAIR), PAIR)
    with pytest.raises(ValueError, match='does not fit the average of "b"'):
        ox.averaged_params(ox.average_weights(SGD).init(PAIR), {"a": PAIR["a"]})


@given(st.integers(1, 4), st.sampled_from([0, 1, -1]), st.integers(0, 2))
def test_scanned_and_unrolled_layers_get_the_same_rates(depth, axis, frozen):
    stack = jnp.moveaxis(jnp.ones((depth, 2)), 0, axis)
    scanned = {"embed": jnp.ones(2), "blocks": stack, "head": jnp.ones(2), "other": jnp.ones(2)}
    tx = ox.scale_by_depth(0.5, ["embed", ("blocks", axis), "head"], frozen=frozen)
    ours = tx.update(scanned, tx.init(scanned))[0]
    expected = 0.5 ** np.arange(depth + 1, -1, -1) * (np.arange(depth + 2) >= frozen)
    assert_close(np.r_[ours["embed"][0], np.moveaxis(ours["blocks"], axis, 0)[:, 0], ours["head"][0]], expected)
    assert_equal(ours["other"], np.ones(2))
    layers = [jnp.ones(())] * (depth + 2)
    tx = ox.scale_by_depth(0.5, [str(index) for index in range(depth + 2)], frozen=frozen)
    assert_close(jnp.stack(tx.update(layers, tx.init(layers))[0]), expected)


@pytest.mark.parametrize(
    ("layers", "message"),
    [(("a", 0), "must be a list"), (["c"], "selects nothing"), ([("*", 0)], "no one size"), ([("a", 1)], "axis 1")],
)
def test_layers_that_do_not_fit_are_refused(layers, message):
    with pytest.raises(ValueError, match=message):
        ox.scale_by_depth(0.9, layers).init({"a": jnp.ones(2), "b": jnp.ones(3)})


def memory_kinds(state):
    return {leaf.shape: leaf.sharding.memory_kind for leaf in jax.tree.leaves(state)}


@pytest.mark.parametrize(
    "wrap",
    [lambda tx: tx, ox.skip_spikes, lambda tx: ox.accumulate(tx, 2), lambda tx: ox.partition({"a": ox.Group(tx)})],
    ids=["bare", "guard", "window", "group"],
)
def test_offloaded_state_stays_on_the_host_and_changes_no_result(wrap):
    params, inner = random_tree({"large": (16, 8), "small": (3,)}, dtype=jnp.bfloat16), ox.adafactor(momentum=0.9)
    gradients, tx = gradients_like(params, 4), wrap(ox.offload(inner, min_bytes=512))
    final, state = train(tx, params, gradients)
    assert_equal((final, state), train(wrap(inner), params, gradients))
    kinds = memory_kinds(state)
    assert (kinds[16, 8], kinds[(3,)], kinds[()]) == ("pinned_host", "device", "device")
    assert ox.describe(tx, params).host_bytes == 2 * 512
    placed = [leaf.sharding.memory_kind for leaf in jax.tree.leaves(state)]
    assert [sharding.memory_kind for sharding in jax.tree.leaves(ox.state_shardings(tx, params))] == placed


def test_controls_and_metrics_work_on_state_in_host_memory():
    group = ox.Group(ox.adafactor, learning_rate=0.5, plateau=ox.Plateau(0.5, patience=0))
    state = jax.device_put(ox.accumulate(ox.partition({"a": group}), 2).init(ONES), jax.memory.Space.Host)
    state = ox.set_rate_scale(ox.end_epoch(ox.end_epoch(state, 1.0), 2.0), {"a": 0.5})
    assert {leaf.sharding.memory_kind for leaf in jax.tree.leaves(state)} == {"pinned_host"}
    assert float(ox.metrics(state)["learning_rate/a"]) == 0.125


def test_monitor_reports_each_group_the_clip_and_the_guard():
    params = {"a": jnp.full(4, 2.0), "b": jnp.full(9, 4.0), "c": jnp.ones(2)}
    groups = {"a": ox.Group(optax.sgd(0.1), "a"), "frozen": ox.Group(None, "c"), "b": ox.Group(optax.sgd(0.1))}
    inner = ox.skip_spikes(ox.partition(groups, clip_norm=10.0), window=4, sigma=1.0)
    gradients = [{"a": jnp.full(4, 1.5 * n), "b": jnp.full(9, 4 / 3 * n), "c": jnp.zeros(2)} for n in (4, 1)]
    final, state = train(ox.monitor(inner), params, gradients)
    assert_equal(final, train(inner, params, gradients)[0])
    expected = {
        "health/global_norm": 5,
        **{"health/grad_norm/a": 3, "health/update_ratio/a": 0.15 / 1.7, "health/nonfinite/a": 0},
        **{"health/grad_norm/b": 4, "health/update_ratio/b": 0.4 / 11.2, "health/nonfinite/b": 0},
        **{"clip/count": 1, "spikes/threshold": 20, "spikes/skipped": 0},
    }
    assert {name: float(value) for name, value in ox.metrics(state).items()} == pytest.approx(expected, rel=1e-5)


def test_monitor_names_the_leaf_that_had_a_nan_and_keeps_the_last_real_update():
    tx = ox.monitor(ox.accumulate(optax.sgd(0.25), 2), select="*")
    found = ox.metrics(train(tx, ONES, [ONES, ONES, ONES | {"b": jnp.float32(np.nan)}, ONES])[1])
    assert (found["health/nonfinite/a"], found["health/nonfinite/b"], found["health/update_ratio/a"]) == (0, 1, 0.25)


def test_depth_rates_an_average_a_monitor_and_offload_load_from_a_config_and_resume(tmp_path):
    depth = {"name": "scale_by_depth", "decay": 0.5, "layers": [["a", 0], "b"]}
    rate = {"name": "warmup_stable_decay", "total_steps": 10, "warmup_fraction": 0.2, "decay_steps": 4}
    wrappers = {
        "average_weights": {"decay": 0.5, "debias": False},
        "monitor": True,
        "offload": {"min_bytes": 1},
        "skip_spikes": True,
    }
    tx = ox.config.build({"optimizer": ["sgd", depth], "learning_rate": 1.0, "schedule": rate, **wrappers})
    params, ones = {"a": jnp.zeros(2), "b": jnp.zeros(2)}, {"a": jnp.ones(2), "b": jnp.ones(2)}
    params, state = train(tx, params, [ones])
    with ox.checkpoint.Checkpointer(tmp_path) as checkpointer:
        checkpointer.save(1, state, force=True)
        params, state = train(tx, params, [ones], checkpointer.restore(tx.init(ones)))
    assert_close(ox.averaged_params(state, params), [np.array([-0.875 / 4, -0.875 / 2]), np.full(2, -0.875)])
    assert ox.metrics(state)["health/global_norm"] == 2


@pytest.mark.lenient
def test_monitor_stores_no_update_of_a_matrix_and_steps_a_large_stack_in_its_loop():
    def loss(params, x):
        return jnp.mean(jax.lax.scan(lambda x, kernel: (jnp.tanh(x @ kernel), None), x, params)[0] ** 2)

    tx, x = ox.monitor(ox.adafactor(1e-2, axes=ox.Axes(stack=0))), random_tree((4, 512))
    params = random_tree((2, 512, 512), scale=0.05)
    final, state, _ = ox.train_step(loss, tx, in_backward=True, donate=False)(params, tx.init(params), x)
    ratio = np.linalg.norm(np.float64(final) - np.float64(params)) / np.linalg.norm(np.float64(params))
    assert_close(ox.metrics(state)["health/update_ratio/default"], ratio, rtol=1e-4)
    assert temporary_bytes(ox.monitor(ox.adafactor(1e-2)), params[0]) < params[0].nbytes / 4
