"""A decoder-only Transformer over bytes, in Flax NNX."""

import dataclasses
import math

import jax
import jax.numpy as jnp
from flax import nnx

from optaxext.demo.data import CONTEXT

__all__ = ["LanguageModel", "Size", "init_model"]

_BYTES = 256


@dataclasses.dataclass(frozen=True)
class Size:
    """The default width is the least at which Adafactor factors a matrix."""

    width: int = 128
    layers: int = 2
    heads: int = 4
    context: int = CONTEXT


class Attention(nnx.Module):
    """Causal self-attention."""

    def __init__(self, size: Size, rngs: nnx.Rngs) -> None:
        self.heads = size.heads
        self.qkv = _linear(size.width, 3 * size.width, rngs)
        self.out = _linear(size.width, size.width, rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        batch, length, _ = x.shape
        query, key, value = self.qkv(x).reshape(batch, length, 3, self.heads, -1).transpose(2, 0, 3, 1, 4)
        scores = query @ key.mT / math.sqrt(query.shape[-1])
        weights = jax.nn.softmax(scores + _distance_penalty(self.heads, length).astype(x.dtype))
        return self.out((weights @ value).swapaxes(1, 2).reshape(x.shape))


class Layer(nnx.Module):
    """Attention and a feed-forward network, each behind a norm and beside a residual path."""

    def __init__(self, size: Size, rngs: nnx.Rngs) -> None:
        self.attention_norm = nnx.LayerNorm(size.width, rngs=rngs)
        self.attention = Attention(size, rngs)
        self.mlp_norm = nnx.LayerNorm(size.width, rngs=rngs)
        self.up = _linear(size.width, 4 * size.width, rngs)
        self.down = _linear(4 * size.width, size.width, rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        x += self.attention(self.attention_norm(x))
        return x + self.down(jax.nn.relu(self.up(self.mlp_norm(x))))


class Encoder(nnx.Module):
    def __init__(self, size: Size, rngs: nnx.Rngs) -> None:
        self.layers = nnx.List([Layer(size, rngs) for _ in range(size.layers)])

    def __call__(self, x: jax.Array) -> jax.Array:
        for layer in self.layers:
            x = layer(x)
        return x


class LanguageModel(nnx.Module):
    """Maps bytes of shape (batch, length) to the logits of each next byte, (batch, length, 256)."""

    def __init__(self, size: Size, rngs: nnx.Rngs) -> None:
        self.embed = nnx.Embed(_BYTES, size.width, embedding_init=nnx.initializers.normal(1.0), rngs=rngs)
        self.position = nnx.Embed(size.context, size.width, embedding_init=nnx.initializers.normal(0.1), rngs=rngs)
        self.encoder = Encoder(size, rngs)
        self.norm = nnx.LayerNorm(size.width, rngs=rngs)
        self.head = _linear(size.width, _BYTES, rngs, use_bias=True)

    def __call__(self, tokens: jax.Array) -> jax.Array:
        x = self.embed(tokens) + self.position(jnp.arange(tokens.shape[1])[None])
        return self.head(self.norm(self.encoder(x)))


def init_model(size: Size | None = None, seed: int = 0) -> tuple[nnx.GraphDef[LanguageModel], nnx.State]:
    """A new model, split into its structure and its parameters. `nnx.merge` joins them again."""
    return nnx.split(LanguageModel(size or Size(), nnx.Rngs(seed)))


def _linear(inputs: int, outputs: int, rngs: nnx.Rngs, use_bias: bool = False) -> nnx.Linear:
    init = nnx.initializers.normal(inputs**-0.5)
    return nnx.Linear(inputs, outputs, use_bias=use_bias, kernel_init=init, rngs=rngs)


def _distance_penalty(heads: int, length: int) -> jax.Array:
    """The causal mask, and a preference for near bytes (as in ALiBi) that a short run has no time to learn."""
    positions = jnp.arange(length, dtype=jnp.float32)
    distance = (positions[:, None] - positions[None, :])[None, None]
    slopes = 2.0 ** (1 - 6 * jnp.arange(heads, dtype=jnp.float32) / heads)
    return jnp.where(distance >= 0, -slopes[None, :, None, None] * distance, -jnp.inf)
