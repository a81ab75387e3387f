"""Follows each leaf through the program, to the operations that use it.

A leaf stays a weight while it is cast, rearranged, masked or merged with other weights, and a `View` tracks where its
axes lie meanwhile. It is used where it meets an activation: in a product, a lookup, a scaling or a sum. Kernels that
have no axis rule hide what they do, and their operands are `Kind.OPAQUE`.
"""

import collections
import dataclasses
import enum
import math
from collections.abc import Mapping, Sequence

from optaxext._program.axis_rules import COPIES, ELEMENTWISE
from optaxext._program.graph import Op, Value
from optaxext._roles.flat import Flat, is_carry
from optaxext._roles.products import PRODUCTS, in_result, operand_of
from optaxext._roles.views import MOVES, SLICES, View, carried, gathered, moved

_ADDING = frozenset({"add", "add_any", "concatenate", "dynamic_update_slice", "select_n", "sub"})
_REDUCING = frozenset({"argmax", "argmin", "reduce_max", "reduce_min", "reduce_prod", "reduce_sum"})
_REPEATING = COPIES | {"broadcast_in_dim", "gather"}
# A sum of so many products may be a kernel and three adapters. A longer one is taken for a residual stream.
_SUMMED_PRODUCTS = 4

Views = dict[Value, tuple[View, ...]]


class Kind(enum.IntEnum):
    """Of a leaf's uses, those of the highest kind say what it is."""

    REDUCED = enum.auto()  # as by a regulariser
    SCALING = enum.auto()  # or added as a bias
    FACTOR = enum.auto()  # in a product of weights, whose result meets no other product
    TABLE = enum.auto()  # added as a table of positions
    OPAQUE = enum.auto()
    VECTOR_PRODUCT = enum.auto()  # of which an operand is one vector, as in a power iteration
    PRODUCT = enum.auto()
    LOOKUP = enum.auto()


class _Likeness(enum.IntEnum):
    """How much an operand of a product is like its weight, and not like its input."""

    NO_LEAF = enum.auto()
    INPUT = enum.auto()  # it holds a leaf that was looked up, broadcast or mixed with data
    WEIGHT = enum.auto()


@dataclasses.dataclass(frozen=True)
class Use:
    """One use of a leaf by `op`. `rows`, `cols` and `stack` are axes of the leaf, and one of length 1 may be in none.

    `scans_rows` is true if a loop takes some of the rows at a time, which may be layers that were stored as one matrix.
    """

    kind: Kind
    op: Op
    rows: frozenset[int]
    cols: frozenset[int]
    stack: frozenset[int]
    scans_rows: bool


@dataclasses.dataclass(frozen=True)
class Piece:
    """A slice of `source`, which holds a leaf or its product, with the leaf's index ranges before and after it."""

    source: Value
    value: Value
    before: Sequence[range]
    after: Sequence[range]


class Uses:
    """The uses of all leaves, found in one pass over the program.

    Attributes:
        of: The uses of each leaf.
        pieces: The slices of each leaf, and of its products.
        layers: The ops that apply a weight matrix, even a frozen one.
        batched: The axes of weights that count separate products.
    """

    def __init__(self, flat: Flat, params: Mapping[str, Value]) -> None:
        self.of: dict[str, list[Use]] = collections.defaultdict(list)
        self.pieces: dict[str, list[Piece]] = collections.defaultdict(list)
        self.layers: set[Op] = set()
        self.batched: list[tuple[Value, int]] = []
        self._flat, self._params = flat, params
        self._from_data = flat.descendants(set(flat.graph.inputs) - set(params.values()))  # frozen weights too
        self._activations: set[Value] = set()  # what comes after a product or a lookup
        self._weights: Views = {value: (View.whole(leaf, value.shape),) for leaf, value in params.items() if value.size}
        self._columns: Views = {}  # of the products that an activation comes from
        for op in flat.graph.ops:
            self._visit(op)
        for value in flat.graph.results:
            self._use_all(value, Op("result", (value,), ()), Kind.REDUCED)

    def _visit(self, op: Op) -> None:
        if not self._activations.isdisjoint(op.inputs):
            self._activations.update(op.outputs)
        if op.name in PRODUCTS:
            self._product(op)
            return
        if any(value in self._columns for value in op.inputs) and not is_carry(op):
            self._follow_columns(op)
        for place, value in enumerate(op.inputs):
            for view in self._weights.get(value, ()):
                self._follow_weight(view, op, place)

    def _follow_weight(self, view: View, op: Op, place: int) -> None:
        is_indexed = op.name == "gather" or (op.name == "dynamic_slice" and op.outputs[0] in self._from_data)
        if is_indexed and place == 0:
            self._index(view, op)
        elif op.name in ELEMENTWISE or op.name in ("concatenate", "dynamic_update_slice"):
            self._combine(view, op, place)
        elif op.name in MOVES and (place == 0 or op.name in ("optimization_barrier", "stack")):
            self._move(self._weights, view, op, place)
        elif op.name not in _REDUCING:
            self._use(view, op, Kind.OPAQUE)
            if view.rank > 1 and not view.looked_up:
                self.layers.add(op)
        elif (rest := carried(view, op, place)).rank > 1:
            _add(self._weights, op.outputs[0], rest)
        else:
            self._use(view, op, Kind.REDUCED)

    def _move(self, views: Views, view: View, op: Op, place: int) -> None:
        for at in [place] if op.name == "optimization_barrier" else range(len(op.outputs)):
            if op.outputs[at].size:
                _add(views, op.outputs[at], new := moved(view, op, place, at))
                if op.name in SLICES:
                    self.pieces[view.leaf].append(Piece(op.inputs[0], op.outputs[at], view.windows, new.windows))

    def _combine(self, view: View, op: Op, place: int) -> None:
        """A weight stays one when it is masked, rescaled or joined to others, but not when it meets an activation."""
        own, result = op.inputs[place], op.outputs[0]
        arrays = [value for value in op.inputs if value.size > 1 and value is not own]
        # Mixed with data, as with a mask or a frozen base, it may stay a weight. Applied to activations, it is used.
        is_mixed = is_carry(op) or any(value in self._from_data and value not in self._weights for value in arrays)
        is_applied = any(
            value in self._activations and value not in self._weights for value in arrays if value.size >= own.size
        )
        if op.name in ELEMENTWISE:
            is_applied |= own.shape != result.shape or (bool(arrays) and view.is_broadcast)
        else:
            is_applied |= is_mixed or len(own.shape) != len(result.shape)
        if is_applied or (is_mixed and view.rank < 2):
            self._use(view, op, Kind.TABLE if op.name in _ADDING and not self._is_bias(view, op) else Kind.SCALING)
        elif result.size:
            view = view if op.name in ELEMENTWISE else moved(view, op, place)
            added = view.added or (view.axes() if op.name in _ADDING else frozenset())
            _add(self._weights, result, view._replace(is_mixed=True, added=added) if is_mixed else view)

    def _is_bias(self, view: View, op: Op) -> bool:
        """Whether it is added along the columns of a product alone."""
        spanned = [at for at in range(len(view.dims)) if _spans_leaf(view, [at])]
        kernels: list[View] = []
        for value in op.inputs:
            kernels += self._columns.get(value, ())
            kernels += [merged for merged in self._weights.get(value, ()) if merged.summed]
        same_rank = [kernel for kernel in kernels if len(kernel.dims) == len(view.dims)]
        return any(all(kernel.axes([at]) for at in spanned) for kernel in same_rank)

    def _index(self, view: View, op: Op) -> None:
        """Follows a weight through a gather or a dynamic slice. That is a lookup if data chooses, or if rows repeat."""
        shape, sizes = op.inputs[0].shape, op.params["slice_sizes"]
        indexed = [at for at, size in enumerate(sizes) if size == 1 < shape[at]]
        is_data = not self._from_data.isdisjoint(op.inputs[1:])
        if op.name == "gather":
            indexed = [at for at in indexed if at not in op.params["dimension_numbers"].operand_batching_dims]
            new = gathered(view, op, reordered=indexed[0] if len(indexed) == 1 and not is_data else None)
        else:
            new = moved(view, op, 0)
        is_lookup = is_data or op.outputs[0].size > math.prod(sizes)
        self._look_up(new, op, view.axes(indexed) if is_lookup else frozenset(), is_data)

    def _look_up(self, view: View, op: Op, axes: frozenset[int], is_data: bool) -> None:
        """What is found may yet be used as a matrix, if it is an expert."""
        view = view._replace(looked_up=view.looked_up | axes)
        if axes and is_data and view.rank < 2:
            self._use(view, op, Kind.LOOKUP)
            self._activations.add(op.outputs[0])
        elif op.outputs[0].size:
            _add(self._weights, op.outputs[0], view)

    def _product(self, op: Op) -> None:
        left, right = self._likeness(op, 0), self._likeness(op, 1)
        if left is right is _Likeness.WEIGHT and op.name == "dot_general":
            self._merge_weights(op)
            return
        side = 0 if left > right else 1
        weight, other, operand = op.inputs[side], op.inputs[1 - side], operand_of(op, side)
        # A leaf on the input's side of a real product stands where embedded tokens would, as a learned prompt does.
        kind = Kind.TABLE if operand.summed else Kind.SCALING
        self._use_all(other, op, kind)
        if kind is Kind.SCALING or max(left, right) is _Likeness.NO_LEAF:
            self._use_all(weight, op, kind)
            if operand.summed and (self._is_frozen(op, 0) or self._is_frozen(op, 1)):
                self.layers.add(op)
        elif self._is_one_hot(other) or self._is_resampled(op, side):
            for view in self._weights[weight]:  # both pick a table's rows, and so count as a lookup by data
                self._look_up(in_result(view, op, side), op, view.axes(operand.summed), is_data=True)
            return
        elif self._are_learned_queries(op, side):
            self._project_queries(op, side)
        else:
            for view in self._weights[weight]:
                self._multiply(view, op, side)
        self._activations.add(op.outputs[0])

    def _merge_weights(self, op: Op) -> None:
        """A product of two weights, such as LoRA's pair, is a weight again."""
        for side in (0, 1):
            for view in self._weights[op.inputs[side]]:
                summed = view.summed | view.axes(operand_of(op, side).summed)
                _add(self._weights, op.outputs[0], in_result(view, op, side)._replace(summed=summed))

    def _likeness(self, op: Op, side: int) -> _Likeness:
        views = self._weights.get(op.inputs[side], ())
        if not views or (op.name != "dot_general" and side == 0):
            return _Likeness.NO_LEAF
        is_input = any(view.looked_up or view.is_mixed or view.is_broadcast for view in views)
        return _Likeness.INPUT if is_input or not operand_of(op, side).free else _Likeness.WEIGHT

    def _is_resampled(self, op: Op, side: int) -> bool:
        """Whether a fixed matrix interpolates a table of shape (1, *positions, width), as for another image size."""
        other, summed = op.inputs[1 - side], operand_of(op, side).summed
        if op.name != "dot_general" or other in self._from_data or other in self._activations or other in self._weights:
            return False
        for view in self._weights[op.inputs[side]]:
            shape = self._params[view.leaf].shape
            if len(shape) < 3 or shape[0] != 1 or view.unstacked or len(shape) - 1 in view.axes(summed):
                return False
        return True

    def _are_learned_queries(self, op: Op, side: int) -> bool:
        """Whether an operand is a table of queries times their projection, as in a Perceiver.

        `einsum("qd,dhk->qhk", table, kernel)` looks like LoRA's merged pair. But in the product with the keys, `op`,
        the heads `h` and the summed `k` both come from the kernel, and neither comes from the table.
        """
        views, operand = self._weights[op.inputs[side]], operand_of(op, side)
        found = {
            (_spans_leaf(view, operand.batched), _spans_leaf(view, operand.summed)) for view in views if view.summed
        }
        kernel, table = (True, True), (False, False)
        return found == {kernel, table}

    def _project_queries(self, op: Op, side: int) -> None:
        self.layers.add(op)
        for view in self._weights[op.inputs[side]]:
            if not view.summed:
                self._use(view, op, Kind.SCALING)
            elif _spans_leaf(view, operand_of(op, side).batched):
                self._record(view, op, Kind.PRODUCT, view.summed, view.axes() - view.summed)
            else:
                self._record(view, op, Kind.LOOKUP, view.axes() - view.summed, view.summed)

    def _multiply(self, view: View, op: Op, side: int) -> None:
        """Records a leaf's use as the weight of a product, whose summed axes are its rows."""
        operand, weight = operand_of(op, side), op.inputs[side]
        rows, cols = view.axes(operand.summed) - view.looked_up, view.axes(operand.free) - view.looked_up
        if view.looked_up and not (rows and cols):
            self._use(view, op, Kind.LOOKUP)
            return
        if op.name == "conv_general_dilated" and len(cols) > 1:  # vmap folds its axis into the features
            cols = frozenset(view.dims[operand.free[0]][-1].axes)
        if not rows and not cols:  # B in x @ (A @ B @ C), both of whose axes were summed with other weights
            rows, cols = frozenset(sorted(view.summed)[:1]), frozenset(sorted(view.summed)[1:])
        if not rows:  # B in x @ (A @ B), whose rows were summed with A
            rows = view.summed
        elif not cols:  # A in the same product
            cols = view.summed
        is_single = op.inputs[1 - side].size <= math.prod(weight.shape[at] for at in operand.summed)
        kind = Kind.PRODUCT if rows and cols and not is_single else Kind.VECTOR_PRODUCT
        self._record(view, op, kind, rows, cols)
        self.layers.add(op)
        if rows and cols:
            self.batched += [(weight, at) for at in operand.batched if view.axes([at])]
        _add(self._columns, op.outputs[0], in_result(view, op, side))

    def _is_frozen(self, op: Op, side: int) -> bool:
        """Whether an operand that is no parameter acts as a weight matrix: it mixes an activation's features."""
        own, other, operand = op.inputs[side], op.inputs[1 - side], operand_of(op, side)
        if own in self._activations or other not in self._activations or self._is_one_hot(own):
            return False
        summed = operand_of(op, 1 - side).summed
        mixes_features = other not in self._columns or any(view.axes(summed) for view in self._columns[other])
        return mixes_features and math.prod(own.shape[at] for at in operand.free) > 1

    def _is_one_hot(self, value: Value) -> bool:
        def origin(value: Value) -> Op | None:
            while (op := self._flat.graph.producers.get(value)) and op.name in _REPEATING:
                value = op.inputs[0]
            return op

        if (op := origin(value)) is None or op.name != "eq":
            return False
        return any(
            own.constant is not None or getattr(origin(own), "name", "") == "iota" for own in op.inputs if own.size > 1
        )

    def _follow_columns(self, op: Op) -> None:
        """Tracks a kernel's columns through its product's result, to find its bias and where it is split."""
        if op.name in MOVES - {"concatenate", "stack"}:
            for place, value in enumerate(op.inputs if op.name == "optimization_barrier" else op.inputs[:1]):
                for view in self._columns.get(value, ()):
                    self._move(self._columns, view, op, place)
        elif op.name in ELEMENTWISE:
            whole = [own for own in op.inputs if own in self._activations and own.shape == op.outputs[0].shape]
            views = tuple(dict.fromkeys(view for value in whole for view in self._columns.get(value, ())))
            if 0 < len(views) <= _SUMMED_PRODUCTS and all(value in self._columns for value in whole):
                self._columns[op.outputs[0]] = views

    def _use_all(self, value: Value, op: Op, kind: Kind) -> None:
        """Records a use of each leaf that `value` holds."""
        for view in self._weights.get(value, ()):
            self._use(view, op, kind)

    def _use(self, view: View, op: Op, kind: Kind) -> None:
        """Records any use but as the weight of a product."""
        axes = view.axes()
        if view.looked_up:
            self._record(view, op, Kind.LOOKUP, view.looked_up, (axes | view.summed) - view.looked_up)
        elif view.summed and kind is not Kind.OPAQUE:
            self._record(view, op, Kind.FACTOR, view.summed, axes - view.summed)
        elif kind is Kind.TABLE and len(view.added - view.unstacked) > 1:
            self._record(view, op, kind, frozenset(), view.added - view.unstacked)
        else:
            kind = Kind.SCALING if kind is Kind.TABLE and view.rank < 2 else kind
            self._record(view, op, kind, frozenset(), axes | view.summed)

    def _record(self, view: View, op: Op, kind: Kind, rows: frozenset[int], cols: frozenset[int]) -> None:
        """An axis that is neither was scanned, indexed or batched, so it holds separate layers."""
        long = frozenset(axis for axis, size in enumerate(self._params[view.leaf].shape) if size > 1)
        stack, scans_rows = (long | view.unstacked) - rows - cols, kind is Kind.PRODUCT and bool(view.unstacked & rows)
        self.of[view.leaf].append(Use(kind, op, rows, cols, stack, scans_rows))


def _spans_leaf(view: View, dims: Sequence[int]) -> bool:
    """Whether these axes of the array hold an axis of the leaf that is longer than 1."""
    return any(factor.axes and factor.size > 1 for dim in dims for factor in view.dims[dim])


def _add(views: Views, value: Value, view: View) -> None:
    if view not in (known := views.get(value, ())):
        views[value] = (*known, view)
