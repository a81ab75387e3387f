"""Which leaves a setting such as weight decay acts on: a selector, or a tree of booleans matched by path."""

import inspect
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from optaxext._tree.boxes import unbox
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
    masked_paths(name, mask, params)


def masked_paths(name: str, mask: Any, params: Leaves) -> set[str]:
    """The paths that `mask` selects."""
    if mask is None:
        return set(params.arrays)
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
    return select(mask, params.arrays)


def _flagged(name: str, tree: Any, params: Mapping[str, Any]) -> set[str]:
    nodes = Leaves.of(tree).nodes
    flags = {path: unbox(lookup_by_prefix(nodes, path)) for path in params}
    if absent := [path for path, flag in flags.items() if flag is None]:
        raise ValueError(f"{name} says nothing about {quote_paths(absent)}. Give every parameter True or False.")
    return {path for path, flag in flags.items() if flag}


def _is_flag_tree(mask: Any) -> bool:
    """Asked before `callable`, since an Equinox module full of booleans is callable too."""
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
