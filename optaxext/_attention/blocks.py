"""Attention by blocks in plain XLA, for any device, type and formula.

This is the method of FlashAttention (Dao et al., arXiv 2205.14135). The forward pass keeps a running maximum and total
for each row, and the backward pass computes each block's weights again from those two. A block stays in a CPU's
cache, but on an accelerator it goes through memory, which is why a kernel is better there.
"""

import dataclasses
import functools
import math
import string
from collections.abc import Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from optaxext._attention.definition import Attention, Shape, scores_shape
from optaxext._attention.formulas import evaluate, varying_alike
from optaxext._attention.grid import (
    ALL_BLOCKS,
    OF_KEYS,
    OF_KEYS_LAST,
    OF_QUERIES,
    OF_SCORES,
    Block,
    Blocking,
    Kind,
    loop_over_blocks,
)
from optaxext._attention.visibility import NeededBlocks, largest_product, may_hide
from optaxext._program.kernel_call import call_kernel
from optaxext._program.probes import zero_once_read


@dataclasses.dataclass(frozen=True)
class _Loop:
    """What the forward and the backward pass share.

    Attributes:
        attention: What they compute.
        blocking: The size of their blocks.
        known_count: How many blocks each head needs, if that is known while tracing.
        is_on_cpu: There, products are faster on float32 operands.
    """

    attention: Attention
    blocking: Blocking
    known_count: int | None
    is_on_cpu: bool

    def differentiable(self) -> Self:
        return dataclasses.replace(self, known_count=self.known_count or ALL_BLOCKS)

    def _over_blocks(
        self, step: Any, totals: Any, operands: Sequence[jax.Array], needed: jax.Array, latest: jax.Array
    ) -> Any:
        """The totals take no memory until `latest` exists."""
        if self.is_on_cpu and jax.typeof(latest).sharding.mesh.empty:
            zero = zero_once_read(latest)
            totals = [total + zero.astype(total.dtype) for total in totals]
        shape = scores_shape([operand.shape for operand in operands])
        return loop_over_blocks(step, totals, shape, self.blocking.sizes(shape), needed, self.known_count)

    def _kind(self, side: int) -> Kind:
        return OF_QUERIES if self.attention.is_table(side) else OF_SCORES

    def _read_sides(self, block: Block, sides: Sequence[jax.Array]) -> list[jax.Array]:
        return [block.read(side, self._kind(at)) for at, side in enumerate(sides)]

    def _product(self, first: jax.Array, second: jax.Array, which: int, like: jax.Array | None = None) -> jax.Array:
        """first @ second, summed over the leading axes that `like` lacks, at the precision of the model's product."""
        wide = self.attention.wide_dtype
        dtype = wide if self.is_on_cpu else min(first.dtype, second.dtype, key=lambda dtype: dtype.itemsize)
        leading = np.broadcast_shapes(first.shape[:-2], second.shape[:-2]) if like is None else like.shape[:-2]

        def labels(shape: Shape) -> str:
            return "".join(letter for letter, size in zip(string.ascii_uppercase, shape, strict=False) if size > 1)

        result = jnp.einsum(
            f"{labels(first.shape[:-2])}mc,{labels(second.shape[:-2])}cn->{labels(leading)}mn",
            *(_squeezed(array).astype(dtype) for array in (first, second)),
            precision=self.attention.precisions[which],
            preferred_element_type=wide,
        )
        return result.reshape(*leading, *result.shape[-2:])

    def _scores_count(self, shapes: Sequence[Shape]) -> int:
        *leading, queries, keys = scores_shape(shapes)
        block = self.blocking.queries * self.blocking.keys
        return math.prod(leading) * (queries * keys if self.known_count is None else self.known_count * block)

    def _block_bytes(self, shapes: Sequence[Shape]) -> int:
        return math.prod(self.blocking.sizes(scores_shape(shapes))) * self.attention.wide_dtype.itemsize


def _squeezed(array: jax.Array) -> jax.Array:
    return array.reshape(*(size for size in array.shape[:-2] if size > 1), *array.shape[-2:])


@dataclasses.dataclass(frozen=True)
class _Forward(_Loop):
    """From the queries, keys, values, sides and needed blocks to the result, and each row's maximum and total."""

    def __call__(self, *arrays: jax.Array) -> Sequence[jax.Array]:
        *operands, needed = arrays
        queries, keys, values, *sides = operands
        attention, wide = self.attention, self.attention.wide_dtype

        def step(block: Block, totals: Sequence[jax.Array]) -> Sequence[jax.Array]:
            mixed, maximum, total = (block.read(array, OF_QUERIES) for array in totals)
            own_sides = self._read_sides(block, sides)
            product = self._product(block.read(queries, OF_QUERIES), block.read(keys, OF_KEYS).mT, 0)
            scores = block.without_overlap(attention.scores_at(product, own_sides), -jnp.inf)
            new_maximum = jnp.maximum(maximum, scores.max(-1, keepdims=True))
            shares = block.without_overlap(jnp.exp(scores - new_maximum), 0)
            weights = evaluate(attention.gate, [shares], own_sides)

            def carried(old: jax.Array) -> jax.Array:
                # A row collects NaNs, as in the model, until it has a score other than -inf.
                rescaled = jnp.where(maximum == -jnp.inf, 0, old * jnp.exp(maximum - new_maximum))
                return jnp.where(new_maximum == -jnp.inf, old, rescaled)

            mixed = carried(mixed) + self._product(weights, block.read(values, OF_KEYS), 1)
            news = mixed, new_maximum, carried(total) + shares.sum(-1, keepdims=True)
            return [block.write(array, OF_QUERIES, new) for array, new in zip(totals, news, strict=True)]

        rows = scores_shape([queries.shape, keys.shape])[:-1]
        first_maximum = sides[-1] if attention.has_sink else jnp.array(-jnp.inf, wide)
        totals = [
            jnp.zeros((*rows, values.shape[-1]), wide),
            jnp.broadcast_to(first_maximum, (*rows, 1)),
            jnp.full((*rows, 1), float(attention.has_sink), wide),
        ]
        mixed, maximum, total = self._over_blocks(step, totals, operands, needed, queries)
        if attention.adds_logs:
            total = jnp.where(maximum + jnp.log(total) == maximum, 1, total)
        total = jnp.where(maximum == -jnp.inf, 1, total)
        return [(mixed / total).astype(attention.dtype), maximum, total]

    def flops(self, shapes: Sequence[Shape]) -> int:
        return 2 * self._scores_count(shapes) * (shapes[1][-1] + shapes[2][-1])

    def held_bytes(self, shapes: Sequence[Shape]) -> int:
        return 2 * self._block_bytes(shapes)


@dataclasses.dataclass(frozen=True)
class _Backward(_Loop):
    """From the forward pass's operands, its results and a cotangent to the gradients.

    Those are of the queries, the keys, the values and the sides whose numbers are `learned`.
    """

    learned: tuple[int, ...]

    def __call__(self, *arrays: jax.Array) -> Sequence[jax.Array]:
        *operands, needed, result, maximum, total, cotangent = arrays
        queries, keys, values, *sides = operands
        attention, wide = self.attention, self.attention.wide_dtype
        # The weighted mean of a row's cotangents, which the softmax subtracts from each. The gate is linear.
        mean = jnp.sum(result.astype(wide) * cotangent.astype(wide), -1, keepdims=True)
        reciprocal = 1 / total

        def step(block: Block, totals: Sequence[jax.Array]) -> Sequence[jax.Array]:
            own_queries, own_cotangent = block.read(queries, OF_QUERIES), block.read(cotangent, OF_QUERIES)
            own_keys, own_values = block.read(keys, OF_KEYS), block.read(values, OF_KEYS)
            own_sides = dict(enumerate(self._read_sides(block, sides)))
            learned = {at: own_sides[at] for at in self.learned}

            product = self._product(own_queries, own_keys.mT, 0)
            scores, before_scores = jax.vjp(lambda x, own: attention.scores_at(x, own_sides | own), product, learned)
            shares = jnp.exp(scores - block.read(maximum, OF_QUERIES)) * block.read(reciprocal, OF_QUERIES)
            shares = block.without_overlap(shares, 0)
            weights, before_gate = jax.vjp(
                lambda x, own: evaluate(attention.gate, [x], own_sides | own), shares, learned
            )

            d_shares, d_gate_sides = before_gate(self._product(own_cotangent, own_values.mT, 1))
            d_product, d_score_sides = before_scores(shares * (d_shares - block.read(mean, OF_QUERIES)))
            # XLA:CPU's fast products sum over the first operand's last axis. So these gradients are built transposed,
            # from stored transposes of the small operands.
            flipped = own_queries.mT, own_cotangent.mT
            flipped = lax.optimization_barrier(flipped) if self.is_on_cpu else flipped
            return [
                block.add(totals[0], OF_QUERIES, self._product(d_product, own_keys, 0, own_queries)),
                block.add(totals[1], OF_KEYS_LAST, self._product(flipped[0], d_product, 0, own_keys)),
                block.add(totals[2], OF_KEYS_LAST, self._product(flipped[1], weights, 1, own_values)),
                *(
                    block.add(own, self._kind(at), d_gate_sides[at] + d_score_sides[at])
                    for at, own in zip(self.learned, totals[3:], strict=True)
                ),
            ]

        wanted = [queries, keys.mT, values.mT, *(sides[at] for at in self.learned)]
        totals = self._over_blocks(step, [jnp.zeros(array.shape, wide) for array in wanted], operands, needed, mean)
        if attention.has_sink and len(sides) - 1 in self.learned:
            d_sink = -jnp.exp(sides[-1] - maximum) * reciprocal * mean
            totals[-1] = d_sink.sum([at for at, size in enumerate(sides[-1].shape) if size == 1], keepdims=True)
        gradients = [own.astype(array.dtype) for own, array in zip(totals, wanted, strict=True)]
        return [gradients[0], gradients[1].mT, gradients[2].mT, *gradients[3:]]

    def flops(self, shapes: Sequence[Shape]) -> int:
        return 2 * self._scores_count(shapes) * (3 * shapes[1][-1] + 2 * shapes[2][-1])

    def held_bytes(self, shapes: Sequence[Shape]) -> int:
        return 4 * self._block_bytes(shapes)


def attend_by_blocks(
    attention: Attention,
    operands: Sequence[jax.Array],
    known_sides: Sequence[np.ndarray] | None,
    platform: str,
    is_sharded: bool,
) -> jax.Array:
    """`known_sides` are the sides' numbers, if those that the scores read are constants."""
    shape = scores_shape([operand.shape for operand in operands])
    blocking = Blocking.of(shape, platform, is_sharded)
    finder = NeededBlocks(attention, (shape[-2], shape[-1]), (blocking.queries, blocking.keys))
    needed: Any = np.ones(
        [math.ceil(whole / size) for whole, size in zip(finder.lengths, finder.sizes, strict=True)], bool
    )
    if may_hide(attention) and known_sides is not None:
        needed = finder.while_tracing(known_sides)

    # A small fill, such as -1e4, only hides a score once the products are known to be smaller.
    if may_hide(attention) and needed.all():
        queries, keys, _, *sides = lax.stop_gradient(operands)
        largest = largest_product(queries, keys, attention.wide_dtype).reshape((1,) * len(shape))
        (needed,), count = call_kernel(finder, largest, *sides), None
    else:
        needed, count = jnp.asarray(needed.reshape((1,) * (len(shape) - 2) + needed.shape)), int(needed.sum())
    return _attend(_Forward(attention, blocking, count, platform == "cpu"), *varying_alike([*operands, needed]))


@jax.tree_util.register_static
class _Learned(tuple[int, ...]):
    """The numbers of the sides that have gradients."""


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _attend(forward: _Forward, *operands: jax.Array) -> jax.Array:
    return call_kernel(forward, *operands)[0]


def _attend_and_keep(forward: _Forward, *primals: Any) -> tuple[jax.Array, Any]:
    operands = [primal.value for primal in primals]
    sides = enumerate(primals[3:-1])
    learned = _Learned(at for at, side in sides if side.perturbed and jnp.issubdtype(side.value.dtype, jnp.floating))
    results = call_kernel(forward, *operands)
    return results[0], (operands, results, learned)


def _gradients(forward: _Forward, kept: Any, cotangent: Any) -> tuple[Any, ...]:
    operands, results, learned = kept
    gradients: list[Any] = [None] * len(operands)
    if isinstance(cotangent, jax.custom_derivatives.SymbolicZero):
        return tuple(gradients)
    backward = _Backward(forward.attention, forward.blocking, forward.known_count, forward.is_on_cpu, tuple(learned))
    places = [0, 1, 2, *(3 + at for at in learned)]
    for at, gradient in zip(places, call_kernel(backward, *operands, *results, cotangent), strict=True):
        gradients[at] = sharded_like(jax.typeof(operands[at]), gradient)
    return tuple(gradients)


_attend.defvjp(_attend_and_keep, _gradients, symbolic_zeros=True)


def sharded_like(aval: Any, array: jax.Array) -> jax.Array:
    """On an Explicit mesh, a sharding is part of the type."""
    is_alike = tuple(jax.typeof(array).sharding.spec) == tuple(aval.sharding.spec)
    return array if is_alike else jax.sharding.reshard(array, aval.sharding)
