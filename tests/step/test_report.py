"""The report is true: a stack is said to step early only if the compiler holds no gradient of its size."""

import functools
import operator
import re
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax

import optaxext as ox
from optaxext._program import calls
from optaxext._program.costs import product_flops
from optaxext._program.graph import Graph
from tests.step.tools import (
    SCANNED,
    adafactor,
    batches,
    compare,
    layer,
    loss_of,
    plain_step,
    report_of,
    scan,
    score,
    stacked,
    weights,
)

TOKENS = batches(1)[0][0]
SGD = optax.sgd(0.1)
KERNEL = "layers/kernel"
remat_scan = functools.partial(scan, function=jax.checkpoint(layer))
remat_loss = loss_of(remat_scan)


def micro_batches(params, tokens):
    return lax.scan(lambda total, own: (total + remat_loss(params, own), None), 0.0, tokens.reshape(2, -1))[0]


def by_index(x, layers):
    count = len(layers["bias"])
    return lax.fori_loop(0, count, lambda at, x: layer(x, jax.tree.map(lambda leaf: leaf[at], layers)), x)


def in_blocks(x, layers):
    return scan(x, jax.tree.map(lambda leaf: leaf.reshape(2, -1, *leaf.shape[1:]), layers), jax.checkpoint(remat_scan))


def preference(params, tokens):
    return jax.nn.softplus(remat_loss(params, tokens) - remat_loss(params, tokens[::-1] // 2))


def pipelined(x, layers):
    def stage(x, own):
        return lax.pmean(remat_scan(lax.pcast(x, "stage", to="varying"), own), "stage")

    mesh = jax.make_mesh((1,), ("stage",), (jax.sharding.AxisType.Auto,))
    return jax.shard_map(stage, mesh=mesh, in_specs=(jax.P(), jax.P("stage")), out_specs=jax.P())(x, layers)


def also_reading(read):
    return lambda params, tokens: remat_loss(params, tokens) + jnp.sum(read(params["layers"]["kernel"]) ** 2)


# With the words of the reason, or None if the stack steps early.
MODELS = {
    "plain": (remat_loss, None),
    "two blocks": (loss_of(in_blocks), None),
    "called twice": (preference, None),
    "micro-batches": (micro_batches, "inside another loop.*memory_limit"),
    "fori_loop": (loss_of(by_index), "taken by index.*lax.scan"),
    "shard_map": (loss_of(pipelined), "inside a shard_map.*around the whole step"),
    "in a row": (loss_of(lambda x, layers: remat_scan(remat_scan(x, layers), layers)), "scanned again"),
    "first layer read": (also_reading(lambda kernel: kernel[0]), "also used outside that loop"),
    "mean read": (also_reading(lambda kernel: kernel.mean(0)), None),
}


@pytest.mark.parametrize("name", MODELS)
def test_a_stack_steps_early_in_truth_or_late_with_a_reason(name):
    loss, words = MODELS[name]
    report = report_of(loss, SGD, stacked())
    if words is None:
        assert KERNEL in report.in_backward
        # Two calls' terms are added up before they are tested for NaNs, which stores one more of the 32 layers.
        assert report.temp_bytes < (0.25 + (name == "called twice") / 32) * report.param_bytes
    else:
        assert KERNEL not in report.in_backward
        with pytest.raises(ValueError, match=words):
            report_of(loss, SGD, stacked(), in_backward=True)


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
def test_a_stack_read_in_any_of_these_ways_steps_as_under_the_plain_step(name):
    compare(MODELS[name][0], adafactor(), weights(stacked(4, 8)), batches(2))


def test_a_large_auxiliary_output_counts():
    def loss(params, tokens):
        return remat_loss(params, tokens), jnp.broadcast_to(params["embed"][0, 0], (2**20,))

    assert report_of(loss, SGD, stacked(2), has_aux=True).peak_bytes > 4 * 2**20


def test_an_array_in_the_closure_counts():
    frozen = jnp.ones((128, 2**13))

    def loss(params, x):
        return jnp.sum(x @ params @ frozen)

    params, step = jnp.ones((8, 128)), ox.train_step(loss, SGD)
    assert ox.describe_step(step, params, SGD.init(params), jnp.ones((2, 8))).peak_bytes > frozen.nbytes


def test_the_largest_arrays_are_named():
    def loss(params, tokens):
        wide = jnp.tanh(params["embed"][tokens] @ params["wide"])
        return jnp.sum(wide @ wide.T) + remat_loss(params, tokens)

    held = report_of(loss, optax.chain(optax.clip_by_global_norm(1.0), SGD), stacked(8) | {"wide": (128, 64)}).largest
    assert [each.bytes for each in held] == sorted((each.bytes for each in held), reverse=True)
    assert (held[0].shape, held[0].bytes, held[0].what) == ((8, 128, 128), 2**19, f"the gradient of {KERNEL}")
    params, x = jnp.ones((4, 4096)), jnp.ones((512, 4))
    step = ox.train_step(lambda params, x: jnp.sum(jnp.sin(x @ params).T @ x), SGD)
    report = ox.describe_step(step, params, SGD.init(params), x)
    assert report.largest[0].shape in ((512, 4096), (4096, 512))
    assert report.largest[0].what.startswith(f"{__file__}:")
    assert "by our estimate" in str(report)


def test_a_global_clip_in_the_default_mode_warns_once():
    tx = optax.chain(optax.clip_by_global_norm(1.0), SGD)
    step, params = ox.train_step(remat_loss, tx), weights()
    with pytest.warns(ox.SetupWarning, match="100% of the weights step after.*in_backward=True.*clip_by_history"):
        params, state, _ = step(params, tx.init(params), TOKENS)
    with warnings.catch_warnings(action="error"):
        step(params, state, TOKENS)
        ox.train_step(remat_loss, tx, in_backward=True)(weights(), tx.init(weights()), TOKENS)


def unrolled(x, layers):
    return functools.reduce(layer, (jax.tree.map(operator.itemgetter(at), layers) for at in range(3)), x)


@pytest.mark.parametrize("trunk", [remat_scan, unrolled])
def test_a_loss_chunked_over_time_is_not_taken_for_layers(trunk):
    def loss(params, tokens):
        x = trunk(params["embed"][tokens] + params["positions"], params["layers"])
        chunk = jax.checkpoint(lambda pair: score(pair[0], params["embed"], pair[1]))
        return lax.map(chunk, (x.reshape(4, 2, -1), tokens.reshape(4, 2))).mean()

    def flops(step):
        return sum(map(product_flops, Graph.of(step.trace(params, SGD.init(params), TOKENS).jaxpr).ops))

    params = weights(stacked(3, 8) | {"positions": (8, 8)})
    early = set(compare(loss, SGD, params, batches(1))[0].in_backward)
    assert early == {"embed", "positions"} | (SCANNED if trunk is remat_scan else set())
    assert flops(ox.train_step(loss, SGD)) <= flops(plain_step(loss, SGD))


@pytest.mark.parametrize("is_scanned", [False, True])
def test_the_program_grows_linearly(is_scanned):
    def size(count):
        def loss(params, x):
            for at in range(count):
                x = scan(x, params[at]) if is_scanned else jnp.tanh(x @ params)
            return jnp.sum(x)

        params = weights([stacked(2, 8)["layers"]] * count if is_scanned else (8, 8))
        graph = Graph.of(ox.train_step(loss, SGD).trace(params, SGD.init(params), np.ones((2, 8), "f")).jaxpr)
        return sum(len(each.inputs) for op in graph.ops for each in calls.nested_ops(op))

    assert size(24) < 4.5 * size(6)


def test_the_noise_that_rounds_int8_momentum_is_not_stored_before_the_loop():
    params, tx = weights(stacked(3, 32)), adafactor(momentum=0.9, dtype_momentum="int8")
    graph = Graph.of(ox.train_step(remat_loss, tx).trace(params, tx.init(params), TOKENS).jaxpr).expanded(calls.inlined)
    operands = {value.shape for op in graph.ops if op.name == "scan" for value in op.inputs}
    assert (3, 32, 32) in operands
    assert (1, 32, 32) not in operands


def test_the_plain_step_of_a_tiled_loss_lists_no_array_that_never_exists():
    def loss(head, x):
        return jax.nn.logsumexp(x @ head, -1).mean()

    head, step = jnp.ones((16, 4096)), ox.train_step(ox.tile(loss, "256KiB"), SGD, in_backward=False)
    report = ox.describe_step(step, head, SGD.init(head), jnp.ones((512, 16)))
    assert report.largest[0].bytes <= report.temp_bytes < 512 * 4096 * 4


def lora_loss(adapters, base, x):
    def block(x, own):
        down, up, kernel, scale = own
        return jnp.tanh(x @ (kernel.astype(x.dtype) * scale) + x @ down @ up), None

    return lax.scan(block, x, (adapters["down"], adapters["up"], base["kernel"], base["scale"]))[0].mean()


def merged_loss(adapters, base, x):
    kernels = base["kernel"].astype(x.dtype) * base["scale"][:, None] + adapters["down"] @ adapters["up"]
    return lax.scan(lambda x, kernel: (jnp.tanh(x @ kernel), None), x, kernels)[0].mean()


ADAPTERS = {"down": jnp.ones((3, 64, 2)), "up": jnp.ones((3, 2, 64))}
ADAPTER_BYTES = 2 * 3 * 64 * 2 * 4


@pytest.mark.parametrize("loss", [lora_loss, merged_loss])
@pytest.mark.parametrize(("dtype", "bits"), [("float32", 32), ("int8", 8), ("int4", 4)])
@pytest.mark.parametrize("rows", [3, 512])  # as many as there are layers, and more bytes than the base has
def test_a_base_among_the_arguments_has_its_own_row(loss, dtype, bits, rows):
    base, tx = {"kernel": jnp.ones((3, 64, 64), dtype), "scale": jnp.ones((3, 64))}, optax.sgd(0.1, momentum=0.9)
    report = ox.describe_step(ox.train_step(loss, tx), ADAPTERS, tx.init(ADAPTERS), base, jnp.ones((rows, 64)))
    assert report.frozen_bytes == 3 * 64 * 64 * bits // 8 + 3 * 64 * 4
    assert list(report.rows.values())[:4] == [ADAPTER_BYTES, report.frozen_bytes, ADAPTER_BYTES, rows * 64 * 4]
    assert 0 <= report.rows["Results and code"] < 256
    *parts, peak = (int(size.replace(",", "")) for size in re.findall(r"([\d,]+) bytes", str(report)))
    assert sum(parts) == peak == report.peak_bytes


@pytest.mark.parametrize("place", ["params", "closure", "keyword"])
def test_a_base_elsewhere_has_that_row_too(place):
    base, x = {"kernel": jnp.ones((3, 64, 64)), "scale": jnp.ones((3, 64))}, jnp.ones((8, 64))
    tx, params, keywords = SGD, ADAPTERS, {}
    if place == "params":
        tx, params = optax.partition({"a": SGD, "b": optax.set_to_zero()}, ("a", "b")), (ADAPTERS, base)
        step = ox.train_step(lambda params, x: lora_loss(*params, x), tx)
    else:
        step = ox.train_step(lambda params, x, base=base: lora_loss(params, base, x), tx)
        keywords = {"base": base} if place == "keyword" else {}
    rows = ox.describe_step(step, params, tx.init(params), x, **keywords).rows
    assert (rows["Parameters"], rows["Frozen weights"], rows["Batch"]) == (ADAPTER_BYTES, 4 * 3 * 65 * 64, x.nbytes)


def test_a_model_that_is_all_trained_has_no_frozen_row():
    assert "Frozen" not in str(report_of(remat_loss, SGD, stacked(2, 8)))


@pytest.mark.parametrize("loss", [remat_loss, micro_batches])
def test_a_limit_that_was_given_is_not_advised(loss):
    tx = optax.chain(optax.clip_by_global_norm(1.0), SGD)
    assert "memory_limit" in str(report_of(loss, tx, stacked(2, 8)))
    limited = report_of(loss, tx, stacked(2, 8), memory_limit="1GiB")
    assert limited.after_backward
    assert "memory_limit" not in str(limited)


def test_an_int4_base_counts_half_a_byte_against_the_limit():
    base = {"kernel": jax.ShapeDtypeStruct((3, 64, 64), jnp.int4), "scale": jnp.ones((3, 64))}
    with pytest.raises(ox.MemoryLimitError, match=r"a frozen model, take 7\.00 KiB"):  # 6 of kernels, and 1 of floats
        ox.train_step(lora_loss, SGD, memory_limit=1).lower(ADAPTERS, SGD.init(ADAPTERS), base, jnp.ones((1, 64)))
