"""Scans of any length, values that layers share, several calls of one model, and values kept for some layers."""

import cProfile
import dataclasses
import pstats
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax import lax

import optaxext as ox
from optaxext._plan.measures import Measures
from optaxext._program import calls
from optaxext._program.costs import product_flops
from optaxext._program.graph import Graph
from optaxext._program.layers import find_layers
from optaxext._program.whole_arrays import find_whole_arrays
from optaxext._rewrite.batch_slices import Slices
from optaxext._rewrite.frozen_weights import remake_frozen_weights
from optaxext._rewrite.nested_scans import best_group_size, run_in_groups
from optaxext._rewrite.partly_kept import splittable
from optaxext._rewrite.remat import Keep
from optaxext._rewrite.shared_values import unshare_large_values
from optaxext._step import passes
from tests.helpers import assert_close
from tests.step.random_programs import forced_plan
from tests.step.tools import compare, slow_but, weights

MIB = 2**20
SGD = optax.sgd(0.5)
CLIPPED = optax.chain(optax.clip_by_global_norm(0.01), optax.sgd(1.0, momentum=0.5))


def flops(loss, tx, params, *args):
    step = ox.train_step(loss, tx, memory_limit="1GiB")
    return sum(map(product_flops, Graph.of(step.trace(params, tx.init(params), *args).jaxpr).ops))


def splittable_values(loss, tx, params, *args):
    with forced_plan(Measures(Keep.ALL_INPUTS)), mock.patch.object(passes, "keep_for_last_layers") as last_pass:
        last_pass.side_effect = lambda model, _: model
        flops(loss, tx, params, *args)
    return splittable(last_pass.call_args.args[0])


PARTLY_KEPT = {
    "one layer": (1, False, SGD, {}),
    "most layers of a reversed scan": (4, True, SGD, {}),
    "with tiles": (2, False, SGD, {"tile_bytes": 4096}),
    "with a second pass": (3, False, CLIPPED, {"second_pass": True}),
    "with kept gradients": (3, False, CLIPPED, {"second_pass": True, "kept_gradient_bytes": 2048}),
}


@pytest.mark.parametrize("case", slow_but(PARTLY_KEPT, "one layer"))
def test_a_value_that_is_kept_for_some_layers_saves_their_products(case):
    count, reverse, tx, others = PARTLY_KEPT[case]

    def loss(params, x):
        def layer(x, own):
            return x + jax.nn.gelu(x @ own["up"]) @ own["down"] / 4, None

        return jnp.mean(lax.scan(layer, x, params, reverse=reverse)[0] ** 2)

    params, x = weights({"up": (5, 8, 32), "down": (5, 32, 8)}), weights((16, 8))
    ((name, length),) = splittable_values(loss, tx, params, x).items()
    assert length == 5
    measures = Measures(Keep.ALL_INPUTS, **others)
    with forced_plan(measures):
        before = flops(loss, tx, params, x)
    with forced_plan(dataclasses.replace(measures, partly_kept=((name, count),))):
        passes_saved = 2 if tx is CLIPPED else 1
        assert before - flops(loss, tx, params, x) == passes_saved * count * 2 * 16 * 8 * 32
        report, _ = compare(loss, tx, params, [(x,)], memory_limit="1GiB")
    assert set(report.in_backward) == {"up", "down"}


def peak_by_hand(loss, params, *args):
    step = ox.train_step(loss, SGD, in_backward=False, fuse_attention=False, on_nonfinite="propagate")
    return ox.describe_step(step, params, SGD.init(params), *args).peak_bytes


def in_blocks(function, count, *arrays):
    """What an expert writes: `function` on blocks of the first axis, each computed again in the backward pass."""
    blocks = [array.reshape(count, -1, *array.shape[1:]) for array in arrays]
    result = lax.map(jax.checkpoint(lambda own: function(*own)), blocks)
    return result.reshape(-1, *result.shape[2:])


def residual(x, kernel):
    return x + jnp.tanh(x @ kernel) / 10, None


@pytest.mark.parametrize(
    ("length", "reverse"),
    [(7, True), *(pytest.param(*own, marks=pytest.mark.slow) for own in [(11, False), (26, True)])],
)
def test_a_shorter_last_group_gives_the_same_step(length, reverse):
    def loss(params, x):
        def layer(x, own):
            x = residual(x + own[1], own[0] + params["shared"])[0]
            return x, x.mean(0)

        x, means = lax.scan(layer, x, (params["layers"], jnp.arange(length) / length), reverse=reverse)
        return jnp.mean(x**2) + jnp.mean(jnp.arange(length) @ means)

    with forced_plan(Measures(Keep.UNEVEN)):
        params = weights({"layers": (length, 8, 8), "shared": (8, 8)})
        report, _ = compare(loss, SGD, params, [(weights((4, 8)),)], memory_limit="1GiB")
    assert "no divisor near its square root" in report.after_backward["layers"]


@pytest.mark.slow
def test_a_prime_number_of_layers_fits_as_groups_by_hand_do():
    def loss(kernels, x):
        return jnp.mean(lax.scan(residual, x, kernels)[0] ** 2)

    def by_hand(kernels, x):
        group = jax.checkpoint(lambda x, own: lax.scan(jax.checkpoint(residual), x, own))
        return jnp.mean(residual(lax.scan(group, x, kernels[:60].reshape(6, 10, 32, 32))[0], kernels[60])[0] ** 2)

    kernels, x = weights((61, 32, 32)) / 2, weights((2048, 32))
    limit = 1.1 * peak_by_hand(by_hand, kernels, x)
    # A closed-over batch cannot be sliced, which would fit too.
    assert compare(lambda kernels: loss(kernels, x), SGD, kernels, [()], memory_limit=limit)[0].peak_bytes <= limit


@pytest.mark.slow
@pytest.mark.parametrize("projects_first", [False, True])
def test_an_rnn_of_prime_length_keeps_about_the_root_of_its_states(projects_first):
    def loss(params, x):
        def cell(state, x):
            return jnp.tanh(
                state @ params["state"] + (x if projects_first else x @ params["in"]).sum(-1)[:, None]
            ), None

        state = lax.scan(cell, jnp.zeros((64, 64)), x @ params["in"] if projects_first else x)[0]
        return jnp.mean((state @ params["state"]) ** 2)

    params, x = weights({"in": (1, 1), "state": (64, 64)}), weights((1021, 64, 1))
    params["state"] /= 4
    all_states = 1021 * 64 * 64 * 4
    report, _ = compare(loss, SGD, params, [(x,)], memory_limit=all_states // 6)
    assert report.peak_bytes <= all_states // 6


def state_space_layer(own, x, blocks=None):
    def channels(rates, steps, inputs):
        decay, drive = jnp.exp(steps.T[..., None] * rates), (steps * inputs).T[..., None] * (x @ own["in"])[:, None]
        states = lax.scan(lambda state, ab: (ab[0] * state + ab[1],) * 2, jnp.zeros(rates.shape), (decay, drive))[1]
        return jnp.einsum("tds,ts->dt", states, x @ own["out"])

    parts = -jnp.exp(own["rates"]), jax.nn.softplus(x @ own["steps"]).T, x.T
    return x + jnp.tanh(in_blocks(channels, blocks, *parts) if blocks else channels(*parts)).T


@pytest.mark.parametrize("layers", [1, pytest.param(3, marks=pytest.mark.slow)])
def test_a_selective_scan_runs_on_blocks_of_its_channels(layers):
    def loss(params, x, blocks=None):
        if layers == 1:
            return jnp.mean(state_space_layer(jax.tree.map(lambda leaf: leaf[0], params), x, blocks) ** 2)
        layer = jax.checkpoint(state_space_layer, static_argnums=2) if blocks else state_space_layer
        return jnp.mean(lax.scan(lambda x, own: (layer(own, x, blocks), None), x, params)[0] ** 2)

    shapes = {"rates": (layers, 64, 32), "steps": (layers, 64, 64), "in": (layers, 64, 32), "out": (layers, 64, 32)}
    params, x = jax.tree.map(lambda leaf: leaf / 4, weights(shapes)), weights((256, 64))
    with forced_plan(Measures(Keep.ALL_INPUTS if layers > 1 else None, tile_bytes=2**17)):
        report, _ = compare(loss, SGD, params, [(x,)], atol=2e-5, memory_limit="1GiB")
    assert report.peak_bytes < 1.5 * peak_by_hand(lambda *same: loss(*same, 16), params, x)


def relative_bias(table, rows, length, is_one_hot):
    buckets = jnp.clip(jnp.arange(length) - rows[:, None], -8, 7) + 8
    return (jax.nn.one_hot(buckets, 16) @ table if is_one_hot else table[buckets]).transpose(2, 0, 1)[None]


@pytest.mark.parametrize("case", slow_but(["scanned", "unrolled", "scanned, one-hot"], "scanned"))
def test_a_bias_that_layers_share_never_exists_whole(case):
    length, heads = 512, 4

    def loss(params, x):
        shared = relative_bias(params["table"], jnp.arange(length), length, "one-hot" in case)

        def layer(x, own):
            query, key, value = ((x @ own[name]).reshape(length, heads, 4) for name in "qkv")
            return x + jax.nn.dot_product_attention(query, key, value, bias=shared).reshape(x.shape), None

        if case != "unrolled":
            return jnp.mean(lax.scan(layer, x, params["layers"])[0] ** 2)
        for own in params["layers"]:
            x = layer(x, own)[0]
        return jnp.mean(x**2)

    layers = [dict.fromkeys("qkv", (16, 16))] * 3 if case == "unrolled" else dict.fromkeys("qkv", (3, 16, 16))
    params = weights({"table": (16, heads), "layers": layers})
    with forced_plan(Measures(Keep.ALL_INPUTS, tile_bytes=2**16, fuses_attention=False)):
        report, _ = compare(loss, SGD, params, [(weights((length, 16)),)], atol=2e-5, memory_limit="1GiB")
    assert report.peak_bytes < 4 * heads * length**2 / 3
    assert not report.after_backward


def test_scores_and_logits_are_not_taken_for_shared_values():
    def loss(kernels, x):
        for kernel in kernels:
            x = jax.nn.softmax(x @ kernel @ x.T) @ x
        return jax.nn.logsumexp(x @ x.T, 1).mean()

    graph = Graph.of(jax.make_jaxpr(loss)(weights([(4, 4)] * 3), weights((256, 4))))
    assert unshare_large_values(graph, graph.inputs[:3]) is graph


def preference_loss(params, *batches):
    def likelihood(tokens):
        x = lax.scan(residual, params["embed"][tokens[:, :-1]], params["layers"])[0]
        return -optax.softmax_cross_entropy_with_integer_labels(x @ params["embed"].T, tokens[:, 1:]).sum(-1)

    chosen, *rejected = map(likelihood, batches)
    return -jax.nn.log_sigmoid((len(rejected) * chosen - sum(rejected)) / 10).mean()


CALLS = {
    "nested remat": (2, Measures(Keep.SOME_INPUTS)),
    "nested remat and tiles": (2, Measures(Keep.SOME_INPUTS, 1024)),
    "remat": (2, Measures(Keep.ALL_INPUTS)),
    "three calls": (3, Measures(Keep.SOME_INPUTS)),
}


@pytest.mark.parametrize("case", slow_but(CALLS, "nested remat"))
def test_several_calls_of_one_model_step_it_in_one_loop_under_a_limit(case):
    count, measures = CALLS[case]
    batches = [jax.random.randint(jax.random.key(seed), (2, 9), 0, 64) for seed in range(count)]
    with forced_plan(measures):
        params = weights({"embed": (64, 8), "layers": (6, 8, 8)})
        report, _ = compare(preference_loss, SGD, params, [batches], memory_limit="1GiB")
    assert "layers" in report.in_backward


@pytest.mark.slow
@pytest.mark.parametrize("batch", [6, 8])
def test_a_frozen_stack_is_not_taken_for_the_batch(batch):
    def loss(adapters, base, x):
        def layer(x, own):
            return residual(x * own[0]["scales"][1] + x @ own[0]["down"] @ own[0]["up"], own[1])

        return jnp.mean(lax.scan(layer, x, (adapters, base))[0] ** 2)

    adapters = weights({"down": (6, 64, 1), "up": (6, 1, 64), "scales": (6, 2, 64)})
    base, x = weights((6, 64, 64)), weights((batch, 32, 64))
    limit = base.nbytes + 9 * x.nbytes // 2  # under the inputs of its six layers
    report, _ = compare(loss, SGD, adapters, [(base, x)], memory_limit=limit)
    assert report.peak_bytes <= limit
    assert report.measures[0].startswith("Slices")


@pytest.mark.slow
def test_two_towers_with_stacked_norms_run_on_slices_under_remat():
    def tower(own, x):
        def layer(x, own):
            return residual(x * own["norms"][0] + own["norms"][1], own["kernel"])

        return lax.scan(layer, x, own["layers"])[0].mean(1) @ own["head"]

    def loss(params, images, texts):
        logits = tower(params[0], images @ params[0]["first"]) @ tower(params[1], params[1]["first"][texts]).T
        return optax.softmax_cross_entropy_with_integer_labels(logits, jnp.arange(len(texts))).mean()

    params = weights([{"first": (8, 8), "layers": {"norms": (3, 2, 8), "kernel": (3, 8, 8)}, "head": (8, 4)}] * 2)
    args = weights((32, 64, 8)), jax.random.randint(jax.random.key(0), (32, 48), 0, 8)
    with forced_plan(Measures(Keep.ALL_INPUTS, slices=Slices(8, (8, 9)))):
        report, _ = compare(loss, SGD, params, [args], atol=2e-5, memory_limit="1GiB")
    assert report.temp_bytes < 3 * args[0].nbytes  # the inputs of one tower's layers


@settings(max_examples=6, deadline=None, derandomize=True, database=None)
@given(st.integers(2, 23), st.booleans())
def test_groups_of_any_size_equal_the_plain_scan(length, reverse):
    def run(kernels, x):
        return lax.scan(lambda x, kernel: (jnp.tanh(x @ kernel),) * 2, x, kernels, reverse=reverse)

    arguments = weights((length, 4, 4)) * 2, weights((2, 4))
    (scan,) = Graph.of(jax.make_jaxpr(run)(*arguments)).ops
    grouped = run_in_groups(scan, calls.programs(scan)[0].run, best_group_size(length), *arguments[::-1])
    assert_close(grouped, list(run(*arguments)))


def test_the_analyses_take_steps_in_proportion_to_unrolled_layers():
    def loss(layers, base, x):
        for adapter, codes in zip(layers, base, strict=True):
            x = x + jax.nn.softmax(x @ codes.astype(float) + x @ adapter) @ adapter
        return jnp.mean(x**2)

    def calls_made(count):
        layers, base, x = weights([(8, 8)] * count), [jnp.ones((8, 8), jnp.int8)] * count, weights((4, 8))
        forward = Graph.of(jax.make_jaxpr(loss)(layers, base, x))
        model = Graph.of(jax.make_jaxpr(jax.grad(loss))(layers, base, x)).expanded(calls.inlined)
        with cProfile.Profile() as profile:
            find_layers(unshare_large_values(forward, forward.inputs[:count]), set(forward.inputs[:count]))
            remake_frozen_weights(model, set(model.inputs[:count]))
        return pstats.Stats(profile).total_calls

    assert calls_made(48) < 4.6 * calls_made(12)


@pytest.mark.parametrize(("is_tied", "is_scanned"), [(True, True), (False, True), (True, False)])
def test_no_call_of_a_model_keeps_its_logits_whole(is_tied, is_scanned):
    words, width, length = 2048, 64, 128

    def score(params, tokens):
        x = params["table"][tokens]
        if is_scanned:
            x, _ = lax.scan(lambda x, kernel: (x + jnp.tanh(x @ kernel), None), x, params["layers"])
        else:
            for kernel in params["layers"]:
                x += jnp.tanh(x @ kernel)
        logits = x @ params["table" if is_tied else "head"].T
        return optax.softmax_cross_entropy_with_integer_labels(logits, tokens).sum(-1)

    def loss_fn(params, chosen, rejected):
        return jax.nn.softplus((score(params, chosen) - score(params, rejected)) / length).mean()

    params = {"table": weights((words, width)), "head": weights((words, width)), "layers": weights((4, width, width))}
    tokens = np.random.default_rng(0).integers(words, size=(2, 2, length), dtype=np.int32)
    with forced_plan(Measures(Keep.ALL_INPUTS, tile_bytes=2**16)):
        report, _ = compare(loss_fn, optax.sgd(0.1), params, [tuple(tokens)], memory_limit="1GiB")
    assert all(words not in array.shape or length not in array.shape for array in report.largest)


def test_a_stack_in_groups_is_not_blamed_on_its_scan():
    def run(kernels, x):
        return lax.scan(lambda x, group: lax.scan(residual, x, group), x, kernels.reshape(4, 4, 32, 32))[0]

    graph = Graph.of(jax.make_jaxpr(run)(weights((16, 32, 32)), weights((2, 32))))
    assert find_whole_arrays(graph, min_bytes=2**10) == []
