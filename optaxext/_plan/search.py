"""Finds the fastest plan that fits. Prices rank candidates, a knapsack spends what is left, the compiler confirms.

Compiling is slow, so a plan is tried only if its estimate fits. Where the compiler finds more, that corrects the
estimate, and the search starts again. It is weak where an estimate is too high, since it never learns of that.

A budget is what the limit leaves for temporaries.
"""

import dataclasses
import math
from collections.abc import Callable, Iterator, Sequence

from optaxext._plan.candidates import all_series, thrifty_guess, with_small_tiles
from optaxext._plan.estimate import Estimate, Estimator, Priced
from optaxext._plan.lessons import Lessons
from optaxext._plan.measures import Measures
from optaxext._plan.spending import least_seconds, spend

PLAIN = Measures()

# What the estimates cannot resolve: a share of a time or of a peak, and the whole time of a very short step.
_DOUBT, _SHORT_STEP = 0.03, 0.05
# A step that fits as it is should stay so. It is compiled unless its estimate is so many times too large, or tiny.
_SURELY_OVER, _TINY = 1.5, 2**20


class Search:
    """One search, which remembers the compiler's figures in `peaks`.

    Args:
        estimator: The step's estimates.
        compiled_peak: Gives the compiler's figure for a plan.
        margin: A plan is tried if it still fits with this share added to its estimate.
        reserve: The same share for what is left unspent, so that a second compile is seldom needed.
        lessons: Those of the search for another shape of batch, scaled to this one.
    """

    def __init__(
        self,
        estimator: Estimator,
        compiled_peak: Callable[[Priced], float],
        margin: float,
        reserve: float,
        lessons: Lessons | None = None,
    ) -> None:
        self._estimator, self._compiled_peak = estimator, compiled_peak
        self._margin, self._reserve = margin, reserve
        self._plain = self._priced(PLAIN)
        self._is_short = self._plain.seconds < _SHORT_STEP
        self._learn_from(lessons or Lessons())
        self.peaks: dict[Measures, float] = {}

    @property
    def lessons(self) -> Lessons:
        return Lessons(self._least_bytes, self._least_slowdowns, self._misses, self._excesses)

    def plan(self, limit: int) -> Priced:
        """Returns the fastest plan that fits, or else the one with the least peak."""
        chosen = self._fastest_confirmed(limit)
        if chosen is None and self._earlier != Lessons():  # no refusal may rest on another batch's estimates
            self._learn_from(Lessons())
            chosen = self._fastest_confirmed(limit)
        chosen = chosen or self._least(limit)
        if self._is_short:  # it would stay as it is, given the memory, so no other plan counts as faster
            return chosen._replace(seconds=max(chosen.seconds, self._plain.seconds))
        return chosen

    def _learn_from(self, earlier: Lessons) -> None:
        self._earlier = earlier
        self._least_bytes, self._least_slowdowns = dict(earlier.least_bytes), dict(earlier.least_slowdowns)
        self._misses, self._excesses = dict(earlier.misses), dict(earlier.excesses)

    def _fastest_confirmed(self, limit: int) -> Priced | None:
        budget = limit - self._estimator.fixed_bytes
        for fuses_attention in self._attention_choices() if budget > 0 else ():
            while (best := self._fastest(budget, fuses_attention)) is not None:
                if self._peak(best) <= limit:
                    return best
                self._correct_estimate(best, limit)
        return None

    def _attention_choices(self) -> Iterator[bool]:
        """Attention as it is written is a last resort."""
        yield True
        if self._estimator.outline.has_attention:
            yield False

    def _fastest(self, budget: int, fuses_attention: bool) -> Priced | None:
        best = None
        if fuses_attention and self._may_stay_plain(budget, _SURELY_OVER):
            best = self._plain
            if self._is_short:
                return best
        for series in all_series(self._estimator.outline, fuses_attention):
            if best is not None and series[0] not in self._least_slowdowns:
                self._least_slowdowns[series[0]] = self._estimator.least_seconds(series[0]) / self._plain.seconds
            best = self._fastest_of(series, budget, best)
        return best

    def _may_beat(self, measures: Measures, best: Priced | None) -> bool:
        """Whether this plan or a later one of its series could be clearly faster than `best`, for all that is known."""
        least_seconds = self._least_slowdowns.get(measures, 0) * self._plain.seconds
        return best is None or least_seconds < (1 - _DOUBT) * best.seconds

    def _fastest_of(self, series: Sequence[Measures], budget: int, best: Priced | None) -> Priced | None:
        """Returns `best` or a faster plan of the series.

        It ends after a plan or two that are no faster, since smaller tiles and slices then only cost more.
        """

        def is_promising(measures: Measures) -> bool:
            return self._may_beat(measures, best)

        fastest, slower_plans = math.inf, 0
        for measures, estimate in self._worthwhile(series, budget, is_promising):
            if not self._may_fit(measures, estimate, budget):
                continue
            priced = self._filled(measures, estimate, budget)
            if best is None or priced.seconds < best.seconds:
                best = priced
            slower_plans = 0 if priced.seconds < fastest else slower_plans + 1
            fastest = min(fastest, priced.seconds)
            if slower_plans >= (1 if self._cuts_layers(measures) else 2):
                break
        return best

    def _cuts_layers(self, measures: Measures) -> bool:
        return measures.tile_bytes is not None and measures.tile_bytes <= self._estimator.outline.activation_bytes

    def _worthwhile(
        self, series: Sequence[Measures], budget: float, is_promising: Callable[[Measures], bool] = lambda _: True
    ) -> Iterator[tuple[Measures, Estimate]]:
        """Yields the plans of a series that may fit and that hold less than those before, until two in a row do not."""
        lowest, stalls = math.inf, 0
        for at, measures in enumerate(series):
            if stalls == 2 or not is_promising(measures):
                return
            if measures == PLAIN or self._is_surely_over(measures, budget):
                continue
            if (estimate := self._estimator.of(measures)) is None:
                self._least_bytes |= dict.fromkeys(series[at:], math.inf)
                return
            self._note_bounds(series[at:], estimate)
            # A plan is worth a look if it lowers the peak, or leaves more for the values that could be kept.
            beside_values = max((item.beside_bytes for item in estimate.values), default=estimate.peak_bytes)
            held = estimate.peak_bytes + beside_values
            if held < (1 - _DOUBT) * lowest:
                lowest, stalls = held, 0
                yield measures, estimate
            elif measures.slices or measures.tile_bytes is None or self._cuts_layers(measures):
                stalls += 1  # larger tiles may not have reached the arrays at the peak yet

    def _note_bounds(self, rest: Sequence[Measures], estimate: Estimate) -> None:
        """Takes in the estimate of the first of `rest`. The later plans of its series do no less work."""
        first = rest[0]
        self._least_bytes[first] = estimate.peak_bytes
        slowdown = least_seconds(first, estimate) / self._plain.seconds
        self._least_slowdowns |= dict.fromkeys(rest, slowdown)

    def _is_surely_over(self, measures: Measures, budget: float) -> bool:
        if self._earlier.least_bytes.get(measures, 0) > budget:
            return True
        least = self._estimator.least_bytes(measures)
        if budget < least < math.inf:  # a plan that makes no sense for this batch may for another
            self._least_bytes[measures] = least
        return least > budget

    def _may_fit(self, measures: Measures, estimate: Estimate, budget: float) -> bool:
        """What the compiler has needed beyond one plan's estimate is expected of those with other tiles too."""
        if measures in self.peaks:
            return self.peaks[measures] <= self._estimator.fixed_bytes + budget
        alike = []
        for known, share in self._excesses.items():
            if dataclasses.replace(known, tile_bytes=measures.tile_bytes) == measures:
                alike.append(share)
        excess = self._excesses.get(measures, min(alike, default=0))
        return (1 + self._margin + excess) * estimate.peak_bytes <= budget

    def _filled(self, measures: Measures, estimate: Estimate, budget: float) -> Priced:
        """Returns the plan with its spare memory spent on what saves most time."""
        budget -= self._misses.get(measures, 0)
        bold = spend(measures, estimate, budget - self._margin * estimate.peak_bytes)
        if measures.second_pass or measures in self._misses or self._reserve == self._margin:
            return bold
        # To spend the reserve too risks a second compile, which only a clear gain is worth.
        cautious = spend(measures, estimate, budget - self._reserve * estimate.peak_bytes)
        return bold if bold.seconds < (1 - 2 * _DOUBT) * cautious.seconds else cautious

    def _correct_estimate(self, priced: Priced, limit: int) -> None:
        """Takes in a plan that has not fitted, so that it cannot seem to fit again."""
        peak, base = self._peak(priced), priced.measures.base
        if base == PLAIN:
            return
        if math.isinf(peak):  # a compiler may refuse without a figure
            peak = (1 + _DOUBT) * limit
        miss = peak - self._estimator.fixed_bytes - priced.nbytes
        self._misses[base] = miss
        # Kept values may live longer than we think, so only a far greater miss rules out the plan without them.
        base_bytes = self._priced(base).nbytes
        kept_bytes = priced.nbytes - base_bytes
        if priced.measures == base or 0 < 2 * kept_bytes < peak - limit:
            self._excesses[base] = miss / base_bytes

    def _peak(self, priced: Priced) -> float:
        if priced.measures not in self.peaks:
            self.peaks[priced.measures] = self._compiled_peak(priced)
        return self.peaks[priced.measures]

    def _may_stay_plain(self, budget: float, factor: float) -> bool:
        if PLAIN in self.peaks:
            return self.peaks[PLAIN] <= self._estimator.fixed_bytes + budget
        return self._plain.nbytes <= factor * max(budget, _TINY)

    def _least(self, limit: int) -> Priced:
        """Compiles every plan that a limit under the least peak would try, so that no such limit can be met."""
        fixed, least = self._estimator.fixed_bytes, math.inf
        tried: dict[Measures, Priced] = {}
        guess = self._estimator.of(thrifty_guess(self._estimator.outline))
        budget, margin = (1 + _DOUBT) * (guess.peak_bytes if guess else self._plain.nbytes), 0.0
        while least > limit and (priced := self._smallest(budget, margin, tried)):
            tried[priced.measures] = priced
            least = min(least, self._peak(priced))
            budget, margin = least - fixed - 1, self._margin
        # On an Auto mesh XLA may leave whole what the estimates take as split, and then they miss what tiles save.
        if any(self._peak(priced) - fixed > _SURELY_OVER * priced.nbytes for priced in tried.values()):
            for measures in with_small_tiles(self._estimator.outline):
                if least > limit and self._estimator.of(measures) is not None:
                    tried[measures] = self._priced(measures)
                    least = min(least, self._peak(tried[measures]))
        if not tried or (least > limit and self._may_stay_plain(budget, 2 * _SURELY_OVER)):
            tried[PLAIN] = self._plain
        return min(tried.values(), key=self._peak)

    def _smallest(self, budget: float, margin: float, tried: dict[Measures, Priced]) -> Priced | None:
        """Returns the plan with the lowest estimate that would seem to fit, and has not been tried."""
        found: list[Priced] = []
        for fuses_attention in self._attention_choices():
            for series in all_series(self._estimator.outline, fuses_attention):
                for measures, estimate in self._worthwhile(series, budget):
                    if measures not in tried and (1 + margin) * estimate.peak_bytes <= budget:
                        found.append(Priced(measures, estimate.seconds, estimate.peak_bytes))
                        budget = min(budget, (1 + margin) * (1 + _DOUBT) * estimate.peak_bytes)
        lowest = min((priced.nbytes for priced in found), default=0)
        nearly_lowest = [priced for priced in found if priced.nbytes <= (1 + _DOUBT) * lowest]
        return min(nearly_lowest, key=lambda priced: priced.seconds, default=None)

    def _priced(self, measures: Measures) -> Priced:
        estimate = self._estimator.of(measures)
        assert estimate is not None
        return Priced(measures, estimate.seconds, estimate.peak_bytes)
