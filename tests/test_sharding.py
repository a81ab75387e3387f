"""Sharded parameters under jit: the one-device result, shardings that stay, and no gather."""

import contextlib
import functools
import math
import re

import jax
import jax.numpy as jnp
import optax
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import optaxext as ox
from tests.helpers import apply, assert_close, gradients_like, random_tree

pytestmark = pytest.mark.slow

# The stack is large enough for the barriers that the core sets on a CPU. The other two are alike, for `fuse`.
SHAPES = {"layers": (2, 64, 72), "left": (32, 48), "right": (32, 48)}
AXES = {"layers": ox.Axes(stack=0, min_size=64)}
LAYOUTS = {
    "data_parallel": ({"data": 8}, {"layers": P(), "left": P(), "right": P()}),
    "fsdp": ({"data": 8}, {"layers": P(None, "data"), "left": P("data"), "right": P("data")}),
    "two_axes": (
        {"data": 4, "model": 2},
        {"layers": P("model", None, "data"), "left": P("data", "model"), "right": P("data", "model")},
    ),
}
HALF = {"kahan_summation", "stochastic_rounding"}


def whole_stack():
    groups = {
        "layers": ox.Group(functools.partial(ox.adafactor, axes=AXES), "layers", learning_rate=1e-2),
        "rest": ox.Group(ox.fuse(optax.sgd(0.1, momentum=0.9)), plateau=ox.Plateau()),
    }
    inner = optax.chain(ox.partition(groups, clip_norm=1.0), ox.scale_by_warmup(4), ox.kahan_summation())
    return ox.accumulate(ox.skip_spikes(inner, window=4), ox.AngleThreshold(60.0))


def one_leaf_each(**optimizers):
    return ox.partition({path: ox.Group(optimizer, path) for path, optimizer in optimizers.items()})


TRANSFORMATIONS = {
    "adafactor": lambda: ox.adafactor(1e-2, momentum=0.9, weight_decay=0.1, axes=AXES),
    "pallas": lambda: ox.adafactor(1e-2, axes=ox.Axes(rows=-2, cols=-1), backend="pallas"),
    "stages": lambda: optax.chain(
        ox.scale_by_factored_moments(axes=AXES),
        ox.clip_by_rms(0.5, axes=AXES),
        ox.scale_by_parameter_rms(axes=AXES),
        ox.scale_by_warmup(100),
    ),
    "presets": lambda: one_leaf_each(
        layers=ox.presets.torch(), left=ox.presets.transformers(), right=ox.presets.bit_transformer(1e-2, beta1=0.9)
    ),
    "fuse": lambda: ox.fuse(ox.adafactor(1e-2, axes=ox.Axes(min_size=32))),
    "gradient_direction": lambda: ox.accumulate(optax.sgd(0.1), ox.GradientDirection(poll=2, max_batches=4)),
    "noise_scale": lambda: ox.accumulate(optax.sgd(0.1), ox.NoiseScale(max_batches=2)),
    "fixed_window": lambda: ox.accumulate(optax.add_decayed_weights(0.1), 2, ignore="left"),
    "skip_spikes": lambda: ox.skip_spikes(optax.sgd(0.1), window=4),
    # With no optimizer in front, the numbers that are rounded are the same to the last bit.
    "kahan_summation": ox.kahan_summation,
    "stochastic_rounding": ox.stochastic_rounding,
    "whole_stack": whole_stack,
}


def problem(name):
    params = random_tree(SHAPES, dtype=jnp.bfloat16 if name in HALF else jnp.float32)
    return TRANSFORMATIONS[name](), params, gradients_like(params, 4, scale=0.01)


def compiled(function, *args):
    """Unoptimized machine code compiles faster, and is partitioned in the same way."""
    return jax.jit(function).lower(*args).compile({"xla_backend_optimization_level": 0})


def run(tx, params, state, gradients):
    """A compiled step refuses arguments whose shardings have changed, so the loop also shows that they stay."""

    def step(params, state, grads):
        updates, state = tx.update(grads, state, params)
        return apply(params, updates), state, updates

    program = compiled(step, params, state, gradients[0])
    for grads in gradients:
        params, state, updates = program(params, state, grads)
    return params, ox.metrics(state), updates, program.as_text()


@functools.cache
def one_device_result(name):
    tx, params, gradients = problem(name)
    return run(tx, params, compiled(tx.init, params)(params), gradients)[:2]


def shardings_of(layout, kind):
    sizes, specs = LAYOUTS[layout]
    mesh = jax.make_mesh(tuple(sizes.values()), tuple(sizes), axis_types=(kind,) * len(sizes))
    return mesh, {path: NamedSharding(mesh, spec) for path, spec in specs.items()}


def largest_transfer(text):
    """The most entries that one array in a collective of the compiled program has."""
    results = re.findall(r" = (.+?) (?:all-gather|all-reduce|all-to-all|collective-permute)(?:-start)?\(", text)
    shapes = [shape for result in results for shape in re.findall(r"\[([\d,]+)\]", result)]
    return max((math.prod(map(int, shape.split(","))) for shape in shapes), default=0)


def check_sharded_run(name, layout, kind, *, in_context):
    tx, params, gradients = problem(name)
    expected = one_device_result(name)
    mesh, shardings = shardings_of(layout, kind)
    with jax.set_mesh(mesh) if in_context else contextlib.nullcontext():
        params, *gradients = (jax.device_put(tree, shardings) for tree in (params, *gradients))
        state = jax.device_put(tx.init(params), ox.state_shardings(tx, params))
        params, metrics, updates, text = run(tx, params, state, gradients)
    assert_close((params, metrics), expected, rtol=1e-4, atol=1e-5)
    for path, update in updates.items():
        assert update.sharding.is_equivalent_to(shardings[path], update.ndim), path
    # One device's share of the smallest parameter. Only factors and scalars are smaller.
    assert largest_transfer(text) < 32 * 48 // 8


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=["auto", "explicit"])
@pytest.mark.parametrize("name", [name for name in TRANSFORMATIONS if name != "whole_stack"])
def test_each_transformation_gives_the_one_device_result_without_gathering(name, kind):
    check_sharded_run(name, "two_axes", kind, in_context=False)


@pytest.mark.parametrize(
    ("layout", "kind", "in_context"),
    [
        ("data_parallel", AxisType.Auto, False),
        ("data_parallel", AxisType.Explicit, True),
        ("fsdp", AxisType.Auto, True),
        ("fsdp", AxisType.Explicit, False),
        ("two_axes", AxisType.Auto, False),
        ("two_axes", AxisType.Explicit, True),
    ],
)
def test_the_whole_stack_gives_the_one_device_result_without_gathering(layout, kind, in_context):
    check_sharded_run("whole_stack", layout, kind, in_context=in_context)


def test_the_search_for_transfers_finds_a_gathered_parameter():
    mesh, shardings = shardings_of("two_axes", AxisType.Auto)
    left = jax.device_put(jnp.ones(SHAPES["left"]), shardings["left"])
    gather = compiled(lambda x: jax.lax.with_sharding_constraint(x, NamedSharding(mesh, P())), left)
    assert largest_transfer(gather.as_text()) == 32 * 48


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=["auto", "explicit"])
@pytest.mark.parametrize(
    "wrap",
    [lambda tx: tx, ox.skip_spikes, lambda tx: ox.accumulate(tx, 2, ignore="left")],
    ids=["bare", "skip_spikes", "accumulate"],
)
def test_zero_updates_of_frozen_and_resting_groups_keep_their_shardings(wrap, kind):
    tx = wrap(one_leaf_each(left=None, right=optax.sgd(0.1), layers=optax.sgd(0.1)))
    _, shardings = shardings_of("two_axes", kind)
    params = jax.device_put(random_tree(SHAPES), shardings)

    def update(params, flag):
        return tx.update(params, tx.init(params), params, active={"right": False, "layers": flag})[0]

    for path, update_sharding in compiled(update, params, False).output_shardings.items():
        assert update_sharding.is_equivalent_to(shardings[path], len(SHAPES[path])), path


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=["auto", "explicit"])
def test_fuse_is_exact_on_like_leaves_that_are_split_differently(kind):
    mesh, _ = shardings_of("two_axes", kind)
    shardings = {"left": NamedSharding(mesh, P("data")), "right": NamedSharding(mesh, P(None, "model"))}
    grads = jax.device_put(random_tree({path: SHAPES[path] for path in shardings}), shardings)
    tx = ox.fuse(optax.sgd(0.5, momentum=0.9))
    updates, _ = compiled(tx.update, grads, state := tx.init(grads))(grads, state)
    assert_close(updates, jax.tree.map(lambda grad: -0.5 * grad, jax.device_get(grads)))


@pytest.mark.parametrize("jitted", [False, True], ids=["eager", "jitted"])
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=["auto", "explicit"])
def test_init_alone_splits_the_state_as_the_parameters_are(kind, jitted):
    mesh, shardings = shardings_of("two_axes", kind)
    tx = ox.accumulate(ox.adafactor(axes=AXES), 2)
    state = (jax.jit(tx.init) if jitted else tx.init)(jax.device_put(random_tree(SHAPES), shardings))
    moments = state.inner.moments
    assert state.buffer["left"].sharding.is_equivalent_to(shardings["left"], 2)
    assert moments.rows["layers"].sharding.is_equivalent_to(NamedSharding(mesh, P("model", None)), 2)
    assert moments.cols["layers"].sharding.is_equivalent_to(NamedSharding(mesh, P("model", "data")), 2)


def test_a_step_on_a_state_from_state_shardings_compiles_once(caplog):
    tx = ox.adafactor(1e-2, momentum=0.9, axes=AXES)
    params = {"layers": jax.device_put(jnp.ones(SHAPES["layers"]), shardings_of("fsdp", AxisType.Auto)[1]["layers"])}
    state = jax.jit(tx.init, out_shardings=ox.state_shardings(tx, params))(params)
    step = jax.jit(tx.update)
    with jax.log_compiles():
        for _ in range(3):
            _, state = step(params, state, params)
    assert caplog.text.count("Finished XLA compilation") == 1
