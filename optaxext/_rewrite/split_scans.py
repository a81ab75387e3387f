"""Lets the last layers of a scan do other work than the rest, at no cost when the step runs.

A pass writes the difference as a branch in the scan's body, so that all later passes still see one loop over whole
stacks. The very last pass splits that loop where the branch changes sides.
"""

import dataclasses
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
from jax import lax

from optaxext._program import calls
from optaxext._program.graph import Graph, Op, Value
from optaxext._program.marks import mark


@dataclasses.dataclass(frozen=True)
class _Last:
    """The label of a flag that is set in a scan's last `count` iterations."""

    count: int


def unless_last(count: int, remaining: Any, usual: Callable[[], list[Any]], last: Callable[[], list[Any]]) -> list[Any]:
    """In the body of a scan that has `remaining` iterations after this one, runs `last` in the last `count`."""
    return list(lax.cond(mark(remaining < count, _Last(count)), last, usual))


def split_scans(graph: Graph) -> Graph:
    """Splits the scans that use `unless_last`. The loops that earlier passes made are functions, so it traces them."""
    graph = Graph.of(graph.jaxpr(), graph.inputs)
    return Graph(graph.inputs, [new for op in graph.ops for new in _split(op)], graph.results)


def remaining_iterations(scan: Op) -> Any:
    """For each row of a scan, how many iterations come after its own."""
    rows = jnp.arange(scan.params["length"], dtype=jnp.int32)
    return rows if scan.params["reverse"] else rows[::-1]


def _split(op: Op) -> list[Op]:
    """Splits a scan at each place where one of its flags changes."""
    if op.name != "scan":
        return [op]
    counts = _counts(calls.programs(op)[0])
    if not counts:
        return [op]
    (body,), (constants, carries) = calls.programs(op), calls.scan_parts(op)
    length, is_reversed = op.params["length"], op.params["reverse"]
    remaining = sorted({0, length, *counts}, reverse=True)  # the iterations that are left where a part starts or ends

    def run(*arguments: Any) -> list[Any]:
        fixed, stacks = arguments[:constants], arguments[constants + carries :]
        carry, parts = arguments[constants : constants + carries], []
        for start, end in itertools.pairwise(remaining):
            rows = range(end, start) if is_reversed else range(length - start, length - end)
            carry, stacked = _scan_rows(
                _with_branches(body, start), fixed, carry, stacks, rows, calls.scan_settings(op)
            )
            parts.append(stacked)
        in_order = parts[::-1] if is_reversed else parts
        return [*carry, *(lax.concatenate(pieces, 0) for pieces in zip(*in_order, strict=True))]

    return calls.retraced(op, run)


def _counts(body: Graph) -> set[int]:
    """The counts of the flags in a scan's body and in its branches."""
    counts = set()
    for op in body.ops:
        if isinstance(op.label, _Last):
            counts.add(op.label.count)
        elif op.name == "cond":
            counts.update(*map(_counts, calls.programs(op)))
    return counts


def _with_branches(body: Graph, remaining: int) -> Graph:
    """Returns `body` with the branches that it takes when so many iterations are left, its own included."""
    flags: dict[Value, bool] = {}

    def visit(op: Op) -> Graph | None:
        if isinstance(op.label, _Last):
            flags[op.outputs[0]] = remaining <= op.label.count
        elif op.name == "convert_element_type" and op.inputs[0] in flags:
            flags[op.outputs[0]] = flags[op.inputs[0]]
        elif op.name == "cond" and op.inputs[0] in flags:
            usual, last = calls.programs(op)
            return (last if flags[op.inputs[0]] else usual).applied(op.inputs[1:])
        return None

    inlined = body.expanded(visit)
    return inlined.rebuilt(inlined.ops)


def _scan_rows(
    body: Graph,
    fixed: Sequence[Any],
    carry: Sequence[Any],
    stacks: Sequence[Any],
    rows: range,
    settings: dict[str, Any],
) -> tuple[Any, Any]:
    """Scans `body` over some `rows` of the stacks. It reads them by index, since a slice of a stack would be a copy."""

    def iteration(carry: list[Any], index: Any) -> tuple[list[Any], list[Any]]:
        own = [lax.dynamic_index_in_dim(stack, index, keepdims=False, allow_negative_indices=False) for stack in stacks]
        results = body.run(*fixed, *carry, *own)
        return results[: len(carry)], results[len(carry) :]

    indices = jnp.arange(rows.start, rows.stop, dtype=jnp.int32)
    return lax.scan(iteration, list(carry), indices, reverse=settings["reverse"], unroll=settings["unroll"])
