"""CAME, the matrix rules and int8 momentum on a mesh, in `train_step`, groups, `fuse`, configs and checkpoints."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import optaxext as ox
from tests.helpers import apply, assert_close, assert_equal, gradients_like, random_tree
from tests.step import tools

# The devices hold whole blocks of "layers", and parts of those of the other two.
SHAPES = {"layers": (4, 16, 64), "left": (8, 32), "right": (8, 32)}
SPECS = {"layers": P(None, "data", "model"), "left": P("data", "model"), "right": P("data", "model")}
AXES = {"layers": ox.Axes(stack=0, min_size=4), "**": ox.Axes(min_size=4)}
SETTINGS = {
    "adafactor": {"b2": 0.99, "momentum": 0.9, "dtype_momentum": "int8"},
    "came": {"b3": 0.9, "dtype_momentum": "int8"},
    "normuon": {"dtype_momentum": "int8", "matrices": "**"},
    "sinkgd": {"matrices": "**"},
}
PARAMS = random_tree(SHAPES)
GRADIENTS = gradients_like(PARAMS, 3)

pytestmark = [pytest.mark.slow, pytest.mark.parametrize("name", SETTINGS)]


def optimizer(name, learning_rate=1e-2, **options):
    return getattr(ox, name)(learning_rate, weight_decay=0.1, axes=AXES, **SETTINGS[name], **options)


def run(tx, params, state, gradients):
    """A compiled step refuses arguments whose shardings have changed, so the loop also shows that they stay."""

    def step(params, state, grads):
        updates, state = tx.update(grads, state, params)
        return apply(params, updates), state

    program = jax.jit(step).lower(params, state, gradients[0]).compile({"xla_backend_optimization_level": 0})
    for grads in gradients:
        params, state = program(params, state, grads)
    return params, state


@functools.cache
def plain(name):
    return run(optimizer(name), PARAMS, optimizer(name).init(PARAMS), GRADIENTS)[0]


def assert_as_plain(name, params):
    # A last bit may tip one entry to its next code.
    assert_close(params, plain(name), atol=2e-4)
    assert max(np.abs(np.asarray(params[path]) - plain(name)[path]).mean() for path in SHAPES) < 1e-6


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=["auto", "explicit"])
def test_a_sharded_run_equals_one_device(name, kind):
    mesh, tx = jax.make_mesh((4, 2), ("data", "model"), (kind, kind)), optimizer(name)
    shardings = {path: NamedSharding(mesh, spec) for path, spec in SPECS.items()}
    params, *gradients = (jax.device_put(tree, shardings) for tree in (PARAMS, *GRADIENTS))
    state = jax.device_put(tx.init(params), ox.state_shardings(tx, params))
    params, state = run(tx, params, state, gradients)
    assert_as_plain(name, params)
    if "dtype_momentum" in SETTINGS[name]:
        local = {path: own.sharding.shard_shape(own.shape) for path, own in state.momentum_scales.items()}
        assert local == {"layers": (4, 4, 1), "left": (2, 1), "right": (2, 1)}


def test_setting_the_recorded_rate_does_not_make_the_report_differ_from_the_step(name):
    state = optax.tree.set(optimizer(name).init(PARAMS), learning_rate=0.5)
    assert ox.learning_rates(state)["default"] == pytest.approx(1e-2)


def test_flax_metadata_of_the_state_fits_the_mesh(name):
    boxed = {path: nn.Partitioned(PARAMS[path], tuple(spec)) for path, spec in SPECS.items()}
    state = jax.eval_shape(optimizer(name).init, boxed)
    shardings = nn.get_sharding(state, jax.make_mesh((4, 2), ("data", "model")))
    for sharding, leaf in zip(jax.tree.leaves(shardings), jax.tree.leaves(state), strict=True):
        assert len(sharding.shard_shape(leaf.shape)) == leaf.ndim


def test_fused_in_a_group_it_steps_as_alone_and_reports_its_rate(name):
    tx = ox.partition({"all": ox.Group(lambda rate: ox.fuse(optimizer(name, rate)), learning_rate=1e-2)})
    params, state = run(tx, PARAMS, tx.init(PARAMS), GRADIENTS)
    assert_as_plain(name, params)
    assert ox.describe(tx, PARAMS).leaves["right"].bucket == "left+1"
    assert ox.learning_rates(state)["all"] == pytest.approx(1e-2)


@pytest.mark.lenient
def test_a_configured_run_resumes_from_a_checkpoint(name, tmp_path):
    axes = {"layers": {"stack": 0, "min_size": 4}, "**": {"min_size": 4}}
    settings = {"name": name, "learning_rate": 1e-2, "weight_decay": 0.1, "axes": axes, **SETTINGS[name]}
    tx = ox.config.build({"optimizer": settings})
    params, state = run(tx, PARAMS, tx.init(PARAMS), GRADIENTS[:2])
    with ox.checkpoint.Checkpointer(tmp_path) as checkpointer:
        checkpointer.save(2, state, force=True)
    with ox.checkpoint.Checkpointer(tmp_path) as checkpointer:
        restored = checkpointer.restore(tx.init(PARAMS))
    assert_equal(restored, state)
    assert_as_plain(name, run(tx, params, restored, GRADIENTS[2:])[0])


def test_bfloat16_leaves_get_the_updates_of_their_float32_values(name):
    tx, narrow = optimizer(name, rounding=None), jax.tree.map(lambda leaf: leaf.astype(jnp.bfloat16), PARAMS["layers"])
    first = jax.jit(lambda leaf: tx.update({"layers": leaf}, tx.init({"layers": leaf}), {"layers": leaf})[0])
    assert_close(first(narrow), first(narrow.astype(jnp.float32)), atol=1e-6)


@pytest.mark.parametrize("is_sharded", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_scanned_layers_step_in_their_loop(name, is_sharded):
    params = tools.weights()
    if is_sharded:
        mesh = jax.make_mesh((2,), ("data",), (AxisType.Auto,))
        params = jax.tree.map(
            lambda x: jax.device_put(x, NamedSharding(mesh, P(*[None] * (x.ndim - 1), "data"))), params
        )
    tx = getattr(ox, name)(1e-3, weight_decay=0.1, axes=tools.AXES, **SETTINGS[name])
    tools.assert_all_in_backward(tools.compare(tools.scanned_loss, tx, params, tools.batches(2), atol=1e-5)[0])
