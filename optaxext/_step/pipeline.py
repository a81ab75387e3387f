"""Joins the optimizer to the model, steps each leaf as early as it can, and says what became of each."""

import dataclasses
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import jax

from optaxext._attention.fusion import AttentionSite
from optaxext._plan.measures import Measures
from optaxext._program import calls, versions
from optaxext._program.axis_rules import COPIES, ELEMENTWISE
from optaxext._program.gradients import GradientFlow, find_donations
from optaxext._program.graph import Graph, Op, Value
from optaxext._program.marks import MARK, mark
from optaxext._program.stacks import Access, Stack, find_stacks
from optaxext._rewrite.frozen_weights import has_frozen_copies
from optaxext._rewrite.inlining import inline_optimizer
from optaxext._rewrite.kept_gradients import choose_skipped
from optaxext._rewrite.loops import Region
from optaxext._rewrite.remat import Keep
from optaxext._rewrite.second_pass import repeat_backward, schedule_passes
from optaxext._rewrite.sinking import Sunk, sink_updates
from optaxext._rewrite.split_scans import split_scans
from optaxext._rewrite.xla.cpu_products import with_fast_products
from optaxext._rewrite.xla.loop_barriers import without_needless_barriers
from optaxext._rewrite.xla.ordering import find_updates, order_updates
from optaxext._step.differentiation import gradients_as_written
from optaxext._step.guards import after_written_weights
from optaxext._step.halves import Halves, trace_halves
from optaxext._step.passes import observed, prepare_model
from optaxext._step.reasons import Late, NotRewritten, Reason, SummedIn, WholeStack
from optaxext._step.shared_reads import with_shared_reads
from optaxext._step.tracing import Call
from optaxext._tree.paths import quote_paths

# These suit a platform's compiler. They change no value, so the step can still be lowered for another platform.
LAST_PASSES: dict[str, Sequence[Callable[[Graph], Graph]]] = {
    "cpu": [with_fast_products],
    "gpu": [without_needless_barriers, with_shared_reads],
}


@dataclasses.dataclass(frozen=True, eq=False)
class Outcome:
    """What the rewriting made of a step, for the report and the planner.

    Attributes:
        in_backward: The leaves that step early, as soon as their gradients exist.
        after_backward: Those that step late, with the reasons. A frozen leaf is in neither, unless the step was left
            as it is written, and so was never analysed.
        stuck: The late leaves for which `in_backward=True` raises: stacks of layers, or all if the rewriting failed.
        backward_passes: How often the backward pass runs.
        failure: The warning to give if a pass raised.
        attention: The places at which attention was found.
    """

    in_backward: tuple[str, ...]
    after_backward: dict[str, Reason]
    stuck: tuple[str, ...] = ()
    backward_passes: int = 1
    failure: str | None = None
    attention: tuple[AttentionSite, ...] = ()

    @staticmethod
    def of(closed: Any) -> "Outcome":
        """Reads the outcome that `run_step` attached to the traced step's first result."""
        for equation in reversed(closed.jaxpr.eqns):
            if equation.primitive.name == MARK and isinstance(outcome := equation.params["label"], Outcome):
                return outcome
        raise ValueError("This is no trace of a train_step.")


def run_step(call: Call, measures: Measures) -> Any:
    """Returns the step's three results, and the flags that say what was not finite. It runs under a trace."""
    if call.options.in_backward is False and measures == Measures():
        loss, output, grads, attention = gradients_as_written(call)
        flat, structure = jax.tree.flatten((*call.updated(grads, loss), output))
        outcome = Outcome((), dict.fromkeys(call.leaf_positions, Late.SWITCHED_OFF))
    else:
        halves = trace_halves(call, measures)
        flat, outcome = _run_rewritten(call, halves, measures)
        structure, attention = halves.structure, halves.attention
    if call.options.in_backward is True and outcome.stuck:
        first, *others = outcome.stuck
        also = f" The same holds for {quote_paths(others)}." if others else ""
        raise ValueError(f"{first} {outcome.after_backward[first]}{also}")
    marked = mark(jax.numpy.asarray(flat[0]), dataclasses.replace(outcome, attention=attention))
    params, state, flags, output = jax.tree.unflatten(structure, [marked, *flat[1:]])
    return (params, state, output), flags


def _run_rewritten(call: Call, halves: Halves, measures: Measures) -> tuple[list[Any], Outcome]:
    """Returns the flat results of the rewritten step, or of the plain one if that is as good or a pass fails."""
    plain, arguments = halves.joined(halves.model), [*jax.tree.leaves(call.traced), *halves.captured]
    try:
        graph, outcome = _rewritten(call, halves, measures)
        if graph is None:
            return plain.run(*arguments), outcome
        return _run_with_derivative(_final(graph, call), plain, arguments), outcome
    except Exception as error:  # JAX keeps adding types and primitives, and the plain step is always right
        reason = NotRewritten(f"{type(error).__name__}: {error}")
        return plain.run(*arguments), dataclasses.replace(_given_up(halves, reason), failure=reason.warning())


def _rewritten(call: Call, halves: Halves, measures: Measures) -> tuple[Graph | None, Outcome]:
    """Returns the rewritten step, or None if the plain one is as good."""
    if effects := (halves.model.effects | halves.optimizer.effects) - versions.UNORDERED:
        is_ordered = all(kind.startswith("Ordered") for kind in effects)
        return None, _given_up(halves, Late.ORDERED_EFFECT if is_ordered else Late.OTHER_EFFECT)
    weights = {halves.model.inputs[call.leaf_positions[leaf]] for leaf in halves.leaves}
    model = prepare_model(halves.model, halves.output_count, weights, measures)
    if call.options.in_backward is False:
        return halves.joined(model), Outcome((), dict.fromkeys(call.leaf_positions, Late.SWITCHED_OFF))

    inputs = _Inputs.of(call, halves, model)
    joined = observed("join the optimizer", halves.joined(model))
    graph = observed("inline the optimizer", inline_optimizer(joined, inputs.stacks, inputs.state))
    step = _scheduled(
        graph, inputs, call.options.in_backward is True or measures.second_pass, measures.kept_gradient_bytes
    )
    step = _stepped_early(step, inputs, has_remat=measures.remat is not None)
    if measures.kept_gradient_bytes or measures.partly_kept:
        step = dataclasses.replace(step, graph=observed("split the scans", split_scans(step.graph)))

    late = {leaf: step.late[leaf] for leaf in step.trained if leaf in step.late}
    if measures.slices is not None:
        late = dict.fromkeys(step.trained, Late.SLICES)
    elif measures.remat is Keep.UNEVEN:
        grouped = [leaf for leaf, stack in inputs.stacks.items() if stack.hidden_in or stack.access is Access.INDEXED]
        late |= {leaf: Late.UNEVEN_GROUPS for leaf in grouped if leaf in late}
    early = tuple(leaf for leaf in step.trained if leaf not in late)
    stuck = tuple(leaf for leaf in late if leaf in inputs.stacks and late[leaf] is not Late.KEPT)
    outcome = Outcome(early, late, stuck, step.backward_passes)
    if early or inputs.stacks or measures != Measures() or has_frozen_copies(halves.model, weights):
        return step.graph, outcome
    return None, dataclasses.replace(outcome, backward_passes=1)


@dataclasses.dataclass(frozen=True)
class _Inputs:
    """What the step's inputs are. No pass changes that.

    Attributes:
        positions: Where each trainable leaf is among the inputs, and among the results.
        params: The input that holds each trainable leaf.
        stored: The parameters and the state, which the step overwrites.
        state: The optimizer's state.
        data: The other arguments, and the arrays that the loss closes over.
        stacks: The leaves that hold several layers.
    """

    positions: Mapping[str, int]
    params: Mapping[str, Value]
    stored: Sequence[Value]
    state: Sequence[Value]
    data: Sequence[Value]
    stacks: Mapping[str, Stack]

    @classmethod
    def of(cls, call: Call, halves: Halves, model: Graph) -> "_Inputs":
        positions, count = call.leaf_positions, len(jax.tree.leaves(call.params))
        stored = count + len(jax.tree.leaves(call.state))
        *inputs, _loss_cotangent = halves.model.inputs
        params = {leaf: inputs[at] for leaf, at in positions.items()}
        constants = [value for op in model.ops for value in op.inputs if value.constant is not None and value.size > 1]
        data = [*inputs[stored:], *constants]
        stacks = _differentiated(find_stacks(model, params, data), model, halves)
        return cls(positions, params, inputs[:stored], inputs[count:stored], data, stacks)


@dataclasses.dataclass(frozen=True)
class _Step:
    """The whole step between two passes, and what is known of its leaves so far.

    Attributes:
        graph: The model and the optimizer.
        flow: Which of its values are made from which gradients.
        trained: The leaves that a gradient moves.
        scheduled: The leaves that the optimizer writes.
        accumulated: The leaves whose gradients go to a buffer, as under `accumulate`.
        late: The leaves that must wait for the end of the backward pass, with the reasons.
        backward_passes: How often the backward pass runs.
    """

    graph: Graph
    flow: GradientFlow
    trained: Sequence[str]
    scheduled: Collection[str]
    accumulated: Collection[str]
    late: Mapping[str, Reason]
    backward_passes: int


def _scheduled(graph: Graph, inputs: _Inputs, may_repeat: bool, kept_bytes: int) -> _Step:
    """Finds the leaves that wait for a global reduction. If it may, it computes that in an earlier backward pass."""
    flow = GradientFlow.of(graph, inputs.state, inputs.stacks)
    results = {leaf: graph.results[at] for leaf, at in inputs.positions.items()}
    schedule = schedule_passes(graph, flow, inputs.stacks, inputs.stored, results)
    accumulated = {leaf for value in flow.buffers for leaf in flow.owners[value]}
    trained = []
    for leaf, result in results.items():
        # A frozen leaf's gradient may serve a global norm, and yet not reach the leaf.
        # The flow does not follow single numbers, so a scalar leaf counts as reached.
        is_reached = inputs.params[leaf].size < 2 or leaf in flow.owners.get(result, ())
        if leaf in schedule.leaves and (leaf in accumulated or is_reached):
            trained.append(leaf)

    late, passes = _summed_together(graph, inputs.params), 1
    waiting = [leaf for leaf in trained if schedule.leaves[leaf] > 0]  # for a pass after the first
    repeated = (op for op in graph.ops if op in schedule.ops or flow.pass_of(op) is not None)
    if not may_repeat:
        late |= dict.fromkeys(waiting, Late.GLOBAL_REDUCTION)
    elif any(op.effects - {versions.DEBUG} for op in repeated):
        late |= dict.fromkeys(waiting, Late.NOT_REPEATABLE)
    elif any(index > 0 for index in schedule.ops.values()):
        gradients = {op.leaf: op.inputs[0] for op in graph.ops if op.leaf is not None}
        backward = [op for op in graph.ops if flow.pass_of(op) is not None]
        skipped = choose_skipped(graph, backward, list(gradients.values()), kept_bytes)
        late |= {leaf: Late.KEPT for leaf in waiting if gradients[leaf] in skipped.gradients}
        graph = observed("repeat the backward pass", repeat_backward(graph, flow, schedule, skipped))
        flow, passes = GradientFlow.of(graph, inputs.state, inputs.stacks), 1 + max(schedule.ops.values())
    return _Step(graph, flow, trained, schedule.leaves, accumulated, late, passes)


def _stepped_early(step: _Step, inputs: _Inputs, has_remat: bool) -> _Step:
    """Moves the updates of stacks into their loops, and each other leaf's to where its gradient is complete."""
    donations = find_donations(step.graph, len(inputs.stored), step.flow)
    may_step_early = set(step.scheduled) - set(step.late)
    targets = {new: None if old is None else Region(old) for new, old in donations.items()}
    stacks = may_step_early & set(inputs.stacks)
    sunk = sink_updates(step.graph, stacks, set(inputs.params.values()), inputs.data, targets)
    observed("sink the updates", sunk.graph)
    late = {**step.late, **_late_stacks(step, inputs, sunk, stacks)}

    ordered, gradients_only = [], []
    for update in find_updates(sunk.graph, step.flow):
        if update.leaf in inputs.stacks:
            continue
        if update.leaf in may_step_early and update.is_separate(donations):
            ordered.append(update)
        elif update.leaf in may_step_early:
            late[update.leaf] = Late.WITH_OTHERS
        elif has_remat and step.late.get(update.leaf) is Late.GLOBAL_REDUCTION:
            # XLA:CPU would compute this gradient last of all, and hold every recomputed layer until then.
            gradients_only.append(dataclasses.replace(update, exits=[update.gradient]))
    ordered = [update for update in ordered if update.leaf not in late] + gradients_only
    graph = observed("order the updates", order_updates(sunk.graph, step.flow, ordered, inputs.params, donations))
    return dataclasses.replace(step, graph=after_written_weights(graph), late=late)


def _late_stacks(step: _Step, inputs: _Inputs, sunk: Sunk, tried: Collection[str]) -> dict[str, Reason]:
    """Finds the stacks that do not step in their loops, after `sink_updates` has `tried` to move some there."""
    whole, late = _whole_gradients(step.graph, sunk.graph, step.flow), dict[str, Reason]()
    for leaf in step.trained:
        if leaf not in inputs.stacks or step.late.get(leaf) is Late.NOT_REPEATABLE:
            continue
        stack = inputs.stacks[leaf]
        has_open_loop = stack.access is Access.SCANNED and stack.hidden_in is None
        steps_in_loop = step.graph.results[inputs.positions[leaf]] in sunk.values or leaf in step.accumulated
        has_failed = leaf in tried and (not steps_in_loop or leaf in sunk.obstacles or leaf in whole)
        if not has_open_loop or has_failed:
            late[leaf] = WholeStack(leaf, stack, sunk.obstacles.get(leaf), leaf in whole)
    return late


def _given_up(halves: Halves, reason: Reason) -> Outcome:
    return Outcome((), dict.fromkeys(halves.leaves, reason), stuck=tuple(halves.leaves))


def _differentiated(stacks: Mapping[str, Stack], model: Graph, halves: Halves) -> dict[str, Stack]:
    """Drops the stacks that are scanned only for a metric, of whose gradient no loop returns a part."""
    loss_cotangent = model.inputs[-1]
    backward, stacked = model.descendants([loss_cotangent]), set[Value]()
    for op in model.ops:
        if op.name == "scan":
            stacked.update(backward.intersection(calls.stacked_outputs(op)))
        elif not stacked.isdisjoint(op.inputs):
            stacked.update(op.outputs)
    looped = {
        leaf
        for leaf, value in zip(halves.leaves, model.results[halves.output_count :], strict=True)
        if value in stacked
    }
    return {
        leaf: stack
        for leaf, stack in stacks.items()
        if leaf in looped or stack.hidden_in or stack.access is Access.INDEXED
    }


def _summed_together(graph: Graph, params: Mapping[str, Value]) -> dict[str, Reason]:
    """Finds the leaves whose gradients all come out of one loop or branch, and so exist at once.

    That counts only for several matrices that are most of the model. A tiled head, say, still steps early enough.
    """
    groups: dict[Op, list[str]] = {}
    for marker in graph.ops:
        if marker.leaf is None:
            continue
        source, value = _source_of(graph, marker)
        is_summed_by_scan = source.name == "scan" and value not in calls.stacked_outputs(source)
        if is_summed_by_scan or source.name in ("cond", "shard_map", "while", calls.TILES):
            groups.setdefault(source, []).append(marker.leaf)

    late, all_bytes = dict[str, Reason](), sum(value.nbytes for value in params.values())
    for op, leaves in groups.items():
        matrices = sum(len(params[leaf].shape) > 1 for leaf in leaves)
        if matrices > 1 and sum(params[leaf].nbytes for leaf in leaves) > all_bytes / 2:
            late |= dict.fromkeys(leaves, SummedIn(op.name))
    return late


def _source_of(graph: Graph, marker: Op) -> tuple[Op, Value]:
    """Follows a gradient back through copies and elementwise work, to an op that makes it and that op's result."""
    source, value = marker, marker.inputs[0]
    while source.name in COPIES | ELEMENTWISE:
        arrays = [operand for operand in source.inputs if operand.size == value.size and operand in graph.producers]
        if not arrays:
            break
        source, value = graph.producers[arrays[0]], arrays[0]
    return source, value


def _whole_gradients(before: Graph, after: Graph, flow: GradientFlow) -> set[str]:
    """Finds the leaves of which a gradient, or a term of its size, still exists `after` the loops were rewritten."""
    # Goes back from each gradient's mark as far as a scan, and notes for each value the leaves whose term it is.
    terms: dict[Value, dict[str, int]] = {}  # with each leaf's size
    for op in reversed(before.ops):
        leaves = {op.leaf: op.outputs[0].size} if op.leaf is not None else {}
        if op.name != "scan":
            for value in op.outputs:
                leaves |= terms.get(value, {})
        for value in op.inputs:
            if leaves and value in flow.passes:
                terms.setdefault(value, {}).update({leaf: size for leaf, size in leaves.items() if size == value.size})
    return {leaf for value, leaves in terms.items() if value in after.users for leaf in leaves}


def _final(graph: Graph, call: Call) -> Graph:
    """Returns the graph of JAX's own ops, as it goes to the compiler."""
    graph = Graph.of(graph.jaxpr())
    for run in LAST_PASSES.get(getattr(call.device, "platform", ""), ()):
        graph = run(graph)
    return graph


def _run_with_derivative(graph: Graph, plain: Graph, arguments: Sequence[Any]) -> list[Any]:
    """Runs `graph`, with the derivative of `plain`: inlining a call loses its custom derivative rule."""

    @jax.custom_jvp
    def call(*flat: Any) -> list[Any]:
        return graph.run(*flat)

    call.defjvp(lambda primals, tangents: jax.jvp(plain.run, primals, tangents))
    return call(*arguments)
