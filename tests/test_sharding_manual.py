"""Inside `shard_map` a transformation sees one shard. It gives the whole array's result, or refuses."""

import jax
import jax.numpy as jnp
import optax
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import optaxext as ox
from tests.helpers import assert_close, random_tree

SHAPES = {"a": (32, 16), "b": (32, 16)}
FACTORED = ox.Axes(rows=0, cols=1)

NEED_WHOLE_LEAVES = {
    "adafactor": lambda: ox.adafactor(1e-2),
    "preset": lambda: ox.presets.transformers(),
    "scale_by_factored_moments": lambda: ox.scale_by_factored_moments(axes=FACTORED),
    "clip_by_rms": ox.clip_by_rms,
    "scale_by_parameter_rms": ox.scale_by_parameter_rms,
    "clip_norm": lambda: ox.partition({"all": ox.Group(optax.sgd(0.1))}, clip_norm=1.0),
    "group": lambda: ox.partition({"all": ox.Group(ox.adafactor, learning_rate=1e-2)}),
    "accumulate": lambda: ox.accumulate(optax.sgd(0.1), ox.AngleThreshold()),
    "fuse": lambda: ox.fuse(ox.adafactor(1e-2)),
    "skip_spikes": lambda: ox.skip_spikes(optax.sgd(0.1)),
    "stochastic_rounding": ox.stochastic_rounding,
}
ELEMENTWISE = {
    "scale_by_warmup": lambda: ox.scale_by_warmup(4),
    "kahan_summation": ox.kahan_summation,
    "partition": lambda: ox.partition({"a": ox.Group(None, "a"), "b": ox.Group(optax.rmsprop, learning_rate=0.1)}),
    "fuse": lambda: ox.fuse(optax.rmsprop(0.1)),
}


def first_update(tx):
    return lambda grads, params: tx.update(grads, tx.init(params), params)[0]


def mapped(function, spec, kind=AxisType.Auto):
    mesh = jax.make_mesh((8,), ("data",), axis_types=(kind,))
    inside = jax.jit(jax.shard_map(function, mesh=mesh, in_specs=spec, out_specs=spec))
    return lambda *trees: inside(*jax.device_put(trees, NamedSharding(mesh, spec)))


def trees(name):
    dtype = jnp.bfloat16 if name in ("kahan_summation", "stochastic_rounding") else jnp.float32
    return random_tree(SHAPES, 1, dtype=dtype), random_tree(SHAPES, 2, dtype=dtype)


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=["auto", "explicit"])
@pytest.mark.parametrize("name", NEED_WHOLE_LEAVES)
def test_a_split_parameter_is_refused_with_the_remedy(name, kind):
    with pytest.raises(ValueError, match=r'"a".*shard_map splits it along.*data.*outside shard_map'):
        mapped(first_update(NEED_WHOLE_LEAVES[name]()), P("data"), kind)(*trees(name))


@pytest.mark.parametrize("name", ELEMENTWISE)
def test_elementwise_transformations_are_right_on_split_parameters(name):
    update = first_update(ELEMENTWISE[name]())
    assert_close(mapped(update, P("data"))(*trees(name)), jax.jit(update)(*trees(name)))


def test_whole_copies_inside_shard_map_give_the_one_device_result():
    update = first_update(ox.skip_spikes(ox.fuse(ox.adafactor(1e-2, axes=FACTORED))))
    assert_close(mapped(update, P())(*trees("")), jax.jit(update)(*trees("")))


def test_axes_that_shard_map_leaves_to_the_compiler_may_split_a_parameter():
    mesh = jax.make_mesh((4, 2), ("data", "model"), axis_types=(AxisType.Auto,) * 2)
    update, arguments = first_update(ox.adafactor(1e-2, axes=FACTORED)), trees("")
    inside = jax.shard_map(update, mesh=mesh, in_specs=P(), out_specs=P(), axis_names={"data"})
    split = jax.device_put(arguments, NamedSharding(mesh, P("model")))
    assert_close(jax.jit(inside)(*split), jax.jit(update)(*arguments))
