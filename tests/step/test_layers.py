"""Scans of any length, values that layers share, several calls of one model, and values kept for some layers."""

import dataclasses
from unittest import mock

import jax
import jax.numpy as jnp
import optax
import pytest
from jax import lax

import optaxext as ox
from optaxext._plan.measures import Measures
from optaxext._program.costs import product_flops
from optaxext._program.graph import Graph
from optaxext._rewrite.partly_kept import splittable
from optaxext._rewrite.remat import Keep
from optaxext._step import passes
from tests.step.random_programs import forced_plan
from tests.step.tools import compare, slow_but, weights

MIB = 2**20
SGD = optax.sgd(0.5)
CLIPPED = optax.chain(optax.clip_by_global_norm(0.01), optax.sgd(1.0, momentum=0.5))


def flops(loss, tx, params, *args):
    step = ox.train_step(loss, tx, memory_limit="1GiB")
    return sum(map(product_flops, Graph.of(step.trace(params, tx.init(params), *args).jaxpr).ops))


def splittable_values(loss, tx, params, *args):
    with forced_plan(Measures(Keep.ALL)), mock.patch.object(passes, "keep_for_last_layers") as last_pass:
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
    measures = Measures(Keep.ALL, **others)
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
        compare(loss, SGD, params, [(weights((4, 8)),)], memory_limit="1GiB")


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
    with forced_plan(Measures(Keep.ALL if layers > 1 else None, tile_bytes=2**17)):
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
    with forced_plan(Measures(Keep.ALL, tile_bytes=2**16, fuses_attention=False)):
        report, _ = compare(loss, SGD, params, [(weights((length, 16)),)], atol=2e-5, memory_limit="1GiB")
    assert report.peak_bytes < 4 * heads * length**2 / 3
    assert not report.after_backward


def preference_loss(params, *batches):
    def likelihood(tokens):
        x = lax.scan(residual, params["embed"][tokens[:, :-1]], params["layers"])[0]
        return -optax.softmax_cross_entropy_with_integer_labels(x @ params["embed"].T, tokens[:, 1:]).sum(-1)

    chosen, *rejected = map(likelihood, batches)
    return -jax.nn.log_sigmoid((len(rejected) * chosen - sum(rejected)) / 10).mean()


CALLS = {
    "nested remat": (2, Measures(Keep.SOME)),
    "nested remat and tiles": (2, Measures(Keep.SOME, 1024)),
    "remat": (2, Measures(Keep.ALL)),
    "three calls": (3, Measures(Keep.SOME)),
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
