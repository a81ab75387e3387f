"""A config gives the optimizer that its Python spelling gives."""

import copy
import functools
import inspect
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import yaml
from flax import nnx

import optaxext as ox
from tests.helpers import assert_close, gradients_like, random_tree, train

SHAPES = {"embed": {"embedding": (4, 3)}, "encoder": {"kernel": (2, 3, 4), "bias": (4,)}, "head": {"bias": (4,)}}
PARAMS = random_tree(SHAPES)


def build(text):
    return ox.config.build(yaml.safe_load(text))


def assert_trains_alike(tx, expected, params=PARAMS, steps=4):
    gradients = gradients_like(params, steps)
    assert_close(train(tx, params, gradients)[0], train(expected, params, gradients)[0], atol=1e-6)


def rates(tx):
    return {name: float(rate) for name, rate in ox.learning_rates(tx.init(PARAMS)).items()}


@pytest.mark.lenient
def test_groups_inherit_the_optimizer_the_rate_and_the_schedule():
    tx = build("""
        learning_rate: 0.01
        optimizer: {name: adafactor, weight_decay: 0.01}
        schedule: {name: warmup_polynomial, warmup_steps: 2, total_steps: 10}
        clip_norm: 1.0
        groups:
          encoder: {select: "encoder/**", optimizer: frozen}
          embed: {select: "**/embedding", optimizer: adam, learning_rate: 0.1}
          default:
        accumulate: {name: gradient_direction, max_batches: 2}
    """)
    schedule = functools.partial(ox.schedules.warmup_polynomial, warmup_steps=2, total_steps=10)
    groups = {
        "encoder": ox.Group(None, "encoder/**"),
        "embed": ox.Group(optax.adam(schedule(0.1)), "**/embedding"),
        "default": ox.Group(ox.adafactor(schedule(0.01), weight_decay=0.01)),
    }
    rule = ox.GradientDirection(max_batches=2)
    assert_trains_alike(tx, ox.accumulate(ox.partition(groups, clip_norm=1.0), rule, ignore="encoder/**"), steps=6)
    assert rates(tx) == pytest.approx({"embed": 0.05, "default": 0.005})


BIASES = {"embed": {"embedding": False}, "encoder": {"kernel": False, "bias": True}, "head": {"bias": True}}
SPELLINGS = {
    "{optimizer: {name: fuse, inner: adam}, learning_rate: 0.1}": lambda: optax.adam(0.1),
    "{optimizer: [{name: clip, max_delta: 0.5}, scale_by_adam, scale_by_learning_rate], learning_rate: 0.1}": (
        lambda: optax.chain(optax.clip(0.5), optax.adam(0.1))
    ),
    "{optimizer: {name: adamw, weight_decay: 0.5, mask: {regex: bias$}}, learning_rate: 0.1, fuse: true}": (
        lambda: optax.adamw(0.1, weight_decay=0.5, mask=BIASES)
    ),
    "{optimizer: presets.transformers, learning_rate: 0.1}": lambda: ox.presets.transformers(0.1, relative_step=False),
    "{optimizer: {name: adafactor, axes: {'**/kernel': {stack: 0, min_size: 2}}, momentum: 0.5}}": (
        lambda: ox.adafactor(axes={"**/kernel": ox.Axes(stack=0, min_size=2)}, momentum=0.5)
    ),
}


@pytest.mark.lenient
@pytest.mark.parametrize("text", SPELLINGS)
def test_a_config_trains_as_its_python_spelling_does(text):
    assert_trains_alike(build(text), SPELLINGS[text]())


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("{}", 0.01),
        ("optimizer: presets.transformers", 0.01),
        ("optimizer: {name: presets.transformers, warmup_init: true}", 1e-6),
        ("optimizer: presets.torch", 0.01),
        ("optimizer: optax.adafactor", 1.0),
        ("optimizer: {name: AdamW, learning_rate: 0.3}", 0.3),
        ("optimizer: {name: torch, lr: 0.3}", 0.3),
        ("optimizer: {name: bit_transformer, lr: 0.5, total_steps: 100}", 0.5 / 25),
        ("{optimizer: {name: chain, transforms: [sgd, kahan_summation]}, learning_rate: 0.3}", 0.3),
        ("{optimizer: {name: skip_spikes, inner: {name: accumulate, inner: sgd, rule: 2}}, learning_rate: 0.3}", 0.3),
        ("{optimizer: polyak_sgd, learning_rate: 0.3}", 0.3),
        ("schedule: {name: warmup, steps: 4}", 0.01 / 4),
        ("schedule: {name: inverse_sqrt, peak: 0.4, warmup_steps: 4}", 0.1),
        ("learning_rate: {name: inverse_sqrt, peak: 0.4, warmup_steps: 4}", 0.1),
        ("{learning_rate: {name: constant, value: 0.4}, schedule: {name: warmup, steps: 4}}", 0.1),
        ("{Learning-Rate: 0.4, SCHEDULE: {Name: Warmup, steps: 4.0, shape: Cosine}}", 0.4 * np.sin(np.pi / 8) ** 2),
    ],
)
def test_the_first_rate_is_reported(text, expected):
    assert rates(build(text)) == pytest.approx({"default": expected}, rel=1e-5)


@pytest.mark.lenient
@pytest.mark.parametrize(
    ("schedule", "expected"),
    [
        ("{name: cooldown, total_steps: 4, steps: 2, target: {name: warmup, steps: 2}}", [1, 2, 2, 1]),
        ("{name: linear, end_value: 0, transition_steps: 4}", [2, 1.5, 1, 0.5]),
        ("{name: linear_schedule, init_value: 0, transition_steps: 2}", [0, 1, 2, 2]),
        ("{name: optax.warmup_cosine_decay_schedule, init_value: 0, warmup_steps: 1, decay_steps: 3}", [0, 2, 1, 0]),
        ("{name: piecewise_constant, boundaries_and_scales: {2: 0.5}}", [2, 2, 1, 1]),
        ("{name: join_schedules, boundaries: [2], schedules: [constant, {name: constant, value: 5}]}", [2, 2, 5, 5]),
        ("{name: sgdr, cosine_kwargs: [{init_value: 0, warmup_steps: 1, decay_steps: 3}]}", [0, 2, 1, 0]),
    ],
)
def test_a_schedule_gets_the_rate_as_its_peak(schedule, expected):
    tx = build(f"{{optimizer: sgd, learning_rate: 2, schedule: {schedule}}}")
    state, update, steps = tx.init(jnp.zeros(())), jax.jit(tx.update), []
    for _ in expected:
        step, state = update(jnp.ones(()), state)
        steps.append(-step)
    np.testing.assert_allclose(steps, expected, atol=1e-6)


def test_the_nearest_rate_wins():
    tx = build("""
        optimizer: {name: adam, learning_rate: 0.1}
        schedule: {name: warmup, steps: 2}
        groups:
          key: {select: "embed/*", learning_rate: 0.4}
          unscheduled: {select: "head/*", schedule: null}
          peak: {select: "**/bias", schedule: {name: constant, value: 0.7}}
          inherited:
    """)
    assert rates(tx) == pytest.approx({"key": 0.2, "unscheduled": 0.1, "peak": 0.7, "inherited": 0.05})


def test_a_partition_can_be_named_at_the_top_or_inside_a_group():
    groups = "{a: {select: 'embed/*', learning_rate: 0.5}, b: {}}"
    assert rates(build(f"optimizer: {{name: partition, groups: {groups}}}")) == pytest.approx({"a": 0.5, "b": 0.01})
    nested = build(f"{{learning_rate: 0.2, groups: {{all: {{optimizer: {{name: partition, groups: {groups}}}}}}}}}")
    assert rates(nested) == pytest.approx({"all/a": 0.5, "all/b": 0.2})


def test_plateaus_and_epoch_clocks_follow_end_epoch():
    tx = build("""
        learning_rate: 0.4
        plateau: {factor: 0.5, patience: 0}
        groups:
          epochs: {select: "embed/*", clock: epoch, plateau: false, schedule: {name: warmup, steps: 4}}
          cut:
    """)
    state = ox.end_epoch(ox.end_epoch(tx.init(PARAMS), 1.0), 2.0)
    _, state = jax.jit(tx.update)(PARAMS, state, PARAMS)
    assert ox.learning_rates(state) == pytest.approx({"epochs": 0.3, "cut": 0.2})


@pytest.mark.parametrize(
    ("text", "buffered"),
    [
        ("groups: {a: {select: '*/bias'}, b: {select: 'e*/*', optimizer: frozen}}", "encoder/bias head/bias"),
        ("groups: {rest: {optimizer: null}, a: {select: 'head/*'}}", "head/bias"),
        (
            "groups: {a: {select: '**'}, empty: {optimizer: frozen}}",
            "embed/embedding encoder/bias encoder/kernel head/bias",
        ),
        ("groups: {a: , b: {optimizer: Frozen}}\nlabels: {embed: a, encoder: b, head: b}", "embed/embedding"),
        (
            "groups: {a: , b: {select: 'encoder/*', optimizer: frozen}}\naccumulate: {rule: 2, ignore: 'head/*'}",
            "embed/embedding",
        ),
    ],
)
def test_the_accumulator_ignores_exactly_the_frozen_leaves(text, buffered):
    tx = ox.config.build({"accumulate": 2} | yaml.safe_load(text))
    _, state = jax.eval_shape(tx.update, PARAMS, jax.eval_shape(tx.init, PARAMS), PARAMS)
    assert sorted(state.buffer) == buffered.split()


def test_wrappers_act_on_the_whole_at_the_top_and_on_one_group_inside_it():
    tx = build("""
        skip_spikes: {sigma: 4}
        accumulate: {name: AngleThreshold, degrees: 30, on_nonfinite: emit}
        groups: {a: {select: "head/*", accumulate: 2, skip_spikes: true}, b: {}}
    """)
    names = jax.eval_shape(lambda: ox.metrics(tx.init(PARAMS))).keys()
    assert {"accumulate/angle", "spikes/skipped", "accumulate/steps/a", "spikes/skipped/a"} <= names
    assert not any(name.endswith("/b") for name in names - {"learning_rate/b"})


@pytest.mark.parametrize("key", ["kahan_summation", "stochastic_rounding"])
def test_rounding_keeps_small_updates_of_half_precision_weights(key):
    tx = build(f"{{optimizer: sgd, learning_rate: 0.001, {key}: true, fuse: {{window_size: 4}}}}")
    ones = {"w": jnp.ones(64, jnp.bfloat16)}
    params, _ = train(tx, ones, [ones] * 100)
    assert np.asarray(params["w"], np.float32).mean() == pytest.approx(0.9, abs=0.01)


@pytest.mark.parametrize(
    ("axes", "floats"),
    [
        ("{}", 24),
        ("{min_size: 2}", 2 * (3 + 4)),
        ("{name: Axes, rows: 0, cols: [1, 2]}", 2 + 12),
        ("{kernel: {factored: false}, '*': {min_size: 2}}", 24),
        ("[{select: [{regex: ^ker}, kernel], rows: [0, 1], cols: 2}]", 6 + 4),
    ],
)
def test_axes_set_the_size_of_the_moments(axes, floats):
    tx = build(f"optimizer: {{name: adafactor, axes: {axes}}}")
    state = jax.eval_shape(tx.init, {"kernel": jnp.ones((2, 3, 4))})
    assert sum(leaf.size for leaf in jax.tree.leaves(state) if leaf.ndim) == floats


@pytest.mark.parametrize(
    "optimizer",
    [
        {"name": "adam", "mu_dtype": "BFloat16"},
        {"name": "adafactor", "momentum": np.float32(0.9), "dtype_momentum": jnp.bfloat16},
    ],
)
def test_dtypes_are_named(optimizer):
    state = jax.eval_shape(ox.config.build({"optimizer": optimizer, "learning_rate": 0.1}).init, PARAMS)
    assert sum(leaf.dtype == jnp.bfloat16 for leaf in jax.tree.leaves(state)) == 4


@pytest.mark.lenient
def test_an_optax_mask_takes_a_selector_under_nnx():
    model = nnx.Linear(2, 2, bias_init=nnx.initializers.ones, kernel_init=nnx.initializers.ones, rngs=nnx.Rngs(0))
    tx = build("{optimizer: {name: adamw, weight_decay: 0.5, mask: kernel}, learning_rate: 1}")
    nnx.Optimizer(model, tx, wrt=nnx.Param).update(model, jax.tree.map(jnp.zeros_like, nnx.state(model)))
    assert_close([model.kernel[...], model.bias[...]], [np.full((2, 2), 0.5), np.ones(2)])


def test_an_optax_mask_that_selects_nothing_is_an_error():
    with pytest.raises(ValueError, match=r"selects nothing.*encoder/kernel"):
        build("{optimizer: {name: adamw, mask: '**/kernal'}, learning_rate: 1}").init(PARAMS)


def public_factories():
    for prefix, module in (("", ox), ("presets.", ox.presets), ("schedules.", ox.schedules)):
        for name in module.__all__:
            thing = getattr(module, name)
            returns = str(inspect.signature(thing).return_annotation) if inspect.isfunction(thing) else ""
            if prefix == "schedules." or "GradientTransformation" in returns or hasattr(thing, "observe"):
                yield prefix + name


@pytest.mark.parametrize("name", sorted(set(public_factories()) - {"Rule"}))
def test_every_factory_of_ours_can_be_named(name):
    key = "schedule" if name.startswith("schedules.") else "accumulate" if name[0].isupper() else "optimizer"
    with pytest.raises(ValueError, match="Unknown key 'bogus'"):
        ox.config.build({key: {"name": name, "bogus": 1}})


def test_build_leaves_its_argument_alone_and_keeps_no_hold_on_it():
    config = {
        "optimizer": {"name": "sgd", "learning_rate": 0.5},
        "groups": {"a": {"select": (re.compile("."),)}, "b": None},
    }
    before = copy.deepcopy(config)
    tx = ox.config.build(config)
    assert config == before
    config["optimizer"]["learning_rate"] = 9
    assert rates(tx) == {"a": 0.5, "b": 0.5}


def test_registered_factories_serve_as_optimizers_wrappers_schedules_and_rules():
    class EveryOther:
        def init(self):
            return ()

        def observe(self, state, batch):
            return batch.k >= 2, state

    ox.config.register("scaled_sgd", lambda step_size, /, factor=1: optax.scale(-step_size * factor))
    ox.config.register("Doubled", lambda inner: optax.chain(inner, optax.scale(2.0)))
    ox.config.register("a_tenth", lambda peak: lambda step: peak / 10)
    ox.config.register("every_other", EveryOther)
    tx = build("""
        optimizer: {name: doubled, inner: {name: ScaledSGD, factor: 1.5}}
        learning_rate: 10
        schedule: a_tenth
        accumulate: every_other
    """)
    assert train(tx, jnp.zeros(()), [jnp.ones(())] * 3)[0] == pytest.approx(-3)
    with pytest.raises(ValueError, match=r"a_tenth returns .* no transformation"):
        build("optimizer: {name: a_tenth, peak: 1}")
    with pytest.raises(ValueError, match="Did you mean 'scaled_sgd'"):
        build("optimizer: scald_sgd")


@pytest.mark.parametrize(
    ("name", "factory", "message"),
    [("Adam", optax.sgd, "built in"), ("frozen", optax.sgd, "built in"), ("", optax.sgd, "name"), ("x", 1, "factory")],
)
def test_register_refuses_taken_names_and_things_that_cannot_be_called(name, factory, message):
    with pytest.raises(ValueError, match=message):
        ox.config.register(name, factory)
