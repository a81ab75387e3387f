"""State that is laid out across devices as its parameter is, and the types that `shard_map` adds."""

import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding, PartitionSpec
from jax.typing import DTypeLike

from optaxext._program.barriers import varying_axes
from optaxext._program.marks import Label, mark
from optaxext._tree.boxes import box_like, unbox
from optaxext._tree.checks import is_traced


def zeros_for(param: Any, dtype: DTypeLike, kept_axes: Sequence[int] | None = None) -> Any:
    """Makes zeros for the `kept_axes` of a boxed or bare parameter, with their sharding and their Flax metadata."""
    array = unbox(param)
    shape = jnp.shape(array)
    kept = range(len(shape)) if kept_axes is None else kept_axes
    if is_traced(array):
        dropped = tuple(axis for axis in range(len(shape)) if axis not in kept)
        return box_like(param, _zeros_sharded_as(False, array, jnp.dtype(dtype), dropped), kept)
    zeros = jnp.zeros([shape[axis] for axis in kept], dtype, **_placement(array, kept))
    return box_like(param, make_varying(zeros, varying_axes(array)), kept)


def zero_update(leaf: jax.Array, dtype: DTypeLike) -> jax.Array:
    """Makes zeros that are sharded as `leaf` is. Along Auto axes, jit would put plain zeros whole on every device."""
    if not is_traced(leaf):
        return jnp.zeros_like(leaf, dtype)
    return mark(_zeros_sharded_as(False, leaf, jnp.dtype(dtype), ()), Label.ZERO)


@functools.partial(jax.jit, static_argnums=(2, 3))
def _zeros_sharded_as(never: jax.Array, leaf: jax.Array, dtype: DTypeLike, dropped: tuple[int, ...]) -> jax.Array:
    """Makes zeros that seem to depend on `leaf`. XLA folds the flag only after it has propagated shardings."""
    values = leaf.real.astype(dtype)
    return jnp.where(never, jnp.sum(values, dropped, dtype) if dropped else values, 0)


def abstract(array: Any, first: int = 0) -> jax.ShapeDtypeStruct:
    """Returns the type of `array` as a trace sees it, from its `first` axis on."""
    kind = jax.typeof(array)
    sharding = kind.sharding.update(spec=PartitionSpec(*kind.sharding.spec[first:]))
    return jax.ShapeDtypeStruct(
        kind.shape[first:],
        kind.dtype,
        sharding=None if sharding.mesh.empty else sharding,
        weak_type=kind.weak_type,
        manual_axis_type=kind.manual_axis_type,
    )


def make_varying(leaf: Any, axes: Iterable[Any]) -> Any:
    """Types `leaf` as differing between devices along `axes` too."""
    missing = tuple(frozenset(axes) - varying_axes(leaf))
    return jax.lax.pcast(leaf, missing, to="varying") if missing else leaf


def refuse_split(owner: str, grads: Mapping[str, Any], params: Mapping[str, Any] | None, replicas: Any = ()) -> None:
    """Raises if `shard_map` has split a parameter: a statistic of one shard is not that of the whole."""
    if not jax.sharding.get_abstract_mesh().manual_axes:
        return
    for path, grad in grads.items():
        split = varying_axes(grad) & varying_axes((params or grads)[path]) - frozenset(replicas)
        if split:
            raise ValueError(
                f'{owner} needs the whole of "{path}", but shard_map splits it along {sorted(map(str, split))}. '
                "Call update outside shard_map: under jit, sharded arrays work as they are. If every device holds "
                "a whole copy, average the gradients with lax.pmean first."
            )


def _placement(array: Any, kept: Sequence[int]) -> dict[str, Any]:
    """An abstract array's Explicit shardings are part of its type. Its Auto ones may have no devices behind them."""
    sharding = getattr(array, "sharding", None)
    if not isinstance(sharding, NamedSharding) or sharding.mesh.empty:
        return {}
    spec = PartitionSpec(*(sharding.spec[axis] if axis < len(sharding.spec) else None for axis in kept))
    if isinstance(array, jax.Array):
        return {"device": sharding.update(spec=spec)}
    return {"out_sharding": sharding.update(spec=spec)} if sharding.mesh.are_all_axes_explicit else {}
