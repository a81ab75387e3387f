"""A checkpoint holds every state unpacked, so that `fuse` can be added, removed or resized."""

from collections.abc import Mapping
from typing import Any

import jax

from optaxext._protocol.descriptions import description_of, is_packed, outermost, repack, unpack
from optaxext.checkpoint._hosts import to_numpy
from optaxext.checkpoint._keys import Key, Keyed
from optaxext.checkpoint._values import is_abstract, is_key, place


def without_stacks(tree: Any) -> Any:
    """`tree` as it would be without `fuse`. Stacks are cut up on the host, where a slice needs no compiling."""
    return without_stacks(_unpack_outermost(tree)) if outermost(tree, is_packed) else tree


def filled_in(like: Any, unpacked: Keyed, values: Mapping[Key, Any]) -> Any:
    """`like`, holding the values for its unpacked form, each with the type and the sharding of its leaf."""
    tree = _stacked_like(like, unpacked.holding(values))
    return jax.tree.map(lambda own, value: own if callable(own) else place(own, value), like, tree)


def _stacked_like(like: Any, unpacked: Any) -> Any:
    """The inverse of `without_stacks`. The stacks are still on the host."""
    return repack(like, _stacked_like(_unpack_outermost(like), unpacked)) if outermost(like, is_packed) else unpacked


def _unpack_outermost(tree: Any) -> Any:
    def fetched(node: Any) -> Any:
        own = [field for field in node._fields if field not in description_of(node).inner]
        return node._replace(**{field: jax.tree.map(_on_host, getattr(node, field)) for field in own})

    return unpack(jax.tree.map(lambda node: fetched(node) if is_packed(node) else node, tree, is_leaf=is_packed))


def _on_host(stack: Any) -> Any:
    if is_abstract(stack):
        return jax.ShapeDtypeStruct(stack.shape, stack.dtype)
    return stack if is_key(stack) else to_numpy(stack)
