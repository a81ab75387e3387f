"""The choice between a kernel and XLA, put off until the program is lowered.

A kernel cannot be partitioned, so in a program that spans devices it would gather its leaf. Tracing shows neither the
platform nor Auto shardings, while lowering shows both the platform and the number of devices. Hence a primitive: it
means `xla_statistics`, which also gives its types and derivatives, and it is lowered to a kernel where one can serve.
"""

import functools
import math
from collections.abc import Sequence
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from optaxext._kernels.chips import find_chip
from optaxext._kernels.choice import choose, load, objection_to_leaf
from optaxext._math import safe
from optaxext._math.statistics import Normalizer, Statistics, average, xla_statistics
from optaxext._tree.layout import Layout

_statistics_p = Primitive("adafactor_statistics")
_statistics_p.multiple_results = True


def pallas_statistics(
    grad: jax.Array,
    rows: jax.Array,
    cols: jax.Array,
    mix: jax.Array,
    eps: jax.Array,
    *factors: jax.Array,
    layout: Layout,
) -> Statistics:
    """Computes `xla_statistics` from one read of `grad`, wherever the leaf, the platform and the program allow."""
    if objection_to_leaf(grad, layout):
        return xla_statistics(grad, rows, cols, mix, eps, *factors, layout=layout)
    narrowed = (jnp.asarray(factor, jnp.float32) for factor in factors)
    return Statistics(*_statistics_p.bind(grad, rows, cols, mix, eps, *narrowed, layout=layout))


def _kernel_statistics(
    kernel: ModuleType, grad: jax.Array, rows: jax.Array, cols: jax.Array, *numbers: jax.Array
) -> Statistics:
    """Finishes the statistics from the sums that `kernel` takes. `numbers` are the mix, eps and any factors."""
    *batch, height, width = grad.shape
    count = math.prod(batch)
    sums = kernel.square_sums(grad.reshape(count, height, width), rows.reshape(count, height), *numbers)
    row_squares = sums[0].reshape(rows.shape) / width
    col_squares, over_rows = (total.reshape(cols.shape) / height for total in sums[1:])
    normalizer = Normalizer(*numbers[:2])
    rows, cols = average(rows, row_squares, normalizer), average(cols, col_squares, normalizer)
    return Statistics(rows, cols, row_squares, col_squares, jnp.mean(safe.divide(over_rows, cols), -1))


def _transposed_statistics(
    kernel: ModuleType, grad: jax.Array, rows: jax.Array, cols: jax.Array, *numbers: jax.Array
) -> Statistics:
    """The formula is symmetric, and the transpose of a matrix that is stored by columns moves nothing."""
    cols, rows, col_squares, row_squares, relative = _kernel_statistics(kernel, grad.mT, cols, rows, *numbers)
    return Statistics(rows, cols, row_squares, col_squares, relative)


def _lower(ctx: mlir.LoweringRuleContext, *operands: Any, layout: Layout, platform: str) -> Any:
    types: Sequence[Any] = ctx.avals_in
    context = ctx.module_context
    # A program that is exported, or lowered for several platforms, may meet any GPU.
    is_portable = context.lowering_parameters.for_export or len(context.platforms) > 1
    chip = find_chip(platform, context.backend.devices() if context.backend else [])
    name = choose(types[0], layout, chip, is_partitioned=not _is_on_one_device(ctx)).kernel
    if name is None or (platform == "cuda" and is_portable):
        return mlir.lower_fun(xla_statistics)(ctx, *operands, layout=layout)
    kernel = load(name)
    by_columns = kernel.is_stored_by_columns(*types[0].shape[-2:])
    statistics = _transposed_statistics if by_columns else _kernel_statistics
    # On one device a sharding says nothing, and Pallas refuses types that carry one.
    bare = ctx.replace(avals_in=[jax.core.ShapedArray(aval.shape, aval.dtype) for aval in types])
    with jax.enable_x64(False):  # kernels index with 32 bits
        return mlir.lower_fun(functools.partial(statistics, kernel))(bare, *operands)


def _is_on_one_device(ctx: mlir.LoweringRuleContext) -> bool:
    """Whether the program has one device, or this part lies in a `shard_map` over every axis of its mesh."""
    context = ctx.module_context.axis_context
    if isinstance(context, mlir.SPMDAxisContext):
        return set(context.mesh.axis_names) == set(context.manual_axes)
    return isinstance(context, mlir.ShardingContext) and context.num_devices == 1


def _result_types(*operands: Any, layout: Layout) -> Sequence[Any]:
    return jax.make_jaxpr(functools.partial(xla_statistics, layout=layout))(*operands).out_avals


def _jvp(primals: Sequence[jax.Array], tangents: Sequence[Any], *, layout: Layout) -> tuple[Statistics, Statistics]:
    # A zero tangent is left out, not written out: times an overflowed factor it would give NaN.
    moving = {index: tangent for index, tangent in enumerate(tangents) if not isinstance(tangent, ad.Zero)}

    def statistics(moved: dict[int, jax.Array]) -> Statistics:
        return xla_statistics(*(moved.get(index, primal) for index, primal in enumerate(primals)), layout=layout)

    return jax.jvp(statistics, ({index: primals[index] for index in moving},), (moving,))


def _batch(_: Any, operands: Sequence[jax.Array], axes: Sequence[int | None], *, layout: Layout) -> tuple[Any, Any]:
    """Mapped gradients are one more stack. A sweep over the decay, eps or a factor takes XLA."""
    if all(axis is None for axis in axes):
        return _statistics_p.bind(*operands, layout=layout), [None] * len(Statistics._fields)
    (grad, rows, cols, *numbers), (grad_axis, row_axis, col_axis, *number_axes) = operands, axes
    leading = [0] * len(Statistics._fields)
    if grad_axis != 0 or any(axis is not None for axis in number_axes):
        return jax.vmap(functools.partial(xla_statistics, layout=layout), tuple(axes))(*operands), leading
    grad, rows, cols = jax.vmap(lambda *same: same, (grad_axis, row_axis, col_axis))(grad, rows, cols)
    stacked = Layout(grad.ndim, (grad.ndim - 2,), (grad.ndim - 1,))
    return _statistics_p.bind(grad, rows, cols, *numbers, layout=stacked), leading


_statistics_p.def_impl(xla_statistics)
_statistics_p.def_abstract_eval(_result_types)
ad.primitive_jvps[_statistics_p] = _jvp
batching.fancy_primitive_batchers[_statistics_p] = _batch
mlir.register_lowering(_statistics_p, mlir.lower_fun(xla_statistics))
for _platform in ("cpu", "cuda", "tpu"):
    mlir.register_lowering(_statistics_p, functools.partial(_lower, platform=_platform), platform=_platform)
