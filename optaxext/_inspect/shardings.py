"""The shardings of an optimizer's state, from those of its parameters."""

from typing import Any

import jax
import optax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from optaxext._inspect.placement import is_split
from optaxext._inspect.traced_init import TracedInit, explicit_copy, trace_init
from optaxext._tree.checks import is_traced


def state_shardings(tx: optax.GradientTransformation, params: Any) -> Any:
    """A tree like `tx.init(params)` that holds a sharding for each array. It allocates nothing.

    A moment is split as its parameter is, a factor as the axes that it keeps are, and a counter is replicated.
    So is whatever Optax makes from a shape alone, such as the moments of `optax.adafactor`. If an `init` cannot be
    traced on Explicit axes, as `optax.flatten`'s cannot, only arrays of their parameter's shape are split.

    ```python
    import jax, jax.numpy as jnp, optaxext as ox

    mesh = jax.make_mesh((jax.device_count(),), ("data",))
    params = {"kernel": jax.device_put(jnp.ones((256, 128)), jax.NamedSharding(mesh, jax.P("data", None)))}
    tx = ox.adafactor(1e-2)
    state = jax.jit(tx.init, out_shardings=ox.state_shardings(tx, params))(params)
    ```

    Args:
        tx: Any Optax transformation.
        params: Arrays or `jax.ShapeDtypeStruct`s, on a mesh with Auto or Explicit axes. An abstract leaf that is not
            split follows its Flax partitioning metadata, under `jax.set_mesh`. Any other leaf without a mesh counts
            as replicated. If there is no mesh at all, the state goes on the parameters' one device.

    Returns:
        The tree of shardings, as `out_shardings` of `jax.jit(tx.init)` takes it.
    """
    if any(map(is_traced, jax.tree.leaves(params))):
        raise ValueError(
            "state_shardings got traced params, and jit hides their Auto shardings. Call it outside jit, on arrays "
            "or on jax.ShapeDtypeStructs."
        )
    traced = trace_init("state_shardings", tx, params)
    _require_same_devices(traced)
    replicated = NamedSharding(traced.meshes[0], PartitionSpec()) if traced.meshes else _one_device(params)
    originals = {explicit_copy(mesh): mesh for mesh in reversed(traced.meshes)}

    def sharding_of(leaf: jax.ShapeDtypeStruct) -> jax.sharding.Sharding:
        return NamedSharding(originals[leaf.sharding.mesh], leaf.sharding.spec) if is_split(leaf) else replicated

    shardings, treedef = jax.tree.flatten(jax.tree.map(sharding_of, traced.state))
    placed = zip(shardings, traced.on_host, strict=True)
    return jax.tree.unflatten(
        treedef, [own.with_memory_kind("pinned_host") if on_host else own for own, on_host in placed]
    )


def _one_device(params: Any) -> jax.sharding.Sharding:
    shardings = (getattr(leaf, "sharding", None) for leaf in jax.tree.leaves(params))
    return next(filter(None, shardings), None) or jax.device_put(0).sharding


def _require_same_devices(traced: TracedInit) -> None:
    """Raises if the parameters lie on meshes of different devices."""
    paths_by_devices: dict[frozenset[Any], str] = {}
    for path, leaf in traced.arrays.items():
        if leaf.sharding is not None and isinstance(leaf.sharding.mesh, Mesh):
            paths_by_devices.setdefault(frozenset(leaf.sharding.mesh.devices.flat), path)
    if len(paths_by_devices) > 1:
        first, second, *_ = paths_by_devices.values()
        raise ValueError(
            f'"{first}" and "{second}" lie on different devices, so no jitted step can take both. '
            "Put the parameters on one mesh, or give each part an optimizer of its own."
        )
