"""Finds and replaces states at any depth of wrappers and chains."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax

State = TypeVar("State")


def find(tree: Any, kind: type[State] | tuple[type[State], ...]) -> list[State]:
    """Lists the outermost nodes of this kind, in order."""
    nodes = jax.tree.leaves(tree, is_leaf=lambda node: isinstance(node, kind))
    return [node for node in nodes if isinstance(node, kind)]


def replace(tree: Any, kind: type[State], change: Callable[[State], Any]) -> Any:
    """Applies `change` to the outermost nodes of this kind in `tree`."""
    return jax.tree.map(
        lambda node: change(node) if isinstance(node, kind) else node, tree, is_leaf=lambda node: isinstance(node, kind)
    )


def require_state(owner: str, state: Any) -> None:
    """Raises if handed the object that holds an optimizer's state, or the optimizer, in place of the state."""
    if hasattr(state, "opt_state"):
        raise ValueError(f"{owner} takes the optimizer's state, got a {type(state).__name__}. Pass its .opt_state.")
    if hasattr(state, "init") and hasattr(state, "update"):
        raise ValueError(f"{owner} takes the optimizer's state, got a transformation. Pass tx.init(params).")
