"""The loss, one training step and sampling, as functions of a model's structure and its parameters."""

import functools
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

import optaxext as ox

__all__ = ["loss", "make_train_step", "sample"]


@functools.partial(jax.jit, static_argnums=0)
def loss(graph: nnx.GraphDef, params: nnx.State, batch: np.ndarray | jax.Array) -> jax.Array:
    """The mean cross-entropy of each next byte, in nats."""
    logits = _logits(graph, params, batch[:, :-1])
    return optax.softmax_cross_entropy_with_integer_labels(logits, batch[:, 1:]).mean()


def make_train_step(
    graph: nnx.GraphDef, tx: optax.GradientTransformation, in_backward: bool | Literal["auto"] = "auto"
) -> jax.stages.Wrapped:
    """`ox.train_step` for this model: a jitted `(params, state, batch, **extra) -> (params, state, loss)`.

    It donates `params` and `state`, and passes `extra` on to `tx.update`, which must read it.
    """
    return ox.train_step(functools.partial(loss, graph), tx, in_backward=in_backward)


def sample(
    graph: nnx.GraphDef, params: nnx.State, prompt: bytes, length: int = 240, seed: int = 0, temperature: float = 0.7
) -> bytes:
    """`length` bytes that follow `prompt`. The model sees as many bytes at a time as the prompt has."""
    rng, text = np.random.default_rng(seed), bytearray(prompt)
    for _ in range(length):
        logits = np.asarray(_logits(graph, params, np.array([list(text[-len(prompt) :])], np.int32)))[0, -1]
        text.append(int(np.argmax(logits / temperature + rng.gumbel(size=logits.shape))))
    return bytes(text[len(prompt) :])


@functools.partial(jax.jit, static_argnums=0)
def _logits(graph: nnx.GraphDef, params: nnx.State, tokens: np.ndarray | jax.Array) -> jax.Array:
    # Half-precision weights are widened: CPUs have no fast arithmetic for them.
    return nnx.merge(graph, optax.tree.cast(params, jnp.float32))(tokens)
