"""The comparisons against PyTorch's fused optimizers. With `quick`, each shrinks to a size for a check."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import optax

import optaxext as ox
from benchmarks.common import workloads
from benchmarks.common.timing import compare, compiled, optimizers
from benchmarks.common.transformer import Shape, Transformer
from benchmarks.speed.comparisons import RATE, Figures
from benchmarks.speed.torch_peers import torch_peers
from benchmarks.speed.torch_training import torch_steps

_TINY = {"matrix": jax.ShapeDtypeStruct((128, 256), jnp.float32)}
_MODEL = Shape(layers=12, width=1024)
_TINY_MODEL = Shape(layers=2, width=64, tokens=8)


def fused(rounds: int, quick: bool) -> Figures:
    """T5-small beside PyTorch's fused optimizers"""
    return _optimizer_steps(rounds, _TINY if quick else workloads.t5_small())


def matrices(rounds: int, quick: bool) -> Figures:
    """Three large matrices, where memory traffic outweighs launches"""
    shapes = {"up": (4096, 16384), "down": (16384, 4096), "out": (8192, 8192)}
    large = {path: jax.ShapeDtypeStruct(shape, jnp.float32) for path, shape in shapes.items()}
    return _optimizer_steps(rounds, _TINY if quick else large)


def train_step(rounds: int, quick: bool) -> Figures:
    """A whole step of a 12-layer Transformer of width 1,024 under remat, on 256 tokens"""
    return _training_steps(rounds, _TINY_MODEL if quick else _MODEL, sequences=1)


def busy_train_step(rounds: int, quick: bool) -> Figures:
    """The same on 8 sequences of 1,024 tokens"""
    return _training_steps(rounds, _TINY_MODEL if quick else dataclasses.replace(_MODEL, tokens=1024), sequences=8)


COMPARISONS = {each.__name__: each for each in (fused, matrices, train_step, busy_train_step)}


def _optax() -> dict[str, Any]:
    return {"optax.adamw": optax.adamw(RATE), "optax.adafactor": optax.adafactor(RATE)}


def _adafactors(name: str = "ox.adafactor", **options: Any) -> dict[str, Any]:
    return {name: ox.adafactor(RATE, **options), f"{name}, pallas": ox.adafactor(RATE, backend="pallas", **options)}


def _optimizer_steps(rounds: int, shapes: workloads.Shapes) -> Figures:
    return compare(optimizers(_optax() | _adafactors(), shapes) | torch_peers(shapes, RATE, fused=True), rounds)


def _training_steps(rounds: int, shape: Shape, sequences: int) -> Figures:
    model, axes = Transformer(shape), {"layers/**": ox.Axes(stack=0)}
    batch = jax.random.randint(jax.random.key(1), (sequences, shape.tokens + 1), 0, shape.vocabulary)
    params = jax.jit(model.init)(jax.random.key(0), batch)["params"]
    modes = {
        False: _optax() | _adafactors(axes=axes),
        "auto": _adafactors("ox.adafactor, in the backward pass", axes=axes),
    }
    contenders = {}
    for mode, txs in modes.items():
        for name, tx in txs.items():
            # The optimizers alone differ, so the step adds nothing of its own.
            step = ox.train_step(model.loss, tx, in_backward=mode, on_nonfinite="propagate", fuse_attention=False)
            contenders[name] = compiled(step, jax.tree.map(jnp.copy, params), tx.init(params), batch)
    return compare(contenders | torch_steps(params, batch, float(jax.jit(model.loss)(params, batch)), RATE), rounds)
