"""Describes a step's arguments as if they lay on other devices, for `describe_step(device=...)`."""

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding

from optaxext._step.cards import card_devices, card_named
from optaxext._step.tracing import Call
from optaxext._step.whole_step import sharding_of


@dataclasses.dataclass(frozen=True)
class Relocation:
    """The devices that take the place of a call's own.

    Attributes:
        devices: As many as the call's mesh has.
        default: The sharding of an array that lies on no mesh.
    """

    devices: tuple[Any, ...]
    default: jax.sharding.Sharding

    @classmethod
    def to(cls, device: Any, call: Call) -> "Relocation":
        """Finds devices for `call`. `device` is the name of a card, or one of JAX's devices."""
        meshes: list[Any] = [jax.sharding.get_abstract_mesh()]
        for sharding in map(sharding_of, jax.tree.leaves(call.traced)):
            if isinstance(sharding, NamedSharding):
                meshes.append(sharding.mesh)
        mesh = max(meshes, key=lambda mesh: mesh.size)
        devices = _devices_like(device, max(mesh.size, 1))
        if mesh.empty:
            return cls(devices, jax.sharding.make_single_device_sharding(devices[0]))
        return cls(devices, NamedSharding(_mesh_of(devices, mesh), jax.P()))

    def moved(self, call: Call) -> Call:
        """Returns `call` with abstract arguments on the new devices."""
        leaves = [self._abstract(leaf) for leaf in jax.tree.leaves(call.traced)]
        options = dataclasses.replace(
            call.options, out_shardings=jax.tree.map(self._sharding, call.options.out_shardings)
        )
        return dataclasses.replace(call.on(leaves), options=options, device=self.devices[0])

    @contextlib.contextmanager
    def current_mesh(self) -> Iterator[None]:
        """Replaces the mesh of a surrounding `jax.set_mesh`, whose devices would clash with the arguments'."""
        current = jax.sharding.get_abstract_mesh()
        with contextlib.nullcontext() if current.empty else jax.set_mesh(_mesh_of(self.devices, current)):
            yield

    def _abstract(self, leaf: Any) -> jax.ShapeDtypeStruct:
        kind, sharding = jax.typeof(leaf), self._sharding(sharding_of(leaf))
        return jax.ShapeDtypeStruct(kind.shape, kind.dtype, sharding=sharding, weak_type=kind.weak_type)

    def _sharding(self, old: Any) -> Any:
        if isinstance(old, jax.P):  # it refers to the current mesh
            return old
        new = self.default
        if isinstance(old, NamedSharding) and old.mesh.size == len(self.devices):
            new = NamedSharding(_mesh_of(self.devices, old.mesh), old.spec)
        is_offloaded = getattr(old, "memory_kind", None) == "pinned_host"
        return new.with_memory_kind("pinned_host") if is_offloaded else new


def _devices_like(device: Any, count: int) -> tuple[Any, ...]:
    if isinstance(device, str):
        return tuple(card_devices(card_named(device), count))
    if not isinstance(device, jax.Device):
        raise ValueError(f'device must be a name or a jax.Device, got {device!r}. Pass "h100", say.')
    if count > 1:
        raise ValueError(
            f"device is one jax.Device, but the arguments lie on a mesh of {count}. Pass a card's name, such as "
            '"h100", or leave device out and shard the arguments over the devices that you mean.'
        )
    return (device,)


def _mesh_of(devices: tuple[Any, ...], like: Any) -> Mesh:
    return Mesh(np.array(devices).reshape(like.axis_sizes), like.axis_names, axis_types=like.axis_types)
