"""LoRA, QLoRA and contrastive training under a memory limit, by the H100's compiler. Nothing is run.

The models are written as people first write them, with no remat, no chunks and no loop over the batch. Tokens a second
are estimated from the compiled program.
"""

import argparse
import dataclasses
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import ShapeDtypeStruct, lax

import optaxext as ox
from benchmarks.language_models import LLAMA_8B, Decoder
from benchmarks.step.cases import GIB, Row, chosen
from benchmarks.step.compiler import h100_figures

RANK = 16
NEMO_TOKENS_A_SECOND = 12_473  # published for LoRA on an 8B model, on one H100
OPTIMIZER = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(1e-4))


def _normed(x: jax.Array, scale: jax.Array) -> jax.Array:
    wide = x.astype(jnp.float32)
    return (wide * lax.rsqrt(jnp.mean(wide**2, -1, keepdims=True) + 1e-5)).astype(x.dtype) * scale.astype(x.dtype)


def _rotated(x: jax.Array) -> jax.Array:
    frequencies = 5e5 ** -jnp.linspace(0, 1, x.shape[-1] // 2)
    angles = jnp.outer(jnp.arange(x.shape[1], dtype=jnp.float32), frequencies)[None, :, None]
    cos, sin = jnp.cos(angles), jnp.sin(angles)
    first, second = jnp.split(x.astype(jnp.float32), 2, -1)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], -1).astype(x.dtype)


@dataclasses.dataclass(frozen=True)
class Lora:
    """Float32 adapters on all seven matrices of each layer. The base is bfloat16, or int8 with a scale a column."""

    sequences: int
    length: int
    is_quantised: bool = False
    is_scanned: bool = True
    sizes: Decoder = LLAMA_8B

    @property
    def tokens(self) -> int:
        return self.sequences * self.length

    def arguments(self) -> tuple[Any, ...]:
        """The adapters, the base and a batch."""
        sizes, half = self.sizes, jnp.bfloat16
        queries, keys = sizes.heads * sizes.head_width, sizes.key_heads * sizes.head_width
        columns = {"query": queries, "key": keys, "value": keys, "gate": sizes.hidden, "up": sizes.hidden}
        shapes = {name: (sizes.width, count) for name, count in columns.items()}
        shapes |= {"out": (queries, sizes.width), "down": (sizes.hidden, sizes.width)}
        adapters: dict[str, Any] = {}
        layer: dict[str, Any] = {"norms": ShapeDtypeStruct((2, sizes.width), half)}
        for name, (rows, count) in shapes.items():
            adapters[name] = ShapeDtypeStruct((rows, RANK), jnp.float32), ShapeDtypeStruct((RANK, count), jnp.float32)
            quantised = ShapeDtypeStruct((rows, count), jnp.int8), ShapeDtypeStruct((1, count), half)
            layer[name] = quantised if self.is_quantised else ShapeDtypeStruct((rows, count), half)
        base = {
            "embed": ShapeDtypeStruct((sizes.vocabulary, sizes.width), half),
            "layers": self._repeated(layer),
            "norm": ShapeDtypeStruct((sizes.width,), half),
            "head": ShapeDtypeStruct((sizes.width, sizes.vocabulary), half),
        }
        return self._repeated(adapters), base, ShapeDtypeStruct((self.sequences, self.length + 1), jnp.int32)

    def loss(self, adapters: Any, base: Any, batch: jax.Array) -> jax.Array:
        x = base["embed"][batch[:, :-1]]
        if self.is_scanned:
            x, _ = lax.scan(lambda x, own: (self._layer(x, *own), None), x, (adapters, base["layers"]))
        else:
            for own in zip(adapters, base["layers"], strict=True):
                x = self._layer(x, *own)
        logits = (_normed(x, base["norm"]) @ base["head"]).astype(jnp.float32)
        return optax.softmax_cross_entropy_with_integer_labels(logits, batch[:, 1:]).mean()

    def _repeated(self, layer: Any) -> Any:
        if not self.is_scanned:
            return [layer] * self.sizes.layers
        return jax.tree.map(lambda leaf: leaf.update(shape=(self.sizes.layers, *leaf.shape)), layer)

    def _layer(self, x: jax.Array, adapters: Any, base: Any) -> jax.Array:
        def dense(name: str, x: jax.Array) -> jax.Array:
            kernel = base[name][0].astype(x.dtype) * base[name][1] if self.is_quantised else base[name]
            down, up = (matrix.astype(x.dtype) for matrix in adapters[name])
            return x @ kernel + (2 * (x @ down)) @ up

        def heads(name: str) -> jax.Array:
            return dense(name, normed).reshape(*x.shape[:2], -1, self.sizes.head_width)

        normed = _normed(x, base["norms"][0])
        query, key = _rotated(heads("query")), _rotated(heads("key"))
        mixed = jax.nn.dot_product_attention(query, key, heads("value"), is_causal=True)
        x += dense("out", mixed.reshape(*x.shape[:2], -1))
        normed = _normed(x, base["norms"][1])
        return x + dense("down", jax.nn.silu(dense("gate", normed)) * dense("up", normed))


@dataclasses.dataclass(frozen=True)
class Clip:
    """Two towers with the sizes of CLIP ViT-B/32, in float32 with bfloat16 arithmetic. The loss compares all pairs."""

    pairs: int
    tokens = 0

    def arguments(self) -> tuple[Any, ...]:
        """The parameters, the images' patches and the texts."""

        def tower(inputs: int, width: int) -> Any:
            layers = {"mixing": (3 * width,), "out": (width,), "up": (4 * width,)}
            shapes = {name: (12, width, *columns) for name, columns in layers.items()}
            shapes |= {"down": (12, 4 * width, width), "norms": (12, 2, width)}
            return {"first": (inputs, width), "layers": shapes, "last": (width, 512)}

        shapes = {"images": tower(3072, 768), "texts": tower(49_408, 512)}
        params = jax.tree.map(
            lambda shape: ShapeDtypeStruct(shape, jnp.float32), shapes, is_leaf=lambda node: isinstance(node, tuple)
        )
        patches = ShapeDtypeStruct((self.pairs, 49, 3072), jnp.uint8)
        return params, patches, ShapeDtypeStruct((self.pairs, 77), jnp.int32)

    def loss(self, params: Any, patches: jax.Array, texts: jax.Array) -> jax.Array:
        half = jax.tree.map(lambda leaf: leaf.astype(jnp.bfloat16), params)
        images = self._tower(half["images"], (patches.astype(jnp.bfloat16) / 255) @ half["images"]["first"])
        logits = 14 * images @ self._tower(half["texts"], half["texts"]["first"][texts]).T
        entropy, labels = optax.softmax_cross_entropy_with_integer_labels, jnp.arange(len(texts))
        return (entropy(logits, labels).mean() + entropy(logits.T, labels).mean()) / 2

    def _tower(self, params: Any, x: jax.Array) -> jax.Array:
        def layer(x: jax.Array, own: Any) -> tuple[jax.Array, None]:
            heads = (_normed(x, own["norms"][0]) @ own["mixing"]).reshape(*x.shape[:2], -1, 64)
            query, key, value = jnp.split(heads, 3, 2)
            x += jax.nn.dot_product_attention(query, key, value).reshape(x.shape) @ own["out"]
            return x + jax.nn.gelu(_normed(x, own["norms"][1]) @ own["up"]) @ own["down"], None

        features = (lax.scan(layer, x, params["layers"])[0].mean(1) @ params["last"]).astype(jnp.float32)
        return features / jnp.linalg.norm(features, axis=-1, keepdims=True)


# Each model, its limit in GiB, and the tokens a second that it should pass.
ROWS = {
    "lora": (Lora(16, 2048), 20, 0),
    "qlora": (Lora(16, 2048, is_quantised=True), 13, 0),
    "lora-75": (Lora(2, 4096), 75, NEMO_TOKENS_A_SECOND),
    "lora-75-unrolled": (Lora(2, 4096, is_scanned=False), 75, NEMO_TOKENS_A_SECOND),
    "clip": (Clip(8192), 6.5, 0),
}


def adapters(args: argparse.Namespace) -> Iterator[Row]:
    """The H100 compiler's peak for LoRA, QLoRA and contrastive training under a limit, and the estimated speed."""
    for name, (model, limit, target) in chosen(args, ROWS):
        params, *batch = model.arguments()
        step = ox.train_step(model.loss, OPTIMIZER, memory_limit=limit * GIB)
        report, figures = h100_figures(step, (params, jax.eval_shape(OPTIMIZER.init, params), *batch), model.tokens)
        # Offloading does not count, since the compiler's figure then leaves out the host's memory.
        is_offloaded = any("offloading" in sentence for sentence in report.measures)
        met = {"it fits without offloading": report.peak_bytes <= limit * GIB and not is_offloaded}
        if target:
            met[f"it passes {target:,} tokens a second"] = figures.get("estimated_tokens_a_second", 0) >= target
        yield Row(name, {"limit_gib": limit} | figures, met)
