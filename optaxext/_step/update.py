"""The optimizer's half of a step: `tx.update` and `optax.apply_updates`, for parameters as users have them."""

import contextlib
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import optax

from optaxext._step.arguments import trainable, with_trained
from optaxext._step.nonfinite import guarded_update
from optaxext._step.options import Options
from optaxext._step.rounding import rounded_update
from optaxext._tree.paths import key_name

# Flax's collection of FP8 scales. Their "gradient" is their next value.
_OVERWRITTEN = "_overwrite_with_gradient"


def updated(
    options: Options, params: Any, state: Any, grads: Any, loss: jax.Array, keywords: Mapping[str, Any]
) -> tuple[Any, Any, jax.Array | None]:
    """The new parameters and state, and the flags of `guarded_update` if bad steps are skipped."""
    trained, nested = trainable(params), options.nested_state(state)

    def update(grads: Any, loss: jax.Array) -> tuple[Any, Any]:
        return _stepped(options, params, nested, grads, loss, keywords)

    if options.on_nonfinite == "skip":
        trained, new_state, flags = guarded_update(update, trained, nested, grads, loss)
        if (scale := options.loss_scale(state)) is not None:
            # An overflow is how the scale finds its size, so only a loss that is not finite is a fault until it is 1.
            flags &= (scale <= 1) | (jnp.arange(flags.size) == flags.size - 2)
    else:
        (trained, new_state), flags = update(grads, loss), None
    if nested is not state:
        new_state = jax.tree.unflatten(jax.tree.structure(state), jax.tree.leaves(new_state))
    return with_trained(params, trained), new_state, flags


def traced_optimizer(options: Options, params: Any, state: Any, keywords: Mapping[str, Any]) -> Any:
    """The jaxpr of the optimizer alone. Its last arguments are the arrays in `keywords`."""

    def update(params: Any, state: Any, loss: jax.Array, keywords: Mapping[str, Any]) -> Any:
        return _stepped(options, params, options.nested_state(state), trainable(params), loss, keywords)

    return jax.make_jaxpr(update)(params, state, jax.ShapeDtypeStruct((), jnp.float32), keywords)


def optimized_key(tx: optax.GradientTransformation, params: Any, state: Any) -> str | None:
    """The key of the part of `params` that `state` was made for, or None for all of them.

    Beside FP8 scales, Flax's `TrainState` shows the optimizer only the collection "params".
    """
    if isinstance(params, Mapping) and set(params) == {"params", _OVERWRITTEN}:
        with contextlib.suppress(ValueError, TypeError, KeyError):  # its masks or axes are those of the whole tree
            like = jax.eval_shape(tx.init, trainable(params["params"]))
            return "params" if jax.tree.structure(like) == jax.tree.structure(state) else None  # type: ignore[operator]
    return None


def _stepped(
    options: Options, params: Any, state: Any, grads: Any, loss: jax.Array, keywords: Mapping[str, Any]
) -> tuple[Any, Any]:
    """The new trainable parameters, and the new state."""
    extra = ({"value": loss} if options.pass_value else {}) | dict(keywords)
    if (key := optimized_key(options.tx, params, state)) is not None:
        new, state = _stepped(options, params[key], state, grads[key], loss, keywords)
        return type(grads)({**grads, key: new}), state

    trained = trainable(params)
    is_all_trained = jax.tree.structure(trained) == jax.tree.structure(params)  # type: ignore[operator]
    given = state if is_all_trained else _trained_state(options.tx, trained, state)
    true_grads = jax.tree.map_with_path(lambda path, own: jnp.zeros_like(own) if _is_scale(path) else own, grads)
    updates, new_state = rounded_update(options.tx, true_grads, given, trained, extra, loss)
    if not is_all_trained:
        new_state = jax.tree.map(lambda new, old: old if new is None else new, new_state, state, is_leaf=_is_none)
    new = optax.apply_updates(trained, updates)
    return jax.tree.map_with_path(lambda path, own, grad: grad if _is_scale(path) else own, new, grads), new_state


def _is_scale(path: tuple[Any, ...]) -> bool:
    return _OVERWRITTEN in map(key_name, path)


def _trained_state(tx: optax.GradientTransformation, trained: Any, state: Any) -> Any:
    """`state` with None in the slots that `init` made for integers and keys, since their gradients are None."""
    with contextlib.suppress(ValueError, TypeError):  # a state that is laid out otherwise may need no such help
        like = jax.eval_shape(tx.init, trained)
        return jax.tree.map(lambda slot, own: None if slot is None else own, like, state, is_leaf=_is_none)
    return state


def _is_none(node: Any) -> bool:
    return node is None
