"""Spends a plan's spare memory on what saves most time: values that remat keeps, and gradients of a first pass.

The knapsack chooses whole values for each place at which a second pass could end. One more value may then be kept for
only some layers of its scan, so that what is left over is used too.
"""

import bisect
import dataclasses
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from optaxext._plan.estimate import Estimate, KeptGradients, Priced
from optaxext._plan.knapsack import Choice, Item, best_choices, peak_with
from optaxext._plan.measures import Measures

# To split a scan compiles its layer twice. As a share of the step's time, this is what that must gain.
_SPLIT_SURCHARGE = 0.005


class _Values(NamedTuple):
    """Whole values, perhaps with one more for some layers, and the time that they save in one pass."""

    whole: Choice
    seconds: float
    part: Item | None = None  # with the bytes, the seconds and the number of the layers that are kept


def spend(measures: Measures, estimate: Estimate, budget: float) -> Priced:
    """Returns the fastest plan that adds kept values and gradients to `measures`, within `budget` of temporaries."""
    if budget < estimate.peak_bytes:
        return Priced(measures, estimate.seconds, estimate.peak_bytes)
    choices, options = best_choices(estimate.values, budget), []
    sizes = [choice.nbytes for choice in choices]
    for gradients in (KeptGradients(), *estimate.gradients):
        if (spare := budget - estimate.peak_bytes - gradients.nbytes) < 0:
            break
        # A second pass reads the kept values again, so they share the budget with the gradients throughout.
        fitting = choices[: bisect.bisect_right(sizes, spare)] if measures.second_pass else choices
        passes = 2 - gradients.share if measures.second_pass else 1
        for values in _best_values(estimate.values, fitting, budget - gradients.nbytes):
            surcharge = 0 if values.part is None else _SPLIT_SURCHARGE * estimate.seconds
            seconds = estimate.seconds + surcharge - gradients.seconds - passes * values.seconds
            options.append((seconds, values, gradients))

    seconds, values, gradients = min(options, key=lambda option: option[0])
    filled = dataclasses.replace(measures, kept_values=values.whole.names, kept_gradient_bytes=gradients.nbytes)
    names = set(values.whole.names)
    kept = [item for item in estimate.values if item.name in names]
    if values.part is not None:
        filled = dataclasses.replace(filled, partly_kept=((values.part.name, values.part.layers),))
        kept.append(values.part)
    return Priced(filled, seconds, max(estimate.peak_bytes, peak_with(kept)) + gradients.nbytes)


def least_seconds(measures: Measures, estimate: Estimate) -> float:
    """Returns a lower bound on the time that `spend` could reach with any budget, were memory free to use."""
    passes = 2 if measures.second_pass else 1
    by_values = passes * sum(item.seconds for item in estimate.values)
    by_gradients = max((kept.seconds for kept in estimate.gradients), default=0)
    return estimate.seconds - estimate.allocation_seconds - by_values - by_gradients


def _best_values(items: Sequence[Item], choices: Sequence[Choice], budget: float) -> Iterator[_Values]:
    """Yields the best of `choices`, and the best of them with a part of one more value if any fits."""
    yield _Values(choices[-1], choices[-1].seconds)
    divisible, best = [item for item in items if item.layers > 1], None
    for choice in choices if divisible else ():
        names = set(choice.names)
        beside = max((item.beside_bytes for item in items if item.name in names), default=0)
        for item in divisible:
            spare = budget - choice.nbytes - max(beside, item.beside_bytes)
            if item.name in names or (part := _part_within(item, spare)) is None:
                continue
            if best is None or choice.seconds + part.seconds > best.seconds:
                best = _Values(choice, choice.seconds + part.seconds, part)
    if best is not None:
        yield best


def _part_within(item: Item, spare_bytes: float) -> Item | None:
    """Returns `item` for as many layers as fit, but not for all of them."""
    layers = int(min(item.layers - 1, spare_bytes * item.layers // item.nbytes))
    if layers < 1:
        return None
    nbytes, seconds = item.nbytes * layers // item.layers, item.seconds * layers / item.layers
    return item._replace(nbytes=nbytes, seconds=seconds, layers=layers)
