"""The two primitives by which a step skips a bad batch.

The rewriter takes both to be elementwise, and runs them on one layer at a time wherever the layers step in their loop.
So the test of a gradient covers a layer there, and a whole leaf elsewhere. Each has a form of its own for XLA:CPU,
which would otherwise store another array of the leaf's size.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from optaxext._math.control import overwrite_if
from optaxext._program.barriers import varying_axes
from optaxext._program.graph import Graph
from optaxext._rewrite.xla.waiting import after
from optaxext._tree.dtypes import update_dtype
from optaxext._tree.sharding import make_varying

# Below this many entries, a stored array stays in the cache, and costs less than avoiding it does to compile.
LEAST_STORED = 2**13
NAN_IF_NONFINITE = "optaxext_nan_if_nonfinite"


def nan_if_nonfinite(gradient: jax.Array, is_loss_finite: jax.Array) -> Any:
    """`gradient`, or NaN throughout if the loss or any of its own entries is not finite."""
    return _nan_if_nonfinite_p.bind(gradient, is_loss_finite)


def old_if_nan(new: jax.Array, old: jax.Array, weight: jax.Array | None = None) -> Any:
    """`new`, with the entries of `old` in place of NaNs. `weight` is a new weight that is made from `old` too."""
    old = typed_like(new, old)
    if weight is None or new.size < LEAST_STORED:
        return _old_if_nan(new, old)
    return _old_if_nan_p.bind(new, make_varying(old, varying_axes(new)), weight, shape=new.shape)


def typed_like(new: jax.Array, old: Any) -> Any:
    """`old` with the dtype and the explicit sharding of `new`, so that a select can take both."""
    wanted, given = jax.typeof(new), jax.typeof(old)
    if given.dtype != wanted.dtype:
        old = jnp.asarray(old, wanted.dtype)
    if given.sharding.spec != wanted.sharding.spec:
        old = jax.sharding.reshard(old, wanted.sharding)
    return old


def after_written_weights(graph: Graph) -> Graph:
    """Where the write of a weight has been made to wait, its moments wait for that write, or XLA would store both."""
    results = set(graph.results)
    written = {op.inputs[0]: op.outputs[0] for op in graph.ops if op.name == "wait" and op.outputs[0] in results}
    return graph.rebuilt([op.with_replaced(written) if op.name == _old_if_nan_p.name else op for op in graph.ops])


def is_finite(gradient: jax.Array, batch_rank: int = 0) -> jax.Array:
    """A sum stores no mask. One that overflows comes from entries that no optimizer could use."""
    axes = tuple(range(batch_rank, gradient.ndim))
    return jnp.isfinite(lax.reduce_sum(lax.stop_gradient(gradient).astype(update_dtype(gradient)), axes))


def _nan_if_nonfinite(gradient: jax.Array, is_loss_finite: jax.Array) -> jax.Array:
    """The axes of `is_loss_finite` are those that `vmap` has added."""
    is_good = is_loss_finite & is_finite(gradient, is_loss_finite.ndim)
    return jnp.where(jnp.expand_dims(is_good, range(is_good.ndim, gradient.ndim)), gradient, jnp.nan)


def _nan_in_place(gradient: jax.Array, is_loss_finite: jax.Array) -> jax.Array:
    """XLA:CPU would store the select for the optimizer's reductions. A loop of no iterations costs nothing."""
    if is_loss_finite.ndim or gradient.size < LEAST_STORED:
        return _nan_if_nonfinite(gradient, is_loss_finite)
    return overwrite_if(~(is_loss_finite & is_finite(gradient)), lambda own: own * jnp.nan, gradient)


def _batched_test(operands: Sequence[jax.Array], axes: Sequence[int | None]) -> tuple[jax.Array, int]:
    return _nan_if_nonfinite_p.bind(*_with_batch_first(operands, axes)), 0


def _old_if_nan(new: jax.Array, old: jax.Array, *_: jax.Array, **__: Any) -> jax.Array:
    return jnp.where(jnp.isnan(new), old, new)


def _old_if_nan_last(new: jax.Array, old: jax.Array, weight: jax.Array, *, shape: tuple[int, ...]) -> Any:
    """XLA:CPU computes the weight from the old moments, and copies those unless they are overwritten after it.

    A block has another shape than the whole. Its loop has copied the old layer already.
    """
    kept = _old_if_nan(new, old)
    return after([kept], [weight], cpu_only=True)[0] if new.shape == shape else kept


def _batched_select(operands: Sequence[jax.Array], axes: Sequence[int | None], **_: Any) -> tuple[jax.Array, int]:
    return _old_if_nan(*_with_batch_first(operands, axes)), 0


def _select_jvp(primals: Sequence[jax.Array], tangents: Sequence[Any], **_: Any) -> Any:
    return jax.jvp(_old_if_nan, primals[:2], tuple(map(ad.instantiate_zeros, tangents[:2])))


def _with_batch_first(operands: Sequence[jax.Array], axes: Sequence[int | None]) -> list[jax.Array]:
    size = next(operand.shape[axis] for operand, axis in zip(operands, axes, strict=True) if axis is not None)
    arrays = []
    for operand, axis in zip(operands, axes, strict=True):
        arrays.append(lax.broadcast(operand, (size,)) if axis is None else jnp.moveaxis(operand, axis, 0))
    return arrays


def _primitive(name: str, anywhere: Any, on_cpu: Any) -> Primitive:
    """One whose result has the type of its first operand."""
    primitive, lowered = Primitive(name), functools.partial(mlir.lower_fun, multiple_results=False)
    primitive.def_impl(anywhere)
    primitive.def_abstract_eval(lambda first, *others, **params: first)
    mlir.register_lowering(primitive, lowered(anywhere))
    mlir.register_lowering(primitive, lowered(on_cpu), platform="cpu")
    return primitive


_nan_if_nonfinite_p = _primitive(NAN_IF_NONFINITE, _nan_if_nonfinite, _nan_in_place)
ad.primitive_jvps[_nan_if_nonfinite_p] = lambda primals, tangents: (nan_if_nonfinite(*primals), tangents[0])
batching.primitive_batchers[_nan_if_nonfinite_p] = _batched_test

_old_if_nan_p = _primitive("optaxext_old_if_nan", _old_if_nan, _old_if_nan_last)
ad.primitive_jvps[_old_if_nan_p] = _select_jvp
batching.primitive_batchers[_old_if_nan_p] = _batched_select
