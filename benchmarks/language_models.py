"""A Llama-style decoder in Linen as people first write one: whole attention scores, whole logits and no remat."""

import dataclasses
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax


@dataclasses.dataclass(frozen=True)
class Decoder:
    """The sizes and types. `remat`, `loss_chunks` and the attention "cudnn" are what an expert adds by hand.

    `attention` is "einsum", or an implementation of `jax.nn.dot_product_attention`. If `packed`, token 0 starts a
    document, and no token sees another document.
    """

    layers: int
    width: int
    heads: int
    key_heads: int
    head_width: int
    hidden: int
    vocabulary: int
    tied: bool
    weights: Any = jnp.float32
    compute: Any = jnp.float32
    scanned: bool = True
    remat: bool = False
    loss_chunks: int = 1
    attention: str = "einsum"
    packed: bool = False

    def but(self, **changes: Any) -> "Decoder":
        return dataclasses.replace(self, **changes)

    def loss(self, params: Any, batch: jax.Array) -> jax.Array:
        hidden, labels = Trunk(self).apply({"params": params}, batch[:, :-1]), batch[:, 1:]
        head = (params["embed"]["embedding"].T if self.tied else params["head"]).astype(self.compute)

        def mean_loss(hidden: jax.Array, labels: jax.Array) -> jax.Array:
            logits = (hidden @ head).astype(jnp.float32)
            return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

        if self.loss_chunks == 1:
            return mean_loss(hidden, labels)
        chunks = hidden.reshape(self.loss_chunks, -1, self.width), labels.reshape(self.loss_chunks, -1)
        return jax.lax.map(lambda chunk: jax.checkpoint(mean_loss)(*chunk), chunks).mean()

    def init(self, key: jax.Array) -> Any:
        return Trunk(self).init(key, jnp.zeros((1, 2), jnp.int32))["params"]

    def abstract_inputs(self, sequences: int, length: int) -> tuple[Any, jax.ShapeDtypeStruct]:
        """The parameters and one batch."""
        return jax.eval_shape(self.init, jax.random.key(0)), jax.ShapeDtypeStruct((sequences, length + 1), jnp.int32)


LLAMA_1B = Decoder(16, 2048, 32, 8, 64, 8192, 128_256, tied=True)
LLAMA_8B = Decoder(32, 4096, 32, 8, 128, 14_336, 128_256, tied=False)
LLAMA_70B = Decoder(80, 8192, 64, 8, 128, 28_672, 128_256, tied=False)
SMOLLM2 = Decoder(30, 576, 9, 3, 64, 1536, 49_152, tied=True)
GEMMA_1B = Decoder(26, 1152, 4, 1, 256, 6912, 262_144, tied=True)


def _rotated(x: jax.Array) -> jax.Array:
    half = x.shape[-1] // 2
    angles = (
        jnp.arange(x.shape[1], dtype=jnp.float32)[None, :, None, None]
        * 5e5 ** -jnp.linspace(0, 1, half)[None, None, None]
    )
    cos, sin, (first, second) = jnp.cos(angles), jnp.sin(angles), jnp.split(x.astype(jnp.float32), 2, -1)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], -1).astype(x.dtype)


def _attention(query: jax.Array, key: jax.Array, value: jax.Array, mask: jax.Array | None, kind: Any) -> jax.Array:
    if kind != "einsum":
        return jax.nn.dot_product_attention(query, key, value, mask=mask, is_causal=True, implementation=kind)
    key, value = (jnp.repeat(own, query.shape[2] // own.shape[2], 2) for own in (key, value))
    scores = jnp.einsum("bqhd,bkhd->bhqk", query, key).astype(jnp.float32) * query.shape[-1] ** -0.5
    causal = jnp.tri(query.shape[1], dtype=bool)[None, None]
    scores = jnp.where(causal if mask is None else causal & mask, scores, -1e30)
    return jnp.einsum("bhqk,bkhd->bqhd", jax.nn.softmax(scores).astype(value.dtype), value)


class Layer(nn.Module):
    sizes: Decoder

    @nn.compact
    def __call__(self, x: jax.Array, mask: jax.Array | None) -> tuple[jax.Array, None]:
        sizes, types = self.sizes, {"dtype": self.sizes.compute, "param_dtype": self.sizes.weights}

        def dense(name: str, x: jax.Array, features: int) -> jax.Array:
            return nn.Dense(features, use_bias=False, name=name, **types)(x)

        def heads(name: str, count: int) -> jax.Array:
            return dense(name, normed, count * sizes.head_width).reshape(*x.shape[:2], count, sizes.head_width)

        normed = nn.RMSNorm(name="attention_norm", **types)(x)
        query, key = _rotated(heads("query", sizes.heads)), _rotated(heads("key", sizes.key_heads))
        mixed = _attention(query, key, heads("value", sizes.key_heads), mask, sizes.attention)
        x += dense("out", mixed.reshape(*x.shape[:2], -1), sizes.width)
        normed = nn.RMSNorm(name="feed_forward_norm", **types)(x)
        gated = nn.silu(dense("gate", normed, sizes.hidden)) * dense("up", normed, sizes.hidden)
        return x + dense("down", gated, sizes.width), None


class Trunk(nn.Module):
    """Tokens to the last hidden states. It holds the head too, which the loss applies."""

    sizes: Decoder

    @nn.compact
    def __call__(self, tokens: jax.Array) -> jax.Array:
        sizes, types = self.sizes, {"dtype": self.sizes.compute, "param_dtype": self.sizes.weights}
        x = nn.Embed(sizes.vocabulary, sizes.width, name="embed", **types)(tokens)
        documents = jnp.cumsum(tokens == 0, 1)
        mask = documents[:, None, :, None] == documents[:, None, None, :] if sizes.packed else None
        layer = nn.remat(Layer) if sizes.remat else Layer
        if sizes.scanned:
            lifted: dict[str, Any] = {"variable_axes": {"params": 0}, "split_rngs": {"params": True}}
            stack = nn.scan(layer, **lifted, in_axes=nn.broadcast, length=sizes.layers)
            x, _ = stack(sizes, name="layers")(x, mask)
        else:
            for index in range(sizes.layers):
                x, _ = layer(sizes, name=f"layer{index}")(x, mask)
        if not sizes.tied:
            self.param("head", nn.initializers.lecun_normal(), (sizes.width, sizes.vocabulary), sizes.weights)
        return nn.RMSNorm(name="norm", **types)(x)
