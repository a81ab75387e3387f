"""Directions that treat a leaf as matrices, from inputs (`layout.rows`) to neurons (`layout.cols`)."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import PartitionSpec

from optaxext._math import safe
from optaxext._math.reads import Gradient, abs_square, mean_over, reduce_in_one_call, scale, spread
from optaxext._tree.checks import is_traced
from optaxext._tree.layout import Layout

# Jordan et al. (2024) chose these to raise small singular values fastest. Five rounds leave them near 0.7 to 1.2.
_QUINTIC = (3.4445, -4.7750, 2.0315)


def orthogonalize(x: jax.Array, layout: Layout, iterations: int | jax.Array) -> jax.Array:
    """Each matrix with its singular values pushed towards 1, by the Newton-Schulz iteration."""

    def size(axes: tuple[int, ...]) -> int:
        return math.prod(x.shape[axis] for axis in axes)

    short, long = sorted((layout.rows, layout.cols), key=size)
    order = (*layout.matrix_axes, *short, *long)

    def push(_: int, wide: jax.Array) -> jax.Array:
        gram = wide @ wide.mT.conj()
        return _QUINTIC[0] * wide + (_QUINTIC[1] * gram + _QUINTIC[2] * (gram @ gram)) @ wide

    def iterate(whole: jax.Array) -> jax.Array:
        whole = whole.transpose(order)
        wide = whole.reshape(*whole.shape[: len(layout.matrix_axes)], size(short), size(long))
        # The largest entry goes first, so that no square overflows or vanishes.
        wide = scale(wide, 1 / safe.above_zero(jnp.max(jnp.abs(wide), (-2, -1), keepdims=True)))
        wide = scale(wide, safe.rsqrt(safe.above_zero(jnp.sum(abs_square(wide), (-2, -1), keepdims=True))))
        return lax.fori_loop(0, iterations, push, wide).reshape(whole.shape).transpose(np.argsort(order))

    return _on_whole_matrices(iterate, x, layout)


def balance(grad: Gradient, layout: Layout, iterations: int | jax.Array) -> Gradient:
    """Sinkhorn's iteration: each neuron is scaled to an RMS of 1, and then each input. Only the factors are stored."""
    rounds = functools.partial(_balancing_factors, layout=layout, iterations=iterations)
    return Gradient(grad.array, (*grad.factors, *reduce_in_one_call(rounds, grad.array, *grad.factors)))


def _balancing_factors(
    array: jax.Array, *given: jax.Array, layout: Layout, iterations: int | jax.Array
) -> tuple[jax.Array, ...]:
    grad = Gradient(array, given)
    largest = jnp.max(jnp.abs(*grad.read(0)), layout.rows + layout.cols, keepdims=True)
    unit = 1 / safe.above_zero(largest)

    def factor(axes: tuple[int, ...], other: jax.Array, reader: int) -> jax.Array:
        squares = abs_square(*Gradient(grad.array, (*grad.factors, unit, other)).read(reader))
        kept = tuple(axis for axis in layout.axes if axis not in axes)
        return spread(safe.rsqrt(safe.above_zero(mean_over(squares, axes))), kept, layout.axes)

    def one_round(_: int, factors: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        by_neuron = factor(layout.rows, factors[1], 1)
        return by_neuron, factor(layout.cols, by_neuron, 2)

    factors = one_round(0, (unit, jnp.ones_like(unit)))
    by_neuron, by_input = lax.fori_loop(
        1, iterations, one_round, factors, unroll=None if is_traced(iterations) else True
    )
    return unit, by_neuron, by_input


def _on_whole_matrices(function: Callable[[jax.Array], jax.Array], x: jax.Array, layout: Layout) -> jax.Array:
    """An odd `function` of `x`, with whole matrices dealt to the devices. Split ones would talk in every round."""
    sharding = jax.typeof(x).sharding
    if not sharding.mesh.explicit_axes:
        return _dealt(function, layout, sharding.spec, x)
    # Only Auto axes may split a stack unevenly.
    with jax.sharding.use_abstract_mesh(sharding.mesh):
        dealt = functools.partial(_dealt, function, layout, sharding.spec)
        return jax.sharding.auto_axes(dealt, axes=sharding.mesh.explicit_axes, out_sharding=sharding)(x)


def _dealt(function: Callable[[jax.Array], jax.Array], layout: Layout, known: Any, x: jax.Array) -> jax.Array:
    """Mesh axes join the stack one at a time, which XLA can do without gathering it."""
    sharding = jax.typeof(x).sharding
    sizes = {name: sharding.mesh.shape[name] for name in sharding.mesh.auto_axes if sharding.mesh.shape[name] > 1}
    if not sizes:
        return function(x)
    stages = [{axis: tuple(jax.tree.leaves(known[axis])) for axis in layout.matrix_axes}]
    for name in reversed(sizes) if layout.matrix_axes else ():
        last = stages[-1]
        if name not in jax.tree.leaves(last):
            fullest = max(last, key=lambda axis: x.shape[axis] / math.prod(sizes.get(own, 1) for own in last[axis]))
            stages.append(last | {fullest: (*last[fullest], name)})

    def placed(array: jax.Array, stage: dict[int, Any], others: Any = PartitionSpec.UNCONSTRAINED) -> jax.Array:
        spec = PartitionSpec(*(stage[axis] or None if axis in stage else others for axis in layout.axes))
        return lax.with_sharding_constraint(array, sharding.update(spec=spec))

    # The first stage moves no data, but keeps the compiler from spreading the others to the parameter and its state.
    # Negations, which cancel, keep it from merging the rest.
    moved = placed(-x, stages[0])
    for stage in stages[1:-1]:
        moved = -placed(moved, stage)
    moved = placed(function(placed(moved, stages[-1], None)), stages[-1], None)
    for stage in stages[-2:0:-1]:
        moved = placed(-moved, stage)
    return 0 * x - placed(moved, stages[0])
