"""Computes each large intermediate a block at a time, in a program and in those of its loops and branches.

Calls lose their custom derivative rules here, so this comes after differentiation.
"""

import functools
import math
from collections.abc import Hashable, Sequence

from optaxext._program import calls
from optaxext._program.costs import device_bytes, estimate_peak
from optaxext._program.decisions import runs_once, verify_decisions
from optaxext._program.graph import Graph, Op, Value
from optaxext._program.large_values import find_pinned, find_recomputable, is_tileable
from optaxext._program.versions import TILED_CALL
from optaxext._program.whole_arrays import UNTILED
from optaxext._rewrite.batch_tiles import find_batch_loop, find_segments
from optaxext._rewrite.sealing import seal_decisions
from optaxext._rewrite.tied_gradients import early_terms
from optaxext._rewrite.tile_loops import TileError, TileLoop, warn_of_failure
from optaxext._rewrite.tile_search import AFFORDABLE, AFFORDABLE_SUM, loop_large_values
from optaxext._rewrite.tile_shifts import remove_shifts
from optaxext._rewrite.xla.transposes import fold_transposes

_NEARLY = 1.1  # estimates within this factor count as equal
_MOST_THRESHOLDS = 3


def inline_calls(graph: Graph, max_bytes: float = math.inf) -> Graph:
    """`graph` without calls. The inside of a `tile` is tiled now, unless tiles of `max_bytes` will be no larger."""

    def visit(op: Op) -> Graph | None:
        inside = calls.inlined(op) or _branch_outside_pallas(op)
        if inside and op.name == TILED_CALL and op.params["max_bytes"] < max_bytes:
            return tile_graph(Graph.around(inside.ops, inside.results), op.params["max_bytes"])
        return inside

    return graph.expanded(visit)


def _branch_outside_pallas(op: Op) -> Graph | None:
    """`jnp.diagonal` is a branch on the platform, whose first side is only for the inside of a Pallas kernel."""
    if op.params.get("branches_platforms") != (("mosaic",), None):
        return None
    return calls.programs(op)[-1].applied(op.inputs[1:])


def tile_graph(graph: Graph, max_bytes: float, defers_terms: bool = False) -> Graph:
    """With `defers_terms`, the large early terms of a tied weight's gradient get loops of their own."""
    graph = _without_shifts(_sealed(graph, max_bytes), max_bytes)
    graph = graph.rebuilt([new for op in graph.ops for new in _with_tiled_programs(graph, op, max_bytes)])
    if all(device_bytes(value) <= max_bytes for value in graph.producers):
        return graph
    graph = fold_transposes(graph, max_bytes)
    while True:
        try:
            tiled = _with_inner_loops(_with_batch_loops(graph, max_bytes), max_bytes, defers_terms)
        except TileError as error:
            warn_of_failure(error.__cause__, error.op)
            graph = _with_op_left_whole(graph, error.op)
        else:
            verify_decisions(tiled, graph)
            return tiled


def _sealed(graph: Graph, max_bytes: float) -> Graph:
    return seal_decisions(inline_calls(graph, max_bytes), lambda value: device_bytes(value) > max_bytes)


def _without_shifts(graph: Graph, max_bytes: float) -> Graph:
    try:
        unshifted = remove_shifts(graph, max_bytes)
    except Exception as error:  # JAX keeps adding types, and the other tiles do not depend on this pass
        warn_of_failure(error)
        return graph
    return graph if unshifted is graph else _sealed(unshifted, max_bytes)


def _with_op_left_whole(graph: Graph, failed: Op) -> Graph:
    """Hides `failed`, and its twins in other layers, behind a name that has no axis rule."""

    def kind(op: Op) -> Hashable:
        return op.name, *(value.aval for value in op.values)

    def hidden(op: Op) -> Op:
        return Op(UNTILED, op.inputs, op.outputs, lambda *same: op.run(same), {"op": op})

    assert failed in graph.positions
    return Graph(graph.inputs, [hidden(op) if kind(op) == kind(failed) else op for op in graph.ops], graph.results)


def _with_batch_loops(graph: Graph, max_bytes: float) -> Graph:
    """Gives a layer one loop over its batch, where its own input is larger than a tile and that holds less."""
    retile = functools.partial(tile_graph, max_bytes=max_bytes)
    loops: list[TileLoop] = []
    pays: dict[Hashable, bool] = {}  # unrolled layers are alike, so one of them decides for all
    for segment in find_segments(graph):
        kind = tuple((op.name, *(value.shape for value in op.values)) for op in segment.ops)
        loop = find_batch_loop(segment, max_bytes, retile) if pays.get(kind, True) else None
        if loop is None:
            continue
        if kind not in pays:
            pays[kind] = not _stores_an_expansion(graph, loop) and _holds_no_more(segment, loop)
        if pays[kind]:
            loops.append(loop)
    return _with_loops(graph, loops) if loops else graph


def _stores_an_expansion(graph: Graph, loop: TileLoop) -> bool:
    """Whether the loop reads or gives an array that dwarfs the stored ones, and that could be computed in tiles."""
    recomputable = find_recomputable(graph, loop.max_bytes, find_pinned(graph, graph.results))
    stored_bytes, recomputable_bytes = [0], [0]
    for value in [*loop.exits, *(value for value, _ in loop.parts)]:
        is_tiled = value in recomputable and not recomputable[value].is_view
        (recomputable_bytes if is_tiled else stored_bytes).append(device_bytes(value))
    return max(recomputable_bytes) > AFFORDABLE * max(stored_bytes)


def _holds_no_more(segment: Graph, loop: TileLoop) -> bool:
    with_loop = _peak(_with_inner_loops(_with_loops(segment, [loop]), loop.max_bytes))
    return with_loop <= _NEARLY * _peak(_with_inner_loops(segment, loop.max_bytes))


def _with_loops(graph: Graph, loops: Sequence[TileLoop]) -> Graph:
    """Puts each loop in the place of the ops that it runs."""
    looped = {op for loop in loops for op, _ in loop.steps}
    by_first_op = {loop.steps[0][0]: loop for loop in loops}
    ops = []
    for op in graph.ops:
        if op in by_first_op:
            ops.append(by_first_op[op].op())
        elif op not in looped:
            ops.append(op)
    return graph.rebuilt(ops)


def _with_inner_loops(graph: Graph, max_bytes: float, defers_terms: bool = False) -> Graph:
    """Tries a few thresholds for what is tiled, and takes the highest whose peak is about the least."""
    apart = _large_early_terms(graph, max_bytes) if defers_terms else set()
    retile = functools.partial(tile_graph, max_bytes=max_bytes)
    options = [loop_large_values(graph, each, max_bytes, retile, apart) for each in _thresholds(graph, max_bytes)]
    if len(options) == 1:
        return options[0]
    peaks = list(map(_peak, options))
    return next(option for option, peak in zip(options, peaks, strict=True) if peak <= _NEARLY * min(peaks))


def _large_early_terms(graph: Graph, max_bytes: float) -> set[Op]:
    terms = (op for ops, _ in early_terms(graph) for op in ops)
    return {op for op in terms if device_bytes(op.outputs[0]) > AFFORDABLE_SUM * max_bytes}


def _thresholds(graph: Graph, max_bytes: float) -> list[float]:
    """Returns the sizes up to which values might stay whole, from the largest down to `max_bytes`.

    To tile values that are no larger than those stored around them can cost more than it saves.
    """
    large = find_recomputable(graph, max_bytes, find_pinned(graph, graph.results))
    stored_sizes = {value.size for op in graph.ops for value in op.values if value not in large}
    bytes_by_size: dict[int, int] = {}
    for value, facts in large.items():
        if not facts.is_view:
            bytes_by_size[value.size] = max(device_bytes(value), bytes_by_size.get(value.size, 0))
    largest = max(bytes_by_size, default=0)
    like_stored = {nbytes for size, nbytes in bytes_by_size.items() if size in stored_sizes and size < largest}
    return [*reversed(sorted(like_stored)[:_MOST_THRESHOLDS]), max_bytes]


def _peak(graph: Graph) -> int:
    return estimate_peak(graph, transient=set(graph.results)).nbytes


def has_large_values(op: Op, max_bytes: float) -> bool:
    inner = (each for program in calls.programs(op) for outer in program.ops for each in calls.nested_ops(outer))
    return any(each.name == TILED_CALL or any(device_bytes(v) > max_bytes for v in each.outputs) for each in inner)


def _with_tiled_programs(graph: Graph, op: Op, max_bytes: float) -> list[Op]:
    if calls.is_call(op) or calls.is_batched_while(op) or not has_large_values(op, max_bytes):
        return [op]
    try:
        if op.name == "scan":
            return _with_tiled_body(graph, op, max_bytes)
        return calls.with_programs(op, lambda program: tile_graph(program, max_bytes).run)
    except Exception as error:  # JAX keeps adding types and primitives, and the op as it was written is right
        warn_of_failure(error, op)
        return [op]


def _with_tiled_body(graph: Graph, op: Op, max_bytes: float) -> list[Op]:
    """Differentiation hoists what is the same in all iterations out of a scan, also a mask as large as the scores."""
    (body,), (constants, carries) = calls.programs(op), calls.scan_parts(op)
    hoisted = {each for value in op.inputs[:constants] for each in _expansion(graph, value, max_bytes) or ()}
    before = Graph.around(sorted(hoisted, key=graph.positions.__getitem__), op.inputs[:constants])
    iteration = body.applied([*before.results, *body.inputs[constants:]])
    whole = Graph([*before.inputs, *body.inputs[constants:]], before.ops + iteration.ops, iteration.results)

    def scan(*flat: object) -> Sequence[object]:
        tiled = tile_graph(whole, max_bytes)
        return calls.run_scan(tiled.run, flat, len(before.inputs), carries, **calls.scan_settings(op))

    return calls.retraced(op, scan, [*before.inputs, *op.inputs[constants:]])


def _expansion(graph: Graph, value: Value, max_bytes: float) -> list[Op] | None:
    """The ops that make a large `value` out of small ones with no product, or None if there are none such."""
    if device_bytes(value) <= max_bytes:
        return []
    if (
        (op := graph.producers.get(value)) is None
        or not is_tileable(op)
        or calls.has_product(op)
        or op.name == "gather"
        or runs_once(op)
    ):
        return None
    earlier = [_expansion(graph, each, max_bytes) for each in op.inputs]
    return None if None in earlier else [op, *(each for ops in earlier for each in ops or ())]
