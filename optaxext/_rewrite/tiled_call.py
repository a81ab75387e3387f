"""A call that is tiled only when it is compiled, so that JAX differentiates and batches the program as it was written.

Its derivative keeps the small values of the forward pass, and is again such a call, which recomputes the large ones.
"""

import dataclasses
import functools
import warnings
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from optaxext._advice.mistakes import SetupWarning
from optaxext._program import calls, versions
from optaxext._program.costs import device_bytes
from optaxext._program.graph import Function, Graph, Op, Value
from optaxext._program.large_values import find_pinned, find_recomputable
from optaxext._program.whole_arrays import find_whole_arrays
from optaxext._rewrite.kept_decisions import keep_decisions
from optaxext._rewrite.sealing import seal_decisions
from optaxext._rewrite.tile_loops import warn_of_failure
from optaxext._rewrite.tile_search import AFFORDABLE
from optaxext._rewrite.tiles import has_large_values, tile_graph
from optaxext._tree.sizes import size_text


def can_be_tiled(graph: Graph) -> bool:
    return all("Debug" in kind for kind in graph.effects)


def call_tiled(graph: Graph, max_bytes: float, *arguments: Any) -> Sequence[Any]:
    """Runs a forward pass as a tiled call, whose backward pass follows its decisions."""
    return _call_graph(keep_decisions(graph), max_bytes, *arguments)


def _call_graph(graph: Graph, max_bytes: float, *arguments: Any) -> Sequence[Any]:
    if not can_be_tiled(graph):
        return graph.run(*arguments)
    graph, captured = graph.closed_over()
    return list(_tile_p.bind(*arguments, *captured, jaxpr=graph.jaxpr(), max_bytes=max_bytes))


def _call_traced(function: Function, max_bytes: float, arguments: Sequence[Any]) -> Sequence[Any]:
    return list(_tile_p.bind(*arguments, jaxpr=jax.make_jaxpr(function)(*arguments), max_bytes=max_bytes))


def _run_tiled(*arguments: Any, jaxpr: Any, max_bytes: float) -> Sequence[Any]:
    graph = calls.graph_of(jaxpr)
    try:
        tiled = tile_graph(graph, max_bytes)
        results = tiled.run(*arguments)
    except Exception as error:  # JAX keeps adding types and primitives, and the program as it was written is right
        warn_of_failure(error)
        return graph.run(*arguments)
    _warn_of_whole_arrays(tiled, max_bytes)
    return results


def _warn_of_whole_arrays(tiled: Graph, max_bytes: float) -> None:
    """An array of a few tiles, or one no larger than an argument, is not worth a warning."""
    min_bytes = max([AFFORDABLE * max_bytes, *map(device_bytes, tiled.inputs)])
    arrays = find_whole_arrays(tiled, min_bytes)
    if listed := "; ".join(f"{size_text(own.nbytes)} {own.shape}, needed whole by {own.holders}" for own in arrays):
        warnings.warn(
            f"tile cannot compute these arrays by blocks of {size_text(max_bytes)}: {listed}. "
            "Apply that op to a smaller array, or in a way that treats the entries of some axis separately.",
            SetupWarning,
            stacklevel=2,
        )


def _with_tiled_bodies(graph: Graph, max_bytes: float) -> Graph:
    """A scan would stack its body's large values for the backward pass, unless the body is a tiled call too."""

    def wrapped(op: Op) -> list[Op]:
        if op.name in ("scan", "cond", "shard_map") and has_large_values(op, max_bytes):
            return calls.with_programs(op, lambda program: functools.partial(_call_graph, program, max_bytes))
        if calls.remat_of(op) and any(
            each.name == "scan" and has_large_values(each, max_bytes) for each in calls.nested_ops(op)
        ):
            return calls.with_programs(op, lambda program: _with_tiled_bodies(program, max_bytes).run)
        return [op]

    graph = calls.inline_jits(graph)
    return Graph(graph.inputs, [new for op in graph.ops for new in wrapped(op)], graph.results)


@dataclasses.dataclass(frozen=True, eq=False)
class _Derivative:
    """A linear map of tangents. `residuals` makes the leaves of `structure`, that map's pytree, from what was kept."""

    residuals: Graph
    structure: Any
    avals: Sequence[Any]  # of its results
    max_bytes: float

    def apply(self, *operands: Any) -> Sequence[Any]:
        kept = len(self.residuals.inputs)
        return list(jax.tree.unflatten(self.structure, self.residuals.run(*operands[:kept]))(*operands[kept:]))


def _jvp(primals: Sequence[Any], tangents: Sequence[Any], *, jaxpr: Any, max_bytes: float) -> tuple[Any, Any]:
    graph = _with_tiled_bodies(calls.graph_of(jaxpr), max_bytes)
    active = [
        at for at, tangent in enumerate(tangents) if type(tangent) is not ad.Zero and _is_inexact(graph.inputs[at])
    ]
    varying = graph.descendants(graph.inputs[at] for at in active)
    moving = [at for at, value in enumerate(graph.results) if value in varying and _is_inexact(value)]

    def linearized(*flat: Any) -> tuple[Any, Any]:
        def function(*own: Any) -> tuple[Any, Any]:
            given = dict(zip(active, own, strict=True))
            results = graph.run(*(given.get(at, same) for at, same in enumerate(flat)))
            return [results[at] for at in moving], results

        _, linear, results = jax.linearize(function, *(flat[at] for at in active), has_aux=True)
        return results, linear

    closed, (_, linear) = jax.make_jaxpr(linearized, return_shape=True)(*jaxpr.in_avals)
    whole, count = calls.inline_jits(Graph.of(closed)), len(graph.results)
    whole = seal_decisions(whole, lambda value: device_bytes(value) > max_bytes)
    large = find_recomputable(whole, max_bytes, find_pinned(whole, whole.results[:count]))
    again = whole.rebuilt([op for op in whole.ops if op.outputs and op.outputs[0] in large], whole.results[count:])
    # A constant residual is passed in too. A custom rule would get it as NumPy's, and could not index it in a loop.
    passed = {value: value.fresh() for value in again.results if value.constant is not None and value.shape}
    residuals = Graph.around(again.ops, [passed.get(value, value) for value in again.results])
    known = dict(zip(whole.inputs, primals, strict=True)) | {new: old.constant for old, new in passed.items()}
    kept = [value for value in residuals.inputs if value not in known]
    results = _call_graph(whole.rebuilt(whole.ops, [*whole.results[:count], *kept]), max_bytes, *primals)
    known |= dict(zip(kept, results[count:], strict=True))

    avals = [value.aval.to_tangent_aval() for value in graph.results]
    derivative = _Derivative(residuals, jax.tree.structure(linear), [avals[at] for at in moving], max_bytes)
    operands = [*map(known.__getitem__, residuals.inputs), *(tangents[at] for at in active)]
    found = dict(zip(moving, _linear_p.bind(*operands, derivative=derivative) if moving else (), strict=True))
    return results[:count], [found.get(at, ad.Zero(aval)) for at, aval in enumerate(avals)]


def _is_inexact(value: Value) -> bool:
    return bool(jnp.issubdtype(value.aval.dtype, jnp.inexact))


def _transpose(cotangents: Sequence[Any], *operands: Any, derivative: _Derivative) -> list[Any]:
    unknown = [at for at, operand in enumerate(operands) if ad.is_undefined_primal(operand)]
    given = [at for at, cotangent in enumerate(cotangents) if type(cotangent) is not ad.Zero]
    known = [operand for at, operand in enumerate(operands) if at not in unknown]

    def backward(*flat: Any) -> Sequence[Any]:
        def linear(*tangents: Any) -> list[Any]:
            own, others = iter(tangents), iter(flat)
            results = derivative.apply(*(next(own if at in unknown else others) for at in range(len(operands))))
            return [results[at] for at in given]

        zeros = [ad.zeros_like_aval(operands[at].aval) for at in unknown]
        return list(jax.linear_transpose(linear, *zeros)(list(flat[len(known) :])))

    arguments = [*known, *(cotangents[at] for at in given)]
    found = dict(zip(unknown, _call_traced(backward, derivative.max_bytes, arguments) if given else (), strict=False))
    return [found.get(at) for at in range(len(operands))]


def _mapped(
    function: Function, axis: Any, arguments: Sequence[Any], dims: Sequence[Any], out_axes: Any
) -> Sequence[Any]:
    options = {"axis_name": axis.name, "axis_size": axis.size, "spmd_axis_name": axis.spmd_name}
    return list(jax.vmap(lambda *same: list(function(*same)), tuple(dims), out_axes, **options)(*arguments))


def _batch(
    axis: Any, arguments: Sequence[Any], dims: Sequence[Any], *, jaxpr: Any, max_bytes: float
) -> tuple[Any, Any]:
    graph = calls.graph_of(jaxpr)
    batched = graph.descendants(value for value, dim in zip(graph.inputs, dims, strict=True) if dim is not None)
    is_named = any(getattr(effect, "name", None) == axis.name for effect in jaxpr.effects)
    out_axes = [0 if is_named or value in batched else None for value in graph.results]
    if not batched and not is_named:
        return _tile_p.bind(*arguments, jaxpr=jaxpr, max_bytes=max_bytes), out_axes
    return _call_traced(lambda *same: _mapped(graph.run, axis, same, dims, out_axes), max_bytes, arguments), out_axes


def _without_dead_code(used: list[bool], equation: Any) -> tuple[list[bool], Any]:
    closed = equation.params["jaxpr"]
    if not any(used) and not versions.effect_kinds(equation):
        return [False] * len(equation.invars), None
    jaxpr, read = versions.pruned(closed, used)
    invars = [var for var, flag in zip(equation.invars, read, strict=True) if flag]
    outvars = [var for var, flag in zip(equation.outvars, used, strict=True) if flag]
    return read, equation.replace(
        invars=invars, outvars=outvars, params=equation.params | {"jaxpr": jaxpr}, effects=jaxpr.effects
    )


_tile_p = Primitive(versions.TILED_CALL)
_tile_p.multiple_results = True
# Under `jax_remat3` its program may hold high-level primitives. They are lowered with the tiles, and not before.
_tile_p.is_high = lambda *_, **__: False  # type: ignore[method-assign]
_tile_p.def_impl(_run_tiled)
_tile_p.def_effectful_abstract_eval(lambda *_, jaxpr, max_bytes: (jaxpr.out_avals, jaxpr.effects))
mlir.register_lowering(_tile_p, mlir.lower_fun(_run_tiled))
ad.primitive_jvps[_tile_p] = _jvp
batching.fancy_primitive_batchers[_tile_p] = _batch
versions.set_dead_code_rule(_tile_p, _without_dead_code)


def _apply(*operands: Any, derivative: _Derivative) -> Sequence[Any]:
    return derivative.apply(*operands)


# Only its transpose is tiled. To all else it is the ordinary ops that it stands for.
_linear_p = Primitive("optaxext_tile_derivative")
_linear_p.multiple_results = True
_linear_p.def_impl(_apply)
_linear_p.def_abstract_eval(lambda *_, derivative: derivative.avals)
mlir.register_lowering(_linear_p, mlir.lower_fun(_apply))
ad.primitive_transposes[_linear_p] = _transpose
ad.primitive_jvps[_linear_p] = lambda primals, tangents, derivative: jax.jvp(
    derivative.apply, tuple(primals), tuple(map(ad.instantiate_zeros, tangents))
)
batching.fancy_primitive_batchers[_linear_p] = lambda axis, operands, dims, derivative: (
    (_mapped(derivative.apply, axis, operands, dims, 0), [0] * len(derivative.avals))
    if any(dim is not None for dim in dims)
    else (_linear_p.bind(*operands, derivative=derivative), [None] * len(derivative.avals))
)
