"""Llama in plain JAX, as its equations read: whole attention scores, whole logits and no remat.

It knows nothing of optaxext. The weights have Transformers' names and (outputs, inputs) order, and the layers are
stacked along axis 0.
"""

from typing import Any

import jax
import jax.numpy as jnp

from examples.finetune.pretrained import Config


def logits(params: Any, tokens: jax.Array, config: Config, documents: jax.Array | None = None) -> jax.Array:
    return head(params, features(params, tokens, config, documents))


def features(params: Any, tokens: jax.Array, config: Config, documents: jax.Array | None = None) -> jax.Array:
    """A token sees those before it, within its own document. Rotary positions are relative, so they need no restart."""
    is_visible = jnp.tri(tokens.shape[1], dtype=bool)
    if documents is not None:
        is_visible &= documents[:, None, :, None] == documents[:, None, None, :]
    x = params["embed_tokens"][tokens]
    x, _ = jax.lax.scan(lambda x, weights: (layer(weights, x, is_visible, config), None), x, params["layers"])
    return rms_norm(x, params["norm"], config)


def head(params: Any, x: jax.Array) -> jax.Array:
    return x @ params.get("lm_head", params["embed_tokens"]).T


def layer(weights: Any, x: jax.Array, is_visible: jax.Array, config: Config) -> jax.Array:
    x += attention(weights, rms_norm(x, weights["input_layernorm"], config), is_visible, config)
    normed = rms_norm(x, weights["post_attention_layernorm"], config)
    hidden = jax.nn.silu(linear(weights, "gate_proj", normed)) * linear(weights, "up_proj", normed)
    return x + linear(weights, "down_proj", hidden)


def attention(weights: Any, x: jax.Array, is_visible: jax.Array, config: Config) -> jax.Array:
    batch, length, _ = x.shape

    def heads(name: str) -> jax.Array:
        return linear(weights, name, x).reshape(batch, length, -1, config.head_width).swapaxes(1, 2)

    query, key, value = rotate(heads("q_proj"), config), rotate(heads("k_proj"), config), heads("v_proj")
    group = query.shape[1] // key.shape[1]  # so many query heads share a key and a value
    scores = query @ jnp.repeat(key, group, 1).mT * config.head_width**-0.5
    mixed = jax.nn.softmax(jnp.where(is_visible, scores, -jnp.inf)) @ jnp.repeat(value, group, 1)
    return linear(weights, "o_proj", mixed.swapaxes(1, 2).reshape(batch, length, -1))


def linear(weights: Any, name: str, x: jax.Array) -> jax.Array:
    """Multiplies by the matrix `name`, and adds its LoRA adapter if it has one."""
    y = x @ weights[name].T
    if adapter := weights.get("lora", {}).get(name):
        y += x @ adapter["a"].T @ adapter["b"].T
    return y


def rotate(x: jax.Array, config: Config) -> jax.Array:
    """Rotary position embeddings."""
    frequencies = config.rope_theta ** -jnp.linspace(0, 1, config.head_width // 2, endpoint=False)
    angles = jnp.arange(x.shape[2])[:, None] * frequencies
    cos, sin, (first, second) = jnp.cos(angles), jnp.sin(angles), jnp.split(x, 2, -1)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], -1)


def rms_norm(x: jax.Array, scale: jax.Array, config: Config) -> jax.Array:
    return x * jax.lax.rsqrt(jnp.mean(x**2, -1, keepdims=True) + config.norm_eps) * scale
