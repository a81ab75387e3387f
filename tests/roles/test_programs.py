"""What `infer_axes` reads from plain JAX. Every expected role and axis is worked out from the program beside it."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax import lax
from jax.experimental import pallas as pl

import optaxext as ox
from optaxext import Axes

pytestmark = pytest.mark.lenient

X, TOKENS = jax.ShapeDtypeStruct((6, 8), jnp.float32), jax.ShapeDtypeStruct((6,), jnp.int32)
PLAIN, TRANSPOSED, STACKED = Axes(0, 1), Axes(1, 0), Axes(1, 2, stack=0)


def abstract(shapes):
    return {name: jax.ShapeDtypeStruct(shape, jnp.float32) for name, shape in shapes.items()}


def read(model, *args, **shapes):
    """The role and the axes of each leaf of `model(*args, **leaves)`, which a head follows."""

    def loss(params, *args):
        hidden = model(*args, **{name: params[name] for name in shapes})
        return jnp.sum(jnp.resize(hidden, (2, 4)) @ params["last"])

    axes = ox.infer_axes(loss, abstract(shapes | {"last": (4, 3)}), *args)
    assert (axes.roles["last"], axes["last"]) == ("head", PLAIN)
    return {name: (axes.roles[name], axes[name]) for name in shapes}


def dense(x, w):
    return jnp.tanh(x @ w)


def scanned(x, w, **options):
    return lax.scan(lambda x, w: (dense(x, w), None), x, w, **options)[0]


@jax.custom_vjp
def custom(x, w):
    return x @ w


custom.defvjp(lambda x, w: (x @ w, (x, w)), lambda kept, g: (g @ kept[1].T, kept[0].T @ g))


def conv(x, w, spec="HWIO", **options):
    return lax.conv_general_dilated(
        x.reshape(1, 4, 4, 3), w, (1, 1), "SAME", dimension_numbers=("NHWC", spec, "NHWC"), **options
    )


def sharded(x, w):
    mesh = jax.make_mesh((2,), ("d",), (jax.sharding.AxisType.Auto,))
    layer = lambda x, w: x @ lax.all_gather(w, "d", axis=1, tiled=True)  # noqa: E731
    return jax.shard_map(layer, mesh=mesh, in_specs=(jax.P("d"), jax.P(None, "d")), out_specs=jax.P("d"))(x, w)


def attend(q, k, v):
    return jnp.einsum("hts,shw->thw", jax.nn.softmax(jnp.einsum("thw,shw->hts", q, k)), v)


def rotate(x):
    first, second = jnp.split(x, 2, -1)
    return jnp.concatenate([first * 0.6 - second * 0.8, second * 0.6 + first * 0.8], -1)


def fused(x, w, sizes=(8, 8, 8), turn=lambda x: x):
    q, k, v = (own.reshape(6, -1, 4) for own in jnp.split(x @ w, np.cumsum(sizes)[:-1], -1))
    return attend(turn(q), *(jnp.broadcast_to(own, q.shape) for own in (turn(k), v)))


MATRICES = {
    "plain": (dense, (8, 5), PLAIN),
    "on the left": (lambda x, w: w @ x.T, (5, 8), TRANSPOSED),
    "cast and transposed": (lambda x, w: x.astype("bfloat16") @ w.astype("bfloat16").T, (5, 8), TRANSPOSED),
    "vmapped over the batch": (lambda x, w: jax.vmap(lambda x: w @ x)(x), (5, 8), TRANSPOSED),
    "one example": (lambda x, w: w @ x[0], (5, 8), TRANSPOSED),
    "into heads": (lambda x, w: jnp.einsum("td,dhw->thw", x, w), (8, 2, 4), Axes(0, (1, 2))),
    "heads first": (lambda x, w: attend(*[jnp.einsum("td,hdw->thw", x, w)] * 3), (2, 8, 4), Axes(1, (0, 2))),
    "out of heads": (lambda x, w: jnp.tensordot(x.reshape(6, 2, 4), w, 2), (2, 4, 5), Axes((0, 1), 2)),
    "flattened": (lambda x, w: x @ w.reshape(8, -1), (8, 2, 3), Axes(0, (1, 2))),
    "one head, flattened": (lambda x, w: x @ w.reshape(8, -1), (8, 1, 3), Axes(0, (1, 2))),
    "unflattened": (lambda x, w: jnp.einsum("td,dhw->thw", x, w.reshape(8, 2, 3)), (8, 6), PLAIN),
    "regrouped": (lambda x, w: jnp.einsum("td,dhw->thw", x, w.reshape(8, 2, 3)), (8, 3, 2), Axes(0, (1, 2))),
    "one column": (lambda x, w: x @ w[:, 0], (8, 1), PLAIN),
    "in calls": (jax.jit(jax.checkpoint(custom)), (8, 5), PLAIN),
    "tiled": (lambda x, w: ox.tile(ox.remat_layers(lambda w, x: x @ w), 64)(w, x), (8, 5), PLAIN),
    "in a branch": (lambda x, w: lax.cond(x.sum() > 0, dense, lambda x, w: x, x, w), (8, 8), PLAIN),
    "in a shard_map": (sharded, (8, 4), PLAIN),
    "masked": (lambda x, w: x @ (w * (x.T @ jnp.ones((6, 5)) > 0)[:, :1]), (8, 5), PLAIN),
    "normalised": (lambda x, w: x @ (w / jnp.linalg.norm(w, axis=0)), (8, 5), PLAIN),
    "rounded": (lambda x, w: x @ (w + lax.stop_gradient(jnp.round(w) - w)), (8, 5), PLAIN),
    "regularised": (lambda x, w: x @ w + jnp.sum(w**2) + jnp.sum((w.T @ w - jnp.eye(5)) ** 2), (8, 5), PLAIN),
    "spectrally normalised": (lambda x, w: x @ w / (x[0] @ w @ (w.T @ (w @ x[1, :5]))), (8, 5), PLAIN),
    "in a gradient": (lambda x, w: jax.grad(lambda x: jnp.sum(dense(x, w)))(x), (8, 5), PLAIN),
    "shared by a loop": (lambda x, w: lax.fori_loop(0, 3, lambda _, x: dense(x, w), x), (8, 8), PLAIN),
    "convolution": (conv, (7, 7, 3, 64), Axes((0, 1, 2), 3)),
    "pointwise convolution": (conv, (1, 1, 3, 5), Axes((0, 1, 2), 3)),
    "depthwise convolution": (functools.partial(conv, feature_group_count=3), (3, 3, 1, 3), Axes((0, 1, 2), 3)),
    "PyTorch's convolution": (functools.partial(conv, spec="OIHW"), (5, 3, 3, 3), Axes((1, 2, 3), 0)),
    "vmapped convolution": (jax.vmap(conv, (None, 0)), (2, 3, 3, 3, 5), Axes((1, 2, 3), 4, stack=0)),
    "scanned": (scanned, (3, 8, 8), STACKED),
    "one scanned layer": (scanned, (1, 8, 8), STACKED),
    "scanned backwards": (lambda x, w: scanned(x, w[::-1][1:], reverse=True), (3, 8, 8), STACKED),
    "scanned in another order": (lambda x, w: scanned(x, w[jnp.array([2, 0, 1])]), (3, 8, 8), STACKED),
    "scanned on axis 1": (lambda x, w: scanned(x, jnp.moveaxis(w, 1, 0)), (8, 3, 8), Axes(0, 2, stack=1)),
    "scanned in blocks": (
        lambda x, w: lax.scan(lambda x, w: (scanned(x, w), 0), x, w.reshape(2, 3, 8, 8))[0],
        (6, 8, 8),
        STACKED,
    ),
    "nested scans": (
        lambda x, w: lax.scan(lambda x, w: (scanned(x, w), 0), x, w)[0],
        (2, 3, 8, 8),
        Axes(2, 3, stack=(0, 1)),
    ),
    "scanned and averaged": (lambda x, w: scanned(x, w) @ w.mean(0) @ w[0], (3, 8, 8), STACKED),
    "indexed": (lambda x, w: functools.reduce(dense, w, x), (3, 8, 8), STACKED),
    "indexed in a loop": (lambda x, w: lax.fori_loop(0, 3, lambda at, x: dense(x, w[at]), x), (3, 8, 8), STACKED),
    "indexed in a while": (
        lambda x, w: lax.while_loop(lambda c: c[0] < 3, lambda c: (c[0] + 1, dense(c[1], w[c[0]])), (0, x))[1],
        (3, 8, 8),
        STACKED,
    ),
    "vmapped": (jax.vmap(dense, (None, 0)), (3, 8, 5), STACKED),
    "vmapped in a jit": (jax.vmap(jax.jit(dense), (None, 0)), (3, 8, 5), STACKED),
    "vmapped on axis 1": (lambda x, w: jax.vmap(dense, (0, 1))(x.reshape(3, 2, 8), w), (8, 3, 5), Axes(0, 2, stack=1)),
    "batched experts": (lambda x, w: jnp.einsum("ecd,edf->ecf", x.reshape(3, 2, 8), w), (3, 8, 5), STACKED),
    "gathered experts": (lambda x, w: jnp.einsum("td,tdf->tf", x, w[x.argmax(1)]), (8, 8, 5), STACKED),
    "ragged experts": (lambda x, w: lax.ragged_dot(x, w, jnp.array([2, 2, 2])), (3, 8, 5), STACKED),
    "fused": (fused, (8, 24), Axes(0, 1, parts=(8, 8, 8))),
    "fused and transposed": (lambda x, w: fused(x, w.T), (24, 8), Axes(1, 0, parts=(8, 8, 8))),
    "fused, with one rotated key": (
        functools.partial(fused, sizes=(8, 4, 4), turn=rotate),
        (8, 16),
        Axes(0, 1, parts=(8, 4, 4)),
    ),
    "fused, by a reshape": (
        lambda x, w: attend(*(x @ w + 1).reshape(6, 3, 2, 4).swapaxes(0, 1)),
        (8, 24),
        Axes(0, 1, parts=(8, 8, 8)),
    ),
    "fused along heads": (
        lambda x, w: attend(*jnp.split(jnp.einsum("td,dhw->thw", x, w), 3, 1)),
        (8, 6, 4),
        Axes(0, (1, 2), parts=(8, 8, 8)),
    ),
    "fused within each head": (lambda x, w: attend(*jnp.split((x @ w).reshape(6, 2, 12), 3, -1)), (8, 24), PLAIN),
    "split twice": (
        lambda x, w: (y := x @ w)[:, :2].sum() * math.prod(jnp.split(y[:, 2:], 2, 1)),
        (8, 10),
        Axes(0, 1, parts=(2, 4, 4)),
    ),
    "a sliced kernel": (lambda x, w: jax.nn.silu(x @ w[:, :5]) * (x @ w[:, 5:]), (8, 10), Axes(0, 1, parts=(5, 5))),
    "a scanned gate": (
        lambda x, w: lax.scan(lambda x, w: (jax.nn.glu(x @ w), None), x, w)[0],
        (3, 8, 16),
        Axes(1, 2, stack=0, parts=(8, 8)),
    ),
    "only rotated": (lambda x, w: rotate(x @ w), (8, 4), PLAIN),
    "only cropped": (lambda x, w: (x @ w)[:, :3], (8, 5), PLAIN),
    "split along tokens": (lambda x, w: math.prod(jnp.split(x @ w, 2)), (8, 6), PLAIN),
}


@pytest.mark.parametrize(("model", "shape", "axes"), MATRICES.values(), ids=MATRICES)
def test_a_matrix(model, shape, axes):
    assert read(lambda x, w: model(x, w), X, w=shape) == {"w": ("matrix", axes)}


OTHERS = {
    "indexed": (lambda x, t, w: w[t], (9, 8), "embedding", PLAIN),
    "taken": (lambda x, t, w: jnp.take(w.astype("bfloat16") * 2, t, axis=1), (8, 9), "embedding", TRANSPOSED),
    "one-hot": (lambda x, t, w: jax.nn.one_hot(t, 9) @ w, (9, 8), "embedding", PLAIN),
    "one-hot by an identity": (lambda x, t, w: jnp.eye(9)[t] @ w, (9, 8), "embedding", PLAIN),
    "one token at a time": (lambda x, t, w: lax.map(lambda t: w[t], t), (9, 8), "embedding", PLAIN),
    "vmapped lookup": (lambda x, t, w: jax.vmap(lambda t: w[t])(t), (9, 8), "embedding", PLAIN),
    "tied": (lambda x, t, w: jnp.tanh(w[t]) @ w.T, (9, 8), "embedding", PLAIN),
    "a table in each layer": (
        lambda x, t, w: lax.scan(lambda x, w: (x + w[t], 0), x, w)[0],
        (3, 9, 8),
        "embedding",
        STACKED,
    ),
    "positions": (lambda x, t, w: x[None] + w[:6], (9, 8), "embedding", PLAIN),
    "positions of one example": (lambda x, t, w: x + w, (6, 8), "embedding", PLAIN),
    "positions by index": (lambda x, t, w: x + w[jnp.arange(6)], (9, 8), "embedding", PLAIN),
    "positions with a batch axis": (lambda x, t, w: jnp.stack([x, x]) + w, (1, 6, 8), "embedding", Axes((0, 1), 2)),
    "relative positions": (
        lambda x, t, w: jnp.einsum("td,tsd->ts", x, w[np.ones((6, 6), int)]),
        (9, 8),
        "embedding",
        PLAIN,
    ),
    "resized positions": (
        lambda x, t, w: x + jax.image.resize(w.reshape(1, 4, 4, 8), (1, 2, 3, 8), "cubic").reshape(6, 8),
        (1, 16, 8),
        "embedding",
        Axes((0, 1), 2),
    ),
    "a prompt": (lambda x, t, w: jnp.concatenate([w, x]), (4, 8), "embedding", PLAIN),
    "a bias": (lambda x, t, w: x + w, (8,), "vector", Axes()),
    "a scalar": (lambda x, t, w: x * jnp.exp(w), (), "vector", Axes()),
    "a class token": (lambda x, t, w: jnp.concatenate([w[0], x]), (1, 1, 8), "vector", Axes()),
    "a tiled class token": (
        lambda x, t, w: jnp.hstack([jnp.tile(w, (6, 1, 1)), x[:, None]]),
        (1, 1, 8),
        "vector",
        Axes(),
    ),
    "a scale by einsum": (lambda x, t, w: jnp.einsum("td,d->td", x, w), (8,), "vector", Axes()),
    "a scale for each head": (lambda x, t, w: x.reshape(6, 2, 4) * w, (2, 4), "vector", Axes(factored=False)),
    "scanned scales": (
        lambda x, t, w: lax.scan(lambda x, w: (x * (1 + w), 0), x, w)[0],
        (3, 8),
        "vector",
        Axes(stack=0),
    ),
    "indexed biases": (
        lambda x, t, w: lax.fori_loop(0, 3, lambda at, x: x + w[at], x),
        (3, 8),
        "vector",
        Axes(stack=0),
    ),
    "unread": (lambda x, t, w: x, (8, 8), "unused", Axes()),
    "read in vain": (lambda x, t, w: lax.scan(lambda x, w: (x, x @ w), x, w)[0], (3, 8, 8), "unused", Axes()),
    "empty": (lambda x, t, w: x + jnp.sum(x @ w), (8, 0), "unused", Axes()),
}


@pytest.mark.parametrize(("model", "shape", "role", "axes"), OTHERS.values(), ids=OTHERS)
def test_a_leaf_that_is_no_matrix(model, shape, role, axes):
    assert read(model, X, TOKENS, w=shape) == {"w": (role, axes)}


@given(st.data())
@settings(max_examples=40)
def test_any_rearrangement_of_a_stack_is_seen_through(data):
    kinds = [
        kind
        for kind, least in (("stack", 0), ("rows", 1), ("cols", 1))
        for _ in range(data.draw(st.integers(least, 2)))
    ]
    kinds = data.draw(st.permutations(kinds))
    shape = tuple(data.draw(st.integers(2, 5)) for _ in kinds)
    axes = {kind: tuple(at for at, own in enumerate(kinds) if own == kind) for kind in ("stack", "rows", "cols")}
    order = [at for own in axes.values() for at in data.draw(st.permutations(own))]
    sizes = [math.prod(shape[at] for at in own) for own in axes.values()]
    wrap = data.draw(st.sampled_from([jax.jit, jax.checkpoint, lambda same: same]))

    def model(x, w):
        layers = wrap(lambda w: w.transpose(order).astype("bfloat16").reshape(sizes))(w)
        return lax.map(wrap(lambda w: jnp.resize(x, (6, sizes[1])) @ w), layers)

    expected = Axes(**{kind: own[0] if len(own) == 1 else own for kind, own in axes.items()})
    assert read(model, X, w=shape) == {"w": ("matrix", expected)}


def test_a_bias_split_into_heads_is_no_table():
    found = read(lambda x, w, b: (x @ w).reshape(6, 2, 4) + b, X, w=(8, 8), b=(2, 4))
    assert found["b"] == ("vector", Axes(factored=False))


@pytest.mark.parametrize("batch", [1, 2])
def test_learned_queries_are_a_table_and_their_kernel_one_matrix(batch):
    def pool(x, latents, w, b):
        queries = jnp.einsum("bnd,dhw->bnhw", jnp.tile(latents, (batch, 1, 1)), w) + b
        keys = x.reshape(batch, -1, 2, 4)
        return jax.nn.dot_product_attention(queries, keys, keys)

    assert read(pool, X, latents=(1, 5, 8), w=(8, 2, 4), b=(2, 4)) == {
        "latents": ("embedding", Axes((0, 1), 2)),
        "w": ("matrix", Axes(0, (1, 2))),
        "b": ("vector", Axes(factored=False)),
    }


def test_joined_kernels_keep_their_own_axes():
    found = read(lambda x, a, b: scanned(x @ jnp.hstack([a, a]), jnp.stack([b, b])), X, a=(8, 4), b=(8, 8))
    assert found == {"a": ("matrix", PLAIN), "b": ("matrix", PLAIN)}


@pytest.mark.parametrize("lora", [lambda x, w, a, b: x @ w + x @ a @ b, lambda x, w, a, b: x @ (w + 2 * a @ b)])
def test_adapters_of_a_frozen_weight_are_matrices(lora):
    def loss(params, frozen, x):
        return jnp.sum(jnp.tanh(lora(x, frozen["w"], **params)) @ frozen["head"])

    axes = ox.infer_axes(loss, abstract({"a": (8, 2), "b": (2, 5)}), abstract({"w": (8, 5), "head": (5, 3)}), X)
    assert axes == {"a": PLAIN, "b": PLAIN}
    assert axes.roles == {"a": "matrix", "b": "matrix"}


@pytest.mark.parametrize(
    "mix",
    [
        lambda gates, hidden, down: jnp.einsum("te,ted->td", gates, jnp.einsum("tef,efd->ted", hidden, down)),
        lambda gates, hidden, down: jnp.einsum("tef,efd->td", gates[..., None] * hidden, down),
    ],
)
def test_experts_that_share_their_input_are_a_stack(mix):
    def model(x, router, up, bias, down):
        return mix(jax.nn.softmax(x @ router), jax.nn.gelu(jnp.einsum("td,edf->tef", x, up) + bias), down)

    assert read(model, X, router=(8, 3), up=(3, 8, 5), bias=(3, 5), down=(3, 5, 8)) == {
        "router": ("matrix", PLAIN),
        "up": ("matrix", STACKED),
        "bias": ("vector", Axes(stack=0)),
        "down": ("matrix", STACKED),
    }


def test_an_ensemble_is_a_stack_throughout():
    def member(p, tokens):
        return jnp.sum(dense(p["table"][tokens] * p["scale"], p["w"]) @ p["out"] + p["bias"])

    params = abstract({"table": (3, 9, 8), "scale": (3, 8), "w": (3, 8, 5), "out": (3, 5, 2), "bias": (3, 2)})
    axes = ox.infer_axes(lambda p, tokens: jax.vmap(member, (0, None))(p, tokens).sum(), params, TOKENS)
    assert axes == {"table": STACKED, "w": STACKED, "out": STACKED, "scale": Axes(stack=0), "bias": Axes(stack=0)}
    assert axes.roles == {"table": "embedding", "w": "matrix", "out": "head", "scale": "vector", "bias": "vector"}


def recurrent(p, x):
    def cell(state, x):
        return (state := jnp.tanh(state @ p["a"] + x)), state @ p["b"]

    return lax.scan(cell, x[0], x)[1].sum()


def greedy(p, x):
    def cell(x, _):
        return jax.nn.one_hot((logits := dense(x, p["a"]) @ p["b"]).argmax(-1), 8) * x, logits

    return lax.scan(cell, x, length=3)[1].sum()


HEADS = {
    "two heads": (lambda p, x: jnp.sum(x @ p["a"]) + jnp.sum(x @ p["b"]), "head head"),
    "a residual path": (lambda p, x: jnp.sum((h := x + x @ p["a"]) + h @ p["b"]), "matrix head"),
    "called twice": (lambda p, x: jnp.sum(x @ p["a"] @ p["b"]) - jnp.sum(2 * x @ p["a"] @ p["b"]), "matrix head"),
    "pooled over tokens": (lambda p, x: jnp.sum(x.T @ (x @ p["a"] @ p["b"])), "matrix head"),
    "against labels": (lambda p, x: jnp.einsum("tv,tv->", x @ p["a"] @ p["b"], x), "matrix head"),
    "recurrent": (recurrent, "matrix head"),
    "greedy decoding": (greedy, "matrix head"),
    "a loop with no head": (lambda p, x: scanned(x, jnp.stack([p["a"], p["b"]])).sum(), "matrix matrix"),
    "a probe in aux": (lambda p, x: (jnp.sum(y := x @ p["a"]), {"probe": y @ p["b"], "note": "text"}), "head unused"),
}


@pytest.mark.parametrize(("loss", "roles"), HEADS.values(), ids=HEADS)
def test_a_head_reaches_the_loss_through_no_other_matrix(loss, roles):
    assert list(ox.infer_axes(loss, abstract({"a": (8, 8), "b": (8, 8)}), X).roles.values()) == roles.split()


def kernel(x, w):
    def body(x, w, out):
        out[...] = x[...] @ w[...]

    return pl.pallas_call(body, out_shape=X, interpret=True)(x, w)


UNCLEAR = {
    "transposed too": (lambda x, w: dense(x, w) @ w.T, "both with rows=0, cols=1 and with rows=1, cols=0"),
    "in a kernel": (kernel, "only inside pallas_call"),
    "in a callback": (lambda x, w: jax.pure_callback(np.matmul, X, x, w), "only inside pure_callback"),
    "scrambled": (lambda x, w: x[:, :4] @ w.reshape(4, 16), "holds both rows and columns"),
}


@pytest.mark.parametrize(("model", "why"), UNCLEAR.values(), ids=UNCLEAR)
def test_an_unclear_leaf_gets_the_default_and_a_warning(model, why):
    def both(x, first, w, embedding):
        return model(x @ first, w) + model(x, embedding)

    with pytest.warns(ox.SetupWarning, match=f'"embedding", "w": .*{why}') as caught:
        found = read(both, X, first=(8, 8), w=(8, 8), embedding=(8, 8))
    assert len(caught) == 1
    role = "unknown" if "only inside" in why else "matrix"  # whatever its name
    assert found == {"first": ("matrix", PLAIN), "w": (role, Axes()), "embedding": (role, Axes())}


def test_a_kernel_beside_a_product_raises_no_doubt():
    assert read(lambda x, w: kernel(x, w) + x @ w, X, w=(8, 8)) == {"w": ("matrix", PLAIN)}


def test_layers_that_are_stored_as_one_matrix_get_a_warning():
    with pytest.warns(ox.SetupWarning, match='"w": .*both layers and rows'):
        assert read(lambda x, w: scanned(x, w.reshape(3, 8, 8)), X, w=(24, 8)) == {"w": ("matrix", Axes())}


def test_the_bias_of_a_norm_over_two_axes_is_no_table_of_positions():
    def normed(x, scale, bias, positions):
        x = jnp.stack([x, -x])
        return (x - x.mean()) * (lax.rsqrt(x.var((1, 2), keepdims=True)) * scale[None]) + bias[None] + positions[None]

    vector, shape = ("vector", Axes(factored=False)), (6, 8)
    found = read(normed, X, scale=shape, bias=shape, positions=shape)
    assert found == {"scale": vector, "bias": vector, "positions": ("embedding", PLAIN)}
