import functools
import re

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from flax.core import FrozenDict
from hypothesis import given
from hypothesis import strategies as st

import optaxext as ox
from tests.helpers import assert_close, assert_equal, gradients_like, random_tree, train

pytestmark = pytest.mark.lenient  # Optax's Adam needs it

LAYER = {"bias": (4,), "kernel": (6, 4)}
SHAPES = {"encoder": LAYER, "head": LAYER}
PAIR = {"a": jnp.zeros(()), "b": jnp.zeros(())}
ONES = {"a": jnp.ones(()), "b": jnp.ones(())}


def pair(a=None, b=None, **options):
    """Two groups of plain SGD, with these options of `Group` and of `partition`."""
    settings = {"a": a or {}, "b": b or {}}
    groups = {name: ox.Group(optax.sgd, name, **{"learning_rate": 1.0} | own) for name, own in settings.items()}
    return ox.partition(groups, **options)


def floats(tree):
    return {name: float(value) for name, value in tree.items()}


class EquinoxLayer(eqx.Module):
    bias: jax.Array
    kernel: jax.Array


class EquinoxModel(eqx.Module):
    encoder: EquinoxLayer
    head: EquinoxLayer

    def __call__(self, x):
        raise AssertionError("A module full of labels is not a function.")


CONTAINERS = {
    "dict": lambda tree: tree,
    "FrozenDict": FrozenDict,
    "NNX": lambda tree: nnx.State(jax.tree.map(nnx.Param, tree)),
    "Equinox": lambda tree: EquinoxModel(EquinoxLayer(**tree["encoder"]), EquinoxLayer(**tree["head"])),
}
LABELS = {"encoder": {"bias": "frozen", "kernel": "frozen"}, "head": {"bias": "adam", "kernel": "rest"}}


@pytest.mark.parametrize("container", CONTAINERS.values(), ids=CONTAINERS)
@pytest.mark.parametrize("how", ["selectors", "labels", "prefix labels", "labels in the container", "function"])
def test_equals_optax_partition_in_every_container(container, how):
    rate = optax.linear_schedule(0.1, 0.01, 3)
    selectors = ("encoder/**", [re.compile("bias$")]) if how == "selectors" else (None, None)
    labels = {
        "labels": LABELS,
        "prefix labels": LABELS | {"encoder": "frozen"},
        "labels in the container": container(LABELS),
        "function": lambda params: jax.tree.unflatten(jax.tree.structure(params), jax.tree.leaves(LABELS)),
    }
    groups = {
        "frozen": ox.Group(None, selectors[0]),
        "adam": ox.Group(optax.adam, selectors[1], learning_rate=rate),
        "rest": ox.Group(optax.lamb(0.1)),
    }
    theirs = optax.partition({"frozen": optax.set_to_zero(), "adam": optax.adam(rate), "rest": optax.lamb(0.1)}, LABELS)

    def run(tx, container):
        params = container(random_tree(SHAPES))
        state = tx.init(params)
        for grads in gradients_like(random_tree(SHAPES), 3):
            updates, state = tx.update(container(grads), state, params)
            params = optax.apply_updates(params, updates)
        return params

    assert_close(run(ox.partition(groups, labels=labels.get(how)), container), run(theirs, dict))


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_half_precision_parameters_get_the_float32_updates(dtype):
    rest = ox.Group(ox.adafactor(rounding=None))
    tx = ox.partition({"adam": ox.Group(optax.adamw, "**/bias", learning_rate=1e-3), "rest": rest})
    half = random_tree(SHAPES, dtype=dtype)
    grads = random_tree(SHAPES, seed=1, scale=1e-4, dtype=dtype)
    wide, wide_grads = optax.tree.cast((half, grads), jnp.float32)
    assert_close(tx.update(grads, tx.init(half), half), tx.update(wide_grads, tx.init(wide), wide), atol=0)


def test_a_frozen_group_has_no_state_and_does_not_count_in_the_clip():
    tx = ox.partition({"a": ox.Group(None, "a"), "b": ox.Group(optax.sgd(1.0))}, clip_norm=1.0)
    updates, state = tx.update({"a": jnp.array(np.nan), "b": jnp.array(4.0)}, tx.init(PAIR), PAIR)
    assert floats(updates) == pytest.approx({"a": 0, "b": -1})
    assert state.groups["a"] is None


@pytest.mark.parametrize("size", [1.0, 1e30])
def test_gradient_weights_act_before_the_clip(size):
    tx = pair(a={"grad_weight": 3.0}, b={"grad_weight": 4.0}, clip_norm=1.0)
    updates, _ = tx.update(optax.tree.scale(size, ONES), tx.init(PAIR), PAIR)
    assert floats(updates) == pytest.approx({"a": -0.6, "b": -0.8}, rel=1e-5)


def test_an_inactive_group_stands_still_and_one_compile_serves_every_subset():
    rate = optax.linear_schedule(1.0, 0.0, 10)
    tx = ox.partition({name: ox.Group(optax.adam, name, learning_rate=rate) for name in "ab"}, clip_norm=1.0)
    step = jax.jit(lambda state, grads, flag: tx.update(grads, state, PAIR, active={"a": flag, "b": ~flag}))
    before = tx.init(PAIR)
    updates, after = step(before, {"a": jnp.float32(0.5), "b": jnp.float32(np.nan)}, jnp.array(True))
    assert floats(updates) == pytest.approx({"a": -1, "b": 0}, rel=1e-4)
    assert_equal(after.groups["b"], before.groups["b"])
    for flag in (True, False):
        arguments = after, ONES, jnp.array(flag)
        with jax.no_tracing():
            updates, after = step(*arguments)
    assert floats(ox.learning_rates(after)) == pytest.approx({"a": 0.9, "b": 1.0})


def test_an_inactive_groups_work_is_skipped_not_masked():
    calls = []
    spy = optax.stateless(lambda grads, _: (jax.debug.callback(lambda: calls.append(1)), grads)[1])
    tx = ox.partition({"all": ox.Group(spy)})
    step = jax.jit(lambda flag: tx.update(ONES, tx.init(PAIR), active={"all": flag}))
    for flag in (False, True, False):
        step(flag)
    jax.effects_barrier()
    assert calls == [1]


def test_an_epoch_clock_moves_only_with_end_epoch():
    tx = pair(a={"learning_rate": lambda epoch: 0.5**epoch, "clock": "epoch"}, b={"learning_rate": lambda s: 0.5**s})
    _, state = train(tx, PAIR, [ONES] * 3)
    updates, state = tx.update(ONES, ox.end_epoch(state), PAIR)
    assert floats(updates) == {"a": -0.5, "b": -0.125}
    assert floats(ox.learning_rates(state)) == {"a": 0.5, "b": 0.125}


def test_a_plateau_observes_a_loss_once_however_many_steps_follow():
    tx = pair(a={"plateau": ox.Plateau(factor=0.5, patience=2)})
    _, state = train(tx, PAIR, [ONES] * 31, state=ox.end_epoch(tx.init(PAIR), loss=1.0))
    assert floats(ox.learning_rates(state)) == {"a": 1, "b": 1}


def test_a_plateau_follows_pytorch():
    # ReduceLROnPlateau(factor=0.5, patience=1, threshold=0.1, cooldown=2) in PyTorch 2.13, from a rate of 1.
    losses = [1.0, 0.95, 0.93, 0.92, 0.91, 0.91, 0.91, 0.5, np.nan, 0.6, 0.6, 0.6]
    rates = [1, 1, 0.5, 0.5, 0.5, 0.5, 0.25, 0.25, 0.25, 0.25, 0.125, 0.125]
    tx = pair(a={"plateau": ox.Plateau(0.5, 1, 0.1, 2)})
    state, seen = tx.init(PAIR), []
    for loss in losses:
        updates, state = tx.update(ONES, jax.jit(ox.end_epoch)(state, loss), PAIR)
        seen.append(-float(updates["a"]))
    assert seen == rates
    assert ox.metrics(state)["plateau/scale/a"] == 0.125


def test_a_rate_scale_replaces_the_last_and_multiplies_the_plateaus():
    groups = {
        "a": ox.Group(optax.sgd, "a", learning_rate=1.0, plateau=ox.Plateau(0.5, 0)),
        "b": ox.Group(optax.sgd(1.0)),
    }
    tx = ox.accumulate(optax.chain(optax.identity(), ox.fuse(ox.partition(groups))), 1)
    step = jax.jit(tx.update)
    _, state = step(ONES, tx.init(PAIR))
    state = ox.end_epoch(ox.end_epoch(state, 1.0), 1.0)
    state = ox.set_rate_scale(ox.set_rate_scale(state, {"a": 9, "b": 0.25}), {"a": 0.5})
    assert floats(ox.learning_rates(state)) == {"a": 1}
    with jax.no_tracing():
        updates, state = step(ONES, state)
    assert floats(updates) == {"a": -0.25, "b": -0.25}
    assert floats(ox.learning_rates(state)) == {"a": 0.25}


def test_the_controls_keep_the_boxes_of_an_nnx_optimizer():
    model = nnx.Linear(3, 2, rngs=nnx.Rngs(0))
    groups = {"all": ox.Group(optax.sgd, learning_rate=1.0, plateau=ox.Plateau(0.5, 0))}
    optimizer = nnx.Optimizer(model, ox.partition(groups), wrt=nnx.Param)
    structure = jax.tree.structure(optimizer.opt_state)
    for _ in range(2):
        optimizer.opt_state = ox.set_rate_scale(ox.end_epoch(optimizer.opt_state, 1.0), {"all": 0.5})
    assert jax.tree.structure(optimizer.opt_state) == structure
    optimizer.update(model, jax.tree.map(jnp.ones_like, nnx.state(model)))
    assert model.bias[...].tolist() == [-0.25, -0.25]
    with pytest.raises(ValueError, match=r"Pass its \.opt_state"):
        ox.end_epoch(optimizer)


def test_an_accumulator_in_each_group_keeps_its_own_window_and_schedule():
    def windowed(size):
        return lambda rate: ox.accumulate(optax.sgd(rate), size)

    groups = {
        name: ox.Group(windowed(size), name, learning_rate=lambda s: s + 1.0) for name, size in (("a", 2), ("b", 3))
    }
    params, state = train(ox.partition(groups), PAIR, [ONES] * 6, extras=[{"weight": 5}] * 6)
    assert floats(params) == {"a": -(1 + 2 + 3), "b": -(1 + 2)}
    assert [ox.metrics(state)[f"accumulate/steps/{name}"] for name in "ab"] == [3, 2]


def test_groups_nest_and_are_named_by_path():
    tx = ox.partition({"outer": ox.Group(pair())})
    state = ox.set_rate_scale(tx.init(PAIR), {"outer": 0.5, "outer/a": 0.5})
    updates, state = tx.update(ONES, state, PAIR, active={"outer/b": False})
    assert floats(updates) == {"a": -0.25, "b": 0}
    assert floats(ox.learning_rates(state)) == {"outer/a": 0.25, "outer/b": 0.5}


def test_selectors_inside_a_group_see_full_paths_and_need_only_match_somewhere():
    decayed = functools.partial(ox.adafactor, weight_decay=1.0, weight_decay_mask="head/kernel")
    tx = ox.partition({name: ox.Group(decayed, f"{name}/**", learning_rate=0.5) for name in SHAPES})
    params = random_tree(SHAPES)
    updates, _ = tx.update(optax.tree.zeros_like(params), tx.init(params), params)
    assert_close(updates["head"].pop("kernel"), -0.5 * params["head"]["kernel"])
    assert optax.tree.norm(updates) == 0


def test_the_group_that_takes_the_rest_may_come_first_or_be_empty():
    tx = ox.partition({"rest": ox.Group(optax.adam(1.0)), "all": ox.Group(optax.sgd(2.0), "*")})
    assert floats(tx.update(ONES, tx.init(PAIR), PAIR)[0]) == {"a": -2, "b": -2}


def test_a_none_gradient_leaves_its_parameter_and_the_states_structure_alone():
    tx = ox.partition({"all": ox.Group(optax.adamw(1.0))})
    updates, state = tx.update({"a": None, "b": jnp.ones(())}, tx.init(ONES), ONES)
    assert updates["a"] is None
    assert jax.tree.structure(state) == jax.tree.structure(tx.init(ONES))


def test_rates_can_be_swept_under_vmap():
    def first_update(rate):
        tx = pair(a={"learning_rate": rate})
        return tx.update(ONES, tx.init(PAIR))[0]["a"]

    assert jax.vmap(first_update)(jnp.array([1.0, 2.0])).tolist() == [-1, -2]


SGD = optax.sgd(1.0)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: ox.Group(optax.adam), "needs a learning_rate"),
        (lambda: ox.Group(SGD, learning_rate=0.1), "ready transformation with a rate of its own"),
        (lambda: ox.Group(optax.adam, learning_rate="1e-3"), "learning_rate must be a number"),
        (lambda: ox.Group("adam"), "optimizer must be a gradient transformation"),
        (lambda: ox.Group(functools.partial(ox.adafactor, momentum=2), learning_rate=1), "momentum must lie"),
        (lambda: ox.Group(SGD, clock="epochs"), "Did you mean 'epoch'"),
        (lambda: ox.Group(SGD, clock="epoch"), "needs a schedule"),
        (lambda: ox.Group(SGD, grad_weight=-1), "grad_weight must lie"),
        (lambda: ox.Group(SGD, plateau=0.5), "plateau must be a Plateau"),
        (lambda: ox.Plateau(factor=1.0), "factor must lie"),
        (lambda: ox.partition({}), "groups must map names"),
        (lambda: ox.partition({"a": SGD}), "must be a Group"),
        (lambda: ox.partition({"a": ox.Group(SGD), "b": ox.Group(SGD)}), "Only one group may omit select"),
        (lambda: pair(labels={"a": "a"}), "Use one or the other"),
        (lambda: pair(clip_norm=0), "clip_norm must lie"),
        (lambda: pair().init({"a": 1.0, "bb": 1.0}), 'Group "b" selects nothing with "b". Nearest paths: bb'),
        (lambda: pair().init(PAIR | {"c": 1.0}), 'No group takes "c"'),
        (lambda: ox.partition({"x": ox.Group(SGD, "*"), "y": ox.Group(None, "a")}).init(PAIR), "move it up"),
        (lambda: ox.partition({"x": ox.Group(SGD)}, labels={"a": "x"}).init(PAIR), 'No group takes "b"'),
        (lambda: ox.partition({"x": ox.Group(SGD)}, labels={"a": "x", "b": "xx"}).init(PAIR), 'Did you mean "x"'),
        (lambda: pair().update(ONES, pair().init(PAIR), active={"c": True}), "active names the group 'c'"),
        (lambda: pair().update(ONES, pair().init(PAIR), active=["a"]), "active must map"),
        (lambda: ox.set_rate_scale(pair().init(PAIR), {"aa": 1}), 'Did you mean "a"'),
        (lambda: ox.set_rate_scale(pair().init(PAIR), {"a": -1}), 'scale of "a" must lie'),
        (lambda: ox.end_epoch(SGD.init(PAIR)), "this state has none"),
        (lambda: ox.end_epoch(pair().init(PAIR), jnp.ones(3)), "loss must be one number"),
    ],
)
def test_mistakes_are_named(mistake, message):
    with pytest.raises(ValueError, match=message):
        mistake()


@given(st.lists(st.tuples(st.booleans(), st.booleans()), min_size=1, max_size=6))
def test_each_group_equals_its_optimizer_run_on_its_own_steps(turns):
    rate = optax.linear_schedule(1.0, 0.1, 4)
    tx = ox.partition({name: ox.Group(optax.adam, name, learning_rate=rate) for name in "ab"})
    state, alone = tx.init(PAIR), {name: optax.adam(rate).init(PAIR[name]) for name in "ab"}
    for grads, flags in zip(gradients_like(PAIR, len(turns)), turns, strict=True):
        updates, state = tx.update(grads, state, active=dict(zip("ab", flags, strict=True)))
        for name, flag in zip("ab", flags, strict=True):
            expected, alone[name] = optax.adam(rate).update(grads[name], alone[name]) if flag else (0, alone[name])
            assert_close(updates[name], expected)


def test_the_rate_reaches_a_factory_that_injects_it():
    tx = ox.partition({"all": ox.Group(optax.inject_hyperparams(optax.sgd), learning_rate=lambda step: step + 1.0)})
    params, state = train(tx, PAIR, [ONES] * 3)
    assert params["a"] == -(1 + 2 + 3)
    assert tx.update(ONES, ox.set_rate_scale(state, {"all": 0.5}))[0]["a"] == -2


@pytest.mark.parametrize(
    ("wrap", "values"),
    [
        (ox.skip_spikes, [1, np.nan, 1]),
        (lambda inner: ox.skip_spikes(ox.accumulate(inner, 2)), [1, 1, np.nan, np.nan, 1, 1]),
        (lambda inner: optax.MultiSteps(inner, 2), [1, 1, 1, 1]),
    ],
)
def test_a_schedule_counts_only_the_calls_that_reach_the_optimizer(wrap, values):
    tx = ox.partition({"all": ox.Group(lambda rate: wrap(optax.sgd(rate)), learning_rate=lambda step: step + 1.0)})
    assert train(tx, PAIR, [optax.tree.scale(value, ONES) for value in values])[0]["a"] == -(1 + 2)


@pytest.mark.parametrize(
    ("keyword", "remedy"),
    [
        ("multiply_by_parameter_scale", r"functools.partial\(optimizer, multiply_by_parameter_scale=False\)"),
        ("weight_decay", r"functools.partial\(optimizer, weight_decay=False\)"),
        ("selector", "Did you mean select"),
    ],
)
def test_a_keyword_that_a_group_lacks_gets_its_remedy(keyword, remedy):
    with pytest.raises(TypeError, match=remedy):
        ox.Group(ox.adafactor, learning_rate=0.1, **{keyword: False})
