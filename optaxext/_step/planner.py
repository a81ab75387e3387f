"""Finds the cheapest measures under which a step fits its memory limit.

Compiling is slow, so an estimate screens the candidates, and the compiler confirms the first that should fit.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from optaxext._program.costs import product_flops, traced_bytes
from optaxext._program.graph import Graph
from optaxext._program.marks import MARK, Label
from optaxext._program.miscompiles import can_offload_residuals
from optaxext._program.versions import TILED_CALL, equations_in
from optaxext._rewrite.remat import Keep
from optaxext._step.estimates import Estimates
from optaxext._step.options import Measures, size_text
from optaxext._step.pipeline import Outcome
from optaxext._step.tracing import Call

_SURELY_OVER = 3  # a step whose estimate is so many times the room is not compiled
# The compiler's figure is taken to be up to so many times the estimate: at first on a CPU, and after any compiles.
_CPU_EXCESS, _MOST_EXCESS = 1.05, 1.6
_DOUBT = 1.2  # the estimate may be off by this factor
_NEXT_LEVEL = 1.15  # more remat, or a second pass, takes at least about so many times as long
_LEAST_TILE, _MOST_TILE = 2**12, 2**28  # larger tiles are no faster
_LEAST_GAIN = 0.04  # smaller tiles are slower, and must lower the estimate by this share
_TILES_AT_ONCE, _ACTIVATIONS_AT_ONCE = 12, 24  # in one layer's backward pass, at most


@dataclasses.dataclass(frozen=True)
class Plan:
    """The measures that were chosen, or those with the least peak if none fit."""

    measures: Measures
    limit: int
    peak_bytes: int
    sentences: tuple[str, ...] = ()

    @property
    def fits(self) -> bool:
        return self.peak_bytes <= self.limit


def plan_step(call: Call, limit: int, trace: Callable[[Measures], Any], platform: str, can_compile: bool) -> Plan:
    """`trace` gives the jitted step under some measures, traced for this call."""
    return _Planner(call, limit, trace, platform, can_compile).plan()


class _Planner:
    def __init__(
        self, call: Call, limit: int, trace: Callable[[Measures], Any], platform: str, can_compile: bool
    ) -> None:
        self._limit, self._platform, self._can_compile = limit, platform, can_compile
        self._trace = functools.cache(trace)
        self._estimates = Estimates(call, self._trace(Measures()).jaxpr)
        self._room = limit - self._estimates.fixed_bytes
        self._peaks: dict[Measures, float] = {}
        self._excess = _CPU_EXCESS if platform == "cpu" else 1.0

    def plan(self) -> Plan:
        plain = self._estimates.of(Measures())
        if plain <= _SURELY_OVER * max(self._room, 2**20) and self._fits(Measures()):
            return self._chosen(Measures())
        if self._room > 0 and (measures := self._cheapest_fitting()) is not None:
            return self._chosen(measures)
        # The estimate can be too high, so the compiler has the last word.
        least = self._least()
        if not self._fits(least) and plain <= _SURELY_OVER * self._estimates.of(least):
            self._fits(Measures())
        return self._chosen(min(self._peaks, key=self._peaks.__getitem__))

    def _cheapest_fitting(self) -> Measures | None:
        """Tiles can cost more than the next level of remat does, so a costly candidate waits to be compared."""
        passes = [False, True] if self._estimates.awaits_reduction else [False]
        passes = [second for second in passes if second == passes[-1] or self._estimates.late_bytes <= self._room]
        levels = [Measures(keep, None, second) for second in passes for keep in (None, Keep.ALL, Keep.SOME)]
        on_host = [Measures(Keep.ON_HOST, None, second) for second in passes if can_offload_residuals(self._platform)]
        waiting: dict[Measures, Iterator[Measures]] = {}  # each level's next candidate, and its others

        def draw(candidates: Iterator[Measures]) -> None:
            waiting.update(dict.fromkeys(itertools.islice(candidates, 1), candidates))

        for level in levels + on_host:
            draw(self._candidates(level))
            while waiting:
                best = min(waiting, key=self._estimates.work)
                if level in levels[:-1] and self._estimates.work(best) > _NEXT_LEVEL * self._estimates.work(level):
                    break
                if self._fits(best):
                    return best
                draw(waiting.pop(best))
        return None

    def _candidates(self, level: Measures) -> Iterator[Measures]:
        """Those with the remat and passes of `level` that should fit, from no tiles to small ones."""
        last = None
        for measures in self._tilings(level):
            margin = self._excess if measures.tile_bytes else self._excess / _DOUBT**2
            last = None if margin * self._estimates.of(measures) <= self._room else measures
            yield from [measures] * (last is None)
        if last is not None and self._excess / _DOUBT * self._estimates.of(last) <= self._room:
            yield last

    def _tilings(self, level: Measures) -> Iterator[Measures]:
        """With ever smaller tiles, while those lower the estimate and may get it low enough."""
        estimates, activation = self._estimates, self._estimates.activation_bytes
        lowest, stalls, size = math.inf, 0, self._tile_size(self._room / 8)
        if estimates.largest_bytes <= 2 * self._room and (lowest := estimates.of(level)) < math.inf:
            yield level
        # Tiles below an activation's size would recompute whole layers, which remat does for less.
        least = min(size, activation / 8) if level.remat else min(activation, estimates.largest_bytes / 8)
        if level.remat is None and size < activation and estimates.may_loop_over_batch(self._room):
            least = min(least, size / 8)  # unless they hold the forward and the backward pass together
        while size >= max(least, _LEAST_TILE) and stalls < 2:
            if level.remat is None and estimates.kept_bytes(size) > self._room:
                size //= 2
                continue
            estimate = estimates.of(measures := dataclasses.replace(level, tile_bytes=size))
            if estimate < (1 - _LEAST_GAIN) * lowest:
                lowest, stalls = estimate, 0
                yield measures
            elif size <= activation:
                stalls += 1
            if estimate - _TILES_AT_ONCE * size - _ACTIVATIONS_AT_ONCE * min(size, activation) > self._room:
                return
            size //= 2 if self._excess * estimate < 1.6 * self._room else 4

    def _tile_size(self, wanted: float) -> int:
        return int(2 ** int(math.log2(max(_LEAST_TILE, min(wanted, self._estimates.largest_bytes / 2, _MOST_TILE)))))

    def _least(self) -> Measures:
        """The cheapest measures with about the lowest estimate. They are the same for any limit, so that a refusal's
        least peak can be had."""

        def cheapest(options: list[Measures]) -> Measures:
            lowest = min(map(self._estimates.of, options))
            return next(each for each in options if self._estimates.of(each) <= (1 + _LEAST_GAIN) * lowest)

        second, activation = self._estimates.awaits_reduction, self._estimates.activation_bytes
        sizes = [None, *dict.fromkeys(self._tile_size(activation * share) for share in (4, 1, 1 / 4))]
        size = cheapest([Measures(Keep.SOME, size, second) for size in sizes]).tile_bytes
        keeps = [Keep.ALL, Keep.SOME]
        if can_offload_residuals(self._platform):
            keeps.append(Keep.ON_HOST)
        is_shallow = self._estimates.kept_bytes(size or math.inf) <= self._estimates.of(
            Measures(Keep.SOME, size, second)
        )
        best = cheapest([Measures(keep, size, second) for keep in [None] * is_shallow + keeps])
        looped = Measures(None, self._tile_size(activation / 16))
        return cheapest([best, looped]) if self._estimates.may_loop_over_batch(self._estimates.of(best)) else best

    def _fits(self, measures: Measures) -> bool:
        if measures not in self._peaks:
            fixed, estimate = self._estimates.fixed_bytes, self._estimates.of(measures)
            self._peaks[measures] = (
                traced_bytes(self._trace(measures)) if self._can_compile else fixed + _DOUBT * estimate
            )
            if measures.tile_bytes:
                self._excess = max(self._excess, min(_MOST_EXCESS, (self._peaks[measures] - fixed) / max(estimate, 1)))
        return self._peaks[measures] <= self._limit

    def _chosen(self, measures: Measures) -> Plan:
        peak = self._peaks[measures]
        if math.isinf(peak):  # the compiler refused it
            peak = max(self._estimates.fixed_bytes + self._estimates.of(measures), self._limit + 1)
        return Plan(measures, self._limit, int(peak), tuple(self._sentences(measures)))

    def _sentences(self, measures: Measures) -> Iterator[str]:
        if measures == Measures():
            return
        if measures.remat is not None:
            yield _REMAT[measures.remat]
        if measures.tile_bytes is not None:
            yield self._tile_sentence(measures, size_text(measures.tile_bytes))
        if measures.second_pass and Outcome.of(self._trace(measures).jaxpr).backward_passes > 1:
            yield "A second backward pass: the first gives only the global reductions, such as the norm."
        before, after = (sum(map(product_flops, Graph.of(self._trace(m).jaxpr).ops)) for m in (Measures(), measures))
        yield f"This adds {max(0, after / max(before, 1) - 1):.0%} to the arithmetic of the step's matrix products."
        if not self._can_compile:
            yield "The step is called under another transformation on a mesh, so this plan rests on an estimate."

    def _tile_sentence(self, measures: Measures, size: str) -> str:
        """Says what the traced step does, which may be less than the plan asked for."""
        names = ", ".join(f'"{name}"' for name in self._estimates.whole_readers.get(measures, ()))
        if not _has_tiles(self._trace(measures).jaxpr):
            return f"No array above {size} could be computed a block at a time." + (
                f" They are needed whole by {names}." if names else ""
            )
        exceptions = f", except those that are needed whole by {names}" if names else ""
        return f"Tiles: arrays above {size} are computed a block at a time{exceptions}."


def _has_tiles(closed: Any) -> bool:
    for equation in equations_in(closed):
        name = equation.primitive.name
        if name == TILED_CALL or (name == MARK and equation.params["label"] is Label.TILE_STARTS):
            return True
    return False


_REMAT: Mapping[Keep, str] = {
    Keep.ALL: "Remat: only the layers' inputs are kept, and each layer is computed again in the backward pass.",
    Keep.SOME: "Nested remat: only the inputs of groups of layers are kept, and each layer is computed twice more.",
    Keep.ON_HOST: "Remat with offloading: the layers' inputs wait in host memory, and each layer is computed again.",
}
