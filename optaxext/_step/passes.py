"""The passes on the model, as two lists: those before differentiation, and those after it.

A pass takes a graph and returns one. Attention has been fused before the first, once for all plans. `pipeline.py` joins
the optimizer to the result. With OPTAXEXT_PRINT_GRAPHS=1 in the environment, the graph is printed after each pass.
"""

import dataclasses
import math
import os
import sys
from collections.abc import Callable, Collection, Sequence
from typing import Any

from optaxext._plan.measures import Measures
from optaxext._program.graph import Graph, Value
from optaxext._program.printing import graph_text
from optaxext._rewrite.batch_slices import slice_batch
from optaxext._rewrite.elementwise_residuals import recompute_elementwise
from optaxext._rewrite.frozen_weights import merge_inside_scans, remake_frozen_weights
from optaxext._rewrite.inlining import fence_recomputations
from optaxext._rewrite.loop_fusion import fuse_loops
from optaxext._rewrite.partly_kept import keep_for_last_layers
from optaxext._rewrite.remat import remat_graph
from optaxext._rewrite.residuals import drop_stored_weights
from optaxext._rewrite.shared_values import unshare_large_values
from optaxext._rewrite.tied_gradients import defer_early_terms
from optaxext._rewrite.tiled_call import call_tiled
from optaxext._rewrite.tiles import inline_calls, tile_graph
from optaxext._step.transforms import transformed

# Sees the graph after each pass. The tests put the verifier here.
after_each_pass: Callable[[Graph], None] = lambda graph: None  # noqa: E731


@dataclasses.dataclass(frozen=True)
class Context:
    """What the passes know besides the graph.

    Attributes:
        measures: The planner's choices.
        weights: The inputs that are trained.
        forward_results: After differentiation, how many of the results come before the gradients.
    """

    measures: Measures
    weights: Collection[Value]
    forward_results: int = 0

    @property
    def tile_bytes(self) -> float:
        return self.measures.tile_bytes or math.inf


Pass = Callable[[Graph, Context], Graph]


def _remat(loss: Graph, context: Context) -> Graph:
    keep = context.measures.remat
    return loss if keep is None else remat_graph(loss, context.weights, keep, context.measures.kept_values)


def _keep_only_small_residuals(loss: Graph, context: Context) -> Graph:
    """Remat keeps no large residual either, so under it tiles wait until after differentiation."""
    if context.measures.tile_bytes is None or context.measures.remat is not None:
        return loss
    return Graph.traced(lambda *arrays: call_tiled(loss, context.tile_bytes, *arrays), loss.inputs)


def _slice_batch(model: Graph, context: Context) -> Graph:
    return model if context.measures.slices is None else slice_batch(model, context.measures.slices)


def _recompute_elementwise(model: Graph, context: Context) -> Graph:
    """Remat and tiles do this and more."""
    if context.measures.remat is not None or context.measures.tile_bytes is not None:
        return model
    return recompute_elementwise(model, model.inputs[-1])


BEFORE_DIFFERENTIATION: list[tuple[str, Pass]] = [
    ("unshare large values", lambda loss, context: unshare_large_values(loss, context.weights)),
    ("merge adapters inside scans", lambda loss, context: merge_inside_scans(loss, context.weights)),
    ("remat", _remat),
    ("keep only small residuals", _keep_only_small_residuals),
]

AFTER_DIFFERENTIATION: list[tuple[str, Pass]] = [
    ("inline calls", lambda model, context: inline_calls(model, context.tile_bytes)),
    ("fence", lambda model, context: fence_recomputations(model, model.inputs[-1], range(context.forward_results))),
    ("join loops", lambda model, _: fuse_loops(model)),
    ("slice the batch", _slice_batch),
    ("tile", lambda model, context: tile_graph(model, context.tile_bytes, defers_terms=True)),
    ("recompute elementwise work", _recompute_elementwise),
    ("defer tied gradients", lambda model, _: defer_early_terms(model)),
    ("drop stored weights", lambda model, context: drop_stored_weights(model, context.weights)),
    ("remake frozen weights", lambda model, context: remake_frozen_weights(model, context.weights)),
    ("keep for the last layers", lambda model, context: keep_for_last_layers(model, context.measures.partly_kept)),
]


def before_differentiation(measures: Measures) -> Measures:
    """Returns the measures that change what is differentiated. Plans that agree in them share one trace."""
    tile_bytes = measures.tile_bytes if measures.remat is None else None
    return Measures(
        measures.remat, tile_bytes, fuses_attention=measures.fuses_attention, kept_values=measures.kept_values
    )


def prepare_loss(loss: Callable[[list[Any]], Any], measures: Measures) -> Callable[..., Any]:
    """Returns `loss`, a function of the trained leaves, after the passes that come before differentiation."""
    if measures.remat is None and measures.tile_bytes is None:
        return loss

    def run(graph: Graph, _: int, arrays: list[Any]) -> Sequence[Any] | None:
        changed = _run_passes(BEFORE_DIFFERENTIATION, graph, Context(measures, set(graph.inputs)))
        return None if changed is graph else changed.run(*arrays)

    return transformed(loss, run)


def prepare_model(model: Graph, outputs: int, params: Collection[Value], measures: Measures) -> Graph:
    """Runs the passes that come after differentiation. The first `outputs` results are the forward pass's."""
    return _run_passes(AFTER_DIFFERENTIATION, model, Context(measures, params, outputs))


def observed(name: str, graph: Graph) -> Graph:
    """Returns `graph`, the result of the pass `name`, after showing it to the printer and the verifier."""
    if os.environ.get("OPTAXEXT_PRINT_GRAPHS") == "1":
        print(f"== after {name}\n{graph_text(graph)}", file=sys.stderr)
    after_each_pass(graph)
    return graph


def _run_passes(passes: Sequence[tuple[str, Pass]], graph: Graph, context: Context) -> Graph:
    for name, run in passes:
        graph = observed(name, run(graph, context))
    return graph
