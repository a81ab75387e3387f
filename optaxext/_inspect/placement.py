"""Where each parameter lives, read from its array or, if that is abstract, from its Flax metadata."""

import sys
from typing import Any

import jax
import numpy as np
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec

from optaxext._tree.boxes import is_box, unbox
from optaxext._tree.checks import is_traced
from optaxext._tree.paths import Leaves

AnyMesh = Mesh | AbstractMesh


def placed_arrays(params: Leaves) -> dict[str, jax.ShapeDtypeStruct]:
    """Returns every array and number of the tree as an abstract array, with its `NamedSharding` or with none."""
    context = context_mesh()
    return {path: _placed(path, node, context) for path, node in params.nodes.items() if _is_array(unbox(node))}


def context_mesh() -> AnyMesh | None:
    """Returns the mesh of an enclosing `jax.set_mesh` or `jax.sharding.use_abstract_mesh`."""
    abstract = jax.sharding.get_abstract_mesh()
    if abstract.empty:
        return None
    try:
        concrete = jax.sharding.get_mesh()
    except ValueError:  # under jit
        return abstract
    return abstract if concrete.empty else concrete


def is_split(leaf: Any) -> bool:
    """Whether the sharding of `leaf` names a mesh axis."""
    sharding = getattr(leaf, "sharding", None)
    return isinstance(sharding, NamedSharding) and any(sharding.spec)


def _is_array(leaf: Any) -> bool:
    return isinstance(leaf, int | float | complex | jax.Array | jax.ShapeDtypeStruct | np.ndarray | np.generic)


def _placed(path: str, node: Any, context: AnyMesh | None) -> jax.ShapeDtypeStruct:
    leaf = unbox(node)
    kind = jax.typeof(leaf)
    typed = kind if is_traced(leaf) else leaf
    sharding = getattr(typed, "sharding", None)
    if not isinstance(sharding, NamedSharding) or sharding.mesh.empty:
        sharding = None
    elif context is not None and sharding.mesh == context.abstract_mesh:
        sharding = sharding.update(mesh=context)
    # `jax.eval_shape` forgets Auto shardings, so the metadata is all that an abstract model has.
    if is_box(node) and not is_split(typed) and (is_traced(leaf) or isinstance(leaf, jax.ShapeDtypeStruct)):
        sharding = _declared_sharding(path, node, sharding.mesh if sharding else context) or sharding
    return jax.ShapeDtypeStruct(kind.shape, kind.dtype, sharding=sharding, weak_type=kind.weak_type)


def _declared_sharding(path: str, box: Any, mesh: AnyMesh | None) -> NamedSharding | None:
    metadata = box.get_metadata() if hasattr(box, "get_metadata") else vars(box)
    names = metadata.get("out_sharding") or metadata.get("names")
    mesh = metadata.get("mesh") or mesh
    if isinstance(names, NamedSharding):
        return names
    if not names or mesh is None:
        return None
    try:
        sharding = NamedSharding(mesh, _mesh_axes(box, names))
        sharding.shard_shape(unbox(box).shape)
    except (ValueError, IndexError) as error:
        raise ValueError(
            f'"{path}" of shape {unbox(box).shape} is partitioned as {names}, which does not fit the mesh '
            f"{dict(mesh.shape)}. Set the mesh, and any logical axis rules, that the model was written for."
        ) from error
    return sharding


def _mesh_axes(box: Any, names: Any) -> PartitionSpec:
    """Has Flax turn the names, which may be logical ones, into mesh axes. It is loaded, since this is its box."""
    if hasattr(box, "get_metadata"):
        return unbox(sys.modules["flax.nnx"].get_partition_spec(box))
    if hasattr(box, "rules"):
        return sys.modules["flax.linen"].logical_to_mesh_axes(names, box.rules)
    return PartitionSpec(*names)
