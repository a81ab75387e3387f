"""Flax's boxes around an array (`nnx.Variable`, `linen.Partitioned`), handled without importing Flax."""

import sys
from collections.abc import Sequence
from typing import Any

import jax
from jax.sharding import NamedSharding, PartitionSpec

_BOX_CLASSES = (("flax.nnx", "Variable"), ("flax.core.meta", "AxisMetadata"))
_NNX_SHARDING_KEYS = ("out_sharding", "optimizer_sharding", "sharding_names", "sharding")


def is_box(node: Any) -> bool:
    """Whether `node` is a Flax box around one value. A program that never imported Flax has none."""
    for module, name in _BOX_CLASSES:
        if isinstance(node, getattr(sys.modules.get(module), name, ())):
            content = jax.tree.leaves(node, is_leaf=lambda child: child is not node)
            return len(content) == 1 and (content[0] is None or jax.tree_util.all_leaves(content))
    return False


def unbox(node: Any) -> Any:
    """Returns the value in a box, or `node` itself."""
    return next(iter(jax.tree.leaves(node)), None) if is_box(node) else node


def rebox(old: Any, value: Any) -> Any:
    """Puts `value` in the box that `old` has, if it has one."""
    return jax.tree.map(lambda _: value, old) if is_box(old) else value


def rebox_tree(old: Any, new: Any) -> Any:
    """Puts the leaves of `new` in the containers and boxes of `old`."""
    return jax.tree.unflatten(jax.tree.structure(old), jax.tree.leaves(new))


def box_like(param: Any, value: jax.Array, kept_axes: Sequence[int]) -> Any:
    """Gives `value` the partitioning metadata that `param` has for `kept_axes`. It stays bare if there is none."""
    if not is_box(param):
        return value
    box = rebox(param, value)
    if hasattr(param, "get_metadata"):
        metadata = param.get_metadata()
        kept = {key: _keep(metadata[key], kept_axes) for key in _NNX_SHARDING_KEYS if metadata.get(key) is not None}
        if not kept:
            return value
        box.set_metadata(**kept)
        return box
    return box.replace(names=_keep(param.names, kept_axes)) if hasattr(param, "names") else value


def _keep(names: Any, axes: Sequence[int]) -> Any:
    if isinstance(names, NamedSharding):
        return names.update(spec=_keep(names.spec, axes))
    kept = tuple(names[axis] if axis < len(names) else None for axis in axes)
    return PartitionSpec(*kept) if isinstance(names, PartitionSpec) else kept
