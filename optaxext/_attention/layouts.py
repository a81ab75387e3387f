"""What an array's axes mean, whatever transposes and reshapes it has been through."""

import itertools
import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple


class Factor(NamedTuple):
    """A part of one `axis` of the scores: `size` positions that lie `stride` apart.

    Splitting 12 heads into 4 groups of 3 gives the factors (4, 3) and (3, 1). Axes that the scores lack, such as the
    features of the values, have numbers after theirs.
    """

    axis: int
    size: int
    stride: int = 1

    def overlaps(self, other: "Factor") -> bool:
        is_apart = self.stride >= other.size * other.stride or other.stride >= self.size * self.stride
        return self.axis == other.axis and not is_apart


# The factors of one axis, the major one first. None stands for an axis that only repeats its entries.
Axis = tuple[Factor, ...] | None
Layout = tuple[Axis, ...]


class Unsupported(Exception):
    """This attention must run as it is written. The message says why."""


def whole_axis(axis: int, size: int) -> tuple[Factor, ...]:
    return (Factor(axis, size),) if size > 1 else ()


def factors_of(axes: Iterable[Axis]) -> list[Factor]:
    return [factor for axis in axes for factor in axis or ()]


def size_of(factors: Iterable[Factor]) -> int:
    return math.prod(factor.size for factor in factors)


def runs_along(layout: Layout, factors: Sequence[Factor]) -> bool:
    return any(own.overlaps(other) for own, other in itertools.product(factors_of(layout), factors))


def merged(factors: Iterable[Factor]) -> tuple[Factor, ...]:
    """`factors`, with neighbours that were split from one joined again, so that equal axes compare equal."""
    result: list[Factor] = []
    for factor in factors:
        if result and (result[-1].axis, result[-1].stride) == (factor.axis, factor.size * factor.stride):
            factor = factor._replace(size=result.pop().size * factor.size)
        result.append(factor)
    return tuple(result)


def reshaped(layout: Layout, old: Sequence[int], new: Sequence[int]) -> Layout | None:
    """The layout after a reshape, or None if the new axes are not made of whole factors."""
    if keeps_long_axes(old, new):
        long = iter(axis for axis, size in zip(layout, old, strict=True) if size != 1)
        return tuple(() if size == 1 else next(long) for size in new)
    if None in layout:
        return None
    pending, axes = list(reversed(merged(factors_of(layout)))), []
    for size in new:
        axis = []
        while size > 1:
            factor = pending.pop()
            if max(factor.size, size) % min(factor.size, size):
                return None
            if factor.size > size:
                pending.append(factor._replace(size=factor.size // size))
                factor = Factor(factor.axis, size, factor.stride * pending[-1].size)
            axis.append(factor)
            size //= factor.size
        axes.append(tuple(axis))
    return tuple(axes)


def keeps_long_axes(old: Sequence[int], new: Sequence[int]) -> bool:
    """Whether a reshape only adds or removes axes of size 1."""
    return [size for size in old if size != 1] == [size for size in new if size != 1]


class Refinement:
    """Cuts factors wherever any layout does, so that each array's axes are made of the same few factors."""

    def __init__(self, layouts: Iterable[Layout]) -> None:
        self._cuts: dict[int, set[int]] = {}
        for layout in layouts:
            for factor in factors_of(layout):
                self._cuts.setdefault(factor.axis, set()).update({factor.stride, factor.size * factor.stride})

    def __call__(self, factors: Iterable[Factor]) -> tuple[Factor, ...]:
        parts = []
        for factor in factors:
            cuts = [cut for cut in self._cuts[factor.axis] if factor.stride <= cut <= factor.size * factor.stride]
            for major, minor in itertools.pairwise(sorted(cuts, reverse=True)):
                if major % minor:
                    raise Unsupported("Its heads are split in two ways that do not fit each other.")
                parts.append(Factor(factor.axis, major // minor, minor))
        return tuple(parts)


def arranged(array: Any, factors: Sequence[Factor], axes: Sequence[Sequence[Factor]]) -> Any:
    """`array`, whose entries run along `factors`, with these `axes`. One along which it is constant has size 1.

    It takes arrays of JAX and of NumPy.
    """
    order = [factors.index(factor) for factor in factors_of(map(tuple, axes)) if factor in factors]
    array = array.reshape([factor.size for factor in factors]).transpose(order)
    present = [axis if set(axis) & set(factors) else () for axis in axes]
    wanted = factors_of(map(tuple, present))
    if len(wanted) > len(factors):  # it varies along a part of an axis, such as the rows of an image's keys
        array = array.reshape([factor.size if factor in factors else 1 for factor in wanted])
        array = array.__array_namespace__().broadcast_to(array, tuple(factor.size for factor in wanted))
    return array.reshape([size_of(axis) for axis in present])
