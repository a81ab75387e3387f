"""Traces the model's forward and backward pass under a plan.

The user's loss runs once, and its attention is fused once. Each plan then differentiates that trace.
"""

import contextlib
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from optaxext._attention.choice import Target
from optaxext._attention.fusion import AttentionSite, fuse_graph
from optaxext._plan.measures import Measures
from optaxext._program.graph import Graph
from optaxext._step.arguments import trainable, with_trained
from optaxext._step.passes import before_differentiation, observed, prepare_loss
from optaxext._step.tracing import Call, checked_loss
from optaxext._step.transforms import transformed

# From the trained leaves, to the loss and all that `loss_fn` returns.
Loss = Callable[[list[Any]], tuple[Any, Any]]

_NO_PLAN_FITS = "No plan fits the memory limit with it fused."


@dataclasses.dataclass(frozen=True)
class Traced:
    """A closed jaxpr, the shapes of its results as a tree, and the attention that was found in it."""

    closed: Any
    shapes: Any
    attention: tuple[AttentionSite, ...]


def trace_gradients(call: Call, measures: Measures) -> Traced:
    """Traces the loss, `loss_fn`'s output and the gradients, from the flat arguments and the backward pass's seed."""
    measures = before_differentiation(measures)
    return call.remembered(("gradients", measures), lambda: _trace_gradients(call, measures))


def gradients_as_written(call: Call) -> tuple[Any, Any, Any, tuple[AttentionSite, ...]]:
    """Returns the loss, `loss_fn`'s output and the gradients under the current trace, and the attention found."""
    sites: list[AttentionSite] = []
    loss = _with_fused_attention(_loss_of(call), call.attention_device, sites)
    return *_differentiated(call, loss, None), tuple(dict.fromkeys(sites))


def _trace_gradients(call: Call, measures: Measures) -> Traced:
    device = call.attention_device if measures.fuses_attention else None
    once = _trace_loss(call, device)
    attention = once.attention if measures.fuses_attention else _unfused_sites(call)

    def trace(make_loss: Callable[[Call], Loss]) -> Traced:
        def model(flat: Sequence[Any], seed: Any) -> Any:
            own = call.on(flat)
            return _differentiated(own, prepare_loss(make_loss(own), measures), seed)

        closed, shapes = jax.make_jaxpr(model, return_shape=True)(call.types, jax.typeof(jnp.ones((), jnp.float32)))
        return Traced(closed, shapes, attention)

    # A custom derivative that closes over an array works only while its function is being traced. Afterwards it
    # raises, or leaves a dead tracer among the constants. The loss must then run again, which repeats any other error.
    with contextlib.suppress(Exception):
        traced = trace(lambda own: _replayed(once, own))
        if _captured(traced) <= _captured(once):
            return traced
    return trace(lambda own: _with_fused_attention(_loss_of(own), device, []))


def _trace_loss(call: Call, device: Any) -> Traced:
    sites: list[AttentionSite] = []

    def loss(flat: Sequence[Any]) -> Any:
        own = call.on(flat)
        fused = _with_fused_attention(_loss_of(own), device, sites, keeps_trace=True)
        return fused(jax.tree.leaves(trainable(own.params)))

    def trace() -> Traced:
        closed, shapes = jax.make_jaxpr(loss, return_shape=True)(call.types)
        return Traced(closed, shapes, tuple(dict.fromkeys(sites)))

    return call.remembered(("loss", device), trace)


def _unfused_sites(call: Call) -> tuple[AttentionSite, ...]:
    sites = _trace_loss(call, call.attention_device).attention
    return tuple(AttentionSite(site.where, None, _NO_PLAN_FITS) if site.kernel else site for site in sites)


def _with_params(call: Call, trained: list[Any]) -> Any:
    return with_trained(call.params, jax.tree.unflatten(jax.tree.structure(trainable(call.params)), trained))


def _loss_of(call: Call) -> Loss:
    def loss(trained: list[Any]) -> tuple[Any, Any]:
        output = call.output(_with_params(call, trained))
        return checked_loss(output, call.options.has_aux), output

    return loss


def _replayed(traced: Traced, call: Call) -> Loss:
    def loss(trained: list[Any]) -> Any:
        flat = jax.tree.leaves((_with_params(call, trained), *call.traced[1:]))
        return jax.tree.unflatten(jax.tree.structure(traced.shapes), Graph.of(traced.closed).run(*flat))

    return loss


def _with_fused_attention(loss: Loss, device: Any, sites: list[AttentionSite], keeps_trace: bool = False) -> Loss:
    """Adds what it finds to `sites`. With nothing to fuse, `loss` is called a second time, unless `keeps_trace`."""

    def run(graph: Graph, _: int, arrays: list[Any]) -> Sequence[Any] | None:
        fused, found = fuse_graph(graph, Target(device))
        sites.extend(found)
        return observed("fuse attention", fused).run(*arrays) if keeps_trace or fused is not graph else None

    return loss if device is None else transformed(loss, run)


def _differentiated(call: Call, loss: Loss, seed: Any) -> tuple[Any, Any, Any]:
    """Returns the loss, `loss_fn`'s output and the gradients. The backward pass starts at `seed`, which is 1."""
    leaves, structure = jax.tree.flatten(trainable(call.params))
    scale = call.options.loss_scale(call.state)

    def seeded(trained: list[Any]) -> tuple[Any, Any]:
        value, output = loss(trained)
        scaled = value if scale is None else value.astype(scale.dtype) * scale
        return scaled if seed is None else scaled * seed.astype(scaled.dtype), (value, output)

    grads, (value, output) = jax.grad(seeded, has_aux=True)(leaves)
    return value, output, jax.tree.unflatten(structure, grads)


def _captured(traced: Traced) -> set[int]:
    return {id(constant) for constant in traced.closed.consts if isinstance(constant, jax.core.Tracer)}
