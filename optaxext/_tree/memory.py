"""Arrays in host memory. JAX refuses to compute with one of those and an array on the device at once."""

from typing import Any

import jax


def is_on_host(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array) and jax.typeof(leaf).memory_space == jax.memory.Space.Host


def on_device(leaf: Any) -> Any:
    return jax.device_put(leaf, jax.memory.Space.Device) if is_on_host(leaf) else leaf


def placed_like(old: Any, new: Any) -> Any:
    """Moves `new` to host memory if `old` is there."""
    return jax.device_put(new, jax.memory.Space.Host) if is_on_host(old) and not is_on_host(new) else new
