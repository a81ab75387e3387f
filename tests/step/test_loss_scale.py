"""`dynamic_loss_scale`, in a loop of one's own and under `train_step`."""

import functools
import itertools
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax.training.dynamic_scale import DynamicScale
from hypothesis import example, given
from hypothesis import strategies as st

import optaxext as ox
from tests.helpers import assert_close, assert_equal

SGD, TINY = optax.sgd(1.0), 2.0**-26  # half of that rounds to zero in float16


def scale_of(state):
    return ox.metrics(state)["loss_scale/scale"]


def own_step(loss_fn, tx):
    @jax.jit
    def step(params, state, *args):
        loss, grads = jax.value_and_grad(lambda params: loss_fn(params, *args) * scale_of(state))(params)
        updates, new = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), new, loss / scale_of(state)

    return step


STEPS = {"own loop": own_step, "train_step": functools.partial(ox.train_step, in_backward=False)}


def linear(w, slope):
    """Its gradient is `slope`, which passes through float16 on the way."""
    return slope * jnp.sum(w.astype(jnp.float16).astype(jnp.float32))


def run(make_step, tx, slopes, w=None, state=None):
    w = jnp.zeros(2) if w is None else w
    step, state = make_step(linear, tx), tx.init(w) if state is None else state
    for slope in slopes:
        w, state, _ = step(w, state, jnp.float32(slope))
    return w, state


ADAM = optax.adam(0.1)
SCALED_ADAM = ox.dynamic_loss_scale(ADAM, 2.0**15, 3)
ADAM_STEP = own_step(linear, SCALED_ADAM)


@jax.jit
def flaxs_step(scaler, w, state, slope):
    scaler, is_finite, _, grads = scaler.value_and_grad(linear)(w, slope)
    updates, new = ADAM.update(grads, state, w)
    return scaler, *optax.tree.where(is_finite, (w + updates, new), (w, state))


@given(st.lists(st.sampled_from([TINY, 0.25, 1.0, 64.0, np.inf, np.nan]), max_size=24))
@example([0.25] * 16 + [64.0] * 9 + [np.nan] * 150)  # up to an overflow, down again, and to the least scale
def test_the_scale_and_the_weights_follow_flaxs(slopes):
    scaler = DynamicScale(growth_interval=3, scale=jnp.float32(2**15), fin_steps=jnp.int32(0))
    w = theirs = jnp.zeros(2)
    state, their_state = SCALED_ADAM.init(w), ADAM.init(w)
    for slope in np.float32(slopes):
        w, state, _ = ADAM_STEP(w, state, slope)
        scaler, theirs, their_state = flaxs_step(scaler, theirs, their_state, slope)
        assert state.scale == scaler.scale
    assert_close((w, state.inner), (theirs, their_state))


@pytest.mark.parametrize("make_step", STEPS.values(), ids=STEPS)
def test_a_gradient_that_float16_loses_arrives_and_the_loss_is_unscaled(make_step):
    assert not run(STEPS["train_step"], SGD, [TINY])[0].any()
    tx = ox.dynamic_loss_scale(SGD)
    assert_equal(run(make_step, tx, [TINY])[0], jnp.full(2, -TINY))
    assert make_step(linear, tx)(jnp.ones(2), tx.init(jnp.ones(2)), 0.5)[2] == 1


@pytest.mark.parametrize("make_step", STEPS.values(), ids=STEPS)
def test_around_accumulate_an_overflow_costs_one_micro_batch(make_step):
    w, state = run(make_step, ox.dynamic_loss_scale(ox.accumulate(SGD, 2)), [1, 4, 2])
    assert (w[0], scale_of(state)) == (-1.5, 2**14)


@pytest.mark.parametrize("make_step", STEPS.values(), ids=STEPS)
@pytest.mark.parametrize("on_nonfinite", ["skip", "restart"])
def test_inside_accumulate_an_overflow_costs_the_window(make_step, on_nonfinite):
    tx = ox.accumulate(ox.dynamic_loss_scale(SGD), 2, on_nonfinite=on_nonfinite)
    w, state = run(make_step, tx, [1, 4, 2, 3])
    assert (w[0], scale_of(state)) == (-2.5, 2**14)


def test_a_clip_inside_sees_the_true_gradients():
    w, _ = run(STEPS["train_step"], ox.dynamic_loss_scale(ox.clip_globally(SGD, 1.0)), [0.5, 1.0])
    assert w[0] == pytest.approx(-0.5 - 0.5**0.5)


@pytest.mark.lenient
def test_float16_weights_learn_under_adam():
    w, state = run(STEPS["train_step"], ox.dynamic_loss_scale(optax.adam(1e-4)), [1e-6] * 50, jnp.ones(4096, "float16"))
    assert (w.dtype, state.inner[0].nu.dtype) == (jnp.float16, jnp.float32)
    assert w.astype(float).mean() == pytest.approx(1 - 50 * 0.99e-4, abs=2e-4)


SCALED = ox.dynamic_loss_scale(SGD)
MISPLACED = {
    "after a clip": optax.chain(optax.clip_by_global_norm(1.0), SCALED),
    "in a clip": ox.clip_globally(SCALED, 1.0),
    "in a guard": ox.skip_spikes(SCALED),
    "in Optax's guard": optax.apply_if_finite(SCALED, 3),
    "in a group": ox.partition({"all": ox.Group(SCALED)}),
    "twice": ox.dynamic_loss_scale(SCALED),
}


@pytest.mark.parametrize("tx", MISPLACED.values(), ids=MISPLACED)
def test_what_would_read_scaled_gradients_is_refused(tx):
    with pytest.raises(ValueError, match="around the whole optimizer"):
        run(STEPS["train_step"], tx, [1])


@pytest.mark.parametrize(
    "wrap", [ox.monitor, ox.average_weights, ox.offload, optax.chain, lambda tx: optax.named_chain(("a", tx))]
)
def test_wrappers_that_only_hand_gradients_on_may_surround_it(wrap):
    assert run(STEPS["train_step"], wrap(SCALED), [0.5])[0][0] == -0.5


def test_finding_the_scale_gives_no_warning_but_a_gradient_that_is_never_finite_does():
    w, state = run(STEPS["train_step"], ox.dynamic_loss_scale(optax.sgd(2.0**-14)), [2.0**14] * 60)
    assert (w[0], scale_of(state)) == (-46, 2)
    step, w = STEPS["train_step"](lambda w: jnp.sqrt(w).sum(), SCALED), jnp.zeros(2)
    with pytest.warns(RuntimeWarning, match="gradient .* is not finite"):
        functools.reduce(lambda pair, _: step(*pair)[:2], range(60), (w, SCALED.init(w)))


def test_a_resumed_run_goes_on_with_its_scale_and_its_count(tmp_path):
    tx, slopes = ox.dynamic_loss_scale(ADAM, growth_interval=2), [4, 1, 1, 1, 0.5]
    with ox.checkpoint.Checkpointer(tmp_path) as checkpointer:
        checkpointer.save(2, run(own_step, tx, slopes[:2]))
        restored = checkpointer.restore(run(own_step, tx, []))
    w, state = run(own_step, tx, slopes[2:], *restored)
    assert_equal((w, state), run(own_step, tx, slopes))
    assert (state.scale, state.finite_steps, state.overflows) == (2**15, 1, 1)


ORDERS = {
    "inside": lambda: ox.accumulate(ox.dynamic_loss_scale(SGD, 16.0), 2),
    "around": lambda: ox.dynamic_loss_scale(ox.accumulate(SGD, 2), 16.0),
    "none": lambda: ox.accumulate(SGD, 2),
}


@pytest.mark.parametrize(("saved", "resumed"), list(itertools.product(ORDERS, repeat=2)))
def test_an_open_window_is_never_resumed_at_another_scale(tmp_path, saved, resumed):
    with ox.checkpoint.Checkpointer(tmp_path) as checkpointer, warnings.catch_warnings(record=True) as notes:
        warnings.simplefilter("always")
        checkpointer.save(1, run(STEPS["train_step"], ORDERS[saved](), [1]))
        restored = checkpointer.restore(run(STEPS["train_step"], ORDERS[resumed](), []))
    is_lost = (saved == "inside") != (resumed == "inside")
    assert any("window of 1 micro-batches" in str(note.message) for note in notes) == is_lost
    w, _ = run(STEPS["train_step"], ORDERS[resumed](), [3, 5], *restored)
    assert_close(w, jnp.full(2, -4.0 if is_lost else -2.0))


@pytest.mark.parametrize("wrap", [lambda tx: tx, lambda tx: ox.accumulate(tx, 2)])
def test_a_monitor_outside_reports_the_true_norms(wrap):
    tx = ox.monitor(wrap(ox.dynamic_loss_scale(SGD, 16.0, growth_interval=1)), per_layer=ox.Axes(stack=0))
    _, state = run(own_step, tx, [1, 1, 1, 3], jnp.zeros((2, 2)))
    norms = sorted(float(value) for name, value in ox.metrics(state).items() if "norm" in name)
    assert norms == pytest.approx([18**0.5, 18**0.5, 6, 6])


def test_devices_that_average_their_gradients_skip_together():
    tx = ox.dynamic_loss_scale(optax.chain(optax.stateless(lambda grads, _: jax.lax.pmean(grads, "i")), SGD))
    updates, state = jax.vmap(lambda grad: tx.update(grad, tx.init(grad), grad), axis_name="i")(jnp.array([1, jnp.inf]))
    assert (updates.tolist(), state.scale.tolist()) == ([0, 0], [2**14, 2**14])


LAYERS, WIDTH = 12, 96
KERNELS = jax.random.normal(jax.random.key(0), (LAYERS, WIDTH, WIDTH)) / WIDTH**0.5
X = jax.random.normal(jax.random.key(1), (64, WIDTH), jnp.float16)


def deep_loss(kernels, x, gains):
    """A large gain makes the gradient of its layer overflow, and those of the layers before it."""

    def layer(x, own):
        y = jnp.tanh(x @ own[0].astype(jnp.float16))
        return y + own[1] * (y - jax.lax.stop_gradient(y)), None

    return jnp.mean(jax.lax.scan(layer, x, (kernels, gains))[0].astype(jnp.float32) ** 2)


CALM, WILD = jnp.zeros(LAYERS, jnp.float16), jnp.zeros(LAYERS, jnp.float16).at[4].set(60_000)


@pytest.mark.parametrize(("skip", "passes", "still"), [("step", 2, LAYERS), ("layer", 1, 5)])
def test_under_a_limit_an_overflow_stops_the_step_or_only_the_layers_that_it_reaches(skip, passes, still):
    tx = ox.dynamic_loss_scale(optax.sgd(1.0, momentum=0.5), 2.0**17, skip=skip)
    step, state = ox.train_step(deep_loss, tx, memory_limit=2.95 * KERNELS.nbytes), tx.init(KERNELS)
    report = ox.describe_step(step, KERNELS, state, X, CALM)
    assert (report.fits, report.backward_passes) == (True, passes)
    grads = jax.grad(lambda kernels: 2.0**17 * deep_loss(kernels, X, CALM))(KERNELS) / 2**17

    kernels, state, loss = step(jnp.copy(KERNELS), state, X, WILD)
    assert (scale_of(state), float(loss)) == (2**16, pytest.approx(float(deep_loss(KERNELS, X, CALM)), rel=1e-2))
    assert_equal(kernels[:still], KERNELS[:still])
    assert not state.inner[0].trace[:still].any()
    np.testing.assert_allclose((KERNELS - kernels)[still:], grads[still:], atol=0.02 * abs(grads).max())

    kernels, state, _ = step(jnp.copy(KERNELS), tx.init(KERNELS), X, CALM)
    np.testing.assert_allclose(KERNELS - kernels, grads, atol=0.02 * abs(grads).max())


def test_in_a_loop_of_ones_own_skipping_by_layer_keeps_the_state_finite():
    tx, w = ox.dynamic_loss_scale(ADAM, 4.0, skip="layer"), jnp.zeros(2)
    updates, state = tx.update(jnp.array([8, jnp.inf]), tx.init(w), w)
    assert_close((updates, state.inner[0].mu, state.scale), (jnp.array([-0.1, 0]), jnp.array([0.2, 0]), 2.0))


@pytest.mark.parametrize("setting", [{"initial_scale": 0}, {"growth_interval": 0.5}, {"skip": "leaf"}])
def test_a_bad_setting_is_named(setting):
    with pytest.raises(ValueError, match=next(iter(setting))):
        ox.dynamic_loss_scale(SGD, **setting)


def test_a_config_scales_the_loss_outside_its_clip():
    config = {"optimizer": "sgd", "learning_rate": 1.0, "clip_norm": 1.0, "dynamic_loss_scale": True}
    w, state = run(STEPS["train_step"], ox.config.build(config), [4.0, 0.5])
    assert (w[0], scale_of(state)) == (-0.5, 2**14)


@pytest.mark.slow
def test_a_lora_that_must_be_sliced_or_tiled_gets_the_scaled_backward_pass():
    def loss(adapter, kernels, x):
        x += x @ adapter.astype(x.dtype) @ adapter.astype(x.dtype).T
        return 1e-4 * deep_loss(kernels, x, CALM)

    adapter, x = 0.1 * KERNELS[0, :, :2], jnp.tile(X, (32, 1))
    expected = jax.grad(lambda own: 2.0**24 * loss(own, KERNELS, x))(adapter) / 2**24
    assert not jax.grad(loss)(adapter, KERNELS, x).any()

    tx = ox.dynamic_loss_scale(optax.trace(0.0), 2.0**24)  # whose state is the gradient
    step = ox.train_step(loss, tx, memory_limit=KERNELS.nbytes + 8 * x.nbytes)
    measures = ox.describe_step(step, adapter, tx.init(adapter), KERNELS, x).measures
    assert any(sentence.startswith(("Slices", "Tiles")) for sentence in measures)
    _, state, _ = step(adapter, tx.init(adapter), KERNELS, x)
    np.testing.assert_allclose(state.inner.trace, expected, atol=0.02 * abs(expected).max())


@pytest.mark.parametrize("in_backward", [False, True])
def test_inside_a_window_an_overflow_costs_only_its_layer_that_window(in_backward):
    def loss_fn(params, slopes):
        return sum(linear(w, slopes[name]) for name, w in params.items())

    tx = ox.accumulate(ox.dynamic_loss_scale(SGD, 1024.0, skip="layer"), 2)
    params = {"overflows": jnp.zeros(4), "calm": jnp.zeros(4)}
    step, state = ox.train_step(loss_fn, tx, in_backward=in_backward), tx.init(params)
    for slope in (1.0, 1.0, 1e3, 1.0, 1.0, 1.0):  # 1e3 times the scale is past float16's largest number
        params, state, _ = step(params, state, {"overflows": slope, "calm": 1.0})
    assert params["overflows"].tolist() == [-2.0] * 4
    assert params["calm"].tolist() == [-3.0] * 4
    assert scale_of(state) == 512
