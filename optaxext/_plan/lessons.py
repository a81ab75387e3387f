"""What one search has learned, as bounds that spare the search for another shape of batch most of its traces.

Temporaries are taken to shrink at most in proportion to the batch, and a plan's time to stay the same share of the
plain step's. A bound that is wrong can only cost speed, since the compiler still confirms the plan.
"""

import dataclasses
from collections.abc import Mapping

from optaxext._plan.measures import Measures

_MOST_GROWTH = 4  # a batch that differs more is planned from the start


@dataclasses.dataclass(frozen=True)
class Lessons:
    """All plans here keep nothing.

    Attributes:
        least_bytes: For a plan, a lower bound on its temporaries.
        least_slowdowns: For a plan and the later ones of its series, a lower bound on the time over the plain step's.
        misses: For a plan, the bytes that the compiler needed beyond the estimate.
        excesses: The same as a share of the estimate, where it was not due to what the plan kept.
    """

    least_bytes: Mapping[Measures, float] = dataclasses.field(default_factory=dict)
    least_slowdowns: Mapping[Measures, float] = dataclasses.field(default_factory=dict)
    misses: Mapping[Measures, float] = dataclasses.field(default_factory=dict)
    excesses: Mapping[Measures, float] = dataclasses.field(default_factory=dict)

    def scaled(self, growth: float) -> "Lessons":
        """Returns the lessons for a batch that is `growth` times as large."""
        if not 1 / _MOST_GROWTH <= growth <= _MOST_GROWTH:
            return Lessons()
        least_bytes = {measures: min(1, growth) * nbytes for measures, nbytes in self.least_bytes.items()}
        misses = {measures: growth * nbytes for measures, nbytes in self.misses.items()}
        return Lessons(least_bytes, self.least_slowdowns, misses, self.excesses)
