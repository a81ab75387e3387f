"""Names the arrays that hold a step's peak."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

from optaxext._program import calls
from optaxext._program.axis_rules import COPIES
from optaxext._program.costs import device_bytes
from optaxext._program.graph import Graph, Op, Value
from optaxext._program.sources import source_line
from optaxext._program.whole_arrays import find_holders
from optaxext._step.tracing import Call
from optaxext._step.whole_step import step_peak
from optaxext._tree.sizes import size_text

_LISTED = 10
_PASSING = COPIES | {"add_any", "scatter-add", "optimization_barrier", "select_n"}


@dataclasses.dataclass(frozen=True)
class HeldArray:
    """One of the arrays that hold a step's peak, by our estimate.

    Attributes:
        shape: Its shape, over all devices.
        bytes: Its size on one device.
        what: Whose gradient it is, or the file and line that make it. If it cannot go by tiles, this also names the
            op that prevents that, and its line.
    """

    shape: tuple[int, ...]
    bytes: int
    what: str

    def __str__(self) -> str:
        return f"{size_text(self.bytes)} {self.shape}: {self.what}"


def largest_arrays(closed: Any, call: Call) -> tuple[HeldArray, ...]:
    """Returns the largest temporaries that are alive at the estimated peak of a traced step."""
    held = sorted(step_peak(closed, call).arrays, key=lambda each: -device_bytes(each[0]))[:_LISTED]
    arrays = []
    for value, graph in held:
        what, matters = _what(value, graph), _LISTED * device_bytes(value) >= device_bytes(held[0][0])
        if matters and (holders := find_holders(graph, value)):
            what += f", needed whole by {holders}"
        arrays.append(HeldArray(value.shape, device_bytes(value), what))
    return tuple(arrays)


def _what(value: Value, graph: Graph) -> str:
    op, readers = graph.producers[value], list(_readers(value, graph))
    for reader in readers:
        if reader.leaf is not None:
            return f"the gradient of {reader.leaf}"
    if op.name == "scan" and value in calls.stacked_outputs(op):
        (body,) = calls.programs(op)
        maker = body.producers.get(body.results[op.outputs.index(value)], op)
        place = _first_line([maker, op, *readers]) or op.name
        return f"kept for each of {op.params['length']} iterations of the loop around {place}"
    # An op that a pass has made has no line of its own, but one of its readers may.
    return _first_line([op, *readers]) or op.name


def _first_line(ops: Sequence[Op]) -> str | None:
    for outer in ops:
        for op in calls.nested_ops(outer):
            if line := source_line(op):
                return line
    return None


def _readers(value: Value, graph: Graph) -> Iterator[Op]:
    """Yields the ops that read `value`, or an array that it is copied or added into."""
    pending = [value]
    while pending:
        current = pending.pop()
        for user in graph.users.get(current, ()):
            yield user
            if user.name in _PASSING:
                pending += [result for result in user.outputs if result.size == current.size][:1]
            elif user.name == "scan":
                constants, carries = calls.scan_parts(user)
                for first, last in zip(user.inputs[constants:], user.outputs[:carries], strict=False):
                    if first is current:
                        pending.append(last)
