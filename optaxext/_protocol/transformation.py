"""The outside of every transformation: containers and Flax's boxes come off here, and go back on here."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from optaxext._protocol.context import WrapperContext, received
from optaxext._protocol.descriptions import bare, describes, description_of, is_optaxext_state, is_packed, map_own
from optaxext._protocol.inputs import Inputs, read_inputs
from optaxext._protocol.own_rounding import is_equinox_model, weakly_typed
from optaxext._tree.boxes import rebox, unbox
from optaxext._tree.dtypes import cast_like, is_half
from optaxext._tree.paths import Leaves


@describes(
    inner=("inner",), metrics=lambda state: state.readings, first={"*": 0}, whole=("readings",), records=("readings",)
)
class WatchedState(NamedTuple):
    """What `monitor` puts around a state that has metrics to report, but no field for them."""

    readings: dict[str, jax.Array]
    inner: Any


def watched(tree: Any) -> Any:
    """Puts a `WatchedState` around each state in `tree` whose description has `readings`."""

    def visit(state: Any) -> Any:
        if not is_optaxext_state(state) or is_packed(state) or isinstance(state, WatchedState):
            return state
        readings = {name: jnp.zeros((), dtype) for name, dtype in description_of(state).reports.readings.items()}
        state = state._make(map(watched, state))
        return WatchedState(readings, state) if readings else state

    return jax.tree.map(visit, tree, is_leaf=is_optaxext_state)


def transformation(
    init: Callable[[Leaves], Any], update: Callable[..., tuple[Mapping[str, jax.Array], Any]]
) -> optax.GradientTransformationExtraArgs:
    """Makes an Optax transformation of `init(leaves) -> state` and `update(inputs, state, **extra)`.

    `update` returns the updates by path and the new state, which is cast to the old one's dtypes. A parameter that gets
    no update, or whose gradient is None, is left alone.
    """

    def init_fn(params: optax.Params) -> Any:
        with received(None) as context:
            leaves = _as_stored(Leaves.of(params), context)
            return _mirroring(init(leaves), params) if leaves.is_placeholder else init(leaves)

    def step(inputs: Inputs, old: Any, extra: Mapping[str, Any]) -> tuple[Mapping[str, jax.Array], Any]:
        if isinstance(old, WatchedState):
            readings = dict(bare(old).readings)
            steps, inner = step(inputs._replace(readings=readings), old.inner, extra)
            new = WatchedState(readings, inner)
        else:
            steps, new = update(inputs, bare(old), **extra)
        return steps, map_own(lambda before, after: rebox(before, cast_like(unbox(before), after)), old, new)

    def update_fn(updates: optax.Updates, state: Any, params: optax.Params = None, **extra: Any) -> tuple[Any, Any]:
        with received(state) as context:
            inputs = read_inputs(updates, params, context)
            steps, new = step(inputs, state, extra)
        steps = {path: own for path, own in steps.items() if path in inputs.grads}
        return _update_tree(inputs, steps, is_equinox_model(updates)), new

    return optax.GradientTransformationExtraArgs(init_fn, update_fn)


def _update_tree(inputs: Inputs, steps: Mapping[str, jax.Array], is_equinox: bool) -> Any:
    """The updates in the gradients' container. Those of half-precision leaves may be weakly typed.

    Adding a weak update rounds it first. That can miss the very number that a rounding link or a preset's source lands
    on, so their updates are weak only for Equinox, where the weights would otherwise turn float32.
    """
    tree = inputs.grad_leaves.updates(steps, inputs.param_leaves)
    weak = []
    for path, leaf in inputs.stored.arrays.items():
        is_exact = path not in steps or inputs.is_rounded.get(path)  # adding it in half precision loses nothing
        if is_half(leaf) and (is_exact or is_equinox):
            weak.append(path)
    if not weak:
        return tree
    leaves = Leaves.of(tree)
    nodes = dict(leaves.nodes)
    for path in weak:
        if path in leaves.arrays:
            nodes[path] = rebox(nodes[path], weakly_typed(leaves.arrays[path]))
    return jax.tree.unflatten(leaves.treedef, nodes.values())


def _as_stored(leaves: Leaves, context: WrapperContext) -> Leaves:
    """Casts views back to their true dtypes, for a user's wrapper that calls `init` within its `update`."""
    half = {path: leaves.arrays[path].astype(dtype) for path, dtype in context.half_dtypes if path in leaves.arrays}
    nodes = {path: rebox(leaves.nodes[path], array) for path, array in half.items()}
    return Leaves(leaves.treedef, leaves.nodes | nodes, leaves.arrays | half)


def _mirroring(tree: Any, placeholder: Any) -> Any:
    """Puts the placeholder in the fields that mirror the parameters, so that `optax.tree.map_params` finds them."""

    def visit(state: Any) -> Any:
        if not is_optaxext_state(state):
            return state
        fields = []
        for name, value in state._asdict().items():
            is_mirror = name in description_of(state).mirrors and value is not None
            fields.append(placeholder if is_mirror else _mirroring(value, placeholder))
        return state._make(fields)

    return jax.tree.map(visit, tree, is_leaf=is_optaxext_state)
