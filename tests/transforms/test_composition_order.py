"""What the check of a chain's order sees through the wrappers."""

import jax
import jax.numpy as jnp
import optax
import pytest

import optaxext as ox
from optaxext._advice.flow import update_tags
from optaxext._advice.mistakes import refuse_harmful_order
from optaxext._tree.paths import Leaves

pytestmark = pytest.mark.lenient

WARMUP, ADAM = ox.scale_by_warmup(3), optax.adam(0.1)
HALF = {"a": jnp.ones(4, jnp.bfloat16), "b": jnp.ones(4, jnp.bfloat16)}


@pytest.mark.parametrize(
    ("tx", "mistake"),
    [
        (ox.accumulate(optax.chain(WARMUP, ADAM), 2), "A warmup"),
        (optax.chain(WARMUP, ox.accumulate(ADAM, 2)), "A warmup"),
        (ox.accumulate(optax.chain(ox.accumulate(ADAM, 2), optax.add_decayed_weights(0.1)), 2), "Weight decay"),
    ],
)
def test_an_accumulator_hides_no_mistake(tx, mistake):
    with pytest.raises(ValueError, match=mistake):
        refuse_harmful_order(tx)


def test_the_zeros_of_a_group_depend_on_nothing_and_so_are_not_rounded():
    tx = ox.partition({"zero": ox.Group(optax.set_to_zero(), "a"), "rest": ox.Group(optax.sgd(0.1))})
    tags = update_tags(tx, Leaves.of(HALF), tx.init(HALF))
    assert not tags["a"]
    assert tags["b"]


def test_a_step_has_no_labels_even_after_its_jit_has_been_checked():
    inner = ox.accumulate(optax.chain(ox.adafactor(0.1), WARMUP, ox.stochastic_rounding()), 2)
    tx = optax.GradientTransformation(inner.init, jax.jit(inner.update))
    assert update_tags(tx, Leaves.of(HALF), tx.init(HALF))["a"]
    assert "optaxext_annotation" not in str(jax.make_jaxpr(tx.update)(HALF, tx.init(HALF), HALF))
