"""Which values to keep: a knapsack of seconds saved against bytes held.

A value takes no memory once the backward pass has used it, so each has a capacity of its own, which it shares with
those that live longer. That is scheduling with deadlines, and this is its dynamic programme (Lawler and Moore, 1969). A
general solver stops near the optimum, where more memory could give a slower choice, and hosts could differ.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

_RESOLUTION = 4096  # choices whose sizes differ by less than this part of all items count as equally large


class Item(NamedTuple):
    """Something to keep.

    Attributes:
        name: What the plan calls it.
        nbytes: The memory that it holds.
        seconds: The time that keeping it saves.
        beside_bytes: The most that the step holds anyway while this is alive. It is no less for one that lives longer.
        layers: Into how many equal parts it can be divided, of which only some are kept.
    """

    name: str
    nbytes: int
    seconds: float
    beside_bytes: int
    layers: int = 1


class Choice(NamedTuple):
    names: tuple[str, ...] = ()
    nbytes: int = 0
    seconds: float = 0.0


def peak_with(kept: Sequence[Item]) -> int:
    """Returns the most that the step holds while any of the `kept` items is alive."""
    held, peak = 0, 0
    for item in _longest_lived_first(kept):
        held += item.nbytes
        peak = max(peak, held + item.beside_bytes)
    return peak


def _longest_lived_first(items: Sequence[Item]) -> list[Item]:
    return sorted(items, key=lambda item: (-item.beside_bytes, item.name))


def best_choices(items: Sequence[Item], capacity: float) -> list[Choice]:
    """Returns the best choice of each size that fits. Each is larger and saves more than the one before it."""
    items = _longest_lived_first(items)
    unit = 1 + sum(item.nbytes for item in items) // _RESOLUTION
    sizes, savings, members = np.zeros(1, np.int64), np.zeros(1), np.zeros((1, len(items)), bool)
    for at, item in enumerate(items):
        fits = sizes + item.nbytes + item.beside_bytes <= capacity
        sizes = np.concatenate([sizes, sizes[fits] + item.nbytes])
        savings = np.concatenate([savings, savings[fits] + item.seconds])
        members = np.concatenate([members, members[fits] | (np.arange(len(items)) == at)])
        # A choice stays only if it saves more than all that are no larger.
        order = np.lexsort((sizes, -savings, -(-sizes // unit)))
        earlier = np.maximum.accumulate(np.concatenate([[-np.inf], savings[order][:-1]]))
        kept = order[savings[order] > earlier]
        sizes, savings, members = sizes[kept], savings[kept], members[kept]
    names = np.array([item.name for item in items], object)
    return [
        Choice(tuple(sorted(names[own])), int(size), float(saving))
        for own, size, saving in zip(members, sizes, savings, strict=True)
    ]
