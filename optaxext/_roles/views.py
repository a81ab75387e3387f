"""Where a leaf's axes lie in an array that is made from it by casts, transposes, reshapes and slices."""

import itertools
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from optaxext._program.axis_rules import axis_mappings
from optaxext._program.graph import Op

# These keep each axis in its place, though perhaps not its length or its order.
_IN_PLACE = """
    all_gather all_gather_invariant all_to_all concatenate cumlogsumexp cummax cummin cumprod cumsum device_put
    dynamic_slice dynamic_update_slice layout_constraint pad ppermute reduce_scatter rev scatter scatter-add
    sharding_constraint tile
"""
IN_PLACE = frozenset(_IN_PLACE.split())
SLICES = frozenset({"slice", "split", "unstack"})
MOVES = IN_PLACE | SLICES | {"broadcast_in_dim", "optimization_barrier", "reshape", "squeeze", "stack", "transpose"}


class Factor(NamedTuple):
    """A part of an array's axis, which runs along `axes` of the leaf. A broadcast's runs along none.

    One step along it is `stride` steps along the leaf's axis. That is None where the positions are not known.
    """

    axes: tuple[int, ...]
    size: int
    stride: int | None = None


Dim = tuple[Factor, ...]  # the major one first, and their sizes multiply to the axis's


class View(NamedTuple):
    """One leaf, as it lies in an array.

    Attributes:
        dims: The factors of each of the array's axes.
        windows: For each of the leaf's axes, the range of it that slices have left.
        unstacked: The leaf's axes that were scanned.
        looked_up: Those that were looked up by index.
        summed: Those that a product with another weight has summed over, as between LoRA's two matrices.
        is_mixed: Whether it was combined with data, as with a mask or a frozen weight.
        added: The axes that it had when it was added to data. If that sum is no weight, they are those of a table.
    """

    leaf: str
    dims: tuple[Dim, ...]
    windows: tuple[range, ...]
    unstacked: frozenset[int] = frozenset()
    looked_up: frozenset[int] = frozenset()
    summed: frozenset[int] = frozenset()
    is_mixed: bool = False
    added: frozenset[int] = frozenset()

    @classmethod
    def whole(cls, leaf: str, shape: Sequence[int]) -> "View":
        return cls(
            leaf, tuple((Factor((axis,), size, 1),) for axis, size in enumerate(shape)), tuple(map(range, shape))
        )

    def axes(self, dims: Iterable[int] | None = None) -> frozenset[int]:
        """The leaf's axes that lie along `dims` of the array, or along any."""
        own = self.dims if dims is None else (self.dims[dim] for dim in dims)
        return frozenset(axis for dim in own for factor in dim for axis in factor.axes)

    @property
    def rank(self) -> int:
        """How many of the leaf's axes are left that are longer than 1, and were not looked up."""
        long = {axis for dim in self.dims for factor in dim if factor.size > 1 for axis in factor.axes}
        return len(long - self.looked_up) + (1 if self.summed else 0)

    @property
    def is_broadcast(self) -> bool:
        return not self.summed and any(not factor.axes for dim in self.dims for factor in dim)


def moved(view: View, op: Op, place: int, output: int = 0) -> View:
    """Carries the `view` of the operand at `place` over to one result of `op`."""
    old, new = op.inputs[place].shape, op.outputs[output].shape
    if op.name == "reshape":
        order = op.params["dimensions"] or range(len(old))
        return view._replace(dims=_reshaped([factor for dim in order for factor in view.dims[dim]], new))
    if op.name in SLICES:
        return _cut(view, op, output)
    if op.name == "optimization_barrier":
        return view
    if op.name == "tile" and op.equation is not None:  # a broadcast, within each axis
        pairs = zip(view.dims, old, new, strict=True)
        return view._replace(dims=tuple((*blurred((), size // was), *dim) for dim, was, size in pairs))
    if op.name in IN_PLACE and len(old) == len(new):
        pairs = zip(view.dims, old, new, strict=True)
        return view._replace(dims=tuple(dim if was == size else blurred(dim, size) for dim, was, size in pairs))
    if op.name.startswith("all_gather"):  # along a new axis
        at = op.params["all_gather_dimension"]
        return view._replace(dims=(*view.dims[:at], blurred((), new[at]), *view.dims[at:]))
    return carried(view, op, place, output)


def carried(view: View, op: Op, place: int, output: int = 0) -> View:
    """Like `moved`, but goes by the axis rule of `op` alone, and so drops the axes that it reduces."""
    result = len(op.inputs) + output
    sources = {own[result]: own[place] for own in axis_mappings(op) if place in own and result in own}
    sizes = enumerate(op.outputs[output].shape)
    return view._replace(dims=tuple(view.dims[sources[at]] if at in sources else blurred((), n) for at, n in sizes))


def gathered(view: View, op: Op, reordered: int | None) -> View:
    """Carries `view` over to a gather's result. Fixed indices along `reordered` may be layers in another order."""
    shape, sizes, numbers = op.inputs[0].shape, op.params["slice_sizes"], op.params["dimension_numbers"]
    dims = list(carried(view, op, 0).dims)
    dropped = (*numbers.collapsed_slice_dims, *numbers.operand_batching_dims)
    kept = [at for at in range(len(shape)) if at not in dropped]
    for old, new in zip(kept, numbers.offset_dims, strict=True):
        dims[new] = view.dims[old] if sizes[old] == shape[old] else blurred(view.dims[old], sizes[old])
    if reordered is not None and len(op.inputs[1].shape) == 2 and not numbers.operand_batching_dims:
        (new,) = set(range(len(dims))) - set(numbers.offset_dims)
        dims[new] = blurred(view.dims[reordered], op.outputs[0].shape[new])
    return view._replace(dims=tuple(dims))


def blurred(dim: Dim, size: int) -> Dim:
    """An axis that has `size` entries from along `dim`. One entry alone is an index, which leaves no axis."""
    return (Factor(tuple(axis for factor in dim for axis in factor.axes), size),) if size > 1 else ()


def _reshaped(factors: Sequence[Factor], shape: Sequence[int]) -> tuple[Dim, ...]:
    """Deals `factors` out to the axes of `shape`. It splits one that spans two axes, and merges two that do not fit."""
    pending, dims = [factor for factor in reversed(factors) if factor.size > 1], []
    for size in shape:
        dim = []
        while size > 1:
            factor = pending.pop()
            if size % factor.size and factor.size % size:
                minor = pending.pop()
                pending += blurred((factor, minor), factor.size * minor.size)
                continue
            if factor.size > size:
                pending.append(factor._replace(size=factor.size // size))
                factor = Factor(factor.axes, size, factor.stride and factor.stride * pending[-1].size)
            dim.append(factor)
            size //= factor.size
        dims.append(tuple(dim))
    return tuple(dims)


def _cut(view: View, op: Op, output: int) -> View:
    """Carries `view` over to one result of a slice, a split or an unstack."""
    if op.name == "slice":
        steps = op.params["strides"] or itertools.repeat(1)
        for at, kept in enumerate(map(range, op.params["start_indices"], op.params["limit_indices"], steps)):
            view = view if len(kept) == op.inputs[0].shape[at] else _narrowed(view, at, kept)
        return view
    at = int(op.params["axis"])
    if op.name == "split":
        start = sum(map(int, op.params["sizes"][:output]))
        return _narrowed(view, at, range(start, start + op.outputs[output].shape[at]))
    axes, view = view.axes([at]), _narrowed(view, at, range(output, output + 1))
    dims = view.dims[:at] + view.dims[at + 1 :]
    return view._replace(dims=dims, unstacked=view.unstacked | axes, looked_up=view.looked_up - axes)


def _narrowed(view: View, at: int, kept: range) -> View:
    """Returns `view` with only the `kept` entries along the array's axis `at`."""
    major, *minors = [factor for factor in view.dims[at] if factor.size > 1] or [Factor((), 1)]
    unit, windows, dim = math.prod(factor.size for factor in minors), list(view.windows), None
    if major.stride and kept.step == 1 and not kept.start % unit and not kept.stop % unit:
        (axis,), first, last = major.axes, kept.start // unit, kept.stop // unit
        dim = (major._replace(size=last - first), *minors) if last - first > 1 else tuple(minors)
        if len(windows[axis]) == major.size * major.stride:  # else the entries are not next to each other in the leaf
            windows[axis] = windows[axis][first * major.stride : last * major.stride]
    dim = blurred(view.dims[at], len(kept)) if dim is None else dim
    return view._replace(dims=(*view.dims[:at], dim, *view.dims[at + 1 :]), windows=tuple(windows))
