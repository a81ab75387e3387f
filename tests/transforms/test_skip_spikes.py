import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from hypothesis import given
from hypothesis import strategies as st
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import optaxext as ox
from tests.helpers import assert_close, assert_equal, gradients_like, random_tree, train
from tests.runs import temporary_bytes


@functools.cache
def watcher(window, sigma):
    tx = ox.skip_spikes(optax.identity(), sigma=sigma, window=window)
    return tx, jax.jit(tx.update)


def skipped_steps(norms, window=8, sigma=6.0):
    tx, update = watcher(window, sigma)
    state, skipped = tx.init(jnp.zeros(2)), []
    for step, norm in enumerate(norms):
        updates, state = update(np.float32([0.6 * norm, 0.8 * norm]), state)
        skipped += [step] if norm and not np.any(updates) else []
    assert state.skipped == len(skipped)
    return skipped


@pytest.mark.parametrize("bad", [np.nan, np.inf, 1e4, 3e38])
@pytest.mark.lenient
def test_a_bad_step_is_as_if_it_never_came(bad):
    params, inner = random_tree({"a": (4, 3), "b": (3,)}), optax.adam(optax.linear_schedule(0.1, 0.0, 10))
    good = gradients_like(params, 8)
    spoiled = [*good[:5], {**good[0], "b": good[0]["b"].at[1].set(bad)}, *good[5:]]
    final, state = train(ox.skip_spikes(inner, window=8), params, spoiled)
    assert state.skipped == 1
    assert_close((final, state.inner), train(inner, params, good))


def test_spikes_are_looked_for_once_half_a_window_is_known():
    assert skipped_steps([1, 1, 1, 50]) == []
    assert skipped_steps([1, 1, 1, 1, 50]) == [4]
    assert skipped_steps([np.nan, 1, 1, 1, 50]) == [0]


@pytest.mark.parametrize("scale", [1e-15, 1.0, 1e20, 3e37])
def test_the_bound_lies_sigma_deviations_above_the_mean_at_any_scale(scale):
    # The mean is 2 and the deviation 1.
    assert skipped_steps(scale * np.array([1, 3, 1, 3, 8.01, 7.99])) == [4]


def test_equal_small_and_zero_gradients_are_no_spikes():
    assert skipped_steps([0.1] * 20, window=14, sigma=0.5) == []
    assert skipped_steps([0.7] * 20 + [1e-9, 0]) == []


def test_a_lasting_rise_is_accepted_after_half_a_window_and_guarded_in_turn():
    assert skipped_steps([1] * 8 + [100, 101, 99, 100] + [100, 1e4, 101, 99]) == [8, 9, 10, 11, 13]


def test_a_rise_is_lasting_although_small_gradients_still_come():
    assert skipped_steps([1] * 8 + [100, 100, 1] * 10) == [8, 9, 11, 12]


def test_rare_spikes_and_any_number_of_nans_are_never_accepted():
    assert skipped_steps([1] * 8 + [100, 1, 1, 1] * 10) == list(range(8, 48, 4))
    assert skipped_steps([1] * 8 + [np.nan] * 20 + [100, 1]) == list(range(8, 29))


@given(st.integers(0, 2**31))
def test_decisions_follow_the_rule_in_float64(seed):
    norms, accepted, expected = np.random.default_rng(seed).lognormal(0, 0.5, 80), [], []
    for step, norm in enumerate(norms):
        recent = accepted[-32:]
        if len(recent) >= 16 and norm > np.mean(recent) + 2.5 * np.std(recent):
            expected.append(step)
        else:
            accepted.append(norm)
    assert skipped_steps(norms, window=32, sigma=2.5) == expected


@pytest.mark.lenient
def test_optax_gets_float32_and_never_sees_integer_leaves():
    params = {"w": jnp.ones(3, jnp.float16), "ids": jnp.array([5, 7, 100]), "none": None}
    grads = {"w": jnp.full(3, 1e-4, jnp.float16), "ids": np.zeros(3, jax.dtypes.float0), "none": None}
    tx = ox.skip_spikes(optax.adamw(0.5, weight_decay=1.0))
    updates, state = tx.update(grads, tx.init(params), params)
    assert_close(updates, {"w": np.full(3, -1.0), "ids": np.zeros(3)}, rtol=1e-3)
    assert {leaf.dtype for leaf in jax.tree.leaves((updates["w"], state.inner[0].nu))} == {jnp.dtype("float32")}


@pytest.mark.parametrize("inner", [optax.adam(0.1), ox.adafactor(0.1)], ids=["optax", "ours"])
@pytest.mark.lenient
def test_a_none_gradient_keeps_the_states_structure(inner):
    params, tx = {"a": jnp.ones(2), "b": jnp.ones(2)}, ox.skip_spikes(inner)
    updates, state = tx.update({"a": jnp.ones(2), "b": None}, tx.init(params), params)
    assert updates["b"] is None
    assert_close(updates["a"], np.full(2, -0.1), rtol=1e-4)
    assert jax.tree.structure(state) == jax.tree.structure(tx.init(params))


def test_extra_arguments_reach_the_inner_state_which_keeps_its_types():
    def init(params):
        return jnp.asarray(0.0), jnp.zeros((), jnp.bfloat16), jax.random.key(0)

    def update(updates, state, params=None, *, value):
        return updates, (value, value, jax.random.fold_in(state[2], 1))

    tx = ox.skip_spikes(optax.GradientTransformationExtraArgs(init, update))
    before = tx.init(jnp.ones(2))
    _, after = jax.jit(tx.update)(jnp.ones(2), before, value=jnp.float32(3))
    assert after.inner[:2] == (3, 3)
    assert jax.tree.map(jax.typeof, after) == jax.tree.map(jax.typeof, before)


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_sharding_changes_no_result(axis_type):
    tx = ox.skip_spikes(ox.adafactor(0.1, momentum=0.9, axes=ox.Axes(min_size=2)), window=4)
    params = random_tree((8, 8))
    grads = [params, params, 1e3 * params, -params]
    sharding = NamedSharding(jax.make_mesh((2, 4), ("x", "y"), (axis_type,) * 2), P("x", "y"))
    final, state = train(tx, jax.device_put(params, sharding), jax.device_put(grads, sharding))
    assert state.skipped == 1
    assert_close((final, state), train(tx, params, grads))


def test_under_shard_map_every_device_skips_when_one_sees_a_nan():
    average = optax.stateless(lambda grads, _: jax.lax.pmean(grads, "x"))
    tx, params = ox.skip_spikes(optax.chain(average, optax.sgd(1.0, momentum=0.5))), jnp.ones(1)
    mesh = jax.make_mesh((4,), ("x",), (AxisType.Auto,))
    update = jax.jit(jax.shard_map(tx.update, mesh=mesh, in_specs=(P("x"), P(), P()), out_specs=P()))
    updates, state = update(jnp.array([1, 2, jnp.nan, 4]), tx.init(params), params)
    assert (updates.item(), state.skipped) == (0, 1)
    assert update(jnp.array([1.0, 2, 3, 4]), state, params)[0] == -2.5


@pytest.mark.parametrize(
    "tx", [ox.skip_spikes(optax.sgd(1.0)), ox.stochastic_rounding(), ox.clip_by_rms(), ox.scale_by_parameter_rms()]
)
def test_parameters_split_by_shard_map_are_refused(tx):
    params, mesh = {"w": jnp.ones(4, jnp.bfloat16)}, jax.make_mesh((4,), ("x",), (AxisType.Auto,))
    update = jax.shard_map(tx.update, mesh=mesh, in_specs=(P("x"), P(), P("x")), out_specs=(P("x"), P()))
    with pytest.raises(ValueError, match='needs the whole of "w"'):
        jax.eval_shape(update, params, tx.init(params), params)


@pytest.mark.lenient
def test_an_nnx_optimizer_skips_and_goes_on():
    model = nnx.Linear(2, 2, kernel_init=nnx.initializers.ones, use_bias=False, rngs=nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, ox.skip_spikes(optax.adam(0.25)), wrt=nnx.Param)
    step = nnx.jit(lambda model, optimizer, grads: optimizer.update(model, grads))
    for value in (np.nan, 1.0):
        step(model, optimizer, jax.tree.map(functools.partial(jnp.full_like, fill_value=value), nnx.state(model)))
    assert_close(model.kernel[...], np.full((2, 2), 0.75))
    assert optimizer.opt_state.skipped[...] == 1


def test_sigma_and_window_may_be_injected():
    tx = optax.inject_hyperparams(ox.skip_spikes)(optax.sgd(1.0), sigma=2.0, window=4)
    final, state = train(tx, jnp.zeros(1), [jnp.full(1, norm) for norm in (1.0, 3.0, 4.5, 3.5)])
    assert_equal((final, state.inner_state.skipped), (np.array([-7.5]), 1))


def test_around_adafactor_nothing_of_a_parameters_size_is_stored():
    params = {name: jax.ShapeDtypeStruct((2048, 1024), jnp.bfloat16) for name in "ab"}
    assert temporary_bytes(ox.skip_spikes(ox.adafactor(1e-2)), params) < 2**20


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sigma": 0}, "sigma"),
        ({"window": 1}, "window"),
        ({"window": 2.5}, "window"),
        ({"inner": optax.adam}, "Call it"),
    ],
)
def test_a_bad_setting_is_refused_at_once(options, message):
    with pytest.raises(ValueError, match=message):
        ox.skip_spikes(**{"inner": optax.sgd(1.0), **options})


def test_an_outlier_in_the_first_steps_hides_no_later_spike():
    norms = 1 + 0.05 * np.random.default_rng(0).standard_normal(110)
    norms[0], norms[100] = 300, 100
    assert skipped_steps(norms, window=128) == [100]


def test_a_gradient_that_is_mostly_zero_is_judged_against_its_own_kind():
    assert skipped_steps(([1.0] + [0.0] * 29) * 6 + [100.0]) == [180]


@pytest.mark.parametrize("window", [2, 3, 4])
def test_a_short_window_drops_no_ordinary_noise(window):
    assert skipped_steps([*(1 + 0.05 * np.random.default_rng(window).standard_normal(500)), 10], window) == [500]


@pytest.mark.parametrize("bad", [1e3, np.nan])
@pytest.mark.parametrize("is_jitted", [False, True])
def test_a_guard_in_a_group_sees_through_the_clip_and_keeps_a_nan_to_itself(bad, is_jitted):
    groups = {"a": ox.Group(ox.skip_spikes(optax.sgd(1.0), window=4), "a"), "b": ox.Group(optax.sgd(1.0))}
    tx, params = ox.partition(groups, clip_norm=1.0), {"a": jnp.zeros(()), "b": jnp.zeros(())}
    state, update = tx.init(params), jax.jit(tx.update) if is_jitted else tx.update
    for size in (30.0, 31.0, 29.0, bad):
        updates, state = update({"a": jnp.float32(size), "b": jnp.ones(())}, state, params)
    assert (updates["a"], ox.metrics(state)["spikes/skipped/a"]) == (0, 1)
    assert -1 <= updates["b"] < 0
