"""`kahan_summation` and `stochastic_rounding`, always through the stock `optax.apply_updates` under jit."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import optaxext as ox
from tests.helpers import assert_close, assert_equal, random_tree, train
from tests.runs import runner, temporary_bytes

LINKS = pytest.mark.parametrize("link", [ox.kahan_summation, ox.stochastic_rounding])
HALVES = pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])


def repeated(update, steps, size=1):
    return np.broadcast_to(np.float32(update), (steps, size))


@LINKS
@HALVES
def test_a_weight_of_one_decays_as_in_float32(link, dtype):
    run = runner(optax.chain(ox.adafactor(1e-3), link()))
    final = np.float64(run(jnp.ones(256, dtype), np.ones((1000, 256), dtype))[0])
    assert final.mean() == pytest.approx(0.999**1000, abs=4e-3)


@LINKS
@pytest.mark.parametrize("wrap", [lambda tx: tx, ox.skip_spikes], ids=["alone", "on float32 views"])
def test_small_steps_of_an_optax_optimizer_add_up(link, wrap):
    run = runner(wrap(optax.chain(optax.sgd(2.0**-12), link())))
    final = np.float64(run(jnp.ones(1024, jnp.bfloat16), np.ones((1024, 1024), jnp.bfloat16))[0])
    assert final.mean() == pytest.approx(0.75, abs=3e-3)


@HALVES
def test_kahan_ends_at_the_number_nearest_to_the_sum(dtype):
    sizes = 10.0 ** np.linspace(-7, 3, 500)
    start = np.asarray(random_tree((500,)) * sizes.astype(np.float32)).astype(dtype)
    updates = np.float32(1e-3 * sizes * (0.5 + np.random.default_rng(1).standard_normal((300, 500))))
    final, state = runner(ox.kahan_summation())(start, updates)
    exact = np.float64(start) + np.float64(updates).sum(0)
    assert_close((np.float64(final) + np.float64(state.compensation[""]) - exact) / sizes, np.zeros(500), atol=1e-7)
    assert np.mean(np.asarray(final) == exact.astype(dtype)) > 0.99


def test_kahan_keeps_updates_that_even_float32_weights_lose():
    final, state = runner(ox.kahan_summation())(jnp.ones(1, jnp.bfloat16), repeated(2.0**-30, 64))
    assert (final.item(), state.compensation[""].item()) == (1, 2.0**-24)


@pytest.mark.parametrize(
    ("dtype", "start", "neighbour"),
    [
        (jnp.bfloat16, 1.0, 1 + 2.0**-7),
        (jnp.bfloat16, -1.0, -1 + 2.0**-8),
        (jnp.float16, 3.0, 3 - 2.0**-9),
        (jnp.float16, 0.0, -(2.0**-24)),
        (jnp.float16, 2.0**-20, 2.0**-20 + 2.0**-24),
    ],
)
def test_stochastic_rounding_picks_a_neighbour_as_often_as_it_is_near(dtype, start, neighbour):
    run = runner(ox.stochastic_rounding())
    for share in (0.02, 0.5, 0.8):
        final = np.float64(run(jnp.full(2**16, start, dtype), repeated(share * (neighbour - start), 1, 2**16))[0])
        assert set(final) == {start, neighbour}
        assert np.mean(final == neighbour) == pytest.approx(share, abs=4 * (share * (1 - share) / 2**16) ** 0.5)


@LINKS
@HALVES
def test_weights_stop_at_the_end_of_their_range_and_come_back(link, dtype):
    largest, run = float(jnp.finfo(dtype).max), runner(link())
    start = jnp.array([largest, -largest], dtype)
    pinned, state = run(start, repeated([largest, -largest], 3, 2))
    assert_equal(pinned, start)
    assert_close(run(pinned, repeated([-largest / 6, largest / 6], 3, 2), state)[0], np.float64(start) / 2, rtol=0.03)


@LINKS
def test_zero_updates_change_nothing_and_bad_ones_still_show(link):
    start = np.array([1.0, 1e-37, -np.inf, -np.inf, 1.0, 1.0], jnp.bfloat16)
    final, state = runner(link())(start, repeated([0, 0, 0, 1, np.nan, np.inf], 2, 6))
    np.testing.assert_array_equal(np.float32(final), np.float32([*start[:4], np.nan, np.inf]))
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(state))


@LINKS
def test_other_leaves_pass_through_and_have_no_state(link):
    params = {"wide": jnp.ones(3), "ids": jnp.arange(3), "empty": jnp.zeros(0, jnp.bfloat16), "none": None}
    updates = {**params, "wide": jnp.full(3, 1e-9), "ids": jnp.zeros(3, jnp.int32)}
    passed, state = link().update(updates, link().init(params), params)
    assert_equal(passed, updates)
    assert all(leaf.ndim == 0 for leaf in jax.tree.leaves(state))


@LINKS
def test_derivatives_pass_through_the_rounding(link):
    params = jnp.ones(2, jnp.bfloat16)
    slopes = jax.jit(jax.grad(lambda updates: link().update(updates, link().init(params), params)[0].sum()))
    assert_equal(slopes(jnp.array([1e-3, 0.3])), np.ones(2))


@LINKS
@pytest.mark.parametrize(
    "wrap",
    [
        lambda tx: ox.accumulate(ox.skip_spikes(tx), 1),
        lambda tx: ox.skip_spikes(ox.partition({"a": ox.Group(tx, "a"), "rest": ox.Group(ox.fuse(tx))})),
    ],
    ids=["accumulate", "partition and fuse"],
)
def test_wrappers_change_no_bit(link, wrap):
    params, tx = {name: jnp.ones(64, jnp.bfloat16) for name in "abc"}, optax.chain(optax.sgd(2.0**-10), link())
    grads = {name: np.ones((32, 64), jnp.bfloat16) for name in params}
    assert_equal(runner(wrap(tx))(params, grads)[0], runner(tx)(params, grads)[0])


@LINKS
def test_missing_parameters_are_asked_for(link):
    params = jnp.ones(3, jnp.bfloat16)
    with pytest.raises(ValueError, match=f"{link.__name__} needs the parameters"):
        link().update(params, link().init(params))


def test_kahan_refuses_the_state_of_float32_parameters():
    params, tx = {"w": jnp.ones(3, jnp.bfloat16)}, ox.kahan_summation()
    with pytest.raises(ValueError, match='does not fit "w"'):
        tx.update(params, tx.init({"w": jnp.ones(3)}), params)


def coin_flips(tx, names, step=0):
    """For each weight, whether half a gap was rounded up."""
    params = {name: jnp.ones(4096, jnp.bfloat16) for name in names}
    state = tx.init(params)
    state = state._replace(count=state.count + step)
    updates, _ = tx.update({name: jnp.full(4096, 2.0**-8) for name in names}, state, params)
    return {name: np.asarray(update > 0) for name, update in updates.items()}


def test_random_bits_depend_on_seed_step_and_path_only():
    tx = ox.stochastic_rounding(seed=1)
    flips = coin_flips(tx, "ab")
    assert (coin_flips(tx, "b")["b"] == flips["b"]).all()
    assert (coin_flips(optax.inject_hyperparams(ox.stochastic_rounding)(seed=1), "b")["b"] == flips["b"]).all()
    others = [flips["a"], coin_flips(tx, "b", 1)["b"], coin_flips(ox.stochastic_rounding(2**32 - 1), "b")["b"]]
    for other in others:
        assert np.mean(other == flips["b"]) == pytest.approx(0.5, abs=0.04)


@pytest.mark.parametrize("seed", [-1, 0.5, 2**32, "0"])
def test_a_bad_seed_is_refused(seed):
    with pytest.raises(ValueError, match="seed must"):
        ox.stochastic_rounding(seed)


@LINKS
@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_sharding_changes_no_bit(link, axis_type):
    params, updates = random_tree((8, 8), dtype=jnp.bfloat16), random_tree((8, 8), 1, 1e-2)
    sharding = NamedSharding(jax.make_mesh((2, 4), ("x", "y"), (axis_type,) * 2), P("x", "y"))
    final = train(link(), jax.device_put(params, sharding), [jax.device_put(updates, sharding)] * 2)[0]
    assert final.sharding.is_equivalent_to(sharding, 2)
    assert_equal(final, train(link(), params, [updates] * 2)[0])


@LINKS
@pytest.mark.lenient
def test_an_nnx_model_in_bfloat16_learns(link):
    model = nnx.Linear(16, 16, use_bias=False, param_dtype=jnp.bfloat16, rngs=nnx.Rngs(0))
    model.kernel[...] = jnp.ones((16, 16), jnp.bfloat16)
    optimizer, grads = nnx.Optimizer(model, optax.chain(optax.sgd(2.0**-10), link()), wrt=nnx.Param), nnx.state(model)
    step, ones = nnx.jit(lambda model, optimizer, g: optimizer.update(model, g)), jax.tree.map(jnp.copy, grads)
    for _ in range(32):
        step(model, optimizer, ones)
    assert np.float64(model.kernel[...]).mean() == pytest.approx(1 - 2.0**-5, abs=2e-3)


def test_stochastic_rounding_stores_no_random_bits():
    params = {name: jax.ShapeDtypeStruct((2048, 1024), jnp.bfloat16) for name in "ab"}
    assert temporary_bytes(optax.chain(ox.adafactor(1e-2), ox.stochastic_rounding()), params) < 2**20
