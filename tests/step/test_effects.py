"""Callbacks, checks and branches happen as often as in the plain step, and only then."""

import collections

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax
from jax.experimental import io_callback

import optaxext as ox
from optaxext._program import calls
from optaxext._program.graph import Graph
from optaxext._step import pipeline
from tests.helpers import assert_close, assert_equal
from tests.step.tools import (
    ALL,
    LAYERS,
    assert_all_in_backward,
    batches,
    compare,
    layer,
    loss_of,
    plain_step,
    scan,
    scanned_loss,
    weights,
)

TOKENS = batches(1)[0][0]
SGD = optax.sgd(0.1)
CLIPPED = optax.chain(optax.clip_by_global_norm(0.01), SGD)


def calls_of(make, **options):
    """What the callbacks of one step see, under ours and under the plain one. `make(note)` gives a loss and a `tx`."""
    seen = []
    loss, tx = make(lambda value: seen.append(round(float(np.sum(value)), 3)))
    counts = []
    for step in (ox.train_step(loss, tx, **options), plain_step(loss, tx)):
        jax.block_until_ready(step(weights(), tx.init(weights()), TOKENS))
        jax.effects_barrier()
        counts.append(collections.Counter(seen))
        seen.clear()
    return counts


def sometimes(costly, period=100):
    """A transformation that takes `costly(grads)` once in a `period`, and not at the first step."""

    def update(grads, count, params=None):
        return lax.cond(count % period == 1, costly, lambda same: same, grads), count + 1

    return optax.GradientTransformation(lambda _: jnp.int32(0), update)


def whitened(grads):
    def whiten(grad):
        return jnp.linalg.eigh(grad @ grad.mT + jnp.eye(grad.shape[-2])[None])[0][..., None] * grad

    return grads | {"layers": grads["layers"] | {"kernel": whiten(grads["layers"]["kernel"])}}


def primitives(graph):
    return {each.name for op in graph.ops for each in calls.nested_ops(op)}


def unconditional(graph):
    """The primitives that run whichever way the branches go."""
    for op in graph.ops:
        yield op.name
        is_branch = op.name == "cond" and not op.params.get("branches_platforms")
        for program in () if is_branch else calls.programs(op):
            yield from unconditional(program)


@pytest.mark.parametrize(
    "tx",
    [
        sometimes(whitened, 2),
        sometimes(lambda grads: lax.cond(grads["embed"].size > 1, whitened, lambda same: same, grads), 2),
        optax.conditionally_transform(optax.stateless(lambda grads, _: whitened(grads)), lambda step, **_: step == 1),
        sometimes(lambda grads: jax.tree.map(lax.sort, grads), 2),
    ],
    ids=["cond", "nested cond", "conditionally_transform", "sort"],
)
def test_costly_work_stays_in_its_branch(tx):
    tx = optax.chain(tx, SGD)
    assert_all_in_backward(compare(scanned_loss, tx)[0])
    traced = ox.train_step(scanned_loss, tx).trace(weights(), tx.init(weights()), TOKENS)
    assert {"eigh", "sort"} & primitives(Graph.of(traced.jaxpr))
    assert {"eigh", "sort"}.isdisjoint(unconditional(Graph.of(traced.jaxpr)))


def test_a_loop_in_a_branch_that_is_not_taken_never_starts():
    def counted(grads):
        def once_more(carry):
            return carry[0] + 1, jax.tree.map(lambda grad: 2 * grad, carry[1])

        return lax.while_loop(lambda carry: carry[0] < 3, once_more, (0, grads))[1]

    tx = optax.chain(sometimes(counted, 2), SGD)
    compare(scanned_loss, tx)
    traced = ox.train_step(scanned_loss, tx).trace(weights(), tx.init(weights()), TOKENS)
    assert "while" in primitives(Graph.of(traced.jaxpr))
    assert "while" not in set(unconditional(Graph.of(traced.jaxpr)))


def test_a_check_on_healthy_values_is_silent():
    tx = optax.stateless_with_tree_map(lambda grad, param: eqx.error_if(-grad, jnp.isnan(param).any(), "NaN"))
    compare(scanned_loss, tx, data=batches(1))


@pytest.mark.parametrize("kind", ["pure", "debug", "io"])
def test_a_callback_in_a_branch_that_is_not_taken_never_runs(kind):
    def make(note):
        def noted(grad):
            if kind == "debug":
                return jax.debug.callback(note, grad), grad
            return None, (jax.pure_callback if kind == "pure" else io_callback)(lambda x: note(x) or x, grad, grad)

        return scanned_loss, sometimes(lambda grads: jax.tree.map(lambda grad: noted(grad)[1], grads))

    assert calls_of(make) == [{}, {}]


def test_a_loop_that_only_logs_is_kept():
    def make(note):
        def loss(params, tokens):
            lax.map(lambda kernel: jax.debug.callback(note, jnp.linalg.norm(kernel)), params["layers"]["kernel"])
            return scanned_loss(params, tokens)

        return loss, SGD

    ours, plain = calls_of(make)
    assert ours == plain
    assert ours.total() == LAYERS


def test_a_log_of_the_gradient_is_called_once_with_the_whole_of_it():
    def make(note):
        logged = jax.jit(lambda grad, _: (jax.debug.callback(note, grad), -grad)[1])
        return scanned_loss, optax.stateless_with_tree_map(logged)

    ours, plain = calls_of(make)
    assert ours == plain
    assert ours.total() == len(ALL)


def test_a_log_of_what_an_update_finds_beside_the_layers_is_called_once():
    def make(note):
        def halved(grad, _):
            rounds, grad = lax.scan(lambda pair, _: ((pair[0] + 1, pair[1] / 2), None), (0, grad), length=2)[0]
            jax.debug.callback(note, rounds)
            return -grad

        return scanned_loss, optax.stateless_with_tree_map(halved)

    ours, plain = calls_of(make)
    assert ours == plain == {2: len(ALL)}


def logging_backward(log):
    @jax.custom_vjp
    def same(x):
        return x

    same.defvjp(lambda x: (x, None), lambda _, slope: (log(slope), slope)[1:])
    return loss_of(lambda x, layers: scan(x, layers, lambda x, own: same(layer(x, own))))


def test_a_backward_rule_logs_once_under_two_passes():
    ours, plain = calls_of(
        lambda note: (logging_backward(lambda x: jax.debug.callback(note, x)), CLIPPED), in_backward=True
    )
    assert ours == plain
    assert ours.total() == LAYERS


def test_a_backward_pass_with_an_io_callback_is_not_repeated():
    loss = logging_backward(lambda x: io_callback(lambda _: None, None, x))
    with pytest.raises(ValueError, match=r"would repeat an io_callback\. Use jax\.debug\.callback"):
        compare(loss, CLIPPED, data=batches(1), in_backward=True)


def test_an_unordered_io_callback_lets_the_leaves_step_early():
    def make(note):
        def loss(params, tokens):
            io_callback(note, None, tokens)
            return scanned_loss(params, tokens)

        return loss, SGD

    ours, plain = calls_of(make)
    assert ours == plain == {float(TOKENS.sum()): 1}
    assert_all_in_backward(compare(*make(lambda _: None), data=batches(1))[0])


def test_a_mutable_array_gets_a_true_reason():
    def loss(params, tokens):
        scale = jax.new_ref(jnp.ones(()))
        scale[...] += 1
        return scale[...] * scanned_loss(params, tokens)

    report, _ = compare(loss, SGD, data=batches(1))
    # Whether the array is left in the differentiated program depends on the version of JAX.
    ops = Graph.of(jax.make_jaxpr(jax.value_and_grad(loss))(weights(), TOKENS))
    if ops.effects:
        assert set(report.after_backward) == ALL
        assert "jax.new_ref" in report.after_backward["layers/kernel"]
    else:
        assert_all_in_backward(report)


@pytest.mark.parametrize("name", ["held_until", "ordered_after", "_plus_nothing", "optaxext_mark", "fence"])
def test_no_function_is_known_by_its_name(name):
    def nothing(grad, param):
        return 0 * grad

    nothing.__name__ = nothing.__qualname__ = name
    tx = optax.stateless_with_tree_map(jax.jit(nothing))
    assert_equal(ox.train_step(scanned_loss, tx)(weights(), (), TOKENS)[0], weights())


def test_a_rewrite_that_fails_warns_and_gives_the_plain_step(monkeypatch):
    monkeypatch.setattr(pipeline, "sink_updates", lambda *_: {}["a new primitive"])
    with pytest.warns(ox.SetupWarning, match="could not rewrite this step .*a new primitive.*in_backward=False"):
        results = ox.train_step(scanned_loss, SGD)(weights(), SGD.init(weights()), TOKENS)
    assert_close(results, plain_step(scanned_loss, SGD)(weights(), SGD.init(weights()), TOKENS))
    with pytest.raises(ValueError, match="could not be reordered"):
        ox.train_step(scanned_loss, SGD, in_backward=True)(weights(), SGD.init(weights()), TOKENS)


def test_no_tracer_leaks():
    with jax.checking_leaks():
        assert_all_in_backward(compare(loss_of(scan), CLIPPED, data=batches(1), in_backward=True)[0], passes=2)
