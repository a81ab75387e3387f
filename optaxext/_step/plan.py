"""The stages that turn the plain step's graph into one that steps each leaf early, and what became of each leaf."""

import dataclasses
from collections.abc import Mapping

from optaxext._step import reasons
from optaxext._step.exits import find_homes
from optaxext._step.graph import Graph
from optaxext._step.opening import open_model, open_optimizer
from optaxext._step.ordering import order
from optaxext._step.passes import find_needs, repeat_backward
from optaxext._step.residuals import drop_stored_weights
from optaxext._step.sinking import sink
from optaxext._step.stacks import find_stacks


@dataclasses.dataclass(frozen=True)
class Plan:
    """`stuck` are the scanned leaves among those in `after_backward`. A leaf that does not move is in neither part."""

    in_backward: tuple[str, ...]
    after_backward: dict[str, str]
    stuck: tuple[str, ...] = ()
    backward_passes: int = 1


def rewrite(graph: Graph, positions: Mapping[str, int], param_count: int, stored: int, *, repeat: bool) -> Plan:
    """Edits `graph`, whose arguments start with the parameters and the state, and end with the backward pass's seed.

    Args:
        graph: The plain step. Its results start with the new parameters and state.
        positions: Where each leaf is among the arguments.
        param_count: The number of arguments that are parameters.
        stored: The number that are parameters or state.
        repeat: Whether a figure of the whole gradient is worth another backward pass.
    """
    seed, params = graph.inputs[-1], {leaf: graph.inputs[position] for leaf, position in positions.items()}
    open_model(graph, seed)
    drop_stored_weights(graph, set(params.values()))
    stacks = find_stacks(graph)
    buffers = open_optimizer(graph, stacks, graph.inputs[param_count:stored])
    graph.tidy()

    needs = find_needs(
        graph, stacks, graph.inputs[:stored], {leaf: graph.results[at] for leaf, at in positions.items()}
    )
    trained = [
        leaf for leaf, at in positions.items() if leaf in needs.leaves and not needs.is_frozen(leaf, graph.results[at])
    ]
    after = {leaf: reasons.WHOLE_GRADIENT for leaf in trained if needs.leaves[leaf] and not repeat}
    passes = repeat_backward(graph, seed, needs, buffers) if repeat and any(needs.ops.values()) else 1

    homes = find_homes(graph, stored, buffers)
    free = needs.leaves.keys() - after.keys()
    sunk = sink(graph, free & stacks.keys(), set(params.values()), homes)
    for leaf in trained:
        if leaf in stacks and leaf in free:
            is_stepped = graph.results[positions[leaf]] in sunk.values or leaf in needs.gated
            if not is_stepped or leaf in sunk.obstacles or any(op.leaf == leaf for op in graph.ops):
                after[leaf] = reasons.for_stack(leaf, stacks[leaf], sunk.obstacles.get(leaf))
    after |= dict.fromkeys(order(graph, params, free - stacks.keys(), homes) & set(trained), reasons.WITH_OTHERS)

    after = {leaf: after[leaf] for leaf in trained if leaf in after}
    stepped = tuple(leaf for leaf in trained if leaf not in after)
    return Plan(stepped, after, tuple(leaf for leaf in after if leaf in stacks), passes)
