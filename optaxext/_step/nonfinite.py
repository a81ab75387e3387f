"""Makes a batch whose loss or gradient is not finite cost one step, under any optimizer.

Such a gradient reaches the optimizer as NaN throughout. Guards inside it then see and count the bad step, and all that
is computed from it is NaN too, across a global clip as well. Afterwards, each entry that came out NaN keeps its old
value. That select fuses with the optimizer's own arithmetic, and needs to know nothing of how its state is laid out.

Only the test of the gradient is a reduction. It covers one layer at a time wherever the layers step in their loop, so
a layer whose own gradient is finite may step although another's is not.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax

from optaxext._program import versions
from optaxext._program.barriers import varying_axes
from optaxext._program.graph import Graph, Op, Value
from optaxext._program.marks import Label
from optaxext._protocol.descriptions import description_of, is_described, outermost
from optaxext._step.guards import LEAST_STORED, is_finite, nan_if_nonfinite, old_if_nan
from optaxext._tree.dtypes import is_trainable
from optaxext._tree.memory import is_on_host, on_device, placed_like

# From the gradients and the loss, to the new parameters and state.
Update = Callable[[Any, jax.Array], tuple[Any, Any]]


def guarded_update(update: Update, params: Any, state: Any, grads: Any, loss: jax.Array) -> tuple[Any, Any, jax.Array]:
    """The new parameters and state, and flags that say what was not finite.

    There is one flag for each gradient, then one for the loss, and one for the optimizer's own arithmetic.
    """
    is_entrywise = bool(outermost(state, lambda node: isinstance(node, optax.ZeroNansState)))
    is_loss_finite, (gradients, structure) = jnp.isfinite(loss), jax.tree.flatten(grads)
    shown = [_as_shown(gradient, is_loss_finite, is_entrywise) for gradient in gradients]
    shown.append(jnp.where(is_loss_finite, loss, jnp.nan))

    def flat_update(*arrays: jax.Array) -> tuple[Any, Any]:
        return update(jax.tree.unflatten(structure, arrays[:-1]), arrays[-1])

    closed, shapes = jax.make_jaxpr(flat_update, return_shape=True)(*shown)
    graph, count = Graph.of(versions.without_dead_code(closed)), len(jax.tree.leaves(shapes[0]))
    guarded = _without_nans(graph, _guarded_arrays((params, state), shapes), count)
    *new, probe = guarded.rebuilt(guarded.ops, [*guarded.results, _smallest_weight(graph, count)]).run(*shown)

    # To test a gradient that the optimizer does not read would add a frozen leaf's backward pass to the step.
    read, flags = {*graph.users, *graph.results}, []
    for gradient, value in zip(gradients, graph.inputs, strict=False):
        flags.append(~is_finite(gradient) if value in read and not is_entrywise else False)
    flags += [~is_loss_finite, jnp.any(jnp.isnan(probe))]
    new_params, new_state = jax.tree.unflatten(jax.tree.structure(shapes), new)
    return new_params, new_state, jnp.stack(flags)


def _as_shown(gradient: jax.Array, is_loss_finite: jax.Array, is_entrywise: bool) -> jax.Array:
    """The gradient that the optimizer gets. `optax.zero_nans` is asked to drop single entries, so it gets those."""
    if devices := tuple(varying_axes(is_loss_finite) - varying_axes(gradient)):
        # Under `shard_map`, the devices that share a gradient must decide alike.
        is_loss_finite = lax.pmin(is_loss_finite.astype(jnp.int32), devices) == 1
    if is_entrywise:
        return jnp.where(is_loss_finite & jnp.isfinite(gradient), gradient, jnp.nan)
    return nan_if_nonfinite(gradient, is_loss_finite)


def _without_nans(graph: Graph, olds: Sequence[Any], weight_count: int) -> Graph:
    """The optimizer's `graph`, whose results keep the entries of `olds` in place of NaNs. The weights come first."""
    changed, results = graph.descendants(graph.inputs), list(graph.results)
    ops = {op: op for op in graph.ops}
    weights: dict[Value, Value] = {}  # the guarded ones, by the optimizer's results
    guards = []
    for at, (new, old) in enumerate(zip(graph.results, olds, strict=True)):
        if old is None or new not in changed:
            continue
        if is_on_host(old) and (send := graph.producers.get(new)) and send.name == "device_put":
            # Offloaded state is guarded between its two transfers, so that the guard adds none.
            (computed,) = send.inputs
            guards.append(_guard(computed, _fetched(graph, old)))
            ops[send] = send.on(guards[-1].outputs)
            continue
        weight = _weight_made_with(graph, new, weights) if at >= weight_count else None
        guards.append(_guard(new, Value(jax.typeof(old), old), weight))
        results[at] = guards[-1].outputs[0]
        if at < weight_count:
            weights[new] = results[at]
    return graph.rebuilt([*ops.values(), *guards], results)


def _guard(new: Value, old: Value, weight: Value | None = None) -> Op:
    def run(new: jax.Array, old: jax.Array, *weight: jax.Array) -> list[Any]:
        kept = old_if_nan(on_device(new), on_device(old), *weight)
        return [placed_like(new, kept)]

    return Op("guard", (new, old) if weight is None else (new, old, weight), (new.fresh(),), run)


def _fetched(graph: Graph, array: jax.Array) -> Value:
    """The optimizer's own copy of an offloaded `array` on the device, or else the array."""
    held: set[Value] = set()
    for op in graph.ops:
        if op.label is Label.ORDERED and op.inputs[-1].constant is array:
            held.update(op.outputs)
        elif op.name == "device_put" and (op.inputs[0] in held or op.inputs[0].constant is array):
            return op.outputs[0]
    return Value(jax.typeof(array), array)


def _weight_made_with(graph: Graph, moment: Value, weights: Mapping[Value, Value]) -> Value | None:
    """The guarded weight that is computed from `moment`, or by way of the call that computes it."""
    pending, seen = list(graph.producers[moment].outputs) if moment in graph.producers else [], set()
    while pending:
        value = pending.pop()
        if value.shape == moment.shape and value not in seen:
            if value in weights:
                return weights[value]
            seen.add(value)
            for op in graph.users.get(value, ()):
                pending += op.outputs
    return None


def _smallest_weight(graph: Graph, weight_count: int) -> Value:
    """A rate or a state that is NaN spoils every leaf. So a small one tells, and costs nothing to look at."""
    changed = graph.descendants(graph.inputs)
    small = [value for value in graph.results[:weight_count] if value in changed and 0 < value.size < LEAST_STORED]
    return min(small, key=lambda value: value.size, default=Value(jax.typeof(np.float32(0)), np.float32(0)))


def _guarded_arrays(old: Any, shapes: Any) -> list[Any]:
    """For each of the update's results, the array that it replaces, or None if it needs no guard."""
    before, after = dict(jax.tree.leaves_with_path(_unguarded_removed(old))), jax.tree.leaves_with_path(shapes)
    arrays = []
    for path, new in after:
        is_alike = path in before and is_trainable(new) and jnp.shape(before[path]) == new.shape
        arrays.append(before[path] if is_alike else None)
    return arrays


def _unguarded_removed(tree: Any) -> Any:
    """`tree` with None for the metrics, which must show a NaN, and for accumulators.

    An accumulator lets no NaN in, and steps its optimizer in place. To keep the old state would copy it.
    """

    def visit(state: Any) -> Any:
        if not is_described(state):
            return state
        description = description_of(state)
        if description.buffers:
            return None
        fields = state._asdict().items()
        return state._make(
            None if name in description.resuming.records else _unguarded_removed(field) for name, field in fields
        )

    return jax.tree.map(visit, tree, is_leaf=is_described)
