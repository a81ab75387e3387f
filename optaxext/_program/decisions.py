"""Finds the ops that jump, at which computing a value a second time changes more than its last bit.

A value that is computed again, in another loop or on blocks of another shape, may round otherwise. Smooth arithmetic
does not mind. A comparison, an argmax, a sort or a rounding does, in two ways:

- It may decide otherwise the second time, so that a token's gradient goes to an expert that never saw the token.
  `is_decision` finds those ops. Their results have to be stored.
- It may read two roundings of one value. In `z == z.max()` the tie is exact, so a stored maximum misses a recomputed
  `z` in most rows. `find_mixing` finds the ops that have to be computed together.

A pass that recomputes anything asks these two, and leaves alone what `runs_once`. The analysis follows one value, so it
does not know of a tie between two that the user's own program computes separately.

How each pass keeps to that:

- Remat's policies save what `kept_decisions` has labelled, and so do the user's own checkpoints under tiles.
- Under tiles a labelled op runs in one loop only, and `sealing` makes an op that jumps go by blocks whole or not at
  all. So a scale by the largest entry of all leaves its array whole.
- A plan keeps only the results of products and attention, which no tie survives, and masks of random bits.
- Slices of the batch run each op once for an example. A loss in which examples meet runs the model twice, and only if
  it stores no decision.
- Both backward passes read the same stored decisions. An optimizer's comparison of a gradient with its own entries is
  sealed, so that leaf may step late. A loop that steps a stack repeats transformed weights, but no decision on them.
- A deferred tied gradient only moves a product. Dropped residuals repeat casts, rearrangements and smooth ops.

These need no storing:

- A maximum under `stop_gradient` that only shifts a softmax. Without `stop_gradient`, it stores one index a row.
- A kink, as in ReLU, `abs`, `clip` or max pooling. The backward pass takes the slope at one rounding of the operand,
  which is a right gradient within that rounding.
- A guard, as in `sqrt(where(x > 0, x, 1))`, which is computed again with `x`. A stored mask could let a bad `x` pass.
- Elementwise float32 arithmetic on stored arrays, counters and random bits, which is taken to repeat itself.

Labels cannot reach inside a function with a custom derivative. If it decides and has no product, as a straight-through
rounding has not, its result is stored. One with products is recomputed as a whole, as under `jax.checkpoint`.
"""

import collections
import heapq
from collections.abc import Callable, Collection, Hashable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from optaxext._program import calls
from optaxext._program.axis_rules import COPIES, ELEMENTWISE
from optaxext._program.graph import Graph, Op, Value
from optaxext._program.marks import DECIDED, DECIDED_BITS, MARK

SEALED_ONCE = "optaxext_decide_once"  # the name of a call that compares an array with some of its own entries
LABELS = frozenset({DECIDED, DECIDED_BITS})
ORDERS = frozenset({"approx_top_k", "argmax", "argmin", "sort", "top_k"})

COMPARISONS = frozenset({"eq", "eq_to", "ge", "gt", "le", "le_to", "lt", "lt_to", "ne"})
_ROUNDINGS = frozenset({"ceil", "floor", "round", "sign"})
_CASTS = frozenset({"bitcast_convert_type", "convert_element_type"})
_SAME_NUMBERS = COPIES | {"broadcast_in_dim", "pvary", "stop_gradient", DECIDED, MARK}
# Each entry of their results is an entry of an operand, but for its sign.
_EXACT = _SAME_NUMBERS | ORDERS | {"abs", "clamp", "concatenate", "cummax", "cummin", "dynamic_slice", "fence"}
_EXACT |= {"gather", "max", "min", "neg", "pad", "reduce_max", "reduce_min", "rev", "select_n", "slice", "split"}
# These have poles or a bounded domain, from which a comparison may have to keep their operands.
_SINGULAR = {"acos", "acosh", "asin", "atanh", "erf_inv", "lgamma", "log", "log1p", "pow", "rsqrt", "sqrt"}
_BEFORE_SINGULAR = _SAME_NUMBERS | {"abs", "add", "max", "min", "mul", "neg", "select_n", "sub"}


class Mixing(NamedTuple):
    """How an op that jumps reads some values along several paths.

    Attributes:
        sources: Those values.
        ops: All ops on those paths in order, of which the last is the one that jumps. Empty if there are no sources.
        selects: Whether a path picks out entries, as a maximum over an axis does.
    """

    sources: tuple[Value, ...] = ()
    ops: tuple[Op, ...] = ()
    selects: bool = False


def is_float(value: Value) -> bool:
    return hasattr(value.aval, "dtype") and bool(jnp.issubdtype(value.aval.dtype, jnp.floating))


def jumps(op: Op) -> bool:
    """Whether the last bit of an operand can change a result of this primitive by a whole step."""
    if op.name in COMPARISONS:
        return is_float(op.inputs[0]) and op.inputs[0] is not op.inputs[1]
    if op.name in _CASTS:
        return is_float(op.inputs[0]) and not jnp.issubdtype(op.outputs[0].aval.dtype, jnp.inexact)
    return (op.name in ORDERS or op.name in _ROUNDINGS or op.name == "rem") and any(map(is_float, op.inputs))


def runs_once(op: Op) -> bool:
    """Whether `op` holds a decision that an earlier pass has found may not be made again."""
    return any(each.name in LABELS or each.params.get("name") == SEALED_ONCE for each in calls.nested_ops(op))


def find_unsteady(graph: Graph, known: Collection[Value] = ()) -> set[Value]:
    """Finds the floats that may round otherwise when they are computed again, given those `known` among the inputs.

    A product or a sum may add in another order, and XLA may skip any rounding to half precision. Other elementwise
    arithmetic is taken to repeat itself, and so is what is made of counters and random bits alone.
    """
    data, unsteady = set(filter(is_float, graph.inputs)), set(known)
    for op in graph.ops:
        if not any(value in data or _is_constant_array(value) for value in op.inputs):
            continue
        floats = list(filter(is_float, op.outputs))
        data.update(floats)
        if op.name not in _ROUNDINGS and not (unsteady.isdisjoint(op.inputs) and _repeats_itself(op)):
            unsteady.update(floats)
    return unsteady


def is_decision(graph: Graph, op: Op, unsteady: Collection[Value]) -> bool:
    """Whether `op` jumps on a value that may round otherwise, so that its result has to be stored."""
    if not jumps(op) or not any(value in unsteady for value in op.inputs):
        return False
    if op.name not in COMPARISONS:
        return True
    for value, other in (op.inputs, op.inputs[::-1]):
        if _is_infinite(graph, other) or (other not in unsteady and _needs_guard(graph, value)):
            return False
    operands = {origin_of(graph, value) for value in op.inputs}
    for user in graph.users.get(op.inputs[0], ()):
        is_difference = user.name == "sub" and {origin_of(graph, value) for value in user.inputs} == operands
        if is_difference and _needs_guard(graph, user.outputs[0]):
            return False
    return True


def find_mixing(graph: Graph, op: Op, is_recomputed: Callable[[Value], bool] = lambda value: True) -> Mixing:
    """Follows the operands of an op that jumps, or of a call around one, back to where their paths meet.

    A path ends where arithmetic blends many entries, since no exact tie survives that. Two paths that part and rejoin
    within elementwise arithmetic, as in a GELU, count as one.
    """
    if not (jumps(op) or (calls.is_call(op) and not calls.has_product(op) and any(map(jumps, calls.nested_ops(op))))):
        return Mixing()
    paths: dict[Value, set[Hashable]] = collections.defaultdict(set)  # each is named by its latest turn
    pending: list[int] = []
    walked, sources = [op], []

    def reach(value: Value, path: Hashable) -> None:
        if is_float(value) and value in graph.producers:
            paths[value].add(path)
            if (position := -graph.positions[graph.producers[value]]) not in pending:
                heapq.heappush(pending, position)

    for value in op.inputs:
        reach(value, value)
    while pending:
        maker = graph.ops[-heapq.heappop(pending)]
        for value in maker.outputs:
            if len(paths[value]) > 1 and is_recomputed(value) and not _is_exact(graph, value):
                sources.append(value)
                paths[value] = {value}
        if not _ends_ties(graph, maker):
            walked.append(maker)
            onward = {maker} if _selects(maker) else set().union(*(paths[value] for value in maker.outputs))
            for value in maker.inputs:
                for path in onward:
                    reach(value, path)

    ops, reached = [], set(sources)
    for each in reversed(walked):
        if not reached.isdisjoint(each.inputs):
            reached.update(each.outputs)
            ops.append(each)
    return Mixing(tuple(sources), tuple(ops), any(map(_selects, ops[:-1])))


def verify_decisions(graph: Graph, before: Graph) -> None:
    """Raises if the loops added since `before` repeat a stored decision, or give an op two roundings of one value."""
    runs: collections.Counter[Op] = collections.Counter()
    for op in graph.ops:
        runs.update(op.params["ops"] if op.name == calls.TILES and op not in before.positions else [op])
    repeated = {value for op, count in runs.items() if count > 1 for value in op.outputs}
    flat = Graph(graph.inputs, runs, graph.results)
    for op, count in runs.items() if repeated else ():
        if count > 1 and runs_once(op):
            raise AssertionError("A stored decision is made twice")
        if jumps(op) and find_mixing(flat, op, repeated.__contains__).sources:
            raise AssertionError(f"{op.name} may read two roundings of one value")


def origin_of(graph: Graph, value: Value) -> Value:
    """Returns the value of which this one is a cast, a broadcast or another arrangement."""
    while (op := graph.producers.get(value)) is not None and op.name in _SAME_NUMBERS:
        value = op.inputs[0]
    return value


def _primitives(op: Op) -> list[Op]:
    return [each for each in calls.nested_ops(op) if not calls.is_call(each)]


def _is_constant_array(value: Value) -> bool:
    return value.constant is not None and value.size > 1 and is_float(value)


def _is_infinite(graph: Graph, value: Value) -> bool:
    constant = origin_of(graph, value).constant
    return constant is not None and not isinstance(constant, jax.Array) and bool(np.all(np.isinf(constant)))


def _copies_exactly(op: Op) -> bool:
    if op.name == "convert_element_type":
        return bool(op.outputs[0].aval.dtype.itemsize >= op.inputs[0].aval.dtype.itemsize)
    return op.name in _EXACT


def _repeats_itself(op: Op) -> bool:
    for each in _primitives(op):
        is_half = any(is_float(value) and value.aval.dtype.itemsize < 4 for value in each.outputs)
        if not _copies_exactly(each) and (each.name not in ELEMENTWISE or is_half):
            return False
    return True


def _is_exact(graph: Graph, value: Value) -> bool:
    """Whether `value` holds entries of the program's inputs, with no arithmetic on them."""
    seen, pending = {value}, [value]
    while pending:
        if (op := graph.producers.get(pending.pop())) is None:
            continue
        if not all(map(_copies_exactly, _primitives(op))):
            return False
        pending += [each for each in op.inputs if is_float(each) and each not in seen]
        seen.update(op.inputs)
    return True


def _needs_guard(graph: Graph, value: Value) -> bool:
    """Whether `value` goes on into a root, a logarithm or a divisor, as in `sqrt(where(x > 0, x, 1))`.

    A stored mask would let a recomputed `x` of -1e-8 through. So that comparison is computed again with `x`.
    """
    pending = [origin_of(graph, value)]
    seen = set(pending)
    while pending:
        current = pending.pop()
        for op in graph.users.get(current, ()):
            is_divisor = (op.name == "div" and op.inputs[1] is current) or (
                op.name == "integer_pow" and op.params["y"] < 0
            )
            if is_divisor or op.name in _SINGULAR:
                return True
            if op.name in _BEFORE_SINGULAR and op.outputs[0] not in seen:
                seen.add(op.outputs[0])
                pending.append(op.outputs[0])
    return False


def _selects(op: Op) -> bool:
    """Whether an entry of the result can come from another position than its own."""
    stays = ELEMENTWISE | (_SAME_NUMBERS - {"transpose"})
    return any(each.name not in stays for each in _primitives(op))


def _ends_ties(graph: Graph, op: Op) -> bool:
    """Whether the results of `op` are new numbers, which equal an entry of its operands only by chance."""
    if op.effects or op.name in ("fence", "optimization_barrier", "wait") or calls.has_product(op) or runs_once(op):
        return True
    maker = graph.producers.get(origin_of(graph, op.inputs[0])) if op.inputs else None
    if op.name == "exp":  # a softmax subtracts its maximum only to keep from overflowing
        return maker is not None and maker.name == "sub"
    if op.name in ("add", "sub"):  # the shift has cancelled in a log-sum-exp and in a log-softmax
        return any(_is_log_of_sum(graph, value) for value in op.inputs)
    if op.name == "reduce_sum":  # a sum under a mask may pick one entry, such as the label's
        return maker is None or not _is_masking(graph, maker)
    return False


def _is_log_of_sum(graph: Graph, value: Value) -> bool:
    names: list[str] = []
    while len(names) < 3 and (op := graph.producers.get(origin_of(graph, value))) is not None and op.inputs:
        names.append(op.name)
        value = op.inputs[0]
    return names in (["log", "reduce_sum", "exp"], ["log", "abs", "reduce_sum"])


def _is_masking(graph: Graph, op: Op) -> bool:
    if op.name == "mul":
        return any(value.size > 1 and _is_exact(graph, value) for value in op.inputs)
    return any(each.name == "select_n" for each in calls.nested_ops(op))
