"""Seeded random arithmetic, models and optimizer stacks give the plain step's results and side effects."""

import functools
import os
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax import lax

import optaxext as ox
from optaxext._step.reasons import NotRewritten
from tests.step.test_effects import calls_of
from tests.step.test_models import BODIES
from tests.step.tools import adafactor, batches, compare, layer, loss_of, report_of, scan, slow_but, stacked, weights

# Every axis has the same size, so that an op that is cut along the wrong one still runs, and gives other numbers.
SIDE = 4
CUBE = (SIDE,) * 3


def two_iterations(x, axis):
    def body(carry):
        count, x = carry
        return count + 1, x + jnp.sum(x, axis, keepdims=True)

    return lax.while_loop(lambda carry: carry[0] < 2, body, (0, x))[1]


# Each works along one axis of a cube. It mixes the layers if that is axis 0, and otherwise treats each alone.
ALONG_AN_AXIS = {
    "sum": lambda x, axis: x - jnp.sum(x, axis, keepdims=True),
    "max": lambda x, axis: x - jnp.max(x, axis, keepdims=True),
    "argmax": lambda x, axis: x * jnp.argmax(x, axis, keepdims=True),
    "cumsum": jnp.cumsum,
    "sort": jnp.sort,
    "flip": jnp.flip,
    "roll": lambda x, axis: jnp.roll(x, 1, axis),
    "shift": lambda x, axis: lax.pad(x, 0.0, [(1, -1, 0) if at == axis else (0, 0, 0) for at in range(3)]),
    "stack": lambda x, axis: jnp.stack(jnp.unstack(x, axis=axis)[::-1], axis),
    "top_k": lambda x, axis: jnp.moveaxis(lax.top_k(jnp.moveaxis(x, axis, -1), SIDE)[0], -1, axis),
    "take": lambda x, axis: jnp.take_along_axis(x, jnp.argsort(x, axis), axis),
    "dynamic": lambda x, axis: x + lax.dynamic_slice_in_dim(x, jnp.int32(1), 1, axis),
    "product": lambda x, axis: jnp.moveaxis(jnp.tensordot(x, np.tri(SIDE, dtype="f"), (axis, 0)), -1, axis),
    "gram": lambda x, axis: (y := jnp.swapaxes(x, 1, axis)) @ y.mT @ y,
    "pairs": lambda x, axis: jnp.swapaxes(x, 1, axis).reshape(-1, 2, 2)[:, ::-1].reshape(CUBE),
    "scan": lambda x, axis: lax.scan(lambda c, row: (c + row, c), jnp.ones(CUBE[1:]), jnp.moveaxis(x, axis, 0))[1],
    "while": two_iterations,
    "cond": lambda x, axis: lax.cond(jnp.int32(1) > 0, lambda: jnp.cumsum(x, axis), lambda: x),
}
# These never mix layers.
ALONE = {
    "iota": lambda x, axis: x * lax.broadcasted_iota(x.dtype, CUBE, axis),
    "constant": lambda x, axis: jax.jit(lambda x: x * np.arange(x.size, dtype="f").reshape(CUBE))(x),
    "table": lambda x, axis: x + jnp.array([1.0, 3.0])[(x > 0).astype(int)],
    "bytes": lambda x, axis: lax.bitcast_convert_type(lax.bitcast_convert_type(x, jnp.uint8), x.dtype),
    "flat": lambda x, axis: (x.ravel() * jnp.arange(x.size)).reshape(CUBE),
    "there and back": lambda x, axis: jnp.moveaxis(jnp.moveaxis(x, 0, axis) * jnp.arange(SIDE), axis, 0),
}
OPS = ALONG_AN_AXIS | ALONE


def compare_arithmetic(ops):
    def update(grad, param):
        return functools.reduce(lambda x, op: OPS[op[0]](x, op[1]), ops, grad + param)

    def loss(cube, x):
        return jnp.sum(scan(x, cube, lambda x, kernel: jnp.tanh(x @ kernel)))

    tx = optax.stateless_with_tree_map(update)
    return compare(loss, tx, weights(CUBE), [(weights((2, SIDE)),)], rtol=1e-3, atol=1e-3)[0]


def assert_was_rewritten(report):
    before_the_error = str(NotRewritten("|")).partition("|")[0]
    assert not any(reason.startswith(before_the_error) for reason in report.after_backward.values())


@pytest.mark.parametrize("name", slow_but(OPS, "sum", "product", "pairs", "scan", "while", "iota"))
def test_an_op_moves_into_the_loop_only_if_it_treats_each_layer_alone(name):
    assert compare_arithmetic([(name, 2)]).in_backward == ("",)
    assert compare_arithmetic([(name, 0)]).in_backward == (("",) if name in ALONE else ())


@pytest.mark.slow
@settings(max_examples=40)
@given(st.lists(st.tuples(st.sampled_from(list(OPS)), st.integers(0, 2)), min_size=2, max_size=4))
def test_random_arithmetic(ops):
    report = compare_arithmetic(ops)
    assert_was_rewritten(report)


CORES = [
    adafactor,
    lambda: ox.adafactor(1e-2, axes=ox.Axes()),
    lambda: optax.adamw(1e-2, eps=1e-3),
    lambda: optax.sgd(0.1, 0.9),
]
WRAPPERS = [
    lambda tx: optax.chain(optax.clip_by_global_norm(0.2), tx),
    lambda tx: optax.chain(tx, optax.clip_by_global_norm(0.01)),
    lambda tx: optax.chain(tx, optax.ema(0.5), optax.add_decayed_weights(-0.01)),
    lambda tx: optax.apply_if_finite(tx, 2),
    lambda tx: ox.skip_spikes(tx, window=2),
    lambda tx: ox.accumulate(tx, 2),
    lambda tx: ox.accumulate(tx, ox.AngleThreshold(80.0), on_nonfinite="restart"),
    lambda tx: ox.partition({"frozen": ox.Group(None, "**/bias"), "rest": ox.Group(tx)}, clip_norm=0.3),
    lambda tx: ox.partition({"embed": ox.Group(optax.sgd(0.1), "embed"), "rest": ox.Group(tx)}),
]


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(12))
def test_a_random_model_under_a_random_stack(seed):
    rng = np.random.default_rng(seed)
    loss = loss_of(BODIES[rng.choice([name for name in BODIES if "cast" not in name])])
    tx = CORES[rng.integers(len(CORES))]()
    for index in rng.choice(len(WRAPPERS), rng.integers(1, 4), replace=False):
        tx = WRAPPERS[index](tx)
    try:
        report, _ = compare(loss, tx, data=batches(4), in_backward=True, rtol=1e-3, atol=1e-5)
    except ValueError as error:
        report, _ = compare(loss, tx, data=batches(4), rtol=1e-3, atol=1e-5)
        if str(error).split()[0] not in report.after_backward:
            raise
    assert_was_rewritten(report)


def logged_backward(note):
    @jax.custom_vjp
    def same(x):
        return x

    same.defvjp(lambda x: (x, None), lambda _, grad: (jax.debug.callback(note, grad), grad)[1:])
    return same


def logging(note, is_due):
    def update(grads, state, params):
        lax.cond(is_due, lambda: jax.debug.callback(note, optax.tree.norm(grads["layers"])), lambda: None)
        return grads, state

    return optax.GradientTransformation(optax.init_empty_state, update)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(8))
def test_a_random_program_calls_back_as_the_plain_step_does(seed):
    def make(note):
        rng = np.random.default_rng(seed)
        logs = [
            lambda x, own: x,
            lambda x, own: (jax.debug.callback(note, x), x)[1],
            lambda x, own: (jax.debug.callback(note, own["bias"]), x)[1],
            lambda x, own: logged_backward(note)(x),
            lambda x, own: (lax.cond(own["bias"][0] > 0, lambda: jax.debug.callback(note, x), lambda: None), x)[1],
        ]
        before, after = logs[rng.integers(len(logs))], logs[rng.integers(1, 4)]  # at least one of them calls back
        links = [logging(note, jnp.bool_(rng.random() < 0.7)), optax.clip_by_global_norm(0.01), optax.trace(0.9)]
        tx = optax.chain(*(links[index] for index in rng.permutation(3)[: rng.integers(1, 4)]), optax.sgd(0.1))
        return loss_of(lambda x, layers: scan(x, layers, lambda x, own: after(layer(before(x, own), own), own))), tx

    ours, plain = calls_of(make, **[{}, {"memory_limit": "1GiB"}][seed % 2])
    assert plain
    assert ours == plain


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(10))
def test_the_compiler_confirms_a_random_programs_report(seed):
    rng = np.random.default_rng(100 + seed)
    loss = loss_of(BODIES[rng.choice([name for name in BODIES if name != "indexed"])])
    tx = WRAPPERS[rng.integers(len(WRAPPERS))](CORES[rng.integers(len(CORES))]())
    try:
        report = report_of(loss, tx, stacked(), in_backward=True)
    except ValueError:
        report = report_of(loss, tx, stacked())
    assert (report.temp_bytes < 0.5 * report.param_bytes) == ("layers/kernel" in report.in_backward), report


def run_as_users_do(*arguments, **variables):
    """Runs Python with the default compiler, which this process has not, and returns what it prints."""
    variables = {name: value for name, value in os.environ.items() if name != "XLA_FLAGS"} | variables
    root = Path(__file__).parents[2]
    done = subprocess.run([sys.executable, *arguments], env=variables, cwd=root, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


# Release 0.2.0 fails four of the quick ones. Seed 10204 has a bfloat16 product that XLA:CPU cannot sum in float32.
@pytest.mark.parametrize(
    ("first", "count"),
    [(2, 10), pytest.param(12, 30, marks=pytest.mark.slow), pytest.param(10204, 1, marks=pytest.mark.slow)],
)
def test_random_programs_with_ops_that_jump_have_the_float64_gradient(first, count):
    assert run_as_users_do("-m", "tests.step.random_programs", str(first), str(count)).count("right") == count


LOWERING = """
import hashlib, optax, optaxext as ox
from tests.step.naive_models import MODELS

loss, params, args = MODELS["scanned"]()
tx = optax.chain(optax.clip_by_global_norm(1.0), optax.adam(0.1))
step = ox.train_step(loss, tx, memory_limit=1)
_, plan, traced = step.described(params, tx.init(params), *args)
print(plan.measures, hashlib.sha256(traced.lower().as_text().encode()).hexdigest())
"""


@pytest.mark.slow
def test_the_lowered_step_is_the_same_in_every_process():
    assert len({run_as_users_do("-c", LOWERING, PYTHONHASHSEED=seed) for seed in "12"}) == 1
