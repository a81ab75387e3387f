"""Restoring into an optimizer or a model that has changed."""

from typing import Any, NamedTuple

import flax.serialization
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optaxext as ox
from optaxext._optimizers.adafactor import AdafactorState
from optaxext._protocol.descriptions import unpack as unfuse
from optaxext._tree.states import find
from optaxext._wrappers.accumulate.state import AccumulateState
from tests.checkpoint.tools import abstract, assert_identical, saved, scrambled
from tests.helpers import assert_close, assert_equal, random_tree

pytestmark = pytest.mark.lenient  # for Optax's Adam

PARAMS = random_tree({"encoder": {"w": (4, 6), "b": (6,)}, "head": {"w": (4, 6), "b": (6,)}})
ADAFACTOR = ox.adafactor(0.01, momentum=0.9, axes=ox.Axes(min_size=2))
BOTH = optax.chain(ADAFACTOR, optax.scale_by_adam())
SCHEDULE = optax.linear_schedule(1.0, 0.0, 100)


class CountingState(NamedTuple):
    calls: Any
    inner: Any


def counting(inner):
    return optax.GradientTransformation(lambda params: CountingState(jnp.int32(0), inner.init(params)), None)


def moments(state):
    return find(unfuse(state), (AdafactorState, optax.ScaleByAdamState))


def trained(tx, params=PARAMS):
    return scrambled(tx.init(params))


WRAPPERS = {
    "clip": lambda tx: optax.chain(optax.clip_by_global_norm(1.0), optax.chain(tx, optax.scale(2.0))),
    "fuse": ox.fuse,
    "fuse twice": lambda tx: ox.fuse(ox.fuse(tx, max_leaf_bytes=0)),
    "accumulate": lambda tx: ox.accumulate(tx, ox.NoiseScale()),
    "skip_spikes": ox.skip_spikes,
    "partition": lambda tx: ox.partition({"default": ox.Group(tx)}),
    "links": lambda tx: optax.chain(optax.zero_nans(), tx, ox.stochastic_rounding()),
    "MultiSteps": lambda tx: optax.MultiSteps(tx, 4),
    "apply_if_finite": lambda tx: optax.apply_if_finite(tx, 3),
    "masked": lambda tx: optax.masked(tx, True),
    "optax.partition": lambda tx: optax.partition({"default": tx}, "default"),
    "a user's own": counting,
}


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    state = trained(BOTH)
    return state, saved(tmp_path_factory.mktemp("plain"), state)


@pytest.mark.parametrize("name", WRAPPERS)
def test_an_added_wrapper_starts_fresh_around_the_old_moments(plain, name):
    state, checkpointer = plain
    like = WRAPPERS[name](BOTH).init(PARAMS)
    restored = checkpointer.restore(like)
    assert jax.tree.structure(restored) == jax.tree.structure(like)
    assert_identical(moments(restored), moments(state))
    if name in ("accumulate", "skip_spikes", "MultiSteps", "apply_if_finite", "a user's own"):
        inner = next(field for field in like._fields if field.startswith("inner"))
        assert_identical(restored._replace(**{inner: None}), like._replace(**{inner: None}))


def test_added_wrappers_start_the_same_from_an_abstract_like(plain):
    tx = BOTH
    for name in ("fuse", "partition", "accumulate", "skip_spikes", "apply_if_finite", "MultiSteps"):
        tx = WRAPPERS[name](tx)
    assert_identical(plain[1].restore(jax.eval_shape(tx.init, PARAMS)), plain[1].restore(tx.init(PARAMS)))


def test_removed_wrappers_are_skipped_with_a_warning_that_tells_of_a_lost_window(tmp_path):
    state = trained(ox.accumulate(WRAPPERS["partition"](ox.fuse(BOTH)), 8))
    with pytest.warns(UserWarning, match="AccumulateState.buffer.*GroupState.epoch.*window of 7 micro-batches"):
        restored = saved(tmp_path, state).restore(BOTH.init(PARAMS))
    assert_identical(moments(restored), moments(state))


def test_groups_keep_their_moments_in_either_library_s_partition(tmp_path):
    labels, adam = {"encoder": "slow", "head": "fast"}, optax.scale_by_adam()
    state = trained(optax.partition({"slow": adam, "fast": adam}, labels))
    ours = ox.partition({"fast": ox.Group(ox.fuse(adam)), "slow": ox.Group(adam)}, labels=labels)
    assert_equal(moments(saved(tmp_path, state).restore(ours.init(PARAMS))), moments(state))


def test_a_new_rule_keeps_the_open_window_and_a_window_of_one_drops_it(tmp_path):
    def state_for(rule):
        return ox.accumulate(ADAFACTOR, rule).init(PARAMS)

    state = scrambled(state_for(ox.GradientDirection()))
    checkpointer = saved(tmp_path, state)
    for rule in (4, ox.AngleThreshold(), ox.NoiseScale(), ox.GradientDirection(poll=3)):
        with pytest.warns(UserWarning, match="rule/reference"):
            restored = checkpointer.restore(state_for(rule))
        assert_identical(restored.window, state.window._replace(rule=state_for(rule).window.rule))
        assert_identical([restored.buffer, restored.inner], [state.buffer, state.inner])
    with pytest.warns(UserWarning, match="half-filled window"):
        restored = checkpointer.restore(state_for(1))
    assert (restored.window.size, restored.window.weight, restored.progress.steps) == (0, 0, 7)
    assert_identical(saved(tmp_path, restored).restore(state_for(4)).buffer, state_for(4).buffer)


def test_a_new_spike_window_starts_its_history_again(tmp_path):
    like = ox.skip_spikes(ADAFACTOR, window=8).init(PARAMS)
    with pytest.warns(UserWarning, match="accepted_norms"):
        restored = saved(tmp_path, trained(ox.skip_spikes(ADAFACTOR))).restore(like)
    assert restored.skipped == 7
    assert_identical(restored.accepted_norms, like.accepted_norms)


@pytest.mark.parametrize(
    "scheduled",
    [
        optax.adam(SCHEDULE),
        ox.partition({"default": ox.Group(optax.adam, learning_rate=SCHEDULE)}),
        optax.inject_hyperparams(optax.adam)(SCHEDULE),
    ],
)
def test_a_rate_that_becomes_a_schedule_is_read_at_the_saved_step(tmp_path, scheduled):
    params, constant = {"w": jnp.ones(3)}, optax.adam(1.0)
    state = trained(constant, params)
    updates, _ = scheduled.update(params, saved(tmp_path, state).restore(scheduled.init(params)), params)
    np.testing.assert_allclose(updates["w"], 0.93 * constant.update(params, state)[0]["w"], rtol=1e-4)


def test_a_schedule_with_no_step_to_go_on_from_is_missing(tmp_path):
    checkpointer = saved(tmp_path, trained(optax.sgd(0.1, momentum=0.9)))
    with pytest.raises(ValueError, match=r"ScaleByScheduleState.count .* is missing"):
        checkpointer.restore(optax.sgd(SCHEDULE, momentum=0.9).init(PARAMS))


def test_plateau_settings_come_from_like_and_its_progress_from_the_checkpoint(tmp_path):
    def state_for(plateau):
        return ox.partition({"all": ox.Group(ox.adafactor, learning_rate=0.1, plateau=plateau)}).init(PARAMS)

    state, like = scrambled(state_for(ox.Plateau())), state_for(ox.Plateau(0.5, patience=2))
    checkpointer = saved(tmp_path, state)
    old, new = state.groups["all"].plateau, like.groups["all"].plateau
    assert_identical(checkpointer.restore(like).groups["all"].plateau, old._replace(settings=new.settings))
    for placeholder in (abstract(like), jax.tree.map(jnp.zeros_like, like)):
        assert_identical(checkpointer.restore(placeholder), state)


@pytest.mark.parametrize("lowered", [1e-4, jnp.float32(1e-4)], ids=["python", "array"])
def test_an_injected_rate_that_differs_is_refused_until_the_user_says_which_holds(tmp_path, lowered):
    inject = optax.inject_hyperparams(optax.adam)
    like = inject(0.1).init(PARAMS)
    state = like._replace(inner_state=scrambled(like.inner_state))
    assert_identical(saved(tmp_path, state).restore(like), state)
    state = state._replace(hyperparams=state.hyperparams | {"learning_rate": lowered})
    checkpointer = saved(tmp_path, state)
    with pytest.raises(ValueError, match=r'(?s)"learning_rate".* was 1e-04 .* is 0.1 in like.*hyperparams="saved"'):
        checkpointer.restore(like)
    for restored, rate in [
        (checkpointer.restore(like, hyperparams="saved"), 1e-4),
        (checkpointer.restore(like, hyperparams="like"), 0.1),
        (checkpointer.restore(abstract(like)), 1e-4),
        (checkpointer.restore(inject(1e-4).init(PARAMS)), 1e-4),
    ]:
        assert restored.hyperparams["learning_rate"] == np.float32(rate)
        assert_identical(restored.inner_state, state.inner_state)


def test_an_injected_array_is_compared_too_and_a_schedule_may_become_a_constant(tmp_path):
    inject, params = optax.inject_hyperparams(optax.sgd), {"w": jnp.ones(2)}
    checkpointer = saved(tmp_path / "array", inject(jnp.array([0.5, 0.25])).init(params))
    with pytest.raises(ValueError, match="hyperparams="):
        checkpointer.restore(inject(jnp.array([0.5, 0.5])).init(params))
    with pytest.warns(UserWarning, match="no use for"):
        restored = saved(tmp_path / "schedule", inject(SCHEDULE).init(params)).restore(inject(0.25).init(params))
    assert restored.hyperparams["learning_rate"] == 0.25


def test_repeats_go_in_order_and_are_refused_when_their_number_changes(tmp_path):
    trace = optax.trace(0.9)
    state = trained(optax.chain(trace, trace))
    checkpointer = saved(tmp_path, state)
    assert_equal(checkpointer.restore(optax.chain(trace, optax.clip(1.0), trace).init(PARAMS)), state)
    for links in (1, 3):
        with pytest.raises(ValueError, match=f"TraceState.* is ambiguous: the checkpoint has 2 and .* {links}"):
            checkpointer.restore(optax.chain(*[trace] * links).init(PARAMS), missing="init")


def test_masked_repeats_are_told_apart_by_their_parameters(tmp_path):
    encoder, head = (optax.masked(optax.scale_by_adam(), {"encoder": own, "head": not own}) for own in (True, False))
    state = trained(optax.chain(encoder, head))
    assert_identical(saved(tmp_path, state).restore(optax.chain(head, encoder).init(PARAMS)), state[::-1])


def test_two_optimizers_in_a_user_s_named_tuple_stay_apart(tmp_path):
    class GanState(NamedTuple):
        critic: Any
        generator: Any

    first, second = scrambled([ADAFACTOR.init(PARAMS)] * 2)
    like = {"generator": ox.accumulate(ADAFACTOR, 2).init(PARAMS), "critic": ADAFACTOR.init(PARAMS)}
    restored = saved(tmp_path, GanState(first, second)).restore(like)
    assert isinstance(restored["generator"], AccumulateState)
    assert_identical([restored["critic"], restored["generator"].inner], [first, second])


def test_unfactored_state_is_refused_by_a_factored_optimizer(tmp_path):
    unfactored = trained(ox.adafactor(0.01, momentum=0.9))
    with pytest.raises(ValueError, match=r'(?s)"encoder/w" in FactoredMomentsState.rows.*"head/w" in .*rows'):
        saved(tmp_path, unfactored).restore(ADAFACTOR.init(PARAMS))
    with pytest.raises(ValueError, match="encoder/w"):
        flax.serialization.from_bytes(ADAFACTOR.init(PARAMS), flax.serialization.to_bytes(unfactored))
    with pytest.raises(ValueError, match=r'"encoder/w" in FactoredState.v_row .* has shape \(1,\)'):
        saved(tmp_path, trained(optax.adafactor())).restore(optax.adafactor(min_dim_size_to_factor=2).init(PARAMS))


def test_every_missing_and_misshapen_entry_is_reported_at_once(tmp_path):
    checkpointer = saved(tmp_path, {f"old{n}": np.ones(2) for n in range(30)})
    like = {f"{age}{n}": np.ones(3) for n in range(30) for age in ("old", "new")}
    with pytest.raises(ValueError, match='missing="init"') as caught:
        checkpointer.restore(like)
    assert all(f'"old{n}" has shape (2,) in the checkpoint, but (3,)' in str(caught.value) for n in range(30))
    assert all(f'"new{n}" is missing' in str(caught.value) for n in range(30))
    with pytest.raises(ValueError, match='"old0" has shape'):
        checkpointer.restore(like, missing="init")


def test_new_leaves_start_as_in_like_and_extra_ones_are_skipped_on_request(tmp_path):
    checkpointer = saved(tmp_path, {"kept": jnp.ones(2), "gone": jnp.ones(2)})
    like = {"kept": jnp.zeros(2), "new": jnp.arange(3)}
    with pytest.raises(ValueError, match=r'(?s)"gone" was saved.*extra="skip"'):
        checkpointer.restore(like, missing="init")
    assert_identical(checkpointer.restore(like, missing="init", extra="skip"), like | {"kept": jnp.ones(2)})
    with pytest.raises(ValueError, match='"new" is missing, and abstract in like'):
        checkpointer.restore(abstract(like), missing="init")


MODELS = {
    "named": lambda depth: {f"layer_{n}": {"w": jnp.full(2, n)} for n in range(depth)},
    "listed": lambda depth: [jnp.full(2, n) for n in range(depth)],
    "nested": lambda depth: {"model": {"layers": [{"gain": jnp.float32(n)} for n in range(depth)]}},
}
RUNS = {
    "alone": lambda model: model,
    "in a run": lambda model: {"step": 3, "params": model, "opt_state": optax.trace(0.9).init(model)},
    "in a tuple": lambda model: (model, optax.trace(0.9).init(model)),
}


@pytest.mark.parametrize("run", RUNS)
@pytest.mark.parametrize("model", MODELS)
def test_four_layers_are_not_restored_into_two(tmp_path, model, run):
    checkpointer = saved(tmp_path, RUNS[run](MODELS[model](4)))
    with pytest.raises(ValueError, match=r'(?s)[_/"]2.* has no place.*[_/"]3.* has no place.*extra="skip"'):
        checkpointer.restore(RUNS[run](MODELS[model](2)))


def test_layers_beside_the_step_are_still_layers(tmp_path):
    with pytest.raises(ValueError, match="layer_3"):
        saved(tmp_path, MODELS["named"](4) | {"step": 1}).restore(MODELS["named"](3) | {"step": 0})


def test_a_part_of_a_run_is_restored_in_silence(tmp_path, caplog):
    rest = {"opt_state": trained(ox.accumulate(BOTH, 8)), "ema": PARAMS, "step": 3, "key": jax.random.key(0)}
    for nest in (lambda run: run, lambda run: {"state": run}):
        checkpointer = saved(tmp_path, nest({"params": PARAMS} | rest))
        assert_identical(checkpointer.restore(abstract(nest({"params": PARAMS}))), nest({"params": PARAMS}))
        assert checkpointer.restore(nest({"step": 0})) == nest({"step": 3})
    assert_identical(saved(tmp_path, {"w": PARAMS, "o": rest["opt_state"]}).restore({"w": PARAMS}), {"w": PARAMS})
    assert not caplog.text


def run_for(params):
    return {"params": params, "opt": ox.accumulate(BOTH, 2).init(params)}


@pytest.fixture(scope="module")
def whole_run(tmp_path_factory):
    run = scrambled(run_for(PARAMS))
    return run, saved(tmp_path_factory.mktemp("run"), run)


@pytest.mark.parametrize("rename", [{"encoder": "body/net"}, {"params/encoder/": "params/body/net/"}])
def test_rename_moves_a_parameter_and_its_state(whole_run, rename):
    run, checkpointer = whole_run
    like = run_for({"body": {"net": PARAMS["encoder"]}, "head": PARAMS["head"]})
    assert_equal(checkpointer.restore(like, rename=rename), run)


def test_rename_can_swap_and_can_nest_everything(whole_run):
    run, checkpointer = whole_run
    swapped = checkpointer.restore(run, rename={"encoder": "head", "head": "encoder"})
    assert_equal(swapped["params"]["head"], run["params"]["encoder"])
    assert_equal(swapped["opt"].inner[1].nu["head"], run["opt"].inner[1].nu["encoder"])
    assert_equal(checkpointer.restore(run_for({"model": PARAMS}), rename={"": "model"}), run)


def test_rename_moves_groups_and_top_level_keys(whole_run):
    run, checkpointer = whole_run
    like = {"weights": PARAMS, "state": ox.partition({"all": ox.Group(ox.accumulate(BOTH, 2))}).init(PARAMS)}
    restored = checkpointer.restore(like, rename={"params": "weights", "opt": "state", "default": "all"})
    assert_identical([restored["weights"], restored["state"].groups["all"].inner], [run["params"], run["opt"]])


def test_a_rename_that_has_already_happened_does_nothing(whole_run):
    assert_identical(whole_run[1].restore(whole_run[0], rename={"backbone": "encoder"}), whole_run[0])


@pytest.mark.parametrize(
    ("rename", "message"),
    [({"enc": "body"}, "starts no saved path"), ({"encoder": "head"}, "several"), (["a"], "rename must map")],
)
def test_a_bad_rename_is_refused(whole_run, rename, message):
    with pytest.raises(ValueError, match=message):
        whole_run[1].restore(whole_run[0], rename=rename, missing="init")


def noisy_updates(tx, state, scales, steps):
    """Every leaf gets the same gradients, of mean 1, times its scale."""

    def step(state, value):
        grads = {name: scale * value for name, scale in scales.items()}
        updates, state = tx.update(grads, state, dict.fromkeys(scales, jnp.ones(4)))
        return state, updates

    return jax.lax.scan(step, state, 1 + 0.3 * np.random.default_rng(0).standard_normal((steps, 4), np.float32))


@pytest.mark.parametrize(
    "tx",
    [
        optax.adam(1.0),
        ox.partition({"all": ox.Group(optax.nadamw, learning_rate=1.0)}),
        optax.amsgrad(1.0),
        optax.adabelief(1.0),
        optax.rmsprop(1.0, decay=0.999, bias_correction=True),
        ox.adafactor(1.0),
        ox.presets.torch(),
    ],
)
def test_a_parameter_that_joins_at_step_10000_steps_no_further_than_in_a_fresh_optimizer(tmp_path, tx):
    scales = {"old": 1.0, "small": 1e-2, "large": 1e3}
    state, _ = noisy_updates(tx, tx.init({"old": jnp.ones(4)}), {"old": 1.0}, 10_000)
    like = tx.init({name: jnp.ones(4) for name in scales})
    restored = saved(tmp_path, state).restore(like, missing="init", restart_corrections=True)
    late, fresh = (noisy_updates(tx, start, scales, 5000)[1] for start in (restored, like))
    for name in ("small", "large"):
        late_sizes, fresh_sizes = (np.linalg.norm(updates[name], axis=1) for updates in (late, fresh))
        assert 0.5 < late_sizes[:20].max() / fresh_sizes[:20].max() <= 1.001
    assert_close(late["old"][-1], noisy_updates(tx, state, {"old": 1.0}, 5000)[1]["old"][-1], rtol=0.1)


@pytest.mark.parametrize("factory", [optax.adam, optax.amsgrad, optax.adabelief, optax.adamax, optax.adan])
def test_a_parameter_that_joins_late_steps_by_default_as_its_peers_do(tmp_path, factory):
    tx = factory(1.0, weight_decay=0.0) if factory is optax.adan else factory(1.0)
    state, _ = noisy_updates(tx, tx.init({"old": jnp.ones(4)}), {"old": 1e-3}, 5000)
    restored = saved(tmp_path, state).restore(tx.init({"old": jnp.ones(4), "new": jnp.ones(4)}), missing="init")
    updates = noisy_updates(tx, restored, {"old": 1e-3, "new": 1e-3}, 300)[1]
    assert np.abs(updates["new"]).max() < 1.2 * np.abs(updates["old"]).max()
    assert_close(updates["new"][-50:].mean(), updates["old"][-50:].mean(), rtol=0.1)


def test_a_late_parameter_leaves_adams_moments_and_the_schedule_as_they_were(tmp_path):
    tx = optax.adam(SCHEDULE)
    state, _ = noisy_updates(tx, tx.init({"old": jnp.ones(4)}), {"old": 1.0}, 50)
    like = tx.init({"old": jnp.ones(4), "new": jnp.ones(4)})
    adam, schedule = saved(tmp_path, state).restore(like, missing="init", restart_corrections=True)
    assert_equal((adam.mu["old"], adam.nu["old"]), (state[0].mu, state[0].nu))
    assert (adam.count, schedule.count) == (0, 50)


def test_adam_starts_again_when_all_its_parameters_are_new(tmp_path):
    like = optax.scale_by_adam().init({"new": jnp.ones(2)})
    with pytest.warns(UserWarning, match="skipped"):
        assert_identical(saved(tmp_path, trained(optax.scale_by_adam())).restore(like, missing="init"), like)


def test_one_kind_of_momentum_is_not_taken_for_the_other(tmp_path):
    before_rate = ox.adafactor(0.01, momentum=0.9, momentum_before_rate=True, axes=ox.Axes(min_size=2))
    with pytest.raises(ValueError, match=r"AdafactorState.momentum \(.* is missing"):
        saved(tmp_path, before_rate.init(PARAMS)).restore(ADAFACTOR.init(PARAMS))


@pytest.mark.parametrize("rename", [{"enc": "enc/inner"}, {"": "enc"}, {"params/enc": "params/enc/inner"}])
def test_a_rename_that_an_earlier_restore_applied_changes_nothing(tmp_path, rename):
    params = {"enc": {"inner": {"w": jnp.ones(2)}}}
    like = {"params": params, "state": optax.adam(0.1).init(params)}
    run = scrambled(like)
    assert_identical(saved(tmp_path, run).restore(like, rename=rename, missing="init"), run)


def test_swapping_rows_and_cols_keeps_each_factor_on_its_axis(tmp_path):
    params = random_tree({"w": (4, 4)})
    usual, swapped = (ox.adafactor(0.01, axes=ox.Axes(*axes)) for axes in ((0, 1), (1, 0)))
    state = usual.update(params, usual.init(params), params)[1]
    restored = saved(tmp_path, state).restore(swapped.init(params))
    assert_close(swapped.update(params, restored, params)[0], usual.update(params, state, params)[0])


def test_a_callable_that_holds_arrays_is_refused_not_skipped(tmp_path):
    class Model:
        def __init__(self):
            self.weights = [jnp.ones(2)]

        def __call__(self):
            return self.weights

    with pytest.raises(ValueError, match='"model" is a Model'):
        saved(tmp_path, {"model": Model()})
