"""The last passes for a GPU change no result. Here they run on a CPU, on small arrays."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optaxext as ox
from optaxext._plan.measures import Measures
from optaxext._program import calls
from optaxext._program.graph import Graph
from optaxext._rewrite.remat import Keep
from optaxext._step import pipeline, shared_reads
from tests.helpers import assert_close
from tests.step.random_programs import forced_plan
from tests.step.tools import AXES, WIDTH, adafactor, batches, compare, loss_of, scan, scanned_loss, slow_but, weights

OPTIMIZERS = {
    "adafactor": adafactor(),
    "behind a clip": optax.chain(optax.clip_by_global_norm(0.1), adafactor()),
    "clip_globally": ox.clip_globally(adafactor(), 0.1),
    "came": ox.came(1e-2, axes=AXES),
    "lamb": optax.lamb(1e-2),
}


@pytest.fixture
def as_on_a_gpu(monkeypatch):
    monkeypatch.setattr(shared_reads, "LEAST_SHARED", WIDTH * WIDTH)
    monkeypatch.setitem(pipeline.LAST_PASSES, "cpu", pipeline.LAST_PASSES["gpu"])


def ops_in_backward_loop(step, *arguments):
    ops = [each for op in Graph.of(step.trace(*arguments).jaxpr).ops for each in calls.nested_ops(op)]
    loop = next(op for op in ops if op.name == "scan" and op.params["reverse"])
    return list(calls.nested_ops(loop))


@pytest.mark.usefixtures("as_on_a_gpu")
@pytest.mark.parametrize("name", slow_but(OPTIMIZERS, "adafactor", "behind a clip"))
def test_joint_sums_give_the_plain_step(name):
    compare(scanned_loss, OPTIMIZERS[name], data=batches(2))


@pytest.mark.slow
@pytest.mark.usefixtures("as_on_a_gpu")
@pytest.mark.parametrize("name", ["behind a clip", "clip_globally"])
def test_joint_sums_give_the_plain_step_in_a_second_pass(name):
    report, _ = compare(scanned_loss, OPTIMIZERS[name], data=batches(2), in_backward=True)
    assert report.backward_passes == 2


@pytest.mark.usefixtures("as_on_a_gpu")
def test_adafactor_and_the_guard_sum_a_layers_gradient_in_two_reads():
    tx, params = ox.adafactor(1e-2, axes=AXES, multiply_by_parameter_scale=False), weights()
    ops = ops_in_backward_loop(ox.train_step(scanned_loss, tx), params, tx.init(params), *batches()[0])
    reads = [op for op in ops if op.name.startswith("reduce") and op.inputs[0].shape == (1, WIDTH, WIDTH)]
    assert [len(op.outputs) for op in reads] == [2, 2]


@pytest.mark.parametrize("name", slow_but(OPTIMIZERS, "adafactor"))
def test_a_bad_or_huge_gradient_does_what_it_does_without_joint_sums(name, request):
    def loss(params, tokens, spike):
        return scanned_loss(params, tokens) + 0 * _with_gradient(params["layers"]["kernel"][1, 2, 3], spike)

    def results():
        tx = OPTIMIZERS[name]
        step, params = ox.train_step(loss, tx, donate=False), weights()
        jitted = step._ready(step.call_on(params, tx.init(params), (*batches()[0], np.float32(0)), {}))
        return [jitted(params, tx.init(params), *batches()[0], np.float32(own)) for own in (np.inf, np.nan, 1e30, 0)]

    expected = results()
    request.getfixturevalue("as_on_a_gpu")
    actual = results()
    assert [bool(flags.any()) for _, flags in actual] == [True, True, False, False]
    assert_close(actual, expected, rtol=1e-5, atol=1e-6)


@jax.custom_vjp
def _with_gradient(x, gradient):
    return x


_with_gradient.defvjp(lambda x, gradient: (x, gradient), lambda gradient, _: (gradient, jnp.zeros_like(gradient)))


@pytest.mark.skipif(jax.config.jax_remat3, reason="a checkpoint then leaves a barrier that could be the user's own")
@pytest.mark.usefixtures("as_on_a_gpu")
def test_a_backward_loop_reads_what_was_kept_without_a_barrier():
    loss, tx, params = loss_of(scan), optax.sgd(0.1), weights()
    with forced_plan(Measures(Keep.ALL_INPUTS)):
        compare(loss, tx, memory_limit="1GiB")
        step = ox.train_step(loss, tx, memory_limit="1GiB")
        ops = ops_in_backward_loop(step, params, tx.init(params), *batches()[0])
    assert any(op.name == "tanh" for op in ops)  # the layer is computed again
    assert not any(op.name == "optimization_barrier" or calls.remat_of(op) for op in ops)
