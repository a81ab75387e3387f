import functools
import types

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st

import optaxext as ox

WORKED_ANGLES = [50, 30, 27, 22, 23, 19, 19.5, 20, 22]


def turning_by(angles):
    """Gradients, as 1 x 2 matrices, whose running sum turns by these degrees."""
    headings = np.radians(np.cumsum([0, *angles]))
    sums = np.arange(1, len(headings) + 1)[:, None] * np.stack([np.cos(headings), np.sin(headings)], 1)
    return np.diff(sums, axis=0, prepend=0)[:, None]


def first(grads):
    return jax.tree.map(lambda leaf: leaf[0], grads)


@functools.cache
def runner(rule):
    tx = ox.accumulate(optax.identity(), rule)

    def step(state, batch):
        state = tx.update(batch[0], state, weight=batch[1])[1]
        return state, ox.metrics(state)

    return jax.jit(lambda grads, weights: jax.lax.scan(step, tx.init(first(grads)), (grads, weights))[1])


def history(rule, grads, weights=None):
    """The metrics after each micro-batch. Every leaf of `grads` has the micro-batches along its first axis."""
    grads = jax.tree.map(lambda leaf: jnp.asarray(leaf, jnp.float32), grads)
    weights = np.ones(len(jax.tree.leaves(grads)[0])) if weights is None else weights
    metrics = runner(rule)(grads, jnp.asarray(weights, jnp.float32))
    return {name.removeprefix("accumulate/"): np.asarray(values) for name, values in metrics.items()}


def windows(rule, grads, weights=None):
    metrics = history(rule, grads, weights)
    return metrics["window"][metrics["stepped"] == 1].tolist()


def angle_between(a, b):
    return np.degrees(np.arccos(np.clip(a @ b / np.linalg.norm(a) / np.linalg.norm(b), -1, 1)))


def reference_windows(rule, weighted):
    """The rules as the manual states them, in float64, on the whole vector."""
    lengths, window, variance, signal = [], [], 0.0, 0.0
    for gradient in weighted:
        window.append(gradient)
        k, sums = len(window), np.cumsum(window, 0)
        angles = [angle_between(sums[i - 1], sums[i]) for i in range(1, k)]
        if isinstance(rule, ox.AngleThreshold):
            closes = k >= 2 and angles[-1] <= rule.degrees
        elif isinstance(rule, ox.GradientDirection):
            closes = k >= 3 and angles[-1] >= rule.alpha * min(angles[:-1])
        else:
            closes = k >= 2 and k * signal >= rule.factor * variance
        if closes or k == rule.max_batches:
            if isinstance(rule, ox.NoiseScale):
                squares, total = np.sum(np.square(window)), sums[-1] @ sums[-1]
                variance = rule.decay * variance + (squares - total / k) / (k - 1)
                signal = rule.decay * signal + (total - squares) / (k * (k - 1))
            lengths.append(k)
            window = []
    return lengths


@pytest.mark.parametrize(
    ("rule", "k"),
    [
        (ox.GradientDirection(alpha=1.0), 6),
        (ox.GradientDirection(alpha=1.0, poll=None), 6),
        (ox.GradientDirection(alpha=1.1, max_batches=20), 10),
        (ox.GradientDirection(stop="falling"), 3),
        (ox.GradientDirection(alpha=1.0, check_every=2, max_batches=20), 10),
        (ox.GradientDirection(alpha=1.0, max_batches=4), 4),
        (ox.AngleThreshold(20.0), 7),
        (ox.AngleThreshold(5.0, max_batches=9), 9),
    ],
)
def test_stops_match_the_worked_example_at_every_scale(rule, k):
    for scale in (1e-12, 1e-6, 1.0, 1e10):
        assert windows(rule, {"w": scale * turning_by(WORKED_ANGLES)})[0] == k


def test_by_default_a_window_closes_once_the_angle_falls_by_less_than_a_quarter():
    # From the third micro-batch on, the angles are 0.7, 0.71 and 0.8 of the least before them.
    assert windows(ox.GradientDirection(), {"w": turning_by([50, 35, 25, 20, 10, 5])})[0] == 5


def test_the_angle_is_reported_in_degrees():
    angles = history(ox.AngleThreshold(5.0, max_batches=10), {"w": turning_by(WORKED_ANGLES)})["angle"]
    np.testing.assert_allclose(angles, [0, *WORKED_ANGLES], rtol=1e-4)


@pytest.mark.parametrize(
    ("first", "second", "degrees"),
    [
        ([0, 0], [1, 2], 0),
        ([1, 2], [0, 0], 0),
        ([1, 2], [-1, -2], 0),
        ([1, 2], [2, 4], 0),
        ([1, 2], [-2, -4], 180),
        ([1, 0], [0, 1e-3], np.degrees(1e-3)),
        ([1e-12, 0], [0, 1e10], 90),
    ],
)
def test_zero_parallel_and_tiny_angles(first, second, degrees):
    angles = history(ox.AngleThreshold(), {"w": np.array([first, second])})["angle"]
    assert angles[1] == pytest.approx(degrees, rel=1e-4)


@pytest.mark.parametrize("rule", [ox.AngleThreshold(), ox.GradientDirection(alpha=1.0, poll=None), ox.NoiseScale(1.0)])
@given(
    seed=st.integers(0, 1000), exponent=st.integers(-12, 10), noise=st.sampled_from([0.3, 1, 3]), weighted=st.booleans()
)
def test_windows_match_a_float64_reference(rule, seed, exponent, noise, weighted):
    rng = np.random.default_rng(seed)
    grads = (10.0**exponent * (rng.standard_normal(30) + noise * rng.standard_normal((60, 30)))).astype(np.float32)
    weights = rng.integers(2000, 4000, 60) if weighted else np.ones(60)
    tree = {"a": grads[:, :20].reshape(60, 4, 5), "b": grads[:, 20:]}
    assert windows(rule, tree, weights) == reference_windows(rule, weights[:, None] * grads.astype(np.float64))


def test_every_watched_matrix_must_have_settled_and_vectors_are_not_watched():
    early, late = turning_by([50, 60, 30, 20, 10, 5, 4]), turning_by(WORKED_ANGLES[:7])
    never = turning_by([50, 40, 30, 20, 10, 5, 4])[:, 0]
    assert windows(ox.GradientDirection(alpha=1.0), {"early": early, "late": late, "vector": never})[0] == 6
    assert windows(ox.GradientDirection(alpha=1.0), {"early": early[:, 0], "late": late[:, 0]})[0] == 6


def test_leaves_are_drawn_afresh_for_each_window_from_the_seed():
    # Three micro-batches a window, and an angle that tells which leaf was watched.
    grads = {f"leaf{degrees}": np.tile(turning_by([5, degrees]), (30, 1, 1)) for degrees in (10, 20, 30)}

    def watched(seed):
        return history(ox.GradientDirection(poll=1, seed=seed), grads)["angle"][2::3].round().tolist()

    assert set(watched(0)) == {10, 20, 30}
    assert watched(0) != watched(1)


def test_the_noise_scale_estimates_the_ratio_of_noise_to_signal():
    grads = 1 + 3 * np.random.default_rng(0).standard_normal((600, 200))
    metrics = history(ox.NoiseScale(1.0), {"w": grads})
    assert metrics["noise_scale"][-1] == pytest.approx(9, rel=0.1)
    assert 9 <= metrics["window"][-1] <= 10


def test_a_rule_of_ones_own_decides_and_reports():
    class EnoughWeight:
        def init(self):
            return 0

        def observe(self, closed, batch):
            return batch.earlier_weight + batch.weight >= 10, closed

        def close(self, closed):
            return closed + 1

        def metrics(self, closed):
            return {"closed": closed}

    metrics = history(EnoughWeight(), {"w": np.ones((5, 2))}, [4, 4, 4, 10, 1])
    assert metrics["stepped"].tolist() == [0, 0, 1, 1, 0]
    assert metrics["closed"].tolist() == [0, 0, 1, 2, 2]


@pytest.mark.parametrize(
    ("rule", "name", "value"),
    [
        (ox.AngleThreshold, "degrees", 0),
        (ox.AngleThreshold, "degrees", 200),
        (ox.AngleThreshold, "max_batches", 0),
        (ox.GradientDirection, "alpha", -1),
        (ox.GradientDirection, "poll", 0),
        (ox.GradientDirection, "check_every", 0),
        (ox.GradientDirection, "stop", "up"),
        (ox.NoiseScale, "factor", 0),
        (ox.NoiseScale, "decay", 1.5),
    ],
)
def test_bad_settings_are_refused_by_name(rule, name, value):
    with pytest.raises(ValueError, match=f"{name} must"):
        rule(**{name: value})


@pytest.mark.parametrize(
    ("observe", "message"),
    [
        (lambda count, batch: (batch.k > 2, batch.angle()), "0.0, not 0"),
        (lambda count, batch: (batch.k > 2, (count, count)), "turns a state of"),
        (lambda count, batch: (count + 1, batch.k > 2), r"Return \(closes, state\)"),
        (lambda count, batch: batch.k > 2, r"Return \(closes, state\)"),
        (lambda count, batch: (batch.angle("kernl") < 1, count), 'nearest are "kernel"'),
    ],
)
def test_mistakes_in_a_rule_of_ones_own_are_named(observe, message):
    tx, grads = (
        ox.accumulate(optax.identity(), types.SimpleNamespace(init=int, observe=observe)),
        {"kernel": jnp.ones(2)},
    )
    with pytest.raises(ValueError, match=message):
        tx.update(grads, tx.init(grads))
