"""What a model does to each attention score, apart from the shapes that it does it in.

A formula is an expression of elementwise ops. Its arrays only need to broadcast, so the same formula serves a block of
the scores, and the bounds from which hidden blocks are found. Equal formulas are one object, so all layers of a model
share their kernel.
"""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.random import threefry2x32_p

from optaxext._program.axis_rules import sum_dtype
from optaxext._program.indexing_rules import widened

# The names of the formulas that are no primitive of JAX's, and what their `detail` is.
ARGUMENT = "argument"  # the product, or in a derivative rule an operand; its number
SIDE = "side"  # another array that the scores read, such as a mask; its number
CONSTANT = "constant"  # its bytes
CAST = "cast"
BITS = "bits"  # Threefry's bits, from the two halves of a key and a position
LOOKUP = "lookup"  # the entries of a side at some indices along its last axis; the mode, and the fill as a constant
CUSTOM = "custom"  # a function with its own derivative; the formulas of its value and of its tangent
# These are not elementwise. They only serve to recognise a softmax, and are never evaluated.
ROW_MAX, ROW_SUM, WITH_SINK, MIX = "row max", "row sum", "with sink", "mix"

_LARGEST_FILL = -(2.0**13)  # a little over -1e4, the mildest in common use


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Formula:
    """An op on other formulas. Make one with `formula`.

    Attributes:
        name: That of a primitive, or one of this module's.
        operands: What it reads.
        dtype: The type that the model gave its result.
        detail: For a primitive, that primitive and its parameters.
        is_score: Whether it depends on the product.
        along_keys: Whether it can differ between the keys of one query.
    """

    name: str
    operands: tuple["Formula", ...]
    dtype: np.dtype
    detail: Any
    is_score: bool
    along_keys: bool

    def parts(self) -> Iterator["Formula"]:
        """This formula and all within it, each once."""
        seen, pending = {self}, [self]
        while pending:
            yield (part := pending.pop())
            unseen = [operand for operand in dict.fromkeys(part.operands) if operand not in seen]
            seen.update(unseen)
            pending += unseen

    def sides(self) -> list[int]:
        return sorted(part.detail for part in self.parts() if part.name == SIDE)

    def tables(self) -> set[int]:
        """The numbers of the sides in which it looks up entries."""
        return {part.operands[0].detail for part in self.parts() if part.name == LOOKUP}

    def with_operand(self, old: "Formula", new: "Formula") -> "Formula":
        operands = [new if operand is old else operand for operand in self.operands]
        return formula(self.name, operands, self.dtype, self.detail)

    def uncast(self) -> "Formula":
        """This formula without the casts around it that only change its precision."""
        is_precision = self.name == CAST and is_real(self.dtype) and is_real(self.operands[0].dtype)
        return self.operands[0].uncast() if is_precision else self

    def equals(self, number: float) -> bool:
        return self.name == CONSTANT and float(self.number) == number

    @property
    def number(self) -> Any:
        """The value of a constant."""
        return np.frombuffer(self.detail, self.dtype)[0]


_interned = functools.cache(Formula)


def formula(name: str, operands: Sequence[Formula], dtype: Any, detail: Hashable = None) -> Formula:
    is_score = any(operand.is_score for operand in operands)
    along_keys = name not in (ROW_MAX, ROW_SUM, MIX) and any(operand.along_keys for operand in operands)
    return _interned(name, tuple(operands), np.dtype(dtype), detail, is_score, along_keys)


def argument(dtype: Any, number: int = 0) -> Formula:
    return _interned(ARGUMENT, (), np.dtype(dtype), number, True, True)


def side(number: int, dtype: Any, along_keys: bool) -> Formula:
    return _interned(SIDE, (), np.dtype(dtype), number, False, along_keys)


def constant(value: Any, dtype: Any) -> Formula:
    return formula(CONSTANT, (), dtype, np.asarray(value, dtype).tobytes())


def cast(operand: Formula, dtype: Any) -> Formula:
    if operand.name == CONSTANT and is_real(np.dtype(dtype)):
        with np.errstate(over="ignore"):  # a fill may be too large for float16
            return constant(operand.number, dtype)
    return operand if operand.dtype == dtype else formula(CAST, [operand], dtype)


def primitive_formula(primitive: Any, operands: Sequence[Formula], dtype: Any, params: Mapping[str, Any]) -> Formula:
    return formula(primitive.name, operands, dtype, (primitive, tuple(params.items())))


def op_formula(function: Callable[..., Any], operands: Sequence[Formula]) -> Formula:
    """For a function of `lax` that is one primitive."""
    (equation,) = jax.make_jaxpr(function)(*(jax.ShapeDtypeStruct((), operand.dtype) for operand in operands)).eqns
    return primitive_formula(equation.primitive, operands, equation.outvars[0].aval.dtype, equation.params)


def is_real(dtype: Any) -> bool:
    """Whether this is a float of 16 bits or more. To cast to a narrower one is to quantise."""
    return bool(jnp.issubdtype(dtype, jnp.floating)) and dtype.itemsize >= 2


def evaluate(root: Formula, arguments: Sequence[Any], sides: Sequence[Any] | Mapping[int, Any]) -> jax.Array:
    """The value of `root`. All that depends on the `arguments` is computed in their type, and not rounded to the
    model's, so that the backward pass finds the forward one's scores again."""

    @functools.cache
    def value(part: Formula) -> Any:
        if part.name == ARGUMENT:
            return arguments[part.detail]
        if part.name == SIDE:
            return sides[part.detail]
        if part.name == CONSTANT:
            return jnp.asarray(part.number)
        operands = [value(operand) for operand in part.operands]
        if part.name == CAST:
            return operands[0].astype(arguments[0].dtype if part.is_score and is_real(part.dtype) else part.dtype)
        if part.name == LOOKUP:
            return _look_up(part, *varying_alike(operands))
        if part.is_score:
            operands = [_widened(operand, arguments[0].dtype) for operand in operands]
        result = _apply(part, varying_alike(jnp.broadcast_arrays(*operands)))
        may_add_fill = part.is_score and part.name in ("add", "sub") and part.sides()
        return _absorbed(result, part.dtype) if may_add_fill else result

    return value(root)


def varying_alike(arrays: Sequence[jax.Array]) -> list[jax.Array]:
    """Inside `shard_map`, each array is made to vary along all axes of the mesh that any does."""
    own = [jax.typeof(array).manual_axis_type.varying for array in arrays]
    missing = [tuple(sorted(frozenset().union(*own) - axes)) for axes in own]
    return [
        lax.pcast(array, axes, to="varying") if axes else array for array, axes in zip(arrays, missing, strict=True)
    ]


def _look_up(part: Formula, table: jax.Array, indices: jax.Array) -> jax.Array:
    mode, fill = part.detail
    fill_value = None if fill is None else float(fill.number)
    indices = jnp.expand_dims(widened(indices), range(table.ndim - indices.ndim))
    # The gradient adds up a whole block's terms in each entry, which half precision could not.
    wide = table.astype(sum_dtype(table.dtype))
    found = jnp.take_along_axis(wide, indices, -1, mode, fill_value, wrap_negative_indices=False)
    return found.astype(table.dtype)


def _absorbed(scores: jax.Array, dtype: np.dtype) -> jax.Array:
    """In half precision, a mask's fill absorbs the score that it is added to. That decides a row with only fills."""
    if not is_real(dtype) or dtype.itemsize > 2:
        return scores
    rounded = lax.reduce_precision(scores, jnp.finfo(scores.dtype).nexp, jnp.finfo(dtype).nmant)
    return jnp.where(scores < _LARGEST_FILL, rounded, scores)


def _widened(array: jax.Array, dtype: Any) -> jax.Array:
    return array.astype(dtype) if jnp.issubdtype(array.dtype, jnp.floating) else array


def _apply(part: Formula, operands: Sequence[jax.Array]) -> jax.Array:
    if part.name == BITS:
        high, low = threefry2x32_p.bind(*operands[:2], jnp.zeros_like(operands[2]), operands[2])
        return lax.convert_element_type(high ^ low, part.dtype)
    if part.name == CUSTOM:
        value, tangent = part.detail

        @jax.custom_jvp
        def function(*own: jax.Array) -> jax.Array:
            return evaluate(value, own, ())

        function.defjvp(lambda own, tangents: (function(*own), evaluate(tangent, [*own, *tangents], ())))
        return function(*operands)
    primitive, params = part.detail
    return primitive.bind(*operands, **dict(params))
