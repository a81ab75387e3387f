import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st

import optaxext as ox
from tests.helpers import assert_close, assert_equal, gradients_like, random_tree, train

PARAMS = {"w": jnp.zeros(3)}


def feed(tx, values, params=PARAMS, jit=True, **extras):
    """The first entry of each update, for constant gradients, and the last state."""
    update, state, seen = jax.jit(tx.update) if jit else tx.update, tx.init(params), []
    for index, value in enumerate(values):
        grads = jax.tree.map(lambda leaf, value=value: jnp.full_like(leaf, value), params)
        updates, state = update(grads, state, params, **{name: each[index] for name, each in extras.items()})
        seen.append(float(updates["w"].ravel()[0]))
    return seen, state


def mean_of(rule, **options):
    return ox.accumulate(optax.identity(), rule, **options)


def counts(state, *names):
    return [ox.metrics(state)[f"accumulate/{name}"].item() for name in names]


def temporary_bytes(tx, params):
    def step(params, state, grads):
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    lowered = jax.jit(step, donate_argnums=(0, 1)).lower(params, jax.eval_shape(tx.init, params), params)
    return lowered.compile().memory_analysis().temp_size_in_bytes


@pytest.mark.parametrize("jit", [False, True])
def test_weights_give_the_weighted_mean(jit):
    assert feed(mean_of(2), [1, 3], jit=jit, weight=[1, 9])[0] == pytest.approx([0, 2.8])


@pytest.mark.lenient
def test_weighted_micro_batches_equal_the_large_batch():
    data = random_tree({"x": (12, 5), "y": (12, 4)})
    params, inner = random_tree({"kernel": (5, 4)}, seed=3), optax.adam(0.1)
    grad = jax.grad(lambda p, rows: jnp.mean((data["x"][rows] @ p["kernel"] - data["y"][rows]) ** 2))
    pieces = [slice(0, 1), slice(1, 8), slice(8, 12)]
    weights = [{"weight": piece.stop - piece.start} for piece in pieces]
    ours, state = train(ox.accumulate(inner, 3), params, [grad(params, piece) for piece in pieces], extras=weights)
    theirs, their_state = train(inner, params, [grad(params, slice(0, 12))])
    assert_close((ours, state.inner), (theirs, their_state))


@pytest.mark.lenient
def test_a_fixed_window_equals_multisteps_and_inner_schedules_count_applied_steps():
    inner = optax.adamw(optax.linear_schedule(0.1, 0.01, 3))
    params = random_tree({"kernel": (5, 4), "bias": (4,)})
    gradients = gradients_like(params, 9)
    expected, _ = train(optax.MultiSteps(inner, 3), params, gradients)
    assert_close(train(ox.accumulate(inner, 3), params, gradients)[0], expected)


def test_a_schedule_of_windows_is_read_at_applied_steps():
    seen, state = feed(mean_of(lambda step: step + 1), [1, 2, 4, 3, 4, 8])
    assert seen == pytest.approx([1, 0, 3, 0, 0, 5])
    assert counts(state, "steps", "batches", "window", "mean_window", "stepped") == [3, 6, 3, 2, 1]


def test_flush_applies_the_mean_of_a_partial_window():
    assert feed(mean_of(4), [1, 2, 3, 4, 5, 6], flush=[False] * 5 + [True])[0] == [0, 0, 0, 2.5, 0, 5.5]


@pytest.mark.parametrize("rule", [1, 2, ox.AngleThreshold(), ox.GradientDirection(), ox.NoiseScale()])
def test_a_window_that_holds_nothing_never_steps(rule):
    tx = ox.accumulate(ox.adafactor(0.1, weight_decay=1.0), rule)
    params = {"w": jnp.ones(3)}
    seen, state = feed(tx, [np.nan, 1, np.inf, np.nan], params, weight=[1, 0, 1, 0], flush=[False, True, True, True])
    assert seen == [0, 0, 0, 0]
    assert counts(state, "steps", "batches", "skipped") == [0, 0, 2]
    assert_equal(state._replace(progress=None), tx.init(params)._replace(progress=None))


def test_a_dropped_micro_batch_still_flushes_what_came_before():
    assert feed(mean_of(4), [2, np.nan], flush=[False, True])[0] == [0, 2]


@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
def test_a_non_finite_micro_batch_is_dropped_and_training_goes_on(bad):
    seen, state = feed(mean_of(2), [1, bad, 3, 5, 7])
    assert seen == [0, 0, 2, 0, 6]
    assert counts(state, "skipped", "batches") == [1, 4]


@pytest.mark.parametrize("weight", [np.nan, np.inf, -1.0])
def test_a_traced_weight_that_makes_no_sense_drops_its_micro_batch(weight):
    seen, state = feed(mean_of(2, on_nonfinite="emit"), [1, 100, 3], weight=[1.0, weight, 1.0])
    assert seen == [0, 0, 2]
    assert counts(state, "skipped") == [1]


@pytest.mark.parametrize("rule", [3, ox.AngleThreshold(1e-3, max_batches=3), ox.NoiseScale(max_batches=3)])
def test_emit_hands_a_non_finite_micro_batch_to_inner_at_once(rule):
    seen, state = feed(mean_of(rule, on_nonfinite="emit"), [1, np.inf, 4], flush=[False, False, True])
    assert seen == [0, np.inf, 4]
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(state))


@pytest.mark.parametrize("rule", [3, ox.GradientDirection(alpha=1e6, max_batches=3)])
def test_restart_empties_the_window_and_keeps_the_state_finite(rule):
    seen, state = feed(
        mean_of(rule, on_nonfinite="restart"), [100, np.nan, 1, 2, 6, 5, np.inf], flush=[False] * 6 + [True]
    )
    np.testing.assert_allclose(seen, [0, 0, 0, 0, 3, 0, 0])
    assert counts(state, "skipped", "steps") == [2, 1]
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(state))


def test_restart_keeps_the_window_through_a_micro_batch_without_a_usable_weight():
    seen, _ = feed(mean_of(2, on_nonfinite="restart"), [1, np.nan, 50, 3], weight=[1.0, 0.0, np.nan, 1.0])
    assert seen == [0, 0, 0, 2]


def test_a_thousand_bfloat16_ones_have_the_mean_one():
    tx, ones = mean_of(1024), {"w": jnp.ones(3, jnp.bfloat16)}
    _, updates = jax.lax.scan(lambda state, _: tx.update(ones, state, ones)[::-1], tx.init(ones), length=1024)
    assert updates["w"][-1].tolist() == [1, 1, 1]
    assert not updates["w"][:-1].any()


@pytest.mark.parametrize("rule", [3, ox.AngleThreshold(), ox.GradientDirection(), ox.NoiseScale()])
def test_the_largest_finite_gradients_give_a_finite_mean_and_state(rule):
    seen, state = feed(mean_of(rule), [3e38, -3e38, 3e38], weight=[1e4] * 3, flush=[False, False, True])
    assert np.isfinite(seen).all()
    assert seen[-1] >= 0.99e38
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(state))


def test_complex_gradients_keep_their_imaginary_part():
    params = {"w": jnp.zeros(2, jnp.complex64)}
    gradients = [{"w": jnp.full(2, value, jnp.complex64)} for value in (1 + 2j, 3 + 6j)]
    assert_close(train(mean_of(ox.AngleThreshold(1.0)), params, gradients)[0], np.full(2, 2 + 4j))


def test_a_window_of_one_keeps_no_buffer():
    params = {"w": jnp.ones((40, 40))}
    assert max(leaf.size for leaf in jax.tree.leaves(mean_of(1).init(params))) < 1600
    assert feed(mean_of(1), [2, np.nan, 3], params)[0] == [2, 0, 3]


def test_ignored_leaves_have_no_buffer_escape_the_guard_and_reach_inner_as_zeros():
    params = {"w": jnp.ones(3), "frozen": jnp.full((40, 40), 2.0)}
    tx = ox.accumulate(optax.chain(optax.add_decayed_weights(0.5), optax.sgd(1.0)), 2, ignore="frozen")
    result, state = train(tx, params, [{"w": jnp.ones(3), "frozen": jnp.full((40, 40), np.nan)}] * 3)
    assert_close(result, {"w": np.full(3, -0.5), "frozen": np.ones((40, 40))})
    assert max(leaf.size for leaf in jax.tree.leaves(state)) < 1600


def test_extra_arguments_reach_inner_from_the_closing_call():
    inner = optax.GradientTransformationExtraArgs(
        lambda params: (), lambda grads, state, params, *, gain: (jax.tree.map(lambda g: gain * g, grads), state)
    )
    assert feed(ox.accumulate(inner, 2), [1, 1], gain=[100.0, 7.0])[0] == [0, 7]


def test_the_mean_window_covers_the_last_128():
    tx = mean_of(lambda step: jnp.where(step < 10, 3, 1))

    def step(state, _):
        state = tx.update(PARAMS, state)[1]
        return state, ox.metrics(state)["accumulate/mean_window"]

    means = jax.lax.scan(step, tx.init(PARAMS), length=30 + 128)[1]
    assert means[jnp.array([0, 29, -2, -1])].tolist() == pytest.approx([0, 3, 130 / 128, 1])


def test_inject_hyperparams_may_supply_the_length_of_the_window():
    tx = optax.inject_hyperparams(lambda rate, rule: ox.accumulate(optax.sgd(rate), rule))(0.5, 2)
    assert feed(tx, [1, 3])[0] == [0, -1]


@pytest.mark.parametrize("rule", [8, ox.AngleThreshold(), ox.GradientDirection(poll=1), ox.NoiseScale()])
def test_a_step_stores_nothing_of_a_parameters_size(rule):
    params = dict.fromkeys(["a", "b", "frozen"], jax.ShapeDtypeStruct((1024, 1024), jnp.float32))
    groups = ox.partition({"frozen": ox.Group(None, "frozen"), "rest": ox.Group(ox.adafactor, learning_rate=1e-2)})
    assert temporary_bytes(ox.accumulate(groups, rule, ignore="frozen"), params) < 2**20


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: mean_of(0), "rule must be a whole number of at least 1, got 0"),
        (lambda: mean_of(2.5), "rule must be a whole number"),
        (lambda: mean_of("8"), "rule must be a number"),
        (lambda: mean_of(True), "rule must be a number"),
        (lambda: mean_of(None), "rule must be a number of micro-batches"),
        (lambda: mean_of(ox.AngleThreshold), r"Call it: AngleThreshold\(\)"),
        (lambda: mean_of(2, on_nonfinite="ignore"), "on_nonfinite must be one of"),
        (lambda: mean_of(2, ignore=3), "ignore must be a selector"),
        (lambda: mean_of(2, ignore="v").init(PARAMS), "ignore selects nothing.*Nearest paths: w"),
        (lambda: ox.accumulate(optax.adam, 2), "inner must be a gradient transformation.*Call it first"),
        (lambda: feed(mean_of(2), [1], jit=False, weight=[-1]), "weight must lie in"),
        (lambda: feed(mean_of(2), [1], weight=[jnp.ones(4)]), "weight must be one number"),
        (lambda: feed(mean_of(2), [1], flush=[jnp.ones(4, bool)]), "flush must be one boolean"),
        (lambda: mean_of(2).update(PARAMS, mean_of(1).init(PARAMS)), 'state of accumulate does not fit "w"'),
    ],
)
def test_mistakes_are_named(build, message):
    with pytest.raises(ValueError, match=message):
        build()


MICRO_BATCHES = st.tuples(st.floats(-100, 100, width=32) | st.just(np.nan), st.integers(0, 1000), st.booleans())


@given(st.integers(1, 4), st.lists(MICRO_BATCHES, min_size=1, max_size=10))
def test_any_sequence_follows_a_plain_python_model(size, batches):
    expected, window = [], []
    for value, weight, flush in batches:
        if weight and np.isfinite(value):
            window.append((value, weight))
        closes = window and (flush or len(window) == size)
        expected.append(sum(v * w for v, w in window) / sum(w for _, w in window) if closes else 0)
        window = [] if closes else window
    values, weights, flushes = zip(*batches, strict=True)
    assert feed(mean_of(size), values, jit=False, weight=weights, flush=flushes)[0] == pytest.approx(expected, abs=1e-4)
