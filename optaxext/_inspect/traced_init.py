"""The state of any optimizer, with its shardings, from a trace of `init` that allocates nothing.

Along Explicit mesh axes a sharding is part of an array's type, and follows it through `zeros_like`, `stack` and the
rest. So `init` is traced on a copy of the mesh whose axes are all Explicit.
"""

import contextlib
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
from jax.sharding import AbstractMesh, AxisType, NamedSharding, PartitionSpec

from optaxext._inspect.owners import owners
from optaxext._inspect.placement import AnyMesh, context_mesh, is_split, placed_arrays
from optaxext._protocol.descriptions import is_packed, outermost, repack, unpack
from optaxext._protocol.notes import Note, collecting_notes
from optaxext._protocol.wrapping import as_transformation
from optaxext._tree.boxes import rebox
from optaxext._tree.paths import Leaves
from optaxext._wrappers.fuse.stacks import abstract, explicit_spec

Structs = Mapping[str, jax.ShapeDtypeStruct]


class TracedInit(NamedTuple):
    """`arrays` lie on the user's `meshes`, and the abstract `state` on their Explicit copies."""

    arrays: Structs
    meshes: list[AnyMesh]
    state: Any
    notes: list[Note]
    on_host: list[bool]  # for each leaf of the state


def trace_init(owner: str, tx: Any, params: Any) -> TracedInit:
    """Traces `tx.init` on parameters that may be sharded, abstract or boxed."""
    init, leaves = as_transformation("tx", tx).init, Leaves.of(params)
    arrays = placed_arrays(leaves)
    _require_arrays(owner, params, arrays)
    meshes = list(dict.fromkeys(leaf.sharding.mesh for leaf in arrays.values() if leaf.sharding is not None))
    if not meshes and (context := context_mesh()) is not None:
        meshes = [context]
    # The layout of a packed state follows the shardings that `init` would really see, not the Explicit copies.
    with collecting_notes() as notes:
        traced = _trace(init, leaves, {path: _as_traced(leaf) for path, leaf in arrays.items()})
    like = traced.out_info
    on_host = [getattr(aval, "memory_space", None) == jax.memory.Space.Host for aval in traced.jaxpr.out_avals]
    states = [_trace_on(mesh, init, params, arrays, like) for mesh in meshes] or [like]
    state = jax.tree.map(lambda *same: next(filter(is_split, same), same[0]), *states)
    return TracedInit(arrays, meshes, state, notes, on_host)


def explicit_copy(mesh: AnyMesh) -> AbstractMesh:
    return mesh.abstract_mesh.update_axis_types(dict.fromkeys(mesh.axis_names, AxisType.Explicit))


def _trace_on(mesh: AnyMesh, init: Any, params: Any, arrays: Structs, like: Any) -> Any:
    """Traces `init` on an Explicit copy of `mesh`. Leaves on another mesh, or on none, count as replicated."""
    explicit, leaves = explicit_copy(mesh), Leaves.of(params)

    def typed(leaf: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
        spec = leaf.sharding.spec if leaf.sharding is not None and leaf.sharding.mesh == mesh else PartitionSpec()
        return leaf.update(sharding=NamedSharding(explicit, spec))

    copies = {path: typed(leaf) for path, leaf in arrays.items()}
    # Explicit types refuse some operations, such as flattening a split array, with errors of many classes.
    with contextlib.suppress(Exception), jax.sharding.use_abstract_mesh(explicit):
        return _trace(lambda tree: _packed_like(like, init(tree)), leaves, copies).out_info
    return _sharded_by_shape(like, owners(like, params), copies)


def _packed_like(like: Any, state: Any) -> Any:
    return repack(like, unpack(state)) if outermost(like, is_packed) else state


def _as_traced(leaf: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
    """Returns `leaf` with only the part of its sharding that a trace sees, on a mesh without devices."""
    return abstract(leaf) if explicit_spec(leaf) else leaf.update(sharding=None)


def _trace(init: Any, leaves: Leaves, arrays: Structs) -> jax.stages.Traced:
    def init_on(tracers: Mapping[str, jax.Array]) -> Any:
        nodes = [rebox(node, tracers[path]) if path in tracers else node for path, node in leaves.nodes.items()]
        return init(jax.tree.unflatten(leaves.treedef, nodes))

    return jax.jit(init_on).trace(arrays)


def _sharded_by_shape(state: Any, owner_paths: list[str | None], arrays: Structs) -> Any:
    """Splits each array that has its parameter's shape as that parameter is split, and leaves the others whole."""

    def sharded(leaf: jax.ShapeDtypeStruct, path: str | None) -> jax.ShapeDtypeStruct:
        param = None if path is None else arrays.get(path)
        return leaf.update(sharding=param.sharding if param is not None and param.shape == leaf.shape else None)

    leaves, treedef = jax.tree.flatten(state)
    return jax.tree.unflatten(treedef, map(sharded, leaves, owner_paths))


def _require_arrays(owner: str, params: Any, arrays: Structs) -> None:
    if not arrays and jax.tree.leaves(params):
        raise ValueError(
            f"{owner} needs parameters, but params holds only leaves such as {jax.tree.leaves(params)[0]!r:.80}. "
            "Pass the tree that tx.init takes: arrays, or jax.ShapeDtypeStructs."
        )
