"""Finds where an unrolled model's layers end: at the points that little passes.

A boundary costs the memory of what passes it, and a layer costs its own work while it is computed again. For a bound
on one layer's work, the cheapest boundaries are a shortest path. A few such bounds are tried.
"""

import heapq
import itertools
from collections.abc import Collection, Sequence

from optaxext._program import calls
from optaxext._program.graph import Op, Value

_ARRAYS_PER_PRODUCT = 2  # its result, and one more array that is made of it
_WIDEST = 4  # tiles can cap what is so many times wider than what usually passes between layers
_BOUND_GROWTH = 1.25


def find_layer_ends(ops: Sequence[Op], activations: Collection[Value], outputs: Collection[Value]) -> list[int]:
    """Returns the positions in `ops` before which a layer ends. `outputs` are the values that are read after `ops`.

    What follows the last position is the head. It starts before the last product, unless a wide array passes there.
    """
    products = [at for at, op in enumerate(ops) if calls.has_product(op)]
    if len(products) < 2:
        return []
    passing = _passing_bytes(ops, activations, outputs)
    boundaries = []
    for first, second in itertools.pairwise(products):
        boundaries.append(min(range(first + 1, second + 1), key=passing.__getitem__))
    sizes = [passing[at] for at in boundaries]
    widest = _WIDEST * sorted(sizes)[len(sizes) // 4]
    if sizes[-1] > _WIDEST * widest:  # as when a model ends in attention
        boundaries.append(len(ops))
        sizes.append(passing[len(ops)])

    work = []
    for at in products[: len(boundaries)]:
        work.append(_ARRAYS_PER_PRODUCT * min(widest, sum(value.nbytes for value in ops[at].outputs)))
    bound = float(max(1, *work))
    options = [_cheapest_boundaries(sizes, work, bound)]
    while (bound := bound * _BOUND_GROWTH) < 1.5 * sum(work):
        options.append(_cheapest_boundaries(sizes, work, bound))
    _, chosen = min(options)
    return [boundaries[at] for at in chosen]


def independent_parts(ops: Sequence[Op], activations: Collection[Value]) -> list[list[Op]]:
    """Splits `ops` where no activation passes, as between one tower's head and the next one's embedding."""
    made = {value for op in ops for value in op.outputs if value in activations}
    passing = _passing_bytes(ops, made, ())
    parts: list[list[Op]] = [[]]
    for at, op in enumerate(ops):
        parts[-1].append(op)
        if not passing[at + 1] and not made.isdisjoint(op.values):
            parts.append([])
    return parts


def _passing_bytes(ops: Sequence[Op], activations: Collection[Value], outputs: Collection[Value]) -> list[int]:
    """For each position, the size of the activations that are made before it and read from it on."""
    first: dict[Value, int] = {}
    last: dict[Value, int] = {}
    for at, op in enumerate(ops):
        last |= dict.fromkeys(op.inputs, at)
        first |= dict.fromkeys(op.outputs, at + 1)
    last |= {value: len(ops) for value in outputs if value in first}
    changes = [0] * (len(ops) + 2)
    for value, end in last.items():
        if value in activations:
            changes[first.get(value, 0)] += value.nbytes
            changes[end + 1] -= value.nbytes
    return list(itertools.accumulate(changes))


def _cheapest_boundaries(sizes: Sequence[int], work: Sequence[int], bound: float) -> tuple[float, list[int]]:
    """Chooses boundaries with at most `bound` of `work` between two, so that their `sizes` add up to the least.

    Returns that sum plus the largest layer's work, and the boundaries' numbers. The last one is always chosen.
    """
    done = [0, *itertools.accumulate(work)]
    reachable = [(0, 0)]  # the cost up to a boundary, and the number of products before it
    previous: dict[int, int] = {}
    for at, size in enumerate(sizes, 1):
        while done[at] - done[reachable[0][1]] > bound:
            heapq.heappop(reachable)
        cost, previous[at] = reachable[0]
        total = cost + size
        heapq.heappush(reachable, (total, at))
    chosen = [len(sizes)]
    while chosen[-1]:
        chosen.append(previous[chosen[-1]])
    largest = max(done[end] - done[start] for end, start in itertools.pairwise(chosen))
    return total + largest, [at - 1 for at in reversed(chosen[:-1])]
