"""`upgrade` on raw states. `tests/test_released.py` holds it to what the releases really stored."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen, nnx, serialization
from flax.training.train_state import TrainState
from hypothesis import given
from hypothesis import strategies as st

import optaxext as ox
from optaxext.checkpoint import upgrade
from tests.checkpoint.tools import abstract, assert_identical, saved, scrambled
from tests.helpers import assert_close, assert_equal, random_tree

pytestmark = pytest.mark.lenient

PARAMS = random_tree({"layers": [{"count": (2, 3)}, {"count": (2, 3)}], "bias": (3,)})


def through_flax(tree):
    return serialization.msgpack_restore(serialization.to_bytes(tree))


OPTIMIZERS = {
    "schedules": optax.chain(optax.adabelief(optax.linear_schedule(1, 0, 99)), ox.scale_by_warmup(5)),
    "fused": ox.fuse(optax.adam(0.1)),
    "wrapped": ox.skip_spikes(ox.accumulate(optax.sgd(0.1, momentum=0.9), ox.NoiseScale())),
    "groups": ox.partition(
        {"0": ox.Group(optax.adam, "bias", learning_rate=0.1, plateau=ox.Plateau()), "1": ox.Group(None)}
    ),
}


@pytest.mark.parametrize("box", [lambda leaf: leaf, lambda leaf: linen.Partitioned(leaf, (None,) * leaf.ndim)])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_a_whole_train_state_comes_back_from_its_dicts(name, box):
    like = TrainState.create(apply_fn=None, params=jax.tree.map(box, PARAMS), tx=OPTIMIZERS[name])
    state = like.replace(step=5, opt_state=scrambled(like.opt_state))
    like = like.replace(opt_state=abstract(like.opt_state))
    assert_identical(upgrade(through_flax(state), like), state)


def test_an_nnx_state_comes_back_from_its_pure_dict():
    model = nnx.Sequential(nnx.Linear(2, 2, rngs=nnx.Rngs(0)))
    like = nnx.state(nnx.Optimizer(model, ox.adafactor(0.1), wrt=nnx.Param))
    state = scrambled(like)
    assert_identical(upgrade(through_flax(nnx.to_pure_dict(state)), like), state)


def test_a_stored_chain_may_gain_or_lose_links():
    inner = optax.chain(ox.adafactor(0.1, rounding=None), ox.scale_by_warmup(5))
    state = scrambled(optax.chain(inner, ox.stochastic_rounding()).init(PARAMS))
    with pytest.warns(UserWarning, match="no use for some state"):
        assert_identical(upgrade(through_flax(state), inner.init(PARAMS)), state[0])
    assert_identical(upgrade(through_flax(state[0]), ox.accumulate(inner, 2).init(PARAMS)).inner, state[0])


def test_the_stored_state_outlives_the_donation_of_the_result():
    state = scrambled(optax.adam(0.1).init(PARAMS))
    for leaf in jax.tree.leaves(upgrade(state, abstract(state))):
        leaf.delete()
    assert not any(leaf.is_deleted() for leaf in jax.tree.leaves(state))


def test_what_does_not_fit_is_refused():
    state = ox.adafactor(0.1).init({"w": jnp.ones((4, 6))})
    with pytest.raises(ValueError, match="msgpack_restore"):
        upgrade(serialization.to_bytes(state), state)
    with pytest.raises(ValueError, match=r'(?s)The stored state does not fit like.*"w" in .*rows.* is missing'):
        upgrade(through_flax(state), ox.adafactor(0.1, axes=ox.Axes(min_size=2)).init({"w": jnp.ones((5, 6))}))
    with pytest.raises(ValueError, match="missing must"):
        upgrade(state, state, missing="skip")


LAYOUTS = {
    ox.Axes(factored=False): None,
    ox.Axes(rows=1, cols=2): (2, 1),
    ox.Axes(rows=0, cols=2): (2, 0),
    ox.Axes(rows=0, cols=(1, 2)): ((1, 2), 0),
    ox.Axes(rows=(0, 1), cols=2): (2, (0, 1)),
}


@given(st.permutations([2, 3, 4]), st.sampled_from(list(LAYOUTS)), st.sampled_from(list(LAYOUTS)))
def test_moments_keep_their_values_under_other_axes(shape, before, after):
    """An outer product is the same however it is factored."""
    squares = np.einsum("i,j,k->ijk", *(np.arange(1, size + 1, dtype=np.float32) for size in shape))

    def run_of(axes):
        state = ox.scale_by_factored_moments(axes=axes).init({"w": squares})
        if LAYOUTS[axes] is None:
            return {"params": {"w": squares}, "opt_state": state._replace(full={"w": squares})}
        rows, cols = ({"w": squares.mean(axis)} for axis in LAYOUTS[axes])
        return {"params": {"w": squares}, "opt_state": state._replace(rows=rows, cols=cols)}

    assert_close(upgrade(through_flax(run_of(before)), abstract(run_of(after))), run_of(after))


def test_the_state_of_a_fused_kernel_is_cut_into_its_parts_or_starts_afresh(caplog):
    params, whole, parts = {"qkv": jnp.ones((4, 6))}, ox.Axes(rows=0, cols=1), ox.Axes(rows=0, cols=1, parts=(4, 2))
    old = scrambled(ox.came(0.1, axes=whole).init(params))
    new = upgrade(old, ox.came(0.1, axes=parts).init(params))
    assert_equal(np.hstack(list(new.momentum.values())), old.momentum["qkv"])
    assert_equal(np.hstack(list(new.doubt_cols.values())), old.doubt_cols["qkv"])
    assert_equal(new.moments.rows, [old.moments.rows["qkv"]] * 2)
    assert not caplog.text
    unfactored = scrambled(ox.came(0.1, axes=ox.Axes(factored=False)).init(params))
    new = upgrade(unfactored, ox.came(0.1, axes=parts).init(params))
    assert_equal([new.momentum["qkv/1"], new.doubt_rows["qkv/1"]], [np.zeros((4, 2)), np.ones(4)])
    assert '"qkv" is now stepped in parts' in caplog.text


def test_a_clips_history_starts_again_for_each_layer_of_a_stack():
    params = {"layers": jnp.ones((3, 2, 2))}
    like = ox.clip_by_history(axes=ox.Axes(stack=0)).init(params)
    assert_identical(upgrade(scrambled(ox.clip_by_history().init(params)), like), like)


def test_the_mark_of_a_matrix_that_began_at_zero_outlasts_a_resize(tmp_path):
    tx = ox.adafactor(0.1, axes=ox.Axes(min_size=4))
    state = tx.init({"w": jnp.ones((4, 4))})
    state.moments.rows["w"], state.moments.cols["w"] = jnp.full(4, -2.0), jnp.full(4, 2.0)
    restored = saved(tmp_path, state).restore(tx.init({"w": jnp.ones((3, 4))}), resize=True)
    assert_equal(restored.moments.full["w"], np.full((3, 4), -2))
