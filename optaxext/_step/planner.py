"""Plans one call: gives the search its estimates and the compiler, and puts the result into words."""

import collections
import dataclasses
import functools
import math
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax

from optaxext._advice.mistakes import SetupWarning
from optaxext._plan.measures import Measures
from optaxext._plan.progress import Progress
from optaxext._plan.search import PLAIN, Priced, Search
from optaxext._program.costs import product_flops, traced_bytes
from optaxext._program.graph import Graph
from optaxext._program.marks import MARK, Label
from optaxext._program.versions import TILED_CALL, equations_in
from optaxext._rewrite.keepable import Kind
from optaxext._rewrite.remat import Keep
from optaxext._rewrite.tiles import find_whole_readers
from optaxext._step.estimates import Estimates
from optaxext._step.pipeline import Outcome
from optaxext._step.tracing import Call
from optaxext._tree.sizes import size_text

# The shares by which the compiler's temporaries often exceed our estimate. XLA:CPU fuses less than the others do.
_MARGIN, _CPU_RESERVE, _UNCONFIRMED_MARGIN = 0.03, 0.2, 0.2
_MOST_FAILURES = 3

_REMAT: Mapping[Keep, str] = {
    Keep.ALL: "Remat: the layers' inputs are kept, and each layer is computed again in the backward pass",
    Keep.SOME: "Nested remat: only the inputs of groups of layers are kept, and each layer is computed twice more",
    Keep.ON_HOST: "Remat with offloading: the layers' inputs wait in host memory, and each layer is computed again",
}


@dataclasses.dataclass(frozen=True)
class Plan:
    """The measures that were chosen, or those with the least peak if none fit, and the estimate of their time."""

    measures: Measures
    limit: int
    peak_bytes: int
    sentences: tuple[str, ...] = ()
    seconds: float = math.nan

    @property
    def fits(self) -> bool:
        return self.peak_bytes <= self.limit


def plan_step(call: Call, limit: int, trace: Callable[[Measures], Any], can_compile: bool) -> Plan:
    """`trace` gives the jitted step under some measures, traced for this call."""
    with Progress() as progress:
        return _Planner(call, limit, trace, can_compile, progress).plan()


class _Planner:
    def __init__(
        self, call: Call, limit: int, trace: Callable[[Measures], Any], can_compile: bool, progress: Progress
    ) -> None:
        self._limit, self._can_compile, self._progress = limit, can_compile, progress
        self._trace, self._failures = functools.cache(trace), 0
        self._estimates = Estimates(call, self._trace(PLAIN).jaxpr)
        margin = _MARGIN if can_compile else _UNCONFIRMED_MARGIN
        reserve = max(margin, _CPU_RESERVE) if call.device.platform == "cpu" else margin
        self._search = Search(self._estimates, self._peak, margin, reserve)

    def plan(self) -> Plan:
        self._progress.now("comparing plans")
        chosen = self._search.plan(self._limit)
        peak = self._search.peaks[chosen.measures]
        if math.isinf(peak):  # the compiler refused it
            peak = max(self._estimates.fixed_bytes + chosen.nbytes, self._limit + 1)
        seconds = chosen.seconds * self._estimates.prices.slowness
        return Plan(chosen.measures, self._limit, int(peak), tuple(self._sentences(chosen.measures)), seconds)

    def _peak(self, priced: Priced) -> float:
        expected = self._estimates.fixed_bytes + priced.nbytes
        if not self._can_compile:
            base = self._estimates.of(priced.measures.base)
            return expected + _UNCONFIRMED_MARGIN * (base.peak_bytes if base else 0)
        self._progress.now(f"compiling plan {len(self._search.peaks) + 1}, which should take {size_text(expected)}")
        try:
            return traced_bytes(self._trace(priced.measures))
        except jax.errors.JaxRuntimeError as error:
            # XLA fails on some shapes, which another plan may not have. If several fail, the model is the cause.
            self._failures += 1
            if priced.measures == PLAIN or self._failures > _MOST_FAILURES:
                raise
            summary = str(error).splitlines()[0][:200]
            warnings.warn(f"XLA could not compile a plan ({summary}). Another is tried.", SetupWarning, stacklevel=2)
            return math.inf

    def _sentences(self, measures: Measures) -> Iterator[str]:
        if measures == PLAIN:
            return
        if not measures.fuses_attention:
            yield "Attention runs as it is written, since no plan fits with it fused."
        if measures.slices is not None:
            yield f"Slices: the model runs on {measures.slices.count} slices of the batch and adds up gradients."
        if measures.remat is not None:
            yield _REMAT[measures.remat] + self._kept_values_text(measures)
        if measures.tile_bytes is not None:
            yield self._tile_sentence(measures, measures.tile_bytes)
        if measures.second_pass and Outcome.of(self._trace(measures).jaxpr).backward_passes > 1:
            yield _second_pass_sentence(measures.kept_gradient_bytes)
        before, after = (sum(map(product_flops, Graph.of(self._trace(m).jaxpr).ops)) for m in (PLAIN, measures))
        change = after / max(before, 1) - 1
        if change < -0.005:
            yield f"This saves {-change:.0%} of the arithmetic of the step's matrix products, by the model's own remat."
        else:
            yield f"This adds {max(0, change):.0%} to the arithmetic of the step's matrix products."
        if not self._can_compile:
            yield "The step is called under another transformation on a mesh, so this plan rests on an estimate."

    def _kept_values_text(self, measures: Measures) -> str:
        sizes, kept = collections.Counter[Kind](), set(measures.kept_values)
        for label, iterations in self._estimates.keepable(measures):
            if label.name in kept:
                sizes[label.kind] += label.nbytes * iterations // (measures.slices.count if measures.slices else 1)
        parts = [f"{size_text(sizes[kind])} of {kind.value}" for kind in Kind if sizes[kind]]
        return f", except for {' and '.join(parts)}." if parts else "."

    def _tile_sentence(self, measures: Measures, tile_bytes: int) -> str:
        """Says what the traced step does, which may be less than the plan asked for."""
        model, size = self._estimates.model(measures), size_text(tile_bytes)
        names = ", ".join(f'"{name}"' for name in (find_whole_readers(model, tile_bytes) if model else ()))
        if not _has_tiles(self._trace(measures).jaxpr):
            return f"No array above {size} could be computed a block at a time." + (
                f" They are needed whole by {names}." if names else ""
            )
        exceptions = f", except those that are needed whole by {names}" if names else ""
        return f"Tiles: arrays above {size} are computed a block at a time{exceptions}."


def _second_pass_sentence(kept_bytes: int) -> str:
    start = "A second backward pass: the first gives"
    if not kept_bytes:
        return f"{start} only the global reductions, such as the norm."
    return (
        f"{start} the global reductions, such as the norm, and keeps {size_text(kept_bytes)} of gradients, whose "
        "layers the second leaves out."
    )


def _has_tiles(closed: Any) -> bool:
    for equation in equations_in(closed):
        name = equation.primitive.name
        if name == TILED_CALL or (name == MARK and equation.params["label"] is Label.TILE_STARTS):
            return True
    return False
