"""Attention is found in libraries' layers, and under JAX's transformations."""

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax.sharding import AxisType

import optaxext as ox
from tests.attention.tools import T, assert_close, check, normal, operands, sites, surely_fused, with_gradients

X, KEY, TRIANGLE = normal(2, T, 16), jax.random.key(0), np.tri(T, dtype=bool)
QKV = operands(2, T, 4, 8)


def attend(x, **options):
    return jax.nn.dot_product_attention(*x, is_causal=True, **options)


@pytest.mark.parametrize("broadcast_dropout", [True, False])
def test_linens_attention_is_fused_with_its_dropout(broadcast_dropout):
    layer = nn.MultiHeadDotProductAttention(2, dropout_rate=0.2, broadcast_dropout=broadcast_dropout)
    params = jax.jit(lambda: layer.init(KEY, X[:, :2], deterministic=True))()

    def function(params, padding, key):
        mask = nn.combine_masks(nn.make_causal_mask(padding), nn.make_attention_mask(padding, padding))
        return layer.apply(params, X, mask=mask, deterministic=False, rngs={"dropout": key})

    check(function, params, np.arange(T) < np.array([[T], [100]]), KEY)


def test_nnx_keeps_counting_its_dropout_keys():
    def make():
        options = {"dropout_rate": 0.2, "deterministic": False, "decode": False}
        return nnx.MultiHeadAttention(2, 16, **options, rngs=nnx.Rngs(0))

    def function(layer, x):
        return layer(x, mask=TRIANGLE)

    fused, plain, first, second = nnx.jit(ox.fuse_attention(function)), nnx.jit(function), make(), make()
    assert "optaxext_kernel" in str(jax.make_jaxpr(lambda x: fused(make(), x))(X))
    for _ in range(2):
        assert_close(fused(first, X), plain(second, X))


def test_equinoxs_attention_is_fused_with_its_dropout():
    params, rest = eqx.partition(eqx.nn.MultiheadAttention(2, 16, dropout_p=0.2, key=KEY), eqx.is_array)

    def function(params, keys):
        return jax.vmap(lambda x, key: eqx.combine(params, rest)(x, x, x, TRIANGLE, key=key))(X, keys)

    check(function, params, jax.random.split(KEY))


def test_jax_nn_with_grouped_heads_lengths_a_window_and_a_bias():
    def function(x, lengths):
        options = {"query_seq_lengths": lengths, "key_value_seq_lengths": lengths, "local_window_size": (70, 0)}
        return attend((x[0], x[1][:, :, :2], x[2][:, :, :2]), bias=x[3], **options)

    check(function, (*QKV, normal(1, 4, T, T)), np.array([T, 90], np.int32))


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_half_precision_is_as_near_to_float32_as_the_model_is(dtype):
    def function(x):
        return nn.dot_product_attention(*x, mask=TRIANGLE[None, None])

    narrow = jax.tree.map(lambda own: own.astype(dtype), QKV)
    assert [site.kernel for site in sites(function, narrow)] == ["blocks"]
    right = function(jax.tree.map(lambda own: own.astype(jnp.float32), narrow))
    fused, plain = (jax.jit(own)(narrow) for own in (ox.fuse_attention(function), function))
    assert fused.dtype == dtype
    assert np.linalg.norm(fused - right) < 1.1 * np.linalg.norm(plain - right)


def test_float64_keeps_its_precision():
    with jax.enable_x64():
        x = operands(1, T, 2, 8, dtype=jnp.float64)
        check(lambda x: nn.dot_product_attention(*x, mask=TRIANGLE[None, None]), x, tolerance=1e-12)


def layer(x, weights, mask):
    heads = [(x @ kernel).reshape(2, T, 2, 8) for kernel in weights]
    weights = nn.dot_product_attention_weights(*heads[:2], mask=mask)
    return x + jnp.einsum("bhts,bshd->bthd", weights, heads[2]).reshape(x.shape), weights


def scanned(wrap):
    def model(stacks, documents):
        mask = nn.make_causal_mask(documents) * nn.make_attention_mask(documents, documents, jnp.equal)
        return jax.lax.scan(lambda x, weights: wrap(layer)(x, weights, mask), X, stacks)[0]

    return model


STACKS, DOCUMENTS = normal(2, 3, 16, 16) / 4, np.arange(T) // np.array([[100], [T]])


@pytest.mark.parametrize(
    "wrap",
    [
        pytest.param(lambda same: same, id="plain"),
        pytest.param(
            jax.checkpoint,
            id="remat",
            marks=pytest.mark.skipif(jax.config.jax_remat3, reason="its unread results stay"),
        ),
        pytest.param(lambda f: ox.tile(f, "64KiB"), id="tile", marks=pytest.mark.slow),
        pytest.param(
            lambda f: lambda x, *rest: jax.lax.cond(x[0, 0, 0] < 9, f, lambda *same: f(*same), x, *rest),
            id="cond",
            marks=pytest.mark.slow,
        ),
    ],
)
def test_in_a_scan_that_returns_weights_which_nobody_reads(wrap):
    check(scanned(wrap), STACKS, DOCUMENTS)


def test_a_mask_from_outside_the_scan_never_exists_whole():
    def model(stacks, x):
        mask = jnp.tri(len(x), dtype=bool)
        return jax.lax.scan(lambda x, w: (jax.nn.softmax(jnp.where(mask, x @ w @ x.T, -1e9)) @ x, None), x, stacks)[0]

    gradient = jax.jit(jax.grad(lambda *same: ox.fuse_attention(model)(*same).sum()))
    compiled = gradient.lower(normal(2, 8, 8), jax.ShapeDtypeStruct((8192, 8), jnp.float32)).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 8192**2 / 4


def test_under_vmap_each_example_has_its_own_gradient():
    def loss(keys, queries):
        return jnp.sum(attend((queries, keys, keys)) ** 2)

    fused = surely_fused(loss, QKV[1][0], QKV[0][0])
    found, right = (jax.jit(jax.vmap(jax.grad(own), (None, 0))) for own in (fused, loss))
    assert_close(found(QKV[1][0], QKV[0]), right(QKV[1][0], QKV[0]))


def test_a_derivative_rule_that_closes_over_a_value_keeps_working():
    def function(x, scales):
        scale = scales.mean()
        scaled_gradient = jax.custom_vjp(lambda same: same)
        scaled_gradient.defvjp(lambda same: (same, None), lambda _, cotangent: (scale * cotangent,))
        return attend((scaled_gradient(x[0]), *x[1:]))

    check(function, QKV, jnp.arange(5.0), kernels=(None,))


def test_fused_attention_runs_without_jit():
    assert_close(surely_fused(attend, QKV)(QKV), attend(QKV))


@pytest.mark.slow
def test_a_product_with_the_hessian():
    def product(function):
        return jax.jit(lambda x: jax.jvp(jax.grad(lambda x: jnp.sum(function(x) ** 2)), (x,), (x[::-1],))[1])(QKV)

    assert_close(product(surely_fused(attend, QKV)), product(attend), 1e-4)


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit, "shard_map"])
def test_sharded_sequences_and_heads_stay_on_their_devices(kind):
    mesh = jax.make_mesh((2, 2), ("batch", "heads"), axis_types=(AxisType.Auto if kind == "shard_map" else kind,) * 2)
    spec = jax.P("batch", None, "heads")

    def function(x):
        scores = jnp.where(jnp.tri(T, dtype=bool), jnp.einsum("bthd,bshd->bhts", *x[:2]), -1e9)
        return jnp.einsum("bhts,bshd->bthd", jax.nn.softmax(scores), x[2])

    expected = with_gradients(function, QKV)
    if kind == "shard_map":
        function = jax.shard_map(function, mesh=mesh, in_specs=spec, out_specs=spec)
    with jax.set_mesh(mesh):
        x = jax.device_put(QKV, spec)
        assert [site.kernel for site in sites(function, x)] == ["blocks"]
        assert_close(with_gradients(ox.fuse_attention(function), x), expected)
        text = jax.jit(jax.grad(lambda x: ox.fuse_attention(function)(x).sum())).lower(x).compile().as_text()
    assert [name for name in ("all-gather", "all-to-all", "collective-permute") if name in text] == []


def test_a_sharded_sequence_is_left_as_it_is():
    mesh = jax.make_mesh((2,), ("positions",), axis_types=(AxisType.Explicit,))
    with jax.set_mesh(mesh):
        queries, keys = jax.device_put(X[0], jax.P("positions")), jax.device_put(X[1], jax.P())
        (site,) = sites(lambda queries, keys: jax.nn.softmax(queries @ keys.T) @ keys, queries, keys)
    assert site.kernel is None
    assert "along the sequence" in site.reason


def loss_fn(stacks, documents):
    return jnp.mean(scanned(lambda same: same)(stacks, documents) ** 2)


def test_train_step_fuses_by_default_and_says_so():
    tx = optax.sgd(1.0)
    args = STACKS, tx.init(STACKS), DOCUMENTS
    fused, plain = (ox.train_step(loss_fn, tx, donate=False, **own) for own in ({}, {"fuse_attention": False}))
    report, plain_report = ox.describe_step(fused, *args), ox.describe_step(plain, *args)
    (site,) = report.attention
    assert site.kernel == "blocks"
    assert site.where.endswith(f"test_programs.py:{layer.__code__.co_firstlineno + 2}")
    assert f"Attention at {site.where}: blocks." in str(report)
    assert report.after_backward == {}
    assert plain_report.attention == ()
    assert report.temp_bytes < plain_report.temp_bytes / 2
    assert_close(STACKS - fused(*args)[0], jax.jit(jax.grad(loss_fn))(STACKS, DOCUMENTS), 1e-4)


@pytest.mark.slow
def test_a_step_with_fused_attention_can_be_differentiated():
    def after_a_step(fuse):
        tx = optax.sgd(1.0)
        step = ox.train_step(loss_fn, tx, donate=False, fuse_attention=fuse)
        return jax.grad(lambda stacks: jnp.sum(step(stacks, tx.init(stacks), DOCUMENTS)[0] ** 2))(STACKS)

    surely_fused(loss_fn, STACKS, DOCUMENTS)
    assert_close(after_a_step(True), after_a_step(False), 1e-4)


def test_the_switch_prints_the_graph_after_each_pass(monkeypatch, capsys):
    monkeypatch.setenv("OPTAXEXT_PRINT_GRAPHS", "1")
    tx = optax.sgd(1.0)
    ox.train_step(loss_fn, tx).trace(STACKS, tx.init(STACKS), DOCUMENTS)
    stages = dict(text.split("\n", 1) for text in capsys.readouterr().err.split("== after ")[1:])
    assert "= optaxext_kernel(" in stages["fuse attention"]
    assert list(stages)[-1] == "order the updates"
