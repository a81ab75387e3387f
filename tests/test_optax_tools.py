"""Optax's tools for states, and NNX's filters, work with ours."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import optaxext as ox
from tests.helpers import assert_close, assert_equal, random_tree, train
from tests.transformations import TRANSFORMATIONS

LAYER = {"bias": (4,), "kernel": (6, 4)}
ONE = {"w": jnp.ones(())}


@pytest.mark.parametrize("name", TRANSFORMATIONS)
def test_map_params_reaches_every_array_of_a_parameter_and_no_counter(name):
    tx, params = TRANSFORMATIONS[name](), random_tree({"first": LAYER, "second": LAYER}, dtype=jnp.bfloat16)
    state = jax.eval_shape(tx.init, params)
    marked = optax.tree.map_params(tx, lambda leaf: "reached", state)
    assert jax.tree.structure(marked) == jax.tree.structure(state)
    for keys, leaf in jax.tree.leaves_with_path(marked):
        path = jax.tree_util.keystr(keys)
        assert (leaf == "reached") == (("first" in path or "second" in path) and "health" not in path), path


def injected(rate):
    return optax.chain(optax.clip(10.0), optax.inject_hyperparams(optax.sgd)(rate))


@pytest.mark.parametrize(
    "group",
    [ox.Group(injected(0.1)), ox.Group(injected, learning_rate=0.1), ox.Group(optax.sgd, learning_rate=0.1)],
    ids=["ready", "factory", "not injected"],
)
def test_set_changes_a_groups_rate_for_good(group):
    tx = ox.partition({"all": group})
    params, state = train(tx, ONE, [ONE])
    params, state = train(tx, params, [ONE] * 2, optax.tree.set(state, learning_rate=0.5))
    assert_close(params, -0.1, atol=1e-6)
    assert all(rate == pytest.approx(0.5) for rate in ox.learning_rates(state).values())


def test_set_never_makes_adafactors_report_differ_from_its_step():
    options = {"multiply_by_parameter_scale": False}
    for tx, rate in [
        (ox.adafactor(0.1, **options), 0.1),
        (optax.inject_hyperparams(ox.adafactor)(0.1, **options), 0.5),
    ]:
        state = optax.tree.set(tx.init(ONE), learning_rate=jnp.float32(0.5))
        assert_close(optax.tree.get_all_with_path(state, "learning_rate")[0][1], rate)
        params, state = train(tx, ONE, [ONE], state)
        assert_close((params, ox.learning_rates(state)), (1 - rate, rate))


def test_labels_may_leave_a_group_unused():
    tx = ox.partition({"x": ox.Group(optax.sgd(1.0)), "y": ox.Group(ox.adafactor())}, labels="x")
    assert_equal(train(tx, ONE, [ONE])[0], 0.0)


def lora_model():
    model = nnx.LoRALinear(4, 4, lora_rank=2, rngs=nnx.Rngs(0))
    nnx.update(model, jax.tree.map(jnp.ones_like, nnx.state(model)))
    return model


def moved(tx):
    model = lora_model()
    optimizer, ones = nnx.Optimizer(model, tx, wrt=nnx.Param), jax.tree.map(jnp.copy, nnx.state(model))
    nnx.jit(lambda model, optimizer, grads: optimizer.update(model, grads))(model, optimizer, ones)
    return {path[-1] for path, value in nnx.to_flat_state(nnx.state(model)) if np.any(value[...] != 1)}


SGD, LORA = optax.sgd(0.5), {"lora_a", "lora_b"}


@pytest.mark.lenient
@pytest.mark.parametrize(
    ("tx", "expected"),
    [
        (ox.partition({"base": ox.Group(None, nnx.Not(nnx.LoRAParam)), "lora": ox.Group(SGD)}), LORA),
        (ox.partition({"lora": ox.Group(SGD, [nnx.LoRAParam, "bias"]), "base": ox.Group(None)}), LORA | {"bias"}),
        (ox.monitor(ox.partition({"a": ox.Group(SGD, nnx.PathContains("lora")), "b": ox.Group(None)})), LORA),
        (ox.accumulate(SGD, 1, ignore=nnx.LoRAParam), {"bias", "kernel"}),
        (ox.skip_spikes(optax.chain(SGD, ox.scale_by_depth(0.5, [nnx.Not(nnx.LoRAParam), "**"], frozen=1))), LORA),
    ],
)
def test_an_nnx_filter_selects_although_update_gets_bare_arrays(tx, expected):
    assert moved(tx) == expected


def test_a_filter_is_a_mask_too_and_refuses_bare_arrays():
    tx = ox.adafactor(weight_decay=0.1, weight_decay_mask=nnx.LoRAParam)
    report = ox.describe(tx, nnx.state(lora_model()))
    assert {path for path, leaf in report.leaves.items() if leaf.decays} == {"lora/lora_a", "lora/lora_b"}
    with pytest.raises(ValueError, match="hold bare arrays"):
        tx.init(ONE)
