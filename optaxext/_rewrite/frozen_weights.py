"""Makes what is derived from frozen weights where it is read, so that a base model is never kept in a second form.

Under LoRA the base is cast, dequantised, sliced from a stack or merged with its adapter before a product reads it.
Differentiation keeps each such array for the backward pass, which adds up to a copy of the model. They are cheap to
make again, so this pass, which comes after differentiation, does three things:

1. A scan returns no stack of them.
2. A scan over such a stack makes one row in each iteration.
3. Any other reader gets a copy of its own, which waits for the reader's other operands. Otherwise XLA would merge the
   copies, make them all at the start, or fold closed-over weights into larger constants.

Nothing tells a frozen weight from other untrained inputs, so a batch that is only cast is treated likewise. Weights
that pass a reduction or a rounding on their way are left as they are.
"""

import functools
from collections.abc import Collection

import jax

from optaxext._program import calls
from optaxext._program.derived import Derived
from optaxext._program.graph import Graph, Op, Value
from optaxext._rewrite.derived_rows import with_own_rows
from optaxext._rewrite.xla.waiting import wait_op


def remake_frozen_weights(model: Graph, trained: Collection[Value]) -> Graph:
    """Rewrites a forward and backward pass without calls, whose last input is the loss's cotangent."""
    frozen = [value for value in model.inputs[:-1] if value not in trained]
    return _remade(model, frozen, trained, rows=())


def merge_inside_scans(loss: Graph, params: Collection[Value]) -> Graph:
    """Moves a merge of adapters with a whole frozen stack into the scan that reads it, before differentiation.

    The merged stack would have a gradient as large as the base. In a loss's graph, frozen arrays are constants.
    """
    graph = calls.inline_jits(loss)
    derived, learned = Derived(graph, (), params), graph.descendants(params)
    ops: list[Op] = []
    for op in graph.ops:
        stacks = calls.scanned_inputs(op) if _loops_over_frozen(op, derived) else ()
        merged = [value for value in stacks if value in learned and derived.needs_copy(value)]
        ops += with_own_rows(op, derived, merged, guards_reads=False)
    return loss if ops == list(graph.ops) else graph.rebuilt(ops)


def has_frozen_copies(model: Graph, trained: Collection[Value]) -> bool:
    """Whether the pass has anything to do in a forward and backward pass as it was traced."""
    inlined = model.expanded(calls.inlined)
    return remake_frozen_weights(inlined, trained) is not inlined


def _remade(graph: Graph, frozen: Collection[Value], trained: Collection[Value], rows: Collection[Value]) -> Graph:
    """Returns `graph` itself if nothing changes. The `rows` are one layer's weights, which its readers may share."""
    graph = _without_stacked_weights(graph, frozen, trained)
    for rewrite in (_with_own_rows, _with_remade_body, functools.partial(_with_own_weights, rows=rows)):
        derived = Derived(graph, frozen, trained)
        ops = [new for op in graph.ops for new in rewrite(op, derived)]
        if ops != list(graph.ops):
            graph = graph.rebuilt(ops)
    return graph


def _loops_over_frozen(op: Op, derived: Derived) -> bool:
    return op.name == "scan" and any(map(derived.is_frozen, op.inputs)) and calls.has_product(op)


def _with_remade_body(op: Op, derived: Derived) -> list[Op]:
    if not _loops_over_frozen(op, derived):
        return [op]
    body, frozen, trained = _body_of(op, derived)
    remade = _remade(body, frozen, trained, rows=body.inputs[sum(calls.scan_parts(op)) :])
    return [op] if remade is body else calls.retraced(op, lambda *flat: calls.run_programs(op, [remade.run], flat))


def _body_of(scan: Op, derived: Derived) -> tuple[Graph, list[Value], list[Value]]:
    """Returns a scan's body without calls, and those of its inputs that are frozen and trained weights."""
    body = calls.programs(scan)[0].expanded(calls.inlined)
    constants, carries = calls.scan_parts(scan)
    pairs = list(zip(body.inputs, scan.inputs, strict=True))
    del pairs[constants : constants + carries]
    frozen = [inner for inner, outer in pairs if derived.is_frozen(outer)]
    trained = [inner for inner, outer in pairs if outer in derived and not derived.is_frozen(outer)]
    return body, frozen, trained


def _without_stacked_weights(graph: Graph, frozen: Collection[Value], trained: Collection[Value]) -> Graph:
    """Turns each stacked result that is derived from frozen weights into ops on whole stacks, for `_with_own_rows`."""
    derived = Derived(graph, frozen, trained)
    rewritten = set[Op]()

    def visit(op: Op) -> Graph | None:
        if op in rewritten or not _loops_over_frozen(op, derived):
            return None
        body, inner_frozen, inner_trained = _body_of(op, derived)
        inside, carries = Derived(body, inner_frozen, inner_trained), calls.scan_parts(op)[1]
        ops: list[Op] = []
        stacks: dict[int, Value] = {}
        for at, row in enumerate(body.results):
            if at >= carries and inside.is_frozen(row) and op.outputs[at] not in graph.results:
                whole = _for_all_rows(op, body, inside.recipe(row))
                ops += whole.ops
                stacks[at] = whole.results[0]
        if not stacks:
            return None
        kept = [at for at in range(len(op.outputs)) if at not in stacks]
        outputs = {at: op.outputs[at].fresh() for at in kept}
        shorter = body.rebuilt(body.ops, [body.results[at] for at in kept])
        scan = calls.retraced(
            op.on(op.inputs, outputs.values()), lambda *flat: calls.run_programs(op, [shorter.run], flat)
        )
        rewritten.update(scan)
        return Graph([], [*scan, *ops], [(outputs | stacks)[at] for at in range(len(op.outputs))])

    changed = graph.expanded(visit)
    return changed if rewritten else graph


def _for_all_rows(scan: Op, body: Graph, recipe: Graph) -> Graph:
    """Applies a `recipe` from the scan's `body` to the scan's own operands."""
    places = [body.inputs.index(value) for value in recipe.inputs]
    operands = [scan.inputs[place] for place in places]
    # By place, since one array may be both scanned and read whole.
    axes = [0 if place >= sum(calls.scan_parts(scan)) else None for place in places]
    with scan.context():
        return Graph.traced(jax.vmap(recipe.run, tuple(axes), axis_size=scan.params["length"]), operands)


def _with_own_rows(op: Op, derived: Derived) -> list[Op]:
    if not _loops_over_frozen(op, derived):
        return [op]
    return with_own_rows(op, derived, list(filter(derived.needs_copy, calls.scanned_inputs(op))), guards_reads=True)


def _with_own_weights(op: Op, derived: Derived, rows: Collection[Value]) -> list[Op]:
    """Gives an op with products its own copy of each derived weight, which is made only when the op is due."""
    weights = [value for value in dict.fromkeys(op.inputs) if derived.needs_copy(value)]
    if not weights or not calls.has_product(op) or op.name in calls.ATTENTION:
        return [op]
    others = [value for value in op.inputs if value not in weights and value.size > 1]
    activations = [value for value in others if value not in derived] or others
    ops: list[Op] = []
    copies: dict[Value, Value] = {}
    for weight in weights if activations else ():
        recipe = derived.recipe(weight)
        is_direct = not derived.is_computed(weight)
        if any(value in rows for value in recipe.inputs) or (is_direct and op.name not in calls.PRODUCTS):
            continue
        late = {value: value.fresh() for value in recipe.inputs if value.size > 1}
        copy = recipe.applied([late.get(value, value) for value in recipe.inputs])
        ops += [wait_op(list(late), activations, list(late.values()), cpu_only=is_direct), *copy.ops]
        copies[weight] = copy.results[0]
    return [*ops, op.with_replaced(copies)]
