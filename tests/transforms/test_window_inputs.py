"""What counts in a window: outliers, nested weights, and frozen or inactive groups."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st

import optaxext as ox
from tests.transforms.test_accumulate import counts, feed, mean_of
from tests.transforms.test_accumulation_rules import history, windows

PAIR = {"w": jnp.zeros(2), "other": jnp.zeros(2)}
NOISY = 1 + 1.9 * np.random.default_rng(0).standard_normal((400, 200))


def pair(first=optax.sgd(1.0)):  # noqa: B008
    return ox.partition({"a": ox.Group(first, "w"), "b": ox.Group(optax.sgd(1.0))})


def grads_of(w, other):
    return {"w": jnp.full(2, float(w)), "other": jnp.full(2, float(other))}


@pytest.mark.parametrize("size", [100, 1e3, 1e6, 1e30])
@pytest.mark.parametrize("places", [[0], [101], [40, 80, 120, 160, 200]])
def test_the_noise_scale_forgets_an_outlier(size, places):
    grads = NOISY.copy()
    grads[places] *= size
    assert np.median(windows(ox.NoiseScale(1.0), {"w": NOISY})) == 4
    lengths = windows(ox.NoiseScale(1.0), {"w": grads})
    assert max(lengths[5:]) <= 6
    assert np.median(lengths) == 4


@pytest.mark.parametrize("size", [1e-6, 1e6])
def test_the_noise_scale_follows_a_lasting_change(size):
    quiet = size * (1 + 0.5 * np.random.default_rng(1).standard_normal((300, 200)))
    metrics = history(ox.NoiseScale(1.0), {"w": np.concatenate([NOISY[:100], quiet])})
    assert metrics["noise_scale"][-1] == pytest.approx(0.25, rel=0.2)


@pytest.mark.parametrize("rule", [ox.AngleThreshold(), ox.GradientDirection(), ox.NoiseScale(1.0)])
def test_rules_decide_alike_at_every_scale(rule):
    expected = windows(rule, {"w": NOISY})
    for exponent in (-100, -66, -40, 47, 56, 100):
        assert windows(rule, {"w": 2.0**exponent * NOISY}) == expected


@pytest.mark.parametrize(
    "between",
    [
        lambda tx: tx,
        ox.skip_spikes,
        lambda tx: optax.apply_if_finite(tx, 3),
        lambda tx: ox.partition({"a": ox.Group(tx)}),
    ],
)
def test_a_nested_accumulator_gets_the_weight_of_the_outer_window(between):
    tx = ox.accumulate(between(ox.accumulate(optax.sgd(1.0), 2)), 2)
    assert feed(tx, [1, 1, 0, 0], weight=[100, 100, 1, 1])[0] == pytest.approx([0, 0, 0, -200 / 202])


@pytest.mark.parametrize(("name", "meant"), [("weights", "weight"), ("wieght", "weight"), ("Flush", "flush")])
def test_a_misspelt_keyword_is_refused(name, meant):
    with pytest.raises(ValueError, match=f"{name}=.*Did you mean {meant}="):
        feed(mean_of(2), [1], jit=False, **{name: [3]})


def test_a_keyword_that_inner_names_is_passed_on_however_alike():
    inner = optax.GradientTransformationExtraArgs(
        lambda _: (), lambda grads, state, params, *, weights: (grads * weights, state)
    )
    tx = ox.accumulate(inner, 1)
    assert tx.update(jnp.ones(()), tx.init(jnp.ones(())), jnp.ones(()), weights=3.0)[0] == 3


def test_an_averaged_argument_reaches_inner_as_the_weighted_mean():
    def update(updates, state, params, *, value, **_):
        return jax.tree.map(lambda leaf: leaf * value, updates), state

    tx = ox.accumulate(optax.GradientTransformationExtraArgs(optax.identity().init, update), 2, average="value")
    seen, _ = feed(tx, [1, np.nan, 1, 1, 1], value=[10, np.nan, 2, 10, 2], weight=[1, 1, 1, 1, 3])
    assert seen == pytest.approx([0, 0, 6, 0, 4])
    with pytest.raises(ValueError, match="Pass value= on every call"):
        feed(tx, [1])


@functools.cache
def windowed_pair():
    tx = ox.accumulate(pair(), 4)
    return tx, jax.jit(tx.update)


@given(st.lists(st.tuples(st.integers(-9, 9), st.integers(1, 900), st.booleans()), min_size=8, max_size=8))
def test_a_group_steps_on_the_mean_of_its_own_micro_batches(batches):
    tx, update = windowed_pair()
    state = tx.init(PAIR)
    for window in (batches[:4], batches[4:]):
        for value, weight, is_active in window:
            grads = grads_of(value if is_active else np.nan, value)
            updates, state = update(grads, state, PAIR, weight=weight, active={"a": is_active})
        values, weights, flags = np.array(window, float).T
        own = -np.average(values, weights=weights * flags) if flags[-1] else 0
        np.testing.assert_allclose(updates["w"], own, atol=1e-5)
        np.testing.assert_allclose(updates["other"], -np.average(values, weights=weights), atol=1e-5)
    assert counts(state, "window", "mean_window", "skipped") == [4, 4, 0]


@pytest.mark.parametrize("name", ["outer", "outer/a"])
def test_inactive_gradients_do_not_count_outside_jit_or_in_a_nested_partition(name):
    tx = ox.accumulate(ox.skip_spikes(ox.partition({"outer": ox.Group(pair())})), 4)
    active = [{name: False}, {name: False}, {}, None]
    assert feed(tx, [100, 100, 1, 3], PAIR, jit=False, active=active)[0] == [0, 0, 0, -2]


def test_a_group_that_had_no_micro_batch_does_not_step_on_a_flush():
    tx = ox.accumulate(pair(optax.add_decayed_weights(0.5)), 4)
    params = jax.tree.map(jnp.ones_like, PAIR)
    seen, _ = feed(tx, [1, 1], params, weight=[1, 0], flush=[False, True], active=[{"a": False}, {"a": True}])
    assert seen == [0, 0]


@pytest.mark.parametrize("guard", [lambda tx: ox.skip_spikes(tx, window=4), lambda tx: ox.accumulate(tx, 1)])
@pytest.mark.parametrize("is_frozen", [False, True])
def test_guards_overlook_frozen_and_inactive_groups(guard, is_frozen):
    tx = guard(optax.chain(optax.clip_by_global_norm(10.0), pair(None) if is_frozen else pair()))
    update, state = jax.jit(tx.update), tx.init(PAIR)
    for value in [1, 1, 1, 1, 1e6, np.nan]:
        updates, state = update(grads_of(value, 1), state, PAIR, **{} if is_frozen else {"active": {"a": False}})
        np.testing.assert_array_equal(updates["other"], -1)


@pytest.mark.parametrize("ignore", [None, "w"])
@pytest.mark.parametrize("name", ["a", "frozen"])
def test_a_group_unfrozen_in_mid_window_starts_its_own_mean(ignore, name, tmp_path):
    groups = {name: ox.Group(None, "w"), "b": ox.Group(optax.sgd(1.0))}
    state = feed(ox.accumulate(ox.partition(groups), 4, ignore=ignore), [7, 7], PAIR, jit=False)[1]
    tx = ox.accumulate(pair(), 4)
    with ox.checkpoint.Checkpointer(tmp_path) as saver:
        saver.save(2, state, force=True)
        state = saver.restore(tx.init(PAIR), missing="init")
    for value in (1, 3):
        updates, state = tx.update(grads_of(value, value), state, PAIR)
    np.testing.assert_allclose([updates["w"][0], updates["other"][0]], [-2, -4.5])


@pytest.mark.parametrize("count", [43, pytest.param(130, marks=pytest.mark.slow)])
def test_any_number_of_groups_may_take_turns(count):
    rng, names = np.random.default_rng(0), [f"p{number:03}" for number in range(count)]
    params = dict.fromkeys(names, jnp.zeros(()))
    tx = ox.accumulate(ox.partition({name: ox.Group(optax.sgd(1.0), name) for name in names}), 3)
    grads, weights, active = rng.normal(size=(6, count)), rng.uniform(1, 9, 6), rng.random((6, count)) < 0.5
    active[2::3], active[:2, -1], active[3:5, -1] = True, [True, False], [False, True]

    def step(state, batch):
        own, flags = (dict(zip(names, each, strict=True)) for each in batch[:2])
        updates, state = tx.update(own, state, params, active=flags, weight=batch[2])
        return state, jnp.stack(list(updates.values()))

    updates = jax.lax.scan(step, tx.init(params), (grads, active, weights))[1]
    shares = (weights[:, None] * active).reshape(2, 3, count)
    np.testing.assert_allclose(updates[2::3], -np.average(grads.reshape(2, 3, count), 1, shares), atol=1e-5)


def test_an_emitted_nan_stays_in_neither_the_moments_nor_the_buffer():
    tx = ox.accumulate(optax.sgd(1.0, momentum=0.5), 2, on_nonfinite="emit")
    state = tx.init(PAIR)
    for value in (np.nan, 1, 3):
        updates, state = tx.update(grads_of(value, value), state, PAIR)
        assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(state))
    np.testing.assert_allclose(updates["w"], -2)


def test_leaves_that_are_unfrozen_into_another_group_in_mid_window_do_not_count_their_zeros():
    state = feed(ox.accumulate(pair(None), 4), [7, 7], PAIR, jit=False)[1]
    tx = ox.accumulate(ox.partition({"b": ox.Group(optax.sgd(1.0))}), 4)
    state = ox.checkpoint.upgrade(state, tx.init(PAIR))
    for value in (1, 3):
        updates, state = tx.update(grads_of(value, value), state, PAIR)
    np.testing.assert_allclose(updates["w"], -2)


def test_groups_may_be_renamed_in_mid_window_without_losing_it():
    state = feed(ox.accumulate(pair(), 4), [7, 7], PAIR, jit=False)[1]
    tx = ox.accumulate(ox.partition({"c": ox.Group(optax.sgd(1.0), "w"), "b": ox.Group(optax.sgd(1.0))}), 4)
    with pytest.warns(UserWarning, match="GroupState") as caught:
        state = ox.checkpoint.upgrade(state, tx.init(PAIR))
    assert "group_shares" not in str(caught[0].message)
    for value in (1, 3):
        updates, state = tx.update(grads_of(value, value), state, PAIR)
    np.testing.assert_allclose(updates["w"], -4.5)


def test_only_a_wrapper_around_several_groups_keeps_their_members():
    one_group = ox.partition({"all": ox.Group(optax.sgd(1.0))})
    for inner in (optax.sgd(1.0), one_group):
        assert jax.tree.structure(ox.skip_spikes(inner).init(PAIR).inner) == jax.tree.structure(inner.init(PAIR))
    assert ox.skip_spikes(pair(None)).init(PAIR).inner.members == {"a": {"w": None}, "b": {"other": None}}


@pytest.mark.parametrize("guard", [ox.skip_spikes, lambda tx: ox.accumulate(tx, 1)])
def test_an_only_group_may_be_inactive_under_a_monitor(guard):
    tx = ox.monitor(guard(ox.partition({"all": ox.Group(optax.sgd(1.0))}, clip_norm=1.0)))
    updates, state = tx.update(grads_of(np.nan, np.nan), tx.init(PAIR), PAIR, active={"all": False})
    assert not updates["w"].any()
    assert [value for name, value in ox.metrics(state).items() if name.endswith("skipped")] == [0]


def test_a_link_whose_init_runs_only_outside_jit_may_stand_beside_the_groups():
    eager = optax.GradientTransformation(
        lambda params: jnp.asarray(float(params["w"].sum())), lambda grads, state, params: (grads, state)
    )
    tx = ox.skip_spikes(optax.chain(eager, pair(None)))
    np.testing.assert_array_equal(tx.update(grads_of(1, 1), tx.init(PAIR), PAIR)[0]["other"], -1)
