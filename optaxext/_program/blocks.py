"""One block of an axis. A block keeps the axis, so an op's axis numbers stay right."""

import contextlib
import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax


@dataclasses.dataclass(frozen=True)
class Block:
    """`size` of the `length` equal units of an axis, from unit `start` on.

    With several `shards`, the axis is first split into so many parts, and the block has those units of each. So a block
    of a sharded axis is sharded alike, and no data moves between devices.
    """

    start: Any
    size: int
    length: int
    shards: int = 1

    def extent(self, entries: int) -> int:
        """The block's share of an axis of so many `entries`."""
        return entries * self.size // self.length

    def shape(self, whole: tuple[int, ...], axis: int) -> tuple[int, ...]:
        return (*whole[:axis], self.extent(whole[axis]), *whole[axis + 1 :])

    def offset(self, entries: int) -> Any:
        """Where the block starts in each shard."""
        unit = entries // (self.shards * self.length)
        return self.start if unit == 1 else self.start * unit

    def on_current_mesh(self) -> "Block":
        """An op with an `out_sharding` is traced on the mesh with Auto axes, and its operands must be too."""
        mesh, own = jax.sharding.get_abstract_mesh(), jax.typeof(self.start).sharding.mesh
        if mesh.empty or own.empty or own == mesh:
            return self
        return dataclasses.replace(self, start=jax.reshard(self.start, jax.NamedSharding(mesh, jax.P())))

    def read(self, array: Any, axis: int) -> jax.Array:
        entries, inner = array.shape[axis], axis + (self.shards > 1)
        with on_mesh_of(array):
            size = self.extent(entries) // self.shards
            parts = self._split(array, axis)
            start = self.on_current_mesh().offset(entries)
            block = lax.dynamic_slice_in_dim(parts, start, size, inner, allow_negative_indices=False)
            return self._joined(block, axis)

    def write(self, array: jax.Array, block: jax.Array, axis: int) -> jax.Array:
        with on_mesh_of(array):
            start, inner = self.on_current_mesh().offset(array.shape[axis]), axis + (self.shards > 1)
            parts = self._split(array, axis), self._split(block, axis)
            return self._joined(
                lax.dynamic_update_slice_in_dim(*parts, start, inner, allow_negative_indices=False), axis
            )

    def to_whole(self, local: jax.Array, entries: int) -> jax.Array:
        """The positions along the whole axis of the `local` positions along the block."""
        offset, size = jnp.asarray(self.offset(entries), local.dtype), self.extent(entries) // self.shards
        return local + offset if self.shards == 1 else local // size * (entries // self.shards) + local % size + offset

    def to_local(self, whole: jax.Array, entries: int) -> jax.Array:
        """The inverse of `to_whole`. A position outside the block becomes the first one past its end."""
        shard, size = entries // self.shards, self.extent(entries) // self.shards
        within = whole % shard - jnp.asarray(self.offset(entries), whole.dtype)
        is_inside = (whole >= 0) & (whole < entries) & (within >= 0) & (within < size)
        return jnp.where(is_inside, whole // shard * size + within, self.extent(entries))

    def _split(self, array: Any, axis: int) -> Any:
        if self.shards == 1:
            return array
        spec, shape = jax.typeof(array).sharding.spec, array.shape
        split = (*shape[:axis], self.shards, shape[axis] // self.shards, *shape[axis + 1 :])
        return _reshaped(array, split, (*spec[: axis + 1], None, *spec[axis + 1 :]))

    def _joined(self, array: jax.Array, axis: int) -> jax.Array:
        if self.shards == 1:
            return array
        spec, shape = jax.typeof(array).sharding.spec, array.shape
        joined = (*shape[:axis], shape[axis] * shape[axis + 1], *shape[axis + 2 :])
        return _reshaped(array, joined, (*spec[: axis + 1], *spec[axis + 2 :]))


def on_mesh_of(array: Any) -> contextlib.AbstractContextManager[Any]:
    """An array may have a mesh although none was set."""
    mesh = (array if isinstance(array, jax.core.ShapedArray) else jax.typeof(array)).sharding.mesh
    return contextlib.nullcontext() if mesh.empty else jax.sharding.use_abstract_mesh(mesh)


def _reshaped(array: Any, shape: tuple[int, ...], spec: tuple[Any, ...]) -> jax.Array:
    return lax.reshape(array, shape, out_sharding=jax.P(*spec) if any(spec) else None)
