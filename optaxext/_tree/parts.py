"""A fused leaf, taken apart along its columns and put together again. `parts` is None for a leaf that stays whole.

The state of a part is keyed as if the leaf were a list of them: "qkv/0", "qkv/1" and so on.
"""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec

from optaxext._tree.axes import Parts
from optaxext._tree.checks import is_traced


def part_shapes(path: str, shape: tuple[int, ...], parts: Parts | None) -> dict[str, tuple[int, ...]]:
    """Maps each part's key in a state to its shape."""
    if parts is None:
        return {path: shape}
    before, after = shape[: parts.axis], shape[parts.axis + 1 :]
    return {f"{path}/{place}".removeprefix("/"): (*before, size, *after) for place, size in enumerate(parts.sizes)}


def path_of_part(key: str) -> str | None:
    """Returns the parameter's path, if `key` may be that of a part."""
    path, _, place = key.rpartition("/")
    return path if place.isdigit() else None


def split(array: Any, parts: Parts | None) -> list[Any]:
    """Cuts `array` into its parts. One that only broadcasts along their axis is repeated.

    Each part is sharded as `array` is, if the devices divide them all.
    """
    if parts is None:
        return [array]
    if array is None or not array.ndim or array.shape[parts.axis] == 1:
        return [array] * len(parts.sizes)
    sharding = _part_sharding(array, parts)
    if isinstance(array, jax.ShapeDtypeStruct):
        return [array.update(shape=shape, sharding=sharding) for shape in part_shapes("", array.shape, parts).values()]
    array = array if sharding is None else _placed(array, sharding)
    bounds = itertools.pairwise(itertools.accumulate(parts.sizes, initial=0))
    slices = [lax.slice_in_dim(array, start, stop, axis=parts.axis) for start, stop in bounds]
    return slices if sharding is None else [_placed(own, sharding) for own in slices]


def join(arrays: Sequence[jax.Array], parts: Parts | None, like: jax.Array) -> jax.Array:
    """Puts the parts together again, which undoes `split(like, parts)`."""
    if parts is None:
        return arrays[0]
    whole, sharding = jnp.concatenate(arrays, parts.axis), jax.typeof(like).sharding
    return whole if jax.typeof(whole).sharding.spec == sharding.spec else jax.sharding.reshard(whole, sharding)


def _part_sharding(array: Any, parts: Parts) -> NamedSharding | None:
    sharding = getattr(jax.typeof(array) if is_traced(array) else array, "sharding", None)
    if not isinstance(sharding, NamedSharding) or not any(sharding.spec):
        return None
    spec = [*sharding.spec, *[None] * (array.ndim - len(sharding.spec))]
    devices = math.prod(sharding.mesh.shape[name] for name in jax.tree.leaves(spec[parts.axis]))
    if any(size % devices for size in parts.sizes):
        spec[parts.axis] = None
    return sharding.update(spec=PartitionSpec(*spec))


def _placed(array: jax.Array, sharding: NamedSharding) -> jax.Array:
    return jax.sharding.reshard(array, sharding) if is_traced(array) else jax.device_put(array, sharding)
