"""Matrix products, convolutions and grouped products, all as what they do to the axes of one operand."""

from typing import NamedTuple

from optaxext._program.graph import Op
from optaxext._roles.views import View, blurred, carried

PRODUCTS = frozenset({"conv_general_dilated", "dot_general", "ragged_dot_general"})


class Operand(NamedTuple):
    """The axes of one operand of a product.

    Attributes:
        summed: Those that the product sums over.
        free: Those that the result has from this operand alone.
        batched: Those that count separate products.
    """

    summed: tuple[int, ...]
    free: tuple[int, ...]
    batched: tuple[int, ...] = ()


def operand_of(op: Op, side: int) -> Operand:
    if op.name == "conv_general_dilated":
        first, *others = op.params["dimension_numbers"][side]
        return Operand(tuple(others), (first,))
    if op.name == "dot_general":
        summed, batched = (tuple(axes[side]) for axes in op.params["dimension_numbers"])
    else:
        numbers = op.params["ragged_dot_dimension_numbers"]
        summed, batched = (tuple(axes[side]) for axes in numbers.dot_dimension_numbers)
        if side == 1:
            batched += tuple(numbers.rhs_group_dimensions)
    free = tuple(axis for axis in range(len(op.inputs[side].shape)) if axis not in summed + batched)
    return Operand(summed, free, batched)


def in_result(view: View, op: Op, side: int) -> View:
    """Carries the `view` of one operand over to the product's result."""
    if op.name == "dot_general":
        return carried(view, op, side)
    dims, free = [blurred((), size) for size in op.outputs[0].shape], operand_of(op, side).free
    places = [op.params["dimension_numbers"][2][1]] if op.name == "conv_general_dilated" else range(len(dims))
    if side == 1:  # the kernel
        for old, new in zip(reversed(free), reversed(places), strict=False):
            dims[new] = view.dims[old]
    return view._replace(dims=tuple(dims))
