"""Likely mistakes get a sentence with the remedy, and correct set-ups get none."""

import jax
import jax.numpy as jnp
import optax
import pytest

import optaxext as ox
from optaxext._advice.mistakes import refuse_harmful_order

ADAM, STACK = optax.adam(1e-3), ox.Axes(stack=0)
pytestmark = pytest.mark.lenient


def shaped(*shape, dtype=jnp.float32):
    return {"w": jax.ShapeDtypeStruct(shape, dtype), "b": jax.ShapeDtypeStruct((3,), dtype)}


WIDE, HALF = shaped(4, 4), shaped(4, 4, dtype=jnp.bfloat16)
LORA = {"a": jnp.ones((8, 2)), "b": jnp.zeros((2, 8)), "bias": jnp.zeros(8)}
RAMP = optax.linear_schedule(0.0, 1.0, 5)
INTO_BOX = optax.stateless_with_tree_map(lambda update, weight: jnp.clip(weight + update, -1, 1) - weight)
BASE_FROZEN = ox.partition({"base": ox.Group(None, "w"), "rest": ox.Group(ADAM)})
MISTAKES = [
    (optax.chain(ox.kahan_summation(), ADAM), HALF, "undoes the rounding"),
    (ox.skip_spikes(optax.chain(ADAM, ox.stochastic_rounding(), ox.scale_by_warmup(5))), HALF, "undoes the rounding"),
    (optax.chain(ox.scale_by_warmup(5), ADAM), WIDE, "which cancels it"),
    (ox.fuse(optax.chain(ox.scale_by_warmup(5), ox.adafactor())), WIDE, "which cancels it"),
    (optax.chain(optax.scale_by_schedule(RAMP), ADAM), WIDE, "which cancels it"),
    (optax.chain(ox.scale_by_warmup(5), optax.adafactor(0.1)), WIDE, "which cancels it"),
    (optax.chain(ox.scale_by_warmup(5), optax.lion(0.1)), WIDE, "which cancels it"),
    (optax.chain(ox.scale_by_warmup(5), ADAM, optax.contrib.reduce_on_plateau()), WIDE, "which cancels it"),
    (optax.chain(ox.accumulate(ADAM, 8), optax.add_decayed_weights(0.1)), WIDE, "decay follows accumulate"),
    (optax.chain(ox.accumulate(optax.identity(), 8), ADAM), WIDE, "moments follows accumulate"),
    (optax.chain(ox.accumulate(optax.identity(), 8), ox.adafactor()), WIDE, "moments follows accumulate"),
    (ox.adafactor(), shaped(2, 128, 128), '"w": Axes(stack=0)'),
    (ox.adafactor(), shaped(3, 128, 4, 32), "Axes(rows=1, cols=(2, 3), stack=0)"),
    (ox.adafactor(axes={"w": STACK}), shaped(3, 4, 32, 128), "Axes(rows=(1, 2), cols=3, stack=0)"),
    (ox.presets.optax(1e-4), LORA, '"b": a matrix that starts at zero'),
    (ADAM, HALF, "loses every update under about 0.002"),
    (ox.accumulate(BASE_FROZEN, 4), WIDE, '"w": accumulate keeps 64 bytes'),
    (optax.contrib.muon(1e-3), shaped(2, 4, 4), '"w": Optax\'s muon leaves'),
    (optax.apply_if_finite(ox.accumulate(optax.sgd(1.0), 2), 3), HALF, "ox.clip_globally(tx, None)"),
]
ROUNDED = optax.chain(optax.adamw(1e-3), ox.scale_by_warmup(5), ox.kahan_summation())
CORRECT = [
    (optax.chain(optax.clip_by_global_norm(1.0), ROUNDED, optax.identity()), HALF),
    (ox.monitor(ox.average_weights(ox.accumulate(ox.skip_spikes(ox.partition({"a": ox.Group(ROUNDED)})), 2))), HALF),
    (ox.partition({"a": ox.Group(optax.MultiSteps(optax.apply_if_finite(ROUNDED, 3), 2))}), HALF),
    (optax.chain(ox.accumulate(ox.adafactor(weight_decay=0.1), 2), ox.stochastic_rounding()), HALF),
    (optax.chain(optax.add_decayed_weights(0.1), ox.accumulate(optax.scale_by_adam(), 2), optax.scale(-0.1)), WIDE),
    (optax.chain(ox.scale_by_warmup(5), optax.sgd(0.1)), WIDE),
    (optax.chain(optax.adam(RAMP), optax.trace(0.9), optax.clip_by_global_norm(1.0)), WIDE),
    (optax.chain(ADAM, ox.scale_by_warmup(5), ox.clip_by_rms(1.0), optax.clip_by_block_rms(1.0)), WIDE),
    (optax.contrib.mechanize(optax.adam(RAMP)), WIDE),
    (optax.contrib.schedule_free_adamw(1e-3, warmup_steps=5), WIDE),
    (optax.adafactor(RAMP, momentum=0.9), WIDE),
    (optax.fromage(RAMP), WIDE),
    (optax.chain(ox.accumulate(ADAM, 8), INTO_BOX), WIDE),
    (optax.chain(ox.kahan_summation(), ADAM), WIDE),
    (ox.adafactor(), HALF),
    (ox.adafactor(1e-4), LORA),
    (ox.adafactor(axes={"w": STACK}), shaped(2, 128, 128)),
    (ox.adafactor(axes=ox.Axes(factored=False)), shaped(128, 4, 32)),
    (ox.adafactor(), shaped(3, 3, 128, 128)),
    (ox.adafactor(), shaped(4096, 8)),
    (ox.adafactor(1e-4, multiply_by_parameter_scale=False), LORA),
    (ox.accumulate(BASE_FROZEN, 4, ignore="w"), WIDE),
    (optax.chain(ADAM, optax.contrib.reduce_on_plateau()), WIDE),
]


@pytest.mark.parametrize(("tx", "params", "words"), MISTAKES, ids=[case[2][:24] for case in MISTAKES])
def test_a_mistake_gets_one_warning(tx, params, words):
    report = ox.describe(tx, params)
    assert [words in sentence for sentence in report.warnings] == [True]
    assert f"Warning: {report.warnings[0]}" in str(report)


@pytest.mark.parametrize(("tx", "params"), CORRECT)
def test_a_correct_set_up_gets_none(tx, params):
    assert ox.describe(tx, params).warnings == ()


@pytest.mark.parametrize(
    ("tx", "decayed"),
    [
        (optax.adamw(1e-3, mask={"w": True, "b": False}), ["w"]),
        (ox.accumulate(ox.fuse(optax.adamw(1e-3)), 2), ["b", "w"]),
        (optax.adamw(1e-3, weight_decay=0.0), []),
        (optax.adafactor(1e-3), []),
        (optax.chain(ox.adafactor(), ox.kahan_summation()), []),
        (ox.adafactor(weight_decay=0.1, weight_decay_mask=ox.matrices()), ["w"]),
        (ox.config.build({"optimizer": {"name": "adamw", "mask": {"matrices": {}}}, "learning_rate": 0.1}), ["w"]),
    ],
)
def test_describe_shows_which_leaves_decay(tx, decayed):
    report = ox.describe(tx, WIDE)
    assert [path for path, leaf in report.leaves.items() if leaf.decays] == decayed
    assert ("decays" in str(report)) == bool(decayed)


def test_the_ready_mask_counts_a_stack_of_vectors_as_a_vector():
    params, axes = {"scale": jnp.ones((3, 8)), "kernel": jnp.ones((3, 8, 8))}, STACK
    report = ox.describe(ox.adafactor(weight_decay=0.1, weight_decay_mask=ox.matrices(axes), axes=axes), params)
    assert [path for path, leaf in report.leaves.items() if leaf.decays] == ["kernel"]


def lora_loss(params, x):
    return jnp.sum(x @ params["a"] @ params["b"] + params["bias"])


def test_train_step_gives_the_same_warnings_once():
    groups = {"frozen": ox.Group(None, "a"), "rest": ox.Group(ADAM)}
    tx, params = ox.accumulate(ox.partition(groups), 2, on_nonfinite="restart"), jax.tree.map(jnp.copy, LORA)
    step = ox.train_step(lora_loss, tx)
    with pytest.warns(ox.SetupWarning) as caught:
        params, state, _ = step(params, tx.init(params), jnp.ones((2, 8)))
    assert tuple(str(own.message) for own in caught) == ox.describe(tx, LORA).warnings
    step(params, state, jnp.ones((2, 8)))  # any warning is an error


def test_a_matrix_of_zeros_that_a_preset_would_barely_move_is_refused():
    tx = ox.presets.optax(1e-4)
    with pytest.raises(ValueError, match=r'"b": a matrix that starts at zero.*ox\.adafactor'):
        ox.train_step(lora_loss, tx)(LORA, tx.init(LORA), jnp.ones((2, 8)))


ORDERS = [case for case in MISTAKES if any(word in case[2] for word in ("rounding", "cancels", "follows"))]


@pytest.mark.parametrize(("tx", "params", "words"), ORDERS, ids=[case[2] for case in ORDERS])
def test_links_in_a_harmful_order_are_refused_every_time(tx, params, words):
    step = ox.train_step(lambda params: jnp.sum(params["w"]), tx, pass_value=True)
    for _ in range(2):
        with pytest.raises(ValueError, match=words):
            step.trace(params, jax.eval_shape(tx.init, params))
    with pytest.raises(ValueError, match=f"^Here: .*{words}"):
        refuse_harmful_order(tx, "Here: ")


def test_a_partition_that_trains_nothing_is_warned_of():
    tx = ox.partition({"all": ox.Group(None, "*"), "rest": ox.Group(ADAM)})
    with pytest.warns(UserWarning, match="Every parameter is frozen"):
        assert "Every parameter is frozen" in ox.describe(tx, WIDE).warnings[0]
