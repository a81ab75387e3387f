"""Puts each layer under `jax.checkpoint`, so that the backward pass keeps only what passes between layers."""

import dataclasses
import enum
import functools
import itertools
import math
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import jax
from jax.ad_checkpoint import checkpoint_name

from optaxext._program import calls
from optaxext._program.graph import Function, Graph, Op, Value
from optaxext._program.layers import Layers, find_layers
from optaxext._program.versions import TILED_CALL
from optaxext._rewrite.keepable import KEPT, saves_attention, with_labels
from optaxext._rewrite.kept_decisions import DECISION, SAVE_DECISIONS, keep_decisions
from optaxext._rewrite.nested_scans import best_group_size, equal_group_size, run_in_groups, with_grouped_recurrences

_OFFLOADED = "optaxext layer input"
_SAVE_KEPT = jax.checkpoint_policies.save_only_these_names(DECISION, KEPT)


class Keep(enum.Enum):
    """Which of the layers' inputs the forward pass keeps, and where."""

    ALL_INPUTS = enum.auto()
    SOME_INPUTS = enum.auto()  # those of about the square root of the layers: nested remat
    UNEVEN = enum.auto()  # the same, though a scan's last group may be shorter, so that its stacks step late
    ON_HOST = enum.auto()

    @property
    def is_nested(self) -> bool:
        return self in (Keep.SOME_INPUTS, Keep.UNEVEN)

    def group_size(self, length: int) -> int:
        """How many layers of a scan share one kept input."""
        if not self.is_nested:
            return 1
        return equal_group_size(length) if self is Keep.SOME_INPUTS else best_group_size(length)


def remat_graph(
    graph: Graph, params: Collection[Value], keep: Keep = Keep.ALL_INPUTS, kept_values: Collection[str] | None = None
) -> Graph:
    """Checkpoints the layers, which store their decisions too. The head, after the last layer, is not recomputed.

    With `kept_values`, each value that could be kept gets a label, and those of these names are kept.
    """
    remat = _Remat(keep, None if kept_values is None else frozenset(kept_values))
    return remat.program(find_layers(keep_decisions(graph), params))


@dataclasses.dataclass(frozen=True)
class _Remat:
    """Carries out one choice of what to keep, on any program's layers."""

    keep: Keep
    kept_values: frozenset[str] | None

    def program(self, found: Layers) -> Graph:
        ops: list[Op] = []
        for part in found.parts:
            if isinstance(part, Op):
                ops += self._inside(found, part)
                continue
            ops += self._unrolled(found, part.layers)
            for op in part.head:
                # A chunked loss saves nothing unless each chunk is recomputed.
                is_chunked = op.name == "scan" and calls.has_product(op)
                ops += self._inside(found, op) if is_chunked else [op]
        return Graph(found.graph.inputs, ops, found.graph.results)

    def _inside(self, found: Layers, op: Op) -> list[Op]:
        """Returns `op` with the layers in its programs under remat."""

        def changed(program: Graph) -> Function:
            return self.program(found.inside(op, program)).run

        if op.name == TILED_CALL:
            closed = jax.make_jaxpr(changed(calls.programs(op)[0]))(*(value.aval for value in op.inputs))
            return [dataclasses.replace(op, params={**op.params, "jaxpr": closed})]
        size = self.keep.group_size(op.params["length"]) if op.name == "scan" and not op.effects else 1
        if size == 1:
            return calls.with_programs(op, changed)
        return calls.retraced(op, functools.partial(run_in_groups, op, changed(calls.programs(op)[0]), size))

    def _unrolled(self, found: Layers, layers: Sequence[Sequence[Op]]) -> list[Op]:
        """Checkpoints each layer, and under nested remat each group of them too."""
        size = max(1, math.isqrt(len(layers))) if self.keep.is_nested else 1
        ops: list[Op] = []
        for start in range(0, len(layers), size):
            group = layers[start : start + size]
            checkpoints = [op for layer in group for op in self._layer(found, layer)]
            if size == 1 or any(op.effects for op in checkpoints):
                ops += checkpoints
                continue
            inside = Graph.around(checkpoints, found.read_outside(list(itertools.chain(*group))))
            ops.append(
                Op("checkpoint", inside.inputs, inside.results, jax.checkpoint(inside.run, policy=SAVE_DECISIONS))
            )
        return ops

    def _layer(self, found: Layers, layer: Sequence[Op]) -> list[Op]:
        """Returns a layer as checkpoints. A side effect stays outside them, where it happens once."""
        ops: list[Op] = []
        for pure, effects in _pure_runs(layer):
            if any(map(calls.has_product, pure)):
                inside = Graph.around(pure, found.read_outside(pure))
                ops.append(self._checkpoint(inside, found.id_of(pure), found.activations))
            else:
                ops += pure
            ops += effects
        return ops

    def _checkpoint(self, layer: Graph, layer_id: str, activations: Collection[Value]) -> Op:
        keeps_attention = False
        if self.keep.is_nested:
            layer = with_grouped_recurrences(layer)
        elif self.kept_values is not None:
            layer, keeps_attention = with_labels(layer, layer_id, self.kept_values)
        offloaded = activations if self.keep is Keep.ON_HOST else ()
        saves = _offloading_policy() if offloaded else _SAVE_KEPT

        def run(*arguments: Any) -> list[Any]:
            named = []
            for value, array in zip(layer.inputs, arguments, strict=True):
                named.append(checkpoint_name(array, _OFFLOADED) if value in offloaded and value.size > 1 else array)
            return layer.run(*named)

        def saves_more(*operation: Any, **params: Any) -> Any:
            return saves_attention(*operation) or saves(*operation, **params)

        checkpoint = jax.checkpoint(run, policy=saves_more if keeps_attention else saves)
        return Op("checkpoint", layer.inputs, layer.results, checkpoint)


def _pure_runs(ops: Sequence[Op]) -> Iterator[tuple[list[Op], list[Op]]]:
    """Yields runs of ops without side effects, each with the effects that follow. A print can wait for a run's end."""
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
