"""How a wrapper calls the transformation inside it.

`inner` sees the user's own container, with None in place of the leaves that are not its to train, and float32 views
of half-precision leaves. So any Optax optimizer keeps float32 statistics, and never meets an integer.
"""

from collections.abc import Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import optax

from optaxext._math.reads import Gradient
from optaxext._protocol.clocks import count_of
from optaxext._protocol.context import (
    NO_CONTEXT,
    NO_VIEWS,
    Factors,
    RoundingRequests,
    Views,
    WrapperContext,
    ends_with_rounding_link,
    goes_on_after_optimizer,
    provided,
    rounding_optimizers,
)
from optaxext._protocol.data_clock import WindowInfo
from optaxext._protocol.descriptions import is_optaxext_state, repack, unpack
from optaxext._protocol.inputs import Inputs
from optaxext._protocol.notes import without_notes
from optaxext._protocol.own_rounding import rescaled, rounded, rounding_left_to_later, weight_key
from optaxext._tree.checks import is_traced
from optaxext._tree.dtypes import cast_like, is_half, is_trainable, update_dtype, widen
from optaxext._tree.memory import on_device
from optaxext._tree.paths import Leaves
from optaxext._tree.sharding import zero_update

Arrays = dict[str, jax.Array]


def as_transformation(name: str, value: Any) -> optax.GradientTransformationExtraArgs:
    """Makes `value` accept extra arguments. Raises if it is no transformation."""
    if not (callable(getattr(value, "init", None)) and callable(getattr(value, "update", None))):
        remedy = "Call it first, as in optax.adam(1e-3)." if callable(value) else "Pass one, such as optax.adam(1e-3)."
        raise ValueError(f"{name} must be a gradient transformation, got {value!r}. {remedy}")
    return optax.with_extra_args_support(value)


def init_inner(inner: optax.GradientTransformation, params: Leaves, paths: Iterable[str]) -> Any:
    """The state of `inner` for the parameters at `paths`.

    Our own states are made for the parameters' true dtypes, and all others for float32 views of them.
    """
    arrays = {path: params.arrays[path] for path in paths}

    def init_on_views() -> Any:
        return inner.init(params.only(_views(arrays)))

    if not any(map(is_half, arrays.values())):
        return init_on_views()
    as_stored = {path: array if is_half(array) else _view(array) for path, array in arrays.items()}
    try:
        with jax.numpy_dtype_promotion("standard"):  # Optax's parts will get float32, whatever they make of this
            state = inner.init(params.only(as_stored))
    except ValueError:
        # `optax.inject_hyperparams` rounds settings to the parameters' dtype, and 0.999 to 1. A true fault comes again.
        return init_on_views()
    narrow = unpack(state)
    has_foreign_floats = any(map(is_trainable, jax.tree.leaves(narrow, is_leaf=is_optaxext_state)))
    if not has_foreign_floats:
        return state
    try:
        with without_notes():
            wide = unpack(init_on_views())
    except ValueError:  # from a selector that picks leaves by their dtype
        wide = jax.tree.map(_view, narrow, is_leaf=is_optaxext_state)
    merged = jax.tree.map(
        lambda own, other: own if is_optaxext_state(own) else other, narrow, wide, is_leaf=is_optaxext_state
    )
    return repack(state, merged)


def update_inner(
    inner: optax.GradientTransformationExtraArgs,
    inputs: Inputs,
    grads: Mapping[str, jax.Array],
    state: Any,
    extra: Mapping[str, Any],
    factors: Factors = (),
    *,
    clip: Factors = (),
    rescale: Factors = (),
    window: WindowInfo | None = None,
) -> tuple[Arrays, Any]:
    """The updates of `inner` by path, and its new state in the dtypes of the old.

    The gradients are multiplied by `factors` and `clip`, and the updates by `rescale`. Without a `window`, that
    of an accumulator further out is passed on.
    """
    outer = inputs.context
    params = {path: inputs.subjects[path] for path in grads}
    grad_views, param_views = _gradient_views(inputs, grads, (*factors, *clip)), Views(_views(params), params)
    half = {path: inputs.stored.arrays[path].dtype for path in grads if is_half(inputs.stored.arrays[path])}
    if all(grad is inputs.grads.get(path) for path, grad in grads.items()):
        clip = (*outer.clip, *clip)
    rescale = (*outer.rescale, *rescale)
    rounds_here = bool(half) and goes_on_after_optimizer(state)
    requests = RoundingRequests()
    context = WrapperContext(
        half_dtypes=frozenset(half.items()),
        grads=_unless_stored(grad_views),
        params=_unless_stored(param_views),
        clip=clip,
        rescale=rescale if half else (),
        window=window or outer.window,
        rounding=requests if rounds_here else outer.rounding,
    )
    if not (half or grad_views.factors or context.window):
        context = NO_CONTEXT

    grad_tree = inputs.stored.only(grad_views.views)
    param_tree = None if inputs.params is None else inputs.stored.only(param_views.views)
    left_to_link = list(half) if ends_with_rounding_link(state) else []
    with provided(context, state) as call, rounding_left_to_later(left_to_link):
        updates, new = inner.update(grad_tree, state, param_tree, **extra)

    arrays = Leaves.of(updates).arrays
    record_rounded(inputs, arrays)
    steps = {path: jnp.asarray(arrays[path], update_dtype(params[path])) for path in grads}
    if not call.is_rescaled:
        steps = {path: rescaled(step, rescale) for path, step in steps.items()}
    if requests.paths and not outer.hand_over_rounding(requests.paths):
        steps |= _rounded_steps({path: steps[path] for path in sorted(requests.paths)}, inputs, state)
    return steps, cast_like(state, new)


def _gradient_views(inputs: Inputs, grads: Mapping[str, jax.Array], factors: Factors) -> Views:
    """The gradients as `inner` gets them, scaled from their originals so that no wrapper's view is stored."""
    originals, outer_factors = inputs.unscaled(grads)
    factors = (*outer_factors, *factors)
    if not factors:
        return Views(_views(originals), originals)
    return Views({path: Gradient(grad, factors).value for path, grad in originals.items()}, originals, factors)


def _unless_stored(views: Views) -> Views:
    """Outside jit the views are in memory already, so nothing is gained by looking behind them."""
    return views if all(map(is_traced, views.views.values())) else NO_VIEWS


def _rounded_steps(steps: Arrays, inputs: Inputs, state: Any) -> Arrays:
    # The sum changes whichever of several groups steps.
    key = weight_key(jnp.asarray(sum(on_device(count_of(own)) for own in rounding_optimizers(state))))
    inputs.is_rounded.update(dict.fromkeys(steps, True))
    weights, stored = inputs.subjects, inputs.stored.arrays
    return {path: rounded(Gradient(step), weights[path], key, stored[path].dtype, ()) for path, step in steps.items()}


def record_rounded(inputs: Inputs, updates: Mapping[str, jax.Array]) -> None:
    """Remembers which of an inner transformation's updates are weakly typed, so that the wrapper's will be."""
    for path, update in updates.items():
        inputs.is_rounded[path] = jax.typeof(update).weak_type


def dense_gradients(inputs: Inputs) -> Arrays:
    """A gradient for every trainable leaf: Optax's optimizers drop the state of one whose gradient is None."""
    grads = inputs.grads
    return {path: grads[path] if path in grads else jnp.zeros_like(leaf) for path, leaf in inputs.subjects.items()}


def zero_updates(inputs: Inputs, paths: Iterable[str]) -> Arrays:
    """Updates that leave these parameters alone. They count as rounded, unless `inner` has said otherwise."""
    zeros = {path: zero_update(inputs.subjects[path], update_dtype(inputs.subjects[path])) for path in paths}
    for path in zeros:
        inputs.is_rounded.setdefault(path, True)
    return zeros


def _views(leaves: Mapping[str, Any]) -> Arrays:
    return {path: _view(leaf) for path, leaf in leaves.items()}


def _view(leaf: Any) -> Any:
    is_weak = is_trainable(leaf) and getattr(leaf, "weak_type", False)
    return widen(leaf) if is_half(leaf) or is_weak else leaf
