"""A checkpoint holds no stacks, so that `fuse` can be added, removed or resized."""

from typing import Any

import jax

from optaxext._tree.states import find, replace
from optaxext._wrappers.fuse.state import FuseState, fuse_like, unfuse
from optaxext.checkpoint._hosts import to_numpy
from optaxext.checkpoint._values import is_abstract, is_key


def without_stacks(tree: Any) -> Any:
    """`tree` as it would be without `fuse`. Stacks are cut up on the host, where a slice needs no compiling."""
    while find(tree, FuseState):
        tree = _unfuse_outermost(tree)
    return tree


def stacked_like(like: Any, unfused: Any) -> Any:
    """The inverse of `without_stacks`. The stacks are still on the host."""
    if not find(like, FuseState):
        return unfused
    return fuse_like(like, stacked_like(_unfuse_outermost(like), unfused))


def _unfuse_outermost(tree: Any) -> Any:
    return unfuse(replace(tree, FuseState, lambda state: state._replace(stacks=jax.tree.map(_on_host, state.stacks))))


def _on_host(stack: Any) -> Any:
    if is_abstract(stack):
        return jax.ShapeDtypeStruct(stack.shape, stack.dtype)
    return stack if is_key(stack) else to_numpy(stack)
