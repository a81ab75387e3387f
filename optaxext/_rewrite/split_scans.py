"""Lets the last layers of a scan do other work than the rest, at no cost when the step runs.

A pass writes the difference as a branch in the scan's body, so that all later passes still see one loop over whole
stacks. The very last pass splits that loop in two, each with one side of the branch.
"""

import dataclasses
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


def _split(op: Op) -> list[Op]:
    body = calls.programs(op)[0] if op.name == "scan" else Graph([], [], [])
    flag = next((each for each in body.ops if isinstance(each.label, _Last)), None)
    if flag is None:
        return [op]
    length, count, is_reversed = op.params["length"], flag.params["label"].count, op.params["reverse"]
    rows = (
        [range(count, length), range(count)] if is_reversed else [range(length - count), range(length - count, length)]
    )
    bodies = [_with_branch(body, flag.outputs[0], side) for side in (0, 1)]
    constants, carries = calls.scan_parts(op)

    def run(*arguments: Any) -> list[Any]:
        fixed, carry, stacks = (
            arguments[:constants],
            arguments[constants : constants + carries],
            arguments[constants + carries :],
        )
        parts = []
        for own_body, own_rows in zip(bodies, rows, strict=True):
            carry, stacked = _scan_rows(own_body, fixed, carry, stacks, own_rows, calls.scan_settings(op))
            parts.append(stacked)
        in_order = parts[::-1] if is_reversed else parts
        return [*carry, *(lax.concatenate(pair, 0) for pair in zip(*in_order, strict=True))]

    return calls.retraced(op, run)


def _with_branch(body: Graph, flag: Value, side: int) -> Graph:
    casts = [op.outputs[0] for op in body.users[flag] if op.name == "convert_element_type"]

    def visit(op: Op) -> Graph | None:
        is_flagged = op.name == "cond" and op.inputs[0] in casts
        return calls.programs(op)[side].applied(op.inputs[1:]) if is_flagged else None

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
    """It reads the rows by index, since a slice of a stack would be a copy."""

    def iteration(carry: list[Any], index: Any) -> tuple[list[Any], list[Any]]:
        own = [lax.dynamic_index_in_dim(stack, index, keepdims=False, allow_negative_indices=False) for stack in stacks]
        results = body.run(*fixed, *carry, *own)
        return results[: len(carry)], results[len(carry) :]

    indices = jnp.arange(rows.start, rows.stop, dtype=jnp.int32)
    return lax.scan(iteration, list(carry), indices, reverse=settings["reverse"], unroll=settings["unroll"])
