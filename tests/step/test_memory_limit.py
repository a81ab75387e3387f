"""Under `memory_limit` an unmodified model gives the plain step's results, and the compiler keeps the limit."""

import functools
import re
import warnings

import jax
import jax.numpy as jnp
import optax
import pytest
from jax.experimental import io_callback
from jax.sharding import AxisType, NamedSharding

import optaxext as ox
from optaxext._program import calls
from optaxext._program.graph import Graph
from optaxext._rewrite import tiles
from tests.helpers import assert_close
from tests.step.naive_models import MODELS, decoder, tokens_of
from tests.step.tools import compare, plain_step, slow_but, weights

SGD = optax.sgd(1.0)
CLIPPED = optax.chain(optax.clip_by_global_norm(0.01), SGD)


def compiler_peak(step, *arguments):
    use = step.lower(*arguments).compile().memory_analysis()
    return use.argument_size_in_bytes + use.temp_size_in_bytes + use.output_size_in_bytes - use.alias_size_in_bytes


def share_of_temporaries(share, loss, tx, params, *args):
    """A limit that leaves room for that share of the plain step's temporaries."""
    use = plain_step(loss, tx).lower(params, tx.init(params), *args).compile().memory_analysis()
    return int(use.argument_size_in_bytes + share * use.temp_size_in_bytes)


@pytest.mark.parametrize("name", slow_but(MODELS, "scanned"))
def test_a_model_fits_in_a_third_of_its_temporaries(name):
    loss, params, args = MODELS[name]()
    limit = share_of_temporaries(1 / 3, loss, SGD, params, *args)
    report, _ = compare(loss, SGD, params, [args], atol=2e-5, memory_limit=limit)
    assert report.peak_bytes <= limit
    assert "arithmetic" in report.measures[-1]


def test_a_limit_that_is_met_changes_nothing():
    loss, params, args = decoder()
    steps = [ox.train_step(loss, SGD, memory_limit=limit) for limit in (None, "1GiB", "device")]
    assert len({step.lower(params, SGD.init(params), *args).as_text() for step in steps}) == 1
    assert ox.describe_step(steps[1], params, SGD.init(params), *args).measures == ()


@pytest.mark.slow
def test_a_refusal_comes_before_any_donation_and_names_a_limit_that_works():
    loss, params, args = decoder()
    arguments = sum(leaf.nbytes for leaf in jax.tree.leaves((params, args)))
    step, state = ox.train_step(loss, SGD, memory_limit=arguments + 1000), SGD.init(params)
    with pytest.raises(
        ValueError, match=r"(?s)memory_limit is.*least peak.*largest temporaries.*smaller batch"
    ) as error:
        step(params, state, *args)
    assert not any(leaf.is_deleted() for leaf in jax.tree.leaves(params))
    least = int(re.search(r"\(([\d,]+) bytes", str(error.value))[1].replace(",", ""))
    assert ox.describe_step(step, params, state, *args).peak_bytes == least
    assert compiler_peak(ox.train_step(loss, SGD, memory_limit=least), params, state, *args) <= least
    with pytest.raises(ox.MemoryLimitError) as error:
        ox.train_step(loss, SGD, memory_limit=least - 1)(params, state, *args)
    assert error.value.least_bytes == least


def deep_loss(params, x):
    return jnp.mean(jax.lax.scan(lambda x, kernel: (x + jnp.tanh(x @ kernel), None), x, params)[0] ** 2)


def centred_loss(params, x):
    """Its examples meet in every layer, so the batch cannot be sliced."""
    return jnp.mean(jax.lax.scan(lambda x, kernel: (x - x.mean(0) + jnp.tanh(x @ kernel), None), x, params)[0] ** 2)


@pytest.mark.parametrize(
    ("loss", "rows", "limit", "tx", "words"),
    [
        (deep_loss, 24, 1.5, CLIPPED, ["Remat", "second backward pass"]),
        (centred_loss, 512, 8, SGD, ["Remat"]),
        (centred_loss, 512, 4.5, SGD, ["Nested remat"]),
    ],
)
def test_each_limit_is_met_and_the_report_names_its_measures(loss, rows, limit, tx, words):
    params, x = 0.1 * weights((36, 96, 96)), weights((rows, 96))
    report, _ = compare(loss, tx, params, [(x,)], memory_limit=limit * params.nbytes)
    assert report.peak_bytes <= limit * params.nbytes
    assert len(report.measures) == len(words) + 1
    assert all(word in sentence for word, sentence in zip(words, report.measures, strict=False))


@pytest.mark.slow
def test_small_unrolled_layers_take_a_large_batch_in_one_loop():
    def loss(kernels, x):
        return jnp.mean(functools.reduce(lambda x, kernel: jnp.tanh(x @ kernel), kernels, x) ** 2)

    params, x = weights([(16, 16)] * 8), weights((8192, 16))
    report, _ = compare(loss, SGD, params, [(x,)], memory_limit=2 * x.nbytes)
    assert report.peak_bytes <= 2 * x.nbytes
    traced = ox.train_step(loss, SGD, memory_limit=2 * x.nbytes).trace(params, SGD.init(params), x)
    ops = [each for op in Graph.of(traced.jaxpr).ops for each in calls.nested_ops(op)]
    assert len([op for op in ops if op.name == "scan" and calls.has_product(op)]) == 1
    refused = ox.describe_step(ox.train_step(loss, SGD, memory_limit=1), params, SGD.init(params), x)
    assert refused.peak_bytes < 3 * x.nbytes


@pytest.mark.slow
def test_an_io_callback_stops_a_tile_with_a_warning_but_not_a_plan():
    loss, params, args = decoder()

    def logged(params, tokens):
        io_callback(lambda _: None, None, tokens)
        return loss(params, tokens)

    limit = share_of_temporaries(1 / 3, loss, SGD, params, *args)
    warnings.filterwarnings("error", ".*is not tiled")
    assert compare(logged, SGD, params, [args], atol=2e-5, memory_limit=limit)[0].peak_bytes <= limit
    with pytest.warns(ox.SetupWarning, match="io_callback.* is not tiled"):
        jax.eval_shape(ox.tile(logged), params, *args)


def test_if_tiles_fail_the_other_measures_are_tried(monkeypatch):
    monkeypatch.setattr(tiles, "loop_large_values", lambda *_: {}["a new primitive"])
    params, x = 0.1 * weights((36, 96, 96)), weights((512, 96))
    with pytest.warns(ox.SetupWarning, match="could not be tiled .*a new primitive"):
        report, _ = compare(deep_loss, SGD, params, [(x,)], memory_limit=4.5 * params.nbytes)
    assert report.peak_bytes <= 4.5 * params.nbytes


def test_without_early_updates_there_is_no_second_pass():
    params, x = weights((36, 96, 96)), weights((2, 96))
    step = ox.train_step(deep_loss, CLIPPED, memory_limit=1.5 * params.nbytes, in_backward=False)
    with pytest.raises(ValueError, match="in_backward=False"):
        step(params, CLIPPED.init(params), x)


@pytest.mark.slow
def test_each_shape_gets_a_plan_of_its_own_and_largest_batch_finds_more():
    params = 0.1 * weights((36, 96, 96))
    state, limit = SGD.init(params), 6 * params.nbytes

    def arguments(size):
        return params, state, jax.ShapeDtypeStruct((size, 96), jnp.float32)

    limited = ox.train_step(deep_loss, SGD, memory_limit=limit)
    size, without = (
        ox.largest_batch(step, arguments, limit, multiple_of=64) for step in (limited, ox.train_step(deep_loss, SGD))
    )
    assert size >= 3 * without
    assert compiler_peak(limited, *arguments(size)) <= limit
    with pytest.raises(ValueError, match="least peak"):
        limited.lower(*arguments(size + 64))


@pytest.mark.slow
def test_a_limited_step_inside_jit_and_scan():
    loss, params, (tokens,) = decoder()
    step = ox.train_step(loss, SGD, memory_limit=share_of_temporaries(1 / 3, loss, SGD, params, tokens))

    def twice(step):
        def trip(carry, _):
            *carry, value = step(*carry, tokens)
            return tuple(carry), value

        return jax.jit(lambda params: jax.lax.scan(trip, (params, SGD.init(params)), length=2))

    assert_close(twice(step)(params), twice(plain_step(loss, SGD))(params), rtol=1e-3, atol=2e-5)
    assert compiler_peak(twice(step), params) < compiler_peak(twice(plain_step(loss, SGD)), params) / 2


@pytest.mark.slow
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_on_a_mesh_the_limit_is_for_each_device_and_no_activation_is_gathered(kind):
    loss, params, (tokens,) = decoder(tokens=tokens_of(8))
    expected = plain_step(loss, SGD)(params, SGD.init(params), tokens)
    mesh = jax.make_mesh((4,), ("data",), (kind,))
    if kind == AxisType.Explicit:
        loss = decoder(lookup=lambda table, tokens: table.at[tokens].get(out_sharding=jax.P("data")))[0]
    params, tokens = jax.device_put(
        (params, tokens), (NamedSharding(mesh, jax.P()), NamedSharding(mesh, jax.P("data")))
    )
    with jax.set_mesh(mesh):
        limit, state = share_of_temporaries(1 / 3, loss, SGD, params, tokens), SGD.init(params)
        step = ox.train_step(loss, SGD, memory_limit=limit)
        assert compiler_peak(step, params, state, tokens) <= limit
        assert not re.findall(
            "all-gather|all-to-all|collective-permute", step.lower(params, state, tokens).compile().as_text()
        )
        assert_close(step(params, state, tokens), expected, rtol=2e-4, atol=2e-5)


@pytest.mark.parametrize("limit", [0, -1, True, "lots", "24 parsecs", "", float("nan"), float("inf"), [2**30]])
def test_a_bad_limit_is_named(limit):
    with pytest.raises(ValueError, match=r'memory_limit must be a size.*"24GiB"'):
        ox.train_step(deep_loss, SGD, memory_limit=limit)


@pytest.mark.parametrize(
    ("limit", "size"), [("24GiB", 24 * 2**30), ("1.5 GB", 15 * 10**8), ("512mib", 2**29), (8e9, 8 * 10**9)]
)
def test_sizes_are_read_as_people_write_them(limit, size):
    assert ox.train_step(deep_loss, SGD, memory_limit=limit).options.memory_limit == size
