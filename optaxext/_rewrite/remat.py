"""Puts each layer under `jax.checkpoint`, so that the backward pass keeps only what passes between layers."""

import dataclasses
import enum
import functools
import itertools
import math
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from optaxext._program import calls
from optaxext._program.graph import Function, Graph, Op, Value
from optaxext._program.layers import find_layer_ends
from optaxext._program.stacks import find_activations
from optaxext._program.versions import TILED_CALL
from optaxext._rewrite.keepable import KEPT, saves_attention, with_labels
from optaxext._rewrite.kept_decisions import DECISION, SAVE_DECISIONS, keep_decisions

_OFFLOADED = "optaxext layer input"
_SAVE_KEPT = jax.checkpoint_policies.save_only_these_names(DECISION, KEPT)


class Keep(enum.Enum):
    """Which of the layers' inputs the forward pass keeps, and where."""

    ALL = enum.auto()
    SOME = enum.auto()  # those of about the square root of the layers: nested remat
    ON_HOST = enum.auto()


@dataclasses.dataclass(frozen=True)
class _Policy:
    """What to keep, and the `place` of the program at hand: the positions of the ops that it lies in."""

    keep: Keep
    kept_values: frozenset[str] | None
    place: str = ""

    def inside(self, *positions: int) -> "_Policy":
        return dataclasses.replace(self, place="/".join([self.place, *map(str, positions)]))


def remat_graph(
    graph: Graph, params: Collection[Value], keep: Keep = Keep.ALL, kept_values: Collection[str] | None = None
) -> Graph:
    """Checkpoints the layers, which store their decisions too. The head, after the last layer, is not recomputed.

    With `kept_values`, each value that could be kept gets a label, and those of these names are kept.
    """
    policy = _Policy(keep, None if kept_values is None else frozenset(kept_values))
    return _with_checkpoints(keep_decisions(graph), params, policy, ())


def _with_checkpoints(graph: Graph, params: Collection[Value], policy: _Policy, known: Collection[Value]) -> Graph:
    """`known` are the inputs that are activations."""
    graph = _without_calls(graph, params)
    constants = [value for op in graph.ops for value in op.inputs if value.constant is not None and value.size > 1]
    activations = find_activations(
        graph, [*(value for value in graph.inputs if value not in params), *constants], known
    )
    # What is made of weights alone, such as their casts, belongs to the layer that reads it.
    graph = graph.rebuilt(sorted(graph.ops, key=lambda op: not op.effects and activations.isdisjoint(op.values)))
    activations &= graph.descendants([*params, *known])
    return _Checkpointing(graph, graph.descendants(params) - activations, activations, policy).rewritten()


def _without_calls(graph: Graph, params: Collection[Value]) -> Graph:
    """A checkpoint around weights is a layer's own, which ours replace. One around activations alone stays."""
    weights = set(params)

    def visit(op: Op) -> Graph | None:
        if op.name == "jit" or (calls.remat_of(op) and not weights.isdisjoint(op.inputs)):
            return calls.inlined(op)
        if all(value in weights or value.size == 1 for value in op.inputs) and not weights.isdisjoint(op.inputs):
            weights.update(op.outputs)
        return None

    return graph.expanded(visit)


@dataclasses.dataclass(frozen=True)
class _Checkpointing:
    graph: Graph
    weights: set[Value]
    activations: set[Value]
    policy: _Policy

    def rewritten(self) -> Graph:
        ops: list[Op] = []
        runs = [(apart, list(own)) for apart, own in itertools.groupby(self.graph.ops, self._holds_layers)]
        for at, (apart, run) in enumerate(runs):
            ops += (
                [new for op in run for new in self._inside(op)] if apart else self._unrolled(run, at == len(runs) - 1)
            )
        return Graph(self.graph.inputs, ops, self.graph.results)

    def _holds_layers(self, op: Op) -> bool:
        """A scan over activations alone, as over time or over the chunks of a loss, is part of a layer."""
        if op.name != "scan":
            return (
                op.name in ("cond", "shard_map", TILED_CALL)
                and calls.has_product(op)
                and not self.weights.isdisjoint(op.inputs)
            )
        arrays = [value for value in calls.scanned_inputs(op) if jnp.issubdtype(value.aval.dtype, jnp.inexact)]
        return calls.has_product(op) and not (arrays and self.activations.issuperset(arrays))

    def _unrolled(self, ops: list[Op], is_last: bool) -> list[Op]:
        ends = find_layer_ends(ops, self.activations, self._read_outside(self.graph, ops))
        layers = [ops[start:end] for start, end in itertools.pairwise([0, *ends, len(ops)])]
        head = layers.pop() if is_last else []
        wrapped = [self._checkpointed(self.graph, layer, self.activations, self.policy) for layer in layers]
        size = math.isqrt(len(layers)) if self.policy.keep is Keep.SOME else 1
        if size > 1:
            groups = [[_joined(own[at : at + size]) for own in (layers, wrapped)] for at in range(0, len(layers), size)]
            wrapped = [own if any(op.effects for op in own) else [self._group(plain, own)] for plain, own in groups]
        # A chunked loss saves nothing unless each chunk is recomputed.
        chunked = [self._inside(op) if op.name == "scan" and calls.has_product(op) else [op] for op in head]
        return _joined(wrapped + chunked)

    def _inside(self, op: Op) -> list[Op]:
        """`op` with the layers in its programs under remat."""

        def changed(program: Graph) -> Function:
            pairs = list(zip(program.inputs, op.inputs[-len(program.inputs) :], strict=True))
            weights = {inner for inner, outer in pairs if outer in self.weights}
            known = {inner for inner, outer in pairs if outer in self.activations}
            policy = self.policy.inside(self.graph.positions[op], calls.programs(op).index(program))
            if op.name != "scan":
                return _with_checkpoints(program, weights, policy, known).run
            constants, carries = calls.scan_parts(op)
            carried, body = set(program.inputs[constants : constants + carries]), _without_calls(program, weights)
            stacks = body.descendants(weights) - find_activations(body, [*known, *carried], [*known, *carried])
            if any(each.name == "scan" and not stacks.isdisjoint(calls.scanned_inputs(each)) for each in body.ops):
                return _with_checkpoints(program, weights - carried, policy, known | carried).run
            return Graph(body.inputs, self._checkpointed(body, body.ops, carried, policy), body.results).run

        if op.name == TILED_CALL:
            closed = jax.make_jaxpr(changed(calls.programs(op)[0]))(*(value.aval for value in op.inputs))
            return [dataclasses.replace(op, params={**op.params, "jaxpr": closed})]
        groups = (
            _group_count(op.params["length"])
            if op.name == "scan" and self.policy.keep is Keep.SOME and not op.effects
            else 1
        )
        if groups == 1:
            return calls.with_programs(op, changed)
        return calls.retraced(op, functools.partial(_nested_scan, op, changed(calls.programs(op)[0]), groups))

    def _checkpointed(self, graph: Graph, ops: Sequence[Op], inputs: Collection[Value], policy: _Policy) -> list[Op]:
        """`ops` as checkpoints. A side effect stays outside them, where it happens once."""
        result = []
        for pure, effects in _pure_runs(ops):
            if any(map(calls.has_product, pure)):
                layer = Graph.around(pure, self._read_outside(graph, pure))
                result.append(_layer_checkpoint(layer, inputs, policy.inside(graph.positions[pure[0]])))
            else:
                result += pure
            result += effects
        return result

    def _group(self, plain: Sequence[Op], ops: Sequence[Op]) -> Op:
        """One checkpoint that runs `ops` in the place of `plain`."""
        inside = Graph.around(ops, self._read_outside(self.graph, plain))
        return Op("checkpoint", inside.inputs, inside.results, jax.checkpoint(inside.run, policy=SAVE_DECISIONS))

    def _read_outside(self, graph: Graph, ops: Sequence[Op]) -> list[Value]:
        own, results = set(ops), set(graph.results)
        return [v for op in ops for v in op.outputs if v in results or not own.issuperset(graph.users.get(v, ()))]


def _layer_checkpoint(layer: Graph, activations: Collection[Value], policy: _Policy) -> Op:
    keeps_attention = False
    if policy.kept_values is not None and policy.keep is not Keep.SOME:
        layer, keeps_attention = with_labels(layer, policy.place, policy.kept_values)
    offloaded = activations if policy.keep is Keep.ON_HOST else ()
    saves = _offloading_policy() if offloaded else _SAVE_KEPT

    def run(*arguments: Any) -> list[Any]:
        pairs = zip(layer.inputs, arguments, strict=True)
        return layer.run(*(checkpoint_name(x, _OFFLOADED) if v in offloaded and v.size > 1 else x for v, x in pairs))

    def saves_more(*operation: Any, **params: Any) -> Any:
        return saves_attention(*operation) or saves(*operation, **params)

    checkpoint = jax.checkpoint(run, policy=saves_more if keeps_attention else saves)
    return Op("checkpoint", layer.inputs, layer.results, checkpoint)


def _joined(runs: Sequence[list[Op]]) -> list[Op]:
    return [op for run in runs for op in run]


def _pure_runs(ops: Sequence[Op]) -> Iterator[tuple[list[Op], list[Op]]]:
    """Ops without side effects, and the ones with that follow. A print can wait for its run's end."""
    pure: list[Op] = []
    effects: list[Op] = []
    for op in ops:
        (effects if op.effects else pure).append(op)
        if op.effects and op.outputs:
            yield pure, effects
            pure, effects = [], []
    yield pure, effects


def _offloading_policy() -> Any:
    return jax.checkpoint_policies.save_and_offload_only_these_names(
        names_which_can_be_saved=[DECISION, KEPT],
        names_which_can_be_offloaded=[_OFFLOADED],
        offload_src="device",
        offload_dst="pinned_host",
    )


def _group_count(layers: int) -> int:
    """The divisor for which the groups' inputs and one group's are fewest. A prime number of layers has none."""
    count = min(
        (count for count in range(1, layers + 1) if layers % count == 0),
        key=lambda count: count + layers // count,
        default=1,
    )
    return count if 1 < count < layers else 1


def _nested_scan(op: Op, body: Function, groups: int, *arguments: Any) -> list[Any]:
    (constants, carries), settings = calls.scan_parts(op), calls.scan_settings(op)
    length, fixed = settings["length"], constants + carries

    @functools.partial(jax.checkpoint, policy=SAVE_DECISIONS)
    def group(*flat: Any) -> list[Any]:
        return calls.run_scan(body, flat, constants, carries, **settings | {"length": length // groups})

    rows = [row.reshape(groups, length // groups, *row.shape[1:]) for row in arguments[fixed:]]
    outer = settings | {"length": groups, "unroll": 1}
    results = calls.run_scan(group, [*arguments[:fixed], *rows], constants, carries, **outer)
    return [*results[:carries], *(stack.reshape(length, *stack.shape[2:]) for stack in results[carries:])]
