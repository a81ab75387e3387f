"""How `fuse` stores its inner state. The state names its own rows, so it can be unstacked without the optimizer."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax

from optaxext._protocol.descriptions import describes
from optaxext._tree.boxes import rebox, unbox
from optaxext._tree.paths import Leaves
from optaxext._wrappers.fuse.stacks import Row, stack, take


@describes(
    inner=("inner",),
    mirrors=("stacks", "rows"),
    unpack=lambda state: _unstacked(state),
    repack=lambda like, state: write_leaves(like, by_path(state)),
)
class FuseState(NamedTuple):
    """`inner` has None where a leaf lives in a stack. `rows[name]` has a key "<row> <path in inner>" for each."""

    stacks: dict[str, jax.Array]
    rows: dict[str, dict[str, None]]
    inner: Any


def fold(state: Any, stacked: Mapping[str, Sequence[str]]) -> FuseState:
    """Moves the leaves at each of these lists of paths out of `state`, and into one stack."""
    leaves = Leaves.of(state)
    stacks, rows, moved = {}, {}, set[str]()
    for name, paths in stacked.items():
        stacks[name] = stack([unbox(leaves.nodes[path]) for path in paths])
        rows[name] = {f"{row} {path}": None for row, path in enumerate(paths)}
        moved.update(paths)
    rest = [None if path in moved else node for path, node in leaves.nodes.items()]
    return FuseState(stacks, rows, jax.tree.unflatten(leaves.treedef, rest))


def read_leaves(state: FuseState) -> tuple[Any, dict[str, Any]]:
    """The inner state's structure, and its nodes by path: a `Row` for each stacked one, and None for a true None."""
    leaves = Leaves.of(state.inner)
    nodes = dict(leaves.nodes)
    for name, array in state.stacks.items():
        whole = unbox(array)
        nodes.update({path: Row(whole, row) for row, path in enumerate(_row_paths(state, name))})
    return leaves.treedef, nodes


def write_leaves(state: FuseState, values: Mapping[str, Any]) -> FuseState:
    """Writes `values`, an array or a `Row` for each path, in the layout and the boxes of `state`."""
    leaves = Leaves.of(state.inner)
    rest = [node if node is None else rebox(node, take(values[path])) for path, node in leaves.nodes.items()]
    stacks = {
        name: rebox(old, stack([values[path] for path in _row_paths(state, name)]))
        for name, old in state.stacks.items()
    }
    return FuseState(stacks, state.rows, jax.tree.unflatten(leaves.treedef, rest))


def by_path(state: Any) -> dict[str, Any]:
    return {path: unbox(node) for path, node in Leaves.of(state).nodes.items() if node is not None}


def _unstacked(state: FuseState) -> Any:
    treedef, nodes = read_leaves(state)
    return jax.tree.unflatten(treedef, map(take, nodes.values()))


def _row_paths(state: FuseState, name: str) -> list[str]:
    rows = (key.split(" ", 1) for key in state.rows[name])
    return [path for _, path in sorted((int(row), path) for row, path in rows)]
