"""Work that is skipped, not masked, whether its flag is known now or only on the device."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import lax

from optaxext._program.barriers import varying_axes
from optaxext._tree.checks import is_traced
from optaxext._tree.dtypes import cast_like
from optaxext._tree.memory import on_device, placed_like
from optaxext._tree.sharding import make_varying

Tree = TypeVar("Tree")


def as_flag(name: str, value: Any) -> Any:
    """`value` as a Python bool, or as a boolean scalar if it is traced."""
    if isinstance(value, str | None) or jnp.ndim(value) != 0:
        raise ValueError(f"{name} must be one boolean, got {value!r}. Pass True, False or a traced scalar.")
    return value.astype(bool) if is_traced(value) else bool(value)


def branch(flag: Any, if_true: Callable[[], Tree], if_false: Callable[[], Tree]) -> Tree:
    """`lax.cond`. Outside jit it is a plain `if`, which spares a compile at every call."""
    if not is_traced(flag):
        return if_true() if flag else if_false()
    vary = _vary_alike(flag, if_true, if_false)
    return lax.cond(flag, lambda: vary(if_true()), lambda: vary(if_false()))


def overwrite_if(flag: Any, change: Callable[[Tree], Tree], tree: Tree) -> Tree:
    """`change(tree)` if `flag`, else `tree`.

    A `cond` copies the arrays that it returns, and a loop of zero or one iterations does not. The price is that it has
    no reverse-mode derivative.
    """
    if not is_traced(flag):
        return change(tree) if flag else tree
    vary = _vary_alike(flag, lambda: change(tree), lambda: tree)
    return lax.while_loop(
        lambda carry: carry[0], lambda carry: (carry[0] & False, vary(change(carry[1]))), (flag, vary(tree))
    )[1]


def choose(flag: Any, new: Tree, old: Tree) -> Tree:
    """`new` if `flag`, else `old`, with the dtypes of `old`. Both are computed."""

    def chosen(a: Any, b: Any) -> Any:
        return placed_like(b, jnp.where(flag, on_device(a), on_device(b)))

    return cast_like(old, jax.tree.map(chosen, cast_like(old, new), old))


def _vary_alike(flag: jax.Array, *outcomes: Callable[[], Tree]) -> Callable[[Tree], Tree]:
    """Inside `shard_map`, all outcomes must be typed as differing along the same mesh axes."""
    if not jax.sharding.get_abstract_mesh().manual_axes:
        return lambda tree: tree
    shapes = [jax.eval_shape(outcome) for outcome in outcomes]
    axes = jax.tree.map(lambda *leaves: varying_axes(flag).union(*map(varying_axes, leaves)), *shapes)
    return lambda tree: jax.tree.map(make_varying, tree, axes)
