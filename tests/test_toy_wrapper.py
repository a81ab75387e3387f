"""A wrapper that is defined in this file alone gets all that ours do."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

import optaxext as ox
from optaxext._math.control import choose
from optaxext._protocol.descriptions import describes
from optaxext._protocol.transformation import transformation
from optaxext._protocol.wrapping import as_transformation, dense_gradients, init_inner, update_inner
from tests.helpers import assert_close, gradients_like, random_tree, train


@describes(
    inner=("wrapped",),
    metrics=lambda state: {"every/taken": state.taken},
    did_step=lambda old, new: new.taken != old.taken,
)
class EveryState(NamedTuple):
    calls: jax.Array
    taken: jax.Array
    wrapped: Any


def every(inner, period=2):
    """Steps on every `period`-th gradient, and drops the others."""
    inner = as_transformation("inner", inner)

    def init(leaves):
        return EveryState(jnp.int32(0), jnp.int32(0), init_inner(inner, leaves, leaves.arrays))

    def update(inputs, state, **extra):
        updates, wrapped = update_inner(inner, inputs, dense_gradients(inputs), state.wrapped, extra)
        is_due = (state.calls + 1) % period == 0
        new = choose(is_due, state._replace(taken=state.taken + 1, wrapped=wrapped), state)
        return {path: jnp.where(is_due, own, 0) for path, own in updates.items()}, new._replace(calls=state.calls + 1)

    return transformation(init, update)


PARAMS = random_tree({"a": (8, 4), "b": (8, 4)})
GRADIENTS = gradients_like(PARAMS, 6)


def adafactor(rate=0.1):
    return ox.adafactor(rate, axes=ox.Axes(min_size=4))


def test_a_groups_schedule_waits_for_it_and_its_metrics_show():
    rate = ox.schedules.warmup(0.1, 4)
    tx = ox.partition({"all": ox.Group(lambda rate: every(adafactor(rate)), learning_rate=rate)})
    params, state = train(tx, PARAMS, GRADIENTS)
    assert_close(params, train(adafactor(rate), PARAMS, GRADIENTS[1::2])[0])
    assert_close(ox.metrics(state), {"learning_rate/all": 0.075, "every/taken/all": 3})


def test_what_it_wraps_is_described_and_sharded():
    params = jax.device_put(PARAMS, jax.NamedSharding(jax.make_mesh((4, 2), ("x", "y")), jax.P("x", "y")))
    assert ox.describe(every(adafactor()), params).leaves["a"].factoring == "8 x 4"
    assert ox.state_shardings(every(adafactor()), params).wrapped.moments.cols["a"].spec == jax.P("y")


def test_it_loads_from_a_config():
    ox.config.register("every", every)
    tx = ox.config.build({"optimizer": {"name": "every", "inner": "sgd", "period": 3}, "learning_rate": 0.1})
    assert_close(train(tx, PARAMS, GRADIENTS)[0], train(optax.sgd(0.1), PARAMS, GRADIENTS[2::3])[0])


def test_it_can_be_added_at_a_resume_and_goes_on_from_the_next(tmp_path):
    tx = every(adafactor())
    params, state = train(adafactor(), PARAMS, GRADIENTS[:1])
    with ox.checkpoint.Checkpointer(tmp_path, save_interval=1) as checkpointer:
        for step, gradients in enumerate([GRADIENTS[1:4], GRADIENTS[4:5]]):
            checkpointer.save(step, state)
            params, state = train(tx, params, gradients, checkpointer.restore(tx.init(PARAMS)))
    assert_close(params, train(adafactor(), PARAMS, GRADIENTS[::2])[0])
