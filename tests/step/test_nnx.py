"""NNX models. They stand apart because Flax's NNX does not always import on the newest JAX."""

import types

import flax.errors
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import optaxext as ox
from tests.helpers import assert_close, assert_equal, random_tree
from tests.step import test_frozen_weights as frozen
from tests.step import test_keywords as keywords
from tests.step.tools import LAYERS, WIDTH, adafactor, assert_all_in_backward, compare, weights

pytestmark = pytest.mark.slow


class Nnx(nnx.Module):
    def __init__(self, rngs):
        @nnx.split_rngs(splits=LAYERS)
        @nnx.vmap
        def make(rngs):
            return nnx.Sequential(nnx.Linear(WIDTH, WIDTH, rngs=rngs), nnx.Dropout(0.1, rngs=rngs))

        self.layers = make(rngs)

    def __call__(self, x):
        return nnx.scan(nnx.remat(lambda x, own: jnp.tanh(own(x))), out_axes=nnx.Carry)(x, self.layers)


def test_nnx_scan_with_dropout_state():
    graph, params, rest = nnx.split(Nnx(nnx.Rngs(0)), nnx.Param, ...)

    def loss(params, rest, x):
        model = nnx.merge(graph, params, rest, copy=True)
        return jnp.mean(model(x) ** 2), nnx.state(model, nnx.Not(nnx.Param))

    plan, _ = compare(loss, adafactor(), params, [(rest, weights((4, WIDTH)))] * 2, has_aux=True)
    assert_all_in_backward(plan, {"layers/layers/0/kernel", "layers/layers/0/bias"})


class Small(nnx.Module):
    def __init__(self, seed=0):
        rngs = nnx.Rngs(seed)
        self.first = nnx.LoRALinear(4, 8, lora_rank=2, use_bias=False, rngs=rngs)
        self.norm = nnx.BatchNorm(8, momentum=0.5, rngs=rngs)
        self.dropout = nnx.Dropout(0.3, rngs=rngs)
        self.last = nnx.Linear(8, 2, rngs=rngs)

    def __call__(self, x):
        return self.last(self.dropout(jnp.tanh(self.norm(self.first(x)))))


X = np.random.default_rng(0).normal(size=(6, 4)).astype(np.float32)


def squared(model, x):
    return jnp.mean((model(x) - 1) ** 2)


def flax_step(loss_fn, has_aux=False):
    @nnx.jit
    def step(model, optimizer, *args, **extra):
        grad_fn = nnx.value_and_grad(loss_fn, argnums=nnx.DiffState(0, optimizer.wrt), has_aux=has_aux)
        output, grads = grad_fn(model, *args)
        optimizer.update(model, grads, **extra)
        return output

    return step


def assert_same(actual, expected):
    def numbers(tree):
        is_key = lambda leaf: jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)  # noqa: E731
        return [np.asarray(jax.random.key_data(leaf) if is_key(leaf) else leaf) for leaf in jax.tree.leaves(tree)]

    for ours, theirs in zip(numbers(actual), numbers(expected), strict=True):
        assert ours.dtype == theirs.dtype
        np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-5)


def both(
    loss_fn,
    tx,
    make=Small,
    wrt=nnx.Param,
    args=lambda: (X,),
    between=lambda model: None,
    outer=lambda step: step,
    **options,
):
    """Runs our step and Flax's own on equal objects, checks that they stay equal, and returns ours."""
    runs = []
    for step in (flax_step(loss_fn, options.get("has_aux", False)), outer(ox.nnx.train_step(loss_fn, **options))):
        model, own, outputs = make(), args(), []
        optimizer = nnx.Optimizer(model, tx, wrt=wrt)
        for _ in range(3):
            outputs.append(step(model, optimizer, *own))
            between(model)
        runs.append((model, optimizer, own, outputs))
    assert_same(runs[1], runs[0])
    return runs[1]


@pytest.mark.parametrize("wrt", [nnx.Param, nnx.LoRAParam, nnx.All(nnx.Param, nnx.PathContains("last"))])
def test_statistics_counters_and_the_step_count_match_flax(wrt):
    model, optimizer, *_ = both(squared, optax.adam(0.1), wrt=wrt)
    assert (optimizer.step[...], model.dropout.rngs.count[...]) == (3, 3)
    assert np.any(model.norm.mean[...])


def test_our_optimizers_take_inferred_axes_and_filters():
    axes = ox.infer_axes(squared, nnx.eval_shape(Small), X)
    assert {path for path, role in axes.roles.items() if role != "vector"} == {
        "first/kernel",
        "first/lora/lora_a",
        "first/lora/lora_b",
        "last/kernel",
    }
    assert axes.roles["last/kernel"] == "head"
    groups = {"lora": ox.Group(optax.sgd(0.1), nnx.LoRAParam), "rest": ox.Group(ox.normuon(0.1, axes=axes))}
    both(squared, ox.partition(groups))


def test_a_change_of_mode_is_seen():
    evaluating = Small()
    evaluating.eval()
    assert squared(evaluating, X) != squared(Small(), X)
    both(squared, optax.sgd(0.1), between=lambda model: model.eval())


def test_settings_may_be_unhashable():
    def configured():
        model = Small()
        model.config = types.SimpleNamespace(scale=2.0)
        return model

    both(lambda model, x: model.config.scale * squared(model, x), optax.sgd(0.1), configured)


def test_it_runs_inside_nnx_jit():
    both(squared, optax.adam(0.1), outer=lambda step: nnx.jit(lambda *args: step(*args)))


def test_objects_among_the_arguments_are_updated_too():
    def loss(model, batch, rngs, metric):
        metric.update(values=(value := squared(model, batch["x"] + jax.random.normal(rngs(), (6, 4)))))
        return value, {"twice": 2 * value}

    *_, (_, rngs, metric), _ = both(
        loss, optax.sgd(0.1), args=lambda: ({"x": X}, nnx.Rngs(1), nnx.metrics.Average()), has_aux=True
    )
    assert (rngs.default.count[...], metric.count[...]) == (3, 3)


@pytest.mark.filterwarnings("ignore:Using 'Module.sow:DeprecationWarning")
def test_what_the_loss_sows_is_kept():
    def loss(model, x):
        model.last.sow(nnx.Intermediate, "seen", x.sum())
        return squared(model, x)

    assert len(both(loss, optax.sgd(0.1))[0].last.seen.get_value()) == 3


def test_a_shared_variable_is_one_tied_leaf():
    class Tied(nnx.Module):
        def __init__(self):
            self.table = nnx.Embed(5, 4, rngs=nnx.Rngs(0))
            self.a_head = nnx.Einsum("td,vd->tv", (5, 4), rngs=nnx.Rngs(1))
            self.a_head.kernel = self.table.embedding

        def __call__(self, tokens):
            return self.a_head(self.table(tokens))

    assert ox.infer_axes(squared, Tied(), np.arange(3)).roles == {"a_head/kernel": "embedding"}
    model, *_ = both(squared, optax.adam(0.1), Tied, args=lambda: (np.arange(3),))
    assert model.a_head.kernel is model.table.embedding


def test_scanned_layers_step_early_and_frozen_ones_are_neither_donated_nor_copied():
    model, x = Nnx(nnx.Rngs(0)), weights((4, WIDTH))
    layer, step = model.layers.layers[0], ox.nnx.train_step(squared)
    optimizer = nnx.Optimizer(model, ox.adafactor(0.1, axes=ox.infer_axes(squared, model, x)), wrt=nnx.Param)
    report = ox.describe_step(step, model, optimizer, x)
    assert_all_in_backward(report, {"layers/layers/0/kernel", "layers/layers/0/bias"})

    kernel, bias = layer.kernel.get_value(), layer.bias.get_value()
    step(model, nnx.Optimizer(model, optax.sgd(0.1), wrt=nnx.PathContains("bias")), x)
    assert (layer.kernel.get_value() is kernel, kernel.is_deleted(), bias.is_deleted()) == (True, False, True)
    both(squared, optax.sgd(0.1), lambda: Nnx(nnx.Rngs(0)), args=lambda: (x,))


def test_options_count_as_in_the_loss():
    traces = []

    def loss(model, x, power, *, scale):
        traces.append(power)
        return scale * jnp.mean(model(x) ** int(power))

    model, mesh = Small(), jax.make_mesh((2,), ("d",), (jax.sharding.AxisType.Auto,))
    everywhere, model.dropout.deterministic = jax.NamedSharding(mesh, jax.P()), True
    expected = 3 * jnp.mean(nnx.clone(model)(X) ** 2)
    optimizer = nnx.Optimizer(model, optax.contrib.reduce_on_plateau(), wrt=nnx.Param)
    shardings = jax.tree.map(lambda _: everywhere, nnx.state(model, nnx.Param)), everywhere, None
    step = ox.nnx.train_step(loss, static_argnums=2, loss_argnames="scale", pass_value=True, out_shardings=shardings)
    np.testing.assert_allclose(step(model, optimizer, X, "2", scale=3.0), expected, rtol=1e-5)
    np.testing.assert_allclose(optimizer.opt_state.best_value[...], expected, rtol=1e-5)
    assert model.last.kernel.get_value().sharding == everywhere
    step(model, optimizer, X, "2", scale=1.0)
    count = len(traces)
    step(model, optimizer, X, "2", scale=2.0)
    assert len(traces) == count


def test_a_misread_leaf_is_refused():
    model = nnx.Sequential(nnx.LinearGeneral(4, (2, 3), rngs=nnx.Rngs(0)))
    with pytest.raises(ValueError, match='"layers/0/kernel": the optimizer would take other axes'):
        ox.nnx.train_step(squared)(model, nnx.Optimizer(model, ox.normuon(0.1, matrices="**/kernel"), wrt=nnx.Param), X)


@pytest.mark.parametrize("container", [lambda model: model, lambda model: {"inner": [model]}, nnx.state])
def test_a_module_with_statistics_is_sent_here_by_the_functional_step(container):
    params, tx = container(Small()), optax.sgd(0.1)
    with pytest.raises(ValueError, match=r"BatchStat.*step = ox\.nnx\.train_step\(loss_fn\)"):
        ox.train_step(squared, tx)(params, tx.init(params), X)


@pytest.mark.parametrize("limit", [None, "1MiB"])
def test_the_functional_step_cannot_lose_what_the_loss_does_to_an_argument(limit):
    def loss(w, rngs):
        return jnp.sum(w * jax.random.normal(rngs.noise(), w.shape))

    tx = optax.sgd(0.1)
    with pytest.raises(flax.errors.TraceContextError, match="different trace level"):
        ox.train_step(loss, tx, memory_limit=limit)(jnp.ones(2), tx.init(()), nnx.Rngs(0))


def test_it_can_be_lowered_and_then_changes_nothing():
    model, step = Small(), ox.nnx.train_step(squared)
    optimizer = nnx.Optimizer(model, optax.adam(0.1), wrt=nnx.Param)
    memory = step.lower(model, optimizer, X).compile().memory_analysis()
    assert memory.alias_size_in_bytes == sum(
        leaf.nbytes for leaf in jax.tree.leaves((nnx.state(model, nnx.Param), optimizer))
    )
    assert_same(model, Small())


def test_mistakes_are_named_and_lose_nothing():
    def clipping(model, x):
        model.last.kernel[...] = jnp.clip(model.last.kernel[...], -1, 1)
        return squared(model, x)

    model = Small()
    optimizer = nnx.Optimizer(model, optax.sgd(0.1), wrt=nnx.Param)
    with pytest.raises(ValueError, match='"last/kernel": loss_fn assigns'):
        ox.nnx.train_step(clipping)(model, optimizer, X)
    with pytest.raises(ValueError, match=r"Pass an nnx\.Module and nnx\.Optimizer"):
        ox.nnx.train_step(squared)(model, optax.sgd(0.1), X)
    with pytest.raises(ValueError, match="no variable that matches"):
        ox.nnx.train_step(squared)(model, nnx.Optimizer(model, optax.sgd(0.1), wrt=nnx.Cache), X)
    with pytest.raises(TypeError, match="has_aux is True"):
        ox.nnx.train_step(squared, has_aux=True)(model, optimizer, X)
    with pytest.raises(ValueError, match="memory_limit must be a size"):
        ox.nnx.train_step(squared, memory_limit="much")
    assert_same(model, Small())


class Shared(nnx.Module):
    """Its layers draw from one stream, and it records a value."""

    def __init__(self):
        self.first, self.small = nnx.Rngs(1), Small()
        self.second = self.first

    def __call__(self, x):
        x = self.small(x + self.first.normal(x.shape) - self.second.normal(x.shape))
        self.mean = nnx.Intermediate(x.mean())
        return x


@pytest.mark.parametrize(
    ("make", "x"), [(Small, X), (Shared, X), (lambda: Nnx(nnx.Rngs(0)), np.ones((6, WIDTH), "f"))], ids=range(3)
)
def test_tile_and_remat_keep_what_the_loss_does_to_its_objects(make, x):
    def loss(model, x, *, noise):
        return squared(model, x + noise.normal(x.shape))

    def run(loss):
        model, noise = make(), nnx.Rngs(2)
        step = nnx.jit(nnx.value_and_grad(lambda model, noise: loss(model, x, noise=noise)))
        return [step(model, noise) for _ in range(2)], nnx.state((model, noise), nnx.Not(nnx.RngKey))

    assert_close(run(ox.tile(ox.remat_layers(loss), 64)), run(loss), rtol=1e-4, atol=1e-5)


def test_tile_leaves_the_weights_that_a_scan_passes_through_as_they_are():
    model = Nnx(nnx.Rngs(0))
    kernel = model.layers.layers[0].kernel.get_raw_value()
    ox.tile(squared, 64)(model, np.ones((6, WIDTH), "f"))
    assert model.layers.layers[0].kernel.get_raw_value() is kernel
    assert model.layers.layers[1].rngs.count[...].tolist() == [1] * LAYERS


def test_a_bad_batch_leaves_batch_statistics_alone_and_dropout_goes_on():
    rngs, x = nnx.Rngs(0), random_tree((8, 4), 0, 0.4)
    model = nnx.Sequential(nnx.Linear(4, 4, rngs=rngs), nnx.BatchNorm(4, rngs=rngs), nnx.Dropout(0.1, rngs=rngs))
    optimizer = nnx.Optimizer(model, optax.adam(0.1), wrt=nnx.Param)
    step = ox.nnx.train_step(lambda model, x: jnp.mean((model(x) - 1) ** 2))

    def values(kind):
        return jax.tree.map(np.array, nnx.state(model, kind))

    step(model, optimizer, x)
    before = values((nnx.Param, nnx.BatchStat))
    assert np.isnan(step(model, optimizer, x.at[0, 0].set(np.inf)))
    assert_equal(values((nnx.Param, nnx.BatchStat)), before)
    assert jax.tree.leaves(values(nnx.RngCount)) == [2]
    assert np.isfinite(step(model, optimizer, x))
    assert not np.array_equal(model.layers[1].mean[...], before["layers"][1]["mean"].get_value())


def test_keywords_reach_the_loss_and_the_optimizer():
    model = nnx.Dict(w=nnx.Param(jnp.ones(2)))
    optimizer = nnx.Optimizer(model, keywords.scaled_by("rate"), wrt=nnx.Param)
    step = ox.nnx.train_step(lambda model, x, mask=None: keywords.named(model["w"][...], x, mask))
    assert step(model, optimizer, keywords.X, mask=keywords.MASK, rate=0.5) == 1
    assert model["w"][...].tolist() == [0.5, 1]
    with pytest.raises(TypeError, match="got masks="):
        step(model, optimizer, keywords.X, masks=keywords.MASK, rate=0.5)


def test_each_group_is_rounded_or_left_frozen():
    model = nnx.Dict({name: nnx.Param(jnp.ones(2048, jnp.bfloat16)) for name in ("frozen", "kahan", "plain")})
    kahan = optax.chain(optax.sgd(1e-3), ox.kahan_summation())
    groups = {"frozen": ox.Group(None, "frozen"), "kahan": ox.Group(kahan, "kahan"), "rest": ox.Group(optax.sgd(1e-3))}
    optimizer = nnx.Optimizer(model, ox.partition(groups), wrt=nnx.Param)
    step = ox.nnx.train_step(lambda model: sum(jnp.sum(own[...].astype(jnp.float32)) for own in model.values()))
    for _ in range(100):
        step(model, optimizer)
    frozen, kahan, plain = (np.asarray(model[name][...], np.float64) for name in ("frozen", "kahan", "plain"))
    assert (frozen.min(), np.ptp(kahan)) == (1, 0)
    assert [kahan.mean(), plain.mean()] == pytest.approx([0.9, 0.9], abs=2.0**-8)


def test_the_base_of_a_lora_has_its_own_row_in_the_report():
    model = nnx.LoRALinear(64, 32, lora_rank=2, use_bias=False, rngs=nnx.Rngs(0))
    optimizer, step = (
        nnx.Optimizer(model, optax.sgd(0.1), wrt=nnx.LoRAParam),
        ox.nnx.train_step(lambda m, x: m(x).sum()),
    )
    rows = ox.describe_step(step, model, optimizer, jnp.ones((8, 64))).rows
    assert (rows["Parameters"], rows["Frozen weights"], rows["Batch"]) == (4 * 2 * (64 + 32), 4 * 64 * 32, 4 * 8 * 64)


def test_it_is_described_for_another_device_and_its_objects_stay_where_they_are():
    model = nnx.Linear(256, 512, use_bias=False, rngs=nnx.Rngs(0))
    optimizer, x = nnx.Optimizer(model, optax.sgd(0.1), wrt=nnx.Param), jnp.ones((8, 256))
    step = ox.nnx.train_step(lambda model, x: model(x).mean())
    assert ox.describe_step(step, model, optimizer, x, device=jax.devices()[1]).param_bytes == 4 * 256 * 512
    step(model, optimizer, x)
    assert model.kernel[...].devices() == {jax.devices()[0]}


def test_its_loss_is_scaled_for_float16():
    def loss(model, slope):
        return slope * model.kernel[...].astype(jnp.float16).astype(jnp.float32).sum()

    model = nnx.Linear(1, 2, use_bias=False, kernel_init=nnx.initializers.zeros, rngs=nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, ox.dynamic_loss_scale(optax.sgd(1.0)), wrt=nnx.Param)
    step = ox.nnx.train_step(loss, memory_limit="1MiB")
    for slope in (4.0, 2.0**-26):  # the first overflows, and the second is zero in float16
        step(model, optimizer, slope)
    assert (model.kernel[0, 0], ox.metrics(optimizer.opt_state)["loss_scale/scale"]) == (-(2.0**-26), 2**14)


def test_a_base_outside_an_nnx_optimizers_wrt_is_never_held_twice():
    loss, adapters, base, x = frozen.problem("scanned", "bfloat16")

    class Adapted(nnx.Module):
        def __init__(self):
            self.base, self.a, self.b = nnx.Param(base), nnx.LoRAParam(adapters["a"]), nnx.LoRAParam(adapters["b"])

    module = Adapted()
    step = ox.nnx.train_step(lambda own, x: loss({"a": own.a[...], "b": own.b[...]}, own.base[...], x))
    optimizer = nnx.Optimizer(module, frozen.SGD, wrt=nnx.LoRAParam)
    frozen.assert_holds_few_matrices(ox.describe_step(step, module, optimizer, x))
