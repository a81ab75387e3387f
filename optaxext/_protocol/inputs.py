"""The steps that every transformation shares: reading its trees, and refusing those that do not fit."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from optaxext._tree.boxes import unbox
from optaxext._tree.dtypes import as_float, is_half, widen
from optaxext._tree.paths import Leaves, lookup_by_prefix, quote_paths


class Widening(optax.GradientTransformationExtraArgs):
    """A transformation that computes in float32 by itself, so a wrapper need not store a float32 gradient for it."""


class Inputs(NamedTuple):
    """The arguments of one `update`, flattened and checked against each other."""

    grad_leaves: Leaves
    param_leaves: Leaves | None
    grads: dict[str, jax.Array]  # of trainable parameters only
    params: dict[str, jax.Array] | None

    @property
    def subjects(self) -> dict[str, jax.Array]:
        """What selectors look at: the parameters, or failing that the gradients."""
        return self.grads if self.params is None else self.params

    @property
    def layout(self) -> Leaves:
        """The whole tree that `subjects` come from."""
        return self.param_leaves or self.grad_leaves

    def updates(self, values: Mapping[str, jax.Array]) -> Any:
        """A tree like the gradients, with `values` at their paths and zeros elsewhere."""
        return self.grad_leaves.updates(values, self.param_leaves)

    def require_params(self, owner: str) -> dict[str, jax.Array]:
        if self.params is None:
            raise ValueError(f"{owner} needs the parameters. Call update(grads, state, params).")
        return self.params


def read_inputs(grads: Any, params: Any) -> Inputs:
    """Flattens the arguments of `update`. A None gradient leaves its parameter alone."""
    grad_leaves = Leaves.of(grads)
    if params is None:
        return Inputs(grad_leaves, None, grad_leaves.arrays, None)
    param_leaves = Leaves.of(params)
    if unknown := [path for path in grad_leaves.arrays if path not in param_leaves.nodes]:
        raise ValueError(f"The gradients have {quote_paths(unknown)}, which the parameters lack. {_SAME_TREE}")
    if absent := [path for path in param_leaves.arrays if not _is_covered(path, grad_leaves)]:
        raise ValueError(f"The parameters have {quote_paths(absent)}, which the gradients lack. {_SAME_TREE}")
    checked = {
        path: _checked_gradient(path, grad_leaves, param)
        for path, param in param_leaves.arrays.items()
        if unbox(grad_leaves.nodes.get(path)) is not None
    }
    return Inputs(grad_leaves, param_leaves, checked, param_leaves.arrays)


def check_state_shapes(owner: str, expected: Mapping[str, Any], stored: Mapping[str, Any]) -> None:
    """Raises unless `stored` has an array of the `expected` shape at every path."""
    wrong = {
        path: f"needs {shape}, has {unbox(stored[path]).shape if path in stored else 'none'}"
        for path, shape in expected.items()
        if path not in stored or unbox(stored[path]).shape != shape
    }
    if wrong:
        raise ValueError(
            f"The state of {owner} does not fit {quote_paths(wrong)} (the first {next(iter(wrong.values()))}). "
            "It was made for other parameters or settings: call init again, or restore it with a Checkpointer."
        )


def value_at(setting: optax.ScalarOrSchedule, step: jax.Array) -> jax.Array:
    """A number, or a schedule read at `step`."""
    value = as_float(setting(step) if callable(setting) else setting)
    if value.ndim:
        raise ValueError(f"A rate or schedule must give one number, got shape {value.shape}. Use jax.vmap to sweep.")
    return value


def as_transformation(name: str, value: Any) -> optax.GradientTransformationExtraArgs:
    """`value`, made to accept extra arguments. Raises if it is no transformation."""
    if not (callable(getattr(value, "init", None)) and callable(getattr(value, "update", None))):
        remedy = "Call it first, as in optax.adam(1e-3)." if callable(value) else "Pass one, such as optax.adam(1e-3)."
        raise ValueError(f"{name} must be a gradient transformation, got {value!r}. {remedy}")
    return optax.with_extra_args_support(value)


def widen_for(inner: Any, leaves: Mapping[str, Any]) -> Mapping[str, Any]:
    """`leaves` as `inner` needs them in order to compute in float32."""
    if isinstance(inner, Widening):
        return leaves
    return {path: widen(leaf) if is_half(leaf) or _is_weak(leaf) else leaf for path, leaf in leaves.items()}


def stateless(check: Callable[[Mapping[str, Any]], None], update: Callable[[Inputs], dict[str, jax.Array]]) -> Widening:
    """A transformation with no state: `check` sees the parameters at init, and `update` maps paths to updates."""

    def init_fn(params: optax.Params) -> optax.EmptyState:
        check(Leaves.of(params).arrays)
        return optax.EmptyState()

    def update_fn(updates: optax.Updates, state: Any, params: optax.Params = None, **_: Any) -> tuple[Any, Any]:
        inputs = read_inputs(updates, params)
        return inputs.updates(update(inputs)), state

    return Widening(init_fn, update_fn)


_SAME_TREE = "Pass the same tree to init, to jax.grad and to update."


def _is_weak(leaf: Any) -> bool:
    return bool(getattr(leaf, "weak_type", False))


def _is_covered(path: str, grads: Leaves) -> bool:
    """Whether the gradients hold this path, or None in place of a subtree that contains it."""
    return path in grads.nodes or lookup_by_prefix(grads.nodes, path, default=False) is None


def _checked_gradient(path: str, grads: Leaves, param: jax.Array) -> jax.Array:
    grad = grads.arrays.get(path, unbox(grads.nodes[path]))
    if jnp.shape(grad) != param.shape:
        raise ValueError(
            f'The gradient of "{path}" has shape {jnp.shape(grad)}, but the parameter has {param.shape}. {_SAME_TREE}'
        )
    if path not in grads.arrays:
        raise ValueError(f'The gradient of "{path}" is {jnp.result_type(grad)}. Pass a floating-point gradient.')
    if jnp.iscomplexobj(grad) and not jnp.iscomplexobj(param):
        raise ValueError(f'The gradient of "{path}" is complex, but the parameter is real. Pass its real part.')
    return grad
