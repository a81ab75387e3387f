"""Finds the fastest plan that fits. Prices rank candidates, a knapsack spends what is left, the compiler confirms.

Compiling is slow, so a plan is tried only if its estimate fits. Where the compiler finds more, that corrects the
estimate, and the search starts again. It is weak where an estimate is too high, since it never learns of that.
"""

import bisect
import dataclasses
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, Protocol

from optaxext._plan.candidates import Outline, all_series, thrifty_guess, with_small_tiles
from optaxext._plan.knapsack import Item, best_choices, peak_with
from optaxext._plan.measures import Measures

PLAIN = Measures()

# What the estimates cannot resolve: a share of a time or of a peak, and the whole time of a very short step.
_DOUBT, _SHORT_STEP = 0.03, 0.05
# A step that fits as it is should stay so. It is compiled unless its estimate is so many times too large, or tiny.
_SURELY_OVER, _TINY = 1.5, 2**20


class KeptGradients(NamedTuple):
    """A place at which a second pass could end: what that holds, what it saves, and the share of layers after it."""

    nbytes: int = 0
    seconds: float = 0.0
    share: float = 0.0


@dataclasses.dataclass(frozen=True)
class Estimate:
    """A plan's temporaries and time while it keeps nothing, and what it could keep."""

    peak_bytes: int
    seconds: float
    values: Sequence[Item] = ()
    gradients: Sequence[KeptGradients] = ()


class Estimator(Protocol):
    fixed_bytes: int  # the arguments, the results and closed-over arrays, which no measure changes

    @property
    def outline(self) -> Outline: ...

    def of(self, measures: Measures) -> Estimate | None:
        """None if the step cannot take these measures."""

    def least_bytes(self, measures: Measures) -> float:
        """A lower bound on the temporaries, which is quicker to find than the estimate."""

    def least_seconds(self, measures: Measures) -> float:
        """The same for the time, whatever the tiles are and whatever is kept."""


class Priced(NamedTuple):
    """A plan with the estimates of its time and of its temporaries."""

    measures: Measures
    seconds: float
    nbytes: float


class Search:
    """One search, which remembers the compiler's figures in `peaks`.

    Args:
        estimator: The step's estimates.
        compiled_peak: Gives the compiler's figure for a plan.
        margin: A plan is tried if it still fits with this share added to its estimate.
        reserve: The same share for what is left unspent, so that a second compile is seldom needed.
    """

    def __init__(
        self, estimator: Estimator, compiled_peak: Callable[[Priced], float], margin: float, reserve: float
    ) -> None:
        self._estimator, self._compiled_peak, self._margin = estimator, compiled_peak, margin
        self._reserve = reserve
        self._plain = self._priced(PLAIN)
        self._is_short = self._plain.seconds < _SHORT_STEP
        # What the compiler has found beyond an estimate: in bytes that may not be spent, and as a share of it.
        self._overspent: dict[Measures, float] = {}
        self._excesses: dict[Measures, float] = {}
        self.peaks: dict[Measures, float] = {}

    def plan(self, limit: int) -> Priced:
        """The fastest plan that fits, or else the one with the least peak."""
        room, chosen = limit - self._estimator.fixed_bytes, None
        for fuses_attention in self._attention_choices():
            while room > 0 and chosen is None and (best := self._fastest(room, fuses_attention)):
                chosen = best if self._confirm(best, limit) else None
            if chosen is not None:
                break
        chosen = chosen or self._least(limit)
        # No plan counts as faster than a short step that would stay as it is, given the room.
        return chosen._replace(seconds=max(chosen.seconds, self._plain.seconds)) if self._is_short else chosen

    def _attention_choices(self) -> Iterator[bool]:
        """Attention as it is written is a last resort."""
        yield True
        if self._estimator.outline.has_attention:
            yield False

    def _fastest(self, room: int, fuses_attention: bool) -> Priced | None:
        best = None
        if fuses_attention and self._may_stay_plain(room, _SURELY_OVER):
            best = self._plain
            if self._is_short:
                return best
        for series in all_series(self._estimator.outline, fuses_attention):
            if best is None or self._estimator.least_seconds(series[0]) < (1 - _DOUBT) * best.seconds:
                best = self._fastest_of(series, room, best)
        return best

    def _fastest_of(self, series: Sequence[Measures], room: int, best: Priced | None) -> Priced | None:
        """Ends after a plan or two that are no faster, since smaller tiles and slices then only cost more."""
        fastest, misses = math.inf, 0
        for measures, estimate in self._worthwhile(series, room):
            if not self._may_fit(measures, estimate, room):
                continue
            priced = self._filled(measures, estimate, room)
            if best is None or priced.seconds < best.seconds:
                best = priced
            fastest, misses = (priced.seconds, 0) if priced.seconds < fastest else (fastest, misses + 1)
            is_cutting_layers = (measures.tile_bytes or math.inf) <= self._estimator.outline.activation_bytes
            if misses >= (1 if is_cutting_layers else 2):
                break
        return best

    def _worthwhile(self, series: Sequence[Measures], room: float) -> Iterator[tuple[Measures, Estimate]]:
        """Yields the plans of a series that may fit and that hold less than those before, until two in a row do not."""
        lowest, stalls = math.inf, 0
        for measures in series:
            if measures == PLAIN or self._estimator.least_bytes(measures) > room:
                continue
            if (estimate := self._estimator.of(measures)) is None:
                return
            held = estimate.peak_bytes + max(
                (item.beside_bytes for item in estimate.values), default=estimate.peak_bytes
            )
            if held < (1 - _DOUBT) * lowest:
                lowest, stalls = held, 0
                yield measures, estimate
            elif measures.slices or (measures.tile_bytes or 0) <= self._estimator.outline.activation_bytes:
                stalls += 1  # larger tiles may not have reached the arrays at the peak yet
            if stalls == 2:
                return

    def _may_fit(self, measures: Measures, estimate: Estimate, room: float) -> bool:
        """What the compiler has needed beyond one plan's estimate is expected of those with other tiles too."""
        if measures in self.peaks:
            return self.peaks[measures] <= self._estimator.fixed_bytes + room
        alike = []
        for known, share in self._excesses.items():
            if dataclasses.replace(known, tile_bytes=measures.tile_bytes) == measures:
                alike.append(share)
        return (1 + self._margin + self._excesses.get(measures, min(alike, default=0))) * estimate.peak_bytes <= room

    def _filled(self, measures: Measures, estimate: Estimate, room: float) -> Priced:
        """The plan with its spare memory spent on what saves most time."""
        room -= self._overspent.get(measures, 0)
        bold = self._spending(measures, estimate, room - self._margin * estimate.peak_bytes)
        if measures.second_pass or measures in self._overspent or self._reserve == self._margin:
            return bold
        # To spend the reserve too risks a second compile, which only a clear gain is worth.
        cautious = self._spending(measures, estimate, room - self._reserve * estimate.peak_bytes)
        return bold if bold.seconds < (1 - 2 * _DOUBT) * cautious.seconds else cautious

    def _spending(self, measures: Measures, estimate: Estimate, room: float) -> Priced:
        if room < estimate.peak_bytes:
            return Priced(measures, estimate.seconds, estimate.peak_bytes)
        choices, options = best_choices(estimate.values, room), []
        sizes = [choice.nbytes for choice in choices]
        for gradients in (KeptGradients(), *estimate.gradients):
            if (spare := room - estimate.peak_bytes - gradients.nbytes) < 0:
                break
            # A second pass reads the kept values again, so they share the room with the gradients throughout.
            values = choices[bisect.bisect_right(sizes, spare) - 1 if measures.second_pass else -1]
            passes = 2 - gradients.share if measures.second_pass else 1
            options.append((estimate.seconds - gradients.seconds - passes * values.seconds, values, gradients))
        seconds, values, gradients = min(options, key=lambda option: option[0])
        filled = dataclasses.replace(measures, kept_values=values.names, kept_gradient_bytes=gradients.nbytes)
        return Priced(filled, seconds, max(estimate.peak_bytes, peak_with(estimate.values, values)) + gradients.nbytes)

    def _confirm(self, priced: Priced, limit: int) -> bool:
        """Whether the plan fits. If not, its estimate is corrected, so that it cannot seem to fit again."""
        peak, base = self._peak(priced), priced.measures.base
        if peak > limit and base != PLAIN:
            found = peak if math.isfinite(peak) else (1 + _DOUBT) * limit  # a compiler may refuse without a figure
            missing = found - self._estimator.fixed_bytes - priced.nbytes
            self._overspent[base], bare = missing, self._priced(base)
            # Kept values may live longer than we think, so only a far greater miss rules out the plan without them.
            if priced.measures == base or found - limit > 2 * (priced.nbytes - bare.nbytes) > 0:
                self._excesses[base] = missing / bare.nbytes
        return peak <= limit

    def _peak(self, priced: Priced) -> float:
        if priced.measures not in self.peaks:
            self.peaks[priced.measures] = self._compiled_peak(priced)
        return self.peaks[priced.measures]

    def _may_stay_plain(self, room: float, factor: float) -> bool:
        if PLAIN in self.peaks:
            return self.peaks[PLAIN] <= self._estimator.fixed_bytes + room
        return self._plain.nbytes <= factor * max(room, _TINY)

    def _least(self, limit: int) -> Priced:
        """Compiles every plan that a limit under the least peak would try, so that no such limit can be met."""
        fixed, tried = self._estimator.fixed_bytes, dict[Measures, Priced]()
        guess = self._estimator.of(thrifty_guess(self._estimator.outline))
        room, margin = (guess or Estimate(int(self._plain.nbytes), 0)).peak_bytes * (1 + _DOUBT), 0.0
        least = math.inf
        while least > limit and (priced := self._smallest(room, margin, tried)):
            tried[priced.measures], least = priced, min(least, self._peak(priced))
            room, margin = least - fixed - 1, self._margin
        # On an Auto mesh XLA may leave whole what the estimates take as split, and then they miss what tiles save.
        if any(self._peak(priced) - fixed > _SURELY_OVER * priced.nbytes for priced in tried.values()):
            for measures in with_small_tiles(self._estimator.outline):
                if least > limit and self._estimator.of(measures) is not None:
                    tried[measures] = self._priced(measures)
                    least = min(least, self._peak(tried[measures]))
        if not tried or (least > limit and self._may_stay_plain(room, 2 * _SURELY_OVER)):
            tried[PLAIN] = self._plain
        return min(tried.values(), key=self._peak)

    def _smallest(self, room: float, margin: float, tried: dict[Measures, Priced]) -> Priced | None:
        """The plan with the lowest estimate that would seem to fit, and has not been tried."""
        found: list[Priced] = []
        for fuses_attention in self._attention_choices():
            for series in all_series(self._estimator.outline, fuses_attention):
                for measures, estimate in self._worthwhile(series, room):
                    if measures not in tried and (1 + margin) * estimate.peak_bytes <= room:
                        found.append(Priced(measures, estimate.seconds, estimate.peak_bytes))
                        room = min(room, (1 + margin) * (1 + _DOUBT) * estimate.peak_bytes)
        lowest = min((priced.nbytes for priced in found), default=0)
        nearly_lowest = [priced for priced in found if priced.nbytes <= (1 + _DOUBT) * lowest]
        return min(nearly_lowest, key=lambda priced: priced.seconds, default=None)

    def _priced(self, measures: Measures) -> Priced:
        estimate = self._estimator.of(measures)
        assert estimate is not None
        return Priced(measures, estimate.seconds, estimate.peak_bytes)
