"""What the search knows of a plan before it is compiled, and who tells it."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple, Protocol

from optaxext._plan.candidates import Outline
from optaxext._plan.knapsack import Item
from optaxext._plan.measures import Measures


class KeptGradients(NamedTuple):
    """A place at which a second pass could end: what that holds, what it saves, and the share of layers after it."""

    nbytes: int = 0
    seconds: float = 0.0
    share: float = 0.0


@dataclasses.dataclass(frozen=True)
class Estimate:
    """A plan's temporaries and time while it keeps nothing, and what it could keep.

    `allocation_seconds` is the part of the time that goes to setting up the temporaries, so a lower peak saves it.
    """

    peak_bytes: int
    seconds: float
    values: Sequence[Item] = ()
    gradients: Sequence[KeptGradients] = ()
    allocation_seconds: float = 0.0


class Estimator(Protocol):
    fixed_bytes: int  # the arguments, the results and closed-over arrays, which no measure changes

    @property
    def outline(self) -> Outline: ...

    def of(self, measures: Measures) -> Estimate | None:
        """Returns None if the step cannot take these measures."""

    def least_bytes(self, measures: Measures) -> float:
        """Returns a lower bound on the temporaries, which is quicker to find than the estimate."""

    def least_seconds(self, measures: Measures) -> float:
        """Returns a lower bound on the time, whatever the tiles are and whatever is kept."""


class Priced(NamedTuple):
    """A plan with the estimates of its time and of its temporaries."""

    measures: Measures
    seconds: float
    nbytes: float
