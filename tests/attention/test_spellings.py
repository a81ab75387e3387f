"""Attention is found by what it means, and gives what the model gave. What only looks like it stays as it is."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import optaxext as ox
from tests.attention.tools import T, assert_close, check, normal, operands, sites, surely_fused

LOW = float(jnp.finfo(jnp.float32).min)
ROWS, COLUMNS = np.ogrid[:T, :T]
QKV = operands(2, T, 8)
softmax = jax.nn.softmax


def causal(scores, fill=LOW):
    return jnp.where(jnp.tri(*scores.shape[-2:], dtype=bool), scores, fill)


def weighted(weights_of):
    return lambda x, *others: weights_of(x[0] @ x[1].mT / 3, *x[3:], *others) @ x[2]


def by_hand(s):
    e = jnp.exp(s - s.max(-1, keepdims=True))
    return e / e.sum(-1, keepdims=True)


def with_sink_in_the_total(s, sink):
    shift = jnp.maximum(s.max(-1, keepdims=True), sink)
    e = jnp.exp(s - shift)
    return e / (e.sum(-1, keepdims=True) + jnp.exp(sink - shift))


def joined(first, second):
    return jnp.concatenate([jnp.broadcast_to(own, (2, T, own.shape[-1])) for own in (first, second)], -1)


WEIGHTS = {
    "no mask": softmax,
    "where": lambda s: softmax(causal(s)),
    "minus infinity": lambda s: softmax(causal(s, -jnp.inf)),
    "mask first": lambda s: softmax(causal(jnp.zeros((T, T)), -1e9) + s),
    "small fill": lambda s: softmax(s - 1e4 * (COLUMNS > ROWS)),
    "a fill that hides nothing": lambda s: softmax(causal(s, -3.0)),
    "window": lambda s: softmax(jnp.where(abs(jnp.arange(T)[:, None] - jnp.arange(T)) < 20, s, LOW)),
    "a slice of a larger mask": lambda s: softmax(jnp.where(jnp.tri(2 * T, dtype=bool)[9 : T + 9, :T], s, LOW)),
    "softmax's own where": lambda s: softmax(s, where=COLUMNS < ROWS - 100),
    "soft cap": lambda s: softmax(causal(2 * jnp.tanh(s / 2))),
    "soft cap after the mask": lambda s: softmax(2 * jnp.tanh(causal(s) / 2)),
    "a function with its own derivative": lambda s: softmax(causal(jax.nn.relu(s) + jax.nn.softplus(s))),
    "slopes": lambda s: softmax(causal(s + jnp.array([0.5, 2.0])[:, None, None] * (jnp.arange(T) - ROWS))),
    "by hand": lambda s: by_hand(causal(s)),
    "no maximum": lambda s: (e := jnp.exp(causal(s))) * (1 / e.sum(-1)[..., None]),
    "two maxima": lambda s: softmax(s - s.max(-1, keepdims=True)),
    "log_softmax": lambda s: jnp.exp(jax.nn.log_softmax(causal(s))),
    "logsumexp": lambda s: jnp.exp(causal(s) - jax.nn.logsumexp(causal(s), -1, keepdims=True)),
    "transposed": lambda s: softmax(causal(s).mT, -2).mT,
    "one more in the total": lambda s: (e := jnp.exp(causal(s))) / (1 + e.sum(-1, keepdims=True)),
    "masked afterwards": lambda s: softmax(s) * (COLUMNS <= ROWS),
}


@pytest.mark.parametrize("name", WEIGHTS)
def test_a_spelling_is_fused(name):
    check(weighted(WEIGHTS[name]), QKV)


LEARNED = {
    "bias": (lambda s, bias: softmax(causal(s + bias)), (2, T, T)),
    "bias of the keys": (lambda s, bias: softmax(causal(s + bias)), (T,)),
    "relative bias": (lambda s, table: softmax(s + table[np.clip(ROWS - COLUMNS, 0, 7)].transpose(2, 0, 1)), (8, 2)),
    "temperature": (lambda s, scale: softmax(causal(s * jnp.exp(scale))), ()),
    "gate": (lambda s, gate: softmax(causal(s)) * gate, (2, 1, T)),
    "a mask of the heads": (lambda s, mask: jnp.einsum("...hqk,h->...hqk", softmax(s), mask), (2,)),
    "a scale by einsum": (lambda s, scale: softmax(jnp.einsum("qh,hqk->hqk", scale, s)), (T, 2)),
    "sink last": (lambda s, sink: softmax(joined(causal(s), sink))[..., :-1], (2, 1, 1)),
    "sink first": (lambda s, sink: softmax(joined(sink, causal(s, -jnp.inf)))[..., 1:], (2, 1, 1)),
    "sink in the total": (lambda s, sink: with_sink_in_the_total(causal(s), sink), (2, 1, 1)),
}


@pytest.mark.parametrize("name", LEARNED)
def test_what_the_scores_read_gets_its_gradient(name):
    weights, shape = LEARNED[name]
    check(weighted(weights), (*QKV, normal(*shape)), tolerance=1e-4)


def late_total(x):
    s = causal(x[0] @ x[1].mT)
    e = jnp.exp(s - s.max(-1, keepdims=True))
    return jnp.einsum("hts,hsd->thd", e, x[2]) / e.sum(-1).T[..., None]


def merged_heads(x):
    q, k, v = (own.reshape(4, T, 4) for own in x)
    s = (q @ k.mT).reshape(2, 2, T, T) + causal(normal(2, 1, T, T))
    return softmax(s.reshape(4, T, T)) @ v


def grouped_rows(x):
    s = causal((x[0].reshape(2 * T, 8) @ x[1][0].T).reshape(2, T, T))
    return softmax(s).reshape(2 * T, T) @ x[2][0]


def image(x):
    q, k, v = (own[:, :256].reshape(2, 16, 16, 8) for own in x)
    s = jnp.einsum("bqc,bhwc->bqhw", q.reshape(2, 256, 8), k) + normal(16, 1)
    return jnp.einsum("bqhw,bhwc->bqc", softmax(s, (2, 3)), v)


LAYOUTS = {
    "divided after the second product": late_total,
    "heads merged with the batch": merged_heads,
    "heads merged with the queries": grouped_rows,
    "keys on two axes": image,
    "keys first": lambda x: jnp.einsum("hsd,hst->hdt", x[2], softmax(causal(x[1] @ x[0].mT), 1)),
    "one head of keys": lambda x: softmax(causal(x[0] @ x[1][0].T)) @ x[2][0],
    "one head of queries": lambda x: softmax(causal(x[0][0] @ x[1].mT)) @ x[2],
    "cross-attention": lambda x: softmax(x[0][:, :257] @ x[1][:, :263].mT) @ x[2][:, :263, :5],
    "vmap": lambda x: jax.vmap(lambda q, k, v: softmax(causal(q @ k.T)) @ v)(*x),
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_a_layout_is_fused(name):
    check(LAYOUTS[name], QKV)


KEY = jax.random.key(3)
DROPOUTS = {
    "where": lambda s, key: jnp.where(jax.random.bernoulli(key, 0.7, s.shape), softmax(causal(s)) / 0.7, 0),
    "shared by the heads": lambda s, key: softmax(causal(s)) * jax.random.bernoulli(key, 0.7, (1, T, T)),
    "a key for each head": lambda s, key: jax.vmap(lambda p, key: p * jax.random.bernoulli(key, 0.7, p.shape))(
        softmax(s), jax.random.split(key)
    ),
    "flat": lambda s, key: softmax(s) * jax.random.uniform(key, (2 * T * T,)).reshape(2, T, T),
    "another generator": lambda s, key: softmax(s) * jax.random.bernoulli(jax.random.key(1, impl="rbg"), 0.5, s.shape),
}


@pytest.mark.parametrize("name", DROPOUTS)
def test_dropout_keeps_its_bits(name):
    check(weighted(DROPOUTS[name]), QKV, KEY)


MASKED = {
    "where": lambda s, mask: softmax(jnp.where(mask, s, LOW)),
    "added": lambda s, mask: softmax(s + jnp.where(mask, 0, LOW)),
    "zeros afterwards": lambda s, mask: softmax(s, where=mask),
    "logsumexp": lambda s, mask: jnp.exp((own := jnp.where(mask, s, -1e30)) - jax.nn.logsumexp(own, -1, keepdims=True)),
}


@pytest.mark.parametrize("name", MASKED)
def test_a_row_with_no_visible_key_gives_what_the_model_gave(name):
    left_padded = (COLUMNS <= ROWS) & (np.array([0, 150])[:, None, None] <= COLUMNS)
    check(weighted(MASKED[name]), QKV, left_padded)


@pytest.mark.parametrize(("dtype", "fill"), [(jnp.float16, -65504), (jnp.bfloat16, -1e4)])
def test_a_fill_absorbs_the_scores_that_it_absorbs_in_half_precision(dtype, fill):
    """The first queries see no key, so the model gives them the mean of all values."""
    function, x = weighted(lambda s, added: softmax(s + added)), operands(2, T, 8, dtype=dtype)
    added = jnp.asarray(np.where((COLUMNS <= ROWS) & (COLUMNS >= 9), 0, fill), dtype)
    found = jax.jit(surely_fused(function, x, added))(x, added)
    assert_close(found[:, :9], function(x, added)[:, :9], 0.03)


def test_a_row_of_minus_infinity_is_nan_and_no_other_is():
    function, mask = weighted(lambda s, mask: softmax(jnp.where(mask, s, -jnp.inf))), COLUMNS > ROWS + 100
    found = jax.jit(surely_fused(function, QKV, mask))(QKV, mask)
    assert np.isnan(found[:, -101:]).all()
    assert_close(found[:, :-101], function(QKV, mask)[:, :-101])


def test_a_small_fill_does_not_hide_a_large_score():
    function = weighted(lambda s, mask: softmax(s - 1e4 * ~mask))
    x = (100 * QKV[0], 100 * QKV[1], QKV[2])
    mask = COLUMNS <= ROWS
    assert_close(jax.jit(surely_fused(function, x, mask))(x, mask), function(x, mask), 2e-2)


@settings(max_examples=8)
@given(st.lists(st.integers(0, T), min_size=4, max_size=4), st.integers(1, T))
def test_any_packing_and_window_gives_the_same(ends, window):
    documents = (np.arange(T) >= np.reshape(ends, (2, 2, 1))).sum(1)
    surely_fused(packed, QKV, documents, window)
    assert_close(PACKED[0](QKV, documents, window), PACKED[1](QKV, documents, window))


def packed(x, documents, window):
    visible = (documents[:, :, None] == documents[:, None]) & (window > ROWS - COLUMNS)
    return jnp.sum(softmax(causal(jnp.where(visible, x[0] @ x[1].mT, LOW))) @ x[2] * x[0])


PACKED = [jax.jit(jax.value_and_grad(own)) for own in (ox.fuse_attention(packed), packed)]


@pytest.mark.parametrize("is_argument", [False, True])
def test_hidden_blocks_are_not_computed(is_argument):
    """A NaN among the last values would reach the first queries as 0 * NaN."""
    function = weighted(lambda s, mask: softmax(jnp.where(mask if is_argument else COLUMNS <= ROWS, s, LOW)))
    x = (*QKV[:2], QKV[2].at[:, -1].set(jnp.nan))
    assert np.isnan(function(x, COLUMNS <= ROWS)[:, :64]).all()
    assert np.isfinite(jax.jit(ox.fuse_attention(function))(x, COLUMNS <= ROWS)[:, :64]).all()


@jax.custom_vjp
def straight_through(s):
    return softmax(s)


straight_through.defvjp(lambda s: (softmax(s), None), lambda _, cotangent: (cotangent,))

halved_gradient = jax.custom_jvp(softmax, nondiff_argnums=(1, 2))
halved_gradient.defjvp(lambda axis, where, primals, tangents: (softmax(*primals), tangents[0] / 2))

LOOKALIKES = {
    "softmax over the queries": lambda s: softmax(s, -2),
    "softmax over the heads": lambda s: softmax(s, 0),
    "the transposed weights": lambda s: softmax(s).mT,
    "another row's total": lambda s: jnp.exp(s) / jnp.exp(s).sum(-1)[:, None, :],
    "another row's maximum": lambda s: (e := jnp.exp(s - s.max(-1)[:, None, :])) / e.sum(-1, keepdims=True),
    "an epsilon": lambda s: (e := jnp.exp(s - s.max(-1, keepdims=True))) / (e.sum(-1, keepdims=True) + 0.5),
    "a constant total": lambda s: jnp.exp(s) / jax.lax.stop_gradient(jnp.exp(s).sum(-1, keepdims=True)),
    "no shift in the total": lambda s: jnp.exp(s - s.max(-1, keepdims=True)) / jnp.exp(s).sum(-1, keepdims=True),
    "other scores in the total": lambda s: jnp.exp(s) / jnp.exp(2 * s).sum(-1, keepdims=True),
    "symmetric scores": lambda s: softmax(s + s.mT),
    "squared weights": lambda s: softmax(s) ** 2,
    "weights times scores": lambda s: softmax(s) * s,
    "weights plus a constant": lambda s: softmax(s) + 0.01,
    "a floor": lambda s: jnp.where(COLUMNS <= ROWS, softmax(s), 0.01),
    "a threshold": lambda s: jnp.where((p := softmax(s)) > 0.01, p, 0),
    "quantised weights": lambda s: softmax(s).astype(jnp.float8_e4m3fn).astype(s.dtype),
    "normalised again": lambda s: (p := softmax(s) * (COLUMNS <= ROWS)) / p.sum(-1, keepdims=True),
    "mixed heads": lambda s: softmax(s)[::-1],
    "the best keys": lambda s: softmax(jnp.where(s >= jax.lax.top_k(s, 9)[0][..., -1:], s, LOW)),
    "the wrong column dropped": lambda s: softmax(joined(s, jnp.ones(1)))[..., 1:],
    "its own derivative": straight_through,
    "JAX's softmax with another derivative": lambda s: halved_gradient(s, -1, None),
}


@pytest.mark.parametrize("name", LOOKALIKES)
def test_a_lookalike_is_left_as_it_is(name):
    function = weighted(LOOKALIKES[name])
    assert {site.kernel for site in sites(function, QKV)} <= {None}
    assert str(jax.make_jaxpr(ox.fuse_attention(function))(QKV)) == str(jax.make_jaxpr(function)(QKV))


def test_weights_that_are_returned_stay_whole():
    def function(x):
        weights = softmax(x[0] @ x[1].mT)
        return weights @ x[2], weights

    (site,) = sites(function, QKV)
    assert site.kernel is None
    assert "used elsewhere" in site.reason


def test_values_that_differ_between_queries_are_left_as_they_are():
    """A dense mixture of experts weights each token's own values."""
    (site,) = sites(lambda x, outputs: jnp.einsum("te,ted->td", softmax(x @ x.T), outputs), QKV[0][0], normal(T, T, 2))
    assert site.kernel is None
    assert "as fast as written" in site.reason


def test_short_sequences_are_left_as_they_are():
    (site,) = sites(weighted(softmax), operands(2, 128, 8))
    assert site.kernel is None
    assert "128 queries and 128 keys" in site.reason
