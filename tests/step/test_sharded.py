"""On a mesh, each layer's gradient is reduced and then steps, and every array keeps its sharding."""

import functools

import jax
import jax.numpy as jnp
import optax
import pytest
from jax import lax
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import optaxext as ox
from tests.helpers import assert_close
from tests.step.tools import SCANNED, adafactor, assert_all_in_backward, plain_step, scan, weights

pytestmark = pytest.mark.slow

SHAPES = {"head": (16, 8), "layers": {"kernel": (4, 16, 16), "bias": (4, 16)}}
WHOLE = {"head": P(), "layers": {"kernel": P(), "bias": P()}}
FSDP = {"head": P("data"), "layers": {"kernel": P(None, "data"), "bias": P(None, "data")}}
BY_LAYER = {"head": P(), "layers": {"kernel": P("data"), "bias": P("data")}}
OPTIMIZERS = {
    "one pass": lambda: adafactor(momentum=0.9),
    "two passes": lambda: ox.skip_spikes(optax.chain(optax.clip_by_global_norm(0.1), optax.adamw(1e-2))),
}


def loss(params, x, gather=lambda own: own):
    def layer(x, own):
        own = gather(own)
        return x + jnp.tanh(x @ own["kernel"] + own["bias"])

    return jnp.mean((scan(x, params["layers"], jax.checkpoint(layer)) @ gather(params["head"])) ** 2)


def expected(tx):
    return plain_step(loss, tx)(weights(SHAPES), tx.init(weights(SHAPES)), weights((8, 16)))


@pytest.mark.parametrize(
    ("kind", "specs", "name"),
    [
        (AxisType.Auto, WHOLE, "one pass"),
        (AxisType.Auto, FSDP, "one pass"),
        (AxisType.Auto, FSDP, "two passes"),
        (AxisType.Auto, BY_LAYER, "one pass"),
        (AxisType.Explicit, WHOLE, "two passes"),
        (AxisType.Explicit, FSDP, "one pass"),
        (AxisType.Explicit, FSDP, "two passes"),
    ],
)
def test_a_sharded_step_equals_the_plain_one_on_one_device(kind, specs, name):
    mesh, tx = jax.make_mesh((4,), ("data",), (kind,)), OPTIMIZERS[name]()
    shardings = jax.tree.map(lambda spec: NamedSharding(mesh, spec), specs)
    gather = (lambda own: jax.sharding.reshard(own, P())) if kind == AxisType.Explicit else lambda own: own
    step = ox.train_step(functools.partial(loss, gather=gather), tx, in_backward=True)
    params, x = jax.device_put((weights(SHAPES), weights((8, 16))), (shardings, NamedSharding(mesh, P("data"))))
    with jax.set_mesh(mesh):
        state = tx.init(params)
        report = ox.describe_step(step, params, state, x)
        results = step(params, state, x)
    assert_all_in_backward(report, SCANNED | {"head"}, passes=1 if name == "one pass" else 2)
    assert report.param_bytes == 4 * (16 * 8 + 4 * 16 * 17) // (1 if specs is WHOLE else 4) + 384 * (specs is BY_LAYER)
    assert_close(results, expected(tx), rtol=2e-4, atol=2e-6)
    assert jax.tree.all(
        jax.tree.map(lambda new, old: new.sharding.is_equivalent_to(old, new.ndim), results[0], shardings)
    )


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_the_whole_step_inside_shard_map(name):
    mesh, tx = jax.make_mesh((4,), ("data",), (AxisType.Auto,)), OPTIMIZERS[name]()
    step = ox.train_step(lambda params, x: lax.pmean(loss(params, x), "data"), tx, in_backward=True)
    mapped = jax.jit(jax.shard_map(step, mesh=mesh, in_specs=(P(), P(), P("data")), out_specs=P()))
    assert_close(
        mapped(weights(SHAPES), tx.init(weights(SHAPES)), weights((8, 16))), expected(tx), rtol=2e-4, atol=2e-6
    )


def test_an_inner_jit_with_shardings():
    mesh, tx = jax.make_mesh((4,), ("data",), (AxisType.Auto,)), optax.adam(1e-2)
    inner = jax.jit(loss, in_shardings=jax.tree.map(lambda spec: NamedSharding(mesh, spec), (FSDP, P("data"))))
    step = ox.train_step(inner, tx, in_backward=True)
    assert_close(step(weights(SHAPES), tx.init(weights(SHAPES)), weights((8, 16))), expected(tx), rtol=2e-4, atol=2e-6)


def test_tiles_and_remat_inside_shard_map_keep_replicated_weights_replicated():
    def own_loss(params, tokens):
        hidden = jnp.tanh(params["embed"][tokens] @ params["up"]) @ params["up"].T
        return optax.softmax_cross_entropy_with_integer_labels(hidden @ params["head"], tokens).mean()

    mesh, lean = jax.make_mesh((4,), ("data",), (AxisType.Auto,)), ox.tile(ox.remat_layers(own_loss), 2**12)
    mapped = jax.shard_map(
        lambda *own: lax.pmean(lean(*own), "data"), mesh=mesh, in_specs=(P(), P("data")), out_specs=P()
    )
    params, tokens = weights({"embed": (256, 8), "up": (8, 64), "head": (8, 256)}), jnp.arange(256)
    assert "stablehlo.while" in jax.jit(jax.grad(mapped)).lower(params, tokens).as_text()  # a loop over tiles
    assert_close(jax.jit(jax.grad(mapped))(params, tokens), jax.grad(own_loss)(params, tokens), rtol=2e-4, atol=2e-6)


@pytest.mark.parametrize("is_pmap", [False, True])
def test_a_limit_holds_for_one_device_inside_shard_map_and_pmap(is_pmap):
    mesh, tx = jax.make_mesh((4,), ("data",), (AxisType.Auto,)), optax.sgd(0.1)
    params, x = weights({"head": (16, 2048), "layers": SHAPES["layers"]}), 0.1 * weights((1024, 16))
    arguments = params, tx.init(params), x.reshape(4, -1, 16) if is_pmap else x

    def mapped(build, **options):
        step = build(lambda params, x: lax.pmean(loss(params, x), "data"), tx, **options)
        if is_pmap:
            return jax.pmap(step, "data", in_axes=(None, None, 0))
        return jax.jit(jax.shard_map(step, mesh=mesh, in_specs=(P(), P(), P("data")), out_specs=P()))

    ours, plain = mapped(ox.train_step, memory_limit="1MiB"), mapped(plain_step)
    sizes = [each.lower(*arguments).compile().memory_analysis().temp_size_in_bytes for each in (ours, plain)]
    assert sizes[0] < 2**20 < sizes[1]
    assert_close(ours(*arguments), plain(*arguments), rtol=2e-4, atol=2e-6)
