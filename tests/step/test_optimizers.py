"""Optimizers give the plain step's results, in the loop where that is exact and after it where it is not."""

import jax
import jax.numpy as jnp
import optax
import pytest

import optaxext as ox
from tests.helpers import assert_equal
from tests.step.tools import (
    ALL,
    AXES,
    SCANNED,
    adafactor,
    assert_all_in_backward,
    batches,
    compare,
    layer,
    loss_of,
    scan,
    scanned_loss,
    score,
    slow_but,
    weights,
)
from tests.transformations import TRANSFORMATIONS

pytestmark = pytest.mark.slow

ONE_PASS = {
    "adafactor": lambda: adafactor(momentum=0.9, weight_decay=0.1, weight_decay_mask="**/kernel"),
    "clip_by_history": lambda: optax.chain(ox.clip_by_history(warmup_steps=1, axes=AXES), optax.sgd(0.1)),
    "offload": lambda: ox.offload(optax.adam(1e-2), min_bytes=8),
    "monitor, average": lambda: ox.monitor(ox.average_weights(optax.sgd(0.1)), select="**"),
    "scale_by_depth": lambda: optax.chain(optax.sgd(0.1), ox.scale_by_depth(0.5, ["embed", ("layers/**", 0)])),
    "came": lambda: ox.came(1e-2, axes=AXES),
    "normuon": lambda: ox.normuon(1e-2, axes=AXES, matrices="**/kernel"),
    "sinkgd": lambda: ox.sinkgd(1e-2, axes=AXES, matrices="**/kernel"),
    "pallas": lambda: adafactor(backend="pallas"),
    "stages": lambda: optax.chain(
        ox.scale_by_factored_moments(axes=AXES),
        ox.clip_by_rms(0.5, axes=AXES),
        ox.scale_by_warmup(3),
        optax.scale(-0.1),
    ),
    "torch": lambda: ox.presets.torch(weight_decay=0.1, axes=AXES),
    "adamw": lambda: optax.adamw(optax.cosine_decay_schedule(1e-2, 5)),
    "lion": lambda: optax.lion(1e-2),
    "sgd": lambda: optax.chain(optax.clip(0.01), optax.sgd(0.1, momentum=0.9, nesterov=True)),
    "injected": lambda: optax.inject_hyperparams(optax.rmsprop)(1e-3),
    "MultiSteps": lambda: optax.MultiSteps(optax.adam(1e-2), 2).gradient_transformation(),
}
TWO_PASSES = {
    "optax's clip": lambda: optax.chain(optax.clip_by_global_norm(0.1), optax.sgd(1.0, momentum=0.5)),
    "our clip": lambda: ox.partition({"all": ox.Group(adafactor(momentum=0.5))}, clip_norm=0.1),
    "spikes, clip": lambda: ox.skip_spikes(optax.chain(optax.clip_by_global_norm(0.1), adafactor()), window=2),
    "apply_if_finite": lambda: optax.apply_if_finite(optax.adam(1e-2), 3),
    "accumulate": lambda: ox.accumulate(adafactor(), 2),
    "accumulate 1": lambda: ox.accumulate(optax.adam(1e-2), 1),
}


@jax.custom_vjp
def spoil(leaf, factor):
    return leaf


spoil.defvjp(lambda leaf, factor: (leaf, factor), lambda factor, grad: (grad * factor, None))


def spoiled_loss(params, tokens, factor):
    """Multiplies the gradient of the first layer's bias, which the backward loop reaches last, by `factor`."""

    def body(x, layers):
        rows = layers, jnp.stack([factor, 1.0, 1.0])
        return scan(x, rows, lambda x, row: layer(x, row[0] | {"bias": spoil(row[0]["bias"], row[1])}))

    return loss_of(body)(params, tokens)


def spoiled(*factors):
    return [(tokens, jnp.float32(factor)) for (tokens,), factor in zip(batches(len(factors)), factors, strict=True)]


@pytest.mark.parametrize("name", slow_but(ONE_PASS, "adafactor", "adamw", "clip_by_history", "offload"))
def test_one_pass_suffices(name):
    assert_all_in_backward(compare(scanned_loss, ONE_PASS[name](), in_backward=True)[0])


@pytest.mark.parametrize("name", slow_but(TWO_PASSES, "spikes, clip", "accumulate"))
def test_a_figure_of_the_whole_gradient_takes_a_second_pass(name):
    mode = "propagate" if name in ("optax's clip", "our clip") else "skip"  # the others have a guard
    data = spoiled(1, 1, 1e20, 1, jnp.nan)
    plan, _ = compare(spoiled_loss, TWO_PASSES[name](), data=data, in_backward=True, on_nonfinite=mode)
    assert_all_in_backward(plan, passes=2)


@pytest.mark.parametrize("name", ["optax's clip", "accumulate"])
def test_auto_never_takes_a_second_pass(name):
    plan, _ = compare(scanned_loss, TWO_PASSES[name](), data=batches(2))
    assert (set(plan.after_backward), plan.backward_passes) == (ALL, 1)
    assert "in_backward=True" in plan.after_backward["layers/kernel"]


def test_no_layer_moves_on_a_dropped_step():
    _, (params, _, _) = compare(spoiled_loss, ox.skip_spikes(adafactor()), data=spoiled(jnp.nan), in_backward=True)
    assert_equal(params, weights())


def test_a_figure_of_a_clipped_gradient_takes_a_third_pass():
    tx = optax.chain(optax.clip_by_global_norm(0.1), optax.apply_if_finite(optax.sgd(1.0), 3))
    assert_all_in_backward(compare(scanned_loss, tx, in_backward=True)[0], passes=3)


def test_a_loop_that_only_the_value_of_the_loss_needs_comes_before_both_passes():
    def chunked(params, tokens):
        x = scan(params["embed"][tokens], params["layers"])
        chunks = x.reshape(2, -1, x.shape[-1]), tokens.reshape(2, -1)
        return jax.lax.map(jax.checkpoint(lambda chunk: score(chunk[0], params["embed"], chunk[1])), chunks).mean()

    assert_all_in_backward(compare(chunked, TWO_PASSES["optax's clip"](), in_backward=True)[0], passes=2)


def test_a_global_clip_on_a_model_of_one_leaf():
    def loss(kernels, x):
        return jnp.sum(scan(x, kernels, lambda x, kernel: jnp.tanh(x @ kernel)))

    tx = optax.chain(optax.clip_by_global_norm(0.1), optax.adam(1e-2))
    plan, _ = compare(loss, tx, weights((3, 4, 4)), [(weights((2, 4)),)] * 2, in_backward=True)
    assert_all_in_backward(plan, {""}, passes=2)


@pytest.mark.parametrize(
    "rule", [2, ox.AngleThreshold(60.0), ox.GradientDirection(poll=1, max_batches=3), ox.NoiseScale()], ids=repr
)
def test_a_window_that_restarts_needs_one_pass(rule):
    tx = ox.accumulate(optax.chain(optax.clip_by_global_norm(0.1), adafactor()), rule, on_nonfinite="restart")
    extras = [{"weight": weight} for weight in (1.0, 2.0, 3.0, 0.0, 1.0, 2.0, 1.0)]
    plan, (_, state, _) = compare(spoiled_loss, tx, data=spoiled(1, jnp.nan, 1, jnp.inf, 1, 1, 1), extras=extras)
    assert_all_in_backward(plan)
    assert ox.metrics(state)["accumulate/skipped"] == 1


def test_groups_with_schedules_and_traced_flags():
    groups = {
        "frozen": ox.Group(None, "layers/bias"),
        "layers": ox.Group(adafactor, "layers/**", learning_rate=optax.linear_schedule(0.1, 0.01, 3)),
        "rest": ox.Group(optax.adam, learning_rate=1e-2),
    }
    extras = [{"active": {"layers": flag, "rest": not flag}} for flag in (True, False, True)]
    plan, _ = compare(scanned_loss, ox.partition(groups), extras=extras, in_backward=True)
    assert_all_in_backward(plan, {"embed", "layers/kernel"})


@pytest.mark.parametrize("link", [ox.kahan_summation, lambda: ox.kahan_summation("int8"), ox.stochastic_rounding])
def test_half_precision_weights_round_to_the_same_numbers(link):
    def loss(params, tokens):  # its gradients are exact, so the same random bits must give the same weights
        return scan(0.0, params, lambda x, own: x + jnp.sum(own["kernel"].astype(jnp.float32) * tokens))

    params = weights({"kernel": (3, 8, 8)}, dtype=jnp.bfloat16)
    plan, _ = compare(
        loss, optax.chain(ox.accumulate(optax.sgd(2.0**-12), 1), link()), params, rtol=0, in_backward=True
    )
    assert plan.in_backward == ("kernel",)


@pytest.mark.parametrize("tx", [ox.adafactor(1e-2, axes=ox.Axes()), optax.lamb(1e-2)], ids=["adafactor", "lamb"])
def test_a_statistic_across_layers_keeps_the_leaf_for_later(tx):
    plan, _ = compare(scanned_loss, tx, data=batches(2))
    assert (set(plan.after_backward), plan.in_backward) == (SCANNED, ("embed",))
    with pytest.raises(ValueError, match=r'layers/bias is scanned.*all 3 layers.*"layers/\*\*": Axes\(stack=0\)'):
        compare(scanned_loss, tx, in_backward=True)


def test_leaves_of_one_loop_may_differ():
    tx = ox.adafactor(1e-2, axes={"layers/kernel": ox.Axes(stack=0)})
    plan, _ = compare(scanned_loss, tx)
    assert (set(plan.after_backward), set(plan.in_backward)) == ({"layers/bias"}, {"embed", "layers/kernel"})


@pytest.mark.parametrize("name", TRANSFORMATIONS)
def test_every_transformation_gives_the_plain_result(name, monkeypatch):
    # Some of them have no axes for this stack, and must still be rewritten correctly.
    monkeypatch.setattr("optaxext._advice.mistakes.contradicted_defaults", lambda *_: ())

    def loss(params, tokens):
        return (
            scanned_loss({"embed": params["first"]["kernel"], "layers": params["second"]}, tokens + 0)
            * params["first"]["bias"].sum()
        )

    params = weights({"first": {"kernel": (10, 8), "bias": (8,)}, "second": {"kernel": (3, 8, 8), "bias": (3, 8)}})
    plan, _ = compare(loss, TRANSFORMATIONS[name](), params)
    assert not any("could not be reordered" in reason for reason in plan.after_backward.values())
