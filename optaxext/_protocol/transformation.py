"""The outside of every transformation: containers and Flax's boxes come off here, and go back on here."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import jax
import optax

from optaxext._protocol.briefing import Briefed
from optaxext._protocol.descriptions import bare, map_own
from optaxext._protocol.inputs import read_inputs
from optaxext._tree.boxes import rebox, unbox
from optaxext._tree.dtypes import cast_like
from optaxext._tree.paths import Leaves


def transformation(
    init: Callable[[Leaves], Any], update: Callable[..., tuple[Mapping[str, jax.Array], Any]]
) -> optax.GradientTransformationExtraArgs:
    """From `init(leaves) -> state` and `update(inputs, state, **extra) -> (updates by path, state)`.

    A parameter that gets no update, or whose gradient is None, is left alone. The new state takes the old one's dtypes.
    """

    def init_fn(params: optax.Params) -> Any:
        return init(Leaves.of(params))

    def update_fn(updates: optax.Updates, state: Any, params: optax.Params = None, **extra: Any) -> tuple[Any, Any]:
        briefed = state if isinstance(state, Briefed) else None
        old = briefed.state if briefed else state
        inputs = read_inputs(updates, params, briefed)
        steps, new = update(inputs, bare(old), **extra)
        new = map_own(lambda before, after: rebox(before, cast_like(unbox(before), after)), old, new)
        steps = {path: step for path, step in steps.items() if path in inputs.grads}
        tree = inputs.grad_leaves.updates(steps, inputs.param_leaves)
        return tree, dataclasses.replace(briefed, state=new) if briefed else new

    return optax.GradientTransformationExtraArgs(init_fn, update_fn)
