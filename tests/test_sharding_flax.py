"""Flax's partitioning metadata, whose names must follow each factor's axes."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from flax.training.train_state import TrainState
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import optaxext as ox
from optaxext._tree.states import find
from optaxext._wrappers.partition.state import PartitionState
from tests.helpers import assert_close

pytestmark = pytest.mark.lenient
both_axis_types = pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=["auto", "explicit"])

rng = np.random.default_rng(0)
START = {"bias": rng.standard_normal(16, np.float32), "kernel": rng.standard_normal((32, 16), np.float32)}
NAMES = {"bias": ("model",), "kernel": ("data", "model")}


def optimizer():
    groups = {
        "bias": ox.Group(optax.adam, "bias", learning_rate=1e-2),
        "body": ox.Group(ox.adafactor(1e-1, momentum=0.5, axes=ox.Axes(min_size=16))),
    }
    return ox.accumulate(ox.skip_spikes(ox.fuse(ox.partition(groups))), 2)


def grid(kind):
    return jax.make_mesh((4, 2), ("data", "model"), axis_types=(kind,) * 2)


def loss(params):
    return sum(jnp.sum(jnp.sin(leaf)) for leaf in jax.tree.leaves(params))


@functools.cache
def one_device_result():
    tx = optimizer()

    @jax.jit
    def step(params, state):
        updates, state = tx.update(jax.grad(loss)(params), state, params)
        return optax.apply_updates(params, updates), state

    params, state = START, tx.init(START)
    for _ in range(4):
        params, state = step(params, state)
    return params


def assert_factors_are_split(opt_state, mesh):
    moments = find(opt_state, PartitionState)[0].groups["body"].inner.moments
    (rows,), (cols,) = jax.tree.leaves(moments.rows), jax.tree.leaves(moments.cols)
    assert rows.sharding.is_equivalent_to(NamedSharding(mesh, P("data")), 1)
    assert cols.sharding.is_equivalent_to(NamedSharding(mesh, P("model")), 1)


class LinenWeights(nn.Module):
    @nn.compact
    def __call__(self):
        for name, value in START.items():
            self.param(name, nn.with_partitioning(lambda _, value=value: jnp.asarray(value), NAMES[name]), unbox=False)


class NNXWeights(nnx.Module):
    def __init__(self):
        self.bias = nnx.Param(jnp.asarray(START["bias"]), out_sharding=NAMES["bias"])
        self.kernel = nnx.Param(jnp.asarray(START["kernel"]), out_sharding=NAMES["kernel"])


@both_axis_types
def test_a_linen_train_state_is_sharded_by_its_metadata(kind):
    expected, mesh, tx = one_device_result(), grid(kind), optimizer()

    def create():
        return TrainState.create(apply_fn=None, params=LinenWeights().init(jax.random.key(0))["params"], tx=tx)

    specs = nn.get_partition_spec(jax.eval_shape(create))
    shardings = jax.tree.map(lambda spec: NamedSharding(mesh, spec), specs)
    step = jax.jit(lambda state: state.apply_gradients(grads=jax.grad(loss)(state.params)), out_shardings=shardings)
    state = jax.jit(create, out_shardings=shardings)()
    for _ in range(4):
        state = step(state)
    assert_close(state.params, expected, atol=1e-5)
    assert_factors_are_split(state.opt_state, mesh)


@both_axis_types
def test_an_nnx_optimizer_is_sharded_by_its_metadata(kind):
    expected, mesh = one_device_result(), grid(kind)

    @nnx.jit
    def create():
        model = NNXWeights()
        return model, nnx.Optimizer(model, optimizer(), wrt=nnx.Param)

    @nnx.jit
    def step(model, opt):
        opt.update(model, jax.grad(loss)(nnx.state(model)))

    with jax.set_mesh(mesh):
        model, opt = create()
        assert_factors_are_split(opt.opt_state, mesh)
        for _ in range(4):
            step(model, opt)
    assert_close(nnx.state(model), expected, atol=1e-5)
    assert_factors_are_split(opt.opt_state, mesh)


def test_logical_names_follow_the_axes_that_a_factor_keeps():
    box = nn.LogicallyPartitioned(jax.ShapeDtypeStruct((2, 8, 4, 2), jnp.float32), ("layer", "embed", "head", "depth"))
    tx = ox.adafactor(axes=ox.Axes(rows=1, cols=(2, 3), stack=0))
    moments = nn.get_partition_spec(jax.eval_shape(tx.init, {"query": box})).moments
    assert moments.rows["query"] == P("layer", "embed")
    assert moments.cols["query"] == P("layer", "head", "depth")


def test_nnx_optimizer_sharding_splits_the_state_of_a_replicated_parameter():
    class Replicated(nnx.Module):
        def __init__(self):
            self.kernel = nnx.Param(jnp.ones((32, 16)), optimizer_sharding=("data", None))

    with jax.set_mesh(grid(AxisType.Auto)):
        state = nnx.Optimizer(Replicated(), ox.adafactor(axes=ox.Axes(min_size=16)), wrt=nnx.Param).opt_state
    assert state.moments.rows["kernel"].get_value().sharding.shard_shape((32,)) == (8,)
    assert state.moments.cols["kernel"].get_value().sharding.is_fully_replicated
