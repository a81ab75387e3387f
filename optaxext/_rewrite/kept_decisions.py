"""Labels what the forward pass decides, so that remat and tiles store it and the backward pass follows it.

This comes before differentiation. A mask is stored as bits, a `top_k` or a sort as its indices, a maximum as the mask
of its winners, and a rounding as its result. What the backward pass does not read is not stored.
"""

import functools
from collections.abc import Collection, Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.ad_checkpoint import checkpoint_name

from optaxext._program import calls
from optaxext._program.decisions import COMPARISONS, LABELS, find_unsteady, is_decision, is_float, jumps, origin_of
from optaxext._program.equality import value_key
from optaxext._program.graph import Function, Graph, Op, Value
from optaxext._program.marks import decided, decided_bits

DECISION = "optaxext decision"  # the name by which a checkpoint's policy saves it
SAVE_DECISIONS = jax.checkpoint_policies.save_only_these_names(DECISION)

_EXTREMES = {"reduce_max": lax.argmax, "reduce_min": lax.argmin}
_LEAST_PACKED = 1024  # a smaller mask is not worth the ops that pack it


def keep_decisions(graph: Graph, unsteady_inputs: Collection[Value] = ()) -> Graph:
    """Returns the same function, with each decision on a value that may round otherwise labelled."""
    inlined = _merge_comparisons(calls.inline_jits(graph))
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


def _inside_programs(op: Op, unsteady: Collection[Value]) -> list[Op]:
    """Returns `op` with the decisions in its programs labelled, or nothing if none of their ops could be one."""
    if not any(jumps(each) or each.name in _EXTREMES for each in calls.nested_ops(op)):
        return []
    changes = []

    def change(program: Graph) -> Function:
        new = keep_decisions(program, _unsteady_inputs(op, program, unsteady))
        changes.append(new is not program)
        return new.run

    if (remat := calls.remat_of(op)) and not remat.is_differentiated:
        # The user's own checkpoint saves them too, since tiles give its recomputation other shapes.
        inside = jax.checkpoint(change(calls.programs(op)[0]), policy=_with_decisions(remat.policy))
        return calls.retraced(op, inside) if any(changes) else []
    ops = calls.with_programs(op, change)
    return ops if any(changes) else []


def _with_decisions(policy: Any) -> Any:
    if policy in (None, jax.checkpoint_policies.nothing_saveable):
        return SAVE_DECISIONS
    if policy is jax.checkpoint_policies.everything_saveable:
        return policy
    if hasattr(policy, "saveable_names"):  # `jax_remat3` may know a policy only by its class
        return jax.checkpoint_policies.save_only_these_names(DECISION, *policy.saveable_names)
    # `save_from_both_policies` refuses one that offloads.
    return lambda *operation, **params: SAVE_DECISIONS(*operation, **params) or policy(*operation, **params)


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
    return any(user.name in LABELS for value in op.outputs for user in graph.users.get(value, ()))


def _merge_comparisons(graph: Graph) -> Graph:
    """Makes a comparison that is written twice, as in an ELU, only once."""
    first: dict[Hashable, Op] = {}

    def visit(op: Op) -> Graph | None:
        if op.name not in COMPARISONS:
            return None
        operands = (value if value.constant is None else value_key(value.constant) for value in op.inputs)
        earlier = first.setdefault((op.name, op.outputs[0].aval, *operands), op)
        return None if earlier is op else Graph([], [], earlier.outputs)

    return graph.expanded(visit)


def _differentiated(graph: Graph) -> set[Value]:
    """Finds the floats that a gradient of the results can reach."""
    reached = set(filter(is_float, graph.results))
    for op in reversed(graph.ops):
        if op.name != "stop_gradient" and not reached.isdisjoint(op.outputs):
            reached.update(value for value in op.inputs if is_float(value) or _is_complex(value))
    return reached


def _is_complex(value: Value) -> bool:
    return hasattr(value.aval, "dtype") and bool(jnp.issubdtype(value.aval.dtype, jnp.complexfloating))


def _shifts_a_softmax(graph: Graph, extreme: Op) -> bool:
    """Whether the program has `sum(exp(z - z.max()))`, in which the gradient of the maximum cancels."""
    for op in graph.ops[graph.positions[extreme] :]:
        exp = graph.producers.get(origin_of(graph, op.inputs[0])) if op.name == "reduce_sum" else None
        sub = graph.producers.get(origin_of(graph, exp.inputs[0])) if exp and exp.name == "exp" else None
        if sub and sub.name == "sub" and origin_of(graph, sub.inputs[1]) is extreme.outputs[0]:
            return True
    return False


def _kept(array: Any, whole_axes: Sequence[int] = ()) -> Any:
    """Labels `array`. A mask is packed along an axis that tiles can still split, or else one of the `whole_axes`."""
    kind = jax.typeof(array)
    axes = [axis for axis, size in enumerate(kind.shape) if size >= 8 and not kind.sharding.spec[axis]]
    if kind.dtype != bool or kind.size < _LEAST_PACKED or not axes:
        return checkpoint_name(decided(array), DECISION)
    axis = max(axes, key=lambda axis: (kind.shape[axis] % 8 == 0, axis in whole_axes, axis))
    bits = checkpoint_name(decided_bits(array, axis), DECISION)
    return jnp.unpackbits(bits, axis, count=kind.shape[axis]).astype(bool)


def _results(op: Op, *operands: Any) -> list[Any]:
    return [_kept(result) for result in op.run(operands)]


def _top_k(op: Op, array: Any) -> list[Any]:
    """The values are looked up by the stored indices, or their gradient would go by indices of its own."""
    axis = op.params.get("axis", op.params.get("reduction_dimension", -1))
    indices = _kept(op.run([lax.stop_gradient(array)])[1])
    return [jnp.take_along_axis(array, indices, axis, mode="promise_in_bounds"), indices]


def _sort(op: Op, *arrays: Any) -> list[Any]:
    """As in `_top_k`, what has a gradient is looked up in the stored order."""
    axis, kind = op.params["dimension"], jax.typeof(arrays[0])
    spec = kind.sharding.spec if any(kind.sharding.spec) else None
    positions = lax.broadcasted_iota(jnp.int32, kind.shape, axis, out_sharding=spec)
    *in_order, order = map(_kept, op.run([*lax.stop_gradient(arrays), positions]))
    for at, array in enumerate(arrays):
        if jnp.issubdtype(array.dtype, jnp.inexact):
            in_order[at] = jnp.take_along_axis(array, order, axis, mode="promise_in_bounds")
    return in_order


def _extreme(op: Op, array: Any) -> list[Any]:
    axes, fixed = tuple(op.params["axes"]), lax.stop_gradient(array)
    (best,) = op.run([fixed])
    return [_with_winners(axes, best, array, _kept(fixed == lax.expand_dims(best, axes), axes))]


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
