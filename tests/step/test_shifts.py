"""Logits go by tiles although their tokens are sliced, padded, joined or updated, and an argmax needs whole rows."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax
from jax.sharding import AxisType

import optaxext as ox
from optaxext._program.costs import product_flops
from optaxext._program.graph import Graph
from optaxext._program.versions import without_dead_code
from optaxext._rewrite.tile_shifts import remove_shifts
from optaxext._rewrite.tiles import inline_calls
from tests.helpers import assert_close
from tests.step.test_transforms import run_both
from tests.step.tools import slow_but, weights

BATCH, TOKENS, WORDS = 2, 256, 1024
LOGITS_BYTES = 4 * BATCH * TOKENS * WORDS
TILE = LOGITS_BYTES // 64

SHIFTS = {
    "without the last": lambda z: z[:, :-1],
    "without the first and the padded words": lambda z: z[:, 1:, :1009],
    "flattened": lambda z: z[:, :-1].reshape(1, -1, WORDS),
    "capped": lambda z: (3 * jnp.tanh(z / 3))[:, :-1] / 0.7,
    "the completion": lambda z: z[:, -101:-1],
    "every other": lambda z: z[:, ::2],
    "listed tokens": lambda z: z[:, np.arange(200) * 7 % TOKENS],
    "listed tokens after a slice": lambda z: z[:, 1:][:, np.arange(200) * 7 % (TOKENS - 1)],
    "reversed": lambda z: z[:, ::-1],
    "rolled": lambda z: jnp.roll(z, 3, 1),
    "rolled by a traced number": lambda z: jnp.roll(z, jnp.int32(3) + 2, 1),
    "differences": lambda z: z[:, 1:] - z[:, :-1],
    "split": lambda z: jnp.subtract(*jnp.split(z, 2, 1)),
    "padded": lambda z: jnp.pad(z, [(0, 0), (2, 5), (0, 3)], constant_values=-1.0),
    "joined": lambda z: jnp.concatenate([jnp.tanh(z[:, :90]), z[:, 80:]], 1),
    "words set": lambda z: z.at[..., 1009:].set(-1e9),
    "listed words set": lambda z: z.at[..., np.array([3, 900])].set(-1e9),
    "tokens set": lambda z: z.at[:, 10:200].set(0.0),
    "tokens added to": lambda z: z.at[:, 10:200].add(z[:, :190]),
    "a dynamic window": lambda z: lax.dynamic_slice_in_dim(z, jnp.int32(7) + 1, 200, 1),
    "a dynamic update": lambda z: lax.dynamic_update_slice_in_dim(z, z[:, :150] / 2, jnp.int32(7) + 1, 1),
    "dropout after": lambda z: z[:, 1:] * jax.random.bernoulli(jax.random.key(0), 0.9, z[:, 1:].shape),
    "dropout before": lambda z: (z * jax.random.bernoulli(jax.random.key(0), 0.9, z.shape))[:, -100:],
    "positions after": lambda z: z[:, 3:] * lax.broadcasted_iota(z.dtype, z[:, 3:].shape, 1) / TOKENS,
}


def loss_and_accuracy(shift):
    def loss(params):
        logits = shift(params["hidden"] @ params["head"])
        labels = np.arange(np.prod(logits.shape[:2]), dtype=np.int32).reshape(logits.shape[:2]) % 1000
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, labels)
        return losses.mean(), jnp.mean(logits.argmax(-1) < 500)

    return loss


def head_params():
    return weights({"hidden": (BATCH, TOKENS, 4), "head": (4, WORDS)})


@pytest.mark.parametrize("name", slow_but(SHIFTS, "without the first and the padded words", "tokens set"))
def test_shifted_logits_never_exist_whole(name):
    loss, params = loss_and_accuracy(SHIFTS[name]), head_params()
    tiled, plain = (jax.jit(jax.value_and_grad(each, has_aux=True)) for each in (ox.tile(loss, TILE), loss))
    compiled = tiled.lower(params).compile()
    assert_close(compiled(params), plain(params), rtol=2e-4, atol=1e-7)
    assert compiled.memory_analysis().temp_size_in_bytes < LOGITS_BYTES / 4


def step_graph(loss):
    closed = jax.make_jaxpr(jax.value_and_grad(loss, has_aux=True))(head_params())
    return inline_calls(Graph.of(without_dead_code(closed)))


def test_a_slice_that_trims_the_tokens_adds_no_product():
    graph = step_graph(loss_and_accuracy(SHIFTS["capped"]))
    unshifted = remove_shifts(graph, TILE)
    assert all(op.name not in ("slice", "pad") or op.outputs[0].nbytes < TILE for op in unshifted.ops)
    assert sum(map(product_flops, unshifted.ops)) == 3 * 2 * BATCH * TOKENS * 4 * WORDS


def test_slices_of_the_features_are_left_alone():
    graph = step_graph(loss_and_accuracy(lambda z: jnp.concatenate([-z[..., 512:], z[..., :512]], -1)))
    assert remove_shifts(graph, TILE) is graph


def test_a_nan_in_a_row_that_is_cut_off_stays_out_of_the_loss():
    loss, params = loss_and_accuracy(SHIFTS["without the last"]), head_params()
    params["hidden"] = params["hidden"].at[:, -1].set(jnp.nan)

    def of_hidden(loss):
        return lambda params: jax.value_and_grad(lambda hidden: loss(params | {"hidden": hidden})[0])(params["hidden"])

    assert np.isfinite(of_hidden(loss)(params)[1]).all()
    run_both(of_hidden(ox.tile(loss, TILE)), of_hidden(loss), params)


@pytest.mark.parametrize("kind", slow_but([AxisType.Explicit, AxisType.Auto], AxisType.Explicit))
def test_a_sharded_batch_is_shifted_too(kind):
    def loss(params):
        logits = (params["hidden"] @ params["head"])[:, :-1]
        return jax.nn.logsumexp(logits, -1).mean(), jnp.mean(logits.argmax(-1) < 500)

    with jax.set_mesh(jax.make_mesh((2,), ("data",), (kind,))):
        params = jax.device_put(head_params(), {"hidden": jax.P("data"), "head": jax.P()})
        tiled, plain = (jax.value_and_grad(each, has_aux=True) for each in (ox.tile(loss, TILE), loss))
        assert run_both(tiled, plain, params) < 0.15
