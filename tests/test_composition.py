"""A transformation gives the same result, at the same cost, wherever it stands."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optaxext as ox
from tests.helpers import assert_close, assert_equal, gradients_like, random_tree, train
from tests.runs import runner, temporary_bytes

HALF_ONE = jnp.ones(1, jnp.bfloat16)

PLACES = {
    "group": lambda tx: ox.partition({"all": ox.Group(tx)}),
    "chain in a guard": lambda tx: ox.skip_spikes(optax.chain(optax.identity(), ox.partition({"all": ox.Group(tx)}))),
    "fused group": lambda tx: ox.partition({"all": ox.Group(ox.fuse(tx))}),
    "Optax's wrappers in a group": lambda tx: ox.partition({"all": ox.Group(optax.apply_if_finite(tx, 3))}),
}


def rounded():
    return optax.chain(ox.adafactor(1e-3, rounding=None), ox.stochastic_rounding())


@pytest.mark.lenient
@pytest.mark.parametrize(
    "tx",
    [
        *(PLACES[place](rounded()) for place in ("group", "chain in a guard", "fused group")),
        ox.partition({"all": ox.Group(rounded(), grad_weight=0.5)}, clip_norm=1.0),
        ox.config.build({"optimizer": ["adafactor", "stochastic_rounding"], "learning_rate": 1e-3, "clip_norm": 1}),
    ],
)
def test_a_chain_of_ours_stores_no_float32_copy_inside_a_wrapper(tx):
    assert temporary_bytes(tx, {"kernel": jax.ShapeDtypeStruct((2048, 1024), jnp.bfloat16)}) < 2**18


@pytest.mark.parametrize("place", PLACES)
def test_rounding_is_the_same_in_every_place(place):
    params = random_tree({"a": (8, 8), "b": (8, 8)}, dtype=jnp.bfloat16)
    gradients = gradients_like(params, 3)
    assert_equal(train(PLACES[place](rounded()), params, gradients)[0], train(rounded(), params, gradients)[0])


@pytest.mark.lenient
@pytest.mark.parametrize("first", [ox.adafactor(1e-3), optax.sgd(2.0**-10)], ids=["ours", "optax"])
def test_a_jitted_update_keeps_rounding_after_a_call_on_float32_weights(first):
    chain = optax.chain(first, ox.stochastic_rounding())
    jitted = optax.GradientTransformation(chain.init, jax.jit(chain.update))
    wide, params = {"w": jnp.ones(4096)}, {"w": jnp.ones(4096, jnp.bfloat16)}
    jitted.update(wide, jitted.init(wide), wide)
    moved = train(ox.skip_spikes(jitted), params, [params])[0]["w"]
    assert np.mean(np.float64(moved)) == pytest.approx(0.999, abs=2e-4)


@pytest.mark.lenient
def test_optax_keeps_float32_moments_beside_a_link_that_sees_the_true_dtype():
    params = {"w": jnp.ones(3, jnp.bfloat16)}
    chain = optax.chain(optax.adagrad(2.0**-12), optax.trace(0.0, accumulator_dtype="float16"), ox.kahan_summation())
    (squares, _), trace, kahan = ox.skip_spikes(chain).init(params).inner
    assert_equal(squares.sum_of_squares, np.full(3, 0.1, np.float32))
    assert (trace.trace["w"].dtype, kahan.compensation.keys()) == (jnp.float16, {"w"})


def test_a_clip_reaches_a_rule_in_the_order_written():
    """Adafactor may fold the clip's factor into its reads only if nothing has changed the gradient in between."""
    params, adafactor = random_tree({"w": (8, 8)}), ox.adafactor(0.1, axes=ox.Axes(min_size=4))
    gradients = [*gradients_like(params, 2, scale=50.0), *gradients_like(params, 2, scale=0.01)]

    def squashed(grads, state, params):
        return adafactor.update(jax.tree.map(jnp.tanh, grads), state, params)

    for inner in (adafactor, optax.GradientTransformation(adafactor.init, squashed)):
        ours = ox.partition({"all": ox.Group(inner, grad_weight=3.0)}, clip_norm=4.0)
        theirs = optax.chain(optax.scale(3.0), optax.clip_by_global_norm(4.0), inner)
        assert_close(train(ours, params, gradients)[0], train(theirs, params, gradients)[0], atol=1e-6)


def test_a_groups_schedule_waits_while_optax_drops_a_step():
    group = ox.Group(lambda rate: optax.apply_if_finite(optax.sgd(rate), 3), learning_rate=lambda step: 10**step)
    gradients = [{"w": jnp.full((), value)} for value in (1.0, np.nan, 1.0)]
    assert_close(train(ox.partition({"all": group}), {"w": jnp.zeros(())}, gradients)[0], -11.0)


def test_a_typo_in_a_selector_is_found_inside_a_group():
    params = random_tree({"bias": (3,), "kernel": (3, 3)})
    for mask in ("kernal", lambda path, leaf: "kernal" in path):
        groups = {"bias": ox.Group(ox.adafactor(weight_decay=0.1, weight_decay_mask=mask), "bias"), "_": ox.Group(None)}
        with pytest.raises(ValueError, match="weight_decay_mask selects nothing"):
            ox.partition(groups).init(params)


@pytest.mark.parametrize("name", ["adafactor", "clip_by_rms", "scale_by_factored_moments", "scale_by_parameter_rms"])
def test_a_rule_steps_one_slice_of_a_stack_as_it_steps_the_whole(name):
    tx = getattr(ox, name)(axes=ox.Axes(stack=0, min_size=4))
    params = random_tree((3, 6, 4)) * jnp.array([1.0, 10.0, 0.1])[:, None, None]
    gradients = [grads * params for grads in gradients_like(params, 3)]
    assert_close(train(tx, params[1:2], [grads[1:2] for grads in gradients])[0], train(tx, params, gradients)[0][1:2])


@pytest.mark.lenient
@pytest.mark.parametrize("wrap", [lambda tx: tx, ox.skip_spikes, ox.fuse, PLACES["group"]])
def test_a_groups_multiplier_acts_before_the_rounding(wrap):
    tx, params = ox.partition({"a": ox.Group(wrap(optax.chain(optax.adam(1e-3), ox.kahan_summation())))}), HALF_ONE
    final = runner(tx)(params, np.ones((1000, 1), jnp.bfloat16), ox.set_rate_scale(tx.init(params), {"a": 0.25}))[0]
    assert final.item() == 0.75
