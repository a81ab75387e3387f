"""States a region as an `Attention`, with the way from the model's arrays to its layout and back."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from optaxext._attention.definition import Attention
from optaxext._attention.formulas import Formula, evaluate, is_real, varying_alike
from optaxext._attention.layouts import (
    Factor,
    Layout,
    Refinement,
    Unsupported,
    arranged,
    factors_of,
    runs_along,
    size_of,
    whole_axis,
)
from optaxext._attention.reading import Reader, Scope, Side, Window, is_known, window_before
from optaxext._attention.softmax import Softmax, find_softmax
from optaxext._attention.tracking import Region
from optaxext._program.graph import Graph, Op, Value

# Below these, the scores are hardly larger than the queries and keys, and blocks are no faster.
_LEAST_SCORES, _LEAST_LENGTH, _LEAST_KEYS_PER_FEATURE = 256 * 256, 64, 2
_FEATURES = 1000  # the number of the first axis that the first product sums over

USED_ELSEWHERE = "Its scores or weights are used elsewhere too, so they must exist whole."


@dataclasses.dataclass(frozen=True)
class Operand:
    """One of the model's arrays, and how it becomes an operand of the kernel."""

    side: Side
    factors: Sequence[Factor]
    axes: Sequence[Sequence[Factor]]

    @property
    def value(self) -> Value:
        return self.side.window.value

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(size_of(axis) if set(axis) & set(self.factors) else 1 for axis in self.axes)

    def made_from(self, array: Any) -> Any:
        return arranged(self.side.cut_from(array), self.factors, self.axes)


@dataclasses.dataclass(frozen=True)
class Match:
    """An attention in a model.

    Attributes:
        attention: What it computes.
        operands: The queries, the keys, the values and the sides.
        sink: The formula of the sink, if there is one.
        result: The value that it gives.
        kernel_factors: The factors of the kernel's result, in order.
        result_factors: Those of `result`.
    """

    attention: Attention
    operands: Sequence[Operand]
    sink: Formula | None
    result: Value
    kernel_factors: Sequence[Factor]
    result_factors: Sequence[Factor]

    def known_sides(self) -> list[np.ndarray] | None:
        """The sides as NumPy arrays, if all that the scores read are constants. The others are stand-ins."""
        read, sides = self.attention.scores.sides(), self.operands[3:]
        if not all(is_known(sides[at].value) for at in read):
            return None
        unread = np.zeros((1,) * len(self.operands[0].axes))
        return [own.made_from(np.asarray(own.value.constant)) if at in read else unread for at, own in enumerate(sides)]

    def kernel_operands(self, arrays: Sequence[Any]) -> list[jax.Array]:
        operands = [own.made_from(jnp.asarray(array)) for own, array in zip(self.operands, arrays, strict=True)]
        if self.sink is not None:
            sink = evaluate(self.sink, (), operands[3:]).astype(self.attention.wide_dtype)
            operands.append(jnp.expand_dims(sink, range(operands[0].ndim - sink.ndim)))
        return varying_alike(operands)

    def restored(self, result: jax.Array) -> jax.Array:
        axes = [[factor] for factor in self.result_factors]
        return arranged(result, self.kernel_factors, axes).reshape(self.result.shape)


def match_region(region: Region, graph: Graph, scope: Scope) -> Match:
    """Raises `Unsupported` if the region must run as it is written."""
    assert region.mix is not None
    query, key = _first_operands(region)
    (values,) = (Window.whole(own, region.value_layout) for own in region.mix.inputs if own not in region.layouts)
    scores = region.layouts[region.product.outputs[0]]
    rows = [factor for factor in factors_of(scores) if not runs_along(key.layout + values.layout, [factor])]
    _check_sizes(query, key, values, rows, region.keys)

    reader = Reader(region, scope, rows)
    result, softmax = _proved_result(region, graph, reader)
    _check_contained(region, graph, result)

    sides = [*map(Side, _in_half_precision([query, key, values], scope)), *reader.sides]
    refine = Refinement([*(side.window.layout for side in sides), region.layouts[result], (region.keys,)])
    keys, rows = refine(region.keys), list(refine(rows))
    queries = max(rows, key=lambda factor: (factor.size == size_of(keys), factor.size))
    leading = [factor for factor in refine(factors_of(scores)) if factor not in (queries, *keys)]
    leading.sort(key=lambda factor: factor in rows)  # grouped heads come last, next to the queries that they extend

    def operand(side: Side, *last_axes: Sequence[Factor]) -> Operand:
        return Operand(side, refine(factors_of(side.window.layout)), [*([factor] for factor in leading), *last_axes])

    def features(window: Window) -> list[Factor]:
        own = [factor for factor in refine(factors_of(window.layout)) if factor.axis >= len(scores)]
        return sorted(own, key=lambda factor: (factor.axis, -factor.stride))

    operands = [
        operand(sides[0], [queries], features(query)),
        operand(sides[1], keys, features(key)),
        operand(sides[2], keys, features(values)),
        *(operand(side, [queries], side.entries or keys) for side in sides[3:]),
    ]
    precisions = region.product.params["precision"], region.mix.params["precision"]
    attention = Attention(
        softmax.scores, result.aval.dtype, softmax.gate, softmax.sink is not None, softmax.adds_logs, precisions
    )
    kernel_factors = [*leading, queries, *features(values)]
    return Match(attention, operands, softmax.sink, result, kernel_factors, refine(factors_of(region.layouts[result])))


def _first_operands(region: Region) -> tuple[Window, Window]:
    """The queries and the keys. The keys are the operand whose own axes the softmax sums over."""
    product = region.product
    (summed, batched), scores = product.params["dimension_numbers"], region.layouts[product.outputs[0]]
    free, windows = iter(scores[len(batched[0]) :]), []
    for place, value in enumerate(product.inputs):
        axes: dict[int, Any] = dict(zip(batched[place], scores, strict=False))
        axes |= {axis: whole_axis(_FEATURES + at, value.shape[axis]) for at, axis in enumerate(summed[place])}
        layout: Layout = tuple(axes[axis] if axis in axes else next(free) for axis in range(len(value.shape)))
        windows.append(Window.whole(value, layout))
    query, key = sorted(windows, key=lambda window: runs_along(window.layout, region.keys))
    if runs_along(query.layout, region.keys):
        raise Unsupported("Its softmax is over an axis that the queries have too.")
    return query, key


def _check_sizes(query: Window, key: Window, values: Window, rows: Sequence[Factor], keys: Sequence[Factor]) -> None:
    if not all(is_real(window.value.aval.dtype) for window in (query, key, values)):
        raise Unsupported("Its queries, keys or values are quantised or complex.")
    length, count = max((factor.size for factor in rows), default=1), size_of(keys)
    width = size_of(factor for factor in factors_of(key.layout) if factor.axis >= _FEATURES)
    is_short = min(length, count) < _LEAST_LENGTH or size_of(rows) * count < _LEAST_SCORES
    if is_short or count < _LEAST_KEYS_PER_FEATURE * width:
        raise Unsupported(f"At {length} queries and {count} keys of {width} features, it is as fast as written.")


def _proved_result(region: Region, graph: Graph, reader: Reader) -> tuple[Value, Softmax]:
    """The first value after the second product that is normalised."""
    assert region.mix is not None
    mixed = set(region.mix.outputs)
    for value, layout in region.layouts.items():
        if not mixed.isdisjoint(graph.producers[value].values):
            mixed.add(value)
            if None not in layout and is_real(value.aval.dtype) and (softmax := find_softmax(reader.of(value))):
                return value, softmax
    raise Unsupported("Its weights are not a softmax, or a softmax times factors that do not depend on the scores.")


def _check_contained(region: Region, graph: Graph, result: Value) -> None:
    inside: set[Op] = set()
    pending = [result]
    while pending:
        if (op := graph.producers[pending.pop()]) not in inside:
            inside.add(op)
            pending += [value for value in op.inputs if value in region.layouts]
    results = set(graph.results)
    for op in inside:
        (value,) = op.outputs
        if value is not result and (value in results or not inside.issuperset(graph.users[value])):
            raise Unsupported(USED_ELSEWHERE)


def _in_half_precision(windows: Sequence[Window], scope: Scope) -> Sequence[Window]:
    """Many models widen the operands of a product, for the float32 sums that a kernel has in any case."""
    narrow = [_before_widening(window, scope) or window for window in windows]
    dtypes = {window.value.aval.dtype for window in narrow}
    return narrow if dtypes in ({np.dtype(jnp.bfloat16)}, {np.dtype(np.float16)}) else windows


def _before_widening(window: Window, scope: Scope) -> Window | None:
    op = scope.producers.get(window.value)
    if op is None or window.value.aval.dtype != np.float32:
        return None
    if op.name == "convert_element_type":
        return window._replace(value=op.inputs[0])
    earlier = window_before(op, window) if op.name in ("reshape", "transpose") else None
    return None if earlier is None else _before_widening(earlier, scope)
