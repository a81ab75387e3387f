"""Names the arrays that hold a step's peak."""

import dataclasses
from collections.abc import Iterator
from typing import Any

from optaxext._program import calls
from optaxext._program.axis_rules import COPIES
from optaxext._program.costs import device_bytes
from optaxext._program.graph import Graph, Op, Value
from optaxext._program.sources import source_line
from optaxext._step.options import size_text
from optaxext._step.tracing import Call
from optaxext._step.whole_step import step_peak

_LISTED = 10
_PASSING = COPIES | {"add_any", "scatter-add", "optimization_barrier", "select_n"}


@dataclasses.dataclass(frozen=True)
class HeldArray:
    """One of the arrays that hold a step's peak, by our estimate.

    Attributes:
        shape: Its shape, over all devices.
        bytes: Its size on one device.
        what: Whose gradient it is, or the file and line that make it.
    """

    shape: tuple[int, ...]
    bytes: int
    what: str

    def __str__(self) -> str:
        return f"{size_text(self.bytes)} {self.shape}: {self.what}"


def largest_arrays(closed: Any, call: Call) -> tuple[HeldArray, ...]:
    held = sorted(step_peak(closed, call).arrays, key=lambda each: -device_bytes(each[0]))[:_LISTED]
    return tuple(HeldArray(value.shape, device_bytes(value), _what(value, graph)) for value, graph in held)


def _what(value: Value, graph: Graph) -> str:
    op, readers = graph.producers[value], list(_readers(value, graph))
    if leaf := next((user.leaf for user in readers if user.leaf is not None), None):
        return f"the gradient of {leaf}"
    nearby = [op, *readers]  # for what a transform has made
    if is_stacked := op.name == "scan" and value in calls.stacked_outputs(op):
        (body,) = calls.programs(op)
        nearby.insert(0, body.producers.get(body.results[op.outputs.index(value)], op))
    places = (source_line(each) for outer in nearby for each in calls.nested_ops(outer))
    place = next(filter(None, places), op.name)
    return f"kept for each of {op.params['length']} trips of the loop around {place}" if is_stacked else place


def _readers(value: Value, graph: Graph) -> Iterator[Op]:
    """The ops that read `value`, or what it is copied or added into."""
    pending = [value]
    while pending:
        for user in graph.users.get(each := pending.pop(), ()):
            yield user
            if user.name in _PASSING:
                pending += [result for result in user.outputs if result.size == each.size][:1]
            elif user.name == "scan":
                constants, carries = calls.scan_parts(user)
                pending += [
                    new
                    for old, new in zip(user.inputs[constants:], user.outputs[:carries], strict=False)
                    if old is each
                ]
