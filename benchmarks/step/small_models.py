"""A Transformer, a U-Net and a LoRA model whose steps take about a second on a CPU, and policies to write by hand."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax

import optaxext as ox
from benchmarks.common import timing

Policy = Callable[..., bool] | None  # a layer's checkpoint policy, or None for no checkpoint


class Model(NamedTuple):
    """`loss(params, frozen, batch, policy)` is a mean over the batch's first axis."""

    loss: Callable[..., jax.Array]
    params: Any
    frozen: Any
    batch: jax.Array
    tx: optax.GradientTransformation

    def with_policy(self, policy: Policy) -> Callable[..., jax.Array]:
        return functools.partial(self.loss, policy=policy)


def _random(shapes: dict[str, tuple[int, ...]], seed: int) -> dict[str, jax.Array]:
    return timing.random_arrays(
        {name: jax.ShapeDtypeStruct(own, jnp.float32) for name, own in shapes.items()}, seed, 0.02
    )


def _normed(x: jax.Array) -> jax.Array:
    return x * jax.lax.rsqrt(jnp.mean(x**2, -1, keepdims=True) + 1e-6)


def _layer(x: jax.Array, own: dict[str, jax.Array]) -> tuple[jax.Array, None]:
    def dense(name: str, x: jax.Array) -> jax.Array:
        return x @ own[name] + x @ own[f"{name}_a"] @ own[f"{name}_b"] if f"{name}_a" in own else x @ own[name]

    heads = (dense(name, _normed(x)).reshape(*x.shape[:2], -1, 64) for name in ("query", "key", "value"))
    x += dense("out", jax.nn.dot_product_attention(*heads, is_causal=True).reshape(x.shape))
    return x + dense("down", jax.nn.silu(dense("gate", _normed(x))) * dense("up", _normed(x))), None


def _decoder_loss(params: Any, frozen: Any, batch: jax.Array, policy: Policy) -> jax.Array:
    ends, layers = frozen.get("ends") or params["ends"], frozen.get("layers", {}) | params["layers"]
    layer = _layer if policy is None else jax.checkpoint(_layer, policy=policy)
    logits = _normed(jax.lax.scan(layer, ends["embed"][batch[:, :-1]], layers)[0]) @ ends["head"]
    return optax.softmax_cross_entropy_with_integer_labels(logits, batch[:, 1:]).mean()


def decoder(is_lora: bool, is_quick: bool) -> Model:
    depth, width, words, sequences, length = (2, 64, 256, 4, 32) if is_quick else (8, 384, 8192, 4, 512)
    shapes = dict.fromkeys(["query", "key", "value", "out"], (depth, width, width))
    shapes |= {"gate": (depth, width, 3 * width), "up": (depth, width, 3 * width), "down": (depth, 3 * width, width)}
    weights = {"ends": _random({"embed": (words, width), "head": (width, words)}, 0), "layers": _random(shapes, 1)}
    batch = jax.random.randint(jax.random.key(0), (sequences, length + 1), 0, words)
    if not is_lora:
        return Model(_decoder_loss, weights, {}, batch, ox.adafactor(1e-3, axes={"layers/**": ox.Axes(stack=0)}))
    adapters = {f"{name}_a": (*shape[:2], 8) for name, shape in shapes.items()}
    adapters |= {f"{name}_b": (depth, 8, shape[2]) for name, shape in shapes.items()}
    return Model(_decoder_loss, {"layers": _random(adapters, 2)}, weights, batch, optax.adamw(1e-3))


class _Block(nn.Module):
    width: int

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        hidden = nn.Conv(self.width, (3, 3))(nn.silu(nn.GroupNorm(8)(x)))
        hidden = nn.Dropout(0.1, deterministic=False)(nn.silu(nn.GroupNorm(8)(hidden)))
        return nn.Conv(self.width, (1, 1))(x) + nn.Conv(self.width, (3, 3))(hidden)


class _UNet(nn.Module):
    policy: Policy = None

    @nn.compact
    def __call__(self, images: jax.Array) -> jax.Array:
        block = _Block if self.policy is None else nn.remat(_Block, policy=self.policy)
        fine = block(32, name="fine")(nn.Conv(32, (3, 3))(images))
        coarse = block(64, name="coarse")(nn.avg_pool(fine, (2, 2), (2, 2)))
        joined = jnp.concatenate([fine, jax.image.resize(coarse, (*fine.shape[:3], 64), "nearest")], -1)
        return nn.Conv(3, (3, 3))(block(32, name="joined")(joined))


def _unet_loss(params: Any, frozen: Any, batch: jax.Array, policy: Policy) -> jax.Array:
    return jnp.mean((_UNet(policy).apply(params, batch, rngs={"dropout": frozen}) - batch) ** 2)


def unet(is_quick: bool) -> Model:
    key = jax.random.key(0)
    batch = jax.random.normal(key, (4, 8, 8, 3) if is_quick else (32, 32, 32, 3))
    return Model(_unet_loss, jax.jit(_UNet().init)(key, batch), key, batch, optax.sgd(1e-3))


MODELS: dict[str, Callable[[bool], Model]] = {
    "Transformer": functools.partial(decoder, False),
    "U-Net": unet,
    "LoRA": functools.partial(decoder, True),
}


def steps_by_hand(model: Model) -> dict[str, Any]:
    """Each gets fused attention and, but for the slices, early updates. So only the plan differs from ours."""
    policies = jax.checkpoint_policies
    named = {"none": None, "dots_saveable": policies.dots_saveable, "remat of each layer": policies.nothing_saveable}
    steps = {name: ox.train_step(model.with_policy(policy), model.tx) for name, policy in named.items()}
    return steps | {"slices of the batch": _sliced_step(model, 4)}


def _sliced_step(model: Model, count: int) -> Any:
    gradient = jax.value_and_grad(ox.fuse_attention(model.with_policy(None)))

    def step(params: Any, state: Any, frozen: Any, batch: jax.Array) -> Any:
        def add(total: Any, own: jax.Array) -> tuple[Any, jax.Array]:
            loss, grads = gradient(params, frozen, own)
            return jax.tree.map(lambda old, new: old + new / count, total, grads), loss

        slices = batch.reshape(count, -1, *batch.shape[1:])
        grads, losses = jax.lax.scan(add, optax.tree.zeros_like(params), slices)
        updates, state = model.tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state, losses.mean()

    return jax.jit(step, donate_argnums=(0, 1))
