"""Labels what the forward pass decides, so that remat and tiles store it and the backward pass follows it.

This comes before differentiation. A mask is stored as bits, a `top_k` or a sort as its indices, a maximum as the mask
of its winners, and a rounding as its result. What the backward pass does not read is not stored.
"""

import functools
from collections.abc import Collection, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.ad_checkpoint import checkpoint_name

from optaxext._program import calls
from optaxext._program.decisions import find_unsteady, is_decision, is_float, origin_of
from optaxext._program.graph import Function, Graph, Op, Value
from optaxext._program.marks import DECIDED, decided

DECISION = "optaxext decision"  # the name by which a checkpoint's policy saves it

_EXTREMES = {"reduce_max": lax.argmax, "reduce_min": lax.argmin}
_LEAST_PACKED = 1024  # a smaller mask is not worth the ops that pack it


def keep_decisions(graph: Graph, unsteady_inputs: Collection[Value] = ()) -> Graph:
    """Returns the same function, with each decision on a value that may round otherwise labelled."""
    inlined = calls.inline_jits(graph)
    unsteady, differentiated = find_unsteady(inlined, unsteady_inputs), _differentiated(inlined)
    changed: dict[Op, list[Op]] = {}
    for op in inlined.ops:
        if op.name in ("cond", "scan", "shard_map") or calls.remat_of(op):
            if new := _inside_programs(op, unsteady):
                changed[op] = new
        elif (function := _keeping(inlined, op, unsteady, differentiated)) and not _is_labelled(inlined, op):
            with op.source():
                changed[op] = calls.retraced(op, functools.partial(function, op))
    if not changed:
        return graph
    return Graph(graph.inputs, [new for op in inlined.ops for new in changed.get(op, [op])], inlined.results)


def _keeping(graph: Graph, op: Op, unsteady: Collection[Value], differentiated: Collection[Value]) -> Function | None:
    """Chooses the function that runs `op` and labels its decision, if it makes one."""
    if op.name in _EXTREMES and op.inputs[0] in unsteady and op.outputs[0] in differentiated:
        is_shift = len(op.params["axes"]) == 1 and _shifts_a_softmax(graph, op)
        return _shift if is_shift else _extreme
    if calls.programs(op):
        return _results if _decides_inside(op, unsteady) else None
    if not is_decision(graph, op, unsteady):
        return None
    if op.name == "sort":  # the sorted keys alone do not jump
        return _sort if len(op.inputs) > 1 else None
    return _top_k if op.name in ("top_k", "approx_top_k") else _results


def _inside_programs(op: Op, unsteady: Collection[Value]) -> list[Op] | None:
    def kept(program: Graph) -> Graph:
        return keep_decisions(program, _unsteady_inputs(op, program, unsteady))

    is_unchanged = []

    def change(program: Graph) -> Function:
        new = kept(program)
        is_unchanged.append(new is program)
        return new.run

    if op.name != "shard_map" and all(kept(program) is program for program in calls.programs(op)):
        return None
    ops = calls.with_programs(op, change)  # a shard_map's program can be traced only inside it
    return None if all(is_unchanged) else ops


def _unsteady_inputs(op: Op, program: Graph, unsteady: Collection[Value]) -> set[Value]:
    places = calls.operand_places(op, calls.programs(op).index(program))
    inputs = {inner for inner, place in zip(program.inputs, places, strict=True) if op.inputs[place] in unsteady}
    if op.name == "scan":
        constants, carries = calls.scan_parts(op)
        inputs.update(filter(is_float, program.inputs[constants : constants + carries]))
    return inputs


def _decides_inside(op: Op, unsteady: Collection[Value]) -> bool:
    """Whether a `while`, or a function with a custom derivative, is a decision as a whole, like a rounding of its own.

    One with products is a part of a model, whose results are too large to store.
    """
    if calls.has_product(op) or op.effects:
        return False
    for program in calls.programs(op):
        inside = program.expanded(calls.inlined)
        own = find_unsteady(inside, _unsteady_inputs(op, program, unsteady))
        if any(is_decision(inside, each, own) for each in inside.ops):
            return True
    return False


def _is_labelled(graph: Graph, op: Op) -> bool:
    """Whether this pass has been here before, as in `tile(remat_layers(fn))`."""
    while len(users := [user for value in op.outputs for user in graph.users.get(value, ())]) == 1:
        op = users[0]
        if op.name == DECIDED:
            return True
        if any(map(is_float, op.outputs)):
            break
    return False


def _differentiated(graph: Graph) -> set[Value]:
    """Finds the floats that a gradient of the results can reach."""
    reached = set(filter(is_float, graph.results))
    for op in reversed(graph.ops):
        if op.name != "stop_gradient" and not reached.isdisjoint(op.outputs):
            reached.update(value for value in op.inputs if jnp.issubdtype(value.aval.dtype, jnp.inexact))
    return reached


def _shifts_a_softmax(graph: Graph, extreme: Op) -> bool:
    """Whether the program has `sum(exp(z - z.max()))`, in which the gradient of the maximum cancels."""
    for op in graph.ops[graph.positions[extreme] :]:
        exp = graph.producers.get(origin_of(graph, op.inputs[0])) if op.name == "reduce_sum" else None
        sub = graph.producers.get(origin_of(graph, exp.inputs[0])) if exp and exp.name == "exp" else None
        if sub and sub.name == "sub" and origin_of(graph, sub.inputs[1]) is extreme.outputs[0]:
            return True
    return False


def _kept(array: Any) -> Any:
    kind = jax.typeof(array)
    if kind.dtype != bool or kind.size < _LEAST_PACKED or kind.shape[-1] < 8 or kind.sharding.spec[-1]:
        return checkpoint_name(decided(array), DECISION)
    bits = _kept(jnp.packbits(array, axis=-1))
    return jnp.unpackbits(bits, axis=-1, count=kind.shape[-1]).astype(bool)


def _results(op: Op, *operands: Any) -> list[Any]:
    return [_kept(result) for result in op.run(operands)]


def _top_k(op: Op, array: Any) -> list[Any]:
    """The values are looked up by the stored indices, or their gradient would go by indices of its own."""
    axis = op.params.get("axis", op.params.get("reduction_dimension", -1))
    indices = _kept(op.run([lax.stop_gradient(array)])[1])
    return [jnp.take_along_axis(array, indices, axis, mode="promise_in_bounds"), indices]


def _sort(op: Op, *arrays: Any) -> list[Any]:
    axis, keys = op.params["dimension"], lax.stop_gradient(arrays[: op.params["num_keys"]])
    spec = jax.typeof(keys[0]).sharding.spec
    positions = lax.broadcasted_iota(jnp.int32, keys[0].shape, axis, out_sharding=spec if any(spec) else None)
    order = _kept(lax.sort([*keys, positions], axis, op.params["is_stable"], len(keys))[-1])
    return [jnp.take_along_axis(array, order, axis, mode="promise_in_bounds") for array in arrays]


def _extreme(op: Op, array: Any) -> list[Any]:
    axes, fixed = tuple(op.params["axes"]), lax.stop_gradient(array)
    (best,) = op.run([fixed])
    return [_with_winners(axes, best, array, _kept(fixed == lax.expand_dims(best, axes)))]


def _shift(op: Op, array: Any) -> list[Any]:
    """It makes no difference which of several winners gets a gradient that cancels, so one index is enough."""
    (axis,), fixed = op.params["axes"], lax.stop_gradient(array)
    index = _kept(_EXTREMES[op.name](fixed, axis, jnp.int32))
    others = [at for at in range(array.ndim) if at != axis]
    winners = lax.expand_dims(index, [axis]) == lax.expand_dims(lax.iota(jnp.int32, array.shape[axis]), others)
    return [_with_winners((axis,), op.run([fixed])[0], array, winners)]


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _with_winners(axes: tuple[int, ...], best: Any, array: Any, winners: Any) -> Any:
    """Returns `best`, whose derivative the `winners` in `array` share equally, as they do in JAX's own rule."""
    return best


@_with_winners.defjvp
def _share_between_winners(axes: tuple[int, ...], primals: Sequence[Any], tangents: Sequence[Any]) -> tuple[Any, Any]:
    weights = primals[2].astype(primals[0].dtype)
    return _with_winners(axes, *primals), jnp.sum(tangents[1] * weights, axes) / jnp.sum(weights, axes)
