"""A run that began in Optax takes the same next steps here."""

import warnings

import flax.serialization
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen, nnx
from hypothesis import example, given, settings
from hypothesis import strategies as st

import optaxext as ox
from optaxext.interop import from_optax
from tests.helpers import assert_close, assert_equal, gradients_like, random_tree, train

pytestmark = pytest.mark.lenient

SHAPES = {"body": {"tall": (6, 4), "wide": (4, 6), "square": (2, 4, 4)}, "head": {"bias": (3,), "gain": ()}}
PARAMS = random_tree(SHAPES)
GRADIENTS = gradients_like(PARAMS, 9)
RATE = optax.linear_schedule(0.1, 0.01, 10)
LABELS = {"body": "x", "head": "y"}
FACTORED = {"min_dim_size_to_factor": 4, "momentum": 0.9, "weight_decay_rate": 0.01}


def groups(body, head, rate=RATE):
    head = ox.Group(head, learning_rate=rate) if head else ox.Group(None)
    return ox.partition({"body": ox.Group(body, "body/**", learning_rate=rate), "head": head})


def ours(rate):
    return ox.presets.optax(rate, **FACTORED)


def theirs(rate):
    return optax.adafactor(rate, **FACTORED)


def only(name, tx):
    return optax.masked(tx, {"body": name == "body", "head": name == "head"})


PAIRS = {
    "adafactor in a chain": (
        optax.chain(optax.clip_by_global_norm(1.0), theirs(RATE)),
        optax.chain(optax.clip_by_global_norm(1.0), ox.fuse(ours(RATE))),
    ),
    "adamw in groups": (optax.apply_if_finite(optax.adamw(RATE), 3), groups(optax.adamw, optax.adamw)),
    "MultiSteps in mid-window": (optax.MultiSteps(theirs(RATE), 3), ox.accumulate(groups(ours, ours), 3)),
    "partition": (
        optax.partition({"x": theirs(RATE), "y": optax.nadam(RATE)}, LABELS),
        groups(ours, optax.nadam),
    ),
    "states with the same fields": (
        optax.partition({"x": optax.adabelief(RATE), "y": optax.adam(RATE)}, LABELS),
        groups(optax.adabelief, optax.adam),
    ),
    "a frozen part": (
        optax.partition({"x": optax.lion(RATE), "y": optax.set_to_zero()}, LABELS),
        groups(optax.lion, None),
    ),
    "masked": (
        optax.chain(only("head", optax.adam(RATE)), only("body", optax.adamw(RATE, weight_decay=0.1))),
        groups(lambda rate: optax.adamw(rate, weight_decay=0.1), optax.adam),
    ),
    "inject_hyperparams": (optax.inject_hyperparams(optax.adam)(RATE), groups(optax.adam, optax.adam)),
}


def through_orbax(state, folder):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        import orbax.checkpoint as ocp

        with ocp.StandardCheckpointer() as checkpointer:
            checkpointer.save(folder / "orbax", {"opt_state": state})
            checkpointer.wait_until_finished()
            return checkpointer.restore(folder / "orbax")["opt_state"]


def through_flax(state):
    return flax.serialization.msgpack_restore(flax.serialization.to_bytes(state))


@pytest.mark.parametrize("name", PAIRS)
def test_the_next_steps_are_optaxs_from_its_live_or_stored_state(tmp_path, name):
    before, after = PAIRS[name]
    params, state = train(before, PARAMS, GRADIENTS[:5])
    like = after.init(PARAMS)
    imported = from_optax(state, like)
    assert jax.tree.structure(imported) == jax.tree.structure(like)
    expected = train(before, params, GRADIENTS[5:], state)[0]
    assert_close(train(after, params, GRADIENTS[5:], imported)[0], expected, atol=1e-6)
    for stored in (through_orbax(state, tmp_path), through_flax(state)):
        assert_equal(from_optax(stored, like), imported)


def next_updates(shape, read=lambda state: state):
    """Optax's third update, ours after an import, and the warnings on the way."""
    before, after = optax.adafactor(0.1, 1), ox.presets.optax(0.1, 1)
    params = random_tree({"w": shape})
    sizes = np.exp(np.random.default_rng(2).standard_normal(shape), dtype=np.float32)
    first, second = ({"w": own["w"] * sizes} for own in gradients_like(params, 2))
    update = jax.jit(before.update)
    state = update(first, update(params, before.init(params), params)[1], params)[1]
    with warnings.catch_warnings(record=True, action="always") as caught:
        imported = from_optax(read(state), after.init(params))
    ours = jax.jit(after.update)(second, imported, params)[0]
    return update(second, state, params)[0], ours, [str(own.message) for own in caught]


@pytest.mark.slow
@settings(max_examples=25)
@given(st.lists(st.sampled_from([1, 3, 4]), min_size=2, max_size=5).map(tuple))
@example((1, 1))
@example((4, 4, 1, 1))
@example((3, 4, 3))
@example((1, 3, 3, 4, 1))
def test_factors_of_any_shape_carry_over_unless_optax_chose_other_axes_and_that_is_said(shape):
    expected, actual, messages = next_updates(shape)
    if set(np.argsort(shape)[-2:]) == set(np.argsort(shape, kind="stable")[-2:]):
        assert_close(actual, expected, rtol=1e-4)
        assert not messages
    else:
        assert ["steps differ" in message for message in messages] == [True, True]


def sort_with_ties_reversed(shape, kind=None):
    return np.array(sorted(range(len(shape)), key=lambda axis: (shape[axis], axis if kind else -axis)))


def test_factors_are_not_swapped_on_a_cpu_that_reverses_ties(monkeypatch):
    monkeypatch.setattr(np, "argsort", sort_with_ties_reversed)
    expected, actual, messages = next_updates((4, 4, 3, 3))
    assert_close(actual, expected, rtol=1e-4)
    assert not messages


def test_other_axes_than_optaxs_are_warned_of_and_their_factors_estimated(monkeypatch):
    monkeypatch.setattr(np, "argsort", sort_with_ties_reversed)
    params = {"w": jnp.ones((4, 3, 3))}
    grad = np.einsum("i,j,k->ijk", *(np.arange(1.0, size + 1) for size in (4, 3, 3)))
    before = optax.adafactor(0.1, 1)
    _, state = jax.jit(before.update)({"w": grad}, before.init(params), params)
    with pytest.warns(UserWarning, match='"w": axes of equal length compete'):
        like = ox.presets.optax(0.1, 1).init(params)
    with pytest.warns(UserWarning, match='"w": .* the factors are estimated'):
        moments = from_optax(state, like).moments
    assert_close([moments.rows, moments.cols], [np.mean(grad**2, 2), np.mean(grad**2, 0)])


def test_stored_factors_are_refused_only_where_another_cpu_could_have_swapped_them():
    params = {"conv": jnp.ones((4, 4, 3, 3)), "flax": jnp.ones((3, 3, 4, 4)), "square": jnp.ones((4, 4))}
    stored = through_flax(optax.adafactor(0.1, 4).init(params))
    with pytest.raises(ValueError, match=r'\n  "conv": Optax chooses between axes of equal length.*same_machine=True'):
        from_optax(stored, ox.presets.optax(0.1, 4).init(params))
    from_optax(stored, ox.presets.optax(0.1, 4).init(params), same_machine=True)


def test_an_injected_rate_that_the_loop_set_carries_over_and_a_warmup_is_not_repeated():
    inject = optax.inject_hyperparams(optax.adam)
    state = optax.tree.set(inject(0.5).init(PARAMS), count=jnp.int32(7), learning_rate=jnp.float32(0.125))
    imported, warmup = from_optax(state, optax.chain(inject(0.5), ox.scale_by_warmup(4)).init(PARAMS))
    assert (imported.hyperparams["learning_rate"], warmup.count) == (0.125, 7)


@pytest.mark.parametrize("box", [nnx.Param, lambda leaf: linen.Partitioned(leaf, (None,) * leaf.ndim)])
def test_boxes_are_kept_whether_or_not_they_were_stored(tmp_path, box):
    params = jax.tree.map(box, PARAMS)
    state = jax.tree.map(lambda leaf: leaf + 2, optax.adam(0.1).init(params))
    like = groups(optax.adam, optax.adam).init(params)
    for source in (state, through_orbax(state, tmp_path)):
        imported = from_optax(source, like)
        assert jax.tree.structure(imported) == jax.tree.structure(like)
        assert all((leaf == 2).all() for leaf in jax.tree.leaves(imported.groups["body"].inner))


def test_the_result_has_the_shardings_of_an_abstract_like_and_shares_no_buffer():
    sharding = jax.NamedSharding(jax.sharding.Mesh(jax.devices()[:2], "x"), jax.P("x"))
    params, tx = jax.device_put({"w": jnp.ones((6, 4))}, sharding), ours(0.1)
    state = jax.tree.map(lambda leaf: leaf + 2, theirs(0.1).init(params))
    like = jax.tree.map(
        lambda leaf, own: leaf.update(sharding=own), jax.eval_shape(tx.init, params), ox.state_shardings(tx, params)
    )
    imported = from_optax(state, like)
    assert imported.moments.rows["w"].sharding.is_equivalent_to(sharding, 1)
    jax.tree.map(lambda leaf: leaf.delete(), imported)
    assert not any(leaf.is_deleted() for leaf in jax.tree.leaves(state))


@pytest.mark.parametrize(
    ("before", "after", "message"),
    [
        (theirs(0.1), ox.adafactor(0.1, momentum=0.9), '"body/tall" is factored in Optax only.*"body/wide"'),
        (optax.adafactor(0.1, momentum=0.9), ours(0.1), '"body/tall" is factored here only'),
        (theirs(0.1), ox.presets.optax(0.1, 4), '"head/bias" in EmaState.ema .* has no place'),
        (optax.adafactor(0.1, 4), ours(0.1), '"head/bias" in AdafactorState.momentum .* is missing'),
        (optax.adam(0.1), ours(0.1), '"head/bias" in FactoredMomentsState.full .* is missing.*ScaleByAdamState.mu'),
        (optax.adam(0.1), groups(optax.adam, None), '"head/bias" in ScaleByAdamState.nu .* has no place'),
        (optax.MultiSteps(optax.adam(0.1), 3), optax.adam(0.1), "holds 1 micro-batches"),
    ],
)
def test_what_does_not_fit_is_refused_with_its_paths(before, after, message):
    state = jax.tree.map(lambda leaf: np.ones(leaf.shape, leaf.dtype), jax.eval_shape(before.init, PARAMS))
    for source in (state, through_flax(state)):
        with pytest.raises(ValueError, match=f"(?s){message}"):
            from_optax(source, jax.eval_shape(after.init, PARAMS))


def test_other_shapes_and_other_objects_are_refused():
    adam = optax.adam(0.1)
    like = adam.init({"w": jnp.ones(3)})
    with pytest.raises(ValueError, match=r"\"w\" in ScaleByAdamState.mu .* has shape \(2,\) in Optax's state"):
        from_optax(adam.init({"w": jnp.ones(2)}), like)
    with pytest.raises(ValueError, match=r'Pass its \["opt_state"\]'):
        from_optax({"params": PARAMS, "opt_state": like}, like)
    with pytest.raises(ValueError, match="got a transformation"):
        from_optax(like, adam)
    with pytest.raises(ValueError, match="has no value"):
        from_optax(jax.eval_shape(lambda: like), like)
    for wrong in (PARAMS, None, "a/path"):
        with pytest.raises(ValueError, match="is missing"):
            from_optax(wrong, like)
