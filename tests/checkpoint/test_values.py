"""Any tree comes back as it was, in the containers, types and shardings of `like`."""

import enum
import gc
import pathlib
import weakref

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from flax.core import freeze
from flax.training.train_state import TrainState
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as numpy_st
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import optaxext as ox
from optaxext.checkpoint import Checkpointer
from tests.checkpoint.tools import abstract, assert_identical, saved, scrambled
from tests.helpers import assert_equal, gradients_like, random_tree, train


class Phase(enum.IntEnum):
    WARMUP = 0
    DECAY = 1


def odd_leaves(n):
    dtypes = ["bfloat16", "float16", "float8_e4m3fn", "complex64", "int4", "int8", "uint32", "bool"]
    return {
        "arrays": [jax.device_put(np.full(shape, n).astype(jnp.dtype(d))) for d in dtypes for shape in [(), (2, 3)]],
        "numpy": [np.full(3, n / 7), np.arange(6).reshape(2, 3).T * n, np.float64(n / 3), np.array(n << 40)],
        "python": [n, bool(n), n / 3, n * 1j, "é\n" * n, b"\xff" * n, n << 100, float("nan") if n else 0.0, Phase(n)],
        "keys": [jax.random.key(n), jax.random.split(jax.random.key(n, impl="rbg")), jax.random.PRNGKey(n)],
        "weak": [jnp.asarray(n), jnp.full(3, n / 2), jnp.asarray(-0.0 if n else 1.0)],
        "empty": [jnp.zeros((0, 3)), np.zeros(0, int), jax.random.split(jax.random.key(0), 0), None, {}, ()],
        "a.b": jnp.full(2, n + 1),
        "a/b": jnp.full(2, n + 2),
        "a": {"b": jnp.full(2, n + 3), "": jnp.full(2, n + 4), "..": jnp.full(2, n + 5)},
    }


@pytest.mark.parametrize("options", [{}, {"incremental": True, "compress": False}])
def test_every_kind_of_leaf_and_key_comes_back_bit_for_bit(tmp_path, options):
    assert_identical(saved(tmp_path, odd_leaves(1), **options).restore(odd_leaves(0)), odd_leaves(1))


def test_an_abstract_or_donated_like_will_do(tmp_path):
    tree = {name: odd_leaves(1)[name] for name in ("keys", "weak", "a")} | {"step": 5}
    checkpointer = saved(tmp_path, tree)
    assert_identical(checkpointer.restore(abstract(tree)), tree | {"step": jnp.asarray(5)})
    like = checkpointer.restore(tree)
    like["a"]["b"].delete()
    assert_identical(checkpointer.restore(like), tree)


@settings(max_examples=8)
@given(
    st.recursive(
        numpy_st.arrays(st.sampled_from(["f2", "f8", "c8", "i8", "?"]), numpy_st.array_shapes(min_dims=0, min_side=0))
        | st.floats()
        | st.text(),
        lambda trees: st.lists(trees) | st.dictionaries(st.text("ab./", max_size=3), trees),
        max_leaves=6,
    )
)
def test_random_trees_come_back(tmp_path_factory, tree):
    like = jax.tree.map(lambda leaf: np.zeros_like(leaf) if hasattr(leaf, "dtype") else type(leaf)(), tree)
    assert_identical(saved(tmp_path_factory.mktemp("random"), tree).restore(like), tree)


@pytest.mark.lenient
def test_resume_in_mid_window_is_bit_exact_and_compiles_nothing(tmp_path):
    params = random_tree({"embed": (8, 4), "a": (4,), "b": (4,), "w": (4, 4)})
    groups = {
        "embed": ox.Group(optax.adam, "embed", learning_rate=ox.schedules.warmup(0.1, 9), plateau=ox.Plateau()),
        "body": ox.Group(ox.fuse(ox.adafactor(momentum=0.9, axes=ox.Axes(min_size=2)))),
    }
    tx = ox.accumulate(ox.partition(groups), ox.GradientDirection(max_batches=3))

    @jax.jit
    def step(run, grads):
        updates, state = tx.update(grads, run[1], run[0])
        return optax.apply_updates(run[0], updates), state

    gradients, run = gradients_like(params, 9), (params, tx.init(params))
    with Checkpointer(tmp_path, save_interval=5) as checkpointer:
        for index, grads in enumerate(gradients, 1):
            run = step(run, grads)
            checkpointer.save(index, run)
    for like in [(params, tx.init(params)), abstract(run)]:
        resumed = Checkpointer(tmp_path).restore(like)
        assert resumed[1].window.size == 2
        with jax.no_tracing():
            for grads in gradients[5:]:
                resumed = step(resumed, grads)
        assert_identical(resumed, run)


@pytest.mark.lenient
def test_one_checkpoint_fits_every_container(tmp_path):
    class Layer(eqx.Module):
        kernel: jax.Array
        bias: jax.Array

    tx = ox.partition({"bias": ox.Group(optax.adam(0.1), "bias"), "rest": ox.Group(ox.adafactor(momentum=0.9))})
    plain = {"kernel": jnp.ones((2, 3)), "bias": jnp.ones(3)}
    tree = scrambled({"params": plain, "opt": tx.init(plain)})
    checkpointer = saved(tmp_path, tree)
    model = nnx.Linear(2, 3, rngs=nnx.Rngs(0))
    boxed = plain | {"kernel": nn.Partitioned(plain["kernel"], ("x", None))}
    likes = [(own, tx.init(own)) for own in (freeze(plain), boxed, Layer(**plain), nnx.state(model))]
    optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
    for params, state in [*likes, (nnx.state(model), optimizer.opt_state)]:
        like = {"params": params, "opt": state}
        restored = checkpointer.restore(like)
        assert jax.tree.structure(restored) == jax.tree.structure(like)
        assert_equal(restored["opt"], tree["opt"])
        assert sorted(leaf.tobytes() for leaf in jax.tree.leaves(restored["params"])) == sorted(
            leaf.tobytes() for leaf in tree["params"].values()
        )


@pytest.mark.lenient
def test_whole_flax_and_equinox_objects_come_back(tmp_path):
    def objects(seed):
        model = nnx.Sequential(nnx.Linear(2, 3, rngs=nnx.Rngs(seed)), nnx.Dropout(0.1, rngs=nnx.Rngs(seed)))
        optimizer = nnx.Optimizer(model, ox.adafactor(), wrt=nnx.Param)
        linen = TrainState.create(apply_fn=None, params={"w": jnp.full(3, seed, float)}, tx=adam)
        return [nnx.state(model), nnx.state(optimizer), linen, eqx.nn.MLP(2, 2, 2, 1, key=jax.random.key(seed))]

    adam = optax.adam(0.1)
    tree = objects(1)
    expected = [*tree[:2], tree[2].replace(step=12), tree[3]]
    tree[2] = tree[2].replace(step=jnp.asarray(12))
    assert_identical(saved(tmp_path, tree).restore(objects(0)), expected)


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_values_are_the_same_on_another_number_of_devices(tmp_path, axis_type):
    def on(count, spec, seed):
        mesh = jax.make_mesh((count,), ("x",), (axis_type,), devices=jax.devices()[:count])
        tree = random_tree({"w": (8, 16), "twin": (8, 16)}, seed) | {"key": jax.random.split(jax.random.key(seed), 8)}
        shardings = {"w": spec, "twin": P(), "key": P("x"), "count": P(), "weak": P("x")}
        tree |= {"twin": tree["w"], "count": jnp.int32(seed), "weak": jnp.full(8, float(seed))}
        return jax.device_put(tree, {name: NamedSharding(mesh, own) for name, own in shardings.items()})

    tree = on(8, P("x"), 1)
    checkpointer = saved(tmp_path, tree, incremental=axis_type is AxisType.Auto)
    two = on(2, P(None, "x"), 0)
    described = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=x.sharding), two)
    for like in [two, described | {"weak": two["weak"]}, on(1, P(), 0)]:
        restored = checkpointer.restore(like)
        assert_identical(restored, tree)
        assert all(restored[name].sharding.is_equivalent_to(like[name].sharding, like[name].ndim) for name in like)


def test_eval_shape_under_a_mesh_restores_onto_that_mesh(tmp_path):
    checkpointer = saved(tmp_path, jnp.arange(8.0))
    with jax.set_mesh(jax.make_mesh((4,), ("x",))):
        restored = checkpointer.restore(jax.eval_shape(lambda: jnp.zeros(8, out_sharding=P("x"))))
    assert [shard.data.tolist() for shard in restored.addressable_shards] == [[0, 1], [2, 3], [4, 5], [6, 7]]


@pytest.mark.parametrize("incremental", [False, True])
def test_the_tree_may_be_donated_or_changed_as_soon_as_save_returns(tmp_path, incremental):
    values = np.random.default_rng(0).random((4, 2**20), np.float32)
    tree = {"jax": jnp.asarray(values) + 0, "numpy": values + 1}
    overwrite = jax.jit(lambda array: array * 0, donate_argnums=0).lower(tree["jax"]).compile()
    with Checkpointer(tmp_path, incremental=incremental) as checkpointer:
        checkpointer.save(0, tree)
        tree["numpy"][:] = 0
        tree["jax"] = overwrite(tree["jax"]).block_until_ready()
        assert_equal(checkpointer.restore(tree), {"jax": values, "numpy": values + 1})


def test_equal_leaves_come_back_in_buffers_of_their_own(tmp_path):
    tree = [jnp.ones(1024), jnp.ones(1024), np.ones(1024, np.float32)]
    first, second, third = saved(tmp_path, tree, incremental=True).restore(tree)
    third[:] = 0
    assert first.unsafe_buffer_pointer() != second.unsafe_buffer_pointer()
    assert_equal([first, second], tree[:2])


def test_a_dtype_may_widen(tmp_path):
    tree = [jnp.full(2, 1.5, jnp.bfloat16), np.int8([3]), 2, jnp.int32(4), 0.1]
    like = [jnp.zeros(2), jnp.zeros(1, int), jnp.float32(0), 0.0, jnp.asarray(0.0)]
    expected = [jnp.full(2, 1.5, jnp.float32), jnp.array([3]), jnp.float32(2), 4.0, jnp.asarray(0.1)]
    assert_identical(saved(tmp_path, tree).restore(like), expected)


def test_a_dtype_that_would_lose_data_is_refused(tmp_path):
    pairs = {
        "half": (jnp.ones(2), jnp.ones(2, jnp.bfloat16)),
        "range": (jnp.ones(2, jnp.bfloat16), jnp.ones(2, jnp.float16)),
        "imaginary": (jnp.ones(2, jnp.complex64), jnp.ones(2)),
        "integer": (np.ones(2, np.int64), np.ones(2)),
        "fraction": (0.5, 0),
        "large": (2**40, jnp.int32(0)),
        "text": ("3", 0),
        "key": (jax.random.key(0), jax.random.key(0, impl="rbg")),
        "x64": (np.ones(2), jax.ShapeDtypeStruct((2,), np.float64)),
    }
    checkpointer = saved(tmp_path, {name: pair[0] for name, pair in pairs.items()})
    with pytest.raises(ValueError, match="does not fit") as caught:
        checkpointer.restore({name: pair[1] for name, pair in pairs.items()})
    assert [name for name in pairs if f'"{name}" is ' not in str(caught.value)] == []


def test_leaves_that_cannot_be_saved_are_all_named_and_nothing_is_written(tmp_path):
    donated = jnp.ones(2)
    donated.delete()
    tree = {"a": pathlib.Path(), "b": np.array([None]), "c": abstract(1.0), "d": donated}
    with pytest.raises(ValueError, match=r'(?s)"a" is a \w*Path.*"b" is an array of object.*"c" has no.*"d" has no'):
        Checkpointer(tmp_path).save(0, tree)
    with pytest.raises(ValueError, match="outside jit"):
        jax.eval_shape(lambda x: Checkpointer(tmp_path).save(0, x), 1.0)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.lenient
def test_a_state_of_every_device_in_pmap_comes_back(tmp_path):
    params = {"w": jnp.ones(3)}
    tx = ox.accumulate(optax.adam(0.1), 4)
    _, state = train(tx, params, gradients_like(params, 1))
    replicated = jax.pmap(lambda _: state)(jnp.arange(2))
    like = jax.pmap(lambda _: tx.init(params))(jnp.arange(2))
    assert_identical(saved(tmp_path, replicated).restore(like), replicated)


def test_restored_arrays_can_be_donated_and_few_are_held_twice(tmp_path, monkeypatch):
    tree, held = [jnp.full(1024, float(number)) for number in range(32)], []
    put = jax.device_put

    def watched_put(value, *args, **kwargs):
        if isinstance(value, np.ndarray):
            held.append(weakref.ref(value))
            gc.collect(0)  # JAX lets go of what it has copied only now
            assert sum(each() is not None for each in held) <= 4
        return put(value, *args, **kwargs)

    with Checkpointer(tmp_path) as checkpointer:
        checkpointer.save(1, tree, force=True)
        monkeypatch.setattr("optaxext.checkpoint._storage._READ_AHEAD_BYTES", 2 * tree[0].nbytes)
        monkeypatch.setattr(jax, "device_put", watched_put)
        restored = checkpointer.restore(jax.eval_shape(lambda: tree))
    before = [array.unsafe_buffer_pointer() for array in restored]
    stepped = jax.jit(lambda arrays: [array + 1 for array in arrays], donate_argnums=0)(restored)
    assert len(held) == len(tree)
    assert [array.unsafe_buffer_pointer() for array in stepped] == before
    assert_equal(stepped, [array + 1 for array in tree])
