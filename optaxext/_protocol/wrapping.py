"""How a wrapper calls the transformation inside it.

`inner` sees the user's own container, with None in place of the leaves that are not its to train, and float32 views
of half-precision leaves. So any Optax optimizer keeps float32 statistics, and never meets an integer.
"""

import contextlib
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
    Views,
    WrapperContext,
    ends_with_rounding_link,
    goes_on_after_optimizer,
    provided,
    rounding_optimizers,
)
from optaxext._protocol.data_clock import WindowInfo
from optaxext._protocol.descriptions import is_ours, repack, unpack
from optaxext._protocol.inputs import Inputs
from optaxext._protocol.notes import RESCALE_SCOPE, muted, without_notes
from optaxext._protocol.own_rounding import (
    handed_to_wrapper,
    rounded,
    rounding_collected,
    rounding_left_to_later,
    weight_key,
)
from optaxext._tree.checks import is_traced
from optaxext._tree.dtypes import cast_like, is_half, is_trainable, update_dtype, widen
from optaxext._tree.memory import on_device
from optaxext._tree.paths import Leaves
from optaxext._tree.sharding import zero_update

Arrays = dict[str, jax.Array]


def as_transformation(name: str, value: Any) -> optax.GradientTransformationExtraArgs:
    """`value`, made to accept extra arguments. Raises if it is no transformation."""
    if not (callable(getattr(value, "init", None)) and callable(getattr(value, "update", None))):
        remedy = "Call it first, as in optax.adam(1e-3)." if callable(value) else "Pass one, such as optax.adam(1e-3)."
        raise ValueError(f"{name} must be a gradient transformation, got {value!r}. {remedy}")
    return optax.with_extra_args_support(value)


def init_inner(inner: optax.GradientTransformation, params: Leaves, paths: Iterable[str]) -> Any:
    """The state of `inner` for the parameters at `paths`: our parts from their true dtypes, the others from views."""
    own = {path: params.arrays[path] for path in paths}
    if not any(map(is_half, own.values())):
        return inner.init(params.only(_views(own)))
    try:
        with jax.numpy_dtype_promotion("standard"):  # Optax's parts will get float32, whatever they make of this
            state = inner.init(params.only({path: x if is_half(x) else _view(x) for path, x in own.items()}))
    except ValueError:
        # `optax.inject_hyperparams` rounds settings to the parameters' dtype, and 0.999 to 1. A true fault comes again.
        return inner.init(params.only(_views(own)))
    unpacked = unpack(state)
    if not any(map(is_trainable, jax.tree.leaves(unpacked, is_leaf=is_ours))):
        return state
    try:
        with muted(), without_notes():
            wide = unpack(inner.init(params.only(_views(own))))
    except ValueError:  # from a selector that picks leaves by their dtype
        wide = jax.tree.map(_view, unpacked, is_leaf=is_ours)
    return repack(state, jax.tree.map(lambda a, b: a if is_ours(a) else b, unpacked, wide, is_leaf=is_ours))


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
    originals, earlier = inputs.unscaled(grads)
    factors, rescale = (*earlier, *factors, *clip), (*inputs.context.rescale, *rescale)
    if all(grad is inputs.grads.get(path) for path, grad in grads.items()):
        clip = (*inputs.context.clip, *clip)
    params = {path: inputs.subjects[path] for path in grads}
    scaled = {path: Gradient(grad, factors).value if factors else _view(grad) for path, grad in originals.items()}
    views = Views(scaled, originals, factors), Views(_views(params), params)
    half = frozenset((path, leaf.dtype) for path in grads if is_half(leaf := inputs.stored.arrays[path]))
    # Outside jit the views are stored already.
    known = [own if all(map(is_traced, own.views.values())) else NO_VIEWS for own in views]
    context = WrapperContext(half, known[0], known[1], clip, rescale if half else (), window or inputs.context.window)
    grad_tree, param_tree = (inputs.stored.only(own.views) for own in views)
    with contextlib.ExitStack() as stack:
        call = stack.enter_context(provided(context if half or factors or context.window else NO_CONTEXT, state))
        to_round: set[str] = set()
        if half and ends_with_rounding_link(state):
            stack.enter_context(rounding_left_to_later(path for path, _ in half))
        elif half and goes_on_after_optimizer(state):
            to_round = stack.enter_context(rounding_collected())
        updates, new = inner.update(grad_tree, state, None if inputs.params is None else param_tree, **extra)
    kept = () if call.is_rescaled else rescale
    arrays = Leaves.of(updates).arrays
    record_rounded(inputs, arrays)
    steps = {path: jnp.asarray(arrays[path], update_dtype(params[path])) for path in grads}
    with jax.named_scope(RESCALE_SCOPE):
        steps = {path: Gradient(step, kept).value for path, step in steps.items()} if kept else steps
    if to_round and not handed_to_wrapper(to_round):
        steps |= _rounded_steps({path: steps[path] for path in sorted(to_round)}, inputs, state)
    return steps, cast_like(state, new)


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
    zeros = {path: zero_update(inputs.subjects[path], update_dtype(inputs.subjects[path])) for path in paths}
    for path in zeros:
        inputs.is_rounded.setdefault(path, True)
    return zeros


def _views(leaves: Mapping[str, Any]) -> Arrays:
    return {path: _view(leaf) for path, leaf in leaves.items()}


def _view(leaf: Any) -> Any:
    return widen(leaf) if is_half(leaf) or (is_trainable(leaf) and getattr(leaf, "weak_type", False)) else leaf
