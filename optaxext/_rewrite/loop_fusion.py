"""Joins the backward loops of independent calls of one model, as in DPO, so a layer's gradient ends in one trip."""

from collections.abc import Iterator
from typing import Any

from optaxext._program import calls
from optaxext._program.axis_rules import COPIES
from optaxext._program.graph import Graph, Op, Value


def fuse_loops(graph: Graph) -> Graph:
    for first, second in _summed_loops(graph):
        is_alike = calls.scan_settings(first) == calls.scan_settings(second)
        if is_alike and graph.ancestors(second.inputs, graph.positions[first]).isdisjoint(first.outputs):
            joined = _joined(first, second)
            ops = [new for op in graph.ops if op is not first for new in (joined if op is second else [op])]
            return fuse_loops(graph.rebuilt(ops))
    return graph


def _summed_loops(graph: Graph) -> Iterator[list[Op]]:
    """Pairs of scans, in order, whose stacked results are terms of one gradient."""
    origins: dict[Value, Op] = {}
    for op in graph.ops:
        loops = sorted({origins[value] for value in op.inputs if value in origins}, key=graph.positions.__getitem__)
        if op.name == "scan":
            origins |= dict.fromkeys(calls.stacked_outputs(op), op)
        elif loops and (op.name in COPIES or op.name == "add_any"):
            origins[op.outputs[0]] = loops[-1]
            yield from [loops] * (len(loops) == 2)


def _joined(first: Op, second: Op) -> list[Op]:
    def parts(scan: Op, inputs: Any, outputs: Any) -> list[Any]:
        constants, carries = calls.scan_parts(scan)
        fixed = constants + carries
        return [inputs[:constants], inputs[constants:fixed], inputs[fixed:], outputs[:carries], outputs[carries:]]

    bodies = [calls.programs(scan)[0] for scan in (first, second)]
    bodies[1] = bodies[1].applied([value.fresh() for value in bodies[1].inputs])  # the two may be one program
    outer = [a + b for a, b in zip(*(parts(scan, scan.inputs, scan.outputs) for scan in (first, second)), strict=True)]
    halves = (parts(scan, body.inputs, body.results) for scan, body in zip((first, second), bodies, strict=True))
    inner = [a + b for a, b in zip(*halves, strict=True)]
    body = Graph(sum(inner[:3], ()), bodies[0].ops + bodies[1].ops, sum(inner[3:], ()))
    return calls.retraced(
        first.on(sum(outer[:3], ()), sum(outer[3:], ())),
        lambda *flat: calls.run_scan(body.run, flat, len(outer[0]), len(outer[1]), **calls.scan_settings(first)),
    )
