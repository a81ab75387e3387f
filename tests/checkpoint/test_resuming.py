"""Resuming with new parameters, new groups and new schedules."""

import warnings

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen

import optaxext as ox
from tests.checkpoint.tools import assert_identical, saved
from tests.helpers import assert_close, assert_equal, gradients_like, random_tree, train

pytestmark = pytest.mark.lenient  # for Optax's Adam

PARAMS = random_tree({"a": (4,), "b": (4,)})
GRADIENTS = gradients_like(PARAMS, 9)


def falling(steps, peak=0.5):
    return optax.linear_schedule(peak, 0.0, steps)


def grouped(factory, rate, **options):
    return ox.partition({name: ox.Group(factory, name, learning_rate=rate, **options) for name in PARAMS})


def at_step(state, step):
    return optax.tree.set(state, count=jnp.int32(step))


@pytest.mark.parametrize("factory", [optax.radam, optax.adamax, optax.novograd, optax.adamw, optax.amsgrad])
def test_old_parameters_continue_exactly_beside_a_new_one(tmp_path, caplog, factory):
    tx, old = factory(falling(100)), [{"a": own["a"]} for own in GRADIENTS]
    params, state = train(tx, {"a": PARAMS["a"]}, old[:6])
    restored = saved(tmp_path, state).restore(tx.init(PARAMS), missing="init")
    assert_close(train(tx, PARAMS | params, GRADIENTS[6:], restored)[0]["a"], train(tx, params, old[6:], state)[0]["a"])
    assert '"b" joined' in caplog.text


RATE = falling(20)
REGROUPINGS = {
    "split": (optax.adamw(RATE), grouped(optax.adamw, RATE)),
    "split into ready optimizers": (optax.adamw(RATE), grouped(optax.adamw(RATE), None)),
    "merged": (grouped(optax.adamw, RATE), optax.adamw(RATE)),
    "no state for any parameter": (optax.sgd(RATE), grouped(optax.sgd, RATE)),
    "ours, in mid-window": (ox.accumulate(ox.adafactor(RATE), 2), ox.accumulate(grouped(ox.adafactor, RATE), 2)),
    "a window in each": (ox.accumulate(optax.adam(RATE), 2), grouped(lambda r: ox.accumulate(optax.adam(r), 2), RATE)),
}


@pytest.mark.parametrize("name", REGROUPINGS)
def test_moments_and_clocks_follow_their_parameters_into_other_groups(tmp_path, name):
    before, after = REGROUPINGS[name]
    if name == "merged":
        warnings.filterwarnings("ignore", ".*no use for.*GroupState")
    params, state = train(before, PARAMS, GRADIENTS[:5])
    restored = saved(tmp_path, state).restore(after.init(PARAMS))
    assert_close(train(after, params, GRADIENTS[5:], restored)[0], train(before, params, GRADIENTS[5:], state)[0])


def test_a_merger_of_groups_at_different_steps_is_reported(tmp_path):
    state = optax.partition(dict.fromkeys(PARAMS, optax.adam(0.1)), {"a": "a", "b": "b"}).init(PARAMS)
    state.inner_states["b"] = at_step(state.inner_states["b"], 5)
    with pytest.warns(UserWarning, match="merges state from different steps"):
        saved(tmp_path, state).restore(optax.adam(0.1).init(PARAMS))


@pytest.mark.parametrize("factory", [optax.adam, optax.sgd])
def test_a_group_that_was_frozen_starts_its_own_clock(tmp_path, factory):
    frozen = ox.partition({"a": ox.Group(factory, "a", learning_rate=RATE), "b": ox.Group(None)})
    checkpointer = saved(tmp_path, at_step(frozen.init(PARAMS), 5))
    restored = checkpointer.restore(grouped(factory, RATE).init(PARAMS), missing="init")
    assert [restored.groups[name].count for name in "ab"] == [5, 0]


SCHEDULED = {
    "adafactor": ox.adafactor,
    "wrapped": lambda rate: ox.accumulate(ox.fuse(ox.adafactor(rate)), 1),
    "groups": lambda rate: grouped(optax.adam, rate),
}


@pytest.mark.parametrize("name", SCHEDULED)
@pytest.mark.parametrize("make", [lambda init: init, jax.jit, lambda init: lambda params: jax.eval_shape(init, params)])
def test_a_restore_past_the_end_of_the_schedule_is_refused_with_the_remedy(tmp_path, name, make):
    long, short = (SCHEDULED[name](falling(steps)) for steps in (2000, 500))
    checkpointer = saved(tmp_path, at_step(long.init(PARAMS), 1000))
    with pytest.raises(ValueError, match=r'(?s)read at 1000.*schedules="restart"'):
        checkpointer.restore(make(short.init)(PARAMS))
    checkpointer.restore(make(long.init)(PARAMS))


@pytest.mark.parametrize("name", SCHEDULED)
def test_an_ended_schedule_can_be_restarted_or_kept(tmp_path, name):
    long, short = (SCHEDULED[name](falling(steps)) for steps in (2000, 500))
    checkpointer = saved(tmp_path, at_step(long.init(PARAMS), 1000))
    for choice, rate in {"restart": 0.5, "keep": 0}.items():
        state = checkpointer.restore(short.init(PARAMS), schedules=choice)
        assert set(map(float, ox.learning_rates(short.update(PARAMS, state, PARAMS)[1]).values())) == {rate}


def test_a_group_that_stopped_by_plan_resumes_while_another_trains(tmp_path):
    def stopping(first, second):
        rates = {"a": falling(first), "b": falling(second)}
        return ox.partition({name: ox.Group(optax.sgd, name, learning_rate=rate) for name, rate in rates.items()})

    checkpointer = saved(tmp_path, train(stopping(2, 20), PARAMS, GRADIENTS)[1])
    state = checkpointer.restore(stopping(2, 20).init(PARAMS))
    updates, _ = stopping(2, 20).update(GRADIENTS[0], state, PARAMS)
    assert not updates["a"].any()
    assert updates["b"].all()
    with pytest.raises(ValueError, match='group "b" has ended'):
        checkpointer.restore(stopping(2, 5).init(PARAMS))
    with pytest.raises(ValueError, match='group "a" has ended'):
        saved(tmp_path, train(stopping(2, 2), PARAMS, GRADIENTS)[1]).restore(stopping(2, 2).init(PARAMS))


def test_a_run_that_has_just_finished_opens_but_not_under_a_new_schedule_of_its_length(tmp_path):
    tx = ox.adafactor(falling(3))
    like, state = tx.init(PARAMS), train(tx, PARAMS, GRADIENTS[:3])[1]
    checkpointer = saved(tmp_path, state)
    with pytest.raises(ValueError, match="has ended"):
        checkpointer.restore(ox.adafactor(falling(3, peak=0.1)).init(PARAMS))
    assert_identical(checkpointer.restore(like), state)
    assert_identical(checkpointer.restore(ox.adafactor(0.0).init(PARAMS)), state)


def replayed(schedule, at):
    """What `schedule` becomes by a restart at this step."""
    return lambda count: schedule(jnp.where(count < at, count, count - at))


RESTARTED = SCHEDULED | {
    "weight decay": lambda rate: ox.adafactor(0.1, weight_decay=rate),
    "a ready optimizer in a group": lambda rate: grouped(ox.adafactor(rate), None),
    "optax": optax.adam,
    "injected": optax.inject_hyperparams(optax.adam),
}


@pytest.mark.parametrize("name", RESTARTED)
def test_restarted_schedules_read_step_0_and_moments_go_on_also_after_a_checkpoint(tmp_path, name):
    tx = RESTARTED[name](falling(8))
    params, state = train(tx, PARAMS, GRADIENTS[:4])
    params, state = train(tx, params, GRADIENTS[4:6], ox.restart_schedules(state))
    restored = saved(tmp_path, state).restore(tx.init(PARAMS))
    assert_identical(restored, state)
    params, state = train(tx, params, GRADIENTS[6:], restored)
    assert_close(params, train(RESTARTED[name](replayed(falling(8), 4)), PARAMS, GRADIENTS)[0])
    if name in SCHEDULED:
        assert set(map(float, ox.learning_rates(state).values())) == {0.25}


def test_a_restart_works_under_jit_twice_and_on_fused_boxed_parameters():
    params = jax.tree.map(lambda leaf: linen.Partitioned(leaf, (None,)), PARAMS)
    tx = ox.fuse(ox.adafactor(falling(8)))
    update, state = jax.jit(tx.update), tx.init(params)
    for restart in (False, False, True, False, True, False):
        state = update(params, jax.jit(ox.restart_schedules)(state) if restart else state, params)[1]
    assert ox.learning_rates(state) == {"default": 0.4375}
    assert optax.tree.get(state, "count") == 6


def test_a_step_from_before_a_restart_restores_as_never_restarted(tmp_path):
    tx = ox.adafactor(falling(8))
    early = at_step(tx.init(PARAMS), 2)
    restored = saved(tmp_path, early).restore(ox.restart_schedules(at_step(early, 6)))
    assert_equal(tx.update(PARAMS, restored, PARAMS)[0], tx.update(PARAMS, early, PARAMS)[0])


def test_only_the_named_groups_restart_with_their_epochs_and_warmups():
    tx = grouped(lambda rate: optax.chain(optax.adam(rate), ox.scale_by_warmup(4)), falling(8), clock="epoch")
    state = ox.end_epoch(ox.set_rate_scale(train(tx, PARAMS, GRADIENTS[:5])[1], {"a": 0.5}))
    restarted = ox.restart_schedules(state, "a")
    assert_identical(restarted.groups["b"], state.groups["b"])
    own, fresh = restarted.groups["a"], tx.init(PARAMS).groups["a"]
    assert (own.count, own.epoch, own.rate_scale) == (0, 0, 0.5)
    assert_equal(own.inner[0], state.groups["a"].inner[0])
    assert_equal(own.inner[1].count, fresh.inner[1].count)
    with pytest.raises(ValueError, match=r'"c", which this state lacks. Pass some of "a", "b"'):
        ox.restart_schedules(state, ["a", "c"])
    with pytest.raises(ValueError, match="groups must"):
        ox.restart_schedules(state, np.int32(3))
