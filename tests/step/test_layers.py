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
