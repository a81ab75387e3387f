"""An ordinary Linen Transformer over bytes, which knows nothing of `train_step`."""

import dataclasses
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax


@dataclasses.dataclass(frozen=True)
class Shape:
    """`dtype` is that of the weights and of the arithmetic."""

    layers: int = 24
    width: int = 1024
    tokens: int = 256
    vocabulary: int = 256
    scanned: bool = True
    remat: bool = True
    tied: bool = False
    dtype: Any = jnp.float32

    def loss(self, params: Any, batch: jax.Array) -> jax.Array:
        return Transformer(self).loss(params, batch)

    def abstract_inputs(self, sequences: int, length: int) -> tuple[Any, jax.ShapeDtypeStruct]:
        """The parameters and one batch."""
        batch = jax.ShapeDtypeStruct((sequences, length + 1), jnp.int32)
        return jax.eval_shape(Transformer(self).init, jax.random.key(0), batch)["params"], batch


class Layer(nn.Module):
    shape: Shape

    @nn.compact
    def __call__(self, x: jax.Array, _: None) -> tuple[jax.Array, None]:
        width, types = self.shape.width, {"dtype": self.shape.dtype, "param_dtype": self.shape.dtype}
        heads = nn.Dense(3 * width, name="qkv", **types)(nn.LayerNorm(**types)(x))
        query, key, value = (part.reshape(*x.shape[:2], -1, 64) for part in jnp.split(heads, 3, -1))
        mixed = jax.nn.dot_product_attention(query, key, value, is_causal=True)
        x += nn.Dense(width, name="out", **types)(mixed.reshape(x.shape))
        hidden = nn.gelu(nn.Dense(4 * width, name="up", **types)(nn.LayerNorm(**types)(x)))
        return x + nn.Dense(width, name="down", **types)(hidden), None


class Transformer(nn.Module):
    shape: Shape

    @nn.compact
    def __call__(self, tokens: jax.Array) -> jax.Array:
        shape, types = self.shape, {"dtype": self.shape.dtype, "param_dtype": self.shape.dtype}
        embed = nn.Embed(shape.vocabulary, shape.width, name="embed", **types)
        x, layer = embed(tokens), nn.remat(Layer) if shape.remat else Layer
        if shape.scanned:
            stack = nn.scan(layer, variable_axes={"params": 0}, split_rngs={"params": True}, length=shape.layers)
            x, _ = stack(shape, name="layers")(x, None)
        else:
            for index in range(shape.layers):
                x, _ = layer(shape, name=f"layer{index}")(x, None)
        x = nn.LayerNorm(**types)(x)
        return embed.attend(x) if shape.tied else nn.Dense(shape.vocabulary, name="head", **types)(x)

    @nn.nowrap
    def loss(self, params: Any, batch: jax.Array) -> jax.Array:
        logits = self.apply({"params": params}, batch[:, :-1]).astype(jnp.float32)
        return optax.softmax_cross_entropy_with_integer_labels(logits, batch[:, 1:]).mean()
