"""Unusual types, contexts and ops give the plain values under tiles, and one that fails costs only its region."""

import functools
import re
import types

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax
from jax.experimental.ode import odeint
from jax.sharding import AxisType

import optaxext as ox
from optaxext._plan import search
from optaxext._plan.measures import Measures
from optaxext._program import axis_rules, costs, miscompiles
from optaxext._rewrite import tile_loops
from optaxext._rewrite.remat import Keep
from optaxext._step import estimates
from tests.helpers import assert_close
from tests.step.random_programs import TOKEN_TYPES
from tests.step.test_transforms import assert_has_loop, run_both
from tests.step.tools import slow_but, weights

SGD = optax.sgd(1.0)


def softmax_loss(z):
    return jax.nn.logsumexp(z, 1).mean()


@pytest.mark.parametrize("mode", slow_but(["fill", "clip"], "fill"))
@pytest.mark.parametrize("dtype", slow_but(TOKEN_TYPES, "uint8", "uint32"))
def test_any_type_of_token_finds_its_row_of_a_tiled_table(dtype, mode):
    def loss(params, tokens):
        return jnp.sum(jnp.take(jnp.tanh(params[0] @ params[1]), tokens, 0, mode=mode, fill_value=1.0) ** 2)

    limits = np.iinfo(dtype)
    tokens = np.array([0, 3, 127, limits.max, limits.max // 2 + 1, limits.min], dtype)
    params = weights([(min(limits.max + 1, 2**16) if mode == "fill" else 258, 2), (2, 64)])
    wide = np.minimum(tokens.astype(np.int64), 2**30).astype(np.int32)  # JAX's own bounds overflow in eight bits

    def plain(params, _):
        return jax.value_and_grad(loss)(params, wide)

    assert run_both(jax.value_and_grad(ox.tile(loss, 2**13)), plain, params, tokens) < 1


@pytest.mark.parametrize("outside", [True, False])
def test_random_bits_follow_the_flag_under_which_they_were_drawn(outside):
    def masked(head, key):
        with jax.threefry_partitionable(not outside):
            keep = jax.random.bernoulli(key, 0.5, (64, 128))
        return jnp.sum(jnp.ones((64, 1)) @ head * keep)

    with jax.threefry_partitionable(outside):
        ratio = run_both(jax.grad(ox.tile(masked, 4096)), jax.grad(masked), jnp.ones((1, 128)), jax.random.key(0))
    assert outside or ratio < 0.5  # only partitionable bits can be drawn by blocks


@jax.custom_vjp
def scaled(x, table):
    return x * table[1]


scaled.defvjp(
    lambda x, table: (x * table[1], table),
    lambda table, grad: (lax.fori_loop(1, 2, lambda at, grad: grad * table[at], grad), None),
)


@pytest.mark.parametrize("rewrite", [functools.partial(ox.tile, max_bytes=64), ox.remat_layers])
def test_a_custom_rule_can_index_a_constant_in_a_loop(rewrite):
    def loss(kernels, x):
        for kernel in kernels:
            x = scaled(jnp.tanh(x @ kernel), jnp.array([1.0, 2.0]))
        return x.sum()

    arguments = weights([(4, 4)] * 3), weights((8, 4))
    run_both(jax.grad(rewrite(loss)), jax.grad(loss), *arguments)
    assert re.search("tile|remat", str(jax.make_jaxpr(jax.grad(rewrite(loss)))(*arguments)))


@pytest.mark.slow
def test_an_ode_solver_under_tiles():
    def loss(params, x):
        y = odeint(lambda y, _, a: jnp.tanh(y @ a), x, jnp.array([0.0, 1.0]), params[0], rtol=1e-5, atol=1e-5)[1]
        return softmax_loss(y @ params[1])

    assert run_both(jax.grad(ox.tile(loss, 4096)), jax.grad(loss), weights([(4, 4), (4, 512)]), weights((64, 4))) < 0.5


WITH_OUT_SHARDING = {
    "dropout": lambda z, _: softmax_loss(
        z * jax.random.bernoulli(jax.random.key(0), 0.9, z.shape, out_sharding=jax.P("data"))
    ),
    "lookup": lambda z, labels: (
        jax.nn.log_softmax(z)
        .at[jnp.arange(len(z), out_sharding=jax.P("data")), labels]
        .get(out_sharding=jax.P("data"))
        .mean()
    ),
}


@pytest.mark.parametrize("name", slow_but(WITH_OUT_SHARDING, "lookup"))
def test_an_op_with_an_out_sharding_is_tiled_too(name):
    def loss(head, x, labels):
        return WITH_OUT_SHARDING[name](x @ head, labels)

    with jax.set_mesh(jax.make_mesh((4,), ("data",), (AxisType.Explicit,))):
        data = jax.device_put((weights((256, 8)), np.arange(256, dtype=np.int32)), jax.P("data"))
        assert run_both(jax.grad(ox.tile(loss, 2**12)), jax.grad(loss), weights((8, 512)), *data) < 0.3


def halved_rows(x):
    return jax.vmap(lambda row: lax.while_loop(lambda row: row.sum() > 1, lambda row: row / 2, row))(x)


ODD_METRICS = {
    "product of booleans": lambda z, x: (z > 1) @ (z[0] > 0),
    "batched while": lambda z, x: halved_rows(jnp.tile(x, (1, 16))).sum(),
}


@pytest.mark.parametrize("name", ODD_METRICS)
def test_an_odd_metric_leaves_the_loss_tiled(name):
    def loss(head, x):
        return softmax_loss(x @ head), ODD_METRICS[name](x @ head, x)

    ours, plain = (jax.grad(each, has_aux=True) for each in (ox.tile(loss, 2**14), loss))
    arguments = weights((4, 1024)), weights((256, 4))
    run_both(ours, plain, *arguments)
    assert jax.jit(ours).lower(*arguments).compile().memory_analysis().temp_size_in_bytes < 256 * 1024 * 4 / 4


def with_a_smaller_part(head, x):
    return softmax_loss(x @ head) + jnp.cos(x @ head[:, :64]).mean()


def break_rule(monkeypatch, name):
    broken = axis_rules.RULES[name]._replace(run=lambda *_: {}["a new parameter"])
    monkeypatch.setitem(axis_rules.RULES, name, broken)


def test_a_rule_that_fails_costs_only_its_own_region(monkeypatch):
    break_rule(monkeypatch, "cos")
    ours, plain = map(jax.value_and_grad, (ox.tile(with_a_smaller_part, 2**14), with_a_smaller_part))
    with pytest.warns(ox.SetupWarning, match='a new parameter.*around one "cos" stay whole'):
        assert run_both(ours, plain, weights((4, 1024)), weights((256, 4))) < 0.3


def sentence_of(loss, monkeypatch):
    def forced(self, limit):
        self._peak(priced := search.Priced(Measures(tile_bytes=2**14), 0.0, 0))
        return priced

    monkeypatch.setattr(search.Search, "plan", forced)
    head = weights((4, 1024))
    step = ox.train_step(loss, SGD, memory_limit="1GiB")
    return ox.describe_step(step, head, SGD.init(head), weights((256, 4))).measures[0]


def test_the_report_names_what_stays_whole(monkeypatch):
    def loss(head, x):
        return softmax_loss(x @ head) + jnp.abs(jnp.fft.fft(x @ head[:, :64])).mean()

    assert re.search(r'needed whole by "fft" at .*test_tile_faults.py:\d+', sentence_of(loss, monkeypatch))


def test_a_refusal_names_the_op_and_the_line_that_keep_an_array_whole():
    def loss(head, x):
        return jnp.abs(jnp.fft.fft2(x @ head)).mean()

    head, line = weights((4, 256)), f"{re.escape(__file__)}:{loss.__code__.co_firstlineno + 1}"
    with pytest.raises(ValueError, match=rf'\(64, 256\): .*needed whole by "fft" at {line}'):
        ox.train_step(loss, SGD, memory_limit="32KiB")(head, SGD.init(head), weights((64, 4)))


def test_the_report_claims_no_tiles_if_every_loop_failed(monkeypatch):
    monkeypatch.setattr(tile_loops, "filled_after", lambda *_: {}["a new type"])
    with pytest.warns(ox.SetupWarning, match="a new type"):
        assert sentence_of(with_a_smaller_part, monkeypatch).startswith("No array above 16.00 KiB could be")


@pytest.mark.parametrize("rows", [33_000, 40_000])
def test_a_tile_of_a_narrow_product_is_not_miscompiled(rows):
    """jaxlib 0.10.2 is right on all of these points at once, but not on one tile of them."""

    def lengths(matrix, points):
        return jax.vmap(lambda point: jnp.sum((matrix @ point) ** 2))(points)

    matrix, points = weights([(3, 3), (4 * rows, 3)])
    expected = np.sum((np.asarray(points, np.float64) @ np.asarray(matrix).T) ** 2, 1)
    tiled = jax.jit(ox.tile(lengths, points.nbytes // 4))
    assert_has_loop(tiled, matrix, points)
    assert_close(tiled(matrix, points), expected, rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize(("jaxlib", "offloads"), [((0, 10, 2), True), ((0, 11, 0), False), ((0, 12, 0), True)])
def test_no_plan_offloads_where_a_gpu_reads_residuals_in_the_wrong_order(jaxlib, offloads, monkeypatch):
    def loss(kernels, x):
        return lax.scan(lambda x, kernel: (jnp.tanh(x @ kernel), None), x, kernels)[0].sum()

    estimated = set()
    monkeypatch.setattr(miscompiles, "JAXLIB", jaxlib)
    monkeypatch.setattr(estimates, "can_offload_residuals", lambda _: miscompiles.can_offload_residuals("gpu"))
    monkeypatch.setattr(estimates.Estimates, "least_bytes", lambda self, own: estimated.add(own.remat) or 1e9)
    kernels = weights((4, 8, 8))
    step = ox.train_step(loss, SGD, memory_limit=1)
    ox.describe_step(step, kernels, SGD.init(kernels), weights((4, 8)))
    assert (Keep.ON_HOST in estimated) == offloads


def lowered_with(**sizes):
    kinds = ("argument", "output", "alias", "temp", "generated_code")
    sizes = dict.fromkeys([*kinds, *(f"host_{kind}" for kind in kinds)], 0) | sizes
    use = types.SimpleNamespace(**{f"{kind}_size_in_bytes": size for kind, size in sizes.items()})
    return lambda: types.SimpleNamespace(compile=lambda: types.SimpleNamespace(memory_analysis=lambda: use))


def test_a_programs_code_counts_towards_its_peak():
    assert costs.lowered_bytes(lowered_with(temp=100, generated_code=11)) == 111


def test_a_program_does_not_fit_beyond_a_gpus_pinned_host_memory(monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    monkeypatch.delenv("XLA_PJRT_GPU_HOST_MEMORY_LIMIT_GB", raising=False)
    large = lowered_with(temp=100, host_temp=60 * 2**30, host_argument=5 * 2**30)
    assert costs.lowered_bytes(large) == np.inf
    monkeypatch.setenv("XLA_PJRT_GPU_HOST_MEMORY_LIMIT_GB", "65")
    assert costs.lowered_bytes(large) == 100
