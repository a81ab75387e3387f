"""Each measure gives the plain step's results, and spare memory is spent on less work."""

import functools
import re

import jax
import jax.numpy as jnp
import optax
import pytest
from jax import lax

import optaxext as ox
from optaxext._plan import prices
from optaxext._plan.measures import Measures
from optaxext._program import calls
from optaxext._program.costs import product_flops
from optaxext._program.graph import Graph
from optaxext._rewrite.batch_slices import CannotSlice, Slices, slice_batch
from optaxext._rewrite.remat import Keep
from optaxext._step import planner
from tests.step.naive_models import MODELS, cross_entropy, decoder, decoder_params, tokens_of
from tests.step.random_programs import forced_plan
from tests.step.tools import compare, slow_but, weights

SGD = optax.sgd(1.0)
CLIPPED = optax.chain(optax.clip_by_global_norm(0.01), optax.sgd(1.0, momentum=0.5))


def flops(step, *arguments):
    return sum(map(product_flops, Graph.of(step.trace(*arguments).jaxpr).ops))


def added_share(report):
    return int(re.search(r"adds (\d+)%", report.measures[-1])[1]) / 100


def plain_peak(loss, tx, params, *args):
    return ox.describe_step(ox.train_step(loss, tx), params, jax.eval_shape(tx.init, params), *args).peak_bytes


def block(x, own):
    return x + jax.nn.gelu(x @ own["up"]) @ own["down"]


def tower(layers, x, block=block):
    if isinstance(layers, list):
        return functools.reduce(block, layers, x)
    return lax.scan(lambda x, own: (block(x, own), None), x, layers)[0]


def tower_loss(layers, x, block=block):
    """Its examples meet in every layer, so the batch cannot be sliced."""
    return jnp.mean(tower(layers, x, lambda x, own: block(x - x.mean(0), own)) ** 2)


def tower_shapes(layers, width):
    shapes = {"up": (layers, width, 4 * width), "down": (layers, 4 * width, width)}
    return {name: jax.ShapeDtypeStruct(shape, jnp.float32) for name, shape in shapes.items()}


@pytest.mark.parametrize("name", slow_but(["scanned", "unrolled, untied", "dropout", "experts"], "scanned"))
def test_a_second_pass_leaves_out_the_layers_whose_gradients_are_kept(name):
    loss, params, args = MODELS[name]()
    half = sum(leaf.nbytes for leaf in jax.tree.leaves(params["layers"])) // 2
    counts = []
    for kept in (0, half):
        with forced_plan(Measures(Keep.ALL_INPUTS, second_pass=True, kept_gradient_bytes=kept)):
            step = ox.train_step(loss, CLIPPED, memory_limit="1GiB")
            counts.append(flops(step, params, CLIPPED.init(params), *args))
            if kept:
                compare(loss, CLIPPED, params, [args], memory_limit="1GiB")
    assert counts[1] < 0.95 * counts[0]


@pytest.mark.parametrize("reverse", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_split_scan_sums_the_gradient_of_a_weight_that_all_layers_share(reverse):
    def loss(params, x):
        def layer(x, kernel):
            return x + jnp.tanh(x @ kernel) @ params["shared"], None

        return jnp.mean(lax.scan(layer, x @ params["first"], params["layers"], reverse=reverse)[0] ** 2)

    params = weights({"first": (8, 8), "shared": (8, 8), "layers": (5, 8, 8)})
    with forced_plan(Measures(second_pass=True, kept_gradient_bytes=3 * 256)):
        report, _ = compare(loss, CLIPPED, params, [(weights((4, 8)),)], memory_limit="1GiB")
    assert "layers" in report.in_backward


SEPARABLE = [
    "LoRA",
    "scanned",
    "its own remat",
    "soft cap, z-loss, mask",
    "DPO",
    "experts",
    "dropout",
    "ViT",
    "Equinox",
]


def slices_of(params, args, count=2):
    """The first argument that is an array holds the batch, and so do all that are as long."""
    leaves = jax.tree.leaves((params, args))
    arrays = [arg for arg in args if hasattr(arg, "shape") and arg.shape]
    return Slices(count, tuple(at for at, leaf in enumerate(leaves) if any(leaf is array for array in arrays)))


@pytest.mark.parametrize("name", slow_but(SEPARABLE, "LoRA"))
def test_slices_of_the_batch_give_the_same_step_with_no_more_products(name):
    loss, params, args = MODELS[name]()
    arguments = params, SGD.init(params), *args
    count = 4 if name == "its own remat" else 2  # that model holds little to begin with
    with forced_plan(Measures(slices=slices_of(params, args, count))):
        report, _ = compare(loss, SGD, params, [args], atol=2e-5, memory_limit="1GiB")
        assert flops(ox.train_step(loss, SGD, memory_limit="1GiB"), *arguments) <= flops(
            ox.train_step(loss, SGD), *arguments
        )
    assert report.peak_bytes < 0.9 * plain_peak(loss, SGD, params, *args)


@pytest.mark.slow
def test_two_towers_run_on_slices_though_their_loss_compares_all_pairs():
    def loss(params, images, texts):
        first, second = (tower(own, x).mean(1) for own, x in zip(params, (images, texts), strict=True))
        return cross_entropy(first @ second.T / 50, jnp.arange(len(first)))

    params = jax.tree.map(lambda leaf: leaf / 4, weights([{"up": (3, 8, 32), "down": (3, 32, 8)}] * 2))
    args = weights((64, 32, 8), 1), weights((64, 16, 8), 2)
    with forced_plan(Measures(slices=slices_of(params, args, 16))):
        report, _ = compare(loss, SGD, params, [args], atol=2e-5, memory_limit="1GiB")
    assert report.peak_bytes < plain_peak(loss, SGD, params, *args) / 8


def test_a_batch_whose_examples_meet_in_every_layer_is_not_sliced():
    layers, x = weights([{"up": (8, 32), "down": (32, 8)}] * 3), weights((16, 8))
    model = Graph.of(jax.make_jaxpr(jax.grad(tower_loss))(layers, x))
    with pytest.raises(CannotSlice):
        slice_batch(model.expanded(calls.inlined), slices_of(layers, [x]))


@pytest.mark.parametrize("is_scanned", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_just_under_the_plain_peak_hardly_a_product_is_computed_again(is_scanned):
    layers = tower_shapes(16, 256)
    if not is_scanned:
        layers = [{name: leaf.update(shape=leaf.shape[1:]) for name, leaf in layers.items()}] * 8
    x = jax.ShapeDtypeStruct((2048, 256), jnp.float32)
    for tx in (SGD, optax.chain(optax.clip_by_global_norm(1.0), SGD)):
        limit = 0.95 * plain_peak(tower_loss, tx, layers, x)
        report = ox.describe_step(ox.train_step(tower_loss, tx, memory_limit=limit), layers, tx.init(layers), x)
        assert report.peak_bytes <= limit
        # Unrolled layers store little but their products, so the reserve against a second compile may cost one of 47.
        assert added_share(report) <= (0.01 if is_scanned else 1 / 47)


@pytest.mark.slow
@pytest.mark.parametrize("tx", [SGD, optax.chain(optax.clip_by_global_norm(1.0), SGD)])
def test_more_memory_never_gives_a_slower_plan(tx):
    params = decoder_params()
    sizes = {16: 512, 96: 2048, 1021: 8192}
    params = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct([sizes.get(n, n) for n in leaf.shape], leaf.dtype), params)
    loss, _, args = decoder(tokens=tokens_of(2, 512))
    least, most = (
        ox.describe_step(ox.train_step(loss, tx, memory_limit=1), params, tx.init(params), *args),
        plain_peak(loss, tx, params, *args),
    )
    limits = [least.peak_bytes + share * (most - least.peak_bytes) for share in (0, 0.03, 0.1, 0.3, 1)]
    reports = [
        ox.describe_step(ox.train_step(loss, tx, memory_limit=own), params, tx.init(params), *args) for own in limits
    ]
    assert all(report.peak_bytes <= limit for report, limit in zip(reports, limits, strict=True))
    seconds = [report.seconds for report in reports]
    assert seconds == sorted(seconds, reverse=True)
    assert seconds[-1] < 0.9 * seconds[0]


@pytest.mark.slow
def test_a_policy_of_the_models_own_costs_no_more_products_under_a_limit():
    def loss(params, x, labels):
        saving = jax.checkpoint(block, policy=jax.checkpoint_policies.dots_saveable)
        return cross_entropy(tower(params["layers"], x, saving) @ params["head"], labels)

    params = {"layers": tower_shapes(8, 256), "head": jax.ShapeDtypeStruct((256, 16384), jnp.float32)}
    args = jax.ShapeDtypeStruct((1021, 256), jnp.float32), jax.ShapeDtypeStruct((1021,), jnp.int32)
    limit = 0.75 * plain_peak(loss, SGD, params, *args)
    report = ox.describe_step(ox.train_step(loss, SGD, memory_limit=limit), params, SGD.init(params), *args)
    assert report.peak_bytes <= limit
    assert added_share(report) == 0


def attending(params, x):
    def layer(x, kernels):
        query, key, value = (x @ kernel for kernel in kernels)
        scores = jnp.where(jnp.tri(len(x), dtype=bool), query @ key.T / 4 + params["bias"](x), -1e9)
        return x + jax.nn.softmax(scores) @ value, None

    return jnp.mean(lax.scan(layer, x, params["layers"])[0] ** 2)


@pytest.mark.slow
@pytest.mark.skipif(jax.config.jax_remat3, reason="a checkpoint then runs a custom derivative's forward rule again")
def test_attention_is_not_computed_again_if_its_results_fit():
    def loss(layers, x):
        return attending({"layers": layers, "bias": lambda _: 0.0}, x)

    layers, x = weights((6, 3, 16, 16)) / 2, weights((768, 16))
    limit = 0.9 * plain_peak(loss, SGD, layers, x)
    report, _ = compare(loss, SGD, layers, [(x,)], atol=2e-5, memory_limit=limit)
    assert "attention's results" in report.measures[0]
    assert added_share(report) < 0.05


@pytest.mark.slow
def test_attention_runs_as_written_if_only_that_fits():
    def loss(params, x):
        places = jnp.arange(len(x))
        return attending(params | {"bias": lambda _: params["slope"] * jnp.abs(places[:, None] - places)}, x)

    params, x = {"layers": weights((2, 3, 16, 16)) / 2, "slope": jnp.float32(-0.01)}, weights((1024, 16))
    refusing = ox.train_step(loss, SGD, memory_limit=1, fuse_attention=False)
    limit = ox.describe_step(refusing, params, SGD.init(params), x).peak_bytes
    report, _ = compare(loss, SGD, params, [(x,)], atol=2e-5, memory_limit=limit)
    assert report.peak_bytes <= limit
    assert report.measures[0].startswith("Attention runs as it is written")
    assert [site.kernel for site in report.attention] == [None]


def test_a_ragged_product_costs_what_its_dense_twin_does():
    def ragged(kernels, x):
        return lax.ragged_dot(x, kernels, jnp.array([24, 40])).sum()

    gradient = jax.jit(jax.value_and_grad(ragged, (0, 1)))
    assert flops(gradient, jnp.ones((2, 8, 16)), jnp.ones((64, 8))) == 3 * 2 * 64 * 8 * 16


def test_a_limit_under_the_weights_is_refused_without_compiling(monkeypatch):
    monkeypatch.delattr(planner, "traced_bytes")
    layers, x = weights({"up": (2, 8, 32), "down": (2, 32, 8)}), weights((4, 8))
    with pytest.raises(ox.MemoryLimitError, match=r"arguments alone take 4\.12 KiB"):
        ox.train_step(tower_loss, SGD, memory_limit=4000)(layers, SGD.init(layers), x)


def test_the_estimate_of_time_follows_the_products():
    def seconds(rows):
        layers, x = tower_shapes(4, 2048), jax.ShapeDtypeStruct((rows, 2048), jnp.float32)
        report = ox.describe_step(ox.train_step(tower_loss, SGD), layers, SGD.init(layers), x)
        assert f"By our estimate, a step takes {report.seconds:.3g} seconds on cpu." in str(report)
        return report.seconds

    assert 1.7 < seconds(16384) / seconds(8192) < 2.01


def test_the_estimate_of_time_follows_the_cpu_and_the_plan_does_not(monkeypatch, request):
    def report(product_seconds):
        monkeypatch.setattr(prices.timeit, "repeat", lambda *_, **__: [1.0, product_seconds])
        prices.cpu_slowness.cache_clear()
        layers, x = tower_shapes(4, 64), jax.ShapeDtypeStruct((8192, 64), jnp.float32)
        return ox.describe_step(ox.train_step(tower_loss, SGD, memory_limit="24MiB"), layers, SGD.init(layers), x)

    request.addfinalizer(prices.cpu_slowness.cache_clear)
    fast, slow = report(0.01), report(0.03)
    assert slow.seconds == pytest.approx(3 * fast.seconds)
    assert slow.measures == fast.measures != ()


@pytest.mark.slow
def test_a_second_pass_over_split_weights_is_charged_for_gathering_them_again():
    mesh = jax.make_mesh((4,), ("data",), (jax.sharding.AxisType.Auto,))

    def seconds(spec, in_backward):
        layers = jax.tree.map(lambda leaf: leaf.update(sharding=jax.NamedSharding(mesh, spec)), tower_shapes(4, 512))
        x = jax.ShapeDtypeStruct((8192, 512), jnp.float32, sharding=jax.NamedSharding(mesh, jax.P("data")))
        tx = optax.chain(optax.clip_by_global_norm(1.0), SGD)
        step = ox.train_step(tower_loss, tx, in_backward=in_backward)
        return ox.describe_step(step, layers, tx.init(layers), x).seconds

    whole, split = (seconds(spec, True) - seconds(spec, "auto") for spec in (jax.P(), jax.P(None, "data")))
    assert split > whole > 0


def test_unrolled_layers_behind_a_clip_are_not_all_recomputed_at_once():
    layers, x = weights([{"up": (8, 64), "down": (64, 8)}] * 6), weights((512, 8))
    with forced_plan(Measures(Keep.ALL_INPUTS)):
        report, _ = compare(tower_loss, CLIPPED, layers, [(x,)], memory_limit="1GiB")
    assert report.peak_bytes < 0.5 * plain_peak(tower_loss, CLIPPED, layers, x)


def test_a_plan_that_the_compiler_fails_on_gives_way_to_another(monkeypatch):
    def failing_once(traced):
        monkeypatch.undo()
        raise jax.errors.JaxRuntimeError("INTERNAL: no tiling")

    layers, x = weights({"up": (12, 8, 64), "down": (12, 64, 8)}), weights((2048, 8))
    layers = jax.tree.map(lambda leaf: leaf / 8, layers)
    limit = plain_peak(tower_loss, SGD, layers, x) // 4
    monkeypatch.setattr(planner, "traced_bytes", failing_once)
    with pytest.warns(ox.SetupWarning, match="could not compile a plan .*no tiling"):
        report, _ = compare(tower_loss, SGD, layers, [(x,)], memory_limit=limit)
    assert report.peak_bytes <= limit
