"""Repeats the backward pass where an update needs a global reduction, so that no gradient waits for it.

Each pass computes again the full-size values that it needs. A reduction is computed once, in the first pass that can.
"""

import dataclasses
from collections.abc import Collection, Iterable, Mapping, Sequence

from optaxext._program import calls
from optaxext._program.decisions import is_float
from optaxext._program.gradients import PASS_START, GradientFlow
from optaxext._program.graph import Graph, Op, Value, copied
from optaxext._program.marks import Label
from optaxext._rewrite.kept_gradients import Skipped, reading_scan, storing_scan
from optaxext._rewrite.xla.waiting import wait_op


@dataclasses.dataclass(frozen=True)
class Schedule:
    """The index of the first pass in which each full-size op can run, and in which each leaf can step."""

    ops: dict[Op, int]
    leaves: dict[str, int]


def schedule_passes(
    graph: Graph, flow: GradientFlow, scanned: Collection[str], stored: Collection[Value], new: Mapping[str, Value]
) -> Schedule:
    """`stored` are the parameters and the state, and `new` the parameters after the step."""
    schedule = Schedule({}, {})
    reads: dict[Value, dict[str, int]] = {}  # of a reduction: the last pass that it reads of each leaf
    remembering = graph.descendants(value for value in stored if value.size > 1)
    of_gradient: set[Value] = set()  # full-size values that are made of gradients and single numbers alone
    plain_reads: dict[Value, dict[str, int]] = {}  # `reads`, of such values only

    for op in graph.ops:
        leaves = flow.leaves_of(op)
        read, plainly = (_merged(table.get(value, {}) for value in op.inputs) for table in (reads, plain_reads))
        if flow.is_conditional_step(op):
            continue
        if not leaves:
            reads.update(dict.fromkeys(op.outputs, read) if read else {})
            plain_reads.update(dict.fromkeys(op.outputs, plainly) if plainly else {})
            continue
        # A leaf's own reduction needs no further pass, unless the leaf comes layer by layer. Then one is spent only on
        # a reduction of the gradient itself: it may be the model's only leaf, and the reduction a global norm.
        waits = [index + (leaf not in leaves) for leaf, index in read.items()]
        waits += [index + 1 for leaf, index in plainly.items() if leaf in scanned]
        index = schedule.ops[op] = max(
            [0, *waits, *(schedule.ops[graph.producers[value]] for value in flow.full_size_inputs(op))]
        )
        schedule.leaves.update({leaf: max(index, schedule.leaves.get(leaf, 0)) for leaf in leaves})
        is_plain = op.leaf is not None or all(
            value in of_gradient or value not in remembering or value.size == 1 for value in op.inputs
        )
        own = dict.fromkeys(leaves, index)
        for value in op.outputs:
            if value in flow.owners:
                of_gradient.update([value] if is_plain else [])
            else:
                reads[value], plain_reads[value] = _merged([read, own]), own if is_plain else {}

    for leaf, value in new.items():
        if leaf in schedule.leaves and value.size == 1 and reads.get(value, {}).keys() - {leaf}:
            schedule.leaves[leaf] = 1
    return schedule


def _merged(tables: Iterable[dict[str, int]]) -> dict[str, int]:
    filled = [table for table in tables if table]
    if len(filled) == 1:
        return filled[0]
    merged: dict[str, int] = {}
    for table in filled:
        merged |= {leaf: index for leaf, index in table.items() if index >= merged.get(leaf, 0)}
    return merged


def repeat_backward(graph: Graph, flow: GradientFlow, schedule: Schedule, skipped: Skipped) -> Graph:
    """Gives each pass a copy of the backward and full-size ops, but for the `skipped`. Only a first copy prints."""
    first = {op: 0 for op in graph.ops if flow.pass_of(op) is not None} | schedule.ops
    ops: list[Op] = []
    new: dict[Value, Value] = {}
    reductions: list[Value] = []
    once, buffers = dict.fromkeys(skipped.ops), list[Value]()
    for index in range(max(first.values()) + 1):
        earlier, new, reductions = reductions, {}, []
        arrived: list[Value] = []  # what tells that this pass has come as far as the skipped part
        for op in (op for op in graph.ops if first.get(op, index + 1) <= index):
            if index and op in once:
                ops += _held_back(op, arrived, skipped, new)
                continue
            copy = copied(op, new)
            if (
                first[op] == index
            ):  # later passes, and the rest of the step, read all but full-size values from this copy
                kept = [value for value in op.outputs if value not in flow.owners]
                new |= {value: value for value in kept}
                reductions += [value for value in kept if op in schedule.ops and value in graph.users]
                own = [copy.on(copy.inputs, map(new.__getitem__, op.outputs))]
                if op is skipped.scan:
                    own, buffers = storing_scan(own[0], skipped.layers)
                ops += own
            elif op.name == PASS_START:
                # The wait also hides from XLA that the passes are alike, or it would merge them.
                wait = wait_op(copy.inputs, earlier, arrived := list(copy.outputs))
                ops.append(dataclasses.replace(wait, name=PASS_START, params={"index": index}))
            elif op is skipped.scan:
                carries = calls.scan_parts(op)[1]
                arrived = list(copy.outputs[:carries]) or arrived
                ops += [
                    *reading_scan(copy, buffers),
                    *_held_back(op.on((), op.outputs[:carries]), arrived, skipped, new),
                ]
            else:
                new |= {value: value for value in op.outputs if op in schedule.ops and value not in flow.owners}
                ops += _silenced(copy)
    last = {value: copy for value, copy in new.items() if value in flow.owners}
    rest = [op.with_replaced(last) for op in graph.ops if op not in first]
    loss = [op for op in rest if op.label is Label.LOSS]  # the guard of each layer reads it, so it comes first
    return graph.rebuilt(loss + ops + rest, [last.get(value, value) for value in graph.results])


def _held_back(op: Op, arrived: Sequence[Value], skipped: Skipped, new: dict[Value, Value]) -> list[Op]:
    """Gives a later pass the first one's results of `op`, behind waits that it adds to `new`.

    Without them XLA would see that a lookup's gradient is made twice from one cotangent, and would keep it.
    """
    waits = []
    for value in op.outputs:
        new[value] = value
        if value not in skipped.gradients and is_float(value):
            new[value] = value.fresh()
            waits.append(wait_op([value], arrived, [new[value]]))
    return waits


def _silenced(op: Op) -> list[Op]:
    if not op.effects:
        return [op]
    if not calls.programs(op):
        return []
    return calls.with_programs(
        op, lambda graph: graph.rebuilt([new for old in graph.ops for new in _silenced(old)]).run
    )
