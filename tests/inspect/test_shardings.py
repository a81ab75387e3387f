import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from hypothesis import given
from hypothesis import strategies as st
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import optaxext as ox

both_axis_types = pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=["auto", "explicit"])


def grid(kind=AxisType.Auto):
    return jax.make_mesh((4, 2), ("data", "model"), axis_types=(kind,) * 2)


def abstract(mesh, shape, *spec):
    return jax.ShapeDtypeStruct(shape, jnp.float32, sharding=NamedSharding(mesh, P(*spec)))


def placed(mesh, shape, *spec):
    return jax.device_put(np.ones(shape, np.float32), NamedSharding(mesh, P(*spec)))


def assert_usable(tx, params):
    """The shardings place the state, as out_shardings and through device_put."""
    shardings = ox.state_shardings(tx, params)
    for state in (jax.jit(tx.init, out_shardings=shardings)(params), jax.device_put(tx.init(params), shardings)):
        assert jax.tree.structure(state) == jax.tree.structure(shardings)
        for leaf, sharding in zip(jax.tree.leaves(state), jax.tree.leaves(shardings), strict=True):
            assert leaf.sharding.is_equivalent_to(sharding, leaf.ndim)
    return shardings


@both_axis_types
@pytest.mark.parametrize("make", [abstract, placed])
def test_each_factor_has_the_sharding_of_the_axis_that_it_keeps(kind, make):
    mesh = grid(kind)
    params = {"w": make(mesh, (256, 128), "data", "model"), "b": make(mesh, (128,), "model")}
    state = ox.state_shardings(ox.adafactor(1e-2, momentum=0.9), params)
    assert state.moments.rows["w"] == NamedSharding(mesh, P("data"))
    assert state.moments.cols["w"] == NamedSharding(mesh, P("model"))
    assert state.moments.full["b"] == NamedSharding(mesh, P("model"))
    assert state.momentum["w"] == NamedSharding(mesh, P("data", "model"))
    assert state.moments.count == NamedSharding(mesh, P())


@given(st.permutations(["data", "model", None]), st.permutations([0, 1, 2]))
def test_factors_keep_the_stack_axis_whatever_the_order_of_roles(spec, roles):
    stack, rows, cols = roles
    tx = ox.scale_by_factored_moments(axes=ox.Axes(rows, cols, stack))
    state = ox.state_shardings(tx, {"w": abstract(grid(), (8, 8, 8), *spec)})
    assert state.rows["w"].spec == P(*(name for axis, name in enumerate(spec) if axis != max(rows, cols)))
    assert state.cols["w"].spec == P(*(name for axis, name in enumerate(spec) if axis != min(rows, cols)))


@both_axis_types
def test_a_stack_of_wrappers_can_be_placed_with_partly_unsharded_parameters(kind):
    mesh = grid(kind)
    params = {"w": placed(mesh, (128, 128), ("data", "model")), "b": jnp.ones(8), "n": jnp.arange(3), "none": None}
    groups = {"bias": ox.Group(optax.adam(1e-3), "b"), "rest": ox.Group(ox.adafactor(1e-2))}
    shardings = assert_usable(ox.accumulate(ox.partition(groups), 2), params)
    assert shardings.buffer["w"].shard_shape((128, 128)) == (16, 128)
    assert shardings.buffer["b"] == NamedSharding(mesh, P())


@both_axis_types
def test_fused_state_has_the_structure_of_the_real_one(kind):
    mesh = grid(kind)
    specs = {"a": ("data", None), "b": ("data", None), "c": (None, "model"), "d": (None, "model")}
    params = {name: placed(mesh, (8, 8), *spec) for name, spec in specs.items()}
    params |= {name: placed(mesh, (16,), "data") for name in "ef"}
    stacks = assert_usable(ox.fuse(optax.sgd(0.1, momentum=0.9)), params).stacks
    matrices = {P(None, "data", None), P(None, None, "model")} if kind == AxisType.Explicit else {P()}
    assert {sharding.spec for sharding in stacks.values()} == matrices | {P(None, "data")}


def test_unsharded_parameters_keep_the_state_on_their_device():
    device = jax.devices()[3]
    shardings = assert_usable(optax.adam(1e-3), {"w": jax.device_put(np.ones(4, np.float32), device)})
    assert all(sharding.device_set == {device} for sharding in jax.tree.leaves(shardings))
    assert_usable(optax.adam(1e-3), {"w": np.ones(4), "scale": 1.0})


@both_axis_types
def test_the_mesh_of_the_context_serves_leaves_that_have_none(kind):
    with jax.set_mesh(grid(kind)):
        shardings = ox.state_shardings(optax.adam(1e-3), {"w": jax.ShapeDtypeStruct((8,), jnp.float32)})
    assert shardings[0].mu["w"] == NamedSharding(grid(kind), P())


def test_results_of_eval_shape_get_the_devices_of_the_context():
    mesh = grid(AxisType.Explicit)
    with jax.set_mesh(mesh):
        params = jax.eval_shape(lambda: jnp.zeros((8, 8), out_sharding=P("data", None)))
        assert ox.state_shardings(optax.adam(1e-3), params)[0].nu == NamedSharding(mesh, P("data", None))


def test_a_mesh_needs_no_devices():
    mesh = AbstractMesh((64, 4), ("data", "model"))
    state = ox.state_shardings(ox.adafactor(), {"w": abstract(mesh, (8192, 28672), "data", "model")})
    assert state.moments.rows["w"].shard_shape((8192,)) == (128,)


def test_parameters_may_lie_on_two_meshes_of_the_same_devices():
    line = Mesh(grid().devices.ravel(), ("all",))
    params = {"a": placed(grid(), (8, 8), None, "model"), "b": placed(line, (8, 8), "all", None)}
    assert assert_usable(optax.adam(1e-3), params)[0].mu == {name: leaf.sharding for name, leaf in params.items()}


def test_an_init_that_explicit_axes_refuse_is_sharded_by_shape():
    params = {"w": placed(grid(), (8, 8), "data", "model"), "b": placed(grid(), (8,), "model")}
    adam, flat = assert_usable(optax.chain(optax.scale_by_adam(), optax.flatten(optax.trace(0.9))), params)
    assert adam.mu == {name: leaf.sharding for name, leaf in params.items()}
    assert flat.trace.is_fully_replicated


@pytest.mark.lenient
@pytest.mark.parametrize("logical", [False, True])
def test_an_abstract_linen_model_follows_its_metadata(logical):
    annotate, names = (nn.with_logical_partitioning, "io") if logical else (nn.with_partitioning, ("data", "model"))
    model = nn.Dense(128, kernel_init=annotate(nn.initializers.ones, tuple(names)))
    params = jax.eval_shape(model.init, jax.random.key(0), jnp.ones((1, 256)))["params"]
    with jax.set_mesh(grid()), nn.logical_axis_rules([("i", "data"), ("o", "model")]):
        moments = ox.state_shardings(ox.adafactor(), params).moments
    assert moments.rows["kernel"].value == NamedSharding(grid(), P("data"))
    assert moments.cols["kernel"].value == NamedSharding(grid(), P("model"))


@pytest.mark.lenient
@both_axis_types
def test_an_nnx_model_gives_the_same_shardings_abstract_or_real(kind):
    def build():
        init = nnx.with_partitioning(nnx.initializers.ones_init(), ("data", "model"))
        return nnx.Linear(256, 128, kernel_init=init, rngs=nnx.Rngs(0))

    with jax.set_mesh(grid(kind)):
        real = assert_usable(ox.adafactor(), nnx.state(build(), nnx.Param))
        planned = ox.state_shardings(ox.adafactor(), nnx.state(nnx.eval_shape(build), nnx.Param))
    assert jax.tree.leaves(planned) == jax.tree.leaves(real)
    assert jax.tree.leaves(real.moments.cols) == [NamedSharding(grid(kind), P("model"))]


def test_metadata_that_does_not_fit_the_mesh_is_refused_by_path():
    params = {"w": nn.Partitioned(jax.ShapeDtypeStruct((8, 8), jnp.float32), ("fsdp", None))}
    with jax.set_mesh(grid()), pytest.raises(ValueError, match=r'"w".*fsdp.*does not fit the mesh'):
        ox.state_shardings(ox.adafactor(), params)


def test_parameters_on_different_devices_are_refused_by_path():
    first, second = (Mesh(np.array(devices), ("x",)) for devices in (jax.devices()[:4], jax.devices()[4:]))
    with pytest.raises(ValueError, match='"a" and "b" lie on different devices'):
        ox.state_shardings(ox.adafactor(), {"a": abstract(first, (8,), "x"), "b": abstract(second, (8,), "x")})


def test_bad_arguments_are_refused_with_the_remedy():
    params = {"w": placed(grid(), (8,), "data")}
    with pytest.raises(ValueError, match="outside jit"):
        jax.eval_shape(lambda traced: ox.state_shardings(ox.adafactor(), traced), params)
    with pytest.raises(ValueError, match="tx must be a gradient transformation"):
        ox.state_shardings(params, ox.adafactor())
    with pytest.raises(ValueError, match="needs parameters"):
        ox.state_shardings(ox.adafactor(), {"w": params["w"].sharding})
    with pytest.raises(ValueError, match="selects nothing"):
        ox.state_shardings(ox.adafactor(axes={"v": ox.Axes()}), params)
