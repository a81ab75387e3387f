"""The Python time of reading a model and of calling a step on it. The layers are tiny, so arithmetic plays no part."""

import argparse
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

import optaxext as ox
from benchmarks.common.timing import Contender, compare
from benchmarks.step.cases import Row
from optaxext.demo.model import LanguageModel, Size

_LEAVES_A_LAYER = 8
_TOKENS = np.zeros((1, 4), np.int32)


def _model(leaves: int) -> LanguageModel:
    return LanguageModel(Size(width=8, layers=-(-leaves // _LEAVES_A_LAYER), heads=2), nnx.Rngs(0))


def _loss(model: LanguageModel, tokens: Any) -> jax.Array:
    return jnp.mean(model(tokens) ** 2)


def _milliseconds(runs: dict[str, Callable[[], Any]], rounds: int) -> list[float]:
    results = compare({name: Contender(run) for name, run in runs.items()}, rounds)
    return [results[name]["step_ms"] or 0.0 for name in runs]


def reading(leaves: int, rounds: int) -> list[float]:
    """The milliseconds of `infer_axes`, and of tracing alone. A new function each time defeats JAX's cache."""
    model = nnx.eval_shape(lambda: _model(leaves))
    runs = {
        "infer_axes": lambda: ox.infer_axes(_loss, model, _TOKENS),
        "tracing": lambda: jax.make_jaxpr(lambda *args: _loss(*args))(model, _TOKENS),
    }
    return _milliseconds(runs, rounds)


def calling(leaves: int, rounds: int) -> list[float]:
    """The milliseconds a call of ours, of ours under a limit, and of `nnx.jit`."""

    @nnx.jit(donate_argnums=(0, 1))
    def flax_step(model: LanguageModel, optimizer: nnx.Optimizer, tokens: Any) -> jax.Array:
        loss, grads = nnx.value_and_grad(_loss)(model, tokens)
        optimizer.update(model, grads)
        return loss

    def warmed(step: Callable[..., jax.Array]) -> Callable[[], Any]:
        optimizer = nnx.Optimizer(model := _model(leaves), optax.adam(1e-3), wrt=nnx.Param)
        step(model, optimizer, _TOKENS)
        return lambda: step(model, optimizer, _TOKENS).block_until_ready()

    steps = {"ours": ox.nnx.train_step(_loss), "limited": ox.nnx.train_step(_loss, memory_limit="1GiB")}
    return _milliseconds({name: warmed(step) for name, step in (steps | {"nnx.jit": flax_step}).items()}, rounds)


def overhead(args: argparse.Namespace) -> Iterator[Row]:
    """The milliseconds that infer_axes adds to tracing 1,000 leaves, and of an NNX step on 100 beside nnx.jit's."""
    shrink, rounds = (10, 1) if args.quick else (1, 5)
    inferring, tracing = reading(1000 // shrink, rounds)
    yield Row(
        "reading", {"infer_axes": inferring, "tracing": tracing}, {"it adds under 2 s": inferring - tracing < 2000}
    )
    ours, limited, flax = calling(100 // shrink, rounds)
    met = {"a call takes no longer than under nnx.jit": max(ours, limited) <= flax}
    yield Row("calling", {"train_step": ours, "with a limit": limited, "nnx.jit": flax}, met)
