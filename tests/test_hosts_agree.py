"""All hosts trace one program, and a guard decides alike on all the devices that its optimizer joins."""

import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import optaxext as ox

PRINT_PROGRAMS = """
import hashlib, sys, jax, tests
from tests.transformations import TRANSFORMATIONS

layer = {"bias": jax.ShapeDtypeStruct((4,), "float32"), "kernel": jax.ShapeDtypeStruct((6, 4), "bfloat16")}
params = dict.fromkeys(["first", "second", "third", "fourth"], layer)
for name in sys.argv[1:] or TRANSFORMATIONS:
    tx = TRANSFORMATIONS[name]()
    text = jax.jit(lambda own: tx.update(own, tx.init(own), own)).lower(params).as_text()
    print(name, hashlib.sha256(text.encode()).hexdigest())
"""


@pytest.mark.parametrize(
    "names", [("average_weights", "scale_by_depth"), pytest.param((), marks=pytest.mark.slow, id="all")]
)
def test_a_transformation_traces_to_one_program_under_any_hash_seed(names):
    command = [sys.executable, "-c", PRINT_PROGRAMS, *names]
    first, second = (
        subprocess.check_output(command, env=os.environ | {"PYTHONHASHSEED": seed}, text=True).splitlines()
        for seed in ("1", "2")
    )
    assert first
    assert first == second


def on_devices(kind, function):
    if kind != "shard_map":
        return {"pmap": jax.pmap, "vmap": jax.vmap}[kind](function, axis_name="data")
    mesh = jax.make_mesh((4,), ("data",), (AxisType.Auto,), devices=jax.devices()[:4])
    return jax.jit(
        jax.shard_map(
            lambda x: function(x[0])[None], mesh=mesh, in_specs=P("data"), out_specs=P("data"), check_vma=False
        )
    )


def updates_on_devices(kind, tx, grads):
    """`grads` and the result have an axis of devices, and then one of steps."""

    def run(own):
        weight = jnp.ones(())
        return jax.lax.scan(lambda state, grad: tx.update(grad, state, weight)[::-1], tx.init(weight), own)[1]

    return on_devices(kind, run)(jnp.asarray(grads))


AVERAGING = optax.chain(optax.stateless(lambda grads, _: jax.lax.pmean(grads, "data")), optax.sgd(1.0))
each_kind = pytest.mark.parametrize("kind", ["pmap", "shard_map", "vmap"])


@each_kind
@pytest.mark.parametrize("bad", [np.nan, np.inf, 1e6])
def test_skip_spikes_around_a_pmean_skips_on_every_device(kind, bad):
    grads = np.ones((4, 5))
    grads[2, 3] = bad
    found = updates_on_devices(kind, ox.skip_spikes(AVERAGING, window=4), grads)
    np.testing.assert_array_equal(found, [[-1, -1, -1, 0, -1]] * 4)


@each_kind
@pytest.mark.parametrize(("on_nonfinite", "expected"), [("skip", [0, 0, -2, 0]), ("restart", [0, 0, 0, -3.5])])
def test_accumulate_around_a_pmean_drops_a_micro_batch_on_every_device(kind, on_nonfinite, expected):
    grads = np.tile([1.0, 2, 3, 4], (4, 1))
    grads[0, 1] = np.nan
    found = updates_on_devices(kind, ox.accumulate(AVERAGING, 2, on_nonfinite=on_nonfinite), grads)
    np.testing.assert_array_equal(found, [expected] * 4)


def test_independent_models_under_pmap_decide_on_their_own():
    found = updates_on_devices("pmap", ox.skip_spikes(optax.sgd(1.0)), [[np.nan], [1], [2], [3]])
    np.testing.assert_array_equal(found, [[0], [-1], [-2], [-3]])
