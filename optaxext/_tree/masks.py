"""Which leaves a setting such as weight decay acts on: a selector, or a tree of booleans matched by path."""

import inspect
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from optaxext._tree.boxes import unbox
from optaxext._tree.checks import is_traced
from optaxext._tree.paths import Leaves, lookup_by_prefix, quote_paths
from optaxext._tree.selectors import is_selector, require_match, select


def check_mask(name: str, mask: Any) -> None:
    """Requires None, a selector, a tree of booleans or, as Optax takes, a function from parameters to such a tree."""
    if not (mask is None or _is_flag_tree(mask) or is_selector(mask)):
        raise ValueError(f'{name} must be a selector or a tree of booleans, got {mask!r}. Pass "**/kernel", say.')


def require_mask_fits(name: str, mask: Any, params: Leaves) -> None:
    """Raises if a selector matches nothing, or a tree misses a parameter."""
    if mask is not None and not _is_flag_tree(mask) and not _takes_one_argument(mask):
        require_match(name, mask, params.selectable)
    mask_flags(name, mask, params)


def masked_paths(name: str, mask: Any, params: Leaves) -> set[str]:
    """Finds the paths that `mask` selects, where it must take or leave each leaf whole."""
    flags = mask_flags(name, mask, params)
    if partial := [path for path, flag in flags.items() if flag is not True]:
        raise ValueError(f"{name} has an array of flags for {quote_paths(partial)}. Give each one True or False.")
    return set(flags)


def mask_flags(name: str, mask: Any, params: Leaves) -> dict[str, Any]:
    """Maps each path that `mask` selects to True, or to an array of flags, such as one for each expert of a stack."""
    if mask is None or not params.arrays:
        return dict.fromkeys(params.arrays, True)
    if _is_flag_tree(mask):
        return _flagged(name, mask, params.arrays)
    if _takes_one_argument(mask):
        flags = mask(jax.tree.unflatten(params.treedef, params.nodes.values()))
        if isinstance(flags, bool) and "" not in params.nodes:
            raise ValueError(
                f"{name} takes one argument, so it gets all the parameters and must return a tree, but it returned "
                f"{flags}. To judge each path, write lambda path, leaf: ..."
            )
        return _flagged(name, flags, params.arrays)
    return dict.fromkeys(select(mask, params.arrays), True)


def spread_flags(name: str, path: str, flags: Any, shape: tuple[int, ...], stack: tuple[int, ...]) -> jax.Array:
    """Reshapes a leaf's `flags` to broadcast against it. They cover its stack axes, or else its first ones."""
    flags = jnp.asarray(flags, bool)
    axes = stack if flags.shape == tuple(shape[axis] for axis in stack) else range(flags.ndim)
    if flags.ndim > len(shape) or any(size not in (1, shape[a]) for size, a in zip(flags.shape, axes, strict=True)):
        raise ValueError(
            f'{name} has flags of shape {flags.shape} for "{path}" of shape {shape}. Pass one flag for the leaf, '
            "or one for each slice of the axis that Axes(stack=...) names."
        )
    return jnp.expand_dims(flags, [axis for axis in range(len(shape)) if axis not in axes])


def _flagged(name: str, tree: Any, params: Mapping[str, Any]) -> dict[str, Any]:
    nodes = Leaves.of(tree).nodes

    def flag_at(path: str) -> Any:
        listed: list[Any] = []  # a list of flags in a leaf's place has been flattened to "path/0", "path/1", ...
        while f"{path}/{len(listed)}" in nodes:
            listed.append(nodes[f"{path}/{len(listed)}"])
        return np.array(listed) if listed else unbox(lookup_by_prefix(nodes, path))

    flags = {path: flag_at(path) for path in params}
    if absent := [path for path, flag in flags.items() if flag is None]:
        raise ValueError(f"{name} says nothing about {quote_paths(absent)}. Give every parameter True or False.")
    selected = {}
    for path, flag in flags.items():
        if is_traced(flag) or np.ndim(flag):
            selected[path] = flag
        elif flag:
            selected[path] = True
    return selected


def _is_flag_tree(mask: Any) -> bool:
    """Whether `mask` is a tree of booleans. Ask this first, since an Equinox module of booleans is callable too."""
    flags = jax.tree.leaves(mask)
    return bool(flags) and all(isinstance(flag, bool) or getattr(flag, "dtype", None) == np.bool_ for flag in flags)


def _takes_one_argument(mask: Any) -> bool:
    if not callable(mask):
        return False
    try:
        inspect.signature(mask).bind(None, None)
    except TypeError:
        return True
    return False
