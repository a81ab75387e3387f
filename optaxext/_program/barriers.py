"""Barriers that keep the types which `shard_map` gives to arrays."""

from collections.abc import Sequence
from typing import Any

import jax


def varying_axes(leaf: Any) -> frozenset[Any]:
    """The mesh axes of an enclosing `shard_map` along which `leaf` differs between devices."""
    kind = leaf if isinstance(leaf, jax.ShapeDtypeStruct) else jax.typeof(leaf)
    manual = getattr(kind, "manual_axis_type", None)
    return frozenset(manual.varying if manual is not None else ())


def behind_barrier(arrays: Sequence[Any], first: Sequence[Any] = ()) -> list[Any]:
    """Returns `arrays` once those in `first` exist.

    One barrier for all would type each as varying wherever any of them does.
    """
    groups: dict[frozenset[Any], dict[int, Any]] = {}
    for at, array in enumerate(arrays):
        groups.setdefault(varying_axes(array), {})[at] = array
    passed: dict[int, Any] = {}
    for group in groups.values():
        passed |= jax.lax.optimization_barrier((group, first))[0]
    return [passed[at] for at in range(len(arrays))]
