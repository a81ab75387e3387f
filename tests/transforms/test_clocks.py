"""Schedules that follow the data, and the options that serve every rule."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optaxext as ox
from tests.transforms.test_accumulate import PARAMS, feed, mean_of, temporary_bytes
from tests.transforms.test_accumulation_rules import angle_between, windows


def timed(clock="batch", schedule=lambda time: time, **options):
    """For gradients of -1, its update is the time on its clock."""
    return ox.partition({"all": ox.Group(optax.sgd, learning_rate=schedule, clock=clock, **options)})


def times(tx, values, **extras):
    return [each for each in feed(tx, values, **extras)[0] if each]


def halving(time):
    return jnp.minimum((time + 1) / 2, 0.5 ** (time // 4))


def lengths(tx, grads):
    def step(state, grad):
        state = tx.update(grad, state, grad)[1]
        return state, ox.metrics(state)

    metrics = jax.lax.scan(step, tx.init(jax.tree.map(lambda leaf: leaf[0], grads)), grads)[1]
    return metrics["accumulate/window"][metrics["accumulate/stepped"] == 1].tolist(), metrics


BETWEEN = {
    "nothing": lambda tx: tx,
    "ours": lambda tx: ox.monitor(ox.skip_spikes(ox.average_weights(ox.offload(tx)))),
    "fuse": ox.fuse,
    "optax's": lambda tx: optax.apply_if_finite(optax.chain(optax.clip(9.0), optax.masked(tx, {"w": True})), 3),
    "a group": lambda tx: ox.partition({"outer": ox.Group(tx)}),
}


@pytest.mark.parametrize("name", BETWEEN)
def test_the_rate_is_read_at_the_middle_of_the_window_and_scaled_by_its_length(name):
    tx = ox.accumulate(BETWEEN[name](timed(window_power=0.5)), 4)
    assert times(tx, [-1] * 9, flush=[False] * 8 + [True]) == pytest.approx([2 * 1.5, 2 * 5.5, 8])


def test_without_accumulate_each_update_is_one_micro_batch():
    assert feed(timed(window_power=1.0), [-1] * 3)[0] == [0, 1, 2]
    assert feed(timed("token"), [-1] * 3, weight=[11, 21, 1])[0] == [5, 21, 32]
    assert feed(ox.skip_spikes(timed()), [-1, np.nan, -1])[0] == [0, 0, 2]
    assert feed(timed(), [-1] * 3, active=[{"all": turn != 1} for turn in range(3)])[0] == [0, 0, 2]


def test_dropped_data_counts_but_does_not_lengthen_the_window():
    values = [-1, np.nan, -1, -1, -1]
    assert times(ox.accumulate(timed(window_power=1.0), 2), values) == [2 * 1, 2 * 3.5]
    assert times(ox.accumulate(timed("token"), 2), values, weight=[10, 20, 1, 5, 6]) == [15, 36]
    assert times(ox.accumulate(timed(), 2, on_nonfinite="restart"), values) == [2.5]


def test_nested_windows_count_the_outermost_micro_batches():
    assert times(ox.accumulate(ox.accumulate(timed(window_power=1.0), 2), 3), [-1] * 12) == [6 * 2.5, 6 * 8.5]


def test_a_ready_optimizer_takes_the_window_power():
    tx = ox.accumulate(ox.partition({"all": ox.Group(optax.sgd(1.0), window_power=0.5)}), 4)
    assert times(tx, [-1] * 4) == [2]


def test_the_token_clock_loses_no_token():
    tx = ox.accumulate(timed("token"), 1)
    state = feed(tx, [-1] * 4, jit=False, weight=[10**15, jnp.int32(2**24 + 1), 0.5, 0.5])[1]
    high, low, fraction = state.inner.inner.groups["all"].inner.data.elapsed[1].tolist()
    assert (high * 2**20 + low, fraction) == (10**15 + 2**24 + 2, 0)


def test_tokens_are_summed_over_devices():
    tx = ox.accumulate(timed("token", window_power=1.0), 2, axis_name="data")

    def run(weight):
        state = tx.init(PARAMS)
        for _ in range(2):
            updates, state = tx.update({"w": -jnp.ones(3)}, state, PARAMS, weight=weight)
        return updates["w"][0]

    np.testing.assert_allclose(jax.jit(jax.vmap(run, axis_name="data"))(jnp.array([3, 7])), 2 * 9.5)


@pytest.mark.parametrize(("clock", "tokens"), [("batch", 1), ("token", 100)])
def test_seesaw_lengthens_the_window_as_the_rate_falls(clock, tokens):
    rule = ox.Seesaw(lambda time: halving(time / tokens), max_batches=6, clock=clock)
    assert windows(rule, {"w": np.ones((24, 2))}, [tokens] * 24) == [1, 1, 1, 1, 2, 2, 4, 6, 6]


def test_seesaw_counts_steps_and_survives_a_rate_of_zero():
    rule = ox.Seesaw(lambda step: jnp.array([0, 3, 2, 0])[step], base=2, max_batches=5, clock="step")
    assert windows(rule, {"w": np.ones((12, 2))}) == [2, 2, 3, 5]


@pytest.mark.parametrize("clock", ["batch", "token"])
def test_a_resume_in_mid_window_and_a_restart_are_exact(clock, tmp_path):
    tx = ox.accumulate(timed(clock, halving, window_power=0.5), ox.Seesaw(halving, max_batches=4, clock=clock))
    update = jax.jit(tx.update)

    def run(state, count):
        seen = []
        for _ in range(count):
            updates, state = update({"w": jnp.ones(3)}, state, PARAMS)
            seen.append(float(updates["w"][0]))
        return seen, state

    whole, last = run(tx.init(PARAMS), 16)
    with ox.checkpoint.Checkpointer(tmp_path) as saver:
        saver.save(9, run(tx.init(PARAMS), 9)[1], force=True)
        assert run(saver.restore(jax.eval_shape(tx.init, PARAMS)), 7)[0] == whole[9:]
    assert run(ox.restart_schedules(last), 16)[0] == whole


def test_a_run_that_changes_to_the_batch_clock_keeps_its_place(tmp_path):
    tx = ox.accumulate(timed(), 2)
    with ox.checkpoint.Checkpointer(tmp_path) as saver:
        saver.save(6, feed(ox.accumulate(timed("step"), 2), [-1] * 6)[1], force=True)
        state = saver.restore(tx.init(PARAMS))
    for _ in range(2):
        updates, state = tx.update({"w": -jnp.ones(3)}, state, PARAMS)
    assert updates["w"][0] == 6.5


def test_a_config_sets_clocks_and_options():
    schedule = {"name": "linear_schedule", "init_value": 1.0, "end_value": 0.0, "transition_steps": 8}
    options = {"precondition": True, "never_shrink": True, "measure": True, "average": ["value"]}
    config = {"optimizer": "sgd", "schedule": schedule, "clock": "batch", "window_power": 1}
    tx = ox.config.build(config | {"accumulate": {"name": "seesaw", "schedule": schedule, **options}})
    seen, _ = feed(tx, [-1] * 5, value=[1.0] * 5)
    assert seen == pytest.approx([1, 7 / 8, 6 / 8, 0, 2 * 4.5 / 8])


def test_a_window_that_never_shrinks():
    sizes = lambda step: jnp.array([2, 4, 1, 5, 3])[step]  # noqa: E731
    assert lengths(mean_of(sizes, never_shrink=True), {"w": jnp.ones((20, 2))})[0] == [2, 4, 4, 5, 5]


def test_a_fixed_window_reports_the_angle_and_the_noise_scale():
    grads = 1 + 3 * np.random.default_rng(0).standard_normal((200, 200))
    sizes, metrics = lengths(mean_of(4, measure=True), {"w": jnp.asarray(grads, jnp.float32)})
    assert set(sizes) == {4}
    assert metrics["accumulate/noise_scale"][-1] == pytest.approx(9, rel=0.15)
    assert metrics["accumulate/angle"][-1] == pytest.approx(angle_between(sum(grads[-4:-1]), sum(grads[-4:])), rel=1e-3)


@pytest.mark.lenient
@pytest.mark.parametrize("name", ["adam", "adafactor"])
def test_the_preconditioned_angle_divides_by_the_optimizers_moments(name):
    rng = np.random.default_rng(0)
    grads = rng.standard_normal((4, 2, 6, 6)) * rng.uniform(0.1, 3, (2, 6, 1)) * rng.uniform(0.1, 3, (2, 1, 6))
    adafactor = ox.adafactor(1e-2, axes=ox.Axes(stack=0, min_size=0))
    tx = ox.accumulate(optax.adam(1e-2, b2=0) if name == "adam" else adafactor, 2, measure=True, precondition=True)
    squares = grads[:2].mean(0) ** 2
    moment = squares + 0.01 * squares.mean()
    if name == "adafactor":
        # Which factor takes which floor is the optimizer's choice, and changes the angle by far less than this allows.
        rows, cols = squares.mean(2, keepdims=True), squares.mean(1, keepdims=True)
        moment = (rows + 0.01 * rows.mean()) * (cols / cols.mean(2, keepdims=True) + 0.01)
    first, second = (grads[2:] / np.sqrt(moment)).reshape(2, -1)
    angle = lengths(tx, {"w": jnp.asarray(grads, jnp.float32)})[1]["accumulate/angle"][-1]
    assert angle == pytest.approx(angle_between(first, first + second), rel=0.01)
    assert angle != pytest.approx(angle_between(grads[2].ravel(), grads[2:].sum(0).ravel()), rel=0.03)


def test_no_leaf_dominates_the_preconditioned_noise_scale():
    rng = np.random.default_rng(0)
    grads = {"quiet": 1e4 * (1 + 0.1 * rng.standard_normal((200, 50))), "noisy": rng.standard_normal((200, 50))}
    grads = jax.tree.map(lambda leaf: jnp.asarray(leaf, jnp.float32), grads)
    raw, own = (
        lengths(ox.accumulate(optax.sgd(0.1), 4, measure=True, precondition=flag), grads)[1] for flag in (False, True)
    )
    assert raw["accumulate/noise_scale"][-1] == pytest.approx(0.01, rel=0.2)
    assert own["accumulate/noise_scale"][-1] == pytest.approx(1.02, rel=0.2)


@pytest.mark.parametrize("options", [{}, {"measure": True, "precondition": True}])
def test_clocks_and_options_store_nothing_of_a_parameters_size(options):
    params = dict.fromkeys("ab", jax.ShapeDtypeStruct((1024, 1024), jnp.float32))
    group = ox.Group(ox.adafactor, learning_rate=halving, clock="token", window_power=0.5)
    assert temporary_bytes(ox.accumulate(ox.partition({"all": group}), ox.Seesaw(halving), **options), params) < 2**20


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: ox.Group(optax.sgd(0.1), clock="token"), 'clock="token" needs a schedule'),
        (lambda: timed(window_power=-1), "window_power must"),
        (lambda: ox.partition({"a": ox.Group(mean_of(2), window_power=0.5)}).init(PARAMS), "has one inside"),
        (lambda: ox.Seesaw(0.1), "schedule must be a schedule"),
        (functools.partial(ox.Seesaw, halving, base=8, max_batches=4), "max_batches must"),
        (functools.partial(ox.Seesaw, halving, clock="epoch"), "clock must"),
        (lambda: mean_of(1, measure=True), "window of 2 or more"),
        (lambda: mean_of(2, average=True), "average must name"),
    ],
)
def test_mistakes_are_named(build, message):
    with pytest.raises(ValueError, match=message):
        build()
