"""The state of any optimizer, with its shardings, from a trace of `init` that allocates nothing.

Along Explicit mesh axes a sharding is part of an array's type, and follows it through `zeros_like`, `stack` and the
rest. So `init` is traced on a copy of the mesh whose axes are all Explicit.
"""

import contextlib
import itertools
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
from jax.sharding import AbstractMesh, AxisType, NamedSharding, PartitionSpec

from optaxext._inspect.owners import owners
from optaxext._inspect.placement import AnyMesh, context_mesh, is_split, placed_arrays
from optaxext._protocol.inputs import as_transformation
from optaxext._tree import scope
from optaxext._tree.boxes import rebox
from optaxext._tree.paths import Leaves

Structs = Mapping[str, jax.ShapeDtypeStruct]

# Part of jit's cache key. A jitted `init` that was served from the cache would take no notes.
_trace_number = jax.make_user_context()
_numbers = itertools.count()


class TracedInit(NamedTuple):
    """`arrays` lie on the user's `meshes`, and the abstract `state` on their Explicit copies."""

    arrays: Structs
    meshes: list[AnyMesh]
    state: Any
    notes: dict[str, dict[str, Any]]


def trace_init(owner: str, tx: Any, params: Any) -> TracedInit:
    """Traces `tx.init` on parameters that may be sharded, abstract or boxed."""
    init, leaves = as_transformation("tx", tx).init, Leaves.of(params)
    arrays = placed_arrays(leaves)
    _require_arrays(owner, params, arrays)
    meshes = list(dict.fromkeys(leaf.sharding.mesh for leaf in arrays.values() if leaf.sharding is not None))
    if not meshes and (context := context_mesh()) is not None:
        meshes = [context]
    # `fuse` picks its buckets from the true shardings, and must not take the Explicit copies for those.
    with scope.whole_tree(arrays):
        traces = [_trace_on(mesh, init, params, arrays) for mesh in meshes] or [_trace(init, leaves, arrays)]
    states = (state for state, _ in traces)
    state = jax.tree.map(lambda *same: next(filter(is_split, same), same[0]), *states)
    return TracedInit(arrays, meshes, state, traces[0][1])


def explicit_copy(mesh: AnyMesh) -> AbstractMesh:
    return mesh.abstract_mesh.update_axis_types(dict.fromkeys(mesh.axis_names, AxisType.Explicit))


def _trace_on(mesh: AnyMesh, init: Any, params: Any, arrays: Structs) -> tuple[Any, Any]:
    """Leaves that lie on another mesh, or on none, count as replicated."""
    explicit, leaves = explicit_copy(mesh), Leaves.of(params)

    def typed(leaf: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
        spec = leaf.sharding.spec if leaf.sharding is not None and leaf.sharding.mesh == mesh else PartitionSpec()
        return leaf.update(sharding=NamedSharding(explicit, spec))

    copies = {path: typed(leaf) for path, leaf in arrays.items()}
    # Explicit types refuse some operations, such as flattening a split array, with errors of many classes.
    # A fault of `init` itself comes again in the plain trace.
    with contextlib.suppress(Exception), jax.sharding.use_abstract_mesh(explicit):
        return _trace(init, leaves, copies)
    state, notes = _trace(init, leaves, {path: leaf.update(sharding=None) for path, leaf in arrays.items()})
    return _sharded_by_shape(state, owners(state, params), copies), notes


def _trace(init: Any, leaves: Leaves, arrays: Structs) -> tuple[Any, Any]:
    def init_on(tracers: Mapping[str, jax.Array]) -> Any:
        nodes = [rebox(node, tracers[path]) if path in tracers else node for path, node in leaves.nodes.items()]
        return init(jax.tree.unflatten(leaves.treedef, nodes))

    with _trace_number(next(_numbers)), scope.taking_notes() as notes:
        return jax.eval_shape(init_on, arrays), notes


def _sharded_by_shape(state: Any, owner_paths: list[str | None], arrays: Structs) -> Any:
    """An array that has its parameter's shape is split as that is, and any other is not split."""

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
