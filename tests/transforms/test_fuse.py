import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import optaxext as ox
from optaxext._protocol.descriptions import repack as fuse_like
from optaxext._protocol.descriptions import unpack as unfuse
from tests.helpers import assert_close, assert_equal, gradients_like, random_tree, train

pytestmark = pytest.mark.lenient  # Optax's Adam needs it

SMALL = ox.Axes(min_size=2)
# The leaves differ in size a hundredfold, so that a statistic shared by mistake would show.
PARAMS = {
    f"layer{i}": random_tree({"kernel": (6, 4), "bias": (4,)}, seed=i, scale=10.0 ** (i % 3 - 1)) for i in range(4)
}


def groups():
    members = {
        "frozen": ox.Group(None, "layer0/**"),
        "biases": ox.Group(optax.adam, "**/bias", learning_rate=optax.linear_schedule(0.1, 0, 5)),
        "rest": ox.Group(ox.adafactor(0.1, axes=SMALL)),
    }
    return ox.partition(members)


def by_path(path, leaf):
    return leaf * len(jax.tree_util.keystr(path)) * int(path[0].key[-1])


def on_the_host(grad, _):
    return jax.pure_callback(np.sign, grad, grad)


def seeded_by_the_gradient(grad, _):
    return jax.random.normal(jax.random.fold_in(jax.random.key(0, impl="rbg"), jnp.argmax(grad)), grad.shape)


PER_LEAF = {
    "callback": lambda: optax.stateless_with_tree_map(on_the_host),
    "own random bits": lambda: optax.stateless_with_tree_map(seeded_by_the_gradient),
    "adafactor with rules and a mask": lambda: ox.adafactor(
        0.1, momentum=0.9, weight_decay=0.5, weight_decay_mask="layer[12]/*", axes={"layer[01]/kernel": SMALL}
    ),
    "partition": groups,
    "optax.adafactor": lambda: optax.adafactor(0.1, 2),
    "adamw with a mask": lambda: optax.adamw(
        0.1, weight_decay=0.5, mask={name: name in ("layer0", "layer3") for name in PARAMS}
    ),
    "lamb": lambda: optax.lamb(0.1),
    "sm3": lambda: optax.sm3(0.1),
    "noise": lambda: optax.noisy_sgd(0.1, key=0),
    "jitted": lambda: optax.GradientTransformation(optax.adam(0.1).init, jax.jit(optax.adam(0.1).update)),
    "injected": lambda: optax.inject_hyperparams(optax.adamw)(optax.linear_schedule(0.1, 0, 5)),
    "reads paths": lambda: optax.stateless(lambda grads, _: jax.tree.map_with_path(by_path, grads)),
    "closes over a tree": lambda: optax.stateless(lambda grads, _: optax.tree.mul(grads, PARAMS)),
}


def stack_sizes(state):
    return sorted(len(stack) for stack in state.stacks.values())


# No two of their leaves have the same program, or `vmap` would change its result.
NEVER_STACKED = ("callback", "own random bits", "noise", "reads paths", "closes over a tree")


@pytest.mark.parametrize("name", PER_LEAF)
def test_changes_no_result(name):
    build = PER_LEAF[name]
    assert bool(ox.describe(ox.fuse(build()), PARAMS).buckets) == (name not in NEVER_STACKED)
    gradients = gradients_like(PARAMS, 3)
    assert_close(train(ox.fuse(build()), PARAMS, gradients)[0], train(build(), PARAMS, gradients)[0], atol=1e-5)


def test_the_state_unstacks_to_the_inner_state_and_back():
    gradients = gradients_like(PARAMS, 2)
    (_, fused), (_, plain) = train(ox.fuse(groups()), PARAMS, gradients), train(groups(), PARAMS, gradients)
    assert stack_sizes(fused) == [3, 3, 3, 3]
    assert jax.tree.structure(unfuse(fused)) == jax.tree.structure(plain)
    assert_close(unfuse(fused), plain)
    assert_equal(fuse_like(fused, unfuse(fused)), fused)
    assert ox.metrics(fused) == ox.metrics(plain)
    assert ox.learning_rates(fused) == pytest.approx({"biases": 0.08, "rest": 0.1})


def test_stochastic_rounding_is_left_unstacked_and_draws_the_same_bits():
    params, tx = optax.tree.cast(PARAMS, jnp.bfloat16), optax.chain(optax.sgd(1e-3), ox.stochastic_rounding())
    gradients = gradients_like(params, 3)
    assert not ox.describe(ox.fuse(tx), params).buckets
    assert_equal(train(ox.fuse(tx), params, gradients)[0], train(tx, params, gradients)[0])


def test_traced_flags_of_groups_inside_stay_exact():
    gradients = gradients_like(PARAMS, 3)
    extras = [{"active": {"biases": flag}} for flag in (True, False, True)]
    results = [train(tx, PARAMS, gradients, extras=extras)[0] for tx in (ox.fuse(groups()), groups())]
    assert_close(*results, atol=1e-5)


def test_an_inner_that_needs_extra_arguments_stays_exact():
    def update(grads, state, params, *, gain):
        return jax.tree.map(lambda grad: gain * grad, grads), state

    tx = optax.chain(optax.GradientTransformationExtraArgs(lambda _: (), update), optax.sgd(0.1, 0.9))
    gradients, extras = gradients_like(PARAMS, 2), [{"gain": 2.0}, {"gain": 3.0}]
    assert_close(*(train(each, PARAMS, gradients, extras=extras)[0] for each in (ox.fuse(tx), tx)), atol=1e-5)


def swap(grads, _):
    return grads | {"layer0": grads["layer1"], "layer1": grads["layer0"]}


@pytest.mark.parametrize(
    "inner",
    [
        optax.clip_by_global_norm(1.0),
        optax.flatten(optax.adam(0.1)),
        optax.stateless(swap),
        ox.accumulate(optax.sgd(0.1), 2),
        ox.partition({"all": ox.Group(optax.sgd(0.1))}, clip_norm=1.0),
    ],
)
def test_an_inner_that_mixes_leaves_is_refused_with_the_remedy(inner):
    with pytest.raises(ValueError, match=r'fuse needs.*mixes "layer\d/\w+" with "layer\d/\w+".*outside'):
        ox.fuse(inner).init(PARAMS)


@pytest.mark.parametrize(
    ("limits", "sizes"),
    [
        ({}, [7]),
        ({"window_size": 3}, [3, 3]),
        ({"window_size": 1}, []),
        ({"memory_threshold": 5 * 64}, [2, 5]),
        ({"memory_threshold": "0.32kB", "max_leaf_bytes": "1KiB"}, [2, 5]),
        ({"max_leaf_bytes": 64}, [7]),
        ({"max_leaf_bytes": 63}, []),
    ],
)
def test_buckets_respect_the_limits(limits, sizes):
    params = {f"leaf{index}": jnp.ones((4, 4)) for index in range(7)} | {"alone": jnp.ones(3)}
    assert stack_sizes(ox.fuse(optax.trace(0.9), **limits).init(params)) == sizes


def test_the_optimizer_runs_once_a_bucket():
    params = {f"leaf{index}": jnp.ones((4, 4)) for index in range(64)}
    tx = ox.fuse(optax.adam(0.1))
    assert str(jax.make_jaxpr(tx.update)(params, tx.init(params), params)).count("= sqrt") == 2


@pytest.mark.parametrize(("name", "value"), [("window_size", 0), ("memory_threshold", -1), ("max_leaf_bytes", "big")])
def test_bad_settings_are_refused_by_name(name, value):
    with pytest.raises(ValueError, match=f"{name} must"):
        ox.fuse(optax.sgd(0.1), **{name: value})


@settings(max_examples=6)
@given(st.lists(st.sampled_from([(), (3,), (3, 2), (2, 3), (2, 3, 2)]), min_size=1, max_size=12), st.integers(1, 5))
def test_any_list_of_leaves_gets_the_unfused_result(shapes, window_size):
    params, tx = random_tree(shapes), ox.adafactor(0.1, axes=SMALL)
    gradients = gradients_like(params, 2)
    if window_size > 1 and any(0 not in shape and shapes.count(shape) > 1 for shape in shapes):
        assert ox.describe(ox.fuse(tx, window_size=window_size), params).buckets
    fused = train(ox.fuse(tx, window_size=window_size), params, gradients)[0]
    assert_close(fused, train(tx, params, gradients)[0], atol=1e-6)


def test_counters_stay_in_sight_when_groups_are_named_after_their_leaves():
    params = {"a": jnp.ones(3), "b": jnp.ones(3)}
    tx = ox.fuse(ox.partition({name: ox.Group(ox.accumulate(optax.sgd(1.0), 2), name) for name in params}))
    assert ox.metrics(ox.end_epoch(train(tx, params, [params] * 2)[1]))["accumulate/steps/b"] == 1
