"""Plans one call: gives the search its estimates and the compiler, and puts the result into words."""

import collections
import dataclasses
import functools
import math
import warnings
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax

from optaxext._advice.mistakes import SetupWarning
from optaxext._plan.estimate import Priced
from optaxext._plan.lessons import Lessons
from optaxext._plan.measures import Measures
from optaxext._plan.progress import Progress
from optaxext._plan.search import PLAIN, Search
from optaxext._program.costs import product_flops, traced_bytes
from optaxext._program.graph import Graph
from optaxext._program.marks import MARK, Label
from optaxext._program.versions import TILED_CALL, equations_in
from optaxext._program.whole_arrays import find_whole_arrays
from optaxext._rewrite.keepable import Kind
from optaxext._rewrite.remat import Keep
from optaxext._step.estimates import Estimates, PlainStep
from optaxext._step.pipeline import Outcome
from optaxext._step.tracing import Call, Traces
from optaxext._step.whole_step import shard_bytes, sharding_of
from optaxext._tree.sizes import size_text

# The shares by which the compiler's temporaries often exceed our estimate. XLA:CPU fuses less than the others do.
_MARGIN, _CPU_RESERVE, _UNCONFIRMED_MARGIN = 0.03, 0.2, 0.2
_MOST_FAILURES = 3

_REMAT: Mapping[Keep, str] = {
    Keep.ALL_INPUTS: "Remat: the layers' inputs are kept, and each layer is computed again in the backward pass",
    Keep.SOME_INPUTS: (
        "Nested remat: only the inputs of groups of layers are kept, and each layer is computed twice more"
    ),
    Keep.UNEVEN: "Nested remat with a shorter last group: only the groups' inputs are kept, and stacks step late",
    Keep.ON_HOST: "Remat with offloading: the layers' inputs wait in host memory, and each layer is computed again",
}


class _Learned(NamedTuple):
    """What is left of planning a call, for one that differs only in the shape of its batch."""

    plain: PlainStep
    lessons: Lessons
    argument_sizes: Sequence[int]


@dataclasses.dataclass(frozen=True)
class Plan:
    """The measures that were chosen, or those with the least peak if none fit, and the estimate of their time."""

    measures: Measures
    limit: int
    peak_bytes: int
    sentences: tuple[str, ...] = ()
    seconds: float = math.nan
    learned: _Learned | None = None

    @property
    def fits(self) -> bool:
        return self.peak_bytes <= self.limit


class Planner:
    """Plans the calls of one step. A further shape of batch starts from what the last one has shown.

    Attributes:
        traces: What the step's jitted functions should share while a call is planned.
    """

    def __init__(self) -> None:
        self.traces = Traces()
        self._learned: dict[Hashable, _Learned] = {}

    def plan(self, call: Call, limit: int, trace: Callable[[Measures], Any], can_compile: bool) -> Plan:
        """`trace` gives the jitted step under some measures, traced for this call."""
        call, key = dataclasses.replace(call, traces=self.traces), _all_but_batch_shape(call)
        earlier = self._learned.get(key) if can_compile else None  # only the compiler makes up for stale figures
        with Progress() as progress, self.traces.opened():
            plan = _Planner(call, limit, trace, can_compile, progress, earlier).plan()
        if plan.fits and plan.learned is not None:
            self._learned[key] = plan.learned
        return plan


def _all_but_batch_shape(call: Call) -> Hashable:
    stored, others = jax.tree.leaves(call.traced[:2]), jax.tree.leaves(call.traced[2:])
    return (
        call.device,
        call.statics,
        jax.tree.structure(call.traced),
        tuple((jax.typeof(leaf), sharding_of(leaf)) for leaf in stored),
        tuple((jax.typeof(leaf).dtype, sharding_of(leaf)) for leaf in others),
    )


def _growth(old_sizes: Sequence[int], new_sizes: Sequence[int]) -> float:
    """Returns how much the batch has grown. The arguments that have not changed may be frozen weights."""
    changed = [(old, new) for old, new in zip(old_sizes, new_sizes, strict=True) if old != new]
    return max(1, sum(new for _, new in changed)) / max(1, sum(old for old, _ in changed))


class _Planner:
    """Plans one call."""

    def __init__(
        self,
        call: Call,
        limit: int,
        trace: Callable[[Measures], Any],
        can_compile: bool,
        progress: Progress,
        earlier: _Learned | None,
    ) -> None:
        self._limit, self._can_compile, self._progress = limit, can_compile, progress
        self._trace, self._failures = functools.cache(trace), 0
        self._sizes = [shard_bytes(leaf) for leaf in jax.tree.leaves(call.traced[2:])]
        if earlier is None:
            self._estimates, lessons = Estimates.from_trace(call, self._trace(PLAIN).jaxpr), Lessons()
        else:
            self._estimates = Estimates(call, earlier.plain)
            lessons = earlier.lessons.scaled(_growth(earlier.argument_sizes, self._sizes))
        margin = _MARGIN if can_compile else _UNCONFIRMED_MARGIN
        reserve = max(margin, _CPU_RESERVE) if call.device.platform == "cpu" else margin
        self._search = Search(self._estimates, self._peak, margin, reserve, lessons)

    def plan(self) -> Plan:
        self._progress.now("comparing plans")
        chosen = self._search.plan(self._limit)
        peak = self._search.peaks[chosen.measures]
        if math.isinf(peak):  # the compiler refused it
            peak = max(self._estimates.fixed_bytes + chosen.nbytes, self._limit + 1)
        sentences = tuple(self._sentences(chosen.measures))
        learned = _Learned(self._estimates.plain, self._search.lessons, self._sizes)
        return Plan(chosen.measures, self._limit, int(peak), sentences, chosen.seconds, learned)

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
        flops = sum(map(product_flops, Graph.of(self._trace(measures).jaxpr).ops))
        change = flops / max(self._estimates.plain_flops(), 1) - 1
        if change < -0.005:
            yield f"This saves {-change:.0%} of the arithmetic of the step's matrix products, by the model's own remat."
        else:
            yield f"This adds {max(0, change):.0%} to the arithmetic of the step's matrix products."
        if not self._can_compile:
            yield "The step is called under another transformation on a mesh, so this plan rests on an estimate."

    def _kept_values_text(self, measures: Measures) -> str:
        sizes, layers = collections.Counter[Kind](), dict(measures.partly_kept)
        slices = measures.slices.count if measures.slices else 1
        for label, iterations in self._estimates.keepable(measures):
            kept = iterations if label.name in measures.kept_values else layers.get(label.name, 0)
            sizes[label.kind] += label.nbytes * kept // slices
        parts = [f"{size_text(sizes[kind])} of {kind.value}" for kind in Kind if sizes[kind]]
        return f", except for {' and '.join(parts)}." if parts else "."

    def _tile_sentence(self, measures: Measures, tile_bytes: int) -> str:
        """Says what the traced step does, which may be less than the plan asked for."""
        model, size = self._estimates.model(measures), size_text(tile_bytes)
        whole = [] if model is None else find_whole_arrays(model, tile_bytes)
        holders = "; ".join(dict.fromkeys(array.holders for array in whole[:3]))
        if not _has_tiles(self._trace(measures).jaxpr):
            reason = f" They are needed whole by {holders}." if holders else ""
            return f"No array above {size} could be computed a block at a time.{reason}"
        exceptions = f", except those that are needed whole by {holders}" if holders else ""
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
