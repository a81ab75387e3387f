"""A step's arguments as users have them: with leaves that are no arrays, and with arrays that cannot be donated."""

import abc
import dataclasses
import sys
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from optaxext._tree.paths import key_name, quote_paths

_ARRAYS = jax.Array | np.ndarray | np.generic | jax.ShapeDtypeStruct


class StepCall(NamedTuple):
    step: Any
    params: Any
    state: Any
    args: Sequence[Any]
    keywords: Mapping[str, Any]


class Adapter(abc.ABC):
    """A step that takes a framework's own objects."""

    @abc.abstractmethod
    def adapted(self, model: Any, optimizer: Any, /, *args: Any, **extra: Any) -> StepCall:
        """Returns the call of a functional `train_step` that this step makes for these arguments."""


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Static:
    """Takes a leaf that is no array through `jit`. Its type counts, since 1 == True."""

    value: Any
    kind: type


def with_statics(params: Any) -> Any:
    """Wraps the leaves that are no arrays in `Static`. Returns `params` itself if it has none.

    Python's floats count as arrays, except in an Equinox module, where they are settings.
    """
    leaves = jax.tree.leaves(params)
    examples = dict(zip(map(type, leaves), leaves, strict=True))  # one of each type, since every call tests them
    static_types = {kind for kind, leaf in examples.items() if not isinstance(leaf, _ARRAYS)}
    if not static_types or (static_types <= {float, complex} and not _is_equinox_module(params)):
        return params
    return jax.tree.map(lambda leaf: Static(leaf, type(leaf)) if type(leaf) in static_types else leaf, params)


def without_statics(params: Any) -> Any:
    return jax.tree.map(lambda leaf: leaf.value if _is_static(leaf) else leaf, params, is_leaf=_is_static)


def with_static_modules(args: Any) -> Any:
    """Applies `with_statics` to each Equinox module in `args` that holds a function or a text, as a teacher may."""
    if "equinox" not in sys.modules:
        return args
    if not any(map(_needs_statics, jax.tree.leaves(args, _is_equinox_module))):
        return args
    return jax.tree.map(
        lambda node: with_statics(node) if _needs_statics(node) else node, args, is_leaf=_is_equinox_module
    )


def _needs_statics(node: Any) -> bool:
    return _is_equinox_module(node) and any(callable(leaf) or isinstance(leaf, str) for leaf in jax.tree.leaves(node))


def _is_equinox_module(node: Any) -> bool:
    equinox = sys.modules.get("equinox")
    return equinox is not None and isinstance(node, equinox.Module)


def without_static_modules(args: Any) -> Any:
    return without_statics(args) if any(map(_is_static, jax.tree.leaves(args, _is_static))) else args


def trainable(params: Any) -> Any:
    """Returns `params` with None in the place of each leaf that has no gradient."""
    return jax.tree.map(lambda leaf: leaf if is_trained(leaf) else None, params, is_leaf=_is_static)


def with_trained(params: Any, trained: Any) -> Any:
    """Returns `params` with its trainable leaves taken from `trained`. This undoes `trainable`."""
    new = iter(jax.tree.leaves(trained))
    return jax.tree.map(lambda leaf: next(new) if is_trained(leaf) else leaf, params)


def is_trained(leaf: Any) -> bool:
    return not _is_static(leaf) and bool(jnp.issubdtype(jax.typeof(leaf).dtype, jnp.inexact))


def _is_static(node: Any) -> bool:
    return isinstance(node, Static)


def refuse_deleted(named: dict[str, Any]) -> None:
    deleted = []
    for keys, leaf in jax.tree.leaves_with_path(named):
        if _is_concrete(leaf) and leaf.is_deleted():
            deleted.append("/".join(map(key_name, keys)))
    if deleted:
        raise ValueError(
            f"{quote_paths(deleted)}: the array was donated to an earlier call, which overwrote it. Pass the params "
            "and state that the step returned. To keep the old ones, copy them first or pass donate=False."
        )


def unshared(donated: Any, others: Sequence[Any]) -> Any:
    """Copies each array of `donated` whose memory another argument has too, since XLA cannot donate such an array.

    Returns `donated` itself if there is none.
    """
    seen = set()
    for leaf in jax.tree.leaves(others):
        seen.update(_addresses(leaf))
    leaves, structure = jax.tree.flatten(donated)
    is_changed = False
    for at, leaf in enumerate(leaves):
        addresses = _addresses(leaf)
        if not seen.isdisjoint(addresses):
            leaves[at], is_changed = jnp.copy(leaf), True
        seen.update(addresses)
    return jax.tree.unflatten(structure, leaves) if is_changed else donated


def _is_concrete(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array) and not isinstance(leaf, jax.core.Tracer)


def _addresses(leaf: Any) -> list[Any]:
    if not _is_concrete(leaf) or not leaf.size:
        return []
    return [(shard.device, shard.data.unsafe_buffer_pointer()) for shard in leaf.addressable_shards]
